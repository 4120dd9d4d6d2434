--- From folders of runs to a table and a page.
local cells = require "ddprt.report.cells"
local json = require "ddprt.json"
local output = require "ddprt.output"
local page = require "ddprt.report.page"
local results_of = require "ddprt.report.results"
local stdout = require "ddprt.ffi.stdout"
local text = require "ddprt.report.text"
local variants_in = require "ddprt.report.variants"

local report = {}

---@class ddprt.Findings
---@field variants ddprt.Variant[]
---@field results ddprt.Result[] one for each variant
---@field target_loss number? nil if no run has a finite loss

---@param folders string[] of runs, and of comparisons
---@param options? { target_loss: number?, tolerant: boolean? } a tolerant reading counts a damaged run as failed
---@return ddprt.Findings
function report.read(folders, options)
  options = options or {}
  local variants, target_loss = variants_in(folders, options.tolerant)
  local results, target = results_of(variants, options.target_loss or target_loss)
  return { variants = variants, results = results, target_loss = target }
end

--- Writes the page, and prints the table or one JSON object.
---@param findings ddprt.Findings
---@param path string
---@param as_json boolean?
function report.publish(findings, path, as_json)
  output.write_whole(path, page(findings))
  local shown_path = text.clean(path)
  local printed = as_json
      and json.encode { report = shown_path, target_loss = findings.target_loss, results = findings.results }
    or cells.table(findings)
  stdout.write(printed .. "\n")
  io.stderr:write("The report is ", shown_path, "\n")
end

return report

--- From folders of runs to a table, a page, and the files for a paper.
local companions = require "ddprt.report.companions"
local csv = require "ddprt.report.csv"
local findings_of = require "ddprt.report.results"
local json = require "ddprt.json"
local latex = require "ddprt.report.latex"
local manifest = require "ddprt.report.manifest"
local markdown = require "ddprt.report.markdown"
local network = require "ddprt.network"
local output = require "ddprt.output"
local page = require "ddprt.report.page"
local plots_of = require "ddprt.report.plots"
local stdout = require "ddprt.ffi.stdout"
local svg_file = require "ddprt.report.svg_file"
local terminal = require "ddprt.report.terminal"
local text = require "ddprt.report.text"
local variants_in = require "ddprt.report.variants"

local report = {}

--- Those given, or else those of the first comparison that was given any.
---@param given string[]?
---@param folders string[]
---@return ddprt.Network[]
local function networks_of(given, folders)
  local names, networks, seen = given or {}, {}, {}
  for _, folder in ipairs(folders) do
    if not names[1] then names = (manifest.read(folder) or {}).networks or {} end
  end
  for _, name in ipairs(names) do
    local net = network.parse(name)
    local key = net.bits_per_second .. " " .. net.latency_seconds
    if not seen[key] then table.insert(networks, net) end
    seen[key] = true
  end
  return networks
end

---@class ddprt.ReportOptions
---@field target_loss number?
---@field networks string[]? as --network takes them
---@field tolerant boolean? a damaged run counts as failed

---@param folders string[] of runs, and of comparisons
---@param options ddprt.ReportOptions?
---@return ddprt.Findings
function report.read(folders, options)
  options = options or {}
  local variants, target_loss = variants_in(folders, options.tolerant)
  return findings_of(variants, options.target_loss or target_loss, networks_of(options.networks, folders))
end

--- Writes the page and the files beside it, and prints the table or one JSON object.
---@param findings ddprt.Findings
---@param path string the page's
---@param as_json boolean?
function report.publish(findings, path, as_json)
  local plots, is_complete = plots_of(findings)
  output.write_whole(path, page(findings, plots, is_complete))
  local files = { [".csv"] = csv(findings), [".md"] = markdown(findings), [".tex"] = latex(findings) }
  for _, plot in ipairs(plots) do
    files[("-plots/%s.svg"):format(plot.name)] = svg_file(plot)
  end
  companions.write(path, files)
  local shown_path = text.clean(path)
  local printed = as_json
      and json.encode { report = shown_path, target_loss = findings.target_loss, results = findings.results }
    or terminal(findings)
  stdout.write(printed .. "\n")
  io.stderr:write("The report is ", shown_path, "\nBeside it are its table, as .csv, .md and .tex, and its plots\n")
end

return report

local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local run_files = require "ddprt.train.run_files"
local show = require "ddprt.show"

local DESCRIPTION = "Makes a table and an HTML report of past runs, with the table as CSV, Markdown and LaTeX and the "
  .. "plots as SVG beside it. The others are compared with the first."

local EPILOG = [[
Examples:
  ddprt report runs/exact runs/powersgd
  ddprt report runs/compare-1 --target-loss 0.4 --out strict.html
  ddprt report runs/compare-1 --network 100mbit,50ms --network 10gbit]]

local LOSS = check.finite("a finite number", function()
  return true
end)

---@param given string
---@return string?
---@return string? problem
local function network_name(given)
  local is_sound, problem = pcall(require("ddprt.network").parse, given)
  if is_sound then return given end
  return nil, tostring(problem)
end

local command = {}

--- The flags that `compare` has too. They change only the report.
---@param parser any
---@param shared ddprt.SharedFlags
function command.declare_target(parser, shared)
  local help = "Time the runs to this smoothed loss (default: about the lowest that all reach)."
  shared.value(parser, "--target-loss", "LOSS", LOSS, help)
  help = "Also give the runs' modelled times on a network such as 100mbit,50ms. It may be repeated."
  parser:option("--network", help):argname("RATE,LATENCY"):convert(network_name):count("*"):target "networks"
end

---@param parser any
---@param shared ddprt.SharedFlags
function command.declare(parser, shared)
  parser:usage "Usage: ddprt report DIR... [OPTION...]"
  parser:description(DESCRIPTION):epilog(EPILOG)
  parser:argument("folders", "What `ddprt train` or `ddprt compare` had as --out."):argname("DIR"):args "+"
  local help = "A folder for report.html, or an .html file (default: the one DIR, or else this folder)."
  shared.value(parser, "--out", "PATH", shared.text, help)
  shared.overwrite(parser, "an .html file there that is not a report")
  command.declare_target(parser, shared)
  shared.json(parser)
end

---@param flags table
---@return integer
function command.main(flags)
  local report, given = require "ddprt.report", {}
  for index, folder in ipairs(flags.folders) do
    given[index] = folder:gsub("(.)/+$", "%1")
  end
  local findings = report.read(given, { target_loss = flags.target_loss, networks = flags.networks })
  local out = flags.out or #given == 1 and given[1] or "."
  local path = flags.out and out:lower():find "%.html?$" and out or out:gsub("/+$", "") .. "/report.html"
  if files.exists(path) and not (flags.overwrite or run_files.is_report(path)) then
    blame.raise("%s is not a report of ddprt's: give another --out, or --overwrite", show.plain(path))
  end
  folders.make(path:match "^(.+)/" or ".")
  report.publish(findings, path, flags.json)
  return 0
end

return command

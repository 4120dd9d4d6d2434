-- The body of tools/plot.
local check = require "ddprt.base.check"
local plots_of = require "ddprt.report.plots"
local report = require "ddprt.report"
local svg = require "ddprt.report.svg"
local text = require "ddprt.report.text"

local name, by_name = ..., {}
for _, plot in ipairs((plots_of(report.read { select(2, ...) }))) do
  by_name[plot.name] = by_name[plot.name] or plot
end
if not by_name[name] then
  error(text.clean(("there is no plot '%s'; %s"):format(name, check.suggest(name, by_name))), 0)
end
assert(io.stdout:write(svg.standalone(by_name[name])))

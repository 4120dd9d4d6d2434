-- The body of tools/plot.
local check = require "ddprt.base.check"
local plots_of = require "ddprt.report.plots"
local report = require "ddprt.report"
local svg_file = require "ddprt.report.svg_file"
local text = require "ddprt.report.text"

local name, by_name = ..., {}
for _, plot in ipairs((plots_of(report.read { select(2, ...) }))) do
  by_name[plot.name] = by_name[plot.name] or plot
  by_name[plot.title] = by_name[plot.title] or plot -- a logged metric's name, which its file may not have
end
if not by_name[name] then
  error(text.clean(("there is no plot '%s'; %s"):format(name, check.suggest(name, by_name))), 0)
end
assert(io.stdout:write(svg_file(by_name[name])))

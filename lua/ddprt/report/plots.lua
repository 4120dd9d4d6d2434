--- Which plots a report has.
local progress_plots = require "ddprt.report.progress_plots"
local sweep_plots = require "ddprt.report.sweep_plots"
local trade_off = require "ddprt.report.trade_off"

---@class ddprt.Plot
---@field name string its file's
---@field section string
---@field title string
---@field note string? what the values are
---@field caveat string?
---@field is_share boolean?
---@field curves ddprt.Curve[]
---@field marks "last"|"few"|"all" which points of a line are marked; with "all" their spread is bars, and no band
---@field key { style: integer, name: string }[]? its lines, if they are not the methods of the table
---@field front ddprt.Point[]? from left to right; a plot that has one names its points
---@field target number?
---@field x ddprt.Axis
---@field y ddprt.Axis
---@field x_title string
---@field y_title string?
---@field x_label fun(value: number): string
---@field y_label fun(value: number): string

--- Users name metrics, so a name becomes one that any file system takes, and that no other plot has in any case.
---@param plots ddprt.Plot[]
local function make_file_names(plots)
  local is_taken = {}
  for _, plot in ipairs(plots) do
    local stem = plot.name
      :gsub(" (%a*bit)/s", "%1")
      :gsub(" (%a?s)$", "%1")
      :gsub("[^%w_]+", "-")
      :sub(1, 64)
      :gsub("^%-", "")
      :gsub("%-$", "")
    local name, number = stem ~= "" and stem or "metric", 1
    plot.name = name
    while is_taken[plot.name:lower()] do
      number = number + 1
      plot.name = name .. "-" .. number
    end
    is_taken[plot.name:lower()] = true
  end
end

---@param report ddprt.Findings
---@return ddprt.Plot[]
---@return boolean is_complete false if more names were logged than are plotted
return function(report)
  local plots, along, is_complete = { trade_off(report) }, progress_plots(report)
  for _, more in ipairs { along, sweep_plots(report) } do
    for _, plot in ipairs(more) do
      table.insert(plots, plot)
    end
  end
  make_file_names(plots)
  return plots, is_complete
end

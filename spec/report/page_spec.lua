local expect = require "spec.support.expect"
local new_series = require "ddprt.report.series"
local page_of = require "ddprt.report.page"
local plots_of = require "ddprt.report.plots"
local process = require "spec.support.process"
local report = require "ddprt.report"
local runs = require "spec.report.runs"
local svg_file = require "ddprt.report.svg_file"
local text = require "ddprt.report.text"

local function page(findings)
  return page_of(findings, plots_of(findings))
end

local function plot_named(findings, name)
  for _, plot in ipairs((plots_of(findings))) do
    if plot.name == name then return plot end
  end
end

--- A series of a million steps, of 10 ms and 1000 bytes each.
local function long_series(most, value_at)
  local series, at = new_series(most), { link_bytes = 0 }
  for step = 1, 1e6 do
    at.step, at.seconds, at.bytes = step, step / 100, step * 1000
    series:add(at, value_at(step))
  end
  return series
end

describe("the report's page", function()
  it("plots what was logged, and fetches and runs nothing", function()
    local metrics = { compression_error = 0.5, period = 8, stable_ratio = 0.25, mine = 3 }
    local html = page(report.read { runs.write { steps = 20, metrics = metrics, summary = { test_accuracy = 0.5 } } })
    local titles = {}
    for title in html:gmatch '<svg class="plot" role="img" aria%-label="(.-)"' do
      table.insert(titles, title)
    end
    assert.are.equal(
      "Loss against steps, Loss against time, Loss against bytes, Test accuracy, "
        .. "Compression error, Period, Stable ratio, Step time, mine",
      table.concat(titles, ", ")
    )
    for _, outside in ipairs { "<script", "<link", "src=", "href=", "url(", "@import", "//" } do
      assert.is_nil(html:find(outside, 1, true), outside)
    end
  end)

  it("draws a line where its axes say", function()
    local function rising(step)
      return step
    end
    local findings = report.read { runs.write { steps = 100, metrics = { rising = rising } } }
    local figure = page(findings):match 'aria%-label="rising".*'
    local x, y = 0, 0
    for dx, dy in figure:match('class="line [^"]*" d="(.-)"'):gmatch "[Ml](%-?%d+) (%-?%d+)" do
      x, y = x + dx, y + dy
    end
    local tick_x = figure:match '<svg x="([%d.]+)%%" y="100%%"><path[^>]*><text y="18">100<'
    local tick_y = figure:match 'y="([%d.]+)%%" dy="4">100<'
    expect.near({ tonumber(tick_x), tonumber(tick_y) }, { x / 20, y / 20 }, 0.05) -- a line's unit is 0.05%
  end)

  it("draws the seeds as a band around their mean", function()
    local folders = {}
    for seed, loss in ipairs { 1, 2, 6 } do
      folders[seed] = runs.write { steps = 30, seed = seed, metrics = { loss = loss } }
    end
    local findings = report.read(folders)
    local point = plot_named(findings, "loss-steps").curves[1].points[30]
    expect.near({ 30, 1, 3, 6 }, { point.step, point.low, point.value, point.high }, 1e-12)
    expect.mentions(page(findings), '<path class="band ', "3\194\160seeds")
  end)

  it("keeps users' text as text, on the page and on the terminal", function()
    local typed = "</code></title><b x='\"'>&%s%1\27[2J\194\155\255\226\128\174"
    local shown = "&lt;/code&gt;&lt;/title&gt;&lt;b x=&#39;&quot;&#39;&gt;&amp;%s%1?[2J" .. ("\239\191\189"):rep(3)
    local metrics = { [typed:gsub("\255", "")] = 1 }
    local named = runs.write { steps = 3, hook = typed, policy = typed, set = { [typed] = typed }, metrics = metrics }
    local unnamed = runs.write({ steps = 3, summary = false }, process.folder() .. "/" .. typed)
    local result = process.expect_success(process.ddprt { "report", named, unnamed, "--out", unnamed })
    local html = process.read(unnamed .. "/report.html")
    expect.mentions(html, "<code>" .. shown .. " + " .. shown .. "</code>", "/" .. shown .. "</code>", "<h3>&lt;/code")
    assert.is_nil(html:find "<b x")
    local svg = process.read(unnamed .. "/report-plots/loss-steps.svg")
    assert.are.equal(svg, process.execute({ "tools/plot", "loss-steps", named, unnamed }).stdout)
    expect.mentions(process.execute({ "tools/plot", (next(metrics)), named }).stdout, "<title>&lt;/code")
    expect.mentions(svg, '<svg xmlns="http://www.w3.org/2000/svg"', "&lt;/code&gt;")
    assert.is_nil(svg:find "<b x")
    for _, output in ipairs { html, svg, result.stdout, result.stderr } do
      assert.is_nil(output:find "[\27\255]" or output:find "\194\155" or output:find "\226\128\174")
    end
    assert.are.equal("né 数 🙂", text.clean "né\n数\t🙂")
  end)

  it("draws only finite numbers, whatever was logged", function()
    local odd = { 0 / 0, 0, -1, 1e-310, 1e289, -1e308, 1 + 1e-13 }
    local folder = process.folder()
    for _, steps in ipairs { 1, 40 } do
      for first = 1, #odd do
        for second = 1, #odd do
          local function value(step)
            return odd[step % 3 == 0 and second or first]
          end
          local metrics = { loss = value, stable_ratio = value, mine = value, step_ms = 0, payload_bytes = 0 }
          metrics.test_loss = value
          local findings = report.read { runs.write({ steps = steps, metrics = metrics }, folder) }
          local html = page(findings)
          for _, plot in ipairs((plots_of(findings))) do
            html = html .. svg_file(plot)
          end
          for attribute in html:gmatch ' [dxy][12]?="(.-)"' do
            assert(not attribute:find "nan" and not attribute:find "inf" and not attribute:find "%d%d%d%d%d", attribute)
          end
        end
      end
    end
  end)

  it("marks where the loss became NaN, and keeps the others readable when one diverges", function()
    local function diverging(step)
      return step > 60 and 0 / 0 or 2 ^ math.max(step - 20, 0)
    end
    local findings = report.read {
      runs.write { steps = 100, hook = "sound", metrics = { loss = 0.5 } },
      runs.write { steps = 100, hook = "wild", metrics = { loss = diverging } },
    }
    expect.mentions(page(findings), "wild: NaN or inf at step 61", "not finite")
    local place = plot_named(findings, "loss-steps").y.place
    assert.is_true(place(1) - place(0.5) > 0.3)
  end)

  it("thins a million steps in flat memory, keeps a single step's spike, and stays under 2 MB", function()
    local findings = report.read { runs.write { steps = 1, hook = "long" } }
    local run, noise = findings.variants[1].runs[1], math.random
    run.series.loss = long_series(4096, function(step)
      return step == 654321 and 9 or 1 + 0.2 * noise()
    end)
    assert.is_true(#run.series.loss.bins <= 4096)
    local spikes = plot_named(findings, "loss-steps").curves[1].spikes
    assert.are.same({ 1, 9 }, { #spikes, spikes[1].value })
    expect.near(654321, spikes[1].at.step, 4096)

    -- The worst case: a dozen variants with seeds, and as many noisy metrics as are plotted.
    local seeds = {}
    for seed = 1, 2 do
      local jumpy = long_series(512, function(step)
        return (math.floor(step / 4096) * 7919 * seed % 1000) / 1000
      end)
      local series = setmetatable({ loss = jumpy }, { __index = run.series })
      seeds[seed] = setmetatable({ series = series }, { __index = run })
      for index = 1, 40 do
        seeds[seed].series["metric " .. index] = jumpy
      end
    end
    findings.variants[1].counted = seeds
    for index = 2, 12 do
      findings.compared[index] = findings.compared[1]
    end
    local html = page(findings)
    assert.is_true(#html < 2e6)
    expect.mentions(html, "More were logged than are plotted")
  end)
end)

local dkjson = require "dkjson"
local expect = require "spec.support.expect"
local files = require "ddprt.ffi.files"
local process = require "spec.support.process"
local runs = require "spec.report.runs"

--- Debian's. Ubuntu's is a snap, which cannot read the specs' folders.
local CHROMIUM = "/usr/bin/chromium"

local METHODS = { "allreduce", "powersgd{rank=4}", "diloco{period=16}", "demo", "<img src=x>&'\"" }

local function study()
  local rows = {}
  for index, method in ipairs(METHODS) do
    for _, lr in ipairs { 0.001, 0.003, 0.01 } do
      local row = { method = method, swept = { { "lr", lr } }, seeds = {} }
      for seed = 1, 2 do
        local floor = 2 + 0.03 * index + 0.01 * seed + 20 * math.abs(lr - 0.003)
        local function loss(step)
          return floor + 3 / step
        end
        local metrics = { loss = loss, step_ms = 10 + seed + index, link_bytes = math.floor(1e8 / 4 ^ index) }
        row.seeds[seed] = { metrics = metrics, summary = { test_loss = floor, test_perplexity = math.exp(floor) } }
      end
      table.insert(rows, row)
    end
  end
  return runs.comparison(rows)
end

--- What spec/report/browser.html finds in a report's folder.
local function found_in(folder)
  process.write(folder .. "/browser.html", process.read "spec/report/browser.html")
  local profile = process.folder()
  local result = process.execute({
    CHROMIUM,
    "--headless",
    "--no-sandbox", -- it has none as root, and opens only these files
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--allow-file-access-from-files",
    "--user-data-dir=" .. profile,
    "--dump-dom",
    "file://" .. folder .. "/browser.html",
  }, { env = { HOME = profile } })
  local encoded = assert(process.expect_success(result).stdout:match '<pre id="found">(.-)</pre>', result.stderr)
  return assert(dkjson.decode((encoded:gsub("%%(%x%x)", function(digits)
    return string.char(tonumber(digits, 16))
  end))))
end

describe("a report in a browser", function()
  local name = "fits wide and narrow windows, keeps names as text, and hides a method at a click"
  if not files.exists(CHROMIUM) then return pending(name .. ": it needs `tools/packages browser`") end

  it(name, function()
    local folder = study()
    process.summary { "report", folder, "--network", "100mbit" }
    local found = found_in(folder)
    assert.are.same({ 2, 2 }, { #found.pages, #found.files })
    for _, page in ipairs(found.pages) do
      assert.are.same({ 0, 0, {} }, { page.overflow, page.injected, page.misplaced })
      assert.are.equal(table.concat(METHODS, ", lr=0.003 ") .. ", lr=0.003", table.concat(page.names, " "))
      assert.is_true(page.drawn > 3 and page.drawn_after_click == 0)
    end
    for _, file in ipairs(found.files) do
      assert.are.same({ 0, {} }, { file.errors, file.misplaced })
      expect.mentions(file.texts, unpack(METHODS))
    end
  end)
end)

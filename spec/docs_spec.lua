local jobs = require "spec.support.jobs"
local process = require "spec.support.process"

local function snippets(page)
  local files = {}
  for source in process.read(page):gmatch "```lua\n(.-)```" do
    table.insert(files, process.file("snippet.lua", source))
  end
  return files
end

describe("the manual", function()
  it("opens with a hook that learns, and sends 1% of the values with their positions", function()
    local summary = process.summary {
      "train",
      "-n",
      2,
      jobs.small(),
      "--steps",
      300,
      "--set",
      "lr=0.02",
      "--hook",
      snippets("README.md")[1],
    }
    assert.are.equal(300 * 7 * 8, summary.payload_bytes)
    assert.is_true(summary.test_accuracy > 0.85)
  end)

  it("has jobs that learn, and a loop that does", function()
    local first, second, loop = unpack(snippets "docs/training.md")
    for _, job in ipairs { first, second } do
      assert.is_true(process.summary({ "train", "-n", 2, job, "--steps", 100 }).test_accuracy > 0.7)
    end
    process.expect_success(process.ddprt { "run", "-n", 2, loop })
  end)

  it("links only to pages that exist", function()
    local pages = process.execute({ "find", "README.md", "docs", "-name", "*.md" }).stdout
    for page in pages:gmatch "[^\n]+" do
      for target in process.read(page):gmatch "%]%(([^)#:]+)[^):]*%)" do
        assert.is_truthy(io.open((page:match "^.*/" or "") .. target), page .. " links to " .. target)
      end
    end
  end)
end)

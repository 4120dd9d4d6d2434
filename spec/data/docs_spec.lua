local process = require "spec.support.process"
local support = require "spec.data.support"

describe("docs/data.md", function()
  local folder, snippets, rows = process.folder(), {}, { "petal;sepal;species" }
  for source in process.read("docs/data.md"):gmatch "```lua\n(.-)```" do
    table.insert(snippets, support.file("snippet.lua", source))
  end
  for row = 1, 60 do
    table.insert(rows, ("%d,5;%d;%s"):format(row % 2 * 10 + row % 5, row % 7, row % 2 == 0 and "rose" or "tulip"))
  end
  process.write(folder .. "/flowers.csv", table.concat(rows, "\n"))
  process.write(folder .. "/images.npy", support.npy("|u1", "10, 6, 6, 3", ("rgb"):rep(360)))
  process.write(folder .. "/labels.npy", support.npy("|u1", "10,", ("\1\9"):rep(5)))
  for _, name in ipairs { "train_1", "train_2", "val_0" } do
    local shard = support.llmc({ 20240520, 1, 300 }, ("\7\0\200\0\9\0"):rep(100))
    process.write(("%s/fineweb_%s.bin"):format(folder, name), shard)
  end

  local function run(command, snippet)
    local words = { "env", "-C", folder, process.executable, command, snippet, "--threads", 1 }
    return process.expect_success(process.execute(words))
  end

  it("has jobs that learn", function()
    assert.is_truthy(run("train", snippets[1]).stderr:find "\ntest accuracy 100")
    assert.is_true(tonumber(run("train", snippets[5]).stderr:match "\ntest loss (%S+)") < 1e-6)
    assert.is_truthy(run("train", snippets[3]).stderr:find "\ntest accuracy 100")
  end)

  it("has scripts that run", function()
    run("run", snippets[2])
    assert.is_truthy(run("run", snippets[4]).stdout:find(("6000 "):rep(9), 1, true))
    assert.are.equal(5, #snippets)
  end)
end)

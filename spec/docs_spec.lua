local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local manual = require "spec.support.manual"
local process = require "spec.support.process"

local snippets = manual.snippets

--- Stands for `ddprt` on the PATH. It cuts runs short, and drops --link, which has specs of its own and needs rights.
local SHORT_RUNS = [=[
#!/bin/bash
words=()
for word; do
  [[ $word =~ ^--(link|steps)$ || $previous =~ ^--(link|steps)$ ]] || words+=("$word")
  previous=$word
done
case $1 in train | compare) words+=(--steps 3 --threads 1) ;; esac
exec "$DDPRT" "${words[@]}"
]=]

local function type_in(folder, commands)
  local bin = process.folder()
  process.execute { "chmod", "+x", process.write(bin .. "/ddprt", SHORT_RUNS) }
  local env = { DDPRT = process.executable, PATH = bin .. ":" .. os.getenv "PATH" }
  return process.expect_success(process.execute({ "env", "-C", folder, "sh", "-ec", commands }, { env = env }))
end

--- The code in the second column of the table where that is headed `title`.
local function column_of(page, title)
  local rows, codes = process.read(page):match("| `" .. title:gsub("%p", "%%%0") .. "` |[^\n]*(.-)\n\n"), {}
  for code in rows:gmatch "\n|[^|\n]*| `(.-)`" do
    table.insert(codes, code)
  end
  return codes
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

  it("starts, in --help, with commands that need no other file", function()
    local start = process.ddprt({ "--help" }).stdout:match "To start:\n(.-)\n\n"
    expect.mentions(type_in(process.folder(), start).stderr, "3 steps on 2 ranks")
  end)

  it("has a tutorial whose commands work, in order", function()
    local folder, outputs = process.folder(), {}
    local blocks = manual.blocks "docs/tutorial.md"
    expect.mentions(table.remove(blocks, 1).source, "tools/quickstart")
    for _, block in ipairs(blocks) do
      if block.language == "lua" then
        process.write(folder .. "/" .. block.source:match "^%-%- (%S+)", block.source)
      else
        table.insert(outputs, type_in(folder, block.source).stderr)
      end
    end
    assert.is_nil(table.concat(outputs):match "warning[^\n]*")
    assert.are.equal(outputs[1]:match "\ntest accuracy %S+", assert(outputs[2]:match "\ntest accuracy %S+"))
    local results = process.summary({ "report", folder .. "/runs/hooks" }).results
    assert.are.equal(3 * 814120, results[1].payload_bytes)
    expect.near(10, results[1].payload_bytes / results[2].payload_bytes, 0.01)
  end)

  it("maps PyTorch's hooks and averagers to ones that average", function()
    local hooks, policies = column_of("docs/pytorch.md", "--hook"), column_of("docs/pytorch.md", "--policy")
    assert.are.same({ 10, 3 }, { #hooks, #policies })
    table.insert(hooks, snippets("docs/pytorch.md")[1])
    local misses = process.ranks(2, function(ddprt, world, given)
      local scripts, misses = require "ddprt.cli.scripts", {}
      local function miss(hook, policy)
        local weight = ddprt.nn.parameter(ddprt.zeros { 1, 2 })
        local model = ddprt.nn.module {
          weight = weight,
          forward = function(self)
            return (self.weight * ddprt.tensor { { 1 + 2 * world.rank, 4 } }):sum()
          end,
        }
        local optimizer = ddprt.optim.sgd { lr = 1 }
        local trainer = ddprt.trainer { model = model, optimizer = optimizer, hook = hook, policy = policy }
        trainer:step(function()
          return model()
        end)
        trainer:finish()
        return weight:tensor():clone():add(ddprt.tensor { 2, 4 }):norm()
      end
      for index, hook in ipairs(given.hooks) do
        misses[index] = miss(scripts.hook(hook))
      end
      for _, policy in ipairs(given.policies) do
        table.insert(misses, miss(nil, scripts.policy(policy)))
      end
      return misses
    end, { argument = { hooks = hooks, policies = policies } })[1]
    expect.near({ 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }, misses, 1e-5)
  end)

  it("links only to pages and sections that exist", function()
    local pages, broken = process.execute({ "find", "README.md", "docs", "-name", "*.md" }).stdout, {}
    for page in pages:gmatch "[^\n]+" do
      for target, anchor in process.read(page):gsub("```.-```", ""):gmatch "%]%(([^)#:]*)(#?[^):]*)%)" do
        local path = target == "" and page or (page:match "^.*/" or "") .. target
        local file = io.open(path)
        if file then file:close() end
        if not (file and (anchor == "" or manual.section(path .. anchor))) then
          table.insert(broken, page .. " links to " .. target .. anchor)
        end
      end
    end
    assert.are.same({}, broken)
  end)
end)

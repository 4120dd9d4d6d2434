local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local manual = require "spec.support.manual"
local process = require "spec.support.process"

local snippets = manual.snippets

--- Stands for `ddprt` on the PATH. It cuts runs short and few, and drops --link, which has its own specs and needs
--- rights.
local SHORT_RUNS = [=[
#!/bin/bash
words=()
for word; do
  [[ $previous != --sweep ]] || word=${word%%,*}
  [[ $word =~ ^--(link|steps|seeds)$ || $previous =~ ^--(link|steps|seeds)$ ]] || words+=("$word")
  previous=$word
done
case $1 in train | compare) words+=(--steps 3 --threads 1) ;; esac
exec "$DDPRT" "${words[@]}"
]=]

--- A folder with the first 1,000 of Fashion-MNIST's training and test images, which is plenty for runs of 3 steps.
local function few_images()
  local folder = process.folder()
  for _, split in ipairs { "train", "t10k" } do
    for name, nbytes in pairs { ["images-idx3"] = 16 + 1000 * 28 * 28, ["labels-idx1"] = 8 + 1000 } do
      local file = ("/%s-%s-ubyte"):format(split, name)
      local path = (os.getenv "DDPRT_FASHION_MNIST" or "/usr/share/datasets/fashion-mnist") .. file
      local bytes = process.execute({ "sh", "-c", 'gzip -dcf "$0" | head -c "$1"', path, nbytes }).stdout
      process.write(folder .. file, bytes:sub(1, 4) .. "\0\0\3\232" .. bytes:sub(9)) -- the count, big-endian
    end
  end
  return folder
end

local images

local function type_in(folder, commands)
  local bin = process.folder()
  process.execute { "chmod", "+x", process.write(bin .. "/ddprt", SHORT_RUNS) }
  images = images or few_images()
  local env = { DDPRT = process.executable, DDPRT_FASHION_MNIST = images, PATH = bin .. ":" .. os.getenv "PATH" }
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

--- Trains 10 steps with each hook and policy, its warm-up cut to 2. Returns, for each, the steps after which this rank
--- has the weights that the mean gradient gives. It does not call `finish`, which would average them in any case.
local function averaged_steps(ddprt, world, expressions_by_role)
  local scripts, results = require "ddprt.cli.scripts", {}
  -- A matrix of rank 1 with two values loses nothing to PowerSGD or quantization.
  local mean = ddprt.zeros({ 16, 16 }):fill(2)
  mean:narrow(1, 0, 8):fill(4)
  local gradient = mean:clone():mul(0.5 + world.rank)
  for _, role in ipairs { "hook", "policy" } do
    for _, expression in ipairs(expressions_by_role[role]) do
      local weight, steps = ddprt.nn.parameter(ddprt.zeros_like(mean)), {}
      local model = ddprt.nn.module {
        weight = weight,
        forward = function()
          return (weight * gradient):sum()
        end,
      }
      local shortened = scripts[role]((expression:gsub("warmup=%d+", "warmup=2")))
      local trainer = ddprt.trainer { model = model, optimizer = ddprt.optim.sgd { lr = 1 }, [role] = shortened }
      for step = 1, 10 do
        trainer:step(function()
          return model()
        end)
        -- bf16 rounds PowerSGD's factors by up to 0.4% each. One step without averaging is 50% of a gradient off.
        if mean:clone():mul(step):add(weight:tensor()):norm() < 0.05 * mean:norm() then table.insert(steps, step) end
      end
      results[expression] = table.concat(steps, " ")
    end
  end
  return results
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
    local scripts = snippets "docs/training.md"
    local loop = table.remove(scripts)
    assert.is_true(#scripts > 0)
    for _, job in ipairs(scripts) do
      assert.is_true(process.summary({ "train", "-n", 2, job, "--steps", 100 }).test_accuracy > 0.7)
    end
    process.expect_success(process.ddprt { "run", "-n", 2, loop })
  end)

  it("has methods, optimizers and policies that run as methods", function()
    local files = snippets "docs/methods.md"
    assert.is_true(#files >= 3)
    for _, file in ipairs(files) do
      local summary = process.summary { "train", "-n", 2, jobs.small(), "--steps", 60, "--method", file }
      assert.is_true(summary.test_accuracy > 0.6, process.read(file))
    end
  end)

  it("starts, in --help, with commands that need no other file", function()
    local start = process.ddprt({ "--help" }).stdout:match "To start:\n(.-)\n\n"
    expect.mentions(type_in(process.folder(), start).stderr, "3 steps on 2 ranks")
  end)

  it("has a tutorial whose commands work, in order", function()
    local folder, outputs = process.folder(), {}
    local blocks = manual.blocks "docs/tutorial.md"
    process.execute { "ln", "-s", process.root .. "/examples", folder }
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
    local study = process.summary({ "report", folder .. "/runs/study" }).results
    assert.are.equal(5, #study)
    for _, result in ipairs(study) do
      assert.is_true(result.test_perplexity < 1000 and result.modelled_seconds > 0, result.name)
    end
  end)

  it("maps PyTorch's hooks and averagers to ones that average", function()
    local page = "docs/from-pytorch.md"
    local hooks, policies = column_of(page, "--hook"), column_of(page, "--policy")
    assert.are.same({ 10, 3 }, { #hooks, #policies })
    table.insert(hooks, snippets(page)[1])
    local results = process.ranks(2, averaged_steps, { argument = { hook = hooks, policy = policies } })
    for _, steps in ipairs(results) do
      for _, hook in ipairs(hooks) do
        assert.are.equal(hook == "noop" and "" or "1 2 3 4 5 6 7 8 9 10", steps[hook], hook)
      end
      -- After the warm-up of 2 steps: every 4 steps; every step, as both ranks share a host; every 2 steps.
      for index, wanted in ipairs { "1 2 6 10", "1 2 3 4 5 6 7 8 9 10", "1 2 4 6 8 10" } do
        assert.are.equal(wanted, steps[policies[index]], policies[index])
      end
    end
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

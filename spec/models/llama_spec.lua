local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

local function compare_with_hugging_face(ddprt, _, text)
  local compare, fixture = require "spec.tensor.compare", require "spec.models.sequence.fixture"
  for name, setting in pairs { context = 19, width = 24, heads = 4, hidden = 21, layers = 2, text = text } do
    ddprt.args[name] = setting
  end
  local model, answers = dofile("examples/llama.lua").model, fixture.read "llama"
  fixture.fill(model)
  local tokens = fixture.classes({ 3, 20 }, 256, 5)
  local gradients, loss = ddprt.nn.gradients(model, function()
    return ddprt.nn.cross_entropy(model(tokens:narrow(2, 0, 19)), tokens:narrow(2, 1, 19))
  end)
  compare.near(loss, answers.loss:item(), 1e-5, "the loss")
  answers.loss = nil
  for name, wanted in pairs(answers) do
    compare.form(assert(gradients[name], name), "f32", wanted:shape())
    compare.near(gradients[name], wanted, 1e-4 * wanted:norm(math.huge), name) -- both sides add in f32
  end
  local sorted_keys = require("ddprt.base.check").sorted_keys
  return { got = sorted_keys(gradients), wanted = sorted_keys(answers) }
end

devices.describe("the Llama", function(device)
  it("has the names, the loss and the gradients of Hugging Face's", function()
    local options = devices.with(device, { flags = { "--threads", 1 }, argument = process.file("a", ("a"):rep(99)) })
    local names = process.ranks(1, compare_with_hugging_face, options)[1]
    assert.are.equal(21, #names.wanted)
    assert.are.same(names.wanted, names.got)
  end)
end)

--- The words of a command that trains a small version of the example, with further settings and flags.
local function small_run(settings, ...)
  local words = { "train", "examples/llama.lua", "--threads", 1, ... }
  for _, setting in ipairs { "context=16", "width=32", "layers=1", "batch=8", "lr=0.02", unpack(settings) } do
    words[#words + 1], words[#words + 2] = "--set", setting
  end
  return words
end

describe("examples/llama.lua #cpu", function()
  it("learns its own text", function()
    local summary = process.summary(small_run({}, "-n", 2, "--steps", 200))
    assert.is_true(summary.test_loss < 3) -- the bytes' frequencies alone give 3.3
  end)

  it("learns token files in bf16, and names the file of a token outside its vocabulary", function()
    local folder, cycle = process.folder(), "\1\0\2\0\43\1\1\0\3\0" -- 1, 2, 299, 1, 3: what follows 1 takes context
    for _, name in ipairs { "train_1.bin", "train_2.bin", "val.bin" } do
      process.write(folder .. "/" .. name, cycle:rep(200))
    end
    local function with_vocabulary(count)
      local files = { "tokens=" .. folder .. "/train_*.bin", "test=" .. folder .. "/val.bin" }
      return small_run({ "vocabulary=" .. count, "precision=bf16", unpack(files) }, "--steps", 60)
    end
    -- With only the last token to go by, the loss is 0.4 ln 2, or 0.28.
    assert.is_true(process.summary(with_vocabulary(300)).test_loss < 0.1)
    expect.mentions(process.ddprt(with_vocabulary(299)).stderr, "train_", "299")
  end)

  it("fits its schedule to --steps", function()
    local out = process.folder() .. "/run"
    process.summary(small_run({}, "--steps", 60, "--out", out))
    local last = process.read(out .. "/metrics.jsonl"):match '.*"lr":%s*([^,}]+)'
    expect.near(0.002, tonumber(last), 1e-4)
  end)

  it("tests on a bounded part of token files, or on none", function()
    local counts = process.ranks(1, function(ddprt, _, path)
      ddprt.args.tokens, ddprt.args.vocabulary = path, 2
      local bounded = dofile("examples/llama.lua").data.test.count
      ddprt.args.test = 0
      return { bounded, dofile("examples/llama.lua").data.test == nil }
    end, { argument = process.file("long.bin", ("\1\0"):rep(2 ^ 23)) })[1]
    assert.are.same({ 2 ^ 18 / 128, true }, counts)
  end)

  it("marks its table and its head as embeddings, and has whole tiles of 64", function()
    local found = process.ranks(1, function()
      local found = { roles = {}, remainders = 0 }
      for _, parameter in ipairs(require("ddprt.nn.module").parameters(dofile("examples/llama.lua").model)) do
        found.roles[parameter.name] = parameter.role
        for _, size in ipairs(parameter.shape) do
          found.remainders = found.remainders + size % 64
        end
      end
      return found
    end)[1]
    assert.are.same({ ["model.embed_tokens.weight"] = "embedding", ["lm_head.weight"] = "embedding" }, found.roles)
    assert.are.equal(0, found.remainders)
  end)
end)

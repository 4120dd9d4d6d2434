local jobs = require "spec.support.jobs"
local json = require "ddprt.json"
local process = require "spec.support.process"

describe("json.encode #cpu", function()
  it("sorts the keys unless they are given, and writes null for a number that is not finite", function()
    local line = { step = 2 ^ 40, loss = 0 / 0, lr = -1 / 0, share = 1 / 3, ['a"\n'] = 'x"\\\1', skipped = false }
    assert.are.equal(
      [[{"a\"\n":"x\"\\\u0001","loss":null,"lr":null,"share":0.33333333333333,"skipped":false,"step":1099511627776}]],
      json.encode(line)
    )
    assert.are.equal('{"b":[],"a":[1e-300]}', json.encode({ a = { 1e-300 }, b = {} }, { "b", "a" }))
    assert.are.equal("{}", json.encode({}, {}))
  end)
end)

describe("JSON is UTF-8 #cpu", function()
  for text, written in pairs {
    ["caf\233"] = [["caf\\xE9"]],
    ["café € 😀"] = '"café € 😀"',
    ["é\169"] = [["é\\xA9"]], -- a byte too many
    ["\226\130"] = [["\\xE2\\x82"]], -- cut short
    ["\192\175"] = [["\\xC0\\xAF"]], -- overlong
    ["\237\160\128"] = [["\\xED\\xA0\\x80"]], -- a surrogate
    ["\244\144\128\128"] = [["\\xF4\\x90\\x80\\x80"]], -- past U+10FFFF
  } do
    it("for " .. written, function()
      assert.are.equal(("{%s:[%s]}"):format(written, written), json.encode { [text] = { text } })
    end)
  end

  it("in every file of a run whose names are Latin-1, and that run resumes", function()
    local job = jobs.small [[hook = function(bucket, state)
      state["caf\233"] = (state["caf\233"] or 0) + 1
      state["th\233"] = state["th\233"] or ddprt.zeros { 1 }
      assert(ddprt.args.x == "\233")
      bucket:log("caf\233", state["caf\233"])
      bucket:log("caf\232", state["th\233"]:add(2):item())
    end]]
    local out = process.folder() .. "/\233"
    local flags = { "--out", out, "--resume", "--checkpoint-every", 2, "--set", "x=\233", "--timeline", out .. ".json" }
    process.summary({ "train", job, "--steps", 2 }, { flags = flags })
    process.summary({ "train", job, "--steps", 3 }, { flags = flags })
    local last = jobs.metrics(out)[3]
    assert.are.same({ 3, 6 }, { last["caf\\xE9"], last["caf\\xE8"] })
    local check = 'cat "$0".json "$0"/*.json* "$0"/checkpoints/*/*.json | iconv -f UTF-8 -t UTF-8'
    assert.matches("environment", process.expect_success(process.execute { "sh", "-c", check, out }).stdout)
  end)
end)

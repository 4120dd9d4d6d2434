local jobs = require "spec.support.jobs"
local json = require "ddprt.json"
local process = require "spec.support.process"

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

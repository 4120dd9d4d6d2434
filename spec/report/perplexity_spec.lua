local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local process = require "spec.support.process"

devices.describe("a job's perplexity", function(device)
  it("is given where the loss is the next tokens' cross-entropy, or the job says so", function()
    local text = process.file("text.txt", ("to be or not to be "):rep(20))
    local found = process.ranks(2, function(ddprt, _, path)
      local nn, results = ddprt.nn, {}
      local model = nn.sequential { nn.embedding(256, 4), nn.linear(4, 256) }
      local function own(labels)
        local inputs = ddprt.tensor({ { 1, 2, 3 }, { 4, 5, 6 } }, { dtype = "i32" })
        return ddprt.data.dataset(inputs, ddprt.tensor(labels, { dtype = "i64" }))
      end
      local function smoothed(logits, labels)
        return nn.cross_entropy(logits, labels, { label_smoothing = 0.5 })
      end
      local next_tokens, tags = own { { 2, 3, 9 }, { -100, 6, 7 } }, own { { 2, 3, 9 }, { 0, 6, 7 } }
      for _, case in ipairs {
        { "text", ddprt.data.text(path, { context = 8, test = 0.2 }).test, {} },
        { "own", next_tokens, {} },
        { "tags", tags, {} },
        { "declared", tags, { language_model = true } },
        { "denied", next_tokens, { language_model = false } },
        { "smoothed", next_tokens, { loss = smoothed } },
        { "declared_smoothed", next_tokens, { loss = smoothed, language_model = true } },
      } do
        local job = case[3]
        job.model, job.optimizer = model, ddprt.optim.sgd { lr = 0.1 }
        local trainer = ddprt.trainer(job)
        results[case[1]] = trainer:evaluate(case[2])
        trainer:finish()
      end
      return results
    end, devices.with(device, { argument = text, flags = { "--threads", 1 } }))[2]
    for _, name in ipairs { "text", "own", "declared" } do
      expect.near(math.exp(found[name].test_loss), found[name].test_perplexity, 1e-9, name)
    end
    assert.are.same({}, { found.tags.test_perplexity, found.denied.test_perplexity, found.smoothed.test_perplexity })
    assert.are_not.equal(found.own.test_loss, found.declared_smoothed.test_loss)
    expect.near(found.own.test_perplexity, found.declared_smoothed.test_perplexity, 1e-2)
  end)

  it("reaches the summary and the report, for a token file", function()
    local tokens, out = process.file("train.bin", ("\1\0\2\0\3\0\5\0\7\0"):rep(40)), process.folder()
    local job = process.file(
      "job.lua",
      ([[return {
        model = ddprt.nn.sequential { ddprt.nn.embedding(8, 4), ddprt.nn.linear(4, 8) },
        data = ddprt.data.tokens(%q, { context = 4, test = 0.2 }),
        optimizer = ddprt.optim.sgd { lr = 0.1 }, steps = 3, batch_size = 2,
      }]]):format(tokens)
    )
    local summary = process.summary({ "train", job, "--threads", 1, "--out", out }, device)
    expect.near(math.exp(summary.test_loss), process.summary({ "report", out }).results[1].test_perplexity, 1e-9)
  end)
end)

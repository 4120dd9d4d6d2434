local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local placeholders = require "ddprt.report.placeholders"
local process = require "spec.support.process"
local sweeps = require "spec.report.sweeps"
local variants_in = require "ddprt.report.variants"

local function losses(folder)
  return jobs.column(jobs.metrics(folder), "loss")
end

--- A hook that averages, and then runs `statement` on the bucket `b` and the mean `g`.
local function hook_that(statement)
  return ("function(b) local g = b:comm():allreduce(b:buffer(), 'mean'); %s end"):format(statement)
end

describe("a $NAME", function()
  it("is a whole name, outside strings, comments and files' names", function()
    local text = [==[f{a=$p, b=$period, c=("$p"):find '%$p$', d=[[$p]]} -- $p]==]
    local replaced = placeholders.replace(text, function(name)
      return ({ p = "1", period = "2" })[name]
    end)
    assert.are.equal([==[f{a=1, b=2, c=("$p"):find '%$p$', d=[[$p]]} -- $p]==], replaced)
    assert.are.equal("$dir/$p.lua", placeholders.to_lua "$dir/$p.lua")
  end)

  it("knows the option that it is given to", function()
    local found = placeholders.find "f{lr=2*($a), g{$b}, outer={lr=$c, k=$d}, lr=h($e)}"
    local options = {}
    for _, each in ipairs(found) do
      options[each.name] = each.option or false
    end
    assert.are.same({ a = "lr", b = false, c = "lr", d = "k", e = false }, options)
  end)
end)

describe("ddprt compare --sweep", function()
  it("makes the runs that `train` makes with those values, in the order given, and `report` says the same", function()
    local job, out, alone = jobs.small(), process.folder(), process.folder()
    local words = { "--hook", "fp16", "--hook", "topk{ratio=$r}", "--sweep", "r=0.5, 0.25", "--sweep", "lr=3e-1,0.1" }
    local result = sweeps.run(job, out, unpack(words))
    assert.are.same({
      "fp16, lr=3e-1",
      "fp16, lr=0.1",
      "topk{ratio=0.5}, lr=3e-1",
      "topk{ratio=0.5}, lr=0.1",
      "topk{ratio=0.25}, lr=3e-1",
      "topk{ratio=0.25}, lr=0.1",
    }, result.names)
    local flags = { "--threads", 1, "--steps", 4, "--hook", "topk{ratio=0.25}", "--set", "lr=0.3", "--out", alone }
    process.summary({ "train", job }, { flags = flags })
    assert.are.same(losses(alone), losses(result.rows[5].runs[1].folder))
    assert.are.same(result.rows, process.summary({ "report", out }).results)
    local variant = variants_in({ out })[5]
    assert.are.same(
      { "topk{ratio=$r}", { lr = true }, false },
      { variant.family, variant.rates, variant.shared_machine }
    )
    assert.are.same({ 0.25, 0.3 }, jobs.column(variant.swept, "value"))
    assert.is_nil(variant.same_as)
    assert.is_truthy(result.stderr:find "\n%[2/6%] [^\n]*, about [%d.]+ [^\n]* left\n")
  end)

  it("sweeps the ranks, which a script can read too", function()
    local job = jobs.small "after = function() assert(ddprt.args.n == ddprt.world().size) end"
    local result = sweeps.run(job, process.folder(), "--hook", "fp16", "--sweep", "n=2,1")
    assert.are.same({ "fp16, n=2", "fp16, n=1" }, result.names)
    for index, ranks in ipairs { 2, 1 } do
      expect.mentions(process.read(result.rows[index].runs[1].folder .. "/run.json"), '"ranks":' .. ranks)
    end
  end)

  it("hands over values, and never code", function()
    local hook = "(function() io.write(('<%s %s>'):format(type($v), tostring($v)), '$v\\n') return noop end)()"
    local result =
      sweeps.run(jobs.small(), process.folder(), "--hook", hook, "--sweep", 'v=-2,"os.exit(3),","2",nil,false')
    local trained = result.stderr:match "%[1/5%].*"
    expect.mentions(trained, "<number -2>$v", "<string os.exit(3),>", "<string 2>", "<nil nil>", "<boolean false>")
  end)

  it("makes one run for the values of a name that it reads only with other values", function()
    local hook = "$sparse and topk{ratio=$r} or fp16"
    local result =
      sweeps.run(jobs.small(), process.folder(), "--hook", hook, "--sweep=r=0.5,0.2", "--sweep=sparse=false,true")
    assert.are.same({
      "false and topk{ratio=$r} or fp16",
      "true and topk{ratio=0.5} or fp16",
      "true and topk{ratio=0.2} or fp16",
    }, result.names)
  end)

  it("follows a read in mid-run on another rank, and not a mention that is never reached", function()
    local late = hook_that "if b:step() == 3 and b:comm().rank == 1 then b:log('seen', ddprt.args.x) end"
    local never = hook_that "if b:step() == 99 then g:mul(ddprt.args.x) end"
    late, never = process.file("late.lua", "return " .. late), process.file("never.lua", "return " .. never)
    local result = sweeps.run(jobs.small(), process.folder(), "-n", 2, "--hook", late, "--hook", never, "--sweep=x=1,2")
    assert.are.same({ late .. ", x=1", late .. ", x=2", never }, result.names)
    assert.are.equal(3, #result.started)
    result = sweeps.try(jobs.small(), process.folder(), "--hook", never, "--sweep=x=1,2")
    expect.failure(result, "--sweep x did nothing")
    result = sweeps.try(jobs.small(), process.folder(), "--hook", never, "--sweep=lr=0.1", "--set=x=1")
    expect.failure(result, "--set x did nothing")
  end)

  it("says which rows trained alike, and which names are rates", function()
    local out = process.folder()
    sweeps.run(jobs.small(), out, "--optimizer", "adam{lr=$r}", "--sweep", "r=0.01", "--sweep", "lr=0.1,0.2")
    local variants = variants_in { out }
    assert.are.same({ false, "adam{lr=0.01}, lr=0.1" }, { variants[1].same_as or false, variants[2].same_as })
    assert.is_true(variants[1].rates.r)
  end)

  it("finds a bad value before the first run, in a module or in the job too", function()
    local job, out = jobs.small "bucket_mb = assert(ddprt.args.mb ~= 3, 'not 3') and 1", process.folder() .. "/out"
    local hook = process.file("hook.lua", "return require 'inner'")
    local module = "require('ffi').cdef 'struct mine { int a; };' return ddprt.hooks.topk { ratio = ddprt.args.r }"
    process.write((hook:gsub("hook.lua$", "inner.lua")), module)
    expect.failure(sweeps.try(job, out, "--method=diloco{period=$p}", "--sweep=p=4,0"), "{period=$p}", "(with p=0)")
    expect.failure(sweeps.try(job, out, "--hook", hook, "--sweep=r=0.5,7"), "ratio must be", "(with r=7)")
    expect.failure(sweeps.try(job, out, "--sweep=mb=1,3"), "not 3", "(with mb=3)")
    assert.are.equal(1, process.execute({ "test", "-e", out }).code)
  end)

  it("refuses a sweep that cannot be meant", function()
    local job, out = jobs.small(), process.folder() .. "/out"
    for _, case in ipairs {
      { "needs NAME=A,B", "--sweep=lr" },
      { "a Lua variable", "--sweep=bucket-mb=1,2" },
      { "an empty value", "--sweep=lr=1,,2" },
      { "twice, as 1e-3 and 0.001", "--sweep=lr=1e-3,0.001" },
      { "never code", "--sweep=lr={1,2}" },
      { "write false or nil", "--sweep=lr=on,off" },
      { "not finite", "--sweep=lr=1e999" },
      { "is the rank count", "--sweep=n=1,2.5" },
      { "gives lr twice", "--sweep=lr=1", "--sweep=lr=2" },
      { "--set and --sweep both give lr", "--sweep=lr=1", "--set=lr=2" },
      { "-n and --sweep n", "--sweep=n=1", "-n", 2 },
      { "reads $period, which is not swept", "--sweep=p=1", "--method=diloco{period=$period}" },
      { "--sweep p does nothing", "--sweep=p=1,2", "--hook=('$p') and fp16" },
      { "give --seeds", "--sweep=seed=1,2" },
      { "in single quotes", "--sweep=p=1", "--method=diloco{period=}" },
      {
        "the most is 1000",
        "--sweep=a=1,2,3,4,5,6",
        "--sweep=b=1,2,3,4,5,6",
        "--sweep=c=1,2,3,4,5,6",
        "--sweep=d=1,2,3,4,5",
      },
      { "--jobs must be", "--jobs=0" },
    } do
      local result = sweeps.try(job, out, unpack(case, 2))
      assert.are_not.equal(0, result.code)
      expect.mentions(result.stderr, case[1])
    end
    assert.are.equal(1, process.execute({ "test", "-e", out }).code)
  end)
end)

local manual = require "spec.support.manual"
local process = require "spec.support.process"

--- One rank needs no launcher, so each case has a process of its own.
local function alone(name, body)
  it(name, function()
    process.ranks(1, body, { argument = process.folder() .. "/saved", flags = { "--threads", 1 } })
  end)
end

describe("a sharded tensor", function()
  alone("refuses overlaps, gaps and bad options", function(ddprt)
    local kit = require "spec.checkpoint.kit"
    local function listed(...)
      local shards = {}
      for index, box in ipairs { ... } do
        shards[index] = { rank = box.rank or 0, offsets = { box[1], box[2] }, sizes = { box[3], box[4] } }
      end
      return { shards = shards }
    end
    for message, options in pairs {
      ["shards 1 and 2 overlap: both hold the element at [1, 0]"] = listed({ 0, 0, 2, 4 }, { 1, 0, 2, 4 }),
      ["gap: none holds the element at [2, 3]"] = listed({ 0, 0, 2, 4 }, { 2, 0, 2, 3 }),
      ["gap: none holds the element at [0, 0]"] = listed(),
      ["shard 1 reaches outside the shape [4, 4]"] = listed { 1, 0, 4, 4 },
      ["shard 1: rank must be a whole number from 0 to 0"] = listed { 0, 0, 4, 4, rank = 1 },
      ["shard 1: sizes must be a list of 2"] = listed { 0, 0, 4 },
      ["has no dimension 3"] = { dim = 3 },
      ["not both"] = { dim = 1, shards = {} },
      ["did you mean 'dim'"] = { dims = 1 },
    } do
      kit.refuses({ message }, ddprt.sharded, { 4, 4 }, options)
    end
  end)

  alone("takes just the listings that cover each element once", function(ddprt)
    local taken = 0
    math.randomseed(1)
    for _ = 1, 3000 do
      local shards, covered = {}, ddprt.zeros { 2, 2, 2 }
      for index = 1, math.random(3) do
        local offsets, sizes, view = {}, {}, covered
        for dim = 1, 3 do
          sizes[dim] = math.min(math.random(4), 2)
          offsets[dim] = math.random(0, 2 - sizes[dim])
          view = view:narrow(dim, offsets[dim], sizes[dim])
        end
        view:add(1)
        shards[index] = { rank = 0, offsets = offsets, sizes = sizes }
      end
      local tiles = covered:min() == 1 and covered:max() == 1
      assert.are.equal(tiles, (pcall(ddprt.sharded, { 2, 2, 2 }, { shards = shards })))
      taken = taken + (tiles and #shards > 1 and 1 or 0)
    end
    assert.is_true(taken > 5)
  end)
end)

describe("a checkpoint", function()
  it("of version 1 still opens", function()
    process.ranks(2, function(ddprt, world)
      require("spec.checkpoint.everything").check(ddprt.checkpoint.load "spec/fixtures/checkpoint-v1", world)
    end)
  end)

  it("is saved and loaded as the manual shows, in the format that it gives", function()
    local page, folder = process.read "docs/formats.md", process.folder()
    local loop, snippet = table.remove(manual.snippets "docs/training.md"), manual.snippets("docs/checkpoints.md")[1]
    process.expect_success(process.ddprt { "run", loop, "--out", process.folder(), "--resume" })
    process.expect_success(process.ddprt { "run", "-n", 2, snippet, "--set", "folder=" .. folder })
    local index = page:match "```text\n(.-)```"
    assert.are.equal(index, process.read(folder .. "/checkpoint-1-rank0.safetensors"):sub(-#index))
  end)

  alone("refuses what it cannot hold, by key path, and writes nothing", function(ddprt, _, folder)
    local kit, closed, sharded = require "spec.checkpoint.kit", ddprt.zeros(1), ddprt.sharded(4)
    closed:close()
    for message, value in pairs {
      ["is a function"] = print,
      ["is a coroutine"] = coroutine.create(print),
      ["is a userdata"] = io.stdout,
      ["is a cdata"] = require("ffi").new("int64_t", 1),
      ["is a table with a metatable"] = setmetatable({}, {}),
      ["has a table as a key"] = { [{}] = 1 },
      ["is a tensor that has been closed"] = closed,
      ["shares memory with a shard of sharded"] = sharded:shards()[1].tensor:narrow(1, 1, 2),
    } do
      local tree = { state = { [2] = { ["a b"] = value } }, sharded = sharded }
      kit.refuses({ "state[2]['a b'] " .. message }, ddprt.checkpoint.save, folder, tree)
    end
    assert.are.same({}, kit.list(folder .. "/.."))
  end)

  alone("holds a model, nested 30 deep, and refuses another", function(ddprt, _, folder)
    local kit, nn = require "spec.checkpoint.kit", ddprt.nn
    local function model(width, extra)
      local inner = nn.module { forward = print, nn.linear(2, width), table = ddprt.sharded(3), extra = extra }
      inner.count = nn.buffer(ddprt.tensor({ 0 }, { dtype = "i64" }))
      local outer = inner
      for _ = 1, 30 do
        outer = nn.sequential { outer }
      end
      return outer, inner
    end
    local saved, of_saved = model(3, nn.linear(1, 1))
    of_saved.count:tensor():fill(4)
    kit.fill(of_saved.table, ddprt.tensor { 1, 2, 3 })
    ddprt.checkpoint.save(folder, { model = saved })
    local fresh, of_fresh = model(3, nn.linear(1, 1))
    assert.is_true(rawequal(fresh, ddprt.checkpoint.load(folder, { into = { model = fresh } }).model))
    kit.expect_equal(of_saved[1].weight:tensor(), of_fresh[1].weight:tensor())
    assert.are.same({ 4, { 1, 2, 3 } }, { of_fresh.count:item(), of_fresh.table:gather():totable() })
    kit.expect_equal(of_saved[1].bias:tensor(), ddprt.checkpoint.load(folder).model[("0."):rep(31) .. "bias"])
    for message, other in pairs {
      ["0.bias'] is f32 [3] in the checkpoint, but f32 [4] here"] = model(4, nn.linear(1, 1)),
      ["extra.bias'] is in the checkpoint, but not in this model"] = model(3),
    } do
      kit.refuses({ message }, ddprt.checkpoint.load, folder, { into = { model = other } })
    end
  end)

  alone("holds a chain that is too deep for recursion, and many tensors", function(ddprt, _, folder)
    local chain
    for link = 1, 20000 do
      chain = { next = chain, t = link % 10 == 0 and ddprt.tensor(link) or nil }
    end
    ddprt.checkpoint.save(folder, chain)
    chain = ddprt.checkpoint.load(folder)
    for link = 20000, 1, -1 do
      assert((chain.t and chain.t:item()) == (link % 10 == 0 and link or nil))
      chain = chain.next
    end
  end)

  alone("fills `into` in place, views too, and changes nothing if a part does not fit", function(ddprt, _, folder)
    local kit, flat = require "spec.checkpoint.kit", ddprt.tensor { 1, 2, 3, 4 }
    local generator = ddprt.generator("shared", 3)
    ddprt.checkpoint.save(folder, { a = flat, tail = flat:narrow(1, 2, 2), b = flat:clone(), g = generator, n = 1 })
    local a, b = ddprt.zeros(4), ddprt.zeros(4)
    for message, into in pairs {
      ["b is f32 [4] in the checkpoint, but f16 [4] here"] = { a = a, b = b:to "f16" },
      ["c is not in the checkpoint"] = { a = a, c = b },
      ["n is a plain value in the checkpoint, but a tensor here"] = { a = a, n = b },
      ["b and a are one tensor here, but two"] = { a = a, b = a },
      ["b cannot be filled"] = { a = a, b = ddprt.zeros(1):expand(4) },
      ["tail is another view of a here"] = { a = a, tail = a:narrow(1, 0, 2) },
      ["g is a shared generator"] = { a = a, g = ddprt.generator "per_rank" },
    } do
      kit.refuses({ message }, ddprt.checkpoint.load, folder, { into = into })
    end
    assert.are.equal(0, a:norm(0))
    local into = { a = a, tail = ddprt.zeros(2), g = ddprt.generator "shared" }
    assert.are.equal(1, ddprt.checkpoint.load(folder, { into = into }).n)
    assert.are.same(
      { { 1, 2, 3, 4 }, { 3, 4 }, generator:number() },
      { a:totable(), into.tail:totable(), into.g:number() }
    )
  end)

  alone("keeps no tensor alive", function(ddprt, _, folder)
    local function use()
      local tree = {}
      for index = 1, 600 do
        tree[index] = index % 2 == 0 and ddprt.zeros(4) or ddprt.sharded(4):reshard()
      end
      ddprt.checkpoint.save(folder, tree)
      ddprt.checkpoint.load(folder, { into = tree })
      ddprt.checkpoint.load(folder)
    end
    local function in_use()
      for _ = 1, 3 do
        collectgarbage()
      end
      return tonumber(require("ddprt.ffi.library").C.ddprt_memory_in_use())
    end
    local before = in_use()
    use()
    assert.is_true(in_use() - before < 20 * 256) -- a tensor takes 256 bytes, and other modules may hold on to a few
  end)

  alone("is read only where it is needed", function(ddprt, world, folder)
    local kit, load = require "spec.checkpoint.kit", require "ddprt.checkpoint.load"
    ddprt.checkpoint.save(folder, { large = ddprt.zeros(300000), small = ddprt.tensor { 5 } })
    kit.flip(folder .. "/" .. kit.manifest(folder).files[1].name, 600000)
    assert.are.equal(5, load(folder, world, { subtree = { "small" } }):item())
    kit.refuses({ "bytes 524288 to 786431" }, ddprt.checkpoint.load, folder)
  end)
end)

describe("a file from Python's safetensors", function()
  alone("is read", function(ddprt)
    local file = require "ddprt.safetensors.reader" "spec/fixtures/from-python.safetensors"
    local function read(name)
      local t = ddprt.zeros(file.entries[name].shape)
      file:read(name, t)
      return t:totable()
    end
    for _, dtype in ipairs { "f64", "f32", "f16", "i64", "i32", "u8" } do
      assert.are.same({ dtype, { { 1, 2, 3 }, { 4, 5, 6 } } }, { file.entries[dtype].dtype, read(dtype) })
    end
    assert.are.same({ 2.5, {}, { 'a "note"' } }, { read "scalar é", read "empty", { file.metadata.note } })
    require("spec.checkpoint.kit").refuses({ "'mask' has the dtype 'BOOL'" }, read, "mask")
    file:close()
  end)
end)

describe("a safetensors file that all ranks write at once", function()
  it("is whole", function()
    local folder = process.folder()
    process.ranks(2, function(ddprt, _, path)
      for _ = 1, 5 do
        require("ddprt.safetensors.writer").write(path, { { name = "w", tensor = ddprt.tensor { 1, 2 } } })
      end
    end, { argument = folder .. "/model.safetensors" })
    assert.are.same({ 1, 2 }, require("spec.support.jobs").read_tensors(folder .. "/model.safetensors").w.values)
    assert.are.equal("model.safetensors\n", process.execute({ "ls", folder }).stdout)
  end)
end)

describe("a checkpoint's file", function()
  alone("has each tensor aligned for its dtype", function(ddprt, _, folder)
    local tree, widths = {}, { U8 = 1, F16 = 2, F32 = 4, I64 = 8 }
    for index, dtype in ipairs { "u8", "f16", "f32", "u8", "i64" } do
      tree[index] = ddprt.zeros({ 3 }, { dtype = dtype }):fill(index)
    end
    ddprt.checkpoint.save(folder, tree)
    local bytes = io.open(folder .. "/checkpoint-1-rank0.safetensors"):read "*a"
    local seen = 0
    for _, entry in pairs((require("dkjson").decode(bytes, 9))) do
      assert.are.equal(0, entry.data_offsets[1] % widths[entry.dtype])
      seen = seen + 1
    end
    assert.are.same({ 6, 0 }, { seen, bytes:byte() % 8 })
  end)
end)

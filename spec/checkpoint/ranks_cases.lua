--- Cases that run on 3 ranks, on every device. Each gets the world and a folder of its own to make.
local assert = require "luassert"
local ddprt = require "ddprt"
local everything = require "spec.checkpoint.everything"
local kit = require "spec.checkpoint.kit"

local save, load = ddprt.checkpoint.save, ddprt.checkpoint.load

local cases = {}

local PINWHEEL = {
  { rank = 0, offsets = { 0, 0 }, sizes = { 2, 3 } },
  { rank = 1, offsets = { 0, 3 }, sizes = { 3, 2 } },
  { rank = 0, offsets = { 3, 2 }, sizes = { 2, 3 } },
  { rank = 1, offsets = { 2, 0 }, sizes = { 3, 2 } },
  { rank = 1, offsets = { 2, 2 }, sizes = { 1, 1 } },
}
local LAYOUTS = { { dim = 1 }, { dim = -1 }, { shards = PINWHEEL } }

cases["splits evenly, with empty shards where rows run out"] = function(world)
  local shard = ddprt.sharded({ 2, 4 }):shards()[1]
  assert.are.same({ world.rank, 0 }, shard.offsets)
  assert.are.same(world.rank < 2 and { { 0, 0, 0, 0 } } or {}, shard.tensor:totable())
  assert.are.same({ ({ 0, 3, 5 })[world.rank + 1] }, ddprt.sharded(7):shards()[1].offsets)
end

cases["refuses on all ranks, and fills nothing, if one lacks a key of `only`"] = function(world, folder)
  save(folder, { all = ddprt.zeros(2):fill(1), some = world.rank ~= 1 or nil })
  local into = { all = ddprt.zeros(2) }
  kit.refuses({ "some is not in the checkpoint", "rank 1" }, load, folder, { only = { "all", "some" }, into = into })
  assert.are.same({ 0, 0 }, into.all:totable())
end

cases["keeps loaded weights that a trainer with another seed would draw again"] = function(_, folder)
  local model = ddprt.nn.linear(2, 2)
  save(folder, { model = model })
  local saved = load(folder).model.weight:totable()
  load(folder, { into = { model = model } })
  ddprt.trainer { model = model, optimizer = ddprt.optim.adam, seed = 77 }
  assert.are.same(saved, model.weight:tensor():totable())
end

cases["gathers and reshards between all layouts, dtypes and groups"] = function(world)
  local whole = kit.counting { 5, 5 }
  for _, from in ipairs(LAYOUTS) do
    local sharded = kit.fill(ddprt.sharded({ 5, 5 }, from), whole)
    kit.expect_equal(whole, sharded:gather())
    for _, to in ipairs(LAYOUTS) do
      kit.expect_shards(whole, sharded:reshard(to))
    end
  end
  local moved = kit.fill(ddprt.sharded { 5, 5 }, whole):reshard { comm = world:split(world.rank % 2), dtype = "f16" }
  assert.are.equal("f16", moved:dtype())
  assert.are.equal(({ 3, 5, 2 })[world.rank + 1], moved:shards()[1].sizes[1])
  kit.expect_equal(whole, moved:gather())
end

cases["gives each rank every kind of value back"] = function(world, folder)
  save(folder, everything.make(world))
  everything.check(load(folder), world)
end

cases["loads any layout into any other, or into a whole tensor"] = function(_, folder)
  local whole, tree = kit.counting({ 5, 5 }):to "f32", {}
  for index, layout in ipairs(LAYOUTS) do
    tree[index] = kit.fill(ddprt.sharded({ 5, 5 }, layout), whole)
  end
  tree[4] = whole
  save(folder, tree)
  for _, layout in ipairs(LAYOUTS) do
    local into = {}
    for index in ipairs(tree) do
      into[index] = ddprt.sharded({ 5, 5 }, layout)
    end
    for index, sharded in ipairs(load(folder, { into = into })) do
      assert.is_true(rawequal(into[index], sharded))
      kit.expect_shards(whole, sharded)
    end
  end
  kit.expect_equal(whole, load(folder, { into = { [3] = ddprt.zeros({ 5, 5 }):transpose() } })[3])
end

cases["stores what is equal once, and shares out the writing"] = function(world, folder)
  local tree = { rank = world.rank, equal = { text = ("x"):rep(40000), numbers = {} } }
  for index = 1, 5 do
    tree.equal[index] = ddprt.zeros(10000):fill(index)
  end
  for index = 1, 1000 do
    tree.equal.numbers[index] = index
  end
  save(folder, tree)
  for index, file in ipairs(kit.manifest(folder).files) do
    assert.are.equal(80000, file.index_offset - file.data_offset)
    assert.is_true(index == 1 or file.nbytes - file.index_offset < 100)
  end
  local loaded = load(folder)
  assert.are.same({ world.rank, 50000, 1000 }, { loaded.rank, loaded.equal[5]:sum(), loaded.equal.numbers[1000] })
end

cases["makes overlapping, reordered, nested and narrowed groups again"] = function(world, folder)
  local tree = { low = world:group { 0, 1 }, high = world:group { 2, 1 } }
  tree.nested = tree.high and tree.high:group { 1, 0 }
  tree.narrowed = world:with_wire "bf16"
  tree.sharded = tree.high and kit.fill(ddprt.sharded(3, { comm = tree.high }), ddprt.tensor { 4, 5, 6 })
  save(folder, tree)
  local loaded = load(folder)
  for _, group in ipairs { { "low", 0, 1 }, { "high", 2, 1 }, { "nested", 1, 2 } } do
    local comm = loaded[group[1]]
    assert.are.equal(tree[group[1]] ~= nil, comm ~= nil)
    local ranks = comm and comm:allgather(ddprt.tensor(world.rank))
    if ranks then assert.are.same({ group[2], group[3] }, { ranks[1]:item(), ranks[2]:item() }) end
  end
  assert.are.equal(256, loaded.narrowed:allreduce(ddprt.tensor { 257 }, "max"):item())
  if tree.high then assert.are.same({ 4, 5, 6 }, loaded.sharded:gather():totable()) end
end

cases["loads onto the world what a group saved"] = function(world, folder)
  local group, whole = world:group { 2, 0 }, kit.counting { 5, 2 }
  local part = group and kit.fill(ddprt.sharded({ 5, 2 }, { comm = group, dtype = "i32" }), whole)
  if group then save(folder .. "/by group", { a = part, b = { part:reshard { dim = 2 } } }, { comm = group }) end
  save(folder .. "/by world", { inner = group and { a = part } })
  local loaded = load(folder .. "/by group")
  assert.are.same({ world.rank < 2 and 2 or 1, 2 }, loaded.a:shards()[1].sizes)
  kit.expect_equal(whole, loaded.b[1]:gather())
  local into = { inner = { a = ddprt.sharded({ 5, 2 }, { dtype = "i32" }) } }
  kit.expect_equal(whole, load(folder .. "/by world", { into = into }).inner.a:gather())
end

cases["refuses on all ranks what one cannot save"] = function(world, folder)
  local tree = { hooks = { { schedule = world.rank == 1 and print or 0 } } }
  tree.later = world:allreduce(ddprt.tensor { 1 }, "sum", { async = true })
  kit.refuses({ "hooks[1].schedule is a function", "on rank 1" }, save, folder, tree)
  kit.refuses({ "rank 0 names the folder" }, save, folder .. world.rank, {})
  local unlike = { w = ddprt.sharded({ 3, 3 }, { dim = world.rank == 2 and 2 or 1 }) }
  kit.refuses({ "w is sharded over rank 2 too", "another layout" }, save, folder, unlike)
  assert.are.same({}, kit.list(folder))
end

cases["finds damage in any rank's file on all ranks, and leaves `into` alone"] = function(world, folder)
  save(folder, { mine = ddprt.zeros(200000):fill(world.rank + 1) })
  for _, file in ipairs(kit.manifest(folder).files) do
    for _, offset in ipairs { 0, 20, file.data_offset + 400000, file.index_offset - 1, file.nbytes - 1 } do
      local into = { mine = ddprt.zeros(200000) }
      world:barrier()
      if world.rank == 0 then kit.flip(folder .. "/" .. file.name, offset) end
      kit.refuses({ file.name .. " is damaged" }, load, folder, { into = into })
      if world.rank == 0 then kit.flip(folder .. "/" .. file.name, offset) end
      assert.are.equal(0, into.mine:norm(0))
    end
  end
end

--- On CUDA these go through the host in pieces.
cases["streams large strided tensors"] = function(world, folder)
  local alone, whole = world:split(world.rank), kit.counting { 1, 1100, 1001 }
  if world.rank > 0 then return end
  save(folder, { whole:transpose() }, { comm = alone })
  local into = ddprt.zeros({ 1, 1100, 1001 }, { dtype = "i32" })
  load(folder, { comm = alone, into = { into:transpose() } })
  kit.expect_equal(whole:to "cpu", into:to "cpu")
end

return cases

local devices = require "spec.support.devices"
local manual = require "spec.support.manual"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function cases(case)
  case("powersgd.lua equals the built-in, from the same Q", function(ddprt, _, kit)
    local shapes = { { "bias", { 16 } }, { "conv", { 16, 4, 3, 3 } } }
    local example, states = kit.watched(dofile "examples/hooks/powersgd.lua")
    local built_in, built_in_states = kit.watched(ddprt.hooks.powersgd { rank = 2 })
    local mine, theirs = kit.run(example, shapes), kit.run(built_in, shapes)
    mine:step()
    theirs:step()
    built_in_states[1].q:view(2, 36):copy(states[1].q[1]:transpose())
    built_in_states[1].residual:copy(states[1].residual)
    for _ = 1, 3 do
      local got, wanted = mine:step(), theirs:step()
      kit.close(wanted.conv, got.conv, 1e-4)
      kit.close(wanted.bias, got.bias, 1e-6)
    end
    kit.close(built_in_states[1].residual:totable(), states[1].residual:totable(), 1e-4, "the residual")
    assert.equal(4 * (16 + 2 * (16 + 36)), mine.records[1].payload_bytes)
  end)

  case("random_k.lua sends the mean at a tenth of the positions, which change", function(_, _, kit)
    local run, chosen = kit.run(dofile "examples/hooks/random_k.lua", { { "w", { 200 } } }), { {}, {} }
    local results, means = run:history(2)
    for i = 1, 200 do
      for step = 1, 2 do
        local owed = step == 2 and results.w[1][i] == 0 and means.w[1][i] or 0
        if results.w[step][i] ~= 0 then
          table.insert(chosen[step], i)
          assert.near(means.w[step][i] + owed, results.w[step][i], 1e-5)
        end
      end
    end
    assert.same({ 20, 20, 2 * 4 * 20 }, { #chosen[1], #chosen[2], run:payload_bytes() })
    assert.are_not.same(chosen[1], chosen[2])
  end)

  case("threshold.lua gathers 0, 1 and 5 values, and then none", function(_, world, kit)
    local run = kit.run(dofile "examples/hooks/threshold.lua", { { "w", { 100 } } })
    local counts = { 0, 1, 5 }
    local results, means = run:step(function(_, rank)
      return kit.reference.list(100, function(i)
        return i <= counts[rank + 1] and -6 or 0
      end)
    end)
    kit.close(means.w, results.w, 1e-6)
    assert.equal(8 * counts[world.rank + 1], run.record.payload_bytes)
    assert.near(counts[world.rank + 1] / 100, run.record.logged.share_sent, 1e-12)
    local ones = kit.reference.list(100, function()
      return 1
    end)
    kit.close(kit.reference.zeros(100), run:step(kit.always(ones)).w, 0)
    assert.equal(0, run.record.payload_bytes)
  end)

  case("tiled_topk.lua sends 14 bits for each of a tile's largest, and keeps the rest", function(_, world, kit)
    local shapes = { { "conv", { 70, 8, 4, 4 } }, { "bias", { 134 } }, { "scale", { 1 } } }
    local tilings = { conv = { 35, 64, 128 }, bias = { 1, 2, 134 }, scale = { 1, 1, 1 } } -- a tile's sides, and a row
    local reference, errors = kit.reference, {}

    --- Subtracts what is sent from `wanted`, and returns it.
    local function send(wanted, height, width, row)
      local tiles, kept = {}, {}
      for i = 0, #wanted - 1 do
        local tile = math.floor(i / row / height) * row / width + math.floor(i % row / width) + 1
        tiles[tile] = tiles[tile] or {}
        table.insert(tiles[tile], i + 1)
      end
      for _, tile in ipairs(tiles) do
        table.sort(tile, function(a, b)
          local left, right = math.abs(wanted[a]), math.abs(wanted[b])
          return left > right or left == right and a < b
        end)
        table.move(tile, 1, math.min(64, #tile), #kept + 1, kept)
      end
      local mean, squares, codes, sums, counts = 0, 0, {}, {}, {}
      for _, i in ipairs(kept) do
        mean = mean + wanted[i] / #kept
      end
      for _, i in ipairs(kept) do
        squares = squares + (wanted[i] - mean) ^ 2
      end
      local step = squares > 0 and 1.5 * math.sqrt(squares / (#kept - 1)) or 1
      for _, i in ipairs(kept) do
        local code = math.max(0, math.min(3, math.floor((wanted[i] - mean) / step + 2.5)))
        codes[i], sums[code], counts[code] = code, (sums[code] or 0) + wanted[i], (counts[code] or 0) + 1
      end
      local sent = reference.zeros(#wanted)
      for _, i in ipairs(kept) do
        sent[i] = sums[codes[i]] / counts[codes[i]]
        wanted[i] = wanted[i] - sent[i]
      end
      return sent
    end

    local run = kit.run(dofile "examples/hooks/tiled_topk.lua", shapes)
    for _ = 1, 3 do
      local results, _, given = run:step()
      for name, tiling in pairs(tilings) do
        local sent = reference.list(world.size, function(index)
          local key, gradient = name .. index, given[name][index]
          errors[key] = reference.add(gradient, errors[key] or reference.zeros(#gradient), 0.95)
          return send(errors[key], unpack(tiling))
        end)
        kit.close(reference.mean(sent), results[name], 1e-5, name)
      end
    end
    assert.equal(math.ceil(14 * (4 * 64 + 134 + 1) / 8) + 3 * 4 * 4, run.record.payload_bytes)
  end)

  case("dgc.lua sends a thousandth of each matrix's momentum, and clears it there", function(_, world, kit)
    local method, reference, kept = dofile "examples/methods/dgc.lua"(), kit.reference, {}
    local run = kit.run(method.hook, { { "conv", { 25, 9, 3, 3 } }, { "bias", { 7 } }, { "empty", { 0, 2 } } })
    for _ = 1, 3 do
      local results, _, given = run:step()
      for name, k in pairs { conv = 3, bias = 7 } do
        local sent = reference.list(world.size, function(index)
          local zeros = reference.zeros(#results[name])
          local last = kept[name .. index] or { u = zeros, v = zeros }
          local u = reference.add(given[name][index], last.u, 0.9)
          local v = reference.add(last.v, u)
          local top, positions = reference.topk(v, k)
          for _, position in ipairs(positions) do
            v[position + 1], u[position + 1] = 0, name == "bias" and u[position + 1] or 0
          end
          kept[name .. index] = { u = u, v = v }
          return top
        end)
        kit.close(reference.mean(sent), results[name], 1e-6, name)
      end
    end
    assert.equal(8 * 3 + 4 * 7, run.record.payload_bytes)
    local warming = kit.run(dofile "examples/methods/dgc.lua"({ warmup = 2 }).hook, { { "w", { 40, 50 } } })
    warming:history(3)
    assert.equal(8 * (500 + 32 + 2), warming:payload_bytes())
    assert.same({ 0, false }, { method.optimizer.options.momentum, method.clip_norm })
  end)

  case("accordion.lua lowers the rank of the layer whose norm has settled", function(ddprt, _, kit)
    local run = kit.run(dofile "examples/hooks/accordion.lua", { { "steady", { 20, 20 } }, { "fading", { 20, 30 } } })
    local steady, fading = ddprt.tensor(kit.low_rank(20, 20, 1)), ddprt.tensor(kit.low_rank(20, 30, 1))
    for _ = 1, 101 do
      run.views.steady:copy(steady)
      run.views.fading:copy(fading:mul(0.97))
      run:reduce()
    end
    assert.same(
      { 4 * (4 * 40 + 4 * 50), 4 * (40 + 4 * 50) },
      { run.records[100].payload_bytes, run.records[101].payload_bytes }
    )
    kit.close(steady:totable(), kit.flat(run.views.steady), 1e-3)
  end)

  case("accordion.lua is PowerSGD at its high rank under a mask that changes", function(ddprt, _, kit)
    local policy = {
      on_gradients = function(bucket)
        local mask = ddprt.zeros_like(bucket:buffer(), { dtype = "u8" }):fill(1)
        mask:narrow(1, 0, 50 * bucket:step()):fill(0)
        bucket:buffer():where(mask, 0)
        bucket:reduce { mask = mask }
      end,
    }
    local function results(hook)
      return (kit.run(hook, { { "w", { 20, 20 } } }, { policy = policy }):history(2))
    end
    assert.same(results(ddprt.hooks.powersgd { rank = 4 }), results(dofile "examples/hooks/accordion.lua"))
  end)

  case("scaled_sign.lua is the built-in sign on a bucket of one parameter", function(ddprt, _, kit)
    local wanted = kit.run(ddprt.hooks.sign, { { "w", { 77 } } }):history(3)
    kit.close(wanted.w[3], kit.run(dofile "examples/hooks/scaled_sign.lua", { { "w", { 77 } } }):history(3).w[3], 1e-5)
  end)
end

devices.describe("the example hooks", function(device)
  together(3, device, cases)
end)

describe("docs/hooks.md #cpu", function()
  it("has snippets that are all working hooks", function()
    local snippets = manual.snippets "docs/hooks.md"
    assert.is_true(#snippets >= 5)
    process.ranks(2, function(_, _, paths)
      local kit = require "spec.hooks.support.kit"
      for index, path in ipairs(paths) do
        local hook = dofile(path)
        local results, means = kit.run(hook, { { "1.weight", { 30, 40 } }, { "1.bias", { 30 } } }):history(12)
        local got, wanted = kit.reference.mean(results["1.weight"]), kit.reference.mean(means["1.weight"])
        local cosine = kit.reference.dot(got, wanted) / kit.reference.norm(got) / kit.reference.norm(wanted)
        assert(cosine > 0.3, ("snippet %d does not follow the mean: %g"):format(index, cosine))
      end
    end, { argument = snippets })
  end)
end)

local devices = require "spec.support.devices"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function kernel_cases(case)
  case("top-k picks as a sort does, and keeps the rest in the residual", function(ddprt, _, kit)
    local reference = kit.reference
    for _, size in ipairs { { 0, 0 }, { 1, 1 }, { 31, 5 }, { 64, 64 }, { 1000, 31 }, { 70001, 700 } } do
      local count, k = unpack(size)
      local g, r = kit.whole_noise(count, 1), kit.noise(count, 2)
      local framed = ddprt.zeros(count + 2):fill(99)
      local residual, buffer = framed:narrow(1, 1, count):copy(ddprt.tensor(r)), ddprt.tensor(g)
      local values, positions = ddprt.compress.topk_encode(buffer, k, { residual = residual })
      local sum = kit.flat(ddprt.tensor(reference.add(g, r))) -- rounded to f32
      local kept, wanted = reference.topk(sum, k)
      assert.same(wanted, positions:totable())
      kit.close(reference.add(sum, kept, -1), residual:totable(), 0, "the residual")
      kit.close(g, buffer:totable(), 0, "the buffer")
      assert.same({ 99, 99 }, { framed:narrow(1, 0, 1):item(), framed:narrow(1, count + 1, 1):item() })
      kit.close(kept, ddprt.compress.topk_decode(buffer, { values }, { positions }):totable(), 0)
      assert.same(select(2, reference.topk(g, k)), select(2, ddprt.compress.topk_encode(ddprt.tensor(g), k)):totable())
    end
  end)

  case("top-k is right where a sample of a long buffer misleads", function(ddprt, _, kit)
    local count = 2 ^ 16 + 5
    local function picked(x, k)
      return select(2, ddprt.compress.topk_encode(ddprt.zeros_like(x), k, { residual = x:clone() })):totable()
    end
    local function from(first, k)
      return kit.reference.list(k, function(i)
        return first + i - 1
      end)
    end
    assert.same(from(0, 100), picked(ddprt.zeros(count), 100)) -- all tie, so that the list of candidates fills
    local late = ddprt.zeros(count):fill(1)
    late:narrow(1, count - 3, 3):fill(-2)
    assert.same({ 0, 1, count - 3, count - 2, count - 1 }, picked(late, 5))
    assert.same(from(count - 9, 9), picked(ddprt.tensor(from(0, count)), 9))
    -- Only the places that the CPU samples are large, so too few values reach its bound.
    local sampled = kit.reference.zeros(count)
    for i = 0, 8191 do
      sampled[i * 8 + math.floor(i * 2654435761 % 2 ^ 32 * 8 / 2 ^ 32) + 1] = i + 1
    end
    assert.same(select(2, kit.reference.topk(sampled, 9000)), picked(ddprt.tensor(sampled), 9000))
  end)

  case("top-k is right where a few stretches of a long buffer hold most of the large values", function(ddprt, _, kit)
    local count, reference = 60000, kit.reference
    local g = kit.noise(count, 3)
    for i = 20000, 24000 do
      g[i] = 1.9 + g[i] / 1000
    end
    g[7], g[count] = -50, 50
    local residual = ddprt.zeros(count)
    local values, positions = ddprt.compress.topk_encode(ddprt.tensor(g), 3000, { residual = residual })
    g = kit.flat(ddprt.tensor(g))
    local kept, wanted = reference.topk(g, 3000)
    assert.same(wanted, positions:totable())
    kit.close(reference.add(g, kept, -1), residual:totable(), 0, "the residual")
    kit.close(kept, ddprt.compress.topk_decode(residual, { values }, { positions }):totable(), 0)
  end)

  case("top-k takes a large share of a long buffer", function(ddprt)
    local count = ddprt.zeros(1):device() == "cpu" and 2 ^ 19 or 2 ^ 13
    local x = ddprt.generator("shared", 1):normal(ddprt.zeros(count))
    for _, k in ipairs { math.floor(count / 3), math.floor(count / 3) + 1, count } do
      local residual = ddprt.zeros(count)
      local values = ddprt.compress.topk_encode(x, k, { residual = residual })
      assert.equal(count - k, residual:norm(0))
      assert.is_true(values:abs():min() >= residual:norm(math.huge))
    end
  end)

  case("top-k decodes senders of unequal counts", function(ddprt, _, kit)
    local function at(list)
      return ddprt.tensor(list, { dtype = "i32" })
    end
    local buffer, wanted = ddprt.zeros(40000):fill(7), kit.reference.zeros(40000)
    local values = { ddprt.tensor { 3, 6, 9 }, ddprt.tensor {}, ddprt.tensor { 12, -3 } }
    ddprt.compress.topk_decode(buffer, values, { at { 0, 16383, 16384 }, at {}, at { 16384, 39999 } })
    wanted[1], wanted[16384], wanted[16385], wanted[40000] = 1, 2, 7, -1
    kit.close(wanted, buffer:totable(), 0)
  end)

  case("signs have a scale for each part, of any size", function(ddprt, _, kit)
    local reference, counts, count = kit.reference, { 1, 0, 31, 32, 33, 63, 64, 65, 4097, 66000, 0 }, 70386
    local g, r = kit.noise(count, 1), kit.noise(count, 2)
    local framed = ddprt.zeros(count + 2):fill(99)
    local residual = framed:narrow(1, 1, count):copy(ddprt.tensor(r))
    local fed = ddprt.compress.sign_encode(ddprt.tensor(g), { counts = counts, residual = residual })
    local plain = ddprt.compress.sign_encode(ddprt.tensor(g), { counts = counts })
    assert.equal(9 + 1 + 1 + 1 + 2 + 2 + 2 + 3 + 129 + 2063, fed:numel())
    local sum = reference.add(g, r)
    local sent = reference.sign(sum, counts)
    kit.close(reference.add(sum, sent, -1), residual:totable(), 1e-6, "the residual")
    ddprt.compress.sign_decode(residual, { fed, plain, fed }, { counts = counts })
    kit.close(reference.mean { sent, reference.sign(g, counts), sent }, residual:totable(), 1e-6)
    assert.same({ 99, 99 }, { framed:narrow(1, 0, 1):item(), framed:narrow(1, count + 1, 1):item() })
  end)

  case("payloads are laid out as documented", function(ddprt)
    local ONE, TWO, FOUR = 0x3f800000, 0x40000000, 0x40800000
    assert.same(
      { TWO, 0x5, ONE, 0 },
      ddprt.compress.sign_encode(ddprt.tensor { 4, -2, 0, -1 }, { counts = { 3, 1 } }):totable()
    )
    local payload = ddprt.compress.quantize_encode(ddprt.tensor { 4, 1, 2.2, 2.9, 2 }, { bits = 2, block = 4 })
    assert.same({ ONE, FOUR, 3 + 0 * 4 + 1 * 16 + 2 * 64, TWO, TWO, 0 }, payload:totable())
  end)

  case("quantising rounds to the nearest level, for any bits and block", function(ddprt, _, kit)
    local sizes = { { 0, 8 }, { 1, 512 }, { 5, 1 }, { 33, 7 }, { 1025, 512 }, { 3000, 1301 }, { 66000, 4096 } }
    for index, size in ipairs(sizes) do
      for _, bits in ipairs(size[1] < 10000 and { 2, 4, 8 } or { 4 }) do
        local count, format = size[1], { bits = bits, block = size[2] }
        local x, framed = kit.noise(count, index), ddprt.zeros(count + 2):fill(99)
        local view = framed:narrow(1, 1, count):copy(ddprt.tensor(x))
        local payload = ddprt.compress.quantize_encode(view, format)
        local zeros = ddprt.compress.quantize_encode(ddprt.zeros(count), format)
        local got = ddprt.compress.quantize_decode(view, { payload, zeros, payload }, format):totable()
        local wanted, steps = kit.reference.quantize(x, bits, size[2])
        for i = 1, count do
          -- Within rounding of halfway, either level will do.
          local decoded, slack = got[i] * 1.5, 1e-4 * steps[i] + 1e-6
          local is_halfway = math.abs(math.abs(decoded - x[i]) - steps[i] / 2) <= slack
          assert(
            math.abs(decoded - wanted[i]) <= slack or is_halfway,
            ("value %d of %d, %d bits"):format(i, count, bits)
          )
        end
        assert.same({ 99, 99 }, { framed:narrow(1, 0, 1):item(), framed:narrow(1, count + 1, 1):item() })
      end
    end
  end)

  case("signs and quantising work at any scale that f32 holds", function(ddprt, _, kit)
    for _, scale in ipairs { 0, 1e-36, 1e38 } do
      local x = kit.reference.scaled({ -3, -1, 1, 3, 3, -3 }, scale)
      local t, format = ddprt.tensor(x), { bits = 2 }
      local quantized, signs = ddprt.compress.quantize_encode(t, format), ddprt.compress.sign_encode(t)
      kit.close(x, ddprt.compress.quantize_decode(t, { quantized, quantized }, format):totable(), 1e-6)
      kit.close(kit.reference.sign(x, { 6 }), ddprt.compress.sign_decode(t, { signs, signs }):totable(), 1e-6)
    end
  end)

  case("stochastic rounding has no bias, and draws afresh for each block and call", function(ddprt, _, kit)
    local x = ddprt.zeros({ 16, 256 }):fill(1.25)
    x:narrow(2, 0, 1):fill(0)
    x:narrow(2, 1, 1):fill(3)
    local function rounded(generator)
      local payload = ddprt.compress.quantize_encode(x, { bits = 2, block = 256, generator = generator })
      return ddprt.compress.quantize_decode(ddprt.zeros_like(x), { payload }, { bits = 2, block = 256 })
    end
    local generator = ddprt.generator("shared", 1)
    local first, second = rounded(generator), rounded(generator)
    local inner = first:narrow(2, 2, 254)
    assert.equal(16 * 254, inner:eq(1):sum() + inner:eq(2):sum())
    assert.near(1.25, inner:mean(), 0.03) -- over 4 deviations of the mean of 4064 draws
    assert.same({ 0, 3 }, { first:narrow(2, 0, 1):max(), first:narrow(2, 1, 1):min() })
    assert.are_not.same(first:totable()[1], first:totable()[2])
    assert.are_not.same(kit.flat(first), kit.flat(second))
    assert.same(kit.flat(first), kit.flat(rounded(ddprt.generator("shared", 1))))
  end)

  case("take strided and 16-bit tensors", function(ddprt)
    local x = ddprt.tensor({ { 1, -4 }, { 3, 2 } }, { dtype = "bf16" }):transpose()
    local values, positions = ddprt.compress.topk_encode(x, 2)
    assert.same({ { 3, -4 }, { 1, 2 } }, { values:totable(), positions:totable() })
    assert.same(
      { { 2.5, 2.5 }, { -2.5, 2.5 } },
      ddprt.compress.sign_decode(x, { ddprt.compress.sign_encode(x) }):totable()
    )
  end)

  case("refuse bad arguments", function(ddprt, _, kit)
    local compress, refuses, x = ddprt.compress, kit.refuses, ddprt.zeros(8)
    local function decode_at(list)
      compress.topk_decode(x, { ddprt.zeros(#list) }, { ddprt.tensor(list, { dtype = "i32" }) }):sum()
    end
    refuses("position 8 is out of range", decode_at, { 1, 8 })
    refuses("position -1 is out of range", decode_at, { -1 })
    refuses("positions must ascend, but 2 follows 5", decode_at, { 5, 2 })
    refuses("positions must ascend, but 5 follows 5", decode_at, { 5, 5 })
    refuses("the positions must be i32", compress.topk_decode, x, { x }, { x })
    refuses("8 values at 2 positions", compress.topk_decode, x, { x }, { ddprt.zeros(2) })
    refuses("2 tensors of values, but 1 of positions", compress.topk_decode, x, { x, x }, { x })
    refuses("must be a list of tensors", compress.topk_decode, x, x, x)
    refuses("cannot take the top 9 of 8", compress.topk_encode, x, 9)
    refuses("cannot take the top 0 of 8", compress.topk_encode, x, 0)
    refuses("the residual has shape [7]", compress.topk_encode, x, 1, { residual = ddprt.zeros(7) })
    refuses("did you mean 'residual'", compress.sign_encode, x, { residal = x })
    refuses("the buffer must be f32, f16 or bf16, not i32", compress.sign_encode, x:to "i32")
    refuses("the counts add up to 7, but the buffer has 8", compress.sign_encode, x, { counts = { 3, 4 } })
    refuses("the counts add up to more than", compress.sign_encode, x, { counts = { 3, 2 ^ 53 } })
    refuses("each count must be", compress.sign_encode, x, { counts = { -1, 9 } })
    refuses("has 2 elements, not 8", compress.sign_decode, x, { x })
    refuses("a payload must be i32", compress.sign_decode, x, { ddprt.zeros(2) })
    refuses("must be a list of tensors", compress.sign_decode, x, {})
    refuses("bits must be 2, 4 or 8, not 3", compress.quantize_encode, x, { bits = 3 })
    refuses("generator must be a generator", compress.quantize_encode, x, { generator = 1 })
    local payload = compress.quantize_encode(x)
    refuses("has 3 elements, not 4", compress.quantize_decode, x, { payload }, { bits = 2 })
    payload:close()
    refuses("closed", compress.quantize_decode, x, { payload })
  end)
end

--- The bytes of what the decoders make of fixed payloads.
local function decoded_bits(ddprt)
  local kit, bytes_of = require "spec.hooks.support.kit", require("ddprt.ffi.values").to_bytes
  local x, out, compress = ddprt.tensor(kit.noise(999, 1)), ddprt.zeros(999), ddprt.compress
  local quantized, signs = compress.quantize_encode(x), compress.sign_encode(x)
  local values, positions = compress.topk_encode(x, 99)
  return {
    bytes_of(compress.quantize_decode(out, { quantized, quantized, quantized })),
    bytes_of(compress.sign_decode(out, { signs, signs, signs })),
    bytes_of(compress.topk_decode(out, { values, values, values }, { positions, positions, positions })),
  }
end

local function on_path(path, threads)
  return devices.with(devices.cpu, { env = { DDPRT_CPU_PATH = path }, flags = { "--threads", threads } })
end

local scalar_bits

local function describe_kernels(device)
  together(1, device, kernel_cases)
  it("decode to the same bits as the scalar path", function()
    scalar_bits = scalar_bits or process.ranks(1, decoded_bits, on_path("scalar", 1))[1]
    assert.same(scalar_bits, process.ranks(1, decoded_bits, device)[1])
  end)
end

devices.describe("the codecs", function(device)
  describe_kernels(devices.with(device, { flags = { "--threads", 2 } }))
end)

for _, path in ipairs(require("ddprt.ffi.device").cpu_paths()) do
  describe(("the codecs on one thread of the %s path #cpu"):format(path), function()
    if path == "scalar" then return together(1, on_path(path, 1), kernel_cases) end
    describe_kernels(on_path(path, 1))
  end)
end

local devices = require "spec.support.devices"
local process = require "spec.support.process"
local together = require "spec.hooks.support.together"

local function cases(case)
  case("round as the definitions do, for any block and count, and keep the rest", function(ddprt, _, kit)
    local compress, reference, scaled = ddprt.compress, kit.reference, require "spec.hooks.support.scaled"
    local sizes = { { 0, 32 }, { 1, 32 }, { 5, 1 }, { 33, 7 }, { 99, 16 }, { 300, 32 }, { 200, 48 }, { 1200, 1029 } }
    for index, size in ipairs(sizes) do
      for _, format in ipairs(scaled.FORMATS) do
        local count, block = unpack(size)
        local g, r, what = kit.noise(count, index), kit.noise(count, 20 + index), format .. " " .. block
        local framed, buffer, rows = ddprt.zeros(count + 2):fill(99), ddprt.tensor(g), math.ceil(count / block) + 2
        local view, codec = framed:narrow(1, 1, count):copy(ddprt.tensor(r)), { format = format, block = block }
        local fed = compress.scaled_encode(buffer, { format = format, block = block, rows = rows, residual = view })
        local plain = compress.scaled_encode(buffer, { format = format, block = block, rows = rows })
        assert.same({ rows, scaled.row_bytes(format, block) }, fed:shape())
        assert.equal(0, fed:narrow(1, rows - 2, 2):norm(0))
        local sum = reference.add(g, r)
        local sent = scaled.rounded(sum, format, block)
        kit.close(reference.add(sum, sent, -1), view:totable(), 2e-7, what, reference.norm(sum))
        compress.scaled_decode(view, { fed, plain, fed }, codec)
        kit.close(reference.mean { sent, scaled.rounded(g, format, block), sent }, view:totable(), 2e-7, what)
        assert.same({ 99, 99 }, { framed:narrow(1, 0, 1):item(), framed:narrow(1, count + 1, 1):item() })
        assert.same(g, buffer:totable())
      end
    end
  end)

  case("have every Microscaling value, round ties to even, and saturate", function(ddprt)
    local compress, scaled = ddprt.compress, require "spec.hooks.support.scaled"
    for format, past_the_top in pairs { mxfp4 = 7.75, mxfp8 = 511 } do
      for _, scale in ipairs { 1, 2 ^ -130, 2 ^ -120, 2 ^ 119 } do
        local x, levels = {}, scaled.LEVELS[format]
        for code, level in ipairs(levels) do
          local gap = (levels[code + 1] or past_the_top) - level
          for _, share in ipairs { 0, 0.375, 0.5, 0.625 } do
            x[#x + 1], x[#x + 2] = (level + share * gap) * scale, -(level + share * gap) * scale
          end
        end
        local t, codec = ddprt.tensor(x), { format = format, block = #x }
        local got = compress.scaled_decode(t, compress.scaled_encode(t, codec), codec):totable()
        assert.same(scaled.rounded(x, format, #x), got)
      end
    end
  end)

  case("take zeros and the ends of f32's range, in a mean of any count", function(ddprt, _, kit)
    local compress, scaled = ddprt.compress, require "spec.hooks.support.scaled"
    local LARGEST = (2 - 2 ^ -23) * 2 ^ 127
    for _, format in ipairs(scaled.FORMATS) do
      for _, top in ipairs { 0, 2 ^ -140, 2 ^ -127, 2 ^ -64, 2 ^ -65, 1e30, LARGEST } do
        local t, codec = ddprt.tensor { top, -top, top / 3, 0, top * 0.6 }, { format = format }
        local payload, wanted = compress.scaled_encode(t, codec), scaled.rounded(t:totable(), format, 32)
        for _, senders in ipairs { 1, 3, 8 } do
          local stack = payload:view(1, 1, -1):expand { senders, 1, payload:numel() }
          local got = compress.scaled_decode(ddprt.zeros(5), stack, codec):totable()
          -- Subnormal sums round to multiples of 2^-149.
          kit.close(wanted, got, 1, format .. " " .. top, 4e-7 * top + senders * 2 ^ -149)
        end
      end
    end
  end)

  case("decode a block with inf or NaN to NaN, and no other", function(ddprt)
    for _, format in ipairs(require("spec.hooks.support.scaled").FORMATS) do
      local t, codec = ddprt.tensor { 1, math.huge, 2, 2, 0 / 0, 0 }, { format = format, block = 2 }
      ddprt.compress.scaled_decode(t, ddprt.compress.scaled_encode(t, codec), codec)
      assert.same({ 0, 0, 1, 1, 0, 0 }, t:eq(t):totable())
    end
  end)

  case("decode every byte as the plain codes do, also those that no encoder makes", function(ddprt, _, kit)
    local bytes = ddprt.tensor(
      kit.reference.list(256, function(i)
        return i - 1
      end),
      { dtype = "u8" }
    )
    for format, how in pairs {
      mxfp8 = { scale = { 127 }, wanted = bytes:decode "e4m3" },
      mxfp4 = { scale = { 127 }, wanted = bytes:unpack_bits(512, 4):decode "e2m1" },
      int8 = { scale = { 0, 0, 0xfe, 0x42 }, wanted = bytes:decode "int8" },
      int4 = { scale = { 0, 0, 0xe0, 0x40 }, wanted = bytes:unpack_bits(512, 4):decode "int4" },
    } do
      local payload, wanted = ddprt.cat { ddprt.tensor(how.scale, { dtype = "u8" }), bytes }, how.wanted
      local codec = { format = format, block = wanted:numel() }
      local got = ddprt.compress.scaled_decode(ddprt.zeros_like(wanted), payload:view(1, -1), codec)
      kit.close(wanted:where(wanted:eq(wanted), 999):totable(), got:where(got:eq(got), 999):totable(), 1e-7, format)
    end
  end)

  case("are laid out as documented", function(ddprt)
    local function rows(values, format)
      return ddprt.compress.scaled_encode(ddprt.tensor(values), { format = format, block = 3 }):totable()
    end
    assert.same({ { 0, 0, 0xe0, 0x40, 0xf7, 0x02 }, { 0, 0, 0, 0x40, 0x09, 0 } }, rows({ 7, -1, 2, -2 }, "int4"))
    assert.same({ { 0, 0, 0x80, 0x3f, 0x81, 32, 0 } }, rows({ -1, 0.25 }, "int8"))
    assert.same({ { 128, 0x97, 0x03 } }, rows({ 12, -1, 3 }, "mxfp4"))
    assert.same({ { 119, 0x78, 0xf0, 0 } }, rows({ 1, -0.5 }, "mxfp8"))
  end)

  case("refuse what does not fit", function(ddprt, _, kit)
    local encode, decode, x = ddprt.compress.scaled_encode, ddprt.compress.scaled_decode, ddprt.zeros(40)
    local payload = encode(x)
    kit.refuses("one of int4, int8, mxfp8, mxfp4", encode, x, { format = "e2m1" })
    kit.refuses("need a payload of 2 rows, not 1", encode, x, { rows = 1 })
    kit.refuses("the residual", encode, x, { residual = ddprt.zeros(39) })
    kit.refuses("rows of 17 bytes, not 20", decode, x, payload, { format = "mxfp4" })
    kit.refuses("need a payload of 3 rows, not 2", decode, ddprt.zeros(65), payload)
    kit.refuses("has 2 dimensions", decode, x, payload:view(-1))
    kit.refuses("must be u8", decode, x, payload:to "i32")
    kit.refuses("payload 2 has shape", decode, x, { payload, encode(x, { rows = 3 }) })
    kit.refuses("no payloads", decode, x, ddprt.zeros({ 0, 2, 20 }, { dtype = "u8" }))
  end)
end

--- Digests of the payloads, residuals and means of a buffer that is long enough for threads.
local function digests(ddprt, _, count)
  local kit, digest, found = require "spec.hooks.support.kit", require("ddprt.ffi.storage").digest, {}
  local x, out = ddprt.tensor(kit.noise(count, 1)), ddprt.zeros(count)
  for index, format in ipairs(require("spec.hooks.support.scaled").FORMATS) do
    local block, residual = ({ 32, 100, 16, 32 })[index], x:clone():mul(0.25)
    local fed = ddprt.compress.scaled_encode(x, { format = format, block = block, residual = residual })
    local plain = ddprt.compress.scaled_encode(x, { format = format, block = block })
    ddprt.compress.scaled_decode(out, { fed, plain, fed }, { format = format, block = block })
    found[format] = { digest(fed), digest(plain), digest(residual), digest(out) }
  end
  return found
end

local function on_path(path, threads)
  return devices.with(devices.cpu, { env = { DDPRT_CPU_PATH = path }, flags = { "--threads", threads } })
end

local function expect_scalar_bits(device)
  local count = { argument = device.device == "cpu" and 70001 or 5001 }
  local wanted = process.ranks(1, digests, devices.with(on_path("scalar", 1), count))
  assert.same(wanted, process.ranks(1, digests, devices.with(device, count)))
end

devices.describe("block-scaled codes", function(device)
  together(1, device, cases)
  it("have the scalar path's bits", function()
    expect_scalar_bits(devices.with(device, { flags = { "--threads", 2 } }))
  end)
end)

local paths = require("ddprt.ffi.device").cpu_paths()
for _, path in ipairs { unpack(paths, 1, #paths - 1) } do
  describe(("block-scaled codes on the %s path #cpu"):format(path), function()
    together(1, on_path(path, 1), cases)
    if path == "scalar" then return end
    it("have the scalar path's bits", function()
      expect_scalar_bits(on_path(path, 1))
    end)
  end)
end

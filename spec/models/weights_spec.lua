local devices = require "spec.support.devices"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local support = require "spec.data.support"

local function try_everything(ddprt, _, folder)
  local nn, found = ddprt.nn, {}
  local function numbers_of(model)
    local numbers = {}
    for _, list in ipairs { nn.parameters(model), nn.buffers(model) } do
      for _, named in ipairs(list) do
        numbers[named.name] = named.tensor:view(-1):totable()
      end
    end
    return numbers
  end
  local function of_vectors(fields)
    for name, list in pairs(fields) do
      fields[name] = nn.parameter(ddprt.tensor(list))
    end
    fields.forward = print
    return nn.module(fields)
  end
  local function tied_model(first)
    local model = of_vectors { a = { first, 2 } }
    local shared = nn.module { count = nn.buffer(ddprt.tensor({ first }, { dtype = "i64" })), forward = print }
    model.b, model.layers, shared.parent = model.a, { shared, shared }, model
    return model
  end
  local function refusal(model, name, options)
    local before = numbers_of(model)
    local ok, message = pcall(nn.load, model, folder .. "/" .. name, options)
    assert.is_false(ok, name)
    assert.are.same(before, numbers_of(model))
    return message
  end

  local mixed = nn.sequential { nn.linear(2, 2), nn.linear(2, 2) }
  nn.load(mixed, "spec/fixtures/mixed_dtypes.safetensors")
  found.mixed = numbers_of(mixed)

  local again, by_second = tied_model(0), of_vectors { a = { 0, 0 } }
  nn.save(tied_model(7), folder .. "/saved")
  nn.load(again, folder .. "/saved")
  by_second.b = by_second.a
  nn.load(by_second, folder .. "/only_b")
  found.again, found.by_second = numbers_of(again), numbers_of(by_second)
  found.saved = require("ddprt.base.check").sorted_keys(require "ddprt.safetensors.reader"(folder .. "/saved").entries)

  local partial = of_vectors { a = { 0, 0 }, c = { 9 } }
  found.strict = refusal(partial, "a_and_b")
  found.unmatched = nn.load(partial, folder .. "/a_and_b", { strict = false })
  found.partial = numbers_of(partial)

  local counted = of_vectors { a = { 0, 0 } }
  counted.b = nn.buffer(ddprt.zeros(2, { dtype = "i64" }))
  local masked = of_vectors { a = { 0 } }
  found.unneeded = nn.load(masked, folder .. "/masks", { strict = false }).unexpected
  masked.mask = nn.buffer(ddprt.zeros(2))
  nn.load(masked, folder .. "/masks", { strict = false })
  found.masked = numbers_of(masked)
  local foreign = of_vectors { a = { 0 } }
  foreign.small = nn.buffer(ddprt.zeros(1, { dtype = "i64" }))
  found.refusals = {
    foreign = refusal(foreign, "masks", { strict = false }),
    shape = refusal(of_vectors { a = { 0, 0 }, b = { 0, 0, 0 } }, "a_and_b", { strict = false }),
    tie = refusal(by_second, "a_and_b"),
    dtype = refusal(counted, "a_and_b"),
    nothing = refusal(of_vectors { z = { 0 } }, "a_and_b", { strict = false }),
    absent = refusal(counted, "absent"),
    cut = refusal(of_vectors { a = { 0, 0 }, b = { 0, 0 } }, "cut"),
  }
  return found
end

devices.describe("nn.load and nn.save", function(device)
  local found
  lazy_setup(function()
    local folder, both = process.folder(), jobs.vectors { a = { 1, 2 }, b = { 3, 4 } }
    process.write(folder .. "/a_and_b", both)
    process.write(folder .. "/cut", both:sub(1, -2))
    process.write(folder .. "/only_b", jobs.vectors { b = { 5, 6 } })
    local header = {
      a = { dtype = "F32", shape = { 1 }, data_offsets = { 0, 4 } },
      mask = { dtype = "BOOL", shape = { 2 }, data_offsets = { 4, 6 } },
      small = { dtype = "I8", shape = { 1 }, data_offsets = { 6, 7 } },
      nibbles = { dtype = "F4", shape = { 2 }, data_offsets = { 7, 8 } },
      sixes = { dtype = "F6_E2M3", shape = { 4 }, data_offsets = { 8, 11 } },
      unsigned_zero = { dtype = "F8_E4M3FNUZ", shape = { 1 }, data_offsets = { 11, 12 } },
    }
    process.write(folder .. "/masks", jobs.safetensors(header, "\0\0\0\64\1\0\5\1\2\3\4\5"))
    found = process.ranks(1, try_everything, devices.with(device, { argument = folder }))[1]
  end)

  it("read PyTorch's f16, bf16, f32 and f64", function()
    local weight, bias = { -1, -0.75, -0.5, -0.25 }, { -1, -0.75 }
    assert.are.same({ ["0.weight"] = weight, ["0.bias"] = bias, ["1.weight"] = weight, ["1.bias"] = bias }, found.mixed)
  end)

  it("save what is tied or shared under every name, and load it from any", function()
    assert.are.same({ "a", "b", "layers.0.count", "layers.1.count" }, found.saved)
    assert.are.same({ a = { 7, 2 }, ["layers.0.count"] = { 7 } }, found.again)
    assert.are.same({ a = { 5, 6 } }, found.by_second)
  end)

  it("load a part only when asked to, and say what is left", function()
    expect.mentions(found.strict, "it lacks 'c'", "the model has no 'b'", "strict = false")
    assert.are.same({ missing = { "c" }, unexpected = { "b" } }, found.unmatched)
    assert.are.same({ a = { 1, 2 }, c = { 9 } }, found.partial)
  end)

  it("pass over dtypes that are not needed, and fill a buffer from bools", function()
    assert.are.same({ "mask", "nibbles", "sixes", "small", "unsigned_zero" }, found.unneeded)
    assert.are.same({ a = { 2 }, mask = { 1, 0 } }, found.masked)
    expect.mentions(found.refusals.foreign, "'small' is i8")
  end)

  it("refuse what does not fit by its name, and change nothing", function()
    expect.mentions(found.refusals.shape, "'b' has shape [2]", "[3] in the model")
    expect.mentions(found.refusals.tie, "ties 'b' to 'a'")
    expect.mentions(found.refusals.dtype, "'b' is f32", "integers")
    expect.mentions(found.refusals.nothing, "no name in")
    expect.mentions(found.refusals.absent, "absent")
    expect.mentions(found.refusals.cut, "cut short")
  end)
end)

describe("nn.load", function()
  local ddprt = require "ddprt"
  local nn = ddprt.nn

  it("says what a file of another kind is, as data.read does", function()
    for path, wanted in pairs {
      [support.file("m.pt", "PK\3\4" .. ("a"):rep(16))] = "it is a zip archive",
      [support.file("m.pt", "\128\2" .. ("a"):rep(16))] = "it is a Python pickle",
      [support.file("m", "version https://git-lfs.github.com/spec/v1\n")] = "it is a Git LFS pointer: run git lfs pull",
      [support.file("m", "")] = "it is empty",
      [process.folder()] = "it is a folder",
    } do
      expect.mentions(select(2, pcall(nn.load, nn.linear(1, 1), path)), path, wanted)
      expect.mentions(select(2, pcall(ddprt.data.read, path)), path, wanted)
    end
    local gzipped = support.file("m", support.gzipped(jobs.vectors { a = { 1 } }))
    expect.mentions(select(2, pcall(nn.load, nn.linear(1, 1), gzipped)), "it is gzipped")
  end)

  -- Two buffers, which are tied if there are two lists.
  local function load_into(dtype, stored, ctype, a, b)
    local bytes, model = support.packed(ctype, a), nn.module { forward = print }
    local header = { a = { dtype = stored, shape = { #a }, data_offsets = { 0, #bytes } } }
    model.a = nn.buffer(ddprt.zeros(#a, { dtype = dtype }))
    if b then
      model.b, header.b = model.a, { dtype = stored, shape = { #b }, data_offsets = { #bytes, 2 * #bytes } }
    end
    local path = support.file("m", jobs.safetensors(header, bytes .. support.packed(ctype, b or {})))
    local ok, problem = pcall(nn.load, model, path)
    return nn.buffers(model)[1].tensor:totable(), not ok and problem or nil
  end

  it("refuses a value that f32 cannot hold, and changes nothing", function()
    local found, problem = load_into("f32", "F64", "double", { 1, -1e39 })
    assert.are.same({ 0, 0 }, found)
    expect.mentions(problem, "'a' has the value -1e+39", "too large for f32")
    assert.are.same({ 1, -math.huge }, (load_into("f32", "F64", "double", { 1, -math.huge })))
  end)

  it("compares tied integers exactly, and takes a NaN to equal a NaN", function()
    expect.mentions(select(2, load_into("i64", "I64", "int64_t", { 2 ^ 30 }, { 2 ^ 30 + 1 })), "ties 'b' to 'a'")
    expect.mentions(select(2, load_into("f32", "F32", "float", { 0 / 0 }, { 1 })), "ties 'b' to 'a'")
    assert.is_nil((select(2, load_into("f32", "F32", "float", { 0 / 0, 1 }, { 0 / 0, 1 }))))
  end)
end)

describe("nn.save on every rank at once", function()
  it("leaves the whole file of one of them", function()
    local function save_and_load(ddprt, _, path)
      local weights = ddprt.nn.parameter(ddprt.zeros(100000):fill(ddprt.world().rank + 1))
      local model = ddprt.nn.module { weights = weights, forward = print }
      ddprt.nn.save(model, path)
      weights:tensor():fill(0)
      ddprt.nn.load(model, path)
      return { weights:tensor():min(), weights:tensor():max() }
    end
    for _, range in ipairs(process.ranks(3, save_and_load, { argument = process.folder() .. "/all" })) do
      assert.is_true(range[1] >= 1 and range[1] == range[2])
    end
  end)
end)

describe("a pattern that picks a tied parameter's later name", function()
  it("is refused, unless the first is picked too", function()
    local nn, expect_matches = require("ddprt").nn, require("ddprt.declare.selector").expect_matches
    local model = nn.module { embed = nn.embedding(3, 2), head = nn.linear(2, 3), forward = print }
    model.head.weight = model.embed.weight
    local parameters = require("ddprt.nn.module").parameters(model)
    expect.mentions(select(2, pcall(expect_matches, "frozen", "^head", parameters)), "tied to 'embed.weight'")
    expect_matches("frozen", { "^head%.weight", "^embed" }, parameters)
  end)
end)

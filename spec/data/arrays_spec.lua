local ddprt = require "ddprt"
local expect = require "spec.support.expect"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local support = require "spec.data.support"

local file, npy, packed, refuses = support.file, support.npy, support.packed, support.refuses

local function read(bytes, name)
  return ddprt.data.read(file("array", bytes), name)
end

local function tensor_bytes()
  return tonumber(require("ddprt.ffi.library").C.ddprt_memory_in_use())
end

describe("ddprt.data.read", function()
  for _, case in ipairs {
    { "f4", "float", "f32", { 1.5, -2, 2 ^ 100, 0, 5, 6 }, idx = 0x0D },
    { "f8", "double", "f32", { 1.5, -2, 2 ^ 100, math.huge, 5, 6 }, idx = 0x0E },
    { "i1", "int8_t", "i32", { -128, 127, 0, 1, -1, 6 }, idx = 0x09 },
    { "i2", "int16_t", "i32", { -32768, 32767, 0, 258, -1, 6 }, idx = 0x0B },
    { "i4", "int32_t", "i32", { -2 ^ 31, 2 ^ 31 - 1, 0, 258, -1, 6 }, idx = 0x0C },
    { "i8", "int64_t", "i64", { -2 ^ 53, 2 ^ 40 + 1, 0, 258, -1, 6 } },
    { "u1", "uint8_t", "u8", { 255, 128, 0, 1, 2, 6 }, idx = 0x08 },
    { "u2", "uint16_t", "i32", { 65535, 32768, 0, 258, 2, 6 } },
    { "u4", "uint32_t", "i64", { 2 ^ 32 - 1, 2 ^ 31, 0, 258, 2, 6 } },
    { "u8", "uint64_t", "i64", { 2 ^ 62, 2 ^ 32, 0, 258, 2, 6 } },
    { "b1", "uint8_t", "u8", { 1, 0, 0, 1, 1, 1 } },
  } do
    local code, ctype, dtype, v = unpack(case)
    it("reads " .. code .. " in every format, order and alignment", function()
      local little, big = packed(ctype, v), packed(ctype, v, true)
      local stored = code == "b1" and "BOOL" or code:sub(1, 1):upper() .. 8 * code:sub(2)
      local header = { x = { dtype = stored, shape = { 2, 3 }, data_offsets = { 0, #little } } }
      for _, bytes in ipairs {
        npy("<" .. code, "2, 3", little),
        npy(">" .. code, "2, 3", big),
        npy("<" .. code, "2L, 3L", little, { shift = 1 }),
        npy("<" .. code, "2, 3", packed(ctype, { v[1], v[4], v[2], v[5], v[3], v[6] }), { fortran = true }),
        support.gzipped(npy(">" .. code, "2, 3", big)),
        jobs.safetensors(header, little),
        case.idx and support.idx({ 2, 3 }, big, case.idx),
      } do
        local array = read(bytes)
        assert.are.equal(dtype, array:dtype())
        assert.are.same({ { v[1], v[2], v[3] }, { v[4], v[5], v[6] } }, array:totable())
      end
    end)
  end

  it("reads halves, a scalar, an empty array, and gzip in several parts", function()
    assert.are.same({ 1, -2.5 }, read(npy(">f2", "2,", "\60\0\193\0")):totable())
    assert.are.equal(7, read(npy("|u1", "", "\7")):totable())
    assert.are.same({ 0, 3 }, read(npy("<f4", "0, 3", "")):shape())
    local whole = npy("|u1", "3,", "abc")
    assert.are.same({ 97, 98, 99 }, read(support.gzipped(whole:sub(1, -3)) .. support.gzipped "bc"):totable())
  end)

  it("picks a tensor of a safetensors file by name, gzipped or not", function()
    local bytes = jobs.vectors { images = { 1, 2 }, labels = { 3 } }
    assert.are.same({ 3 }, read(bytes, "labels"):totable())
    assert.are.same({ 1, 2 }, read(support.gzipped(bytes), "images"):totable())
    refuses(function()
      read(bytes)
    end, "has 2 tensors", "images, labels")
    refuses(function()
      read(bytes, "lables")
    end, "did you mean 'labels'?")
  end)

  local many = ("\0"):rep(2 ^ 20)
  for _, case in ipairs {
    { "cut data", npy("<f4", "2,", "1234567"), "shape [2] takes 8 bytes, but it has 7" },
    { "extra data", npy("<f4", "1,", "12345"), "holds more than the shape" },
    { "a claim of a petabyte", npy("<f8", "1125899906842624,", many), "is cut short" },
    { "a gzipped claim that could be true", support.gzipped(npy("|u1", "2000000,", many)), "but it has 1048576" },
    { "a cut header", npy("<f4", "1,", ""):sub(1, 40), "cut short in its header" },
    { "a header that claims 4 GB", "\147NUMPY\2\0\255\255\255\255", "claims to be" },
    { "a negative size", npy("<f4", "-1,", ""), "needs a descr, a fortran_order and a shape" },
    { "objects", npy("|O", "1,", "pickle"), "holds Python objects" },
    { "records", npy("x", "1,", "1234"):gsub("'x'", "[x]"), "named fields" },
    { "nine dimensions", npy("|u1", ("1,"):rep(9), "x"), "has 9 dimensions" },
    { "a double that f32 cannot hold", npy("<f8", "1,", packed("double", { 1e300 })), "too large for f32" },
    { "a u8 that i64 cannot hold", npy("<u8", "1,", ("\255"):rep(8)), "too large for i64" },
    { "a cut safetensors file", jobs.vectors({ x = { 1, 2 } }):sub(1, -2), "cut short" },
    { "an .npz", "PK\3\4" .. many, "unzip a .npz" },
  } do
    it("refuses " .. case[1], function()
      collectgarbage "stop"
      local before = tensor_bytes()
      local ok, problem = pcall(read, case[2])
      local after = tensor_bytes()
      collectgarbage "restart"
      assert.is_false(ok)
      expect.mentions(problem, "-array", case[3])
      assert.is_true(after <= before)
    end)
  end

  it("refuses doubles with a column that f32 would blur, in either order", function()
    local t = 1700000000
    for _, bytes in ipairs {
      npy("<f8", "3, 2", packed("double", { 0, t + 1, 9e9, t + 30, 0 / 0, t + 60 })),
      npy("<f8", "1, 3, 2", packed("double", { 0, t + 1, 9e9, t + 30, 1 / 0, t + 60 })),
      npy("<f8", "3, 2", packed("double", { 0, 9e9, 0.1, t + 1, t + 30, t + 60 }), { fortran = true }),
    } do
      refuses(function()
        read(bytes)
      end, "-array: column 2 runs from 1700000001 to 1700000060", "by up to 60")
    end
    local wide = packed("double", { t + 1, 0.1, 2 * t, 0.1, 3 * t, 0.1 })
    assert.are.same({ 3, 2 }, read(npy("<f8", "3, 2", wide)):shape())
  end)

  local ROWS = 2 ^ 17
  local large = packed("float", { 1, 2, 3, 4 }):rep(ROWS - 1) .. packed("float", { 5, 6, 7, 8 })

  it("maps a large array, read-only, and reads one that is misaligned", function()
    for shift = 0, 1 do
      collectgarbage()
      local before = tensor_bytes()
      local array = read(npy("<f4", ROWS .. ", 4", large, { shift = shift }))
      assert.are.equal(shift == 0, tensor_bytes() - before < #large)
      assert.are.same({ { 5, 6, 7, 8 } }, array:narrow(1, ROWS - 1, 1):totable())
      refuses(function()
        array:mul(2)
      end, "read-only", "change a clone")
    end
  end)

  it("names a mapped file that shrinks, but lets one be replaced", function()
    local bytes = npy("<f4", ROWS .. ", 4", large)
    local path, last = file("x.npy", bytes), ddprt.tensor({ ROWS - 1 }, { dtype = "i32" })
    local set = ddprt.data.dataset(path, ddprt.zeros(ROWS))
    assert(os.rename(file("new.npy", bytes), path))
    assert.are.same({ { 5, 6, 7, 8 } }, set:batch(last):totable())
    set = ddprt.data.dataset(path, ddprt.zeros(ROWS))
    process.write(path, "")
    refuses(function()
      set:batch(last)
    end, path .. " was changed while it was in use")

    local script = "local x = ddprt.data.read(%q) io.open(%q, 'w'):close() print(x:sum())"
    process.write(path, bytes)
    expect.failure(process.ddprt { "run", file("shrink.lua", script:format(path, path)) }, path .. " was cut short")
  end)
end)

describe("ddprt.data.dataset", function()
  local inputs = file("x.npy", npy("<f4", "3, 1", packed("float", { 7, 8, 9 })))
  local function labels_of(...)
    return file("y.npy", npy("<f8", select("#", ...) .. ",", packed("double", { ... })))
  end

  it("takes files, and makes classes of labels that were saved as floats", function()
    local set = ddprt.data.dataset(inputs, labels_of(2, 0, 1), { classes = 3 })
    assert.are.same({ { { 7 }, { 8 }, { 9 } }, { 2, 0, 1 } }, { support.all(set) })
    assert.are.equal("i32", select(2, set:batch(ddprt.tensor({ 0 }, { dtype = "i32" }))):dtype())
  end)

  it("lets a label of -100 through, for the loss to leave out", function()
    for _, labels in ipairs { labels_of(2, -100, 1), ddprt.tensor({ 2, -100, 1 }, { dtype = "i64" }) } do
      local set = ddprt.data.dataset(inputs, labels, { classes = 3 })
      assert.are.same({ { 2, -100, 1 }, 3 }, { select(2, support.all(set)), set.classes })
    end
    refuses(function()
      ddprt.data.dataset(inputs, labels_of(-100, 3, 1), { classes = 3 })
    end, "the label 3 at sample 1")
  end)

  it("refuses unequal counts, and labels that are no classes", function()
    refuses(function()
      ddprt.data.dataset(inputs, labels_of(0, 1))
    end, "x.npy has shape [3, 1]", "y.npy has shape [2]")
    for _, odd in ipairs { 3, -1, 0.5, 0 / 0 } do
      refuses(function()
        ddprt.data.dataset(inputs, labels_of(0, odd, 1), { classes = 3 })
      end, ("y.npy has the label %s at sample 1, but the classes are 0 to 2"):format(odd))
    end
  end)
end)

describe("ddprt.data.text", function()
  it("labels each byte with the next, and tests on the end, whatever the encoding", function()
    local text = "abcdefghijk"
    local utf16 = "\255\254" .. text:gsub(".", "%0\0")
    for _, bytes in ipairs { text, support.gzipped(text), "\239\187\191" .. text, utf16 } do
      local data = ddprt.data.text(file("text", bytes), { context = 3, test = 0.3 })
      assert.are.same(
        { { { 97, 98, 99 }, { 100, 101, 102 } }, { { 98, 99, 100 }, { 101, 102, 103 } } },
        { support.all(data.train) }
      )
      assert.are.same({ { { 103, 104, 105 } }, { { 104, 105, 106 } } }, { support.all(data.test) })
    end
  end)

  it("refuses a binary file, and says what it is if its first bytes tell", function()
    local noise = ("x"):rep(999):gsub(".", function()
      return string.char(math.random(255))
    end)
    for _, case in ipairs {
      { npy("|u1", "9,", ("a"):rep(9)), "it is a .npy file" },
      { support.gzipped("a.txt" .. ("\0"):rep(252) .. "ustar\0"), "it is a tar archive" },
      { "PK\3\4 and so on", "it is a zip archive" },
      { "%PDF-1.7\n1 0 obj", "it is a PDF" },
      { "version https://git-lfs.github.com/spec/v1\n", "run git lfs pull" },
      { "x" .. noise, "it is binary" },
      { packed("uint16_t", { 5962, 22307, 25, 198, 8421 }), "it is binary" },
      { packed("uint16_t", { 18, 47, 56, 57, 58, 1, 15, 47, 58 }), "it is binary" }, -- which starts as UTF-16 does
    } do
      refuses(function()
        ddprt.data.text(file("text", case[1]), { context = 2 })
      end, "-text is not text", case[2])
    end
  end)

  it("keeps the bytes of a web page, of a terminal's log and of Latin-1", function()
    for _, text in ipairs { "<html>", "PKG\27[1m\7\8\12\r\n", "\128 caf\233" } do
      local inputs = support.all(ddprt.data.text(file("text", text .. "."), { context = #text }).train)
      assert.are.same({ { text:byte(1, -1) } }, inputs)
    end
  end)

  it("turns long texts into UTF-8, with characters that straddle the decoder's pieces", function()
    local wanted = ("é€\u{1F600}x"):rep(5000)
    for _, case in ipairs {
      { "\255\254" .. ("\233\0\172\32\61\216\0\222x\0"):rep(5000) .. ".\0" },
      { wanted .. ".", "utf-8" },
      { ("\233\128"):rep(10000) .. ".", "windows-1252", ("é€"):rep(10000) },
    } do
      local inputs = support.all(ddprt.data.text(file("text", case[1]), { context = 100, encoding = case[2] }).train)
      for index, window in ipairs(inputs) do
        inputs[index] = string.char(unpack(window))
      end
      assert.is_true((case[3] or wanted) == table.concat(inputs))
    end
  end)

  it("says where a file is not in its encoding, and what to do, as csv does", function()
    local rows = ("1,a\n"):rep(5000)
    for _, case in ipairs {
      { rows .. "2,caf\233\n", "UTF-8", "is not UTF-8 text at byte 20005", "encoding = 'windows-1252'" },
      { rows .. "2,caf\195", "UTF-8", "is not UTF-8 text at byte 20005", "save it as UTF-8" },
      { "\239\187\191caf\233.", nil, "is not UTF-8 text at byte 6", "its byte order mark" },
      { "\255\254a\0\61\216b\0", nil, "is not UTF-16LE text at byte 4", "its byte order mark" },
      { rows:gsub(".", "%0\0"), nil, "byte 1 is zero", "encoding = 'utf-16le'" },
      { rows, "ansi", "there is no encoding 'ansi'", "'windows-1252'" },
      { rows, "", "must be an encoding's name", "'windows-1252'" },
    } do
      for _, reader in ipairs { ddprt.data.text, ddprt.data.csv } do
        refuses(function()
          reader(file("text", case[1]), { encoding = case[2] })
        end, case[3], case[4])
      end
    end
    refuses(function()
      ddprt.data.csv(file("text", "1,caf\233\n"))
    end, "is not UTF-8 text at byte 5", "encoding = 'windows-1252'")
  end)

  it("refuses a text that is too short", function()
    refuses(function()
      ddprt.data.text(file("text", "abc"), { context = 3 })
    end, "has 3 bytes, but a context of 3 needs 4")
  end)
end)

--- Reading token files. Training on them is in token_training_spec.lua.
local ddprt = require "ddprt"
local jobs = require "spec.support.jobs"
local process = require "spec.support.process"
local support = require "spec.data.support"

local tokens, packed, file, refuses = ddprt.data.tokens, support.packed, support.file, support.refuses

--- `count` different tokens under `vocabulary`.
local function made_up(count, vocabulary)
  local list = {}
  for index = 1, count do
    list[index] = index * 7919 % vocabulary
  end
  return list
end

--- The inputs and labels of `count` windows of a list, from the token `first` on.
local function windows_of(list, context, first, count, stride)
  local inputs, labels = {}, {}
  for window = 1, count do
    local start = first + (window - 1) * (stride or context)
    inputs[window] = { unpack(list, start + 1, start + context) }
    labels[window] = { unpack(list, start + 2, start + context + 1) }
  end
  return { inputs, labels }
end

local function positions(list)
  return ddprt.tensor(list, { dtype = "i32" })
end

local GPT2, LLAMA = made_up(203, 50257), made_up(203, 128256)
local BARE = packed("uint16_t", GPT2)
local LLMC, LLMC_LLAMA =
  support.llmc({ 20240520, 1, 203 }, BARE), support.llmc({ 20240801, 7, 203 }, packed("uint32_t", LLAMA))

describe("ddprt.data.tokens", function()
  local forms = {
    { "nanoGPT's bare uint16", BARE, GPT2 },
    { "llm.c's GPT-2 tokens", LLMC, GPT2 },
    { "llm.c's Llama 3 tokens", LLMC_LLAMA, LLAMA },
    { "bare uint32", packed("uint32_t", LLAMA), LLAMA, "uint32" },
    { "bare int64", packed("int64_t", LLAMA), LLAMA, "int64" },
    { "bare uint8", packed("uint8_t", made_up(203, 256)), made_up(203, 256), "uint8" },
    { "a .npy of one row", support.npy("<u2", "1, 203", BARE), GPT2 },
    { "a .npy of one column", support.npy("<u2", "203, 1", BARE, { fortran = true }), GPT2 },
    { "a misaligned .npy", support.npy("<i4", "203,", packed("int32_t", LLAMA), { shift = 1 }), LLAMA },
  }
  for _, code in ipairs { "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8" } do
    local bits, is_unsigned = 8 * code:sub(2), code:find "u"
    local list = made_up(203, math.min(2 ^ 31, 2 ^ (is_unsigned and bits or bits - 1)))
    for _, order in ipairs { "<", ">" } do
      local bytes = packed(("%sint%d_t"):format(is_unsigned and "u" or "", bits), list, order == ">")
      table.insert(forms, { "a .npy of " .. order .. code, support.npy(order .. code, "203,", bytes), list })
    end
  end
  for _, form in ipairs(forms) do
    it("reads " .. form[1], function()
      local data = tokens(file("tokens", form[2]), { context = 8, dtype = form[4] })
      assert.are.same({ 25, { 8 }, false }, { data.train.count, data.train.shape, data.train.classes })
      assert.are.same(windows_of(form[3], 8, 0, 25), { support.all(data.train) })
      assert.is_nil(data.test)
    end)
  end

  it("reads bare tokens that start as another format does", function()
    for _, start in ipairs { { 640, 11 }, { 0, 264 }, { 35615, 13 }, { 19280, 3 }, { 5, 6, 0, 0, 123 } } do
      local list = made_up(203, 50257)
      table.move(start, 1, #start, 1, list)
      local set = tokens(file("tokens.bin", packed("uint16_t", list)), { context = 8 }).train
      assert.are.same(windows_of(list, 8, 0, 25), { support.all(set) })
    end
  end)

  it("takes a matrix's rows as samples, and never joins them", function()
    local path = file("rows.npy", support.npy("<u2", "29, 7", BARE))
    local data = tokens(path, { test = 0.1 })
    assert.are.same(windows_of(GPT2, 6, 0, 26, 7), { support.all(data.train) })
    assert.are.same(windows_of(GPT2, 6, 26 * 7, 3, 7), { support.all(data.test) })
    refuses(function()
      tokens(path, { context = 7 })
    end, "has rows of 7 tokens, which are samples for a context of 6, not 7")
  end)

  it("takes a last shard of one row as a row", function()
    local folder = process.folder()
    process.write(folder .. "/1.npy", support.npy("<u2", "28, 7", BARE:sub(1, -15)))
    process.write(folder .. "/2.npy", support.npy("<u2", "1, 7", BARE:sub(-14)))
    assert.are.same(windows_of(GPT2, 6, 0, 29, 7), { support.all(tokens(folder .. "/*.npy").train) })
  end)

  it("joins shards in the order of their numbers, whatever their sizes", function()
    local folder, done = process.folder(), 0
    for index, count in ipairs { 50, 3, 0, 1, 40, 9, 20, 20, 20, 20, 20 } do
      local bytes = support.llmc({ 20240520, 1, count }, BARE:sub(2 * done + 1, 2 * (done + count)))
      process.write(("%s/part_%d.bin"):format(folder, index), bytes)
      done = done + count
    end
    assert.are.same(windows_of(GPT2, 8, 0, 25), { support.all(tokens(folder .. "/part_*.bin", { context = 8 }).train) })
  end)

  it("takes a name that exists as it is", function()
    local folder = process.folder() .. "/run[1]"
    process.expect_success(process.execute { "mkdir", folder })
    process.write(folder .. "/a[1].bin", BARE)
    process.write(folder .. "/a1.bin", BARE:sub(1, 100))
    assert.are.equal(25, tokens(folder .. "/a[1].bin", { context = 8 }).train.count)
    assert.are.equal(31, tokens(folder .. "/*.bin", { context = 8 }).train.count)
  end)

  it("holds back the end, or other files, and limits a test", function()
    local path, other = file("train.bin", BARE), file("val.bin", LLMC_LLAMA)
    local data = tokens(path, { context = 8, test = 0.2 })
    assert.are.same(windows_of(GPT2, 8, 0, 20), { support.all(data.train) })
    assert.are.same(windows_of(GPT2, 8, 160, 5), { support.all(data.test) })
    data = tokens(path, { context = 8, test = 0.2, test_tokens = 23 })
    assert.are.equal(20, data.train.count)
    assert.are.same(windows_of(GPT2, 8, 160, 2), { support.all(data.test) })
    data = tokens(path, { context = 8, test = other, test_tokens = 80 })
    assert.are.equal(25, data.train.count)
    assert.are.same(windows_of(LLAMA, 8, 0, 10), { support.all(data.test) })
  end)

  it("can be split at random", function()
    local data, firsts = ddprt.data.split(tokens(file("train.bin", BARE), { context = 8 }).train), {}
    for _, set in ipairs { data.train, data.test } do
      for _, window in ipairs((support.all(set))) do
        firsts[window[1]] = window
      end
    end
    for _, window in ipairs(windows_of(GPT2, 8, 0, 25)[1]) do
      assert.are.same(window, firsts[window[1]])
    end
  end)

  local prose = ("It was the best of times, it was the worst of times.\r\n"):rep(20)
  for _, case in ipairs {
    { "text", prose, "is not a token file: it is text" },
    { "text with a zero in it", prose .. "\0\n" .. prose, "it is text" },
    { "short text", "déjà vu, déjà vu\n\n", "it is text" },
    { "UTF-16 text", "\255\254" .. prose:gsub(".", "%0\0"), "it is text" },
    { "gzip", support.gzipped(LLMC), "it is gzipped: unpack it" },
    { "an empty file", "", "it is empty" },
    { "a pickle", "\128\4\149\20\0\0\0\0\0\0\0}" .. BARE, "it is a Python pickle" },
    { "safetensors", jobs.vectors { ids = { 1, 2 } }, "it is a safetensors file" },
    { "Megatron's index", "MMIDIDX\0\0\1" .. BARE, "give the .bin file beside it" },
    { "an odd size", BARE .. "\1", "407 bytes, which is no whole number of uint16" },
    { "bare uint32", packed("uint32_t", LLAMA), "looks like uint32, not uint16: give dtype = 'uint32'" },
    { "bare uint32 of few tokens", packed("uint32_t", made_up(203, 65)), "looks like uint32" },
    { "bare uint8", packed("uint8_t", made_up(406, 65)), "looks like uint8, not uint16: give dtype = 'uint8'" },
    { "bare int64", packed("int64_t", LLAMA), "looks like int64" },
    { "a shard that is cut short", LLMC:sub(1, -3), "is cut short: its header counts 203 tokens of uint16" },
    { "a header that counts too few", LLMC .. "\1\0", "is too long", "take 406 bytes, but 408 follow it" },
    { "half a header", LLMC:sub(1, 500), "is cut short in its header" },
    { "another version", support.llmc({ 20240520, 2, 203 }, BARE), "20240520 and the version 2" },
    { "a fork's header", support.llmc({ 20251013, 1, 203 }, BARE), "the magic number 20251013" },
    { "llm.c's model", support.llmc({ 20240326, 3, 1024 }, BARE), "llm.c's file of a model's weights, not of tokens" },
    { "llm.c's evaluation", support.llmc({ 20240522, 1, 2 }, BARE), "llm.c's file of an evaluation's questions" },
    { "floats", support.npy("<f2", "203,", BARE), "holds floats, but tokens are integers" },
    { "a .npy that is cut short", support.npy("<u2", "204,", BARE), "is cut short" },
    { "three dimensions", support.npy("<u2", "29, 7, 1", BARE), "has shape [29, 7, 1]" },
    { "Fortran order", support.npy("<u2", "29, 7", BARE, { fortran = true }), "is in Fortran order" },
    { "too few tokens", BARE:sub(1, 16), "has 8 tokens, but a context of 8 needs 9" },
  } do
    it("refuses " .. case[1], function()
      local path = file("wrong.bin", case[2])
      refuses(function()
        tokens(path, { context = 8 })
      end, path, unpack(case, 3))
    end)
  end

  it("refuses paths and options that cannot be meant", function()
    local folder = process.folder()
    local bare, headed = process.write(folder .. "/a.bin", BARE), process.write(folder .. "/b.bin", LLMC)
    for _, case in ipairs {
      { folder .. "/*.npy", {}, "no file matches " .. folder .. "/*.npy" },
      { folder .. "/c.bin", {}, "c.bin: No such file" },
      { folder .. "/none/*.bin", {}, "a folder in it is missing" },
      { folder, {}, "is a folder: give a file, or a pattern" },
      { folder .. "/*.bin", {}, "a.bin is a file with no header, but " .. headed .. " is in llm.c's format" },
      { folder .. "/a*", { test = folder .. "/./a.bin" }, "a.bin would be both trained on and tested" },
      { headed, { dtype = "uint32" }, "says uint16, not uint32" },
      { bare, { test_tokens = 100 }, "it needs test" },
      { bare, { test = headed, test_tokens = 100 }, "test_tokens is 100, which is under the context of 128" },
    } do
      refuses(function()
        tokens(case[1], case[2])
      end, case[3])
    end
  end)

  it("refuses what needs classes or numbers, and samples that it has not", function()
    local set = tokens(file("train.bin", BARE), { context = 8, test = 0.2 }).train
    refuses(function()
      ddprt.data.skew(set, { alpha = 1 })
    end, "skew needs one label a sample")
    refuses(function()
      ddprt.data.normalize(set)
    end, "cannot be normalised")
    refuses(function()
      set:batch(positions { 20 })
    end, "position 20 is out of range")
  end)

  for _, case in ipairs {
    { "<u2", "uint16_t", 300, 300, "the token 300 at position 5 (byte 138), but the vocabulary is 0 to 299" },
    { ">i2", "int16_t", -100, nil, "the token -100 at position 5" },
    { "<u4", "uint32_t", 2 ^ 31, nil, "the token 2147483648 at position 5" },
    { "<i8", "int64_t", 2 ^ 32 + 1, 300, "the token 4294967297 at position 5" },
    { "<u8", "int64_t", -1, nil, "the token 18446744073709551615 at position 5" },
  } do
    it("names the shard and the position of a stray token in " .. case[1], function()
      local folder = process.folder()
      for index, list in ipairs { { 1, 2, 3, 4, 5, 6, 7 }, { 1, 2, 3, 4, 299, case[3], 7 } } do
        local bytes = support.npy(case[1], "7,", packed(case[2], list, case[1]:find ">"))
        process.write(("%s/%d.npy"):format(folder, index), bytes)
      end
      local set = tokens(folder .. "/*.npy", { context = 4, vocabulary = case[4] }).train
      assert.are.same({ { 6, 7, 1, 2 } }, select(2, set:batch(positions { 1 })):totable())
      refuses(function()
        set:batch(positions { 2 })
      end, folder .. "/2.npy has " .. case[5])
    end)
  end

  it("notices a file that shrinks, and keeps one that is replaced by a rename", function()
    local path = file("train.bin", BARE)
    local set = tokens(path, { context = 8 }).train
    assert(os.rename(file("other.bin", LLMC), path))
    assert.are.same(windows_of(GPT2, 8, 0, 25), { support.all(set) })
    set = tokens(path, { context = 8 }).train
    process.write(path, "")
    refuses(function()
      support.all(set)
    end, path .. " was changed while it was in use")
  end)
end)

describe("ddprt.data.read", function()
  it("reads llm.c's token files, gzipped or not", function()
    assert.are.same(GPT2, ddprt.data.read(file("gpt2.bin", LLMC)):totable())
    assert.are.same(LLAMA, ddprt.data.read(file("llama.bin.gz", support.gzipped(LLMC_LLAMA))):totable())
  end)

  it("and the reader of text point at the reader of tokens", function()
    refuses(function()
      ddprt.data.read(file("bare.bin", BARE))
    end, "ddprt.data.tokens")
    refuses(function()
      ddprt.data.text(file("gpt2.bin", LLMC))
    end, "it is llm.c's token file: ddprt.data.tokens reads it")
  end)
end)

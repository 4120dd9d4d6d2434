--- Damaged files for every reader. Lengths and checksums are mostly made right again, so that what lies behind them
--- is reached. The files are small, so running out of memory is a fault.
local ddprt = require "ddprt"
local dkjson = require "dkjson"
local everything = require "spec.checkpoint.everything"
local jobs = require "spec.support.jobs"
local manifest = require "ddprt.checkpoint.manifest"
local mutate = require "spec.fuzz.mutate"
local pick = require("spec.fuzz.round").pick
local process = require "spec.support.process"
local storage = require "ddprt.ffi.storage"
local support = require "spec.data.support"

local targets = {}

--- `damage()` writes the files and returns the part that it changed.
local function target(name, tries, damage, read)
  local function try(attempt)
    attempt(("%q"):format(damage()):gsub("\\\n", "\\n"):sub(1, 3000), read)
  end
  table.insert(targets, { name = name, tries = tries, try = try, unclear = { "out of memory" } })
end

--- A new file each time, since tensors may still map the old one.
local function put(path, bytes)
  os.remove(path)
  process.write(path, bytes)
  return bytes
end

local function read_array(name)
  local array = ddprt.data.read("array", name)
  if array:numel() > 0 then array:to("f32"):sum() end
end

local DATA = support.packed("float", { 1, 2, -3, 4e30, 0 / 0, 6, 7, 8, 9, 10, 11, 12 })

local function npy()
  local descr, shape = unpack(pick { { "<f4", "3, 4" }, { ">f8", "6," }, { "|u1", "2, 2, 12" }, { "<u8", "1, 2, 3" } })
  return support.npy(descr, shape, DATA, { fortran = math.random(2) == 1, shift = math.random(0, 3) })
end

target("npy", 250, function()
  if math.random(4) == 1 then return put("array", mutate(npy())) end
  local text = mutate(npy():match "{.*}") .. "\n"
  return put("array", "\147NUMPY\2\0" .. support.packed("uint32_t", { #text }) .. text .. pick { DATA, DATA, "" })
end, read_array)

target("IDX", 150, function()
  local shape, code = unpack(pick { { { 3, 4, 4 }, 8 }, { { 24 }, 11 }, { { 3, 4 }, 13 }, { { 2, 3 }, 14 } })
  if math.random(2) == 1 then return put("array", mutate(support.idx(shape, DATA, code))) end
  for _ = 1, 2 do
    shape[math.random(#shape + 1)] = pick { 0, 0, 1, 2 ^ 16, 2 ^ 31, 2 ^ 32 - 1 }
  end
  return put("array", support.idx(shape, pick { DATA, "" }, code))
end, read_array)

local GZIPPED = support.gzipped(support.idx({ 3, 4, 4 }, DATA))
target("gzip", 100, function()
  return put("array", mutate(GZIPPED))
end, read_array)

local TOKENS = support.packed("uint16_t", { 1, 2, 3, 400, 5, 6, 50256, 8, 9, 10, 11, 12 })
target("tokens", 200, function()
  local descr, shape = unpack(pick { { "<u2", "12," }, { ">i2", "4, 3" }, { "<u8", "1, 3" } })
  local headed = support.llmc(pick { { 20240520, 1, 12 }, { 20240801, 7, 6 } }, TOKENS)
  local damaged_header = mutate(headed:sub(1, 12)) .. headed:sub(13)
  return put("array", pick { mutate(TOKENS), mutate(support.npy(descr, shape, TOKENS)), damaged_header })
end, function()
  support.all(ddprt.data.tokens("array", { context = 2, test = pick { 0, 0.3 } }).train)
end)

local HEADER = [[{"__metadata__":{"a":"b"},"weight":{"dtype":"F32","shape":[3,3],"data_offsets":[0,36]},]]
  .. [["bias":{"dtype":"F32","shape":[3],"data_offsets":[36,48]},]]
  .. [["no":{"dtype":"I64","shape":[0,2],"data_offsets":[48,48]}}]]

local function damage_safetensors()
  local is_raw = math.random(5) == 1
  return put("array", is_raw and mutate(jobs.safetensors(HEADER, DATA)) or jobs.safetensors(mutate(HEADER), DATA))
end

target("safetensors as data", 200, damage_safetensors, function()
  read_array(pick { "weight", "no" })
end)

target("safetensors as weights", 200, damage_safetensors, function()
  ddprt.nn.load(ddprt.nn.linear(3, 3), "array", { strict = false })
end)

local SHEETS = {
  'a,b,y\n1,2.5,cat\n-3e2,"4",dog\n5,,cat\n7,8,"d ""o""\ng"\n',
  "a;b;y\r\n1,5;2;0\r\n3;4,25;1\r\n5;NA;2\r\n6;7;1\r\n",
  "\239\187\191a\tb\ty\n1\t2\t0.5\n3\t4\t1\n5\t6\t2\n8\t9\t3",
}
target("CSV", 350, function()
  return put("sheet.csv", mutate(pick(SHEETS)))
end, function()
  local options = { [pick { "label", "target" }] = "y", missing = pick { "drop", "mean", 0 }, test = pick { 0, 0.3 } }
  support.all(ddprt.data.csv("sheet.csv", options).train)
end)

local RECORD = "\3" .. ("pixel "):rep(512)
for _, name in ipairs { "data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5" } do
  put(name .. ".bin", RECORD)
end
target("CIFAR-10", 15, function()
  return put("test_batch.bin", pick { RECORD .. mutate(RECORD), mutate(RECORD:sub(1, 2)) .. RECORD:sub(3) }):sub(1, 40)
end, function()
  ddprt.data.cifar10 { folder = "." }
end)

--- A checkpoint's fields, and its rank files' bytes.
local function contents_of(folder)
  local fields, bytes = dkjson.decode(process.read(folder .. "/manifest.json")), {}
  for number, file in ipairs(fields.files) do
    bytes[number] = process.read(folder .. "/" .. file.name)
  end
  fields.checksum, fields.format, fields.version = nil, nil, nil
  return fields, bytes
end

ddprt.checkpoint.save("alone", everything.make(ddprt.world()))
ddprt.checkpoint.save("damaged", {})
local root = debug.getinfo(1, "S").source:match "^@(.*)/fuzz/"
local ORIGINALS = { "alone", root .. "/fixtures/checkpoint-v1" }

--- `edit(index)` gives the index of one rank, and `edit_manifest(text)` what follows the manifest's checksum.
local function write_checkpoint(edit_index, edit_manifest)
  local fields, bytes = contents_of(pick(ORIGINALS))
  local chosen = math.random(#bytes)
  for number, file in ipairs(fields.files) do
    local index = bytes[number]:sub(file.index_offset + 1)
    local whole = bytes[number]:sub(1, file.index_offset) .. (number == chosen and edit_index(index) or index)
    file.nbytes, file.checksums = #whole, ""
    for first = 1, #whole, fields.chunk_nbytes do
      file.checksums = file.checksums .. storage.checksum(whole:sub(first, first + fields.chunk_nbytes - 1))
    end
    put("damaged/" .. file.name, whole)
  end
  put("damaged/manifest.json", manifest.seal(edit_manifest(manifest.encode(fields):match "\n.*")))
end

--- Loads the whole tree, or into a live one.
local function load_checkpoint()
  ddprt.checkpoint.load("damaged", { into = math.random(2) == 1 and everything.make(ddprt.world()) or nil })
end

target("manifest", 75, function()
  local edited
  write_checkpoint(tostring, function(text)
    edited = mutate(text)
    return edited
  end)
  return edited
end, load_checkpoint)

target("index", 200, function()
  local change
  write_checkpoint(function(index)
    local lines = {}
    for line in index:gmatch "[^\n]*\n" do
      table.insert(lines, line)
    end
    local number = math.random(#lines)
    local before = lines[number]
    lines[number] = mutate(before)
    change = before:sub(1, 200) .. " became " .. lines[number]
    return table.concat(lines)
  end, tostring)
  return change
end, load_checkpoint)

return targets

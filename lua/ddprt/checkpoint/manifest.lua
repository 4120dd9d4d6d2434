--- manifest.json, which names a checkpoint's files and holds their checksums. It starts with its own.
local check = require "ddprt.base.check"
local folders = require "ddprt.ffi.folders"
local json = require "ddprt.json"
local storage = require "ddprt.ffi.storage"
local together = require "ddprt.checkpoint.together"

local manifest = { NAME = "manifest.json", FORMAT = "ddprt-checkpoint", VERSION = 1 }

---@class ddprt.StoredFile
---@field name string
---@field nbytes integer
---@field data_offset integer
---@field index_offset integer
---@field checksums string

---@class ddprt.CheckpointManifest
---@field version integer
---@field ranks integer
---@field chunk_nbytes integer
---@field files ddprt.StoredFile[] rank 0's first
---@field environment table<string, string|number>
---@field metadata table

local START = '{"checksum":"%s",'
local START_NBYTES = #START:format(("0"):rep(storage.CHECKSUM_DIGITS))
local CHUNK = check.whole_between(2 ^ 9, 2 ^ 26)

--- A checksum, and then the text that it is of.
---@param rest string
---@return string
function manifest.seal(rest)
  return START:format(storage.checksum(rest)) .. rest
end

---@param fields table all but the format and the version
---@return string
function manifest.encode(fields)
  local lines = { ('\n"format":"%s",\n"version":%d'):format(manifest.FORMAT, manifest.VERSION) }
  for _, name in ipairs(check.sorted_keys(fields)) do
    lines[#lines + 1] = ('"%s":%s'):format(name, json.encode(fields[name]))
  end
  return manifest.seal(table.concat(lines, ",\n") .. "}\n")
end

---@param path string
---@return string
function manifest.text_at(path)
  local found = folders.type_of(path)
  if found ~= "file" then together.damaged("%s is %s", path, found and "not a file" or "missing") end
  local file, problem = io.open(path, "rb")
  if not file then error("cannot read " .. problem, 0) end
  local text, why = file:read "*a"
  file:close()
  return text or together.damaged("cannot read %s: %s", path, why) --[[@as string]]
end

---@param file any
---@param chunk_nbytes integer
---@return boolean
local function is_file(file, chunk_nbytes)
  return json.is_object(file)
    and type(file.name) == "string"
    and file.name:find "^[%w_][%w_.-]*$" ~= nil
    and check.count.test(file.data_offset)
    and check.count.test(file.index_offset)
    and check.count.test(file.nbytes)
    and file.data_offset <= file.index_offset
    and file.index_offset < file.nbytes
    and type(file.checksums) == "string"
    and #file.checksums == math.ceil(file.nbytes / chunk_nbytes) * storage.CHECKSUM_DIGITS
end

--- The first field that is not as it should be.
---@param fields table
---@return string?
local function wrong_field(fields)
  if fields.version ~= manifest.VERSION then return "version" end
  if not CHUNK.test(fields.chunk_nbytes) then return "chunk_nbytes" end
  if not check.count.test(fields.ranks) then return "ranks" end
  if not json.is_object(fields.environment) then return "environment" end
  if fields.metadata ~= nil and not json.is_object(fields.metadata) then return "metadata" end
  if not (json.is_array(fields.files) and #fields.files == fields.ranks) then return "files" end
  for _, file in ipairs(fields.files) do
    if not is_file(file, fields.chunk_nbytes) then return "files" end
  end
end

--- The version counts only once the checksum holds: a flipped bit is damage, not a newer format.
---@param folder string
---@return ddprt.CheckpointManifest
function manifest.read(folder)
  local path = folder .. "/" .. manifest.NAME
  local text = manifest.text_at(path)
  if text ~= manifest.seal(text:sub(START_NBYTES + 1)) then
    local claimed = tonumber(text:match '"version":%s*(%d+)') or 0
    local remark = claimed > manifest.VERSION and (", and claims a newer format, version %d"):format(claimed) or ""
    together.damaged("%s is damaged: it does not match its checksum%s", path, remark)
  end
  local fields = json.decode(text)
  if not (json.is_object(fields) and fields.format == manifest.FORMAT) then
    together.damaged("%s is not the manifest of a checkpoint", path)
  end
  if check.count.test(fields.version) and fields.version > manifest.VERSION then
    local format = "%s has a newer format, version %d, and this ddprt reads up to version %d: update ddprt"
    error(format:format(path, fields.version, manifest.VERSION), 0)
  end
  local wrong = wrong_field(fields)
  if wrong then together.damaged("%s is damaged: its field '%s' is wrong", path, wrong) end
  fields.metadata = fields.metadata or {}
  return fields
end

return manifest

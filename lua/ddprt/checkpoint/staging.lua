--- Commits a checkpoint to the disk, whole or not at all.
---
--- A new folder is filled under another name and renamed. In one that exists, the new files lie beside the old, with a
--- higher generation in their names, until the manifest is replaced. Only files with such names are ever deleted.
local folders = require "ddprt.ffi.folders"
local manifest = require "ddprt.checkpoint.manifest"
local storage = require "ddprt.ffi.storage"

local staging = { SUFFIX = ".partial" }

local NEW_MANIFEST = "checkpoint-manifest.partial"

---@param generation integer
---@param rank integer
---@return string
function staging.file_name(generation, rank)
  return ("checkpoint-%d-rank%d.safetensors"):format(generation, rank)
end

---@param name string
---@return integer?
local function generation_of(name)
  local digits = name:match "^checkpoint%-(%d+)%-rank%d+%.safetensors$"
  return digits and #digits < 16 and tonumber(digits) or nil
end

--- Whether the folder holds a checkpoint or the remains of one, and whether it holds anything else.
---@param folder string
---@return boolean ours
---@return boolean others
function staging.examine(folder)
  local ours, others, has_manifest = false, false, false
  for _, name in ipairs(folders.list(folder)) do
    if name == manifest.NAME then
      has_manifest = true
    elseif generation_of(name) or name == NEW_MANIFEST then
      ours = true
    else
      others = true
    end
  end
  if has_manifest and not ours then
    local is_read, text = pcall(manifest.text_at, folder .. "/" .. manifest.NAME)
    ours = is_read and text:find(manifest.FORMAT, 1, true) ~= nil
    others = others or not ours
  end
  return ours, others
end

--- Deletes any unfinished manifest, and the files of tensors but for `files`.
---@param folder string
---@param files ddprt.StoredFile[]
---@param generation integer? the only one to delete
local function remove_all_but(folder, files, generation)
  local is_kept = {}
  for _, file in ipairs(files) do
    is_kept[file.name] = true
  end
  for _, name in ipairs(folders.list(folder)) do
    local own = not is_kept[name] and generation_of(name)
    if name == NEW_MANIFEST or own and own == (generation or own) then os.remove(folder .. "/" .. name) end
  end
end

--- Deletes a checkpoint's own files, and the folder if that empties it.
---@param folder string
function staging.remove(folder)
  if staging.examine(folder) then os.remove(folder .. "/" .. manifest.NAME) end
  remove_all_but(folder, {})
  if folders.type_of(folder) == "folder" and #folders.list(folder) == 0 then os.remove(folder) end
end

--- One save's lock on a folder. Only rank 0 has one.
---@class ddprt.Stage
---@field folder string
---@field write_to string where the files are written
---@field generation integer
---@field unlock fun()
---@field is_committed boolean?
local Stage = {}
Stage.__index = Stage

--- Clears away what killed saves left, as far as it can be told from a checkpoint.
---@param self ddprt.Stage
local function prepare(self)
  local ours = staging.examine(self.write_to)
  if not ours and folders.type_of(self.write_to .. "/" .. manifest.NAME) then
    error(("%s/%s is not a checkpoint's, and would be overwritten"):format(self.write_to, manifest.NAME), 0)
  end
  if self.write_to ~= self.folder then
    os.remove(self.write_to .. "/" .. manifest.NAME)
    remove_all_but(self.write_to, {})
  else
    local is_sound, old = pcall(manifest.read, self.folder)
    if is_sound then remove_all_but(self.folder, old.files) end
  end
  for _, name in ipairs(folders.list(self.write_to)) do
    self.generation = math.max(self.generation, (generation_of(name) or 0) + 1)
  end
end

---@param folder string
---@return ddprt.Stage
function staging.open(folder)
  local found = folders.type_of(folder)
  if found and found ~= "folder" then error(("%s is a file, but a checkpoint is a folder"):format(folder), 0) end
  local write_to = found and folder or folder .. staging.SUFFIX
  folders.make(write_to)
  local unlock = folders.lock(write_to) or error(("another save is writing to %s"):format(folder), 0)
  local self = setmetatable({ folder = folder, write_to = write_to, generation = 1, unlock = unlock }, Stage)
  local ok, problem = pcall(prepare, self)
  if ok then return self end
  unlock()
  error(problem, 0)
end

--- Renames, and notes whether that took effect even if syncing it then failed.
---@param self ddprt.Stage
---@param from string
---@param to string
local function publish(self, from, to)
  local ok, problem = pcall(folders.rename, from, to)
  self.is_committed = ok or not folders.type_of(from)
  if not ok then error(problem, 0) end
end

---@param fields table the manifest's
function Stage:commit(fields)
  for index, file in ipairs(fields.files) do
    if select(2, folders.type_of(self.write_to .. "/" .. file.name)) ~= file.nbytes then
      error(("rank 0 does not see the file that rank %d wrote: all ranks must share the folder"):format(index - 1), 0)
    end
  end
  local written, named = self.write_to .. "/" .. NEW_MANIFEST, self.write_to .. "/" .. manifest.NAME
  os.remove(written)
  storage.write_file(written, { manifest.encode(fields) }, fields.chunk_nbytes)
  if self.write_to == self.folder then
    folders.sync(self.folder) -- the files' names reach the disk before the manifest that needs them
    publish(self, written, named)
    remove_all_but(self.folder, fields.files)
  else
    folders.rename(written, named)
    publish(self, self.write_to, self.folder)
  end
  self.unlock()
end

--- Undoes a save that failed.
function Stage:abandon()
  self.unlock()
  if self.is_committed then return end
  if self.write_to ~= self.folder then return staging.remove(self.write_to) end
  remove_all_but(self.folder, {}, self.generation)
end

return staging

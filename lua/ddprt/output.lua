--- Writing files, with every failure an error that names the file.
local blame = require "ddprt.base.blame"
local folders = require "ddprt.ffi.folders"

local output = {}

---@class ddprt.Output
---@field package file file*?
---@field package path string
---@field package partial string? where it lies until it is published
local Output = {}
Output.__index = Output

---@param self ddprt.Output
---@param ok any
---@param problem string?
local function expect(self, ok, problem)
  if ok then return end
  if self.partial then os.remove(self.partial) end
  blame.raise_at(nil, "cannot write %s: %s", self.path, (tostring(problem):gsub("^.*: ", "")))
end

--- Flushed at once, so that others can follow the file and a crash loses nothing.
---@param text string
function Output:write(text)
  expect(self, self.file:write(text))
  expect(self, self.file:flush())
end
-- When a compiled flush fails, LuaJIT repeats it in the interpreter. By then the bytes are dropped, so it succeeds.
jit.off(Output.write)

---@param offset integer
function Output:seek(offset)
  expect(self, self.file:seek("set", offset))
end

--- Gives a file from `open_whole` its name, once what it has so far is on the disk. It stays open.
function Output:publish()
  if not self.partial then return end
  expect(self, pcall(folders.sync, self.partial))
  expect(self, os.rename(self.partial, self.path))
  self.partial = nil
  pcall(folders.sync, self.path:match "^(.*/)" or ".") -- one that may be written but not read cannot be synced
end

function Output:close()
  expect(self, self.file:close())
  self:publish()
end

---@param path string
---@param partial string? where to write until the file is published
---@return ddprt.Output
function output.open(path, partial)
  local file, problem = io.open(partial or path, "wb")
  local self = setmetatable({ file = file, path = path, partial = file and partial }, Output)
  expect(self, file, problem)
  return self
end

--- The file appears whole, when it is closed, or not at all, even if the power fails.
--- An older one of that name stays until then.
---@param path string
---@return ddprt.Output
function output.open_whole(path)
  return output.open(path, path .. ".partial")
end

---@param path string
---@param text string
function output.write_whole(path, text)
  local file = output.open_whole(path)
  file:write(text)
  file:close()
end

--- Deletes a file, if there is one.
---@param path string
function output.remove(path)
  local ok, problem = os.remove(path)
  if not ok and folders.type_of(path) then blame.raise_at(nil, "cannot remove %s", problem) end
end

return output

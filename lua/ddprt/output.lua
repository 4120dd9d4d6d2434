--- Writing files, with every failure an error that names the file.
local blame = require "ddprt.ffi.blame"

local output = {}

---@class ddprt.Output
---@field package file file*
---@field package path string
local Output = {}
Output.__index = Output

---@param path string
---@param ok any
---@param problem string?
local function expect(path, ok, problem)
  if not ok then blame.raise_at(nil, "cannot write %s: %s", path, (tostring(problem):gsub("^.*: ", ""))) end
end

--- Flushed at once, so that others can follow the file and a crash loses nothing.
---@param text string
function Output:write(text)
  expect(self.path, self.file:write(text))
  expect(self.path, self.file:flush())
end

function Output:close()
  expect(self.path, self.file:close())
end

---@param path string
---@return ddprt.Output
function output.open(path)
  local file, problem = io.open(path, "wb")
  expect(path, file, problem)
  return setmetatable({ file = file, path = path }, Output)
end

--- The file appears whole or not at all, and an older one of that name stays until then.
---@param path string
---@param fill fun(file: ddprt.Output)
function output.write_whole(path, fill)
  local partial = output.open(path .. ".partial")
  local ok, problem = pcall(function()
    fill(partial)
    partial:close()
    expect(path, os.rename(partial.path, path))
  end)
  if ok then return end
  os.remove(partial.path)
  error(problem, 0)
end

return output

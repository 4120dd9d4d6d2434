--- Token files, mapped and joined end to end.
local arrays = require "ddprt.ffi.arrays"
local ffi = require "ffi"
local library = require "ddprt.ffi.library"
local tensor = require "ddprt.ffi.tensor"

local C, try = library.C, library.try

---@class ddprt.TokenStream
---@field count integer of the tokens
---@field ends integer[] how many tokens there are up to the end of each file
---@field package handle ffi.cdata*
local Stream = {}
Stream.__index = Stream

local ANY_I32 = 2 ^ 31

--- Raises for a token outside the vocabulary, with its file and position.
---@param starts integer[]
---@param length integer
---@param vocabulary integer|false
---@return ddprt.Tensor windows i32 of [#starts, length], on the CPU
---@return integer greatest of their tokens
function Stream:read(starts, length, vocabulary)
  local windows, greatest = tensor.empty({ #starts, length }, "i32", "cpu"), library.new "int32_t[1]"
  local positions = library.new("int64_t[?]", #starts, starts)
  try(nil, C.ddprt_tokens_read(windows, greatest, self.handle, positions, math.min(vocabulary or ANY_I32, ANY_I32)))
  return windows, greatest[0]
end

--- The caller has made sure that each file holds its integers, and nothing after them.
---@param paths string[]
---@param headers ddprt.StoredArray[]
---@return ddprt.TokenStream
return function(paths, headers)
  local slot = library.new "ddprt_tokens *[1]"
  try(nil, C.ddprt_tokens_new(slot, #paths))
  local self = setmetatable({ count = 0, ends = {}, handle = ffi.gc(slot[0], C.ddprt_tokens_free) }, Stream)
  for index, path in ipairs(paths) do
    try(nil, C.ddprt_tokens_add(self.handle, path, arrays.c_stored(path, headers[index])))
    self.count = self.count + tensor.count_of(headers[index].shape)
    self.ends[index] = self.count
  end
  return self
end

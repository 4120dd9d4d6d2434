--- A text file as samples for a model of bytes: consecutive windows, each labelled with the bytes that come next.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local dataset = require "ddprt.data.dataset"
local split = require "ddprt.data.split"
local text = require "ddprt.ffi.text"

local OPTIONS = {
  context = { kind = check.count, default = 128 },
  test = { kind = split.fraction },
  encoding = { kind = text.encoding },
}

---@param bytes ddprt.Tensor
---@param first integer window
---@param count integer
---@param context integer
---@return ddprt.Dataset
local function windows(bytes, first, count, context)
  local inputs = bytes:narrow(1, first * context, count * context):view(count, context)
  local labels = bytes:narrow(1, first * context + 1, count * context):view(count, context)
  return dataset.with(dataset.new(inputs, labels), { classes = 256, _dtype = "i32" })
end

--- The test set is the end of the file. Inputs and labels are i32 of shape [samples, context].
---@param path string
---@param options? { context: integer?, test: number?, encoding: string? }
---@return ddprt.Datasets
return function(path, options)
  local chosen = check.options("text", options, OPTIONS)
  check.value("text: the path", path, check.string)
  local bytes, context = text.read(path, "text", chosen.encoding), chosen.context
  local count, least = math.floor((bytes:numel() - 1) / context), (chosen.test or 0) > 0 and 2 or 1
  if count < least then
    blame.raise("%s has %d bytes, but a context of %d needs %d", path, bytes:numel(), context, least * context + 1)
  end
  local tested = split.test_count(count, chosen.test or 0)
  return {
    train = windows(bytes, 0, count - tested, context),
    test = tested > 0 and windows(bytes, count - tested, tested, context) or nil,
  }
end

--- User-defined operations: a function of tensors, with its gradient.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local tape = require "ddprt.nn.tape"
local tensor = require "ddprt.ffi.tensor"
local value = require "ddprt.nn.value"

local show_shape = tensor.show_shape

--- A read-only tensor of the input's numbers that lasts until backward is past this operation.
---@param input ddprt.Value
---@return ddprt.Tensor
local function saved_view(input)
  return value.data(input._is_fixed and input or tape.constant(value.data(input):clone())):view()
end

---@param given any
---@return string
local function describe(given)
  if value.is(given) then return "a value: compute with the tensors that it is given" end
  return tensor.is(given) and ("%s of shape %s"):format(given:dtype(), show_shape(given:shape())) or check.show(given)
end

--- Makes a function of values out of `forward`, which gets their tensors, and any other argument as it is. That returns
--- the result, and a function that turns the result's gradient into one for each argument (false for none).
---@param name string
---@param forward fun(...: any): ddprt.Tensor, fun(gradient: ddprt.Tensor): ...
---@return fun(...: any): ddprt.Value
return function(name, forward)
  check.value("nn.operation: the name", name, check.string)
  check.value("nn.operation: the forward function", forward, check.callable)
  local site = blame.origin(forward) or blame.site()
  return function(...)
    local arguments, count, inputs, positions, views = { ... }, select("#", ...), {}, {}, {}
    for position = 1, count do
      if value.is(arguments[position]) or tensor.is(arguments[position]) then
        local index, input = #inputs + 1, value.of(name, arguments[position])
        inputs[index], positions[index], views[index] = input, position, saved_view(input)
        arguments[position] = views[index]
      end
    end
    local result, backward = forward(unpack(arguments, 1, count))
    if not (tensor.is(result) and tensor.is_float(result)) then
      blame.raise_at(site, "%s must return a tensor of floats, not %s", name, describe(result))
    end
    if type(backward) ~= "function" then
      blame.raise_at(site, "%s must return its backward function after its result, not %s", name, describe(backward))
    end
    local function close_views()
      for _, view in ipairs(views) do
        view:close()
      end
    end
    -- A copy, since the tape closes it, and the result may be an argument or a tensor that the user keeps.
    local output = tape.record(result:to "f32", inputs, function(gradient)
      local parts = { backward(gradient) }
      for index, input in ipairs(inputs) do
        local part, wanted = parts[positions[index]], show_shape(input:shape())
        if input._is_tracked and part ~= false then
          if not (tensor.is(part) and tensor.is_float(part) and show_shape(part:shape()) == wanted) then
            local format = "%s: the gradient of argument %d must be floats of shape %s, or false, not %s"
            blame.raise_at(blame.origin(backward) or site, format, name, positions[index], wanted, describe(part))
          end
          tape.add_gradient(input, part)
        end
      end
      close_views()
    end)
    if not output._is_tracked then close_views() end
    return output
  end
end

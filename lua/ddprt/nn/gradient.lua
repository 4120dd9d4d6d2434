--- The ways in which backward passes a gradient to an input. An input that is not tracked gets none.
local tape = require "ddprt.nn.tape"

local gradient = {}

--- Adds `part`, which has as many elements as the input, to the input's gradient, and closes it. If an intermediate
--- result has no gradient yet, `part`'s memory becomes its gradient, with no copy.
---@param input ddprt.Value
---@param part ddprt.Tensor contiguous f32 that nothing else will use
function gradient.add_and_close(input, part)
  if input._is_tracked and not (input._parameter or input._gradient) then
    input._gradient, input._has_gradient = part:view(input:shape()), true
  else
    tape.add_gradient(input, part)
  end
  part:close()
end

--- Adds `left * right`, a matrix with as many elements as the input.
---@param input ddprt.Value
---@param left ddprt.Tensor
---@param right ddprt.Tensor
function gradient.add_product(input, left, right)
  if not input._is_tracked then return end
  local whole, has_part = tape.gradient_of(input)
  local shape = left:shape()
  shape[#shape] = right:shape(-1)
  local out = whole:view(shape)
  left:matmul(right, { out = out, beta = has_part and 1 or 0 })
  out:close()
end

--- Adds the sum of the rows of `part`, each of which has as many elements as the input.
---@param input ddprt.Value?
---@param part ddprt.Tensor
function gradient.add_rows(input, part)
  if not (input and input._is_tracked) then return end
  local whole, has_part = tape.gradient_of(input)
  local rows, out = part:view(-1, whole:numel()), whole:view(-1)
  rows:sum { dim = 1, out = out, accumulate = has_part }
  rows:close()
  out:close()
end

--- The input's gradient, zeroed if it is new, for an operation that adds to only some of its elements.
---@param input ddprt.Value which is tracked
---@return ddprt.Tensor
function gradient.accumulator(input)
  local whole, has_part = tape.gradient_of(input)
  return has_part and whole or whole:fill(0)
end

return gradient

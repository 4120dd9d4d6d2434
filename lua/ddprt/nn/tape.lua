--- Reverse-mode differentiation. A forward pass records its operations on a tape, and backward plays it in reverse.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local generator = require "ddprt.ffi.generator"
local journal = require "ddprt.ffi.journal"
local pairs = require "ddprt.base.pairs"
local tensor = require "ddprt.ffi.tensor"
local terms = require "ddprt.nn.terms"
local value = require "ddprt.nn.value"

local tape = {}

---@class ddprt.Operation
---@field output ddprt.Value
---@field inputs ddprt.Value[]
---@field backward fun(gradient: ddprt.Tensor)
---@field terms ddprt.Terms? if the output is their mean

local DETACHED = "a value was computed from parameters outside the step's forward function, so backward cannot reach "
  .. "them: compute it inside, or use value:tensor() for a constant"

local OUTSIDE = "this parameter is used, but is not a field of the model, so it would never be trained"

local CHANGED = "the forward function changed this parameter after it had used it, so backward would compute with the "
  .. "wrong numbers: change it before the forward pass"

---@class ddprt.Tape
---@field operations ddprt.Operation[]
---@field uses table<ddprt.Value, integer>? of each parameter, if backward will follow
---@field versions table<ddprt.Value, number> of the parameters' weights, when each was first used
---@field key integer? the seed of its generators
---@field generators integer how many generators it has made

--- The tape of the forward pass under way.
---@type ddprt.Tape?
local current

--- The `_tape` of values that are computed where no backward pass will follow.
local UNRECORDED = {}

--- Whether the input was computed from a parameter outside the forward pass `own`, where backward cannot reach.
---@param input ddprt.Value
---@param own table
---@return boolean
local function is_detached(input, own)
  return input._tape ~= false and input._tape ~= own
end

--- Makes a result read-only.
---@param result ddprt.Tensor
function tape.protect(result)
  tensor.protect(result, "backward needs a forward pass's results as they are; change a clone")
end

--- Returns an operation's result as a value. `backward` gets its gradient, which it may overwrite, and adds to the
--- gradients of the inputs that are tracked.
---@param result ddprt.Tensor|false which the tape will close; false for a value whose tensor is deferred
---@param inputs ddprt.Value[]
---@param backward fun(gradient: ddprt.Tensor)
---@param is_view boolean? whether the result shares an input's memory
---@return ddprt.Value
function tape.record(result, inputs, backward, is_view)
  local output, uses = value.new(result, false), current and current.uses
  for _, input in ipairs(inputs) do
    if uses and is_detached(input, uses) then blame.raise(DETACHED) end
    if input._is_tracked or input._tape then
      output._tape, output._is_tracked = uses or UNRECORDED, uses ~= nil
    end
    if uses and input._parameter then
      if not uses[input] then blame.raise_at(input._parameter.site, OUTSIDE) end
      if uses[input] == 0 then assert(current).versions[input] = journal.version(value.data(input)) end
      uses[input] = uses[input] + 1
    end
  end
  output._is_fixed = not is_view
  if result and not is_view then tape.protect(result) end
  if current then table.insert(current.operations, { output = output, inputs = inputs, backward = backward }) end
  return output
end

--- Records that the last result is the mean of these terms, and returns it.
---@param mean ddprt.Value
---@param of ddprt.Terms
---@return ddprt.Value
function tape.note_mean(mean, of)
  if current then current.operations[#current.operations].terms = of end
  return mean
end

--- How many terms a loss of the current forward pass is the mean of, if that is known.
---@param loss ddprt.Value
---@return number? count
---@return integer? ignore_index
function tape.terms_of(loss)
  return terms.find(assert(current).operations, loss)
end

--- A tensor that backward cannot follow, as a read-only value that the tape will close.
---@param constant ddprt.Tensor
---@return ddprt.Value
function tape.constant(constant)
  return tape.record(constant, {}, function() end)
end

--- Saves a factor of a product for backward, which needs it for the gradient of `other`. A user's own tensor is copied,
--- since it may be refilled or closed before then.
---@param factor ddprt.Value
---@param other ddprt.Value
---@return ddprt.Value
function tape.save(factor, other)
  local is_lasting = factor._tape or factor._parameter or factor._is_fixed
  if is_lasting or not (other._is_tracked and tape.is_training()) then return factor end
  return tape.constant(value.data(factor):clone())
end

--- Where an input's gradient goes, and whether that already holds a part to add to.
---@param input ddprt.Value
---@return ddprt.Tensor
---@return boolean
function tape.gradient_of(input)
  local has_part = input._has_gradient
  local gradient = input._gradient or tensor.empty_like(value.data(input), "f32")
  input._gradient, input._has_gradient = gradient, true
  return gradient, has_part
end

--- Adds `part`, which has one element or as many as the input, to the input's gradient.
---@param input ddprt.Value
---@param part ddprt.Tensor
function tape.add_gradient(input, part)
  if not input._is_tracked then return end
  local gradient, has_part = tape.gradient_of(input)
  gradient[has_part and "add" or "copy"](gradient, part)
end

--- Runs `forward` on a new tape, and puts the old one back whatever happens.
---@param uses table<ddprt.Value, integer>?
---@param forward fun(): any
---@param key integer?
---@param ... any for `forward`
---@return ddprt.Operation[]
---@return any
local function run(uses, forward, key, ...)
  local outer, operations, versions = current, {}, {}
  current = { operations = operations, uses = uses, versions = versions, key = key, generators = 0 }
  local ok, result = xpcall(forward, blame.explain, ...)
  current = outer
  if not ok then error(result, 0) end
  for parameter, version in pairs(versions) do
    if journal.version(value.data(parameter)) ~= version then blame.raise_at(parameter._parameter.site, CHANGED) end
  end
  return operations, result
end

---@return boolean
function tape.is_in_forward()
  return current ~= nil
end

--- Whether backward will follow this forward pass. It does not in an evaluation, or outside any tape.
---@return boolean
function tape.is_training()
  return current ~= nil and current.uses ~= nil
end

--- A new generator whose numbers differ from rank to rank. In a training step it follows from the seed, the step, the
--- micro-batch and how many came before it in this forward pass, so a checkpoint need not hold it.
---@return ddprt.Generator
function tape.generator()
  if not (current and current.key) then return generator.new "per_rank" end
  current.generators = current.generators + 1
  return generator.with_key("per_rank", generator.key_of(current.key, current.generators))
end

--- Runs a forward pass with no gradients, and frees its results after `forward` returns.
---@param forward fun()
function tape.without_gradients(forward)
  for _, operation in ipairs((run(nil, forward))) do
    value.free(operation.output)
  end
end

---@class ddprt.BackwardListener
--- It gets the count of the terms that the loss is the mean of, and returns what to multiply the loss by.
---@field on_loss fun(loss: ddprt.Tensor, count: number?, is_source: table<ddprt.Value, boolean>): number?
---@field on_complete fun(parameter: ddprt.Value) its gradient is final
---@field on_pause fun() between two operations

---@class ddprt.Pass
---@field index integer? of the micro-batch, which `forward` gets
---@field accumulates boolean? whether to add to the gradients of the pass before
---@field key integer? for `tape.generator`

--- Leaves the gradient of the loss that `forward` returns in each parameter's `_gradient`; an unused one's is zero.
---@param parameters ddprt.Value[]
---@param forward fun(): ddprt.Value
---@param listener ddprt.BackwardListener
---@param pass ddprt.Pass?
function tape.differentiate(parameters, forward, listener, pass)
  pass = pass or {}
  local uses = {}
  for _, parameter in ipairs(parameters) do
    uses[parameter], parameter._has_gradient = 0, pass.accumulates or false
  end
  local operations, loss = run(uses, forward, pass.key, pass.index)
  if not value.is(loss) or value.data(loss):numel() ~= 1 then
    local found = value.is(loss) and "shape " .. tensor.show_shape(loss:shape()) or check.show(loss)
    local format = "the loss must be a value of one element, such as nn.cross_entropy gives, not %s"
    blame.raise_at(blame.origin(forward) or blame.site(), format, found)
  end
  if is_detached(loss, uses) then blame.raise_at(blame.origin(forward) or blame.site(), DETACHED) end
  local is_source = terms.sources(operations, loss)
  local weight = listener.on_loss(value.data(loss), terms.find(operations, loss) or nil, is_source) or 1
  if loss._is_tracked and weight ~= 0 then
    local gradient, has_part = tape.gradient_of(loss)
    gradient[has_part and "add" or "fill"](gradient, weight)
  end

  local function complete(parameter)
    if not parameter._is_tracked then return end -- it is frozen
    if not parameter._has_gradient then tape.gradient_of(parameter):fill(0) end
    listener.on_complete(parameter)
  end
  for _, parameter in ipairs(parameters) do
    if uses[parameter] == 0 then complete(parameter) end
  end
  for index = #operations, 1, -1 do
    listener.on_pause()
    local operation = operations[index]
    if operation.output._has_gradient then
      operation.backward(operation.output._gradient --[[@as ddprt.Tensor]])
    end
    value.free(operation.output)
    for _, input in ipairs(operation.inputs) do
      if input._parameter then
        uses[input] = uses[input] - 1
        if uses[input] == 0 then complete(input) end
      end
    end
  end
end

return tape

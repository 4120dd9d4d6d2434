--- Where batches of tokens came from. Only a model's layers know its vocabulary, and only the data knows the file and
--- position of a token outside it. The host knows a batch's greatest token, so a GPU is not waited for.
local pairs = require "ddprt.base.pairs"
local storage = require "ddprt.ffi.storage"

local token_batches = {}

--- `refuse` raises for the batch's first token outside a vocabulary.
---@alias ddprt.TokenOrigin { greatest: integer, refuse: fun(vocabulary: integer) }

---@type table<ddprt.Tensor, ddprt.TokenOrigin?>
local origins = setmetatable({}, { __mode = "k" })

---@param batch ddprt.Tensor
---@param origin ddprt.TokenOrigin
function token_batches.note(batch, origin)
  origins[batch] = origin
end

--- Returns `copy`, which now has the origin of `batch`, if that has one.
---@param copy ddprt.Tensor
---@param batch ddprt.Tensor
---@return ddprt.Tensor
function token_batches.note_copy(copy, batch)
  origins[copy] = origins[batch]
  return copy
end

--- Raises if `ids` come from a batch of tokens, and hold one that is `vocabulary` or more. A view shows by its memory.
--- A copy shows by its greatest token, but only on the CPU: a GPU would be waited for at each embedding of positions.
---@param ids ddprt.Tensor
---@param vocabulary integer
function token_batches.expect_below(ids, vocabulary)
  for batch, origin in pairs(origins) do
    local memory = storage.placement(batch)
    if not memory then
      origins[batch] = nil
    elseif origin.greatest >= vocabulary and ids:numel() > 0 then
      local is_view = memory == storage.placement(ids)
      -- The ids may leave that token out, or the script may have replaced it.
      local is_outside = (is_view or ids:device() == "cpu") and ids:max() >= vocabulary
      if is_outside and (is_view or ids:max() == origin.greatest) then origin.refuse(vocabulary) end
    end
  end
end

return token_batches

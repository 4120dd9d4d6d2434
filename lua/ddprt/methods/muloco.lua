--- MuLoCo (Thérien et al., 2025): DiLoCo whose local steps are Muon's for hidden matrices, and AdamW's for the rest.
local ddprt = require "ddprt"
local diloco = require "ddprt.methods.diloco"
local inner = require "ddprt.methods.shared.inner"
local check, optim = ddprt.check, ddprt.optim

---@param hidden ddprt.Selector?
---@param muon ddprt.Optimizer
---@param adamw ddprt.Optimizer
---@return ddprt.Optimizer
---@return table properties
local function muon_and_adamw(hidden, muon, adamw)
  local function is_hidden(name, shape, role)
    if #shape < 2 then return false end
    if hidden then return ddprt.picks(hidden, name, shape, role) end
    return role == nil
  end
  local function check_parameters(parameters)
    check.picks("muloco: hidden", hidden, parameters)
  end
  return optim.groups { { is_hidden, muon }, adamw }, { check_parameters = check_parameters }
end

local optimizer = ddprt.optimizer { name = "muloco", arguments = "(hidden, muon, adamw)", make = muon_and_adamw }

return ddprt.method {
  name = "muloco",
  help = "DiLoCo over Muon for hidden matrices, and AdamW for the rest",
  options = {
    period = diloco.options.period,
    outer = diloco.options.outer,
    lr = inner.LR,
    muon = { kind = check.table, help = "Muon's options, such as an lr of its own" },
    adamw = inner.ADAMW,
    hidden = { kind = check.selector, help = "Muon's matrices; by default all but embeddings and the output layer" },
  },
  make = function(options)
    local shared = { lr = options.lr }
    local muon, adamw = inner.make(optim.muon, options.muon, shared), inner.make(optim.adamw, options.adamw, shared)
    return {
      policy = diloco({ period = options.period, outer = options.outer }).policy,
      optimizer = optimizer(options.hidden, muon, adamw),
    }
  end,
}

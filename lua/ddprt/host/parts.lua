--- Loads a host's hook, policy and optimizer, and refuses those that it cannot run.
local blame = require "ddprt.base.blame"
local method = require "ddprt.declare.method"
local optimizers = require "ddprt.declare.optimizers"
local rate = require "ddprt.declare.rate"
local say = require "ddprt.say"
local scripts = require "ddprt.cli.scripts"

---@class ddprt.HostParts
---@field hook ddprt.Hook
---@field policy ddprt.Policy?
---@field optimizer ddprt.Optimizer?
---@field lr ddprt.Rate? if there is an optimizer
---@field peak_lr number?
---@field clip_norm number?
---@field refuses_clipping boolean

local ALL_PARTS = "ddprt.torch.optimizer(model, method=...)"

---@param parts ddprt.HostParts
---@param caller "attach"|"comm_hook"|"optimizer"
local function expect_fit(parts, caller)
  if caller == "optimizer" then
    if not parts.optimizer then
      local advice = "give one as optimizer='adamw', or keep torch's with attach(model, optimizer, method=...)"
      blame.raise_at(nil, "there is no Lua optimizer, in the method or apart from it: %s", advice)
    end
    if not parts.lr then blame.raise_at(nil, "there is no learning rate: pass lr=, or give lr to the optimizer") end
  elseif parts.optimizer or parts.clip_norm then
    local what = parts.optimizer and "an optimizer" or "a clip_norm"
    blame.raise_at(nil, "the method has %s of its own, which %s cannot run: use %s", what, caller, ALL_PARTS)
  elseif parts.policy and caller == "comm_hook" then
    blame.raise_at(nil, "the method has a policy, which DDP cannot run: use attach(model, optimizer, method=...)")
  end
end

---@param options ddprt.HostOptions
---@return ddprt.HostParts
return function(options)
  local given, chosen = {}, options.method and scripts.method(options.method, "method") or nil
  for _, role in ipairs(method.PARTS) do
    given[role] = options[role] and scripts[role](options[role], role) or nil
  end
  local parts = method.alone(chosen, given, options.parameters)
  local main = optimizers.main(parts.optimizer)
  if options.lr and main and main.given_lr and main.given_lr ~= options.lr then
    say("lr= replaces %s's lr", main.name)
  end
  parts.hook, parts.lr = parts.hook or scripts.hook("allreduce", "hook"), options.lr or parts.lr
  parts.peak_lr = parts.optimizer and parts.lr and rate.peak(parts.lr, parts.optimizer)
  parts.refuses_clipping = chosen ~= nil and chosen.clip_norm == false
  expect_fit(parts, options.caller)
  return parts
end

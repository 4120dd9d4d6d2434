--- Reads a job: checks its keys, and applies defaults and the command line.
local blame = require "ddprt.ffi.blame"
local builtin = require "ddprt.builtin"
local check = require "ddprt.ffi.check"
local dataset = require "ddprt.data.dataset"
local functions = require "ddprt.nn.functions"
local generator = require "ddprt.ffi.generator"
local hooks = require "ddprt.hooks"
local module = require "ddprt.nn.module"
local policies = require "ddprt.policies"
local rates = require "ddprt.optim.rates"
local settings = require "ddprt.settings"

local job = {}

---@class ddprt.Job
---@field model ddprt.Module
---@field optimizer ddprt.Optimizer
---@field data? ddprt.Data
---@field loss? fun(output: ddprt.Value, labels: ddprt.Tensor): ddprt.Value
---@field lr? number|fun(step: integer): number
---@field epochs? integer
---@field steps? integer
---@field batch_size? integer for each rank
---@field seed? integer
---@field hook? ddprt.Hook
---@field policy? ddprt.Policy
---@field bucket_mb? number
---@field bucket_of? fun(name: string): string|integer
---@field out? string
---@field record? integer steps of gradients to keep in `out`
---@field measure_error? integer
---@field planned_steps? integer this and the next are no keys: the loop works them out
---@field steps_per_epoch? integer

job.BUCKET_MB = 25

local ANY = check.kind("anything", function()
  return true
end)
local KEYS = {
  model = { kind = module.kind },
  optimizer = { kind = ANY },
  data = { kind = check.table },
  loss = { kind = check.callable, default = functions.cross_entropy },
  lr = { kind = check.either(check.not_negative, check.callable) },
  epochs = { kind = check.count },
  steps = { kind = check.count },
  batch_size = { kind = check.count },
  seed = { kind = check.whole },
  hook = { kind = ANY, default = hooks.allreduce },
  policy = { kind = ANY, default = policies.every_step },
  bucket_mb = { kind = check.positive, default = job.BUCKET_MB },
  bucket_of = { kind = check.callable },
  out = { kind = check.string },
  record = { kind = check.count },
  measure_error = { kind = check.count },
}
local DATA = { train = { kind = dataset.kind }, test = { kind = dataset.kind } }

--- A table has no lines of its own, so this looks in the file of `site` for the last line that sets the key.
---@param site string?
---@param key any
---@return string?
local function site_of_key(site, key)
  local path = site and site:match "^(.*):%d+$"
  local file = path and type(key) == "string" and io.open(path)
  if not file then return site end
  local number, pattern = 0, "[{,;%s]" .. key:gsub("%p", "%%%0") .. "%s*=[^=]"
  for line in file:lines() do
    number = number + 1
    if (" " .. line:gsub("%-%-.*", "") .. " "):find(pattern) then site = path .. ":" .. number end
  end
  file:close()
  return site
end

--- Runs `action` so that errors with no line of their own point at a key of the job.
---@param site string? where the job was given
---@param key string
---@param action function
---@param ... any
---@return any
function job.at_key(site, key, action, ...)
  local outer = blame.fallback
  blame.fallback = site_of_key(site, key)
  local result = action(...)
  blame.fallback = outer
  return result
end

--- Returns the job in full, and makes its seed the run's.
---@param given any
---@param required string[]
---@return ddprt.Job
---@return string? site
function job.read(given, required)
  local site = blame.site()
  check.value("the job", given, check.table)
  local full = check.options("the job", given, KEYS, function(key)
    return site_of_key(site, key)
  end)
  for key, override in pairs(settings.overrides) do
    full[key] = override
  end
  -- A length on the command line replaces the job's, whichever way that was given.
  if settings.overrides.steps or settings.overrides.epochs then
    full.steps, full.epochs = settings.overrides.steps, settings.overrides.epochs
  end
  for _, key in ipairs(required) do
    if full[key] == nil then blame.raise("the job needs the key '%s'", key) end
  end
  full.hook = job.at_key(site, "hook", builtin.as_hook, "the job's hook", full.hook)
  full.policy = job.at_key(site, "policy", builtin.as_policy, "the job's policy", full.policy)
  full.optimizer = job.at_key(site, "optimizer", builtin.as_optimizer, "the job's optimizer", full.optimizer)
  if full.data then
    full.data = dataset.kind.test(full.data) and { train = full.data }
      or job.at_key(site, "data", check.options, "the job's data", full.data, DATA)
    if not full.data.train then
      blame.raise_at(site_of_key(site, "data"), "the job's data needs a data set under 'train'")
    end
  end
  full.lr = full.lr or rates[full.optimizer]
  if not full.lr then
    blame.raise_at(site_of_key(site, "optimizer"), "there is no learning rate: give lr to the optimizer, or to the job")
  end
  if full.record and not full.out then blame.raise_at(nil, "--record needs --out, the folder for its trace") end
  full.seed = full.seed or generator.seed
  generator.seed = full.seed
  return full, site
end

return job

--- Reads a job: checks its keys, and applies defaults and the command line.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local data_identity = require "ddprt.data.identity"
local dataset = require "ddprt.data.dataset"
local declare = require "ddprt.declare"
local expect_pair = require "ddprt.data.pair"
local hooks = require "ddprt.hooks"
local loss_scale = require "ddprt.train.loss_scale"
local losses = require "ddprt.nn.losses"
local method = require "ddprt.declare.method"
local module = require "ddprt.nn.module"
local optimizers = require "ddprt.declare.optimizers"
local pairs = require "ddprt.base.pairs"
local policies = require "ddprt.policies"
local precision = require "ddprt.nn.precision"
local rate = require "ddprt.declare.rate"
local seed = require "ddprt.train.seed"
local selector = require "ddprt.declare.selector"
local settings = require "ddprt.settings"

local job = {}

---@class ddprt.Job
---@field model ddprt.Module
---@field optimizer ddprt.Optimizer
---@field data? ddprt.Data
---@field loss? fun(output: ddprt.Value, labels: ddprt.Tensor): ddprt.Value
---@field lr? number|ddprt.Schedule
---@field epochs? integer
---@field steps? integer
---@field batch_size? integer for each rank
---@field accumulate? integer micro-batches in a step, each of `batch_size`
---@field precision? ddprt.Precision of the products in the model
---@field loss_scale? number|"dynamic"|table in a full job, its ddprt.ScaleSettings
---@field clip_norm? number
---@field frozen? ddprt.Selector
---@field seed? integer
---@field hook? ddprt.Hook
---@field policy? ddprt.Policy
---@field method? ddprt.Method
---@field bucket_mb? number
---@field bucket_of? fun(name: string): string|integer
---@field after? fun(summary: ddprt.Summary) called on every rank, once the run is over and its files are written
---@field evaluate_every? integer steps
---@field language_model? boolean whether tests give a perplexity; by default, if their labels are the next tokens
---@field out? string
---@field checkpoint_every? integer steps
---@field keep_checkpoints? integer
---@field overwrite? boolean
---@field resume? boolean
---@field reset_state? boolean
---@field state? table the script's own, which checkpoints hold
---@field record? integer steps of gradients to keep in `out`
---@field measure_error? integer
---@field peak_lr? number no key: see `rate.peak`
---@field steps_per_epoch? integer no key: the loop works it out

job.BUCKET_MB = 25

local ANY = check.kind("anything", function()
  return true
end)
local KEYS = {
  model = { kind = module.kind },
  optimizer = { kind = ANY },
  data = { kind = ANY },
  loss = { kind = check.callable, default = losses.cross_entropy },
  lr = { kind = check.either(check.not_negative, declare.CALLABLE) },
  epochs = { kind = check.count },
  steps = { kind = check.count },
  batch_size = { kind = check.count },
  accumulate = { kind = check.count, default = 1 },
  precision = { kind = precision.kind, default = "f32" },
  loss_scale = { kind = loss_scale.kind },
  clip_norm = { kind = check.positive },
  frozen = { kind = selector.kind },
  seed = { kind = check.whole },
  hook = { kind = ANY },
  policy = { kind = ANY },
  method = { kind = ANY },
  bucket_mb = { kind = check.positive, default = job.BUCKET_MB },
  bucket_of = { kind = check.callable },
  after = { kind = check.callable },
  evaluate_every = { kind = check.count },
  language_model = { kind = check.boolean },
  out = { kind = check.string },
  checkpoint_every = { kind = check.count },
  keep_checkpoints = { kind = check.count, default = 3 },
  overwrite = { kind = check.boolean },
  resume = { kind = check.boolean },
  reset_state = { kind = check.boolean },
  state = { kind = check.table },
  record = { kind = check.count },
  measure_error = { kind = check.count },
}

local IS_PART = { hook = true, policy = true, optimizer = true, method = true }

local DATA = { train = { kind = dataset.or_function }, test = { kind = dataset.or_function } }
local ANY_DATA = check.kind("a data set, a function or { train = ..., test = ... }", check.table.test)

---@param given any
---@return ddprt.Data
local function read_data(given)
  if dataset.or_function.test(given) then return { train = given } end
  local data = check.options("the job's data", check.value("the job's data", given, ANY_DATA), DATA)
  if not data.train then blame.raise_at(blame.fallback, "the job's data needs a data set under 'train'") end
  expect_pair(data.train, data.test)
  return data
end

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

--- Gives the job its final hook, policy, optimizer and rate.
---@param full ddprt.Job
---@param site string?
local function choose_parts(full, site)
  local overrides = settings.overrides
  for _, key in ipairs { "hook", "policy", "optimizer", "method" } do
    if overrides[key] and key ~= "optimizer" then
      full[key] = nil
    elseif full[key] ~= nil then
      full[key] = job.at_key(site, key, declare["as_" .. key], "the job's " .. key, full[key])
    end
  end
  settings.method_name = (declare.made(full.method) or {}).name
  full.method = overrides.method or full.method
  method.apply(full, overrides)
  full.hook = full.hook or job.at_key(site, "hook", hooks.allreduce)
  full.policy = full.policy or job.at_key(site, "policy", policies.every_step)
end

--- Returns the job in full, and makes its seed the run's. Every rank calls it.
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
    if not IS_PART[key] then full[key] = override end
  end
  -- A length on the command line replaces the job's, whichever way that was given.
  if settings.overrides.steps or settings.overrides.epochs then
    full.steps, full.epochs = settings.overrides.steps, settings.overrides.epochs
  end
  choose_parts(full, site)
  for _, key in ipairs(required) do
    if full[key] == nil then blame.raise("the job needs the key '%s'", key) end
  end
  if full.data ~= nil then full.data = job.at_key(site, "data", read_data, full.data) end
  if full.frozen then
    job.at_key(site, "frozen", selector.expect_matches, "frozen", full.frozen, module.parameters(full.model))
  end
  local culprit = optimizers.option(full.optimizer, "no_decay") and "no_decay" or "optimizer"
  job.at_key(site, culprit, optimizers.check, full.optimizer, module.parameters(full.model))
  if full.precision == "fp16" then full.loss_scale = full.loss_scale or "dynamic" end
  full.loss_scale = full.loss_scale and job.at_key(site, "loss_scale", loss_scale.read, full.loss_scale)
  if not full.lr then
    blame.raise_at(site_of_key(site, "optimizer"), "there is no learning rate: give lr to the optimizer, or to the job")
  end
  full.peak_lr = rate.peak(full.lr, full.optimizer)
  if full.bucket_of and (given.bucket_mb or settings.overrides.bucket_mb) then
    local format = "bucket_of decides the buckets, so %s would do nothing: give only one of them"
    blame.raise_at(
      site_of_key(site, "bucket_of"),
      format,
      settings.overrides.bucket_mb and "--bucket-mb" or "bucket_mb"
    )
  end
  if full.record and not full.out then blame.raise_at(nil, "--record needs --out, the folder for its trace") end
  if (full.checkpoint_every or full.resume) and not full.out then
    blame.raise_at(nil, "%s needs --out, the run's folder", full.resume and "--resume" or "--checkpoint-every")
  end
  if full.reset_state and not full.resume then blame.raise_at(nil, "--reset-state needs --resume") end
  full.seed = seed.settle(full.seed)
  for _, name in ipairs { "train", "test" } do
    job.at_key(site, "data", data_identity.expect_same, name, full.data and full.data[name])
  end
  return full, site
end

return job

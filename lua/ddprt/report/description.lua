--- run.json: what a run's folder is a run of. It is written before the first step, so a killed run has it too. It has
--- the last command's settings, and in `earlier` those that the steps before a resume had, if they were others.
local check = require "ddprt.base.check"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local out_lock = require "ddprt.out_lock"
local output = require "ddprt.output"
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local say = require "ddprt.say"
local script = require "ddprt.script"
local settings = require "ddprt.settings"

local description = {}

---@class ddprt.Description
---@field job string? this and the next seven are the command line's, where it has them
---@field hook string?
---@field policy string?
---@field method string? or else the name of the job's own
---@field optimizer string?
---@field set table<string, any>?
---@field bucket_mb number?
---@field link_bits_per_second number?
---@field seed integer?
---@field ranks integer?
---@field device string?
---@field code ddprt.Code? what rank 0 loaded; older versions did not record it
---@field shared_machine boolean? whether `compare` ran others beside some of its steps
---@field id string? of a host's run, by which a state that is loaded knows its own folder
---@field earlier ddprt.Description[]? the oldest first
---@field last_step integer? of one of those

--- What tells one row of a comparison from another, in the order of its name.
description.PARTS = { "method", "hook", "policy", "optimizer" }

local FLAGS = {
  job = "the job",
  hook = "--hook",
  policy = "--policy",
  method = "--method",
  optimizer = "--optimizer",
  set = "--set",
  bucket_mb = "--bucket-mb",
  link_bits_per_second = "--link",
  seed = "--seed",
  ranks = "-n",
  device = "--device",
}

--- The checkpoint itself warns of any other change.
local WARNED_OF = { "link_bits_per_second", "set" }

---@param key string
---@param value any
---@return string
local function as_option(key, value)
  if not value then return "no " .. FLAGS[key]:gsub("^the ", "") end
  if type(value) ~= "table" then
    return ("%s %s%s"):format(FLAGS[key], value, key == "link_bits_per_second" and "bit" or "")
  end
  local words = {}
  for index, name in ipairs(check.sorted_keys(value)) do
    words[index] = ("%s %s=%s"):format(FLAGS[key], name, value[name])
  end
  return table.concat(words, " ")
end

--- Lists the files that both loaded, but with other texts; nil if there are none.
---@param own ddprt.Code?
---@param other ddprt.Code?
---@return string?
function description.code_conflicts(own, other)
  if type(own) ~= "table" or type(other) ~= "table" then return nil end
  local paths = {}
  for _, path in ipairs(check.sorted_keys(own)) do
    if other[path] and other[path] ~= own[path] then table.insert(paths, tostring(path)) end
  end
  return paths[1] and table.concat(paths, ", ")
end

--- The settings of `own` that `other` does not have, as options; empty if there are none.
---@param own ddprt.Description
---@param other ddprt.Description
---@param keys string[]? by default all
---@return string
function description.differences(own, other, keys)
  local words = {}
  for _, key in ipairs(keys or check.sorted_keys(FLAGS)) do
    if as_option(key, own[key]) ~= as_option(key, other[key]) then table.insert(words, as_option(key, own[key])) end
  end
  local edited = not keys and description.code_conflicts(own.code, other.code)
  if edited then table.insert(words, "other code in " .. edited) end
  return table.concat(words, ", ")
end

--- The stretches of equal settings that make up a folder's first `step` steps.
---@param path string
---@param step integer
---@return ddprt.Description[]
local function stretches_until(path, step)
  local old, stretches = json.decode(read_file(path) or ""), {}
  if not json.is_object(old) then return stretches end
  local listed = json.is_array(old.earlier) and old.earlier or {}
  listed[#listed + 1], old.earlier, old.last_step = old, nil, step
  for _, each in ipairs(listed) do
    local before = stretches[#stretches]
    local last_step = json.is_object(each) and check.count.test(each.last_step) and math.min(each.last_step, step) or 0
    if last_step > (before and before.last_step or 0) then
      each.last_step = last_step
      stretches[#stretches + (before and description.differences(before, each) == "" and 0 or 1)] = each
    end
  end
  return stretches
end

--- Writes `new` with the code that is loaded by now.
---@param path string
---@param new ddprt.Description
---@param earlier ddprt.Description[]
local function write_with_code(path, new, earlier)
  local last = earlier[#earlier]
  -- A run that began with no record gets none, since it would not hold for the first steps.
  new.code = (not last or last.code) and json.decode(json.encode(script.code)) or nil
  local goes_on = last and description.differences(last, new) == ""
  if goes_on and json.is_object(last.code) then
    for file, digest in pairs(last.code) do
      new.code[file] = digest
    end
  end
  local kept = { unpack(earlier, 1, #earlier - (goes_on and 1 or 0)) }
  new.earlier = kept[1] and kept
  output.write_whole(path, json.encode(new) .. "\n")
end

--- Only rank 0 calls it.
---@param folder string
---@param facts { seed: integer, ranks: integer, device: string, id: string? }
---@param resumed_step integer? the last step that is kept
---@return fun() update adds the files that have been loaded since
function description.write(folder, facts, resumed_step)
  local path, flags, set = folder .. "/run.json", settings.flags, {}
  for _, setting in ipairs(flags.set or {}) do
    set[setting.name] = setting.value
  end
  local new = json.decode(json.encode { -- as a later resume will read it
    job = flags.job or flags.script,
    hook = flags.hook,
    policy = flags.policy,
    method = flags.method or settings.method_name,
    optimizer = flags.optimizer,
    set = next(set) and set,
    bucket_mb = flags.bucket_mb,
    link_bits_per_second = flags.link and flags.link.bits_per_second,
    seed = facts.seed,
    ranks = facts.ranks,
    device = facts.device,
    id = facts.id,
  })
  local earlier = resumed_step and stretches_until(path, resumed_step) or {}
  local last = earlier[#earlier] or new
  new.shared_machine = flags.shared_machine or last.shared_machine or nil
  local had, has = description.differences(last, new, WARNED_OF), description.differences(new, last, WARNED_OF)
  if had ~= "" then say("warning: the run had %s up to step %d, and now has %s", had, resumed_step, has) end
  write_with_code(path, new, earlier)
  local revision = script.revision
  return function()
    if revision == script.revision then return end
    revision = script.revision
    write_with_code(out_lock.path_of(folder) .. "/run.json", new, earlier)
  end
end

return description

--- ddprt.checkpoint: saves and loads trees of values, tensors and sharded tensors.
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local load = require "ddprt.checkpoint.load"
local pairs = require "ddprt.base.pairs"
local save = require "ddprt.checkpoint.save"
local together = require "ddprt.checkpoint.together"

local checkpoint = {}

local FOLDER = check.kind("a folder's path", function(path)
  return type(path) == "string" and path ~= "" and not path:find "%z"
end)
local SAVE = { comm = { kind = comm.kind } }
local KEYS = check.kind("a list of the tree's keys", function(keys)
  return type(keys) == "table" and #keys > 0
end)
local LOAD = { comm = SAVE.comm, into = { kind = check.table }, only = { kind = KEYS } }

--- Saves each rank's tree. All ranks of `comm` call it, and all raise if any fails.
---@param folder string
---@param tree table
---@param options? { comm: ddprt.Comm? }
function checkpoint.save(folder, tree, options)
  check.value("checkpoint.save: the first argument", folder, FOLDER)
  check.value("checkpoint.save: the tree", tree, check.table)
  local ok, problem = pcall(save, folder, tree, check.options("checkpoint.save", options, SAVE).comm or comm.world())
  if not ok then blame.raise("cannot save %s: %s", folder, together.explain(problem)) end
end

--- Returns this rank's tree, which holds the tensors of `into`, filled. All ranks of `comm` call it.
---@param folder string
---@param options? { comm: ddprt.Comm?, into: table?, only: any[]? }
---@return any
function checkpoint.load(folder, options)
  check.value("checkpoint.load: the first argument", folder, FOLDER)
  local chosen = check.options("checkpoint.load", options, LOAD)
  if chosen.only then check.only_list("checkpoint.load", "only", chosen.only) end
  local is_wanted = {}
  for _, key in ipairs(chosen.only or {}) do
    is_wanted[key] = true
  end
  local skip = chosen.only and function(keys)
    return not is_wanted[keys[1]]
  end
  for key in pairs(chosen.into or {}) do
    if skip and skip { key } then
      blame.raise("checkpoint.load: `into` has %s, which `only` leaves out", check.show(key))
    end
  end
  local ok, result =
    pcall(load, folder, chosen.comm or comm.world(), { into = chosen.into, skip = skip, needed = chosen.only })
  if not ok then
    local message = together.explain(result)
    local hint = not skip and message:find "^it was saved on" and '. To load a part, give only = { "KEY", ... }' or ""
    blame.raise("cannot load %s: %s%s", folder, message, hint)
  end
  return result
end

return check.strict("ddprt.checkpoint", checkpoint)

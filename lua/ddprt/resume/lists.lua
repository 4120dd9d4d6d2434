--- Lists of names, for the warnings of a save or a resume.
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local pairs = require "ddprt.base.pairs"
local texts = require "ddprt.ffi.comm_texts"

local lists = {}

local MOST_NAMED = 20

---@param names string[]
---@return string
function lists.of_some(names)
  local more = #names > MOST_NAMED and (" and %d more"):format(#names - MOST_NAMED) or ""
  return table.concat(names, ", ", 1, math.min(#names, MOST_NAMED)) .. more
end

--- Lists what any rank has; nil if none has anything. Every rank calls it.
---@param names string[]
---@return string?
function lists.of_all_ranks(names)
  local all, own = {}, #names > 0 and table.concat(names, "\n") .. "\n" or ""
  for name in table.concat(texts.allgather(comm.world(), "the run's checkpoints", own)):gmatch "(.-)\n" do
    all[name] = true
  end
  return next(all) and lists.of_some(check.sorted_keys(all))
end

--- The same, with a reason after each name.
---@param lost table<string, string> why, by name
---@return string?
function lists.of_lost(lost)
  local names = {}
  for name, why in pairs(lost) do
    table.insert(names, ("%s (%s)"):format(name, why))
  end
  return lists.of_all_ranks(names)
end

return lists

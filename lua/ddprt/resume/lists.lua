--- Lists of names, for the warnings of a save or a resume.
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local pairs = require "ddprt.base.pairs"
local texts = require "ddprt.ffi.comm_texts"

local lists = {}

local MOST_NAMED = 20

---@param names string[]
---@return string? text nil if there are none
function lists.of_some(names)
  if #names == 0 then return nil end
  local more = #names > MOST_NAMED and (" and %d more"):format(#names - MOST_NAMED) or ""
  return table.concat(names, ", ", 1, math.min(#names, MOST_NAMED)) .. more
end

--- The names that any rank has, sorted. Every rank calls it.
---@param names string[]
---@return string[]
function lists.union(names)
  local all, own = {}, #names > 0 and table.concat(names, "\n") .. "\n" or ""
  for name in table.concat(texts.allgather(comm.world(), "the run's checkpoints", own)):gmatch "(.-)\n" do
    all[name] = true
  end
  return check.sorted_keys(all)
end

--- Lists what any rank has lost, with a reason after each name. Every rank calls it.
---@param lost table<string, string> why, by name
---@return string?
function lists.of_lost(lost)
  local names = {}
  for name, why in pairs(lost) do
    table.insert(names, ("%s (%s)"):format(name, why))
  end
  return lists.of_some(lists.union(names))
end

return lists

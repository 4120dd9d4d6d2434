--- Communicators in a checkpoint. Only their members are stored: "all" for the ranks that saved, "world" for the job's
--- if those are more, or else a list of saving ranks such as "[0,2]".
local comm = require "ddprt.ffi.comm"
local format_list = require("ddprt.checkpoint.index").format_list
local parse_list = require("ddprt.checkpoint.index").parse_list

local groups = {}

--- Returns a function that names a communicator's members, and gives their ranks in `saving`. It returns nil for one
--- that reaches outside `saving`.
---@param saving ddprt.Comm
---@return fun(group: ddprt.Comm): string?, integer[]?
function groups.namer(saving)
  local saving_ranks, names, lists = {}, {}, {}
  for index, rank in ipairs(comm.members(saving)) do
    saving_ranks[rank] = index - 1
  end
  return function(group)
    if names[group] then return names[group], lists[group] end
    local ranks, is_all = {}, group.size == saving.size
    for index, rank in ipairs(comm.members(group)) do
      if not saving_ranks[rank] then return group._plain == comm.world()._plain and "world" or nil, nil end
      ranks[index], is_all = saving_ranks[rank], is_all and saving_ranks[rank] == index - 1
    end
    names[group], lists[group] = is_all and "all" or format_list(ranks), ranks
    return names[group], ranks
  end
end

--- Makes the groups that any rank wants, and returns this rank's by name. Disjoint ones are made in one collective.
---@param loading ddprt.Comm
---@param wanted string each rank's lists, the same text on all
---@return table<string, ddprt.Comm>
function groups.make(loading, wanted)
  local made, left, is_known = { all = loading, world = comm.world() }, {}, {}
  for name in wanted:gmatch "%b[]" do
    if not is_known[name] then table.insert(left, name) end
    is_known[name] = true
  end
  while #left > 0 do
    local later, taken = {}, {}
    for _, name in ipairs(left) do
      local ranks, is_free = parse_list(name), true
      for _, rank in ipairs(ranks) do
        is_free = is_free and not taken[rank]
      end
      if is_free then
        for _, rank in ipairs(ranks) do
          taken[rank] = name
        end
      else
        table.insert(later, name)
      end
    end
    local name = taken[loading.rank] or left[1]
    made[name], left = loading:group(parse_list(name)) or made[name], later
  end
  return made
end

return groups

--- Steps that succeed or fail on all ranks alike, so that none is left waiting.
local texts = require "ddprt.ffi.comm_texts"

local together = {}

local DONE, DAMAGED, FAILED = "+", "!", "-"

--- Raises an error that says a checkpoint is damaged, and not just refused. A resume then tries an older one.
---@param format string
---@param ... any
function together.damaged(format, ...)
  error { message = format:format(...), is_damage = true }
end

--- The message of something that was raised, and whether it is of damage.
---@param problem any
---@return string
---@return boolean
function together.explain(problem)
  if type(problem) == "table" and rawget(problem, "is_damage") then return problem.message, true end
  return tostring(problem), false
end

---@param action fun(): string?
---@return string
local function outcome_of(action)
  local ok, result = pcall(action)
  if ok then return DONE .. (result or "") end
  local message, is_damage = together.explain(result)
  return (is_damage and DAMAGED or FAILED) .. message
end

--- Runs `action` on every rank, and returns the text that each returned. If any raises, all raise the same: the first
--- damage, which may be why others failed, or else the first failure.
---@param comm ddprt.Comm
---@param purpose string
---@param action fun(): string?
---@return string[]
function together.run(comm, purpose, action)
  local outcome = outcome_of(action)
  local outcomes, failed, is_unanimous = texts.allgather(comm, purpose, outcome), nil, true
  for index, text in ipairs(outcomes) do
    if text:sub(1, 1) == DAMAGED then together.damaged("%s", text:sub(2)) end
    if text:sub(1, 1) == FAILED then failed = failed or index end
    is_unanimous = is_unanimous and text == outcome
    outcomes[index] = text:sub(2)
  end
  if failed then error(outcomes[failed] .. (is_unanimous and "" or (" (on rank %d)"):format(failed - 1)), 0) end
  return outcomes
end

--- The same for an action of rank 0's alone, so a failure names no rank. Returns its text on every rank.
---@param comm ddprt.Comm
---@param purpose string
---@param action fun(): string?
---@return string
function together.on_first(comm, purpose, action)
  local outcome = texts.allgather(comm, purpose, comm.rank == 0 and outcome_of(action) or "")[1]
  local status, text = outcome:sub(1, 1), outcome:sub(2)
  if status == DAMAGED then together.damaged("%s", text) end
  if status == FAILED then error(text, 0) end
  return text
end

--- Prints a warning once, on the first rank.
---@param comm ddprt.Comm
---@param format string
---@param ... any
function together.warn(comm, format, ...)
  if comm.rank == 0 then io.stderr:write("ddprt: warning: ", (format:format(...):gsub("%c", "?")), "\n") end
end

--- Raises unless all ranks name one folder. Returns it with no slash at its end.
---@param comm ddprt.Comm
---@param purpose string
---@param folder string
---@return string
function together.folder(comm, purpose, folder)
  local all = texts.allgather(comm, purpose, (folder:gsub("(.)/+$", "%1")))
  for index, other in ipairs(all) do
    if other ~= all[1] then
      error(("rank 0 names the folder %s, but rank %d %s"):format(all[1], index - 1, other), 0)
    end
  end
  return all[1]
end

return together

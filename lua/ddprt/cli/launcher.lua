--- Starts the ranks of a command, over a slow link if asked, and again after a fault.
local blame = require "ddprt.base.blame"
local job = require "ddprt.ffi.job"
local shell = require "ddprt.base.shell"
local stdout = require "ddprt.ffi.stdout"

local launcher = {}

--- A last word that the launcher adds for its ranks. Unlike a variable, it reaches other hosts and is not inherited.
local NOTE, NOTE_PATTERN = "--launched=%d,%s,%s", "^%-%-launched=(%d+),(%a+),(.*)$"

--- `saved_by` says whose the folder's newest checkpoint is: "this" command's, an "earlier" one's, or "none".
local is_own_rank, saved_by = false, "none"

--- mpirun takes ":" and some of its own options from anywhere in a command. `take_note` removes the space again.
---@param word string
---@return string
local function hide(word)
  return word:find "^[ :-]" and " " .. word or word
end

--- Takes the launcher's note, if there is one, off the words.
---@param words string[]
---@param program string
function launcher.take_note(words, program)
  local restarts, saved, typed = (job.is_launched() and words[#words] or ""):match(NOTE_PATTERN)
  if restarts then
    table.remove(words)
    for index, word in ipairs(words) do
      words[index] = word:gsub("^ ", "")
    end
    is_own_rank, saved_by, job.restarts = true, saved, tonumber(restarts)
  end
  job.words = { typed or program, unpack(words) }
end

--- On a rank: refuses the flags that only our launcher can honour, and turns a restart into a resume.
---@param flags table
function launcher.check_flags(flags)
  if job.is_launched() and not is_own_rank and (flags.link or flags.max_restarts) then
    local flag = flags.link and "--link" or "--max-restarts"
    blame.raise("%s needs ranks that ddprt starts itself: use -n in place of mpirun or srun", flag)
  end
  -- A rank that died before it could refuse an earlier run's checkpoints does not make them this run's.
  if job.restarts > 0 and saved_by ~= "earlier" then flags.resume = true end
  if saved_by == "this" then flags.reset_state = nil end
end

---@param flags table
---@return boolean
function launcher.is_needed(flags)
  return not job.is_launched() and ((flags.ranks or 1) > 1 or flags.max_restarts ~= nil)
end

--- Text that changes when a checkpoint is completed in the run's folder.
---@param out string
---@return string
local function fingerprint(out)
  local manifests = shell.quote(out) .. "/checkpoints/step-*[0-9]/manifest.json"
  local listing = assert(io.popen("stat -c '%y %n' -- " .. manifests .. " 2>/dev/null"))
  local text = listing:read "*a"
  listing:close()
  return text
end

--- Returns the exit code.
---@param executable string
---@param flags table
---@return integer
function launcher.run(executable, flags)
  local ranks, most, words = flags.ranks or 1, flags.max_restarts or 0, assert(job.words)
  if flags.max_restarts and not flags.out then blame.raise "--max-restarts needs --out, the folder to resume from" end
  if flags.link and ranks > 1 then job.limit_link(flags.link.bits_per_second, ranks) end
  local before = most > 0 and fingerprint(flags.out) or ""
  local restarts, saved = 0, before ~= "" and "earlier" or "none"
  while true do
    local command = { executable }
    for index = 2, #words do
      command[index] = hide(words[index])
    end
    table.insert(command, NOTE:format(restarts, saved, words[1]))
    -- A rank can die after the summary has been printed.
    local captured = flags.json and most > 0 and stdout.capture()
    local code, by_fault = job.launch(ranks, command)
    local output = captured and captured() or ""
    if not by_fault or restarts == most then
      stdout.write(output)
      if by_fault and most > 0 then io.stderr:write(("ddprt: giving up: --max-restarts is %d\n"):format(most)) end
      return code
    end
    restarts = restarts + 1
    saved = fingerprint(flags.out) ~= before and "this" or saved
    local how = saved == "earlier" and "" or " with --resume"
    io.stderr:write(("ddprt: restart %d of %d: starting the ranks again%s\n"):format(restarts, most, how))
  end
end

return launcher

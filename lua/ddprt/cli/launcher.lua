--- Starts the ranks of a command, over a slow link if asked, and again after a fault.
local blame = require "ddprt.base.blame"
local job = require "ddprt.ffi.job"
local process = require "ddprt.ffi.process"
local shell = require "ddprt.base.shell"
local slow_link = require "ddprt.cli.slow_link"
local stdout = require "ddprt.ffi.stdout"

local launcher = {}

local DEFAULT_TIMEOUT = 300

--- A last word that the launcher adds for its ranks. Unlike a variable, it reaches other hosts and is not inherited.
local NOTE, NOTE_PATTERN = "--launched=%d,%s,%s", "^%-%-launched=(%d+),(%a+),(.*)$"

--- `saved_by` says which command saved the folder's newest checkpoint: "this", "earlier" or "none".
local is_own_rank, saved_by = false, "none"

--- mpirun takes ":" and some of its own options from anywhere in a command. `take_note` removes the space again.
---@param word string
---@return string
local function escape(word)
  return word:find "^[ :-]" and " " .. word or word
end

--- On a rank of our launcher: takes the note off the words, and attaches the rank. Call it before the job is joined.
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
    job.attach_launcher(process.rank_status())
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
  -- A restart must not resume from an earlier run's checkpoints: the ranks may have died before they refused those.
  if job.restarts > 0 and saved_by ~= "earlier" then flags.resume = true end
  if saved_by == "this" then flags.reset_state = nil end
end

--- Text that changes when a checkpoint is completed in the run's folder.
---@param out string
---@return string
local function list_checkpoints(out)
  local manifests = shell.quote(out) .. "/checkpoints/step-*[0-9]/manifest.json"
  local listing = assert(io.popen("stat -c '%y %n' -- " .. manifests .. " 2>/dev/null"))
  local text = listing:read "*a"
  listing:close()
  return text
end

---@param is_in_allocation boolean whether a batch system has lent hosts, which mpirun may use
local function configure_open_mpi(is_in_allocation)
  process.set_environment { OMPI_ALLOW_RUN_AS_ROOT = "1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1" }
  -- mpirun must not take itself for a rank of the Slurm step that it runs in.
  process.set_environment {
    PMIX_RANK = false,
    PMIX_NAMESPACE = false,
    PMI_RANK = false,
    PMI_SIZE = false,
    PMI_FD = false,
  }
  process.set_defaults { OMPI_MCA_odls_base_sigkill_timeout = "0" }
  if is_in_allocation then return end
  process.set_defaults {
    -- Looking for networks and PCI devices takes longer than the rest of the start, and one host needs neither.
    OMPI_MCA_pml = "ob1",
    OMPI_MCA_btl = "self,vader",
    OMPI_MCA_osc = "sm",
    HWLOC_COMPONENTS = "-linux:pci,-linux:io",
    HWLOC_PLUGINS_PATH = "",
    OMPI_MCA_btl_vader_single_copy_mechanism = "none", -- containers forbid its system calls
    OMPI_MCA_plm_rsh_agent = "", -- or mpirun refuses to start where there is no ssh
  }
end

--- Returns the exit code.
---@param executable string
---@param flags table
---@return integer
function launcher.run(executable, flags)
  local ranks, most, words = flags.ranks or 1, flags.max_restarts or 0, assert(job.words)
  if flags.max_restarts and not flags.out then blame.raise "--max-restarts needs --out, the folder to resume from" end
  job.expect_supported_launcher()
  if flags.link and ranks > 1 then slow_link.create(flags.link.bits_per_second, ranks) end
  local is_in_allocation = (os.getenv "SLURM_JOB_ID" or os.getenv "PBS_JOBID" or os.getenv "LSB_JOBID") ~= nil
  local options = { ranks = ranks, timeout = flags.timeout or DEFAULT_TIMEOUT, is_in_allocation = is_in_allocation }
  configure_open_mpi(is_in_allocation)
  local before = most > 0 and list_checkpoints(flags.out) or ""
  local restarts, saved = 0, before ~= "" and "earlier" or "none"
  while true do
    local command = { "mpirun", "--oversubscribe", "--bind-to", "none", "-n", tostring(ranks), executable }
    for index = 2, #words do
      table.insert(command, escape(words[index]))
    end
    table.insert(command, NOTE:format(restarts, saved, words[1]))
    -- A rank can die after the summary has been printed, and the restart would then print a second one.
    local captured = flags.json and most > 0 and stdout.capture()
    local code, is_fault = process.launch(command, options)
    local output = captured and captured() or ""
    if not is_fault or restarts == most then
      stdout.write(output)
      if is_fault and most > 0 then io.stderr:write(("ddprt: giving up: --max-restarts is %d\n"):format(most)) end
      return code
    end
    restarts = restarts + 1
    saved = list_checkpoints(flags.out) ~= before and "this" or saved
    local how = saved == "earlier" and "" or " with --resume"
    io.stderr:write(("ddprt: restart %d of %d: starting the ranks again%s\n"):format(restarts, most, how))
  end
end

return launcher

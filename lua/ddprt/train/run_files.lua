--- What an earlier run, or someone else, has left in a run's folder. One process makes these calls.
local checkpoints = require "ddprt.checkpoint.folder"
local companions = require "ddprt.report.companions"
local files = require "ddprt.ffi.files"
local folders = require "ddprt.ffi.folders"
local json = require "ddprt.json"
local library = require "ddprt.ffi.library"
local output = require "ddprt.output"
local read_file = require "ddprt.read_file"
local trace = require "ddprt.train.trace"
local weights = require "ddprt.nn.weights"

local COLLECTIVES = require("ddprt.network.writer").FILE

local run_files = { MODEL = "model.safetensors" }

--- An empty file that says the model is the run's own, from its export until there is a summary to say so.
run_files.EXPORTED = ".exported"

--- Tells a report's page, by the end of its title, from other files, which must not be replaced unasked.
---@param path string
---@return boolean
function run_files.is_report(path)
  return files.start_of(path, 4096):find(" · ddprt</title>", 1, true) ~= nil
end

--- Whether a run has started in the folder.
---@param out string
---@return boolean
local function is_of_run(out)
  local about = json.decode(read_file(out .. "/run.json") or "")
  return json.is_object(about) and about.seed ~= nil and about.ranks ~= nil and about.device ~= nil
end

--- What a new run would destroy, in words. The metrics of a run that failed do not count, nor checkpoints.
---@param out string
---@param will_record boolean whether the new run keeps a trace
---@param keeps_model boolean? whether it writes no model, so that one which is there stays
---@return string?
function run_files.at_risk(out, will_record, keeps_model)
  local is_run = is_of_run(out)
  if is_run and files.exists(out .. "/summary.json") then return "a finished run" end
  for _, name in ipairs { run_files.MODEL, "summary.json", "metrics.jsonl", COLLECTIVES, "run.json" } do
    local is_model = name == run_files.MODEL
    if (is_model and not keeps_model or not (is_model or is_run)) and files.exists(out .. "/" .. name) then
      return "a " .. name
    end
  end
  -- A run's trace goes with that run, unless it is recorded anew. Any other trace is at risk only from a new one.
  if trace.exists(out .. "/trace") and trace.is_recorded(out .. "/trace") ~= will_record then return "a trace" end
end

--- Deletes an earlier run's files, and no others.
---@param out string
---@param will_record boolean
---@param keeps_model boolean?
function run_files.clear(out, will_record, keeps_model)
  local model, saved = out .. "/" .. run_files.MODEL, out .. "/checkpoints"
  local has_come_far = files.exists(out .. "/summary.json")
    or files.exists(out .. "/" .. run_files.EXPORTED)
    or #checkpoints.list(saved) > 0
  -- A model that may be the job's input stays until the new one takes its place.
  local stays = keeps_model or weights.loaded[library.real_path(model) or model]
  if is_of_run(out) and has_come_far and not stays then output.remove(model) end
  checkpoints.remove_all(saved)
  if will_record or trace.is_recorded(out .. "/trace") then trace.remove(out .. "/trace") end
  if run_files.is_report(out .. "/report.html") then output.remove(out .. "/report.html") end
  companions.remove(out .. "/report.html")
  for _, name in ipairs(folders.list(out)) do
    if name:find "^events%.out%.tfevents%.%d+%.ddprt%.%d+$" then output.remove(out .. "/" .. name) end
  end
  for _, name in ipairs { run_files.EXPORTED, "summary.json", "metrics.jsonl", COLLECTIVES, "run.json" } do
    output.remove(out .. "/" .. name)
  end
end

return run_files

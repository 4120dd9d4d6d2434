--- comparison.json: the runs of a comparison, in order, and how each ended.
local check = require "ddprt.base.check"
local document = require "ddprt.report.document"
local json = require "ddprt.json"
local output = require "ddprt.output"

local manifest = {}

---@class ddprt.SweptValue
---@field name string
---@field text string as it was typed
---@field value number|string|boolean the text, where the value is nil

---@class ddprt.PlannedRun
---@field folder string inside the comparison's
---@field variant integer the same for runs that differ only in their seed
---@field hook string?
---@field policy string?
---@field method string?
---@field optimizer string?
---@field swept ddprt.SweptValue[]? the values that its variant reads, in the order of the flags
---@field seed integer?
---@field values ddprt.SweptValue[]? all that it was given, read or not
---@field read string[]? the names that it has looked up in `ddprt.args`; older versions did not record them
---@field checksum string? of the files that it names, when it last ran
---@field length string? the comparison's, when it last ran
---@field seconds number? how long it took, if it ran in one go
---@field state "finished"|"interrupted"|"failed"|"not started"
---@field error string?

---@class ddprt.Manifest
---@field job string?
---@field length string? what --steps and --epochs were
---@field conditions string? the options that a resume cannot change
---@field target_loss number?
---@field networks string[]?
---@field runs ddprt.PlannedRun[]
---@field left_out ddprt.PlannedRun[]? the runs of values that the last command did not sweep

local TEXTS = check.kind("a list of texts", function(list)
  if type(list) ~= "table" or #list ~= #check.sorted_keys(list) then return false end
  for _, each in ipairs(list) do
    if type(each) ~= "string" then return false end
  end
  return true
end)
local FIELDS = {
  job = check.string,
  length = check.string,
  conditions = check.string,
  target_loss = check.number,
  networks = TEXTS,
  runs = check.table,
  left_out = check.table,
}
local RUN = {
  -- --overwrite deletes these, so they must not lead anywhere else.
  folder = check.kind("a name such as 1-fp16", function(name)
    return type(name) == "string" and name:find "^%d+%-[%w_-]*$"
  end),
  variant = check.count,
  hook = check.string,
  policy = check.string,
  method = check.string,
  optimizer = check.string,
  swept = check.table,
  seed = check.whole,
  values = check.table,
  read = TEXTS,
  checksum = check.string,
  length = check.string,
  seconds = check.not_negative,
  state = check.one_of { "finished", "interrupted", "failed", "not started" },
  error = check.string,
}
local SWEPT = {
  name = check.string,
  text = check.string,
  value = check.either(check.number, check.either(check.string, check.boolean)),
}

---@param path string
---@param listed table
---@return ddprt.SweptValue[]
local function values_in(path, listed)
  local values = {}
  for index, object in ipairs(listed) do
    local each = document.fields(path, object, SWEPT)
    if not (each.name and each.text and each.value ~= nil) then
      document.refuse(path, nil, "a swept value needs a name, a text and a value")
    end
    values[index] = each
  end
  return values
end

---@param path string
---@param listed table
---@return ddprt.PlannedRun[]
local function runs_in(path, listed)
  local runs = {}
  for index, object in ipairs(listed) do
    local run = document.fields(path, object, RUN)
    if not (run.folder and run.variant and run.state) then
      document.refuse(path, nil, "run %d needs a folder, a variant and a state", index)
    end
    run.swept, run.values = values_in(path, run.swept or {}), values_in(path, run.values or {})
    runs[index] = run
  end
  return runs
end

---@param folder string
---@return ddprt.Manifest?
function manifest.read(folder)
  local path = folder .. "/comparison.json"
  local found = document.read(path, FIELDS)
  if not found then return nil end
  if not (found.runs and found.runs[1]) then document.refuse(path, nil, "it lists no runs") end
  found.runs, found.left_out = runs_in(path, found.runs), runs_in(path, found.left_out or {})
  return found
end

---@param folder string
---@param contents ddprt.Manifest
function manifest.write(folder, contents)
  output.write_whole(folder .. "/comparison.json", json.encode(contents) .. "\n")
end

return manifest

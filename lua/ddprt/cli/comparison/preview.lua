--- Checks a comparison before anything trains, and learns which swept names each row reads as it loads.
local check = require "ddprt.base.check"
local commands = require "ddprt.cli.comparison.commands"
local description = require "ddprt.report.description"
local json = require "ddprt.json"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local placeholders = require "ddprt.report.placeholders"
local process = require "ddprt.ffi.process"
local read_file = require "ddprt.read_file"
local refuse = require "ddprt.cli.comparison.refuse"
local say = require "ddprt.say"
local sweep = require "ddprt.cli.sweep"

local MOST_COMBINATIONS = 1000

local ADVICE = { ranks = "to sweep the ranks, name it n", seed = "to try several seeds, give --seeds" }
ADVICE.seeds = ADVICE.seed

---@class ddprt.Preview
---@field package flags table
---@field package loadings table<string, ddprt.Loading> by "job=" or "hook=" and so on, and then the text
local Preview = {}
Preview.__index = Preview

---@param flags table
---@return { part: string, given: string }[]
local function expressions_of(flags)
  local all = {}
  for _, part in ipairs(description.PARTS) do
    for _, given in ipairs(flags[part == "policy" and "policies" or part .. "s"]) do
      table.insert(all, { part = part, given = given })
    end
  end
  return all
end

---@param flags table
local function check_names(flags)
  local is_swept, count = {}, 1
  for _, each in ipairs(flags.sweeps) do
    if is_swept[each.name] then refuse("--sweep gives %s twice: list all its values in one", each.name) end
    is_swept[each.name], count = true, count * #each.values
  end
  if count > MOST_COMBINATIONS then
    refuse("--sweep makes %.0f combinations: the most is %d", count, MOST_COMBINATIONS)
  end
  if is_swept.n and flags.ranks then refuse "-n and --sweep n both give the rank count: leave one out" end
  for _, setting in ipairs(flags.set) do
    if is_swept[setting.name] then refuse("--set and --sweep both give %s: leave one out", setting.name) end
  end
  for _, expression in ipairs(expressions_of(flags)) do
    for _, each in ipairs(placeholders.find(expression.given)) do
      if not is_swept[each.name] then
        local swept = next(is_swept) and " (only " .. table.concat(check.sorted_keys(is_swept), ", ") .. ")" or ""
        local format = "--%s '%s' reads $%s, which is not swept%s: add --sweep %s=A,B"
        refuse(format, expression.part, expression.given, each.name, swept, each.name)
      end
    end
  end
end

--- Adds what the ranks found to `self.loadings`.
---@param request ddprt.Request
---@param ranks ddprt.SweptValue?
---@return integer exit_code
function Preview:load_all(request, ranks)
  local answer, keys = os.tmpname(), {}
  for _, expression in ipairs(expressions_of(self.flags)) do
    table.insert(keys, expression.part .. "=" .. expression.given)
  end
  table.insert(keys, "job=" .. self.flags.job) -- last, since its data may take long to load
  local arguments = { answer, unpack(keys) }
  for _, each in ipairs(self.flags.sweeps) do
    table.insert(arguments, "sweep=" .. (ranks and each.name == "n" and "n=" .. ranks.text or each.typed))
  end
  local code = process.run(commands.check(request, arguments, ranks and ranks.value --[[@as integer?]]))
  local found = json.decode(read_file(answer) or "")
  os.remove(answer)
  if code ~= 0 then return code end
  if not found then refuse "the job or one of the expressions ended the program as it loaded" end
  for index, key in ipairs(keys) do
    local known = self.loadings[key] or { loads = {}, mentioned = {} }
    self.loadings[key] = known
    for _, load in ipairs(found[index].loads) do
      if ranks then table.insert(load.read, "n") end
      table.insert(known.loads, load)
    end
    for _, name in ipairs(found[index].mentioned) do
      table.insert(known.mentioned, name)
    end
  end
  return 0
end

---@param names table<string, true>
---@param more string[]
local function add_all(names, more)
  for _, name in ipairs(more) do
    names[name] = true
  end
end

--- The names that a run reads as it loads. It may read more later.
---@param row ddprt.Row
---@param combination ddprt.Combination
---@param with_mentioned boolean? adds those that it may read later
---@return string[]
function Preview:reads(row, combination, with_mentioned)
  local keys, names = { "job=" .. self.flags.job }, {}
  for _, part in ipairs(description.PARTS) do
    keys[#keys + 1] = row[part] and part .. "=" .. row[part]
  end
  for _, key in ipairs(keys) do
    for _, load in ipairs(self.loadings[key].loads) do
      if sweep.agree(load.values, combination, load.read) then
        add_all(names, load.read)
        break
      end
    end
    if with_mentioned then add_all(names, self.loadings[key].mentioned) end
  end
  return check.sorted_keys(names)
end

--- The names that anything reads as it loads, and those that the job and that the expressions mention.
---@return table<string, true> read
---@return table<string, true> in_job
---@return table<string, true> in_expressions
function Preview:uses()
  local read, in_job, in_expressions = {}, {}, {}
  for key, loading in pairs(self.loadings) do
    for _, load in ipairs(loading.loads) do
      add_all(read, load.read)
    end
    add_all(key:find "^job=" and in_job or in_expressions, loading.mentioned)
  end
  return read, in_job, in_expressions
end

--- The names of `--set` that some run reads, or may, and that the others must not refuse.
---@return string[]
function Preview:optional_names()
  local names, read, in_job, in_expressions = {}, self:uses()
  for _, setting in ipairs(self.flags.set) do
    local name = setting.name
    if read[name] or in_expressions[name] or self.flags.sweeps[1] and in_job[name] then table.insert(names, name) end
  end
  return names
end

function Preview:expect_all_swept_used()
  local read, in_job, in_expressions = self:uses()
  for _, each in ipairs(self.flags.sweeps) do
    local name = each.name
    if not (read[name] or in_job[name] or in_expressions[name]) then
      local how =
        "write $%s in an expression, in single quotes for the shell and in none for Lua, or ddprt.args.%s in a file"
      refuse("--sweep %s does nothing, as nothing reads it: %s", name, ADVICE[name] or how:format(name, name))
    elseif not read[name] then
      say("nothing reads %s as it loads, so the runs for its other values are added once a run has read it", name)
    end
  end
end

--- In double quotes, a shell turns "topk{ratio=$r}" into "topk{ratio=}".
---@param flags table
local function point_out_shell(flags)
  for _, expression in ipairs(flags.sweeps[1] and expressions_of(flags) or {}) do
    if expression.given:find "=%s*[,}]" then
      return say "if the shell has taken a $NAME for its own variable, put the expression in single quotes"
    end
  end
end

---@param request ddprt.Request
---@return ddprt.Preview? nil if something does not load, which the ranks have then said
---@return integer exit_code
return function(request)
  local flags, rank_counts = request.flags, {}
  check_names(flags)
  for _, each in ipairs(flags.sweeps) do
    if each.name == "n" then rank_counts = each.values end
  end
  local preview = setmetatable({ flags = flags, loadings = {} }, Preview)
  for index = 1, math.max(1, #rank_counts) do
    local code = preview:load_all(request, rank_counts[index])
    if code ~= 0 then
      point_out_shell(flags)
      return nil, code
    end
  end
  preview:expect_all_swept_used()
  return preview, 0
end

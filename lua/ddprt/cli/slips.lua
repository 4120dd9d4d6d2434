--- Says what argparse leaves out of a refusal: which word was one too many, and what the user may have meant.
local check = require "ddprt.base.check"

local slips = {}

local TAKES_LIST = { ["--sweep"] = true, ["--network"] = true }
local QUOTE = "A value with spaces or braces needs single quotes, and each value needs its own option."
local SET_RATE =
  "Give the rate to the optimizer, as in 'adamw{lr=0.001}', or to a job that reads it with --set lr=0.001."

--- The place of the word at which the parser gives up.
---@param words string[]
---@param problem string
---@param problem_of fun(words: string[]): string?
---@return integer?
local function place_of(words, problem, problem_of)
  local start = {}
  for place, word in ipairs(words) do
    start[place] = word
    if problem_of(start) == problem then return place end
  end
end

--- The other commands that have an option.
---@param name string
---@param outline ddprt.CommandOutline
---@return string[]
local function owners_of(name, outline)
  local owners = {}
  for _, command in ipairs(outline.commands) do
    for _, option in ipairs(command.options) do
      if option.names[#option.names] == name then table.insert(owners, ("`ddprt %s`"):format(command.name)) end
    end
  end
  return owners
end

---@param words string[] that begin with a command's name
---@param problem string argparse's
---@param problem_of fun(words: string[]): string? parses other words
---@param outline fun(): ddprt.CommandOutline
---@return string
function slips.explain(words, problem, problem_of, outline)
  local refusal, unknown = problem:match "^(unknown option '([^\n]*)')"
  if unknown == "--lr" and (words[1] == "train" or words[1] == "compare") then return refusal .. "\n" .. SET_RATE end
  if unknown then
    local owners = owners_of(unknown, outline())
    return owners[1] and ("%s\nIt is an option of %s."):format(refusal, table.concat(owners, ", ")) or problem
  end
  local place = place_of(words, problem, problem_of)
  if not place then return problem end
  local word, following = words[place], words[place + 1]
  if problem == "too many arguments" then
    local hint = TAKES_LIST[words[place - 2] or ""] and "Join its values with a comma, and no space." or QUOTE
    return ("%s: %s is left over after %s\n%s"):format(problem, check.show(word), check.show(words[place - 1]), hint)
  end
  if word:find ",$" and following and not following:find "^%-%-" then
    return ("%s\nThe shell ends a value at a space: leave out the one before %s."):format(
      problem,
      check.show(following)
    )
  end
  return problem
end

return slips

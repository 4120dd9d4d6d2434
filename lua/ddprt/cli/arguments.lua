--- The command line, and the flags that commands share. It keeps to argparse 0.6, which Ubuntu 22.04 has.
local argparse = require "argparse"
local check = require "ddprt.base.check"
local device = require "ddprt.ffi.device"
local library = require "ddprt.ffi.library"
local outline_of = require "ddprt.cli.outline"
local set = require "ddprt.cli.set"
local units = require "ddprt.network.units"

local arguments = {}

--- Each command's name, and its line in `ddprt --help`.
local COMMANDS = {
  { "train", "Train the model that a job file describes." },
  { "run", "Run any Lua script on every rank." },
  { "replay", "Try hooks or methods on recorded gradients." },
  { "bench", "Time a hook, a method or an optimizer on random gradients." },
  { "compare", "Train a job with several methods, hooks or policies, and compare them." },
  { "report", "Make a table and an HTML report of past runs." },
  { "inspect", "Describe and verify a checkpoint." },
  { "new", "Write a hook, a policy, a method or a job to start from." },
  { "list", "List the built-in hooks, policies, optimizers and methods." },
  { "doctor", "Say what this machine offers, and what to install." },
  { "completion", "Print a shell's completion script." },
}

---@class ddprt.SharedFlags
local shared = {}

---@class ddprt.TypedFlag
---@field name string its first
---@field value string?
---@field repeats boolean? whether it may be given several values

--- Each use of the flags that were declared through this table, as it was typed, for `compare` to pass on.
---@type ddprt.TypedFlag[]
shared.typed = {}

---@param parser any
---@param name string
---@param help string
---@return any
local function switch(parser, name, help)
  return parser:flag(name, help):action(function(flags, target)
    flags[target] = true
    table.insert(shared.typed, { name = name })
  end)
end

---@param parser any
---@param names string
---@param placeholder string
---@param convert fun(text: string): any, string?
---@param help string
---@return any
local function option(parser, names, placeholder, convert, help)
  local added = parser:option(names, help):argname(placeholder)
  return added:convert(function(text)
    table.insert(shared.typed, { name = names:match "^%S+", value = text, repeats = added._maxcount > 1 })
    return convert(text)
  end)
end

--- Adds a flag that takes one value of a kind.
---@param parser any
---@param names string
---@param placeholder string
---@param kind ddprt.Kind
---@param help string
---@return any
function shared.value(parser, names, placeholder, kind, help)
  local function convert(text)
    if kind.test(text) then return text end
    if kind.test(tonumber(text)) then return tonumber(text) end
    return nil, ("%s must be %s, not %s"):format(names:match "^%S+", kind.expected, check.show(text))
  end
  return option(parser, names, placeholder, convert, help)
end

--- Adds an argument that is one of a table's keys.
---@param parser any
---@param name string
---@param choices table<string, any>
---@param help string
function shared.choice(parser, name, choices, help)
  local names = check.sorted_keys(choices)
  parser:argument(name, help):argname(table.concat(names, "|")):convert(function(text)
    if choices[text] then return text end
    return nil, ("the %s must be one of %s, not %s"):format(name, table.concat(names, ", "), check.show(text))
  end)
end

shared.text = check.kind("some text", function(value)
  return type(value) == "string" and value ~= ""
end)

---@param text string
---@return { text: string, bits_per_second: number }?
---@return string?
local function rate_of(text)
  local bits = units.bits_per_second(text)
  if bits then return { text = text, bits_per_second = bits } end
  return nil, ("--link must be %s, not %s"):format(units.RATE, check.show(text))
end

---@param parser any
---@param name string
---@param help string
---@param list string? where its values go, if it may be repeated
---@return any
local function script(parser, name, help, list)
  local added = shared.value(parser, name, "X", shared.text, help .. (list and " Repeat it to compare." or ""))
  return list and added:count("*"):target(list) or added
end

local HOOK = "How a bucket is averaged: a .lua file that returns a hook, or an expression such as 'powersgd{rank=2}'."
local POLICY = "When, and what, is averaged: a .lua file or an expression."
local METHOD = "A hook, a policy and an optimizer under one name: a .lua file or an expression such as 'diloco'."
local OPTIMIZER = "A .lua file or an expression such as 'adamw{lr=0.001}'."

--- The flags of every command that runs on ranks.
---@param parser any
---@param several? { hooks: boolean?, policies: boolean?, methods: boolean?, optimizers: boolean? }
function shared.ranks(parser, several)
  local value = shared.value
  parser:group(
    "Synchronisation",
    script(parser, "--hook", HOOK, several and several.hooks and "hooks" or nil),
    value(parser, "--measure-error", "N", check.count, "Compare the hook's result with the exact mean every N steps."),
    script(parser, "--policy", POLICY, several and several.policies and "policies" or nil),
    script(parser, "--method", METHOD, several and several.methods and "methods" or nil),
    script(parser, "--optimizer", OPTIMIZER, several and several.optimizers and "optimizers" or nil),
    value(parser, "--bucket-mb", "MB", check.positive, "A bucket's size in MiB (default 25).")
  )
  parser:group(
    "Ranks",
    value(
      parser,
      "-n --ranks",
      "RANKS",
      check.whole_between(1, 2 ^ 16),
      "Start this many ranks (default 1). Leave it out under mpirun or srun."
    ),
    value(parser, "--device", "cpu|cuda", device.kind, "Where tensors live (default cpu)."),
    value(parser, "--threads", "N", check.count, "Compute threads a rank (default: the cores, shared out)."),
    value(
      parser,
      "--timeout",
      "SECONDS",
      check.positive,
      "End the job when a collective or a hook has been stuck this long (default 300)."
    ),
    option(
      parser,
      "--link",
      "RATE",
      rate_of,
      "Limit what each local rank sends to this rate, such as 1gbit or 100mbit."
    ),
    switch(parser, "--no-check", "Do not compare each collective across ranks.")
  )
  value(parser, "--timeline", "FILE", shared.text, "Write what each rank did when, as a JSON trace for Perfetto.")
  value(parser, "--seed", "N", check.whole, "The seed of the weights, the data's order and the generators (default 0).")
  option(parser, "--set", "NAME=VALUE", set.parse, "Give scripts a value, as ddprt.args.NAME."):count "*"
end

---@param parser any
function shared.json(parser)
  parser:flag("--json", "Print the summary as one JSON object, and nothing else, on stdout.")
end

---@param parser any
---@param what string that it replaces
function shared.overwrite(parser, what)
  switch(parser, "--overwrite", ("Replace %s, which is otherwise refused."):format(what))
end

---@param parser any
function shared.watch(parser)
  parser:flag(
    "--watch",
    "When the file of a hook, policy, optimizer or method is saved, switch all ranks to the new code."
  )
end

---@param parser any
function shared.checkpoints(parser)
  parser:group(
    "Checkpoints, in DIR/checkpoints",
    shared.value(parser, "--checkpoint-every", "N", check.count, "Save a checkpoint every N steps."),
    shared.value(parser, "--keep-checkpoints", "N", check.count, "Keep only the newest N (default 3)."),
    switch(parser, "--resume", "Go on from the newest sound checkpoint, or start afresh if there never was one."),
    switch(parser, "--reset-state", "With --resume: keep only the weights, the step and the data's position."),
    shared.value(
      parser,
      "--max-restarts",
      "N",
      check.whole_between(0, 2 ^ 31 - 1),
      "After a rank dies or hangs, start the ranks again with --resume, up to N times. Needs --out."
    )
  )
end

local EPILOG = [[
To start:
  ddprt new job mlp
  ddprt train -n 2 mlp.lua
  ddprt train -n 2 mlp.lua --hook 'powersgd{rank=2, warmup=10}'

A hook is a Lua file like this one, which you pass as --hook FILE.lua:
  return function(bucket, state)
    bucket:comm():allreduce(bucket:buffer(), "mean")
  end

'ddprt COMMAND --help' says more.]]

local IS_COMPARED = { ["--hook"] = true, ["--policy"] = true, ["--method"] = true, ["--optimizer"] = true }

--- Finds options of which one would be ignored.
---@param flags table
---@return string?
local function conflict_in(flags)
  local values, is_set = {}, {}
  for _, flag in ipairs(shared.typed) do
    local name, earlier = flag.name, values[flag.name]
    if earlier and earlier ~= flag.value and not flag.repeats then
      local hint = IS_COMPARED[name] and ", or use `ddprt compare`" or ""
      return ("%s is given twice, as %s and %s: give one%s"):format(
        name,
        check.show(earlier),
        check.show(flag.value),
        hint
      )
    end
    values[name] = flag.value
  end
  for _, setting in ipairs(flags.set or {}) do
    if is_set[setting.name] then return ("--set gives %s twice: give it once"):format(check.show(setting.name)) end
    is_set[setting.name] = true
  end
  if flags.resume and flags.overwrite then return "give --resume or --overwrite, not both" end
end

--- A command that is not loaded has just its line in the list.
---@param wanted string|true|nil the command to load, or true for all
---@return any
local function new_parser(wanted)
  local parser = argparse("ddprt", "Data-parallel training with communication hooks and sync policies in Lua.", EPILOG)
  parser:command_target("command"):help_max_width(100):usage "Usage: ddprt COMMAND [OPTION...]"
  parser:flag("--version", "Show the version and exit."):action(function()
    print("ddprt " .. library.version)
    os.exit(0)
  end)
  for _, command in ipairs(COMMANDS) do
    local added = parser:command(command[1], command[2])
    if wanted == true or wanted == command[1] then require("ddprt.cli." .. command[1]).declare(added, shared) end
  end
  return parser
end

--- The whole command line as plain data.
---@return ddprt.CommandOutline
function arguments.outline()
  local whole = outline_of(new_parser(true))
  for index, command in ipairs(COMMANDS) do
    whole.commands[index].summary = command[2]
  end
  return whole
end

--- Exits with 2 on a mistake, and with 0 after --help or --version.
---@param words string[]
---@return ddprt.Command
---@return table flags
function arguments.parse(words)
  local named
  for _, command in ipairs(COMMANDS) do
    if command[1] == words[words[1] == "--" and 2 or 1] then named = command[1] end
  end
  local parser = new_parser(named)
  local ok, flags = parser:pparse(#words > 0 and words or { "--help" })
  local problem = not ok and flags or conflict_in(flags)
  if not ok and named then
    problem = require("ddprt.cli.slips").explain(words, flags, function(others)
      local is_sound, refusal = parser:pparse(others)
      return not is_sound and refusal or nil
    end, arguments.outline)
  end
  if not problem then return require("ddprt.cli." .. flags.command), flags end
  -- Under mpirun every rank has the same words, and one message is enough.
  if (os.getenv "PMIX_RANK" or "0") == "0" then
    local help = named and "ddprt " .. named or "ddprt"
    io.stderr:write(("ddprt: error: %s\nSee '%s --help'.\n"):format(problem, help))
    os.exit(2)
  end
  os.exit(0)
end

return arguments

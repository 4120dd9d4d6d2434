--- Shell completion. Each script asks the command itself, as `ddprt completion SHELL -- WORD...`, so it cannot drift.
--- argparse's own scripts would offer a built-in's name only for an option that takes nothing else.
local arguments = require "ddprt.cli.arguments"
local check = require "ddprt.base.check"
local pairs = require "ddprt.base.pairs"

-- The answer is a line with "files", "folders" or "nothing", for what the shell adds, and then lines of "WORD\tHELP".
local SCRIPTS = {}

SCRIPTS.bash = [==[
# bash completion for ddprt
_ddprt() {
  local answer line word=$2
  mapfile -t answer < <("${1/#\~/$HOME}" completion bash -- "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$word" 2>/dev/null)
  COMPREPLY=()
  case ${answer[0]-} in
    files) mapfile -t COMPREPLY < <(compgen -f -- "$word") ;;
    folders) mapfile -t COMPREPLY < <(compgen -d -- "$word") ;;
  esac
  [[ ${#COMPREPLY[@]} == 0 ]] || compopt -o filenames 2>/dev/null
  for line in "${answer[@]:1}"; do
    COMPREPLY+=("${line%%$'\t'*}")
  done
}
complete -F _ddprt ddprt
]==]

SCRIPTS.zsh = [==[
#compdef ddprt
_ddprt() {
  local -a answer offers
  local program=${(Q)words[1]} found=1
  local -a before=("${(@Q)words[2,CURRENT-1]}")
  compset -P '--[^=]#=' && before+=("${IPREFIX%=}")
  answer=("${(@f)$("${program/#\~/$HOME}" completion zsh -- "${before[@]}" "$PREFIX" 2>/dev/null)}")
  offers=("${(@)answer[2,-1]/$'\t'/:}")
  _describe ddprt offers && found=0
  case $answer[1] in
    files) _files && found=0 ;;
    folders) _files -/ && found=0 ;;
  esac
  return found
}
if [[ $funcstack[1] == _ddprt ]]; then _ddprt "$@"; else compdef _ddprt ddprt; fi
]==]

SCRIPTS.fish = [==[
# fish completion for ddprt
function __ddprt_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l option (string match -r -- '^--[^=]+=' "$word")
    if set -q option[1]
        set -a words (string trim -r -c = -- $option)
        set word (string replace -- $option '' "$word")
    end
    set -l program (string replace -r '^~' $HOME -- $words[1])
    set -l answer ($program completion fish -- $words[2..] "$word" 2>/dev/null)
    switch "$answer[1]"
        case files
            set -a answer (__fish_complete_path "$word")
        case folders
            set -a answer (__fish_complete_directories "$word")
    end
    for line in $answer[2..]
        printf '%s%s\n' "$option" $line
    end
end
complete -c ddprt -f -a '(__ddprt_complete)'
]==]

local BUILT_INS = {
  ["--hook"] = { "ddprt.hooks" },
  ["--policy"] = { "ddprt.policies" },
  ["--optimizer"] = { "ddprt.optim" },
  ["--method"] = { "ddprt.policies", "ddprt.hooks", "ddprt.methods" },
}

--- What the shell offers for an option's value, by its placeholder.
local PATHS = { DIR = "folders", FOLDER = "folders", FILE = "files", PATH = "files", X = "files" }

---@alias ddprt.Offers table<string, string> the help of each word

---@param command ddprt.CommandOutline
---@param name string
---@return ddprt.OutlineEntry?
local function option_with_value(command, name)
  for _, option in ipairs(command.options) do
    for _, alias in ipairs(option.names) do
      if alias == name and option.placeholder then return option end
    end
  end
end

---@param entry ddprt.OutlineEntry
---@return ddprt.Offers
local function values_of(entry)
  local offers = {}
  for _, choice in ipairs(entry.choices or {}) do
    offers[choice] = ""
  end
  for _, module in ipairs(BUILT_INS[entry.names[1]] or {}) do
    for name, constructor in pairs(require(module)) do
      offers[name] = constructor.help
    end
  end
  return offers
end

---@param command ddprt.CommandOutline
---@param words string[] those after the command's name; the last is being typed
---@return string paths
---@return ddprt.Offers
local function complete(command, words)
  for _, inner in ipairs(command.commands) do
    if #words > 1 and inner.name == words[1] then return complete(inner, { unpack(words, 2) }) end
  end
  local position, has_options, pending = 1, true, nil
  for _, word in ipairs { unpack(words, 1, #words - 1) } do
    if pending then
      pending = word == "=" and pending or nil -- bash makes three words of --hook=X
    elseif has_options and word:find "^%-" then
      has_options, pending = word ~= "--", option_with_value(command, word)
    else
      position = position + 1
    end
  end
  if pending then return PATHS[pending.placeholder] or "nothing", values_of(pending) end

  local offers, last = {}, command.arguments[#command.arguments]
  local argument = command.arguments[position] or last and last.repeats and last
  local is_option = has_options and words[#words]:find "^%-"
  if argument and not is_option then return argument.choices and "nothing" or "files", values_of(argument) end
  if #command.commands > 0 and not is_option then
    for _, inner in ipairs(command.commands) do
      offers[inner.name] = position == 1 and inner.summary or nil
    end
    return "nothing", offers
  end
  if not has_options then return "nothing", offers end
  for _, option in ipairs(command.options) do
    for _, name in ipairs(option.names) do
      offers[name] = option.help
    end
  end
  return "nothing", offers
end

local EPILOG = [[
An installed ddprt has these in place already. Otherwise, put one in your shell's start-up file:
  source <(ddprt completion bash)
  source <(ddprt completion zsh)    # after compinit
  ddprt completion fish | source]]

---@type ddprt.Command
return {
  declare = function(parser, shared)
    parser:usage "Usage: ddprt completion bash|zsh|fish"
    parser:description "Prints a script that completes commands, options, and the built-ins' names."
    parser:epilog(EPILOG)
    shared.choice(parser, "shell", SCRIPTS, "The shell.")
    parser:argument("words"):args("*"):hidden(true)
  end,
  main = function(flags)
    local typed = flags.words[#flags.words]
    if not typed then
      io.stdout:write(SCRIPTS[flags.shell])
      return 0
    end
    local paths, offers = complete(arguments.outline(), flags.words)
    print(paths)
    for _, word in ipairs(check.sorted_keys(offers)) do
      if word:sub(1, #typed) == typed then print(word .. "\t" .. offers[word]:gsub("%s+", " ")) end
    end
    return 0
  end,
}

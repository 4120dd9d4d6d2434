local process = require "spec.support.process"

-- Each gets the command and a line, and prints what the shell offers at its end.
local SHELLS = {
  bash = [[
    source <("$0" completion bash)
    read -ra COMP_WORDS <<<"$0 ${1/=/ = }"
    [ "${1: -1}" != ' ' ] || COMP_WORDS+=('')
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    $(complete -p ddprt | cut -d' ' -f3) "$0" "${COMP_WORDS[-1]}"
    printf '%s\n' "${COMPREPLY[@]}"]],
  -- zsh completes only in its line editor, so that runs on a pseudo-terminal.
  zsh = [[
    zmodload zsh/zpty
    zpty shell zsh -f
    zpty -w shell "autoload compinit; compinit -uD; source <(${(q)0} completion zsh); bindkey ^I list-choices"
    zpty -w shell 'compadd() { builtin compadd -O o "$@"; print -rl -- $o >>$OFFERS; builtin compadd "$@"; }'
    zpty -w shell "${(q)0} $1"$'\t\C-a\C-kexit'
    zpty -r shell >/dev/null
    cat $OFFERS]],
  fish = [[
    $argv[1] completion fish | source
    complete -C (string escape $argv[1])" $argv[2]" | string replace -r '^--hook=' '']],
}

local CASES = {
  ["co"] = "compare completion",
  ["train --bu"] = "--bucket-mb",
  ["train job.lua --hook p"] = "per_parameter plain.lua powersgd",
  ["train job.lua --hook=pow"] = "powersgd",
  ["compare --policy l"] = "local_sgd",
  ["train --optimizer ad"] = "adam adamw",
  ["bench --method ev"] = "every_step",
  ["train --device "] = "cpu cuda",
  ["train --steps "] = "",
  ["train -n 2 --json pl"] = "plain.lua",
  ["new "] = "hook job method optimizer policy",
}

describe("completion", function()
  local folder = process.folder()
  process.write(folder .. "/plain.lua", "")
  process.write(folder .. "/argparse.lua", "error 'a Tab key ran a file of the working folder'")

  for shell, script in pairs(SHELLS) do
    it("offers commands, options, built-ins and files in " .. shell, function()
      if process.execute({ "which", shell }).code ~= 0 then return pending("there is no " .. shell) end
      for line, expected in pairs(CASES) do
        local words = { "env", "-C", folder, shell, "-c", script, process.executable, line }
        local env = { HOME = process.folder(), OFFERS = process.file("offers", ""), TERM = "xterm" }
        local offers, seen = {}, {}
        for word in process.execute(words, { env = env }).stdout:gmatch "([^\t\n]+)[^\n]*" do
          if not seen[word] then table.insert(offers, word) end
          seen[word] = true
        end
        table.sort(offers)
        assert.are.equal(expected, table.concat(offers, " "), line)
      end
    end)
  end
end)

describe("the man page", function()
  it("has every option that any command's help has", function()
    local page = process.expect_success(process.ddprt { "run", "tools/packaging/man.lua" }).stdout:gsub("\\%-", "-")
    local commands = 0
    for name in process.ddprt({ "--help" }).stdout:match("Commands:(.-)\n\n"):gmatch "\n   (%l+)" do
      local section = assert((page .. ".SS"):match("%.SS ddprt " .. name .. "%f[%W](.-)%.SS"), name)
      for option in process.ddprt({ name, "--help" }).stdout:gmatch "\n   +(%-%-[%l-]+)" do
        assert.is_truthy(option == "--help" or section:find(option, 1, true), name .. " " .. option)
      end
      commands = commands + 1
    end
    assert.is_true(commands >= 11)
  end)
end)

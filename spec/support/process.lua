--- Runs the ddprt command, and scripts on real ranks, under a deadline.
local dkjson = require "dkjson"
local serialize = require "spec.support.serialize"

local process = {}

--- Only a hang should reach it, though other spec files share the cores. Ranks under tools/sanitize are slower still.
local DEADLINE_SECONDS = os.getenv "DDPRT_SANITIZE" and 900 or 300

function process.quote(word)
  return "'" .. tostring(word):gsub("'", "'\\''") .. "'"
end

local function first_line_of(command)
  local pipe = assert(io.popen(command))
  local line = pipe:read "*l"
  pipe:close()
  return line
end

process.root = first_line_of "pwd"
process.build = first_line_of("realpath " .. process.quote(os.getenv "DDPRT_BUILD" or "build"))
process.executable = process.build .. "/ddprt"

local scratch, folders = nil, 0

--- Made on first use, so that a rank which only reads files leaves nothing behind when it is killed.
local function scratch_folder()
  if not scratch then
    scratch, process.cleaner = first_line_of "mktemp -d", newproxy(true)
    getmetatable(process.cleaner).__gc = function()
      os.execute("rm -rf " .. process.quote(scratch))
    end
  end
  return scratch
end

--- A new empty folder, which goes when the specs end.
function process.folder()
  folders = folders + 1
  local path = ("%s/%d"):format(scratch_folder(), folders)
  os.execute("mkdir " .. process.quote(path))
  return path
end

function process.read(path)
  local file = assert(io.open(path, "rb"))
  local text = file:read "*a"
  file:close()
  return text
end

function process.write(path, text)
  local file = assert(io.open(path, "wb"))
  file:write(text)
  file:close()
  return path
end

--- Writes a file into a new folder, and returns its path.
function process.file(name, text)
  return process.write(process.folder() .. "/" .. name, text)
end

--- Runs a command, given as a list of words, and returns { code, stdout, stderr }.
--- `options` may have `env` (a table) and `deadline` (seconds), past which it raises.
function process.execute(words, options)
  options = options or {}
  local parts, output = { "env" }, scratch_folder() .. "/output"
  local deadline, started = options.deadline or DEADLINE_SECONDS, os.time()
  for name, value in pairs(options.env or {}) do
    parts[#parts + 1] = process.quote(name .. "=" .. value)
  end
  parts[#parts + 1] = "timeout -k 5 " .. deadline
  for _, word in ipairs(words) do
    parts[#parts + 1] = process.quote(word)
  end
  local redirection = (" </dev/null >%s 2>%s; echo $?"):format(
    process.quote(output .. ".1"),
    process.quote(output .. ".2")
  )
  local result = { code = tonumber(first_line_of(table.concat(parts, " ") .. redirection)) }
  result.stdout, result.stderr = process.read(output .. ".1"), process.read(output .. ".2")
  -- 137 is that of a command that ignored the polite signal, but also that of a rank that a spec has killed.
  if result.code == 124 or result.code == 137 and os.time() - started > deadline then
    error("it did not end in time: " .. table.concat(words, " ") .. "\n" .. result.stderr, 2)
  end
  return result
end

--- Runs the ddprt command. `options.flags` is a list of more words for it.
function process.ddprt(words, options)
  local command = { process.executable, unpack(words) }
  for _, word in ipairs(options and options.flags or {}) do
    command[#command + 1] = word
  end
  return process.execute(command, options)
end

--- Raises unless the command succeeded.
function process.expect_success(result)
  if result.code ~= 0 then error(("exit code %d\n%s%s"):format(result.code, result.stdout, result.stderr), 3) end
  return result
end

--- Runs ddprt with --json, and returns the one object that is its whole output.
function process.summary(words, options)
  local command = { unpack(words) }
  command[#command + 1] = "--json"
  local text = process.expect_success(process.ddprt(command, options)).stdout
  local summary, after, problem = dkjson.decode(text)
  assert(type(summary) == "table" and not text:find("%S", after), problem or "stdout is not one object: " .. text)
  return summary
end

local RANK_SCRIPT = [[
package.path = %q .. "/?.lua;" .. package.path
assert = require "luassert"
local ddprt, serialize = require "ddprt", require "spec.support.serialize"
local world = ddprt.world()
local result = loadstring(%q)(ddprt, world, serialize.decode(%q))
local file = io.open(%q .. "/" .. world.rank, "wb")
file:write(serialize.encode(result))
file:close()
]]

--- Runs `body(ddprt, world, options.argument)` on `count` ranks, and returns a list of what each returned, rank 0's
--- first. The body may use luassert and require spec.support's modules, but has no upvalues. It raises if a rank does.
function process.ranks(count, body, options)
  local upvalue = debug.getupvalue(body, 1)
  if upvalue then error("the body runs in another process, so it cannot use the local " .. upvalue, 2) end
  local folder, results = process.folder(), {}
  local source =
    RANK_SCRIPT:format(process.root, string.dump(body), serialize.encode(options and options.argument), folder)
  process.expect_success(process.ddprt({ "run", "-n", count, process.write(folder .. "/ranks.lua", source) }, options))
  for rank = 0, count - 1 do
    results[rank + 1] = serialize.decode(process.read(folder .. "/" .. rank))
  end
  return results
end

return process

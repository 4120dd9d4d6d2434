--- `--watch`: rank 0 polls the files of the hook, the policy and the optimizer, and tells the others in a step's
--- report. All then load its new text before the same step.
local agreement = require "ddprt.sync.agreement"
local blame = require "ddprt.base.blame"
local check = require "ddprt.base.check"
local comm = require "ddprt.ffi.comm"
local graphs = require "ddprt.checkpoint.graph"
local job = require "ddprt.ffi.job"
local loads = require "ddprt.watch.loads"
local next = require("ddprt.base.next").interpreted
local pairs = require "ddprt.base.pairs"
local read_file = require "ddprt.read_file"
local say = require "ddprt.say"
local settings = require "ddprt.settings"
local sources = require "ddprt.watch.sources"
local spans = require "ddprt.ffi.spans"
local task = require "ddprt.ffi.task"
local texts = require "ddprt.ffi.comm_texts"

--- A file counts as saved when two polls this far apart read the same text: editors may write in parts, or rename.
local POLL_SECONDS = 0.15

local NOTHING = "--watch has no file to watch: give a .lua file as --hook, --policy, --optimizer or --method, or have "
  .. "the job take one of those from dofile or require"
local NOTHING_IN_HOST = "--watch has no file to watch: give a .lua file as --hook or --policy, or as --method"

---@class ddprt.Watcher
---@field is_due boolean whether all ranks know that a file was saved
---@field on_reload? fun() called after a reload, before the new code runs
---@field package loads ddprt.Load[]
---@field package tried ddprt.Texts what was last loaded, or failed to
---@field package seen ddprt.Texts at rank 0's last poll
---@field package polled_at number
---@field package has_told boolean
local Watcher = {}
Watcher.__index = Watcher

--- The sorted paths of `old` whose text is not that of `new`.
---@param old ddprt.Texts
---@param new ddprt.Texts
---@return string[]
local function changes(old, new)
  local paths = {}
  for _, path in ipairs(check.sorted_keys(old)) do
    if old[path] ~= new[path] then table.insert(paths, path) end
  end
  return paths
end

--- Whether this step's report is to say that a file was saved.
---@return boolean
function Watcher:has_news()
  if self.has_told or job.rank() > 0 or job.seconds() - self.polled_at < POLL_SECONDS then return false end
  local seen = {}
  for path in pairs(self.tried) do
    seen[path] = read_file(path)
  end
  self.has_told = #changes(seen, self.seen) == 0 and #changes(seen, self.tried) > 0
  self.seen, self.polled_at = seen, job.seconds()
  return self.has_told
end

---@param self ddprt.Watcher
---@param load ddprt.Load
---@param paths string those that were saved
---@return boolean has_switched
local function reload_one(self, load, paths)
  local problem, read = loads.again(load, self.tried)
  for _, path in ipairs(check.sorted_keys(read)) do
    if self.tried[path] == nil then say("watching %s too", path) end
    self.tried[path] = read[path]
  end
  if problem then
    say("warning: cannot reload %s, so the old %s runs on: %s", paths, load.role, problem)
    return false
  end
  local policy = load.role == "policy" and load.value or load.role == "method" and load.value.policy
  local caveat = policy and policy.on_start and "; on_start does not run again" or ""
  say("reloaded %s: the new %s runs from step %d%s", paths, load.role, task.current.step + 1, caveat)
  return true
end

--- Every rank calls it between the same two steps, with no hook under way.
---@param logged table<string, any> the next step's metrics
function Watcher:reload(logged)
  local started, news = spans.now(), { texts = self.seen, saved = {} }
  for index, load in ipairs(self.loads) do
    news.saved[index] = table.concat(changes(load.read, self.seen), ", ")
  end
  news = texts.broadcast_table(comm.world(), sources.PURPOSE, news)
  self.tried = news.texts
  for index, paths in ipairs(news.saved) do
    if paths ~= "" then
      local name = reload_one(self, self.loads[index], paths) and "reloaded" or "reload_failed"
      logged[name] = (logged[name] and logged[name] .. ", " or "") .. paths
    end
  end
  self.is_due, self.has_told = false, false
  if self.on_reload then self.on_reload() end
  spans.add("reload", 0, started)
end

--- Every rank calls it. Returns nil without `--watch`.
---@param hook ddprt.Hook
---@param policy ddprt.Policy
---@param optimizer ddprt.Optimizer?
---@return ddprt.Watcher?
return function(hook, policy, optimizer)
  if not loads.are_tracked then return nil end
  local is_reached = graphs.new({ { "hook", hook }, { "policy", policy }, { "optimizer", optimizer } }).by_object
  local watched, tried, facts = loads.to_watch(is_reached, policy, optimizer), {}, {}
  for index, load in ipairs(watched) do
    facts[index] = "a watched " .. load.role
    for path, text in pairs(load.read) do
      tried[path] = text
    end
  end
  agreement.expect_same(comm.world(), settings.spell "the start of --watch", facts)
  if not next(tried) then blame.raise_at(nil, settings.spellings and settings.spell(NOTHING_IN_HOST) or NOTHING) end
  say("watching %s", table.concat(check.sorted_keys(tried), ", "))
  local fields = { loads = watched, tried = tried, seen = tried, polled_at = 0, has_told = false, is_due = false }
  return setmetatable(fields, Watcher)
end

--- How a call that has to wait gives way to backward. The scheduler sets the fields.
local suspend = {}

--- The coroutine that may be suspended now, if any. Everything else blocks.
---@type thread?
suspend.task = nil

--- Finishes the hooks that are under way, so that a collective from elsewhere has the same place on every rank.
---@type fun()?
suspend.settle = nil

--- The coroutine of an asynchronous reduction, while it runs. Each wait for a collective yields that handle.
---@type thread?
suspend.background = nil

--- What a suspended call yields, to tell it from a hook's own stray yield.
suspend.WAITING = {}

---@diagnostic disable-next-line: deprecated -- LuaJIT 2.1 has it
local is_yieldable = coroutine.isyieldable

--- Suspends the hook until `is_done(subject)`. It returns sooner where that cannot be done; the caller then blocks.
---@generic T
---@param is_done fun(subject: T): boolean
---@param subject T
function suspend.until_done(is_done, subject)
  while suspend.task and suspend.task == coroutine.running() and is_yieldable() and not is_done(subject) do
    coroutine.yield(suspend.WAITING)
  end
end

--- Whether the caller is an asynchronous reduction that can stop here.
---@return boolean
function suspend.is_in_background()
  return suspend.background ~= nil and suspend.background == coroutine.running() and is_yieldable()
end

return suspend

--- busted's output: each failure as it comes, a line for each file, and the totals.
--- `-Xoutput PATH` sends the pending specs' names and the totals to that file instead.
return function(options)
  local busted = require "busted"
  local handler = require "busted.outputHandlers.base"()
  local file_started, counted, shown = 0, 0, {}

  local function show_new_problems()
    for _, list in ipairs { handler.failures, handler.errors } do
      for _, problem in ipairs(list) do
        if not shown[problem] then print(("FAILED %s\n%s\n"):format(problem.name, tostring(problem.message))) end
        shown[problem] = true
      end
    end
    io.stdout:flush()
  end

  local function on(event, action)
    busted.subscribe(event, function(...)
      action(...)
      return nil, true
    end)
  end

  on({ "file", "start" }, function()
    file_started, counted = os.time(), handler.successesCount
  end)
  on({ "test", "start" }, show_new_problems)
  on({ "file", "end" }, function(file)
    show_new_problems()
    print(("%5d ok  %3d s  %s"):format(handler.successesCount - counted, os.time() - file_started, file.name))
  end)
  on({ "suite", "end" }, function()
    show_new_problems()
    local file = options.arguments[1] and assert(io.open(options.arguments[1], "w")) or io.stdout
    for _, skipped in ipairs(handler.pendings) do
      file:write("pending: ", skipped.name, "\n")
    end
    local failed = handler.failuresCount + handler.errorsCount
    file:write(("%d passed, %d failed, %d pending\n"):format(handler.successesCount, failed, handler.pendingsCount))
    file:flush()
  end)
  return handler
end

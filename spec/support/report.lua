--- busted's output: each failure as it comes, a line for each file, and the totals.
return function()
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
    for _, skipped in ipairs(handler.pendings) do
      print("pending: " .. skipped.name)
    end
    local failed = handler.failuresCount + handler.errorsCount
    print(("%d passed, %d failed, %d pending"):format(handler.successesCount, failed, handler.pendingsCount))
  end)
  return handler
end

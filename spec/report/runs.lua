--- Folders of made-up runs, whose right figures a spec can work out by hand.
local dkjson = require "dkjson"
local folders = require "ddprt.ffi.folders"
local process = require "spec.support.process"

local runs = {}

local function value_of(field, step)
  if type(field) == "function" then return field(step) end
  return field
end

--- `run.metrics` has a number or a function of the step for each name. `run.summary = false` makes a killed run.
function runs.write(run, folder)
  folder = folder or process.folder()
  folders.make(folder)
  local metrics, names = { loss = 1, step_ms = 10, payload_bytes = 1000 }, {}
  for name, field in pairs(run.metrics or {}) do
    metrics[name] = field
  end
  for name in pairs(metrics) do
    table.insert(names, name)
  end
  local file, keys = assert(io.open(folder .. "/metrics.jsonl", "wb")), {}
  for index, name in ipairs(names) do
    keys[index] = "," .. dkjson.quotestring(name) .. ":"
  end
  for step = 1, run.steps do
    file:write('{"step":', step)
    for index, name in ipairs(names) do
      local value = value_of(metrics[name], step)
      if value then file:write(keys[index], value == value and value or "null") end
    end
    file:write "}\n"
  end
  file:close()
  local about = { job = "job.lua", hook = run.hook, policy = run.policy, seed = run.seed or 0, ranks = run.ranks or 2 }
  about.link_bits_per_second, about.set, about.shared_machine = run.link, run.set, run.shared_machine
  process.write(folder .. "/run.json", dkjson.encode(about))
  if run.summary ~= false then process.write(folder .. "/summary.json", dkjson.encode(run.summary or { ranks = 2 })) end
  return folder
end

--- A comparison of finished runs. A row is as for `runs.write`, with `method`, `swept` (a list of names and values)
--- and `shared_machine`; or it has such fields for each of its `seeds`.
function runs.comparison(rows)
  local folder, planned = process.folder(), {}
  for variant, row in ipairs(rows) do
    for seed, own in ipairs(row.seeds or { {} }) do
      local run, name = setmetatable(own, { __index = row }), ("%d-seed%d"):format(variant, seed)
      run.seed, run.steps = seed, run.steps or 20
      runs.write(run, folder .. "/" .. name)
      local entry = { folder = name, variant = variant, method = run.method, state = run.state or "finished" }
      for index, pair in ipairs(run.swept or {}) do
        entry.swept = entry.swept or {}
        entry.swept[index] = { name = pair[1], text = tostring(pair[2]), value = pair[2] }
      end
      table.insert(planned, entry)
    end
  end
  process.write(folder .. "/comparison.json", dkjson.encode { job = "job.lua", runs = planned })
  return folder
end

return runs

--- Times a run that has no record of its collectives, from each step's `link_bytes`. That knows of no latency, and of
--- no overlap.
local check = require "ddprt.base.check"
local lines = require "ddprt.network.lines"
local tcp = require "ddprt.network.tcp"

local byte_counts = {}

--- Totals from step 1 to each step, as far as the metrics go without a gap.
---@class ddprt.ByteCounts
---@field compute number[] seconds
---@field nbytes number[]
---@field last_step integer of the metrics, gap or not

--- The rate that `--link` allowed in a step.
---@param about table run.json
---@param step integer
---@return number?
local function link_in(about, step)
  for _, earlier in ipairs(type(about.earlier) == "table" and about.earlier or {}) do
    if type(earlier) == "table" and check.count.test(earlier.last_step) and step <= earlier.last_step then
      about = earlier
      break
    end
  end
  return check.positive.test(about.link_bits_per_second) and about.link_bits_per_second or nil
end

---@param folder string
---@return ddprt.ByteCounts
function byte_counts.read(folder)
  local about, compute, nbytes = lines.object(folder .. "/run.json"), {}, {}
  local is_amount, last_step = check.not_negative.test, 0
  lines.each(folder .. "/metrics.jsonl", function(line)
    local step = #compute + 1
    last_step = check.count.test(line.step) and line.step or last_step
    if line.step ~= step or not (is_amount(line.step_ms) and is_amount(line.link_bytes)) then return true end
    local seconds, link = line.step_ms / 1e3, link_in(about, step)
    if link and is_amount(line.exposed_sync_ms) then
      seconds = seconds - math.min(seconds, line.exposed_sync_ms / 1e3, 8 * line.link_bytes / link)
    end
    compute[step], nbytes[step] = (compute[step - 1] or 0) + seconds, (nbytes[step - 1] or 0) + line.link_bytes
    return true
  end)
  return { compute = compute, nbytes = nbytes, last_step = last_step }
end

---@param counts ddprt.ByteCounts
---@param net ddprt.Network
---@param last_step integer
---@return number? nil if the metrics do not reach that step
function byte_counts.seconds(counts, net, last_step)
  local compute = counts.compute[last_step]
  return compute and compute + tcp.link_seconds(net, counts.nbytes[last_step], 0)
end

return byte_counts

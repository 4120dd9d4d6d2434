--- Top-k sparsification (Aji and Heafield, 2017): each rank sends its largest entries, and their positions.
local ddprt = require "ddprt"
local compress = ddprt.compress

local RATIO = ddprt.check.number("a number over 0, and at most 1", function(ratio)
  return ratio > 0 and ratio <= 1
end)

return ddprt.hook {
  name = "topk",
  help = "the entries of the bucket that are largest in magnitude, with error feedback",
  options = {
    ratio = { default = 0.01, kind = RATIO, help = "the share of the entries to send" },
    error_feedback = { default = true, help = "add what was dropped to the next gradient" },
  },
  make = function(options)
    return function(bucket)
      local residual = options.error_feedback and bucket:residual() or nil
      local buffer, comm = bucket:buffer(), bucket:comm()
      local k = math.min(buffer:numel(), math.max(1, math.floor(options.ratio * buffer:numel())))
      local values, positions = compress.topk_encode(buffer, k, { residual = residual })
      bucket:sent(function()
        return compress.topk_decode(buffer, { values }, { positions })
      end)
      local gathering = comm:allgather(positions, { equal = true, async = true })
      local all_values, all_positions = comm:allgather(values, { equal = true }), gathering:wait()
      compress.topk_decode(buffer, all_values, all_positions)
      -- Closing is optional. It lets the next round reuse this memory while it is in the cache.
      values:close()
      positions:close()
      for index = 1, comm.size do
        all_values[index]:close()
        all_positions[index]:close()
      end
    end
  end,
}

--- Scaled signs with error feedback (Karimireddy et al., 2019), with a scale for each parameter.
local ddprt = require "ddprt"
local compress = ddprt.compress

return ddprt.hook {
  name = "sign",
  help = "one bit a value and one scale a parameter, with error feedback",
  options = { error_feedback = { default = true, help = "add what was dropped to the next gradient" } },
  make = function(options)
    return function(bucket)
      local residual = options.error_feedback and bucket:residual() or nil
      local buffer, counts = bucket:buffer(), {}
      for index, gradient in ipairs(bucket:gradients()) do
        counts[index] = gradient:numel()
      end
      local payload = compress.sign_encode(buffer, { counts = counts, residual = residual })
      bucket:sent(function()
        return compress.sign_decode(buffer, { payload }, { counts = counts })
      end)
      local payloads = bucket:comm():allgather(payload, { equal = true })
      compress.sign_decode(buffer, payloads, { counts = counts })
      -- Closing is optional. It lets the next round reuse this memory while it is in the cache.
      payload:close()
      for _, gathered in ipairs(payloads) do
        gathered:close()
      end
    end
  end,
}

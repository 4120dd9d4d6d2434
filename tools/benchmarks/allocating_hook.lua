-- The exact mean, by way of two temporaries that it drops on every call.
---@type ddprt.Hook
return function(bucket)
  local doubled = bucket:buffer():clone():mul(2)
  bucket:set_buffer(bucket:comm():allreduce(doubled, "mean"):clone():div(2))
end

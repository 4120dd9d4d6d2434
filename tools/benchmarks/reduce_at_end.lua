-- A policy with no overlap: it reduces nothing until backward is over.
local buckets = {}

---@type ddprt.Policy
return {
  on_start = function(run)
    buckets = run.buckets
  end,
  on_gradients = function(last)
    for _, bucket in ipairs(last:is_last() and buckets or {}) do
      bucket:reduce()
    end
  end,
}

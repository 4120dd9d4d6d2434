--- The old way to a policy's `on_resize`, until its caller has moved.
return {
  adapt = function(policy, run, state, differed)
    return policy.on_resize and (policy.on_resize(run, state, differed) or {}) or differed
  end,
}

--- The learning rate that each built-in optimizer was made with. It becomes the run's, unless the job has an `lr`.
---@type table<ddprt.Optimizer, number?>
return setmetatable({}, { __mode = "k" })

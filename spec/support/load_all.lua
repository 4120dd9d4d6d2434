--- Reads the names that a strict table loads lazily, so that `pairs` lists them, and returns the table.
return function(names)
  for _, name in ipairs(require("ddprt.base.check").sorted_keys(getmetatable(names).lazy)) do
    local _ = names[name]
  end
  return names
end

--- Lists the cases of some modules of cases/, each of which is a function that declares them.
return function(modules)
  local cases = {}
  for _, module in ipairs(modules) do
    require("spec.tensor.cases." .. module)(function(name, run)
      cases[#cases + 1] = { name = module .. ": " .. name, run = run }
    end)
  end
  return cases
end

std = "luajit"
max_line_length = 120
exclude_files = { "build*/**", ".cache/**" }
files["spec"] = { std = "+busted" }
-- LuaJIT's own `pairs` can end a hot loop early: see bindings/ddprt/base/pairs.lua.
files["lua"] = { not_globals = { "pairs" } }
files["bindings"] = { not_globals = { "pairs" } }

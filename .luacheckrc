std = "luajit"
max_line_length = 120
exclude_files = { "build*/**", ".cache/**" }
files["spec"] = { std = "+busted" }
-- LuaJIT can compile its own `next` and `pairs` wrongly: see bindings/ddprt/base/next.lua.
files["lua"] = { not_globals = { "next", "pairs" } }
files["bindings"] = { not_globals = { "next", "pairs" } }

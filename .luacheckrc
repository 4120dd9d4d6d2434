std = "luajit"
max_line_length = 120
exclude_files = { "build*/**", ".cache/**" }
files["spec"] = { std = "+busted" }

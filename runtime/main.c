/* The ddprt command: LuaJIT, pointed at the Lua modules that belong to this executable. */
#include <lauxlib.h>
#include <limits.h>
#include <lualib.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char START[] = "local executable, modules = ...\n"
                            "local root = executable:match('^(.*)/') .. '/' .. modules\n"
                            "package.path = root .. '/?.lua;' .. root .. '/?/init.lua;' .. package.path\n"
                            "return require('ddprt.cli').main(executable, { select(3, ...) })";

int main(int argc, char **argv) {
    char executable[PATH_MAX] = "";
    lua_State *lua = luaL_newstate();
    if (!lua || readlink("/proc/self/exe", executable, sizeof executable - 1) < 0 || !lua_checkstack(lua, argc + 4)) {
        fputs("ddprt: error: cannot start LuaJIT, or find this executable in /proc\n", stderr);
        return 1;
    }
    luaL_openlibs(lua);
    luaL_loadbuffer(lua, START, sizeof START - 1, "=[C]");
    lua_pushstring(lua, executable);
    lua_pushstring(lua, DDPRT_LUA_MODULES);
    for (int i = 1; i < argc; i++)
        lua_pushstring(lua, argv[i]);
    if (lua_pcall(lua, argc + 1, 1, 0) != 0) {
        const char *problem = lua_tostring(lua, -1);
        if (problem && (strstr(problem, "module 'argparse' not found") || strstr(problem, "module 'dkjson' not found")))
            problem = "a Lua module is missing: install the packages lua-argparse and lua-dkjson";
        fprintf(stderr, "ddprt: error: %s\n", problem);
        return 1;
    }
    return (int)lua_tointeger(lua, -1);
}

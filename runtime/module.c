#include "module.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool ddprt_module_find(char path[PATH_MAX], const char *file) {
    static const char in_this_library;
    Dl_info library;
    const char *slash = dladdr(&in_this_library, &library) ? strrchr(library.dli_fname, '/') : NULL;
    snprintf(path, PATH_MAX, "%.*s/%s", slash ? (int)(slash - library.dli_fname) : 1, slash ? library.dli_fname : ".",
             file);
    return access(path, F_OK) == 0;
}

void *ddprt_module_function(const char *path, const char *name) {
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    return module ? dlsym(module, name) : NULL;
}

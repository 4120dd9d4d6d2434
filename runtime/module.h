#pragma once

#include <limits.h>
#include <stdbool.h>

/* Sets `path` to that of the module `file`, which lies beside this library, and returns whether it exists. */
bool ddprt_module_find(char path[PATH_MAX], const char *file);
/* Loads a module for good, and returns one of its functions. After NULL, dlerror() says why. */
void *ddprt_module_function(const char *path, const char *name);

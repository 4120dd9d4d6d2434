/* The launcher uses this too, and it links none of ddprt's libraries. */
#pragma once

#include <ftw.h>
#include <stdio.h>

static inline int ddprt_remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    remove(path);
    return 0;
}

static inline void ddprt_remove_tree(const char *folder) {
    nftw(folder, ddprt_remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

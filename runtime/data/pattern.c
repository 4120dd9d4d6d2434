/* The paths that match a shell's pattern. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "internal/data.h"

struct ddprt_matches {
    glob_t found;
};

static int by_version(const void *a, const void *b) {
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

ddprt_status ddprt_matches_find(ddprt_matches **matches, const char *pattern) {
    ddprt_matches *made = calloc(1, sizeof *made);
    DDPRT_TRY(ddprt_expect_memory(made));
    int code = glob(pattern, GLOB_ERR | GLOB_NOSORT | GLOB_TILDE, NULL, &made->found);
    if (code != 0 && code != GLOB_NOMATCH) {
        ddprt_matches_free(made);
        return ddprt_fail(DDPRT_EIO, "cannot read %s: a folder in it is missing, or cannot be listed", pattern);
    }
    if (code == 0)
        qsort(made->found.gl_pathv, made->found.gl_pathc, sizeof(char *), by_version);
    *matches = made;
    return DDPRT_OK;
}

const char *ddprt_matches_path(const ddprt_matches *matches, size_t index) {
    return index < matches->found.gl_pathc ? matches->found.gl_pathv[index] : NULL;
}

void ddprt_matches_free(ddprt_matches *matches) {
    globfree(&matches->found);
    free(matches);
}

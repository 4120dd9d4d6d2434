#include "nccl_library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#if __has_include(<nccl.h>)
#include <nccl.h>
#endif
#if NCCL_VERSION_CODE >= 21300
_Static_assert(sizeof(ddprt_unique_id) == sizeof(ncclUniqueId), "NCCL's id has another size");
_Static_assert(DDPRT_NCCL_SUM == (int)ncclSum && DDPRT_NCCL_MAX == (int)ncclMax && DDPRT_NCCL_U8 == (int)ncclUint8 &&
                   DDPRT_NCCL_I32 == (int)ncclInt32 && DDPRT_NCCL_F32 == (int)ncclFloat32,
               "NCCL has other numbers");
#endif

enum { OLDEST_VERSION = 21300 }; /* the first with ncclGetLastError */

ddprt_nccl_library ddprt_nccl;

static ddprt_status find(void **function, void *library, const char *name) {
    *function = dlsym(library, name);
    if (!*function)
        return ddprt_fail(DDPRT_EDEVICE, "the NCCL that was loaded has no %s; install 2.13 or later", name);
    return DDPRT_OK;
}

#define FIND(name) DDPRT_TRY(find((void **)&ddprt_nccl.name, library, "nccl" #name))

ddprt_status ddprt_nccl_load(void) {
    static bool is_loaded;
    if (is_loaded)
        return DDPRT_OK;
    const char *path = getenv("DDPRT_NCCL_LIBRARY");
    void *library = dlopen(path && *path ? path : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ddprt_fail(DDPRT_EDEVICE, "NCCL did not load (%.140s); install libnccl2, or set DDPRT_NCCL_LIBRARY",
                          dlerror());
    FIND(GetVersion);
    FIND(GetErrorString);
    FIND(GetLastError);
    FIND(GetUniqueId);
    FIND(CommInitRank);
    FIND(CommDestroy);
    FIND(CommAbort);
    FIND(CommGetAsyncError);
    FIND(GroupStart);
    FIND(GroupEnd);
    FIND(AllReduce);
    FIND(Broadcast);
    FIND(AllGather);
    FIND(Send);
    FIND(Recv);
    int version = 0;
    if (ddprt_nccl.GetVersion(&version) != 0 || version < OLDEST_VERSION)
        return ddprt_fail(DDPRT_EDEVICE, "NCCL's version code is %d; install 2.13 or later", version);
    is_loaded = true;
    return DDPRT_OK;
}

ddprt_status ddprt_nccl_status(int result, const char *doing) {
    if (result == 0)
        return DDPRT_OK;
    const char *details = ddprt_nccl.GetLastError(NULL);
    details = details ? details : "";
    return ddprt_fail(
        DDPRT_ECOMM, "NCCL failed in %s: %s%s%.*s. NCCL_DEBUG=INFO says more, and DDPRT_NCCL=0 does without NCCL",
        doing, ddprt_nccl.GetErrorString(result), *details ? ": " : "", (int)strcspn(details, "\n"), details);
}

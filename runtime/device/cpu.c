/* The CPU as a device. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cpu/cpu.h"
#include "device/allocator.h"
#include "error.h"

enum { PAGE = 4096, HUGE_PAGE = 2 << 20, MAPPED_FROM = 1 << 20, STAGGER = 1280, STAGGERS = 16 };

static bool is_mapped(size_t nbytes) {
    return nbytes >= MAPPED_FROM && !DDPRT_CHECKS_ADDRESSES;
}

static size_t mapped_nbytes(size_t nbytes) {
    return (nbytes + (size_t)STAGGER * STAGGERS + PAGE - 1) / PAGE * PAGE;
}

/* Large blocks lie in huge pages. Each starts at another offset, or a kernel's arrays would share cache sets. */
static void *map(size_t nbytes) {
    static unsigned mapped_so_far;
    size_t kept = mapped_nbytes(nbytes);
    char *area = mmap(NULL, kept + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return NULL;
    size_t skipped = (HUGE_PAGE - (uintptr_t)area % HUGE_PAGE) % HUGE_PAGE;
    if (skipped)
        munmap(area, skipped);
    munmap(area + skipped + kept, HUGE_PAGE - skipped);
    madvise(area + skipped, kept, MADV_HUGEPAGE);
    return area + skipped + (size_t)STAGGER * (mapped_so_far++ % STAGGERS);
}

static ddprt_status allocate(void **data, size_t nbytes) {
    *data = is_mapped(nbytes) ? map(nbytes) : aligned_alloc(256, (nbytes + 255) / 256 * 256);
    return *data ? DDPRT_OK : ddprt_fail(DDPRT_ENOMEM, "out of memory: cannot allocate %.1f MB", (double)nbytes / 1e6);
}

static void release(void *data, size_t nbytes) {
    if (is_mapped(nbytes))
        munmap((char *)data - (uintptr_t)data % HUGE_PAGE, mapped_nbytes(nbytes));
    else
        free(data);
}

static ddprt_status copy(void *dst, const void *src, size_t nbytes, ddprt_stream *stream) {
    memcpy(dst, src, nbytes);
    return DDPRT_OK;
}

static bool is_idle(ddprt_stream *stream) {
    return true;
}

static ddprt_status synchronize(ddprt_stream *stream) {
    return DDPRT_OK;
}

static ddprt_status check(void) {
    return DDPRT_OK;
}

static ddprt_status pick_path(void) {
    const char *wanted = getenv("DDPRT_CPU_PATH");
    char choices[128] = "";
    int index = 0;
    for (const char *name; (name = ddprt_cpu_available_path(index)); index++) {
        if (wanted && strcmp(wanted, name) == 0) {
            ddprt_cpu_use_path(index);
            return DDPRT_OK;
        }
        snprintf(choices + strlen(choices), sizeof choices - strlen(choices), "%s%s", index ? ", " : "", name);
    }
    if (wanted && *wanted)
        return ddprt_fail(DDPRT_EDEVICE, "DDPRT_CPU_PATH is '%s', but this CPU can run only: %s", wanted, choices);
    ddprt_cpu_use_path(index - 1);
    return DDPRT_OK;
}

ddprt_status ddprt_cpu_open(ddprt_backend *backend) {
    static ddprt_fault fault;
    DDPRT_TRY(pick_path());
    *backend = (ddprt_backend){
        .name = "cpu",
        .is_host = true,
        .kernels = &ddprt_cpu.kernels,
        .streams = {{.fault = &fault}, {.fault = &fault}, {.fault = &fault}},
        .allocate = allocate,
        .free = release,
        .upload = copy,
        .download = copy,
        .is_idle = is_idle,
        .synchronize = synchronize,
        .check = check,
    };
    return DDPRT_OK;
}

/* How many compute threads a rank has. They are OpenMP's, which oneDNN uses too. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "device/registry.h"

enum { MOST_THREADS = 1024 };

static bool chosen;
static int cores = 1;

/* In cores; 0 if there is none. A container often sees many more cores than it may use. */
static int cpu_quota(void) {
    char line[64] = "", *rest;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    bool read = fgets(line, sizeof line, file) != NULL;
    fclose(file);
    long quota = strtol(line, &rest, 10), period = strtol(rest, NULL, 10);
    return read && quota > 0 && period > 0 ? (int)((quota + period - 1) / period) : 0;
}

void ddprt_threads_share(int ranks_on_my_cores, int ranks_on_host) {
    ddprt_cpu_owns_threads = true;
    int quota = cpu_quota();
    cores = omp_get_num_procs() / ranks_on_my_cores;
    if (quota && quota / ranks_on_host < cores)
        cores = quota / ranks_on_host;
    if (!chosen && !getenv("OMP_NUM_THREADS"))
        omp_set_num_threads(cores < 1 ? 1 : cores);
}

bool ddprt_threads_leave_a_core(void) {
    return omp_get_max_threads() < cores;
}

int ddprt_cpu_threads(void) {
    return omp_get_max_threads();
}

ddprt_status ddprt_cpu_set_threads(int threads) {
    if (threads < 1 || threads > MOST_THREADS)
        return ddprt_fail(DDPRT_EINVAL, "the thread count must be from 1 to %d, not %d", MOST_THREADS, threads);
    chosen = true;
    omp_set_num_threads(threads);
    return DDPRT_OK;
}

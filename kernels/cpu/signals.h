/* Some of oneDNN's kernels point the stack into a heap buffer, below which a signal's handler would then write. So all
 * of OpenMP's threads block signals during a call into oneDNN. */
#pragma once

#include <omp.h>
#include <signal.h>

#include "cpu.h"

static _Thread_local int dynamic_before, threads_before;

/* oneDNN shares out a product among the threads that it asks for, and skips the shares of any that OpenMP holds back,
 * as it may under OMP_DYNAMIC, OMP_THREAD_LIMIT or OMP_MAX_ACTIVE_LEVELS. */
static inline void fix_thread_count(void) {
    int most = omp_get_max_active_levels() < 1 ? 1 : omp_get_thread_limit();
    dynamic_before = omp_get_dynamic();
    threads_before = omp_get_max_threads();
    omp_set_dynamic(0);
    omp_set_num_threads(threads_before < most ? threads_before : most);
}

static inline void hold_signals(sigset_t *before) {
    fix_thread_count();
    sigset_t held;
    sigfillset(&held);
    sigdelset(&held, SIGSEGV);
    sigdelset(&held, SIGBUS);
    sigdelset(&held, SIGILL);
#pragma omp parallel
    pthread_sigmask(SIG_BLOCK, &held, omp_get_thread_num() == 0 ? before : NULL);
}

/* A host program's threads get back the calling thread's mask, which is the one that they inherit. Our own can go on
 * blocking signals, which saves waking them again. */
static inline void release_signals(const sigset_t *before) {
    if (ddprt_cpu_owns_threads)
        pthread_sigmask(SIG_SETMASK, before, NULL);
    else
#pragma omp parallel
        pthread_sigmask(SIG_SETMASK, before, NULL);
    omp_set_dynamic(dynamic_before);
    omp_set_num_threads(threads_before);
}

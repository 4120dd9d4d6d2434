/* On a rank, SIGINT, SIGTERM and SIGUSR1 ask the training loop to save and stop. */
#include <math.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "internal/storage.h"
#include "mpi/job.h"

static const int SIGNALS[] = {SIGINT, SIGTERM, SIGUSR1};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

static const double SIGTERM_LIMIT = 10;  /* seconds: its sender is waiting, or will soon send SIGKILL */
static const double SLOW_RUN_FACTOR = 3; /* a run may always take this many times its longest pause so far */

static sigset_t caught;
static struct sigaction handlers_before[SIGNAL_COUNT];
static atomic_bool has_progressed;

static void note(int number) {
    ddprt_status_note_signal(ddprt_own_status(), number);
    if (ddprt_is_second_sigint(number, ddprt_seconds())) {
        signal(SIGINT, SIG_DFL);
        kill(getpid(), SIGINT);
    }
}

/* The compute threads block the signals, and OpenMP's later threads inherit that. So the handler runs on another
 * thread, such as the watchdog's: never inside oneDNN, and never interrupting a system call of the program. */
ddprt_status ddprt_job_catch_signals(void) {
    ddprt_comm *world;
    DDPRT_TRY(ddprt_world(&world));
    if (ddprt_own_status()->catches_signals)
        return DDPRT_OK;
    sigemptyset(&caught);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        if (sigaction(SIGNALS[i], NULL, &handlers_before[i]) == 0 && handlers_before[i].sa_handler != SIG_IGN)
            sigaddset(&caught, SIGNALS[i]);
#pragma omp parallel
    pthread_sigmask(SIG_BLOCK, &caught, NULL);
    for (int i = 0; i < SIGNAL_COUNT; i++)
        if (sigismember(&caught, SIGNALS[i]))
            sigaction(SIGNALS[i], &(struct sigaction){.sa_handler = note, .sa_flags = SA_RESTART}, NULL);
    ddprt_own_status()->catches_signals = true;
    return DDPRT_OK;
}

/* A signal that was sent to this very thread, as by raise, stays pending, since the thread blocks it. */
static void note_pending(void) {
    int number = sigtimedwait(&caught, NULL, &(struct timespec){0});
    if (number > 0)
        note(number);
}

void ddprt_job_release_signals(void) {
    if (!ddprt_own_status()->catches_signals)
        return;
    note_pending();
    ddprt_own_status()->catches_signals = false;
    for (int i = 0; i < SIGNAL_COUNT; i++)
        sigaction(SIGNALS[i], &handlers_before[i], NULL);
    pthread_sigmask(SIG_UNBLOCK, &caught, NULL);
}

int ddprt_job_caught_signal(void) {
    if (ddprt_own_status()->catches_signals)
        note_pending();
    return ddprt_own_status()->signal;
}

void ddprt_job_note_progress(void) {
    atomic_store_explicit(&has_progressed, true, memory_order_relaxed);
}

int ddprt_overdue_signal(double *limit, double elapsed, double timeout) {
    static double pause, longest_pause, since_signal;
    const ddprt_rank_status *own = ddprt_own_status();
    int number = own->has_sigterm ? SIGTERM : own->signal;
    pause += own->catches_signals ? elapsed : 0;
    since_signal += number ? elapsed : 0;
    bool was_saving = ddprt_sinks_were_writing(); /* a save may take any time */
    if (atomic_exchange(&has_progressed, false) || was_saving) {
        longest_pause = fmax(longest_pause, pause);
        pause = since_signal = 0;
    }
    *limit = fmax(number == SIGTERM ? fmin(SIGTERM_LIMIT, timeout) : timeout, floor(SLOW_RUN_FACTOR * longest_pause));
    return since_signal > *limit ? number : 0;
}

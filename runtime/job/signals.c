#include "job/signals.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "error.h"
#include "internal/job.h"
#include "job/logbook.h"

static const int CAUGHT[] = {SIGINT, SIGTERM, SIGUSR1};
enum { CAUGHT_COUNT = sizeof CAUGHT / sizeof *CAUGHT };

/* `timeout` and its kin send one signal twice: to the process, and to its group. */
static const double ECHO_SECONDS = 0.05;

static sigset_t handled;
static struct sigaction handlers_before[CAUGHT_COUNT];

void ddprt_signal_handle(int number, void (*handler)(int), struct sigaction *before) {
    struct sigaction old, new = {.sa_handler = handler, .sa_flags = SA_RESTART};
    if (sigaction(number, NULL, &old) == 0 && old.sa_handler != SIG_IGN)
        sigaction(number, &new, NULL);
    if (before)
        *before = old;
}

bool ddprt_signal_insists(int number) {
    static _Atomic double first_at;
    double never = 0, now = ddprt_seconds();
    return number == SIGINT && !atomic_compare_exchange_strong(&first_at, &never, now) && now - never > ECHO_SECONDS;
}

bool ddprt_signal_asks_to_stop(int number) {
    return number == SIGINT || number == SIGTERM || number == SIGUSR1 || number == SIGHUP;
}

void ddprt_signal_suspend_self(void) {
    struct sigaction handler;
    sigset_t suspend, before;
    sigemptyset(&suspend);
    sigaddset(&suspend, SIGTSTP);
    sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &handler);
    pthread_sigmask(SIG_UNBLOCK, &suspend, &before);
    raise(SIGTSTP);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    sigaction(SIGTSTP, &handler, NULL);
}

static void note(int number) {
    if (ddprt_signal_insists(number)) {
        signal(SIGINT, SIG_DFL);
        kill(getpid(), SIGINT);
    }
    ddprt_logbook_note_signal(ddprt_logbook_own(), number);
}

/* The threads that compute hold the signals back, and OpenMP's later ones inherit that. So the handler runs on
 * a thread like the watchdog's: never inside oneDNN, and interrupting none of the program's system calls. */
ddprt_status ddprt_job_catch_signals(void) {
    ddprt_comm *world;
    DDPRT_TRY(ddprt_world(&world));
    if (ddprt_logbook_own()->catches_signals)
        return DDPRT_OK;
    sigemptyset(&handled);
    for (int i = 0; i < CAUGHT_COUNT; i++)
        if (sigaction(CAUGHT[i], NULL, &handlers_before[i]) == 0 && handlers_before[i].sa_handler != SIG_IGN)
            sigaddset(&handled, CAUGHT[i]);
#pragma omp parallel
    pthread_sigmask(SIG_BLOCK, &handled, NULL);
    for (int i = 0; i < CAUGHT_COUNT; i++)
        ddprt_signal_handle(CAUGHT[i], note, NULL);
    ddprt_logbook_own()->catches_signals = true;
    return DDPRT_OK;
}

/* One that was sent to this very thread, as by raise. */
static void note_held_back(void) {
    int number = sigtimedwait(&handled, NULL, &(struct timespec){0});
    if (number > 0)
        note(number);
}

void ddprt_job_release_signals(void) {
    if (!ddprt_logbook_own()->catches_signals)
        return;
    note_held_back();
    ddprt_logbook_own()->catches_signals = false;
    for (int i = 0; i < CAUGHT_COUNT; i++)
        sigaction(CAUGHT[i], &handlers_before[i], NULL);
    pthread_sigmask(SIG_UNBLOCK, &handled, NULL);
}

int ddprt_job_caught_signal(void) {
    if (ddprt_logbook_own()->catches_signals)
        note_held_back();
    return ddprt_logbook_own()->signal;
}

#include "job/progress.h"

#include <math.h>
#include <signal.h>

#include "internal/job.h"
#include "job/logbook.h"

/* Whoever sends SIGTERM will soon send SIGKILL, or else waits for the job to end. */
static const double AFTER_SIGTERM = 10;
static const double MARGIN = 3; /* over the longest that the run has gone without progress, and then made some */

static atomic_bool has_progressed, is_saving_now;

void ddprt_job_note_progress(void) {
    atomic_store_explicit(&has_progressed, true, memory_order_relaxed);
}

void ddprt_progress_set_saving(bool is_saving) {
    is_saving_now = is_saving;
    ddprt_job_note_progress();
}

int ddprt_progress_overdue_signal(double *limit, double elapsed, double timeout) {
    static double pause, longest_pause, unheeded;
    const ddprt_logbook_entry *own = ddprt_logbook_own();
    int number = own->has_sigterm ? SIGTERM : own->signal;
    pause += own->catches_signals ? elapsed : 0;
    unheeded += number ? elapsed : 0;
    if (atomic_exchange(&has_progressed, false) || is_saving_now) {
        longest_pause = fmax(longest_pause, pause);
        pause = unheeded = 0;
    }
    *limit = fmax(number == SIGTERM ? fmin(AFTER_SIGTERM, timeout) : timeout, floor(MARGIN * longest_pause));
    return unheeded > *limit ? number : 0;
}

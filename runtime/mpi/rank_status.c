#include "mpi/rank_status.h"

#include <unistd.h>

#include "internal/job.h"

static ddprt_rank_status unshared, *own = &unshared;
static bool is_remote;

void ddprt_job_attach_launcher(ddprt_rank_status *shared) {
    own = shared ? shared : &unshared;
    is_remote = !shared;
}

ddprt_rank_status *ddprt_own_status(void) {
    return own;
}

bool ddprt_status_is_shared(void) {
    return own != &unshared;
}

int ddprt_status_note_failure(ddprt_failure failure, int code) {
    own->failure = failure;
    return is_remote && failure == DDPRT_FAILURE_FAULT ? DDPRT_EXIT_REMOTE_FAULT : code;
}

pid_t ddprt_rank_starter(void) {
    return own->starter ? own->starter : getppid();
}

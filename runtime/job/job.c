/* Joining and leaving the job. */
#include "job/job.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/comm.h"
#include "comm/flights.h"
#include "comm/queue.h"
#include "cpu/cpu.h"
#include "device/registry.h"
#include "device/threads.h"
#include "internal/job.h"
#include "job/inquiry.h"
#include "job/watchdog.h"
#include "mpi/environment.h"
#include "mpi/rank_status.h"
#include "mpi/slow_link.h"

static ddprt_comm everyone;
static bool started_mpi, shares_memory;
static pid_t joined_by;

int ddprt_job_size(void) {
    return everyone.size;
}

const char *ddprt_job_device_transport(void) {
    if (!everyone.device_transport)
        return NULL;
    return everyone.device_transport == &ddprt_direct_transport ? "nccl" : "staged";
}

bool ddprt_job_shares_memory(void) {
    return shares_memory;
}

/* Ranks that are bound to cores of their own do not compete for them. */
static ddprt_status share_host(void) {
    MPI_Comm host;
    int local_rank, local_size, sharers = 0;
    DDPRT_MPI(MPI_Comm_split_type(everyone.mpi, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    DDPRT_MPI(MPI_Comm_rank(host, &local_rank));
    DDPRT_MPI(MPI_Comm_size(host, &local_size));
    cpu_set_t mine = {0}, *all = malloc(local_size * sizeof *all);
    if (!all)
        return ddprt_fail(DDPRT_ENOMEM, "out of memory");
    sched_getaffinity(0, sizeof mine, &mine);
    int code = MPI_Allgather(&mine, sizeof mine, MPI_BYTE, all, sizeof mine, MPI_BYTE, host);
    for (int rank = 0; code == MPI_SUCCESS && rank < local_size; rank++) {
        CPU_AND(&all[rank], &all[rank], &mine);
        sharers += CPU_COUNT(&all[rank]) > 0;
    }
    free(all);
    MPI_Comm_free(&host);
    shares_memory = local_size == everyone.size && ddprt_shared_is_allowed();
    ddprt_device_set_local_rank(local_rank);
    ddprt_threads_share(sharers ? sharers : local_size, local_size);
    return code == MPI_SUCCESS ? DDPRT_OK : ddprt_mpi_failure(code, "MPI_Allgather");
}

static ddprt_status join_others(MPI_Comm *control) {
    int initialized, level;
    DDPRT_MPI(MPI_Initialized(&initialized));
    started_mpi = !initialized;
    ddprt_own_status()->stage = DDPRT_RANK_JOINING;
    DDPRT_MPI(initialized ? MPI_Query_thread(&level) : MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level));
    if (level < MPI_THREAD_MULTIPLE)
        return ddprt_fail(DDPRT_ECOMM, "ddprt needs MPI_THREAD_MULTIPLE, which this MPI does not give");
    if (started_mpi) { /* or Open MPI 5 aborts, in its own words, when a rank's socket closes */
        DDPRT_MPI(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
        DDPRT_MPI(MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN));
    }
    DDPRT_MPI(MPI_Comm_dup(MPI_COMM_WORLD, &everyone.mpi));
    DDPRT_MPI(MPI_Comm_set_errhandler(everyone.mpi, MPI_ERRORS_RETURN));
    DDPRT_MPI(MPI_Comm_dup(everyone.mpi, control));
    DDPRT_MPI(MPI_Comm_rank(everyone.mpi, &everyone.rank));
    DDPRT_MPI(MPI_Comm_size(everyone.mpi, &everyone.size));
    if (ddprt_launcher_size() > everyone.size)
        return ddprt_fail(DDPRT_ECOMM, "%d ranks were started, but MPI joined only %d: with srun, add --mpi=pmix",
                          ddprt_launcher_size(), everyone.size);
    ddprt_own_status()->stage = DDPRT_RANK_JOINED;
    DDPRT_TRY(ddprt_slow_link_join(*control, everyone.rank, everyone.size));
    /* Paths round differently, and after a hook all ranks must hold the same bits. */
    int path = ddprt_cpu_path_index();
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &path, 1, MPI_INT, MPI_MIN, everyone.mpi));
    ddprt_cpu_use_path(path);
    DDPRT_TRY(share_host());
    return ddprt_queue_open();
}

/* mpirun meets any status but 0 with a notice, so our launcher is told through its status, and another by an abort. */
static void exit_with_chosen_code(void) {
    int code = ddprt_own_status()->exit_code;
    bool is_told_by_status = code != 0 && !ddprt_status_is_shared();
    if (is_told_by_status && getenv("OMPI_COMM_WORLD_SIZE"))
        ddprt_inquiry_abort_quietly(code);
    if (started_mpi)
        MPI_Finalize();
    ddprt_own_status()->stage = DDPRT_RANK_LEFT;
    if (is_told_by_status)
        _exit(code);
}

static void leave_alone(int exit_code, void *unused) {
    if (getpid() != joined_by || exit_code != 0)
        return;
    fflush(NULL);
    exit_with_chosen_code();
}

ddprt_status ddprt_job_set_exit_code(int code) {
    if (code < 0 || code > 255)
        return ddprt_fail(DDPRT_EINVAL, "an exit code is from 0 to 255, not %d", code);
    ddprt_comm *world;
    DDPRT_TRY(ddprt_world(&world));
    ddprt_own_status()->exit_code = code;
    return DDPRT_OK;
}

static void leave(int exit_code, void *unused) {
    static bool has_left;
    if (getpid() != joined_by || has_left || !ddprt_job_is_launched())
        return;
    has_left = true;
    if (exit_code != 0) {
        const char *site = ddprt_watchdog_position()->site;
        ddprt_set_error("the program exited with status %d%s%s", exit_code,
                        *site ? "; its last collective was at " : "", site);
        ddprt_job_abort(ddprt_last_error());
    }
    fflush(NULL);
    ddprt_job_watch(NULL);
    ddprt_job_set_position(0, 0);
    /* Its own sends and receives first: once all have left, nobody would hear an alarm about those. */
    if (ddprt_queue_wait_for_all() != DDPRT_OK)
        ddprt_job_abort(ddprt_last_error());
    ddprt_flights_wait();
    if (ddprt_comm_leave(&everyone) != DDPRT_OK)
        ddprt_job_abort(ddprt_last_error());
    ddprt_queue_close();
    ddprt_job_watch("the closing of its device's connections");
    ddprt_flights_close();
    ddprt_watchdog_stop();
    exit_with_chosen_code();
}

void ddprt_job_leave_first(void) {
    on_exit(leave, NULL);
}

static ddprt_status join(void) {
    ddprt_device *cpu;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    MPI_Comm control = MPI_COMM_NULL;
    everyone.size = 1;
    if (ddprt_job_is_launched()) {
        DDPRT_TRY(join_others(&control));
        ddprt_job_leave_first();
    } else {
        DDPRT_TRY(ddprt_job_expect_supported_launcher());
        ddprt_threads_share(1, 1);
        on_exit(leave_alone, NULL);
    }
    joined_by = getpid();
    return ddprt_watchdog_start(control, everyone.rank, everyone.size);
}

ddprt_status ddprt_world(ddprt_comm **world) {
    static bool tried, joined;
    if (!tried) {
        tried = true;
        DDPRT_TRY(join());
        joined = true;
    }
    *world = &everyone;
    return joined ? DDPRT_OK : ddprt_fail(DDPRT_ECOMM, "this process has already failed to join the job");
}

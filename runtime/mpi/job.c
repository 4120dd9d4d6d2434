/* Joining and leaving the job. */
#include <dlfcn.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/pending.h"
#include "comm/queue.h"
#include "cpu/cpu.h"
#include "internal/comm.h"
#include "mpi/job.h"
#include "mpi/transport.h"

static ddprt_comm *everyone;
static ddprt_mpi_context context;
static int my_rank, rank_count = 1;
static bool started_mpi, shares_memory;
static pid_t joined_by;

const char *ddprt_job_device_transport(void) {
    if (!everyone || everyone->route == DDPRT_ROUTE_UNCHOSEN)
        return NULL;
    return everyone->route == DDPRT_ROUTE_NCCL ? "nccl" : "staged";
}

static void set_nccl_environment(void) {
    /* At 0 it makes every communicator return from calls that it has yet to queue. Unset, nccl.conf could set it. */
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    const char *setting = getenv("DDPRT_NCCL");
    if (!setting || strcmp(setting, "force") != 0)
        return;
    /* NCCL refuses two ranks on one GPU of one host, so each claims to be a host, and they talk through sockets. */
    char name[32];
    snprintf(name, sizeof name, "ddprt-%ld", (long)getpid());
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    setenv("NCCL_RAS_ENABLE", "0", 0);
}

/* Open MPI's plug-ins look for libmpi's symbols among the global ones, and this module was loaded as local. */
static void make_libmpi_global(void) {
    Dl_info library;
    if (dladdr((void *)MPI_Init_thread, &library))
        dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

/* Ranks that are bound to cores of their own do not compete for them. */
static ddprt_status share_host(void) {
    MPI_Comm host;
    int local_rank, local_size, sharers = 0;
    DDPRT_MPI(MPI_Comm_split_type(context.comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host));
    DDPRT_MPI(MPI_Comm_rank(host, &local_rank));
    DDPRT_MPI(MPI_Comm_size(host, &local_size));
    cpu_set_t mine = {0}, *all = malloc(local_size * sizeof *all);
    DDPRT_TRY(ddprt_expect_memory(all));
    sched_getaffinity(0, sizeof mine, &mine);
    int code = MPI_Allgather(&mine, sizeof mine, MPI_BYTE, all, sizeof mine, MPI_BYTE, host);
    for (int rank = 0; code == MPI_SUCCESS && rank < local_size; rank++) {
        CPU_AND(&all[rank], &all[rank], &mine);
        sharers += CPU_COUNT(&all[rank]) > 0;
    }
    free(all);
    MPI_Comm_free(&host);
    shares_memory = local_size == rank_count && ddprt_shared_is_allowed();
    ddprt_device_set_local_rank(local_rank);
    ddprt_threads_share(sharers ? sharers : local_size, local_size);
    return code == MPI_SUCCESS ? DDPRT_OK : ddprt_mpi_failure(code, "MPI_Allgather");
}

static ddprt_status join_others(MPI_Comm *control) {
    set_nccl_environment();
    /* The check before each collective is an MPI_Iallreduce. Open MPI's default, a tree, takes twice the latencies. */
    setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "recursive_doubling", 0);
    make_libmpi_global();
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
    DDPRT_MPI(MPI_Comm_dup(MPI_COMM_WORLD, &context.comm));
    DDPRT_MPI(MPI_Comm_set_errhandler(context.comm, MPI_ERRORS_RETURN));
    DDPRT_MPI(MPI_Comm_dup(context.comm, control));
    DDPRT_MPI(MPI_Comm_rank(context.comm, &my_rank));
    DDPRT_MPI(MPI_Comm_size(context.comm, &rank_count));
    if (ddprt_launcher_size() > rank_count)
        return ddprt_fail(DDPRT_ECOMM, "%d ranks were started, but MPI joined only %d: with srun, add --mpi=pmix",
                          ddprt_launcher_size(), rank_count);
    ddprt_own_status()->stage = DDPRT_RANK_JOINED;
    DDPRT_TRY(ddprt_slow_link_join(*control, my_rank, rank_count));
    /* Paths round differently, and after a hook all ranks must hold the same bits. */
    int path = ddprt_cpu_path_index();
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &path, 1, MPI_INT, MPI_MIN, context.comm));
    ddprt_cpu_use_path(path);
    return share_host();
}

/* mpirun prints a notice for any exit code but 0. So our launcher gets the code through the shared rank status, and a
 * plain mpirun through a quiet abort. */
static void exit_with_chosen_code(void) {
    int code = ddprt_own_status()->exit_code;
    bool is_told_by_status = code != 0 && !ddprt_status_is_shared();
    if (is_told_by_status && getenv("OMPI_COMM_WORLD_SIZE"))
        ddprt_mpi_abort_quietly(code);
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

static ddprt_status wait_for_all_ranks(void) {
    ddprt_work *work;
    DDPRT_TRY(ddprt_comm_barrier_with(&work, everyone, &(ddprt_call_info){.subject = "the end of the program"}));
    ddprt_status status = ddprt_work_wait(work);
    ddprt_work_free(work);
    return status;
}

static void leave(int exit_code, void *unused) {
    static bool has_left;
    if (getpid() != joined_by || has_left || !ddprt_job_is_launched())
        return;
    has_left = true;
    if (exit_code != 0) {
        const char *site = ddprt_own_status()->site;
        ddprt_set_error("the program exited with status %d%s%s", exit_code,
                        *site ? "; its last collective was at " : "", site);
        ddprt_watchdog_abort(ddprt_last_error());
    }
    fflush(NULL);
    ddprt_job_watch(NULL);
    ddprt_job_set_position(0, 0);
    /* This rank's sends and receives must finish first: once all ranks have left, none could report their failure. */
    if (ddprt_queue_wait_for_all(everyone->root) != DDPRT_OK)
        ddprt_watchdog_abort(ddprt_last_error());
    ddprt_pending_wait_for_all();
    if (wait_for_all_ranks() != DDPRT_OK)
        ddprt_watchdog_abort(ddprt_last_error());
    ddprt_queue_close(everyone->root);
    ddprt_job_watch("the closing of its device's connections");
    ddprt_pending_close();
    ddprt_watchdog_stop();
    exit_with_chosen_code();
}

/* Exit handlers run newest first, and the job must be left before CUDA's and NCCL's take the device apart. */
static void leave_first(void) {
    on_exit(leave, NULL);
}

static void end_on_failure(void *unused, const char *message) {
    ddprt_watchdog_abort(message);
}

static void end_on_mismatch(void) {
    ddprt_watchdog_end_job(DDPRT_TROUBLE_MISMATCH, "");
}

static const ddprt_placement *placement_of(const void *group) {
    return ((const ddprt_mpi_context *)group)->placement;
}

static ddprt_status make_world(void) {
    const ddprt_transport transport = {.start = ddprt_mpi_start,
                                       .poll = ddprt_mpi_poll,
                                       .fail = end_on_failure,
                                       .allreduce_narrowed = ddprt_shared_allreduce_narrowed,
                                       .may_block = true};
    DDPRT_TRY(ddprt_comm_new(&everyone, &transport, &context, my_rank, rank_count));
    everyone->root->placement_of = placement_of;
    everyone->root->job = (ddprt_job_options){.uses_nccl = true,
                                              .shares_memory = shares_memory,
                                              .last_site = ddprt_own_status()->site,
                                              .on_mismatch = end_on_mismatch,
                                              .on_device_use = leave_first};
    return ddprt_comm_set_timeout(everyone, INFINITY); /* the watchdog keeps the time, and knows of suspended jobs */
}

static ddprt_status join(void) {
    ddprt_device *cpu;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    MPI_Comm control = MPI_COMM_NULL;
    if (ddprt_job_is_launched()) {
        DDPRT_TRY(join_others(&control));
        leave_first();
    } else {
        DDPRT_TRY(ddprt_job_expect_supported_launcher());
        ddprt_threads_share(1, 1);
        on_exit(leave_alone, NULL);
    }
    DDPRT_TRY(make_world());
    joined_by = getpid();
    DDPRT_TRY(ddprt_watchdog_start(control, everyone)); /* which learns the hosts */
    return rank_count > 1 ? ddprt_mpi_place(&context) : DDPRT_OK;
}

static ddprt_status join_once(ddprt_comm **world) {
    static bool tried, joined;
    if (!tried) {
        tried = true;
        DDPRT_TRY(join());
        joined = true;
    }
    *world = everyone;
    return joined ? DDPRT_OK : ddprt_fail(DDPRT_ECOMM, "this process has already failed to join the job");
}

DDPRT_EXPORT void ddprt_mpi_open(ddprt_job_module *module) {
    *module = (ddprt_job_module){join_once, ddprt_watchdog_set_timeout, ddprt_watchdog_abort};
}

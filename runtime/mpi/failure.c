/* A rank in trouble raises the alarm on all the others. Then each sends its report to rank 0, which prints one message
 * and aborts. If that has not happened in time, rank 0 is itself gone, and they turn to rank 1, and so on. Across
 * hosts, where a whole host goes at once, they turn to a backup rank on another host, and then each gives up. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/pending.h"
#include "mpi/job.h"

enum { TAG_ALARM, TAG_REPORT, TAG_PRINTED, TAG_HOST_LOST };

static const double GRACE = 0.15;                       /* seconds for other ranks to hit the same error */
static const double COLLECTING = 1.5;                   /* seconds until a rank counts as silent */
static const double TURN = 2.5;                         /* seconds until the next rank takes over */
static const double BACKUP_TURN = 2.1, LAST_TURN = 3.2; /* across hosts: seconds after the reports were sent */

static MPI_Comm control;
static int my_rank, rank_count = 1;

static bool has_arrived(int tag, int *from) {
    int arrived = 0;
    MPI_Status status;
    if (rank_count > 1)
        MPI_Iprobe(MPI_ANY_SOURCE, tag, control, &arrived, &status);
    if (arrived && from)
        *from = status.MPI_SOURCE;
    return arrived;
}

static void send_and_forget(const void *data, int nbytes, int to, int tag) {
    MPI_Request request;
    if (MPI_Isend(data, nbytes, MPI_BYTE, to, tag, control, &request) == MPI_SUCCESS)
        MPI_Request_free(&request);
}

/* Messages move only inside MPI calls. */
static void keep_polling(double seconds) {
    for (double end = ddprt_seconds() + seconds; ddprt_seconds() < end; usleep(2000))
        if (has_arrived(TAG_HOST_LOST, NULL) && ddprt_hosts_stop_mpirun())
            _exit(1);
}

/* Open MPI 4 follows an abort with a notice that buries the message. Its setting for that would also hide why MPI
 * could not start, and cannot be changed later through MPI. */
void ddprt_mpi_abort_quietly(int code) {
    usleep(50000); /* for mpirun to pass on what has been written */
    bool *is_quiet = dlsym(RTLD_DEFAULT, "orte_execute_quiet");
    if (is_quiet)
        *is_quiet = true;
    MPI_Abort(MPI_COMM_WORLD, code);
    _exit(code);
}

/* Returns every rank's report, or NULL. It waits up to `seconds` for `expected` of them. */
static ddprt_rank_report *collect_reports(const ddprt_rank_report *mine, int expected, double seconds) {
    ddprt_rank_report *all = calloc(rank_count, sizeof *all);
    if (!all)
        return NULL;
    all[my_rank] = *mine;
    double end = ddprt_seconds() + seconds;
    for (int received = 0, from; received < expected;)
        if (has_arrived(TAG_REPORT, &from))
            received += MPI_Recv(&all[from], sizeof *all, MPI_BYTE, from, TAG_REPORT, control, MPI_STATUS_IGNORE) ==
                        MPI_SUCCESS;
        else if (ddprt_seconds() < end)
            usleep(2000);
        else
            break;
    return all;
}

static bool has_answered_on_host_of(const ddprt_rank_report *all, int rank) {
    for (int other = 0; other < rank_count; other++)
        if (all[other].answered && ddprt_hosts_is_shared(rank, other))
            return true;
    return false;
}

static void tell_those_who_answered(const ddprt_rank_report *all, int tag) {
    for (int rank = 0; rank < rank_count; rank++)
        if (rank != my_rank && all[rank].answered)
            send_and_forget(NULL, 0, rank, tag);
}

/* MPI_Abort would wait for a lost host, so this stops mpirun or its daemon. It returns if an abort is still needed. */
static void end_across_hosts(const ddprt_rank_report *all) {
    bool is_host_lost = false, is_alone = true;
    for (int rank = 0; rank < rank_count; rank++) {
        is_host_lost = is_host_lost || (!all[rank].answered && !has_answered_on_host_of(all, rank));
        is_alone = is_alone && (!all[rank].answered || ddprt_hosts_is_shared(rank, my_rank));
    }
    if (!is_host_lost)
        return;
    keep_polling(GRACE); /* for mpirun to pass on the message */
    tell_those_who_answered(all, TAG_HOST_LOST);
    if (ddprt_hosts_stop_mpirun() || (is_alone && ddprt_hosts_stop_daemon()))
        _exit(1);
    keep_polling(GRACE);
}

_Noreturn static void print_and_abort(const ddprt_rank_report *mine, int expected, double seconds) {
    const ddprt_rank_report *all = collect_reports(mine, expected, seconds);
    int code = ddprt_report_failure(all ? all : mine, all ? rank_count : 1);
    if (rank_count == 1)
        _exit(code);
    bool is_across_hosts = all && ddprt_hosts_first_elsewhere();
    if (is_across_hosts)
        tell_those_who_answered(all, TAG_PRINTED);
    ddprt_pending_abort();
    if (is_across_hosts)
        end_across_hosts(all);
    ddprt_mpi_abort_quietly(code);
}

_Noreturn static void report_across_hosts(const ddprt_rank_report *mine, int backup) {
    double start = ddprt_seconds();
    if (my_rank != backup)
        send_and_forget(mine, sizeof *mine, backup, TAG_REPORT);
    if (my_rank == 0)
        print_and_abort(mine, rank_count - 1, COLLECTING);
    send_and_forget(mine, sizeof *mine, 0, TAG_REPORT);
    keep_polling(BACKUP_TURN);
    if (my_rank == backup && !has_arrived(TAG_PRINTED, NULL))
        print_and_abort(mine, rank_count - 1, 0);
    keep_polling(start + LAST_TURN - ddprt_seconds());
    if (has_arrived(TAG_PRINTED, NULL)) { /* another rank has printed the message, and is ending the job */
        keep_polling(2 * GRACE);
        if (has_arrived(TAG_HOST_LOST, NULL))
            ddprt_hosts_stop_daemon();
        _exit(1);
    }
    char cause[256];
    snprintf(cause, sizeof cause, "rank %d on %s gives up: it has no answer from %s or from %s", my_rank,
             ddprt_job_host_of(my_rank), ddprt_job_host_of(0), ddprt_job_host_of(backup));
    bool has_error = mine->trouble == DDPRT_TROUBLE_ERROR;
    int code = ddprt_status_note_failure(has_error ? DDPRT_FAILURE_ERROR : DDPRT_FAILURE_FAULT, 1);
    if (!ddprt_hosts_is_shared(my_rank, my_rank - 1))
        ddprt_report_cause(has_error ? mine->text : cause, NULL, 0);
    ddprt_pending_abort();
    usleep((useconds_t)(GRACE * 1e6));
    if (!ddprt_hosts_stop_mpirun())
        ddprt_hosts_stop_daemon();
    _exit(code);
}

void ddprt_failure_end_job(bool raise_alarm, ddprt_rank_report (*make_report)(void)) {
    alarm(20); /* in case MPI itself is stuck */
    for (int rank = 0; raise_alarm && rank < rank_count; rank++)
        if (rank != my_rank)
            send_and_forget(NULL, 0, rank, TAG_ALARM);
    if (rank_count > 1)
        keep_polling(GRACE);
    ddprt_rank_report mine = make_report();
    /* On a busy host, a rank that is still running may need longer to hit the same error. */
    for (int extra = 0; extra < 2 && rank_count > 1 && !mine.trouble && !mine.is_waiting; extra++) {
        keep_polling(GRACE);
        mine = make_report();
    }
    if (ddprt_hosts_first_elsewhere())
        report_across_hosts(&mine, ddprt_hosts_first_elsewhere());
    for (int earlier = 0; earlier != my_rank; earlier++) {
        send_and_forget(&mine, sizeof mine, earlier, TAG_REPORT);
        keep_polling(TURN);
    }
    print_and_abort(&mine, rank_count - my_rank - 1, COLLECTING); /* no lower rank has answered */
}

bool ddprt_failure_has_alarm(void) {
    return has_arrived(TAG_ALARM, NULL);
}

ddprt_status ddprt_failure_prepare(MPI_Comm own_communicator, int rank, int size) {
    control = own_communicator;
    my_rank = rank;
    rank_count = size;
    return size > 1 ? ddprt_hosts_learn(control, rank, size) : DDPRT_OK;
}

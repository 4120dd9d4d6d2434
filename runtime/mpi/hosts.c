/* Which host each rank is on, learnt at the start because a host that is cut off cannot be asked. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mpi/job.h"
#include "mpi/transport.h"

static char (*names)[HOST_NAME_MAX + 1];
static int *first_on_host; /* for each rank, the first that shares its host */
static int first_elsewhere;
static int allows_shared_memory; /* every rank does */

ddprt_status ddprt_hosts_learn(MPI_Comm comm, int rank, int size) {
    names = calloc(size, sizeof *names);
    DDPRT_TRY(ddprt_expect_memory(names));
    gethostname(names[rank], sizeof *names);
    DDPRT_MPI(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, names, sizeof *names, MPI_BYTE, comm));
    allows_shared_memory = ddprt_shared_is_allowed();
    DDPRT_MPI(MPI_Allreduce(MPI_IN_PLACE, &allows_shared_memory, 1, MPI_INT, MPI_LAND, comm));
    first_on_host = calloc(size, sizeof *first_on_host);
    DDPRT_TRY(ddprt_expect_memory(first_on_host));
    for (int other = 1; other < size; other++) {
        while (!ddprt_hosts_is_shared(first_on_host[other], other))
            first_on_host[other]++;
        if (first_on_host[other] && !first_elsewhere)
            first_elsewhere = other;
    }
    return DDPRT_OK;
}

static ddprt_status find_members(int *members, MPI_Comm comm, int size) {
    MPI_Group group, world;
    DDPRT_MPI(MPI_Comm_group(comm, &group));
    DDPRT_MPI(MPI_Comm_group(MPI_COMM_WORLD, &world));
    for (int rank = 0; rank < size; rank++)
        DDPRT_MPI(MPI_Group_translate_ranks(group, 1, &rank, world, &members[rank]));
    DDPRT_MPI(MPI_Group_free(&group));
    DDPRT_MPI(MPI_Group_free(&world));
    return DDPRT_OK;
}

static ddprt_status split_by_host(ddprt_mpi_context *context) {
    const ddprt_placement *placement = context->placement;
    context->host = context->across = context->comm;
    context->is_near = placement->host_count == 1 && allows_shared_memory;
    if (ddprt_placement_is_flat(placement))
        return DDPRT_OK;
    int rank, number;
    DDPRT_MPI(MPI_Comm_rank(context->comm, &rank));
    int host = placement->host_of[rank];
    DDPRT_MPI(MPI_Comm_split(context->comm, host, rank, &context->host));
    DDPRT_MPI(MPI_Comm_rank(context->host, &number));
    DDPRT_MPI(
        MPI_Comm_split(context->comm, number < placement->fewest ? number : MPI_UNDEFINED, host, &context->across));
    return DDPRT_OK;
}

ddprt_status ddprt_mpi_place(ddprt_mpi_context *context) {
    int size;
    DDPRT_MPI(MPI_Comm_size(context->comm, &size));
    int *members = malloc(size * sizeof *members);
    DDPRT_TRY(ddprt_expect_memory(members));
    ddprt_status status = find_members(members, context->comm, size);
    if (status == DDPRT_OK)
        status = ddprt_placement_new(&context->placement, first_on_host, members, size);
    free(members);
    return status == DDPRT_OK ? split_by_host(context) : status;
}

const char *ddprt_job_host_of(int rank) {
    return first_elsewhere ? names[rank] : "";
}

bool ddprt_hosts_is_shared(int rank, int other) {
    return strcmp(names[rank], names[other]) == 0;
}

int ddprt_hosts_first_elsewhere(void) {
    return first_elsewhere;
}

/* `programs` ends with NULL. */
static bool runs_one_of(pid_t pid, const char *const *programs) {
    char path[32], name[32] = "";
    snprintf(path, sizeof path, "/proc/%ld/comm", (long)pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool is_read = fscanf(file, "%31[^.\n]", name) == 1; /* Debian also has mpirun.openmpi */
    fclose(file);
    while (*programs && strcmp(*programs, name) != 0)
        programs++;
    return is_read && *programs;
}

bool ddprt_hosts_stop_daemon(void) {
    pid_t parent = ddprt_rank_starter();
    return runs_one_of(parent, (const char *[]){"orted", "prted", NULL}) && kill(parent, SIGTERM) == 0;
}

bool ddprt_hosts_stop_mpirun(void) {
    pid_t parent = ddprt_rank_starter();
    if (!runs_one_of(parent, (const char *[]){"mpirun", "mpiexec", "orterun", "prterun", "prte", NULL}))
        return false;
    /* The first signal makes mpirun wait for every host. Only a later one makes it exit. */
    signal(SIGTERM, SIG_IGN);
    for (int sent = 0; sent < 10 && ddprt_rank_starter() == parent; sent++) {
        kill(parent, SIGTERM);
        usleep(50000);
    }
    ddprt_remove_mpirun_files(parent);
    return true;
}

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
static int first_elsewhere;

ddprt_status ddprt_hosts_learn(MPI_Comm comm, int rank, int size) {
    names = calloc(size, sizeof *names);
    DDPRT_TRY(ddprt_expect_memory(names));
    gethostname(names[rank], sizeof *names);
    DDPRT_MPI(MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, names, sizeof *names, MPI_BYTE, comm));
    for (int other = 1; other < size && !first_elsewhere; other++)
        if (!ddprt_hosts_is_shared(0, other))
            first_elsewhere = other;
    return DDPRT_OK;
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

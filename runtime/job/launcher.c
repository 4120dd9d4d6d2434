#include "job/launcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "error.h"
#include "internal/job.h"

static const struct {
    const char *size, *rank, *name;
} UNSUPPORTED[] = {
    {"WORLD_SIZE", "RANK", "torchrun or a launcher like it"},
    {"HOROVOD_SIZE", "HOROVOD_RANK", "horovodrun"},
    {"PMI_SIZE", "PMI_RANK", "the mpiexec of another MPI than Open MPI"},
    {"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MVAPICH's launcher"},
    {"PALS_LOCAL_SIZE", "PALS_RANKID", "Cray's mpiexec"},
};

static int number_from(const char *variable) {
    const char *value = getenv(variable);
    return value ? (int)strtol(value, NULL, 10) : 0;
}

/* Whether this is a command typed into `srun --pty bash`, or into salloc's shell. An srun in that shell hands
 * SLURM_PTY_PORT on to its own tasks, but they have no terminal. */
static bool is_in_slurm_shell(void) {
    int task = number_from("SLURM_TASK_PID");
    if (!getenv("SLURM_PTY_PORT") || task == getpid() || number_from("SLURM_PROCID") > 0)
        return false;
    char path[32], input[sizeof "/dev/pts"] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/0", task);
    return readlink(path, input, sizeof input - 1) < 0 || strcmp(input, "/dev/pts") == 0;
}

/* Slurm describes every step as it would one of MPI ranks. Open MPI believes it, and aborts. */
static bool is_alone_in_slurm_step(void) {
    return number_from("SLURM_STEP_NUM_TASKS") == 1 || is_in_slurm_shell();
}

int ddprt_launcher_size(void) {
    int size = number_from("OMPI_COMM_WORLD_SIZE");
    return size || is_alone_in_slurm_step() ? size : number_from("SLURM_STEP_NUM_TASKS");
}

int ddprt_launcher_rank(void) {
    return number_from("OMPI_COMM_WORLD_RANK");
}

bool ddprt_job_is_launched(void) {
    return ddprt_launcher_size() > 0 || (getenv("PMIX_RANK") && !is_alone_in_slurm_step());
}

ddprt_status ddprt_launcher_expect_supported(void) {
    for (size_t i = 0; i < sizeof UNSUPPORTED / sizeof *UNSUPPORTED; i++) {
        const char *variable = UNSUPPORTED[i].size;
        int size = number_from(variable);
        /* srun --mpi=pmi2 sets it in a shell too. */
        bool is_slurms = strcmp(variable, "PMI_SIZE") == 0 && is_in_slurm_shell();
        if (size > 1 && getenv(UNSUPPORTED[i].rank) && !is_slurms)
            return ddprt_fail(DDPRT_ECOMM,
                              "%s started this process (%s is %d), and each of its processes would train alone. Run "
                              "ddprt once, with -n %d, or under Open MPI's mpirun or srun. If this process is meant "
                              "to run alone, unset %s",
                              UNSUPPORTED[i].name, variable, size, size, variable);
    }
    return DDPRT_OK;
}

bool ddprt_job_is_in_allocation(void) {
    return getenv("SLURM_JOB_ID") || getenv("PBS_JOBID") || getenv("LSB_JOBID");
}

void ddprt_launcher_leave_step(void) {
    const char *variables[] = {"PMIX_RANK", "PMIX_NAMESPACE", "PMI_RANK", "PMI_SIZE", "PMI_FD"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++)
        unsetenv(variables[i]);
}

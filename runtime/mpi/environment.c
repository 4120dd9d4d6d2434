/* What started this process, as far as its environment tells. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "mpi/job.h"
#include "mpi/remove_tree.h"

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
 * SLURM_PTY_PORT on to its own tasks too, so a shell is told from those by having a terminal. */
static bool is_in_slurm_shell(void) {
    int task = number_from("SLURM_TASK_PID");
    if (!getenv("SLURM_PTY_PORT") || task == getpid() || number_from("SLURM_PROCID") > 0)
        return false;
    char path[32], input[sizeof "/dev/pts"] = "";
    snprintf(path, sizeof path, "/proc/%d/fd/0", task);
    return readlink(path, input, sizeof input - 1) < 0 || strcmp(input, "/dev/pts") == 0;
}

/* Slurm describes every step as it would one of MPI ranks. Open MPI would believe it, and abort. */
static bool is_alone_in_slurm_step(void) {
    return number_from("SLURM_STEP_NUM_TASKS") == 1 || is_in_slurm_shell();
}

int ddprt_launcher_size(void) {
    int size = number_from("OMPI_COMM_WORLD_SIZE");
    return size || is_alone_in_slurm_step() ? size : number_from("SLURM_STEP_NUM_TASKS");
}

bool ddprt_job_is_launched(void) {
    return ddprt_launcher_size() > 0 || (getenv("PMIX_RANK") && !is_alone_in_slurm_step());
}

ddprt_status ddprt_job_expect_supported_launcher(void) {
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

int ddprt_job_terminal_columns(void) {
    if (getenv("DDPRT_TERMINAL_COLUMNS")) /* from the launcher: a rank's own stderr is a pipe */
        return number_from("DDPRT_TERMINAL_COLUMNS");
    const char *kind = getenv("TERM");
    struct winsize size;
    if ((kind && strcmp(kind, "dumb") == 0) || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0)
        return 0;
    return size.ws_col ? size.ws_col : 80;
}

void ddprt_remove_mpirun_files(pid_t mpirun) {
    const char *session = getenv("OMPI_MCA_orte_jobfam_session_dir"), *name = session ? strrchr(session, '/') : NULL;
    char line[PATH_MAX + 128];
    snprintf(line, sizeof line, "/pid.%ld", (long)mpirun);
    if (name && strcmp(name, line) == 0)
        ddprt_remove_tree(session);
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && fgets(line, sizeof line, maps)) {
        line[strcspn(line, "\n")] = '\0';
        if (strstr(line, " /dev/shm/vader_segment.") || strstr(line, " /dev/shm/sm_segment."))
            unlink(strchr(line, '/'));
    }
    if (maps)
        fclose(maps);
}

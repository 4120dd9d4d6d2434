/* Starting local ranks through mpirun. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "comm/logbook.h"
#include "comm/relay.h"
#include "error.h"

static volatile sig_atomic_t mpirun_pid, stopped_by;

int ddprt_job_terminal_columns(void) {
    const char *told = getenv("DDPRT_TERMINAL_COLUMNS"); /* a rank's own stderr is a pipe to mpirun */
    if (told)
        return (int)strtol(told, NULL, 10);
    const char *kind = getenv("TERM");
    struct winsize size;
    if ((kind && strcmp(kind, "dumb") == 0) || ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0)
        return 0;
    return size.ws_col ? size.ws_col : 80;
}

/* Defaults, which the user's own settings override. */
static void set_environment(int columns) {
    char number[16];
    snprintf(number, sizeof number, "%d", columns);
    setenv("DDPRT_TERMINAL_COLUMNS", number, 1);
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 1);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 1);
    setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", 0);
    if (getenv("SLURM_JOB_ID") || getenv("PBS_JOBID") || getenv("LSB_JOBID"))
        return; /* in an allocation, mpirun may use other hosts */
    /* Looking for networks takes longer than the rest of the start, and containers forbid the single-copy calls. */
    setenv("OMPI_MCA_pml", "ob1", 0);
    setenv("OMPI_MCA_btl", "self,vader", 0);
    setenv("OMPI_MCA_osc", "sm", 0);
    setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", 0);
    setenv("OMPI_MCA_plm_rsh_agent", "", 0); /* or mpirun refuses to start where there is no ssh */
}

_Noreturn static void become_mpirun(int ranks, const char *const *argv, int errors) {
    size_t count = 0;
    while (argv[count])
        count++;
    char number[16];
    snprintf(number, sizeof number, "%d", ranks);
    const char *start[] = {"mpirun", "--oversubscribe", "--bind-to", "none", "-n", number};
    const char **command = calloc(count + 1 + sizeof start / sizeof *start, sizeof *command);
    set_environment(ddprt_job_terminal_columns());
    /* In a group of its own it gets Ctrl-C only from us: a second copy would make it leave its ranks behind. */
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    signal(SIGTTOU, SIG_IGN);
    dup2(errors, STDERR_FILENO);
    if (command) {
        memcpy((void *)command, (const void *)start, sizeof start);
        memcpy((void *)(command + sizeof start / sizeof *start), (const void *)argv, count * sizeof *argv);
        execvp(command[0], (char *const *)command);
    }
    fprintf(stderr, "ddprt: error: cannot run mpirun (%s): install Open MPI, which is the package openmpi-bin\n",
            strerror(errno));
    _exit(1);
}

static void pass_on_signal(int number) {
    if (!stopped_by)
        kill(mpirun_pid, SIGTERM);
    stopped_by = number;
}

ddprt_status ddprt_job_launch(int *exit_code, int ranks, const char *const *argv) {
    int errors[2], status;
    if (ranks < 1)
        return ddprt_fail(DDPRT_EINVAL, "a job needs at least one rank, not %d", ranks);
    fflush(NULL);
    if (pipe2(errors, O_CLOEXEC) != 0)
        return ddprt_fail(DDPRT_ECOMM, "cannot start mpirun: %s", strerror(errno));
    ddprt_logbook_create(ranks);
    mpirun_pid = fork();
    if (mpirun_pid == 0)
        become_mpirun(ranks, argv, errors[1]);
    close(errors[1]);
    if (mpirun_pid < 0) {
        close(errors[0]);
        return ddprt_fail(DDPRT_ECOMM, "cannot start mpirun: %s", strerror(errno));
    }
    const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction before[3], forward = {.sa_handler = pass_on_signal, .sa_flags = SA_RESTART};
    for (int i = 0; i < 3; i++)
        if (sigaction(signals[i], NULL, &before[i]) == 0 && before[i].sa_handler != SIG_IGN) /* as under nohup */
            sigaction(signals[i], &forward, NULL);
    ddprt_relay_errors(errors[0], ranks, &stopped_by);
    close(errors[0]);
    pid_t waited = waitpid(mpirun_pid, &status, 0);
    for (int i = 0; i < 3; i++)
        sigaction(signals[i], &before[i], NULL);
    if (waited < 0)
        return ddprt_fail(DDPRT_ECOMM, "lost track of mpirun: %s", strerror(errno));
    *exit_code = stopped_by ? 128 + stopped_by : WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return DDPRT_OK;
}

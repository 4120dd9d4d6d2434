/* Starting local ranks through mpirun. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "error.h"
#include "internal/job.h"
#include "job/janitor.h"
#include "job/launcher.h"
#include "job/logbook.h"
#include "job/supervisor.h"

static bool ended_by_fault;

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

static void keep_files_in(const char *folder) {
    const char *settings[] = {"OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory",
                              "OMPI_MCA_osc_sm_backing_directory", "PRTE_MCA_prte_tmpdir_base"};
    for (size_t i = 0; *folder && i < sizeof settings / sizeof *settings; i++)
        setenv(settings[i], folder, 0);
}

/* Defaults, which the user's own settings override. */
static void set_environment(int columns) {
    char number[16];
    snprintf(number, sizeof number, "%d", columns);
    setenv("DDPRT_TERMINAL_COLUMNS", number, 1);
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 1);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 1);
    setenv("OMPI_MCA_odls_base_sigkill_timeout", "0", 0);
    if (ddprt_job_is_in_allocation())
        return;
    /* Looking for networks takes longer than the rest of the start, and containers forbid the single-copy calls. */
    setenv("OMPI_MCA_pml", "ob1", 0);
    setenv("OMPI_MCA_btl", "self,vader", 0);
    setenv("OMPI_MCA_osc", "sm", 0);
    setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", 0);
    setenv("OMPI_MCA_plm_rsh_agent", "", 0); /* or mpirun refuses to start where there is no ssh */
}

_Noreturn static void become_mpirun(int ranks, const char *const *argv, int output, int errors, const char *folder) {
    size_t count = 0;
    while (argv[count])
        count++;
    char number[16];
    snprintf(number, sizeof number, "%d", ranks);
    const char *start[] = {"mpirun", "--oversubscribe", "--bind-to", "none", "-n", number};
    const char **command = calloc(count + 1 + sizeof start / sizeof *start, sizeof *command);
    set_environment(ddprt_job_terminal_columns());
    keep_files_in(folder);
    ddprt_launcher_leave_step();
    /* In a group of its own it gets Ctrl-C only from us: a second copy would make it leave its ranks behind. */
    setpgid(0, 0);
    ddprt_supervisor_release_signals();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    signal(SIGTTOU, SIG_IGN);
    /* It would read all of stdin, whether or not the script wants any. Rank 0 opens ours for itself. */
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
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

static ddprt_status run_mpirun(int *exit_code, ddprt_janitor *janitor, const char *const *argv) {
    int output[2] = {-1, -1}, errors[2] = {-1, -1};
    ddprt_supervisor_catch_signals(janitor->ranks);
    pid_t mpirun = pipe2(output, O_CLOEXEC) == 0 && pipe2(errors, O_CLOEXEC) == 0 ? fork() : -1;
    if (mpirun == 0)
        become_mpirun(janitor->ranks, argv, output[1], errors[1], janitor->folder);
    ddprt_status status = mpirun < 0 ? ddprt_fail(DDPRT_ECOMM, "cannot start mpirun: %s", strerror(errno)) : DDPRT_OK;
    close(output[1]);
    close(errors[1]);
    if (status == DDPRT_OK) {
        ddprt_janitor_start(janitor, mpirun);
        status = ddprt_supervise(exit_code, &ended_by_fault, mpirun, output[0], errors[0]);
    }
    close(output[0]);
    close(errors[0]);
    ddprt_supervisor_release_signals();
    return status;
}

ddprt_status ddprt_job_launch(int *exit_code, int ranks, const char *const *argv) {
    if (ranks < 1)
        return ddprt_fail(DDPRT_EINVAL, "a job needs at least one rank, not %d", ranks);
    DDPRT_TRY(ddprt_launcher_expect_supported());
    fflush(NULL);
    ended_by_fault = false;
    DDPRT_TRY(ddprt_logbook_create(ranks));
    ddprt_janitor janitor = {.ranks = ranks};
    if (!ddprt_job_is_in_allocation())
        ddprt_janitor_make_folder(&janitor);
    ddprt_status status = run_mpirun(exit_code, &janitor, argv);
    ddprt_janitor_finish(&janitor);
    ddprt_logbook_destroy();
    return status;
}

bool ddprt_job_ended_by_fault(void) {
    return ended_by_fault;
}

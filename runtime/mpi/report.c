/* The one message that a failed job prints. Ranks that say the same thing share a line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mpi/job.h"

enum { MOST_LINES = 16 };

/* Silent ranks get a line for each host. */
static bool agree(const ddprt_rank_report *all, int a, int b) {
    if (!all[a].answered && strcmp(ddprt_job_host_of(a), ddprt_job_host_of(b)) != 0)
        return false;
    return all[a].answered == all[b].answered && strcmp(all[a].text, all[b].text) == 0;
}

static bool is_first_to_say_it(const ddprt_rank_report *all, int rank) {
    for (int earlier = 0; earlier < rank; earlier++)
        if (agree(all, earlier, rank))
            return false;
    return true;
}

/* "rank 1", or "ranks 0, 2-5" */
static void print_ranks(FILE *out, const ddprt_rank_report *all, int size, int first) {
    int count = 0;
    for (int rank = first; rank < size; rank++)
        count += agree(all, first, rank);
    fputs(count == 1 ? "rank " : "ranks ", out);
    for (int rank = first; rank < size; rank++) {
        if (!agree(all, first, rank))
            continue;
        int begin = rank;
        while (rank + 1 < size && agree(all, first, rank + 1))
            rank++;
        fprintf(out, "%s%d", begin == first ? "" : ", ", begin);
        if (rank > begin)
            fprintf(out, "-%d", rank);
    }
}

/* With no cause, the ranks' own errors are the message, and what the others were doing is left out. */
static void print_failure(FILE *out, const char *cause, const ddprt_rank_report *all, int size) {
    fprintf(out, "%sddprt: error: ", ddprt_job_terminal_columns() ? "\r\033[K" : ""); /* over the progress bar */
    if (cause)
        fprintf(out, "%s\n", cause);
    /* Silent, busy and waiting ranks each get their own lines, so that the many who wait cannot hide the cause. */
    int lines_of_kind[3] = {0}, lines = 0, left_out = 0;
    for (int rank = 0; rank < size; rank++) {
        if ((!cause && all[rank].trouble != DDPRT_TROUBLE_ERROR) || !is_first_to_say_it(all, rank))
            continue;
        if (lines_of_kind[all[rank].answered + all[rank].is_waiting]++ >= MOST_LINES) {
            left_out++;
            continue;
        }
        fputs(!cause && lines == 0 ? "" : "  ", out);
        print_ranks(out, all, size, rank);
        if (!all[rank].answered && *ddprt_job_host_of(rank))
            fprintf(out, " on %s", ddprt_job_host_of(rank));
        fprintf(out, ": %s\n", all[rank].answered ? all[rank].text : "does not answer; it is stopped, or cut off");
        lines++;
    }
    if (left_out)
        fprintf(out, "  (and %d more such line%s)\n", left_out, left_out == 1 ? "" : "s");
}

void ddprt_report_cause(const char *cause, const ddprt_rank_report *reports, int size) {
    /* The message is one write that avoids stdio, because the stuck thread may hold its lock. */
    char *text = NULL;
    size_t nbytes = 0;
    FILE *out = open_memstream(&text, &nbytes);
    print_failure(out ? out : stderr, cause, reports, size);
    if (out && fclose(out) == 0 && write(STDERR_FILENO, text, nbytes) < 0)
        perror("ddprt");
    free(text);
}

int ddprt_report_failure(const ddprt_rank_report *reports, int size) {
    const ddprt_rank_report *worst = reports;
    for (int rank = 0; rank < size; rank++)
        worst = reports[rank].trouble > worst->trouble ? &reports[rank] : worst;
    char stalled[96], ignored[160];
    snprintf(ignored, sizeof ignored, "signal %d (%s) ends the job unsaved, since it made no progress for %g seconds",
             worst->signal, strsignal(worst->signal), worst->timeout);
    snprintf(stalled, sizeof stalled, "no progress for %g seconds (the limit is --timeout)", worst->timeout);
    const char *causes[] = {[DDPRT_TROUBLE_NONE] = "a rank raised the alarm and then fell silent",
                            [DDPRT_TROUBLE_TIMEOUT] = stalled,
                            [DDPRT_TROUBLE_SIGNAL] = ignored,
                            [DDPRT_TROUBLE_MISMATCH] = DDPRT_MISMATCH,
                            [DDPRT_TROUBLE_ERROR] = NULL};
    bool is_fault = worst->trouble == DDPRT_TROUBLE_NONE || worst->trouble == DDPRT_TROUBLE_TIMEOUT;
    int code = ddprt_status_note_failure(is_fault ? DDPRT_FAILURE_FAULT : DDPRT_FAILURE_ERROR,
                                         worst->trouble == DDPRT_TROUBLE_SIGNAL ? 128 + worst->signal : 1);
    ddprt_report_cause(causes[worst->trouble], reports, size);
    return code;
}

void ddprt_job_report_cause(const char *cause, const char *const *sites, int ranks) {
    ddprt_rank_report *all = calloc(ranks + 1, sizeof *all);
    for (int rank = 0; all && rank < ranks; rank++) {
        all[rank].answered = true;
        snprintf(all[rank].text, sizeof all->text, "%s%s",
                 *sites[rank] ? "the last collective was at " : "no collective seen", sites[rank]);
    }
    ddprt_report_cause(cause, all, all ? ranks : 0);
    free(all);
}

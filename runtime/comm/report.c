/* The one message that a failed job prints. Ranks that say the same thing share a line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/watchdog.h"

enum { MOST_LINES = 16 };

static bool agree(const ddprt_testimony *a, const ddprt_testimony *b) {
    return a->answered == b->answered && strcmp(a->text, b->text) == 0;
}

static bool is_first_to_say_it(const ddprt_testimony *all, int rank) {
    for (int earlier = 0; earlier < rank; earlier++)
        if (agree(&all[earlier], &all[rank]))
            return false;
    return true;
}

/* "rank 1", or "ranks 0, 2-5" */
static void print_ranks(FILE *out, const ddprt_testimony *all, int size, int first) {
    int count = 0;
    for (int rank = first; rank < size; rank++)
        count += agree(&all[first], &all[rank]);
    fputs(count == 1 ? "rank " : "ranks ", out);
    for (int rank = first; rank < size; rank++) {
        if (!agree(&all[first], &all[rank]))
            continue;
        int begin = rank;
        while (rank + 1 < size && agree(&all[first], &all[rank + 1]))
            rank++;
        fprintf(out, "%s%d", begin == first ? "" : ", ", begin);
        if (rank > begin)
            fprintf(out, "-%d", rank);
    }
}

static void print_failure(FILE *out, const ddprt_testimony *all, int size) {
    const ddprt_testimony *worst = all;
    for (int rank = 0; rank < size; rank++)
        worst = all[rank].trouble > worst->trouble ? &all[rank] : worst;
    bool errors_only = worst->trouble == DDPRT_TROUBLE_ERROR;
    fprintf(out, "%sddprt: error: ", ddprt_job_terminal_columns() ? "\r\033[K" : ""); /* over the progress bar */
    if (worst->trouble == DDPRT_TROUBLE_MISMATCH)
        fputs("the ranks disagree about a collective; all must make the same calls in the same order\n", out);
    else if (worst->trouble == DDPRT_TROUBLE_TIMEOUT)
        fprintf(out, "no progress for %g seconds (the limit is --timeout)\n", worst->timeout);
    else if (!errors_only)
        fputs("a rank raised the alarm and then fell silent\n", out);
    for (int rank = 0, lines = 0; rank < size && lines < MOST_LINES; rank++) {
        if ((errors_only && all[rank].trouble != DDPRT_TROUBLE_ERROR) || !is_first_to_say_it(all, rank))
            continue;
        fputs(errors_only && lines == 0 ? "" : "  ", out);
        print_ranks(out, all, size, rank);
        fprintf(out, ": %s\n", all[rank].answered ? all[rank].text : "does not answer; it is stopped, or cut off");
        lines++;
    }
}

void ddprt_report_failure(const ddprt_testimony *testimonies, int size) {
    /* One write, past stdio, whose lock the stuck thread may hold. */
    char *text = NULL;
    size_t nbytes = 0;
    FILE *out = open_memstream(&text, &nbytes);
    print_failure(out ? out : stderr, testimonies, size);
    if (out && fclose(out) == 0 && write(STDERR_FILENO, text, nbytes) < 0)
        perror("ddprt");
    free(text);
}

#include "comm/relay.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "comm/logbook.h"
#include "comm/watchdog.h"

#define RULE "--------------------------------------------------------------------------\n"

static char *earlier_of(char *a, char *b) {
    return !a || (b && b < a) ? b : a;
}

/* One of Open MPI's boxed notices, a line of its log, which starts "[host:pid]", or one of libevent's. */
static char *find_any_notice(char *text) {
    char host[64] = "", prefix[sizeof host + 2];
    gethostname(host, sizeof host - 1);
    snprintf(prefix, sizeof prefix, "[%.*s:", (int)strcspn(host, "."), host);
    return earlier_of(strstr(text, RULE), earlier_of(strstr(text, prefix), strstr(text, "[warn] ")));
}

static char *find_notice_of_death(char *text) {
    return earlier_of(strstr(text, RULE "Primary job"),
                      earlier_of(strstr(text, RULE "mpirun noticed"), strstr(text, RULE "prterun noticed")));
}

static long number_after(const char *text, const char *words) {
    const char *found = strstr(text, words);
    return found ? strtol(found + strlen(words), NULL, 10) : -1;
}

static void report_with_last_lines(const char *cause, int ranks) {
    ddprt_testimony *all = calloc(ranks, sizeof *all);
    for (int rank = 0; all && rank < ranks; rank++) {
        const char *site = ddprt_logbook_read(rank);
        all[rank].answered = true;
        snprintf(all[rank].text, sizeof all->text, "%s%s", *site ? "the last collective was at " : "no collective seen",
                 site);
    }
    ddprt_report_cause(cause, all, all ? ranks : 0);
    free(all);
}

static void explain(const char *notices, int ranks, int stopped_by) {
    long rank = number_after(notices, "noticed that process rank "), signal = number_after(notices, "on signal ");
    char cause[160];
    if (stopped_by)
        snprintf(cause, sizeof cause, "the job was stopped by signal %d (%s)", stopped_by, strsignal(stopped_by));
    else if (rank >= 0 && signal > 0)
        snprintf(cause, sizeof cause, "rank %ld was killed by signal %ld (%s)%s", rank, signal, strsignal((int)signal),
                 signal == SIGKILL ? ", which is also how Linux ends a process when memory runs out" : "");
    else {
        fputs(notices, stderr);
        return;
    }
    report_with_last_lines(cause, ranks);
}

void ddprt_relay_errors(int errors, int ranks, const volatile sig_atomic_t *stopped_by) {
    char text[1 << 16], notices[1 << 13] = "";
    bool is_explained = false;
    for (ssize_t got; (got = read(errors, text, sizeof text - 1)) != 0;) {
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            break;
        text[got] = '\0';
        char *message = *notices ? NULL : memmem(text, got, "ddprt: error: ", 14);
        char *notice = *notices                      ? text
                       : is_explained || *stopped_by ? find_any_notice(message ? message : text)
                       : message                     ? find_any_notice(message)
                                                     : find_notice_of_death(text);
        is_explained = is_explained || message;
        fwrite(text, 1, notice ? notice - text : got, stderr);
        size_t kept = strlen(notices);
        snprintf(notices + kept, sizeof notices - kept, "%.*s", (int)(sizeof notices - kept - 1), notice ? notice : "");
    }
    if (!is_explained)
        explain(notices, ranks, *stopped_by);
}

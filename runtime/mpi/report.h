/* The one message that a failed job prints. Ranks that say the same thing share a line. */
#pragma once

#include <ddprt.h>

/* In order of how well each explains a failure. */
typedef enum {
    DDPRT_TROUBLE_NONE,
    DDPRT_TROUBLE_TIMEOUT,
    DDPRT_TROUBLE_SIGNAL,
    DDPRT_TROUBLE_MISMATCH,
    DDPRT_TROUBLE_ERROR
} ddprt_trouble;

typedef struct {
    bool answered, is_waiting; /* a rank that waits for the others is not the cause */
    ddprt_trouble trouble;
    int signal;      /* that it has failed to act on */
    double timeout;  /* the limit that it has run into */
    char text[4000]; /* the error, or else what the rank is doing */
} ddprt_rank_report;

#define DDPRT_REPORT_START "ddprt: error: "

/* Prints what went wrong, given every rank's report. Returns the job's exit code. */
int ddprt_report_failure(const ddprt_rank_report *reports, int size);
/* The same, where the cause is known from elsewhere. */
void ddprt_report_cause(const char *cause, const ddprt_rank_report *reports, int size);

/* Memory that the launcher shares with the ranks on its host. Each rank leaves there the line of its last collective,
 * for when it is given no time to speak, and the launcher leaves the signal that asks them to stop. */
#ifndef DDPRT_LOGBOOK_H
#define DDPRT_LOGBOOK_H

#include <sys/types.h>

#include "comm/work.h"

typedef enum { DDPRT_RANK_UNSEEN, DDPRT_RANK_STARTED, DDPRT_RANK_JOINED, DDPRT_RANK_LEFT } ddprt_rank_stage;

typedef struct {
    _Alignas(64) _Atomic ddprt_rank_stage stage;
    _Atomic pid_t pid;
    atomic_bool catches_signals, has_sigterm, is_suspended;
    atomic_int signal, exit_code;
    off_t stdin_offset; /* how much of its stdin the launcher had behind it, if that is a file */
    char site[DDPRT_SITE_NBYTES];
} ddprt_logbook_entry;

/* For the launcher. Processes that it then starts find the book through their environment. */
ddprt_status ddprt_logbook_create(int ranks);
void ddprt_logbook_destroy(void);
ddprt_logbook_entry *ddprt_logbook_of(int rank);
/* Notes a signal that asks the rank to stop. Safe in a handler. */
void ddprt_logbook_note_signal(ddprt_logbook_entry *entry, int number);
/* Unlike a process id, this cannot be fooled by a zombie or by a new process of the same number. */
bool ddprt_logbook_is_alive(int rank);

/* For a rank. Without a launcher on this host, its entry is one that nobody else reads. */
void ddprt_logbook_open(int rank, int ranks);
bool ddprt_logbook_is_shared(void);
ddprt_logbook_entry *ddprt_logbook_own(void);

#endif

/* The launcher's table of its ranks, in memory that it shares with those on its host.
 *
 *   launcher --- mpirun --- a parent for each rank --- the rank
 *            `-- a cleanup process
 *
 * mpirun tells how a rank ended only in English. So each rank forks at its start, and the parent waits for it and
 * writes the cause in the table. */
#pragma once

#include <limits.h>

#include "mpi/rank_status.h"

typedef struct {
    _Alignas(64) ddprt_rank_status status;
    _Atomic pid_t group; /* of the parent, the rank and what it starts; 0 before the start and after a good end */
    atomic_bool is_local, is_stopped;
    int wait_status;
} ddprt_rank_entry;

typedef struct {
    int count;
    int output, errors;      /* the launcher's descriptors of the pipes that the ranks write to */
    off_t stdin_offset;      /* how far the launcher's stdin had been read, if it is a file */
    char folder[PATH_MAX];   /* for Open MPI's files; empty if there is none */
    atomic_int first_failed; /* the first rank that ended badly before any rank had said why, or -1 */
    atomic_bool is_suspended, is_message_claimed;
    ddprt_rank_entry entries[];
} ddprt_ranks;

/* ---- For the launcher ---- */

/* Makes the table, which ranks then find through the environment. It lasts until the next call. NULL sets errno. */
ddprt_ranks *ddprt_ranks_create(int count, bool needs_folder);
/* Kills the ranks that are left, with all that they started, and removes the folder. If the launcher is killed first,
 * the cleanup process does that. */
void ddprt_ranks_clean_up(void);
/* The worst failure that a rank on this host has printed a message for. */
ddprt_failure ddprt_ranks_reported_failure(void);

/* ---- For a rank ---- */

/* Forks, if our launcher started this process on its own host. Only the child returns. */
void ddprt_rank_fork(void);
/* For an error that all ranks may meet and that they cannot discuss: whether this rank is the one to print it. */
bool ddprt_rank_claim_message(void);

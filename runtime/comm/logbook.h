/* Memory in which each rank leaves the line of its last collective, so that the launcher can quote it for a rank that
 * was given no time to speak. */
#ifndef DDPRT_LOGBOOK_H
#define DDPRT_LOGBOOK_H

#include "comm/work.h"

/* For the launcher. Processes that it then starts find the book through their environment. */
void ddprt_logbook_create(int ranks);
/* Empty if the rank has written nothing. */
const char *ddprt_logbook_read(int rank);

/* For a rank. Without a launcher on this host they do nothing. */
void ddprt_logbook_open(int rank, int ranks);
void ddprt_logbook_write(const char site[DDPRT_SITE_NBYTES]);

#endif

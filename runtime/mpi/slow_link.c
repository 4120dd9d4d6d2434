/* A rank's part in --link. The launcher (cli/slow_link.lua) gives the loopback a rate-limited class for each rank. */
#include <dirent.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "mpi/job.h"
#include "mpi/transport.h"

/* Returns how many there are. HTB sends a packet to the class that its socket's priority names. Reno keeps the link
 * busy, where BBR is misled by acknowledgements that queue behind data. */
static int put_connections_in(int class) {
    DIR *files = opendir("/proc/self/fd");
    int count = 0;
    for (const struct dirent *entry; files && (entry = readdir(files));) {
        int file = (int)strtol(entry->d_name, NULL, 10);
        struct sockaddr_in peer = {0};
        if (getpeername(file, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) == 0 &&
            (peer.sin_family == AF_INET || peer.sin_family == AF_INET6))
            count += setsockopt(file, SOL_SOCKET, SO_PRIORITY, &class, sizeof class) == 0 &&
                     setsockopt(file, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) == 0;
    }
    if (files)
        closedir(files);
    return count;
}

ddprt_status ddprt_slow_link_join(MPI_Comm comm, int rank, int size) {
    if (!getenv("DDPRT_LINK_CLASSES"))
        return DDPRT_OK;
    /* Open MPI connects two ranks at their first message, and keeps that connection. */
    for (int distance = 1; distance < size; distance++)
        DDPRT_MPI(MPI_Sendrecv_replace(&(char){0}, 1, MPI_BYTE, (rank + distance) % size, 0,
                                       (rank + size - distance) % size, 0, comm, MPI_STATUS_IGNORE));
    DDPRT_MPI(MPI_Barrier(comm));
    int limited = put_connections_in(1 << 16 | (rank + 1)); /* tc writes it as 1:N */
    if (limited < size - 1)
        return ddprt_fail(DDPRT_ECOMM, "--link: only %d of this rank's %d connections could be limited", limited,
                          size - 1);
    return DDPRT_OK;
}

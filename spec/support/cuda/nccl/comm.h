// A communicator: memory that its ranks' processes share, holding a pipe for each ordered pair of them.
#ifndef EMULATED_COMM_H
#define EMULATED_COMM_H

#include <nccl.h>

#include <atomic>
#include <memory>
#include <vector>

#include "../runtime/queue.h"

namespace emulated {

struct Pipe {
    std::atomic<uint64_t> written, taken;
    std::atomic<bool> has_sender, has_receiver; // of a pipe for sends
    char ring[128 << 10];

    // These move what they can without waiting, and return how much.
    size_t put(const char *bytes, size_t nbytes);
    size_t take(char *bytes, size_t nbytes);
};

// Null, with a complaint, unless the handle is live. Queued work keeps its communicator alive.
std::shared_ptr<ncclComm> find_comm(ncclComm_t handle);

// Complains, and keeps the text for ncclGetLastError.
__attribute__((format(printf, 2, 3))) ncclResult_t refuse(ncclResult_t result, const char *format, ...);

} // namespace emulated

struct ncclComm {
    int size = 0, rank = 0, device = 0;
    std::vector<size_t> hosts; // a hash for each rank
    void *shared = nullptr;
    size_t shared_nbytes = 0;
    emulated::Marker last_work;
    ncclResult_t async_error = ncclSuccess;
    bool is_aborted = false;

    ~ncclComm();
    // Collectives have pipes of their own, since they need not be in the same order as sends on all ranks.
    emulated::Pipe &pipe(int from, int to, bool is_collective) const;
};

#endif

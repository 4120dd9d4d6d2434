#include "traffic.h"

#include <algorithm>
#include <map>
#include <string>

namespace emulated {
namespace {

auto &counts = *new std::map<std::string, double>;

// The last rank of each host sends to the next host, in the order of the hosts' first ranks.
bool is_ring_exit(const ncclComm &comm) {
    size_t own = comm.hosts[comm.rank];
    return std::find(comm.hosts.begin() + comm.rank + 1, comm.hosts.end(), own) == comm.hosts.end() &&
           std::count(comm.hosts.begin(), comm.hosts.end(), own) < comm.size;
}

size_t next_host(const ncclComm &comm) {
    auto begin = comm.hosts.begin(), end = comm.hosts.end();
    for (auto host = std::find(begin, end, comm.hosts[comm.rank]) + 1; host != end; host++)
        if (std::find(begin, host, *host) == host)
            return *host;
    return *begin;
}

double nbytes_to_other_hosts(const Call &call) {
    const ncclComm &comm = *call.comm;
    double part = double(call.part_nbytes()), others = comm.size - 1;
    size_t own = comm.hosts[comm.rank], roots = comm.hosts[call.signature.root];
    if (!call.is_collective())
        return call.signature.operation == Operation::send && comm.hosts[call.peer] != own ? part : 0;
    if (!is_ring_exit(comm))
        return 0;
    switch (call.signature.operation) {
    case Operation::allreduce: return 2 * part * others / comm.size;
    case Operation::broadcast: return next_host(comm) == roots ? 0 : part;
    case Operation::reduce: return own == roots ? 0 : part;
    default: return part * others;
    }
}

size_t unaligned_nbytes(const Call &call) {
    bool has_parts =
        call.signature.operation == Operation::allgather || call.signature.operation == Operation::reduce_scatter;
    uintptr_t offsets = uintptr_t(call.input) | uintptr_t(call.output) | (has_parts ? call.part_nbytes() : 0);
    return offsets % 16 ? call.part_nbytes() : 0;
}

} // namespace

void count_group(const std::vector<Call> &calls) {
    counts["groups"]++;
    for (const Call &call : calls) {
        const Signature &signature = call.signature;
        bool adds_floats = signature.operation == Operation::allreduce && signature.dtype == ncclFloat32;
        counts[call.name()]++;
        counts["sums"] += adds_floats && signature.op == ncclSum;
        counts["averages"] += adds_floats && signature.op == ncclAvg;
        counts["host_bytes"] += nbytes_to_other_hosts(call);
        counts["unaligned_bytes"] += double(unaligned_nbytes(call));
    }
}

} // namespace emulated

double ddprt_emulation_count_nccl(const char *name) {
    emulated::Lock lock;
    return emulated::counts[name];
}

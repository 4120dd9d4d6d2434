// What this rank has asked NCCL to send.
#ifndef EMULATED_TRAFFIC_H
#define EMULATED_TRAFFIC_H

#include "transfer.h"

namespace emulated {

void count_group(const std::vector<Call> &calls);

} // namespace emulated

// "groups": launches, of one call or several
// "ncclAllReduce" and the like: calls; "sums" and "averages": the all-reduces of f32 with ncclSum and with ncclAvg
// "host_bytes": what this rank sends to other hosts. A collective counts as a ring that leaves each host once
// "unaligned_bytes": what NCCL would copy one element at a time, since an address is no multiple of 16
extern "C" __attribute__((visibility("default"))) double ddprt_emulation_count_nccl(const char *name);

#endif

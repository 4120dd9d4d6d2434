// NCCL's arithmetic, with its roundings.
#ifndef EMULATED_REDUCTION_H
#define EMULATED_REDUCTION_H

#include <nccl.h>

#include <vector>

namespace emulated {

// 0 for a number that is no dtype.
size_t element_nbytes(ncclDataType_t dtype);

// Combines elements [begin, end) of each rank's part as a ring would, ending at rank `last` and rounding at each hop.
void reduce_in_ring(void *output, const std::vector<const char *> &parts, size_t begin, size_t end, size_t last,
                    ncclDataType_t dtype, ncclRedOp_t op);

} // namespace emulated

#endif

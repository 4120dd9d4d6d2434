#ifndef EMULATED_BLOCK_H
#define EMULATED_BLOCK_H

#include "state.h"

namespace emulated {

// Runs the block at blockIdx to its end, or until it fails the device.
void run_block(const Kernel &kernel, bool reversed);

// For a CUDA thread: fails the device, naming the thread, and abandons the kernel.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail_thread(cudaError_t error, const char *format, ...);

} // namespace emulated

#endif

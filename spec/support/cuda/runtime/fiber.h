// Stacks, and switching between them without the system calls that swapcontext makes.
#ifndef EMULATED_FIBER_H
#define EMULATED_FIBER_H

#include "memory.h"

namespace emulated {

constexpr unsigned most_threads = 1024;

// All the stacks together.
Range fiber_stacks();

// Returns a context that starts `entry`, which must never return, on stack number `slot`.
void *make_context(unsigned slot, void (*entry)());

extern "C" void emulated_switch_context(void **save, void *resume);

} // namespace emulated

#endif

// Finds data races within a launch, and reads of shared memory that the block has not written.
#ifndef EMULATED_RACES_H
#define EMULATED_RACES_H

#include "memory.h"

#pragma GCC visibility push(default)
namespace emulated {

// A GPU makes a volatile read atomically, so it races only with a plain write.
enum class Use { read, write, atomic, volatile_read };

// Only one thread can reach `local` memory, or none can write it.
enum class Sharing { local, block, grid };

// In host code this does nothing. `code` is the address of the instruction.
void watch_access(Range range, Use use, Sharing sharing, const void *code);

// The scheduler calls these. A phase is the part of a block's run between two barriers.
void begin_launch();
void begin_block();
void begin_phase();
void enter_thread(unsigned thread);
void leave_thread();

// The bytes of device memory that were read, plus those written. A launch counts each byte once for each of the two.
extern uint64_t traffic_nbytes;

} // namespace emulated
#pragma GCC visibility pop

#endif

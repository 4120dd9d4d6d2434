#include "fiber.h"

#include <cstdlib>
#include <sys/mman.h>

// A context is a stack pointer, with the callee-saved registers and the return address just above it.
#if defined(__x86_64__)
constexpr size_t context_words = 8, return_word = 6; // the spare word aligns the stack as a call would
asm(R"(
    .pushsection .text
    .globl emulated_switch_context
    .hidden emulated_switch_context
    .type emulated_switch_context, @function
emulated_switch_context:
    .irp register, rbp, rbx, r12, r13, r14, r15
    pushq %\register
    .endr
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    popq %\register
    .endr
    ret
    .popsection
)");
#elif defined(__aarch64__)
constexpr size_t context_words = 20, return_word = 11;
asm(R"(
    .macro emulated_registers move
    \move x19, x20, [sp, 0]
    \move x21, x22, [sp, 16]
    \move x23, x24, [sp, 32]
    \move x25, x26, [sp, 48]
    \move x27, x28, [sp, 64]
    \move x29, x30, [sp, 80]
    \move d8, d9, [sp, 96]
    \move d10, d11, [sp, 112]
    \move d12, d13, [sp, 128]
    \move d14, d15, [sp, 144]
    .endm
    .pushsection .text
    .balign 4
    .globl emulated_switch_context
    .hidden emulated_switch_context
    .type emulated_switch_context, %function
emulated_switch_context:
    sub sp, sp, 160
    emulated_registers stp
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    emulated_registers ldp
    add sp, sp, 160
    ret
    .popsection
)");
#else
#error "the CUDA emulation switches stacks on x86-64 and aarch64 only"
#endif

namespace emulated {
namespace {

constexpr size_t guard_nbytes = 64 << 10, slot_nbytes = 192 << 10;

char *map_stacks() {
    void *span =
        mmap(nullptr, most_threads * slot_nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *stacks = static_cast<char *>(span);
    for (size_t slot = 0; slot < most_threads; slot++)
        if (span == MAP_FAILED ||
            mprotect(stacks + slot * slot_nbytes + guard_nbytes, slot_nbytes - guard_nbytes, PROT_READ | PROT_WRITE)) {
            complain("cannot map the threads' stacks");
            abort();
        }
    return stacks;
}

char *stacks() {
    static char *const mapped = map_stacks();
    return mapped;
}

} // namespace

Range fiber_stacks() {
    return {stacks(), most_threads * slot_nbytes};
}

void *make_context(unsigned slot, void (*entry)()) {
    // Staggered, or the tops of all stacks would compete for the same few cache lines.
    char *top = stacks() + (slot + 1) * slot_nbytes - slot % 128 * 448;
    uintptr_t *context = reinterpret_cast<uintptr_t *>(top) - context_words;
    memset(context, 0, context_words * sizeof *context);
    context[return_word] = uintptr_t(entry);
    return context;
}

} // namespace emulated

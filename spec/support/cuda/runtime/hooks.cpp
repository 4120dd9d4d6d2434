// What code built with -fsanitize=thread,alignment,bounds calls. Each module links its own hidden copy, so that
// no sanitizer library is needed, and one that is loaded is not disturbed.
#include "access.h"

using namespace emulated;

namespace {

// The leading fields of the records that the compiler passes.
struct Location {
    const char *file;
    uint32_t line, column;
};

struct TypeMismatch {
    Location location;
    const void *type;
    unsigned char log2_alignment;
};

inline void check(const void *address, size_t nbytes, Use use, const void *code) {
    Range range(address, nbytes);
    const Reachable &legal = legal_range_near(range.begin);
    if (!legal.range.holds(range))
        check_access(range, use, code);
    else if (legal.sharing != Sharing::local)
        watch_access(range, use, legal.sharing, code);
}

} // namespace

#define HOOK(name, use, nbytes, ...)                                                                                   \
    void __tsan_##name(__VA_ARGS__) {                                                                                  \
        check(address, nbytes, Use::use, __builtin_return_address(0));                                                 \
    }

#define HOOKS(nbytes)                                                                                                  \
    HOOK(read##nbytes, read, nbytes, const void *address)                                                              \
    HOOK(write##nbytes, write, nbytes, const void *address)                                                            \
    HOOK(volatile_read##nbytes, volatile_read, nbytes, const void *address)                                            \
    HOOK(volatile_write##nbytes, write, nbytes, const void *address)

extern "C" {

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
HOOK(read_range, read, nbytes, const void *address, size_t nbytes)
HOOK(write_range, write, nbytes, const void *address, size_t nbytes)

// Only host code reaches these.
void __tsan_init() {}
void __tsan_vptr_update(void **, void *) {}

char __tsan_atomic8_load(const char *address, int) {
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);
}

int __tsan_atomic32_load(const int *address, int) {
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);
}

void __tsan_atomic32_store(int *address, int value, int) {
    __atomic_store_n(address, value, __ATOMIC_SEQ_CST);
}

void __ubsan_handle_type_mismatch_v1(const TypeMismatch *what, const void *address) {
    report_misaligned({what->location.file, int(what->location.line)}, address, size_t(1) << what->log2_alignment);
}

void __ubsan_handle_out_of_bounds(const Location *where, uintptr_t) {
    report_bad_index({where->file, int(where->line)});
}
}

// What code built with -fsanitize=kernel-address,alignment,bounds calls. Each module links its own hidden copy, so that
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

inline void check(const void *address, size_t nbytes, bool is_store, const void *code) {
    Range range(address, nbytes);
    if (!legal_range_near(range.begin).holds(range))
        check_access(range, is_store, code);
}

} // namespace

#define HOOKS(suffix, nbytes, ...)                                                                                     \
    void __asan_load##suffix##_noabort(__VA_ARGS__) {                                                                  \
        check(address, nbytes, false, __builtin_return_address(0));                                                    \
    }                                                                                                                  \
    void __asan_store##suffix##_noabort(__VA_ARGS__) {                                                                 \
        check(address, nbytes, true, __builtin_return_address(0));                                                     \
    }

extern "C" {

HOOKS(1, 1, const void *address)
HOOKS(2, 2, const void *address)
HOOKS(4, 4, const void *address)
HOOKS(8, 8, const void *address)
HOOKS(16, 16, const void *address)
HOOKS(N, nbytes, const void *address, size_t nbytes)

void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char *) {}
void __asan_after_dynamic_init() {}

void __ubsan_handle_type_mismatch_v1(const TypeMismatch *what, const void *address) {
    report_misaligned({what->location.file, int(what->location.line)}, address, size_t(1) << what->log2_alignment);
}

void __ubsan_handle_out_of_bounds(const Location *where, uintptr_t) {
    report_bad_index({where->file, int(where->line)});
}
}

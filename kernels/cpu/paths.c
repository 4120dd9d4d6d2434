/* Which vector paths this CPU can run, and which one is in use. */
#include "cpu.h"

extern const ddprt_cpu_table ddprt_scalar_table, ddprt_portable_table, ddprt_avx2_table, ddprt_avx512_table;

static const struct {
    const char *name;
    const ddprt_cpu_table *table;
} paths[] = {
    {"scalar", &ddprt_scalar_table},
    {"portable", &ddprt_portable_table},
#ifdef __x86_64__
    {"avx2", &ddprt_avx2_table},
    {"avx512", &ddprt_avx512_table},
#endif
};

ddprt_cpu_table ddprt_cpu;
bool ddprt_cpu_owns_threads;
static int in_use;

static int available_count(void) {
#ifdef __x86_64__
    /* Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi")) {
        bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
        return avx512 ? 4 : 3;
    }
#endif
    return 2;
}

const char *ddprt_cpu_available_path(int index) {
    return index >= 0 && index < available_count() ? paths[index].name : NULL;
}

void ddprt_cpu_use_path(int index) {
    in_use = index;
    ddprt_cpu = *paths[index].table;
}

int ddprt_cpu_path_index(void) {
    return in_use;
}

const char *ddprt_cpu_path(void) {
    return paths[in_use].name;
}

#include "cpu.h"
#include "philox.h"

/* Fisher-Yates, stopped after `count` swaps. */
void ddprt_cpu_sample(int32_t *pool, size_t count, size_t population, uint64_t key, uint64_t draw) {
    for (size_t i = 0; i < population; i++)
        pool[i] = (int32_t)i;
    for (size_t i = 0; i < count && i < population; i++) {
        ddprt_random_block block = ddprt_philox(key, draw, i);
        size_t other = i + (((uint64_t)block.a << 32) | block.b) % (population - i);
        int32_t chosen = pool[other];
        pool[other] = pool[i];
        pool[i] = chosen;
    }
}

/* Fisher-Yates, stopped after `count` swaps. A small sample keeps only the entries that have moved, in a hash table,
 * so that its cost does not grow with the population. Both ways give the same values. */
#include "cpu.h"
#include "philox.h"

enum { SPARSE_FROM = 16, UNUSED = -1 };

typedef struct {
    int32_t position, value;
} moved_entry;

static bool is_sparse(size_t count, size_t population) {
    return count < population / SPARSE_FROM;
}

/* A swap adds at most one entry, so the table is never more than half full. */
static size_t slot_count(size_t count) {
    return 2 * count + 1;
}

static size_t partner_of(size_t i, size_t population, uint64_t key, uint64_t draw) {
    ddprt_random_block block = ddprt_philox(key, draw, i);
    return i + (((uint64_t)block.a << 32) | block.b) % (population - i);
}

/* Returns the position's entry, or the unused slot where that entry belongs. */
static moved_entry *find(moved_entry *table, size_t slots, size_t position) {
    size_t slot = (uint32_t)(position * 2654435761U) * (uint64_t)slots >> 32;
    while (table[slot].position != UNUSED && table[slot].position != (int32_t)position)
        slot = slot + 1 < slots ? slot + 1 : 0;
    return &table[slot];
}

static int32_t value_at(const moved_entry *entry, size_t position) {
    return entry->position == UNUSED ? (int32_t)position : entry->value;
}

static void sample_sparsely(int32_t *pool, size_t count, size_t population, uint64_t key, uint64_t draw) {
    moved_entry *table = (moved_entry *)(pool + count);
    size_t slots = slot_count(count);
    for (size_t slot = 0; slot < slots; slot++)
        table[slot] = (moved_entry){UNUSED, 0};
    for (size_t i = 0; i < count; i++) {
        size_t other = partner_of(i, population, key, draw);
        moved_entry *entry = find(table, slots, other);
        pool[i] = value_at(entry, other);
        *entry = (moved_entry){(int32_t)other, value_at(find(table, slots, i), i)};
    }
}

static void sample_densely(int32_t *pool, size_t count, size_t population, uint64_t key, uint64_t draw) {
    for (size_t i = 0; i < population; i++)
        pool[i] = (int32_t)i;
    for (size_t i = 0; i < count && i < population; i++) {
        size_t other = partner_of(i, population, key, draw);
        int32_t chosen = pool[other];
        pool[other] = pool[i];
        pool[i] = chosen;
    }
}

size_t ddprt_cpu_sample_room(size_t count, size_t population) {
    return is_sparse(count, population) ? count + slot_count(count) * sizeof(moved_entry) / sizeof(int32_t)
                                        : population;
}

void ddprt_cpu_sample(int32_t *pool, size_t count, size_t population, uint64_t key, uint64_t draw) {
    (is_sparse(count, population) ? sample_sparsely : sample_densely)(pool, count, population, key, draw);
}

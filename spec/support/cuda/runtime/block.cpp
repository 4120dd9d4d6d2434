// One block's threads, as fibers. Each lane, and each warp, runs as far ahead of the others as its barriers allow.
#include "block.h"

#include <cstdarg>
#include <cstdio>

#include "fiber.h"
#include "races.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulated {
namespace {

enum class State { fresh, ready, at_warp, at_block, finished };

struct Thread {
    State state;
    uint3 index;
    void *context;
    unsigned slot;
    // The barrier or the warp operation that it waits at:
    Site site;
    Exchange kind;
    unsigned mask, source_lane;
    uint64_t value, result;
};

Thread threads[most_threads];
unsigned thread_count;
Thread *running;
void *scheduler;
const Kernel *running_kernel;
bool has_failed;

// A finished thread's stack goes to the next, so a kernel without barriers uses only one.
unsigned spare_slots[most_threads], spare_count, slots_used;

uint64_t suspend(State state) {
    Thread *self = running;
    self->state = state;
    emulated_switch_context(&self->context, scheduler);
    return self->result;
}

void thread_main() {
    running_kernel->call(running_kernel->closure);
    suspend(State::finished);
}

void resume(Thread &thread) {
    if (thread.state == State::fresh) {
        thread.slot = spare_count ? spare_slots[--spare_count] : slots_used++;
        thread.context = make_context(thread.slot, thread_main);
    }
    running = &thread;
    threadIdx = thread.index;
    enter_thread(unsigned(&thread - threads));
    emulated_switch_context(&scheduler, thread.context);
    leave_thread();
    if (thread.state == State::finished)
        spare_slots[spare_count++] = thread.slot;
}

template <class Visit> void for_lanes(unsigned mask, Visit visit) {
    for (; mask; mask &= mask - 1)
        visit(unsigned(__builtin_ctz(mask)));
}

// The lanes that `waiter` names and that have not reached its warp operation.
unsigned absent_lanes(const Thread *warp, unsigned width, const Thread &waiter) {
    unsigned absent = 0;
    for_lanes(waiter.mask, [&](unsigned lane) {
        const Thread &other = warp[lane];
        if (lane >= width || other.state != State::at_warp || other.mask != waiter.mask || other.kind != waiter.kind)
            absent |= 1U << lane;
    });
    return absent;
}

void exchange(Thread *warp, Exchange kind, unsigned mask) {
    uint64_t votes = 0;
    if (kind == Exchange::ballot)
        for_lanes(mask, [&](unsigned lane) { votes |= warp[lane].value << lane; });
    for_lanes(mask, [&](unsigned lane) {
        Thread &thread = warp[lane];
        thread.state = State::ready;
        thread.result = votes;
        if (kind == Exchange::shuffle) // from a lane outside the mask, the value is undefined
            thread.result = mask >> thread.source_lane & 1 ? warp[thread.source_lane].value : ~uint64_t(0);
    });
}

void report_stuck(const Thread &waiter, const Thread *absent) {
    char where[256];
    if (absent >= threads + thread_count)
        snprintf(where, sizeof where, "does not exist");
    else if (absent->state == State::finished)
        snprintf(where, sizeof where, "has returned");
    else
        snprintf(where, sizeof where, "waits for something else at %s:%d", absent->site.file, absent->site.line);
    complain("%s:%d: in block (%u, %u, %u), thread %td waits at a %s for thread %td, which %s", waiter.site.file,
             waiter.site.line, blockIdx.x, blockIdx.y, blockIdx.z, &waiter - threads,
             waiter.state == State::at_block ? "barrier" : "warp operation", absent - threads, where);
    fail_device(cudaErrorLaunchFailure);
    has_failed = true;
}

// Runs a warp until each of its lanes has returned or waits for the block.
void run_warp(Thread *warp, unsigned width, bool reversed) {
    for (bool has_met = true; has_met;) {
        for (unsigned i = 0; i < width && !has_failed; i++) {
            Thread &thread = warp[reversed ? width - 1 - i : i];
            if (thread.state == State::fresh || thread.state == State::ready)
                resume(thread);
        }
        if (has_failed)
            return;
        has_met = false;
        const Thread *stuck = nullptr;
        for (Thread *thread = warp; thread < warp + width; thread++) {
            if (thread->state != State::at_warp)
                continue;
            if (absent_lanes(warp, width, *thread)) {
                stuck = thread;
            } else {
                exchange(warp, thread->kind, thread->mask);
                has_met = true;
            }
        }
        if (stuck && !has_met)
            report_stuck(*stuck, warp + __builtin_ctz(absent_lanes(warp, width, *stuck)));
    }
}

bool is_same_site(Site a, Site b) {
    return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file));
}

// Returns false when nothing is left to run.
bool open_barrier() {
    Thread *end = threads + thread_count, *waiter = threads;
    while (waiter < end && waiter->state != State::at_block)
        waiter++;
    if (waiter == end)
        return false;
    uint64_t votes = 0;
    for (Thread *thread = threads; thread < end; thread++) {
        if (thread->state != State::at_block || !is_same_site(thread->site, waiter->site)) {
            report_stuck(*waiter, thread);
            return false;
        }
        votes += thread->value;
    }
    for (Thread *thread = threads; thread < end; thread++) {
        thread->state = State::ready;
        thread->result = votes;
    }
    begin_phase();
    return true;
}

} // namespace

void run_block(const Kernel &kernel, bool reversed) {
    running_kernel = &kernel;
    begin_block();
    thread_count = spare_count = slots_used = 0;
    for (unsigned z = 0; z < blockDim.z; z++)
        for (unsigned y = 0; y < blockDim.y; y++)
            for (unsigned x = 0; x < blockDim.x; x++) {
                threads[thread_count].state = State::fresh;
                threads[thread_count++].index = {x, y, z};
            }
    unsigned warp_count = (thread_count + warpSize - 1) / warpSize;
    do {
        for (unsigned i = 0; i < warp_count && !has_failed; i++) {
            unsigned first = (reversed ? warp_count - 1 - i : i) * warpSize;
            run_warp(threads + first, min(thread_count - first, unsigned(warpSize)), reversed);
        }
    } while (!has_failed && open_barrier());
}

void fail_thread(cudaError_t error, const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    complain("thread %td of block (%u, %u, %u) %s", running - threads, blockIdx.x, blockIdx.y, blockIdx.z, text);
    fail_device(error);
    has_failed = true;
    suspend(State::finished);
    __builtin_unreachable();
}

int sync_block(bool predicate, Site site) {
    running->site = site;
    running->value = predicate;
    return int(suspend(State::at_block));
}

uint64_t sync_warp(Exchange kind, unsigned mask, uint64_t value, unsigned source_lane, Site site) {
    if (!(mask >> (running - threads) % warpSize & 1))
        fail_thread(cudaErrorLaunchFailure, "is not in its own mask %#x at %s:%d", mask, site.file, site.line);
    running->site = site;
    running->kind = kind;
    running->mask = mask;
    running->value = value;
    running->source_lane = source_lane % warpSize;
    return suspend(State::at_warp);
}

} // namespace emulated

// Each word that a launch touches keeps a record of a read, of a write and of an atomic. Two accesses are ordered only
// if one thread makes both, or if a barrier of their block lies between them: a shuffle or a vote orders no memory.
// So a race is found whichever thread happened to run first.
#include "races.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "fiber.h"
#include "source.h"

namespace emulated {
namespace {

constexpr size_t page_nbytes = 4096, word_nbytes = 4;

// An access, or 0 for none. From the top: its phase, which counts from 1 through the launch; its thread; whether
// another thread did the same, unordered; and the low bits of its instruction's address, which are enough within one
// module.
using Record = uint64_t;
constexpr int code_bits = 27, thread_shift = code_bits + 1, phase_shift = thread_shift + 10;
constexpr Record has_company = Record(1) << code_bits, one_phase = Record(1) << phase_shift;

Record no_records[page_nbytes];

// A plane has a record for each word, or for each byte once an access has split a word. Most pages need only one or
// two.
struct Page {
    uintptr_t number;
    int shift;
    Record *planes[3];
    std::vector<Record> storage[3];

    Record *plane(Use use) const {
        return planes[int(use)];
    }

    Record *writable_plane(Use use) {
        if (plane(use) == no_records) {
            storage[int(use)].assign(page_nbytes >> shift, 0);
            planes[int(use)] = storage[int(use)].data();
        }
        return plane(use);
    }
};

// Stores of one value may race, since the value is then stored. Only after the second is it known whether they agree.
struct Overwrite {
    uintptr_t address;
    size_t nbytes;
    uint32_t old_bytes;
    Record earlier;
    Sharing sharing;
    const void *code;
};

// Never destroyed, because queued work may still run while the process exits.
auto &pool = *new std::deque<Page>;
auto &pages = *new std::unordered_map<uintptr_t, Page *>;
auto &overwrites = *new std::vector<Overwrite>;
Page *recent_pages[256];
Range stacks;
Record this_phase, this_block; // the least records of each
unsigned this_thread;

__attribute__((noinline)) Page &find_page(uintptr_t number) {
    Page *&page = pages[number];
    if (page)
        return *page;
    if (pool.size() < pages.size())
        pool.emplace_back();
    page = &pool[pages.size() - 1];
    page->number = number;
    page->shift = 2;
    std::fill(std::begin(page->planes), std::end(page->planes), &no_records[0]);
    return *page;
}

Page &page_of(uintptr_t address) {
    uintptr_t number = address / page_nbytes;
    Page *&recent = recent_pages[number * 0x9e3779b97f4a7c15U >> 56];
    if (!recent || recent->number != number)
        recent = &find_page(number);
    return *recent;
}

void split_words(Page &page) {
    page.shift = 0;
    for (int use = 0; use < 3; use++) {
        if (page.planes[use] == no_records)
            continue;
        page.storage[use].resize(page_nbytes);
        Record *plane = page.planes[use] = page.storage[use].data();
        for (size_t byte = page_nbytes; byte-- > 0;)
            plane[byte] = plane[byte / word_nbytes];
    }
}

const char *verb(Use use) {
    return use == Use::write ? "wrote" : use == Use::atomic ? "made an atomic on" : "read";
}

__attribute__((cold)) void report_race(Sharing sharing, Use use, const void *code, Use earlier_use, Record earlier) {
    if (standing_error())
        return;
    auto distance = int64_t((earlier - uintptr_t(code)) << (64 - code_bits)) >> (64 - code_bits);
    complain("a race on %s memory: thread %u of block (%u, %u, %u) %s a value at %s, and %s %s it at %s",
             sharing == Sharing::block ? "shared" : "global", this_thread, blockIdx.x, blockIdx.y, blockIdx.z,
             verb(use), source_of(code).c_str(),
             earlier < this_block ? "another block" : "with no barrier between, another thread", verb(earlier_use),
             source_of(static_cast<const char *>(code) + distance).c_str());
    fail_device(cudaErrorLaunchFailure);
}

__attribute__((cold)) void report_unwritten(const void *code) {
    if (standing_error())
        return;
    complain("thread %u of block (%u, %u, %u) read shared memory that its block has not written, at %s", this_thread,
             blockIdx.x, blockIdx.y, blockIdx.z, source_of(code).c_str());
    fail_device(cudaErrorLaunchFailure);
}

// The range lies within the page.
template <Use How> void watch_in_page(Page &page, Range range, Sharing sharing, const void *code) {
    // Each block has shared memory of its own.
    const Record oldest = sharing == Sharing::block ? this_block : one_phase, block = this_block, phase = this_phase;
    const Record now = phase | Record(this_thread) << thread_shift | uintptr_t(code) % has_company;
    auto is_unordered = [=](Record other) {
        return other >= oldest && (other < block || (other >= phase && (other ^ now) >= has_company));
    };
    Record *own = How == Use::volatile_read ? nullptr : page.writable_plane(How);
    const Record *reads = page.plane(Use::read), *writes = page.plane(Use::write), *atomics = page.plane(Use::atomic);
    size_t step = size_t(1) << page.shift, cell = range.begin % page_nbytes >> page.shift, first_touches = 0;
    for (uintptr_t address = range.begin; address < range.end; address += step, cell++) {
        Record write = writes[cell];
        if (How != Use::write && is_unordered(write))
            return report_race(sharing, How, code, Use::write, write);
        if ((How == Use::write || How == Use::atomic) && is_unordered(reads[cell]))
            return report_race(sharing, How, code, Use::read, reads[cell]);
        if ((How == Use::write || How == Use::read) && is_unordered(atomics[cell]))
            return report_race(sharing, How, code, Use::atomic, atomics[cell]);
        if (How != Use::write && sharing == Sharing::block && write < oldest)
            return report_unwritten(code);
        if (How == Use::write && is_unordered(write)) {
            overwrites.push_back({address, step, 0, write, sharing, code});
            memcpy(&overwrites.back().old_bytes, reinterpret_cast<const void *>(address), step);
        }
        if constexpr (How != Use::volatile_read) {
            first_touches += !(own[cell] | write);
            own[cell] = is_unordered(own[cell]) ? own[cell] | has_company : now;
        }
    }
    traffic_nbytes += sharing == Sharing::grid ? first_touches * step : 0;
}

} // namespace

uint64_t traffic_nbytes;

void watch_access(Range range, Use use, Sharing sharing, const void *code) {
    if (!stacks.holds({__builtin_frame_address(0), 1}))
        return;
    for (Range part = range; part.begin < range.end; part.begin = part.end) {
        part.end = std::min(range.end, (part.begin / page_nbytes + 1) * page_nbytes);
        Page &page = page_of(part.begin);
        if ((part.begin | part.end) % word_nbytes && page.shift)
            split_words(page);
        switch (use) {
        case Use::read: watch_in_page<Use::read>(page, part, sharing, code); break;
        case Use::write: watch_in_page<Use::write>(page, part, sharing, code); break;
        case Use::atomic: watch_in_page<Use::atomic>(page, part, sharing, code); break;
        case Use::volatile_read: watch_in_page<Use::volatile_read>(page, part, sharing, code); break;
        }
    }
}

void begin_launch() {
    stacks = fiber_stacks();
    pages.clear();
    std::fill(std::begin(recent_pages), std::end(recent_pages), nullptr);
    this_phase = 0;
}

void begin_block() {
    begin_phase();
    this_block = this_phase;
}

void begin_phase() {
    this_phase += one_phase;
}

void enter_thread(unsigned thread) {
    this_thread = thread;
}

void leave_thread() {
    for (const Overwrite &store : overwrites)
        if (memcmp(&store.old_bytes, reinterpret_cast<const void *>(store.address), store.nbytes) != 0)
            report_race(store.sharing, Use::write, store.code, Use::write, store.earlier);
    overwrites.clear();
}

} // namespace emulated

double ddprt_emulation_traffic() {
    emulated::Lock lock;
    return double(emulated::traffic_nbytes);
}

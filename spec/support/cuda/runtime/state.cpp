// Switches, counters, errors and the lock.
#include "state.h"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>
#include <unistd.h>

#include "memory.h"

namespace emulated {
namespace {

std::mutex mutex;
cudaError_t device_failure;
thread_local cudaError_t last_error;

[[noreturn]] void reject_switch(const char *name, const char *wanted) {
    complain("%s is '%s', but must be %s", name, getenv(name), wanted);
    _exit(2);
}

long number_switch(const char *name, long fallback, long most) {
    const char *text = getenv(name);
    if (!text || !*text)
        return fallback;
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 0 || value > most) {
        char wanted[64];
        snprintf(wanted, sizeof wanted, "a whole number from 0 to %ld", most);
        reject_switch(name, wanted);
    }
    return value;
}

Order order_switch(const char *name) {
    const char *setting = getenv(name);
    std::string_view text = setting ? setting : "";
    if (text == "forward")
        return Order::forward;
    if (text == "reverse")
        return Order::reverse;
    if (!text.empty() && text != "alternate")
        reject_switch(name, "forward, reverse or alternate");
    return Order::alternate;
}

} // namespace

Counters counters;

const Switches &switches() {
    static const Switches read = {
        int(number_switch("DDPRT_EMULATE_GPUS", 8, 64)), !number_switch("DDPRT_EMULATE_NO_DRIVER", 0, 1),
        size_t(number_switch("DDPRT_EMULATE_MEMORY_MB", 4096, 32768)) << 20, order_switch("DDPRT_EMULATE_ORDER"),
        int(number_switch("DDPRT_EMULATE_CAPABILITY", 80, 999))};
    return read;
}

bool is_reversed(uint64_t turn) {
    // The Thue-Morse sequence: strict alternation would give each call in a loop of even length one order for ever.
    return switches().order == Order::alternate ? __builtin_parityll(turn) : switches().order == Order::reverse;
}

Lock::Lock() {
    mutex.lock();
}

Lock::~Lock() {
    close_device_memory();
    mutex.unlock();
}

void Lock::pause() {
    close_device_memory();
    mutex.unlock();
    usleep(100);
    mutex.lock();
}

cudaError_t standing_error() {
    return !switches().has_driver ? cudaErrorInsufficientDriver : !switches().gpus ? cudaErrorNoDevice : device_failure;
}

void fail_device(cudaError_t error) {
    device_failure = error;
}

cudaError_t remember(cudaError_t result) {
    if (result != cudaSuccess && result != cudaErrorNotReady)
        last_error = result;
    return result;
}

void complain(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "emulated CUDA: %s\n", text);
}

} // namespace emulated

using namespace emulated;

cudaError_t cudaGetLastError() {
    Lock lock;
    cudaError_t error = standing_error() ? standing_error() : last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorName(cudaError_t error) {
#define NAME_CASE(name, number, text)                                                                                  \
    case name: return #name;
    switch (error) { EMULATED_ERRORS(NAME_CASE) }
    return "unrecognized error code";
}

const char *cudaGetErrorString(cudaError_t error) {
#define TEXT_CASE(name, number, text)                                                                                  \
    case name: return text;
    switch (error) { EMULATED_ERRORS(TEXT_CASE) }
    return "unrecognized error code";
}

int ddprt_emulation_count(const char *name) {
    Lock lock;
    std::string_view wanted = name;
    return wanted == "launches"     ? counters.launches
           : wanted == "mallocs"    ? counters.mallocs
           : wanted == "host_waits" ? counters.host_waits
           : wanted == "gemms"      ? counters.gemms
           : wanted == "modules"    ? counters.modules
           : wanted == "nccl_calls" ? counters.nccl_calls
                                    : -1;
}

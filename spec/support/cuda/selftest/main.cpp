#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "selftest.h"

namespace {

constexpr unsigned deadline_seconds = 60;

std::map<std::string, void (*)()> &cases() {
    static std::map<std::string, void (*)()> all;
    return all;
}

} // namespace

__global__ void set_value(float *to, float value) {
    *to = value;
}

__global__ void copy_value(float *to, const float *from) {
    *to = *from;
}

bool add_case(const char *name, void (*body)()) {
    return cases().emplace(name, body).second;
}

void expect(bool holds, const char *condition, const char *file, int line) {
    if (holds)
        return;
    fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
    _exit(1);
}

void in_processes(int count, const std::function<void(int)> &body) {
    for (int i = 0; i < count; i++) {
        pid_t child = fork();
        EXPECT(child >= 0);
        if (child == 0) {
            alarm(deadline_seconds);
            body(i);
            _exit(0);
        }
    }
    int failures = 0;
    for (int status; wait(&status) > 0;)
        failures += status != 0;
    EXPECT(failures == 0);
}

bool is_reverse_order() {
    const char *setting = getenv("DDPRT_EMULATE_ORDER");
    std::string order = setting ? setting : "";
    expect(order == "forward" || order == "reverse", "DDPRT_EMULATE_ORDER=forward or reverse", __FILE__, __LINE__);
    return order == "reverse";
}

int main(int argc, char **argv) {
    std::string name = argc == 2 ? argv[1] : "";
    if (name == "--list") {
        for (const auto &entry : cases())
            puts(entry.first.c_str());
        return 0;
    }
    if (!cases().count(name)) {
        fprintf(stderr, "usage: selftest CASE, where `selftest --list` prints the cases\n");
        return 2;
    }
    rlimit no_core = {};
    setrlimit(RLIMIT_CORE, &no_core);
    alarm(deadline_seconds);
    cases()[name]();
    puts("passed");
}

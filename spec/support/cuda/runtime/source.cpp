#include "source.h"

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <dlfcn.h>

std::string emulated::source_of(const void *code) {
    constexpr int most_frames = 4;
    Dl_info module = {};
    if (!dladdr(code, &module) || strchr(module.dli_fname, '\''))
        return "an unknown line";
    char offset[32];
    snprintf(offset, sizeof offset, "%#zx", uintptr_t(code) - uintptr_t(module.dli_fbase) - 1);
    std::string command = std::string("addr2line -sie '") + module.dli_fname + "' " + offset, lines;
    if (FILE *pipe = popen(command.c_str(), "r")) { // NOLINT(cert-env33-c)
        char line[256];
        for (int frame = 0; fgets(line, sizeof line, pipe); frame++)
            if (frame < most_frames)
                lines.append(frame ? " < " : "").append(line, strcspn(line, " \n"));
        pclose(pipe);
    }
    return lines.empty() ? "the line that `" + command + "` gives" : lines;
}

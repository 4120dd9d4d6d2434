#ifndef EMULATED_SOURCE_H
#define EMULATED_SOURCE_H

#include <string>

namespace emulated {

// The file and line of the call that returns to `code`, and then those of the calls that it was inlined into.
std::string source_of(const void *code);

} // namespace emulated

#endif

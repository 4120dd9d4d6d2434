// CUDA's keywords and cudaLaunchKernelEx, for a host compiler.
#ifndef EMULATED_LAUNCH_H
#define EMULATED_LAUNCH_H

#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(nbytes) __attribute__((aligned(nbytes)))

// Blocks run one at a time. As thread-locals, all of a module's shared arrays lie in one segment that can be poisoned;
// a section attribute would not do, since GCC 12 ignores it in templates.
#define __shared__ thread_local

// Puts a no-op before the kernel's entry for each thread allowed, in whole warps. The launch counts them.
#ifdef __clang_analyzer__ // which takes no template parameter in that attribute
#define __launch_bounds__(...)
#else
#define __launch_bounds__(...) EMULATED_BOUNDS(__VA_ARGS__, 0)
#endif
#define EMULATED_BOUNDS(threads, ...)                                                                                  \
    __attribute__((patchable_function_entry(((threads) + 31) / 32 * 32, ((threads) + 31) / 32 * 32)))

namespace emulated {

struct Kernel {
    const void *entry;
    void (*call)(const void *closure);
    const void *closure; // the entry and its arguments
    size_t closure_nbytes;
};

__attribute__((visibility("default"))) cudaError_t launch(const cudaLaunchConfig_t *config, const Kernel &kernel);

template <class Closure> cudaError_t launch(const cudaLaunchConfig_t *config, const void *entry, Closure closure) {
    static_assert(std::is_trivially_copyable_v<Closure>, "a kernel's arguments are copied as bytes");
    static_assert(sizeof closure <= 4096 + 16, "before CUDA 12.1 a kernel's arguments are limited to 4 KiB");
    auto call = [](const void *copy) { (*static_cast<const Closure *>(copy))(); };
    return launch(config, {entry, call, &closure, sizeof closure});
}

} // namespace emulated

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments &&...arguments) {
    return [&](Parameters... values) {
        return emulated::launch(config, reinterpret_cast<const void *>(kernel), [=] { kernel(values...); });
    }(std::forward<Arguments>(arguments)...);
}

#endif

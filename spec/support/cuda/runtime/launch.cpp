// Checks a launch, queues it, and runs its grid when the time comes.
#include <link.h>
#include <map>

#include "access.h"
#include "block.h"
#include "fiber.h"
#include "queue.h"

// From the ELF ABI for thread-local storage. It allocates this thread's segment if need be.
struct TlsIndex {
    size_t module, offset;
};
extern "C" __attribute__((visibility("default"))) void *__tls_get_addr(TlsIndex *index);

namespace emulated {
namespace {

constexpr int oldest_capability = 75; // as in the default build

// What the binary tells of a kernel.
struct Image {
    uintptr_t entry;
    std::vector<Range> constants = {};
    size_t shared_module = 0, shared_nbytes = 0;
    unsigned thread_bound = most_threads;
    uint64_t launches = 0;
};

auto &images = *new std::map<const void *, Image>;

#ifdef __x86_64__
constexpr uint8_t no_op = 0x90;
#else
constexpr uint32_t no_op = 0xd503201f;
#endif

// Padding between functions adds fewer no-ops than a warp has threads.
unsigned read_launch_bounds(const void *entry) {
    unsigned count = 0;
    for (auto *code = static_cast<decltype(&no_op)>(entry); code[-1] == no_op; code--)
        count++;
    return count < warpSize ? most_threads : min(count / warpSize * warpSize, most_threads);
}

int read_module(dl_phdr_info *module, size_t, void *result) {
    Image &image = *static_cast<Image *>(result);
    image.constants.clear();
    image.shared_module = module->dlpi_tls_modid;
    image.shared_nbytes = 0;
    bool has_entry = false;
    for (const auto *segment = module->dlpi_phdr; segment < module->dlpi_phdr + module->dlpi_phnum; segment++) {
        Range range(reinterpret_cast<void *>(module->dlpi_addr + segment->p_vaddr), segment->p_memsz);
        if (segment->p_type == PT_TLS)
            image.shared_nbytes = segment->p_memsz;
        if (segment->p_type == PT_LOAD && !(segment->p_flags & PF_W)) {
            image.constants.push_back(range);
            has_entry |= range.begin <= image.entry && image.entry < range.end;
        }
    }
    return has_entry;
}

Image &image_of(const void *entry) {
    auto [found, is_new] = images.try_emplace(entry, Image{uintptr_t(entry)});
    if (is_new) {
        dl_iterate_phdr(read_module, &found->second);
        found->second.thread_bound = read_launch_bounds(entry);
    }
    return found->second;
}

void run_grid(const Kernel &kernel, Image &image, dim3 grid, dim3 block, int device) {
    TlsIndex index = {image.shared_module, 0};
    char *shared = image.shared_nbytes ? static_cast<char *>(__tls_get_addr(&index)) : nullptr;
    // The segment holds the host code's own thread-locals too.
    std::vector<char> host_values(shared, shared + image.shared_nbytes);

    std::vector<Reachable> reachable = {
        {fiber_stacks()}, {{shared, image.shared_nbytes}, Sharing::block}, {{kernel.closure, kernel.closure_nbytes}}};
    for (Range constants : image.constants)
        reachable.push_back({constants});
    // Whole pages, so that one of the cached ranges usually covers all four.
    for (uintptr_t index : {uintptr_t(&threadIdx), uintptr_t(&blockIdx), uintptr_t(&blockDim), uintptr_t(&gridDim)})
        reachable.push_back({{reinterpret_cast<void *>(index / 4096 * 4096), 4096 + sizeof(dim3)}});
    KernelScope scope(device, std::move(reachable));
    begin_launch();

    gridDim = grid;
    blockDim = block;
    uint64_t turn = image.launches++, count = uint64_t(grid.x) * grid.y * grid.z;
    for (uint64_t i = 0; i < count && !standing_error(); i++) {
        uint64_t number = is_reversed(turn) ? count - 1 - i : i;
        blockIdx = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
        std::fill_n(shared, image.shared_nbytes, char(poison));
        run_block(kernel, is_reversed(turn + number));
    }
    std::copy(host_values.begin(), host_values.end(), shared);
}

bool fits(dim3 size, dim3 most) {
    return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

} // namespace

cudaError_t launch(const cudaLaunchConfig_t *config, const Kernel &kernel) {
    return runtime_call([&] {
        dim3 grid = config->gridDim, block = config->blockDim;
        unsigned threads = block.x * block.y * block.z;
        if (!fits(grid, {INT32_MAX, 65535, 65535}) || !fits(block, {1024, 1024, 64}) || threads > most_threads)
            return EMULATED_REFUSE(cudaErrorInvalidConfiguration, "no GPU launches (%u, %u, %u) blocks of (%u, %u, %u)",
                                   grid.x, grid.y, grid.z, block.x, block.y, block.z);
        if (config->dynamicSmemBytes || config->numAttrs)
            return EMULATED_REFUSE(cudaErrorNotSupported, "dynamic shared memory and attributes are not emulated");
        if (switches().capability < oldest_capability)
            return cudaErrorNoKernelImageForDevice;
        Image &image = image_of(kernel.entry);
        if (threads > image.thread_bound)
            return EMULATED_REFUSE(cudaErrorInvalidValue, "a block of %u threads exceeds __launch_bounds__(%u)",
                                   threads, image.thread_bound);
        cudaStream_t stream = find_stream("a launch", config->stream, current_device());
        if (!stream)
            return cudaErrorInvalidResourceHandle;

        counters.launches++;
        std::vector<max_align_t> closure(kernel.closure_nbytes / sizeof(max_align_t) + 1);
        memcpy(closure.data(), kernel.closure, kernel.closure_nbytes);
        enqueue(stream, [=, &image, closure = std::move(closure)] {
            run_grid({kernel.entry, kernel.call, closure.data(), kernel.closure_nbytes}, image, grid, block,
                     stream->device);
            return true;
        });
        return cudaSuccess;
    });
}

} // namespace emulated

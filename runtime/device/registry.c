#include "device/registry.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "module.h"

enum { CPU, CUDA, DEVICE_COUNT };

static ddprt_device devices[DEVICE_COUNT];
static int rank_on_host;

void ddprt_device_set_local_rank(int local_rank) {
    rank_on_host = local_rank;
}

static void *grow_scratch(ddprt_device *device, ddprt_stream_id id, size_t nbytes) {
    ddprt_block **block = &device->scratch[id];
    if (*block && (*block)->nbytes >= nbytes)
        return ddprt_block_expose(*block, nbytes);
    if (*block)
        ddprt_allocator_give(&device->allocator, *block);
    *block = NULL;
    device->scratch_status = ddprt_allocator_take(block, &device->allocator, &device->backend, id, nbytes);
    return *block ? (*block)->data : NULL;
}

static void *scratch(ddprt_stream *stream, size_t nbytes) {
    for (ddprt_device *device = devices; device < devices + DEVICE_COUNT; device++)
        for (int id = 0; id < DDPRT_STREAM_COUNT; id++)
            if (stream == &device->backend.streams[id])
                return grow_scratch(device, id, nbytes);
    return NULL;
}

static ddprt_status open_cuda(ddprt_backend *backend) {
    char beside[PATH_MAX];
    const char *path = getenv("DDPRT_CUDA_MODULE");
    if (!path && !ddprt_module_find(beside, "libddprt_cuda.so"))
        return ddprt_fail(DDPRT_EDEVICE,
                          "this ddprt was built without CUDA (there is no %s): install the CUDA toolkit, put nvcc "
                          "on the PATH and build again in a new folder",
                          beside);
    ddprt_module_open_fn *open_module = ddprt_module_function(path ? path : beside, "ddprt_module_open");
    if (!open_module)
        return ddprt_fail(DDPRT_EDEVICE,
                          "cannot load the CUDA module (%s): install the missing library, or add its folder to "
                          "LD_LIBRARY_PATH",
                          dlerror());
    return open_module(backend, rank_on_host);
}

ddprt_status ddprt_device_open(ddprt_device **device, const char *name) {
    bool cpu = strcmp(name, "cpu") == 0;
    if (!cpu && strcmp(name, "cuda") != 0)
        return ddprt_fail(DDPRT_EINVAL, "there is no device '%s': use cpu or cuda", name);
    ddprt_device *found = &devices[cpu ? CPU : CUDA];
    if (!found->backend.name) {
        ddprt_status status = cpu ? ddprt_cpu_open(&found->backend) : open_cuda(&found->backend);
        if (status != DDPRT_OK) {
            found->backend.name = NULL;
            return status;
        }
        for (int id = 0; id < DDPRT_STREAM_COUNT; id++) {
            found->backend.streams[id].scratch = scratch;
            found->seen[id].of[id] = 1;
        }
        found->allocator.seen = cpu ? NULL : found->seen;
    }
    *device = found;
    return DDPRT_OK;
}

ddprt_status ddprt_gpu_open(const ddprt_gpu_host *host) {
    static ddprt_gpu_host kept;
    ddprt_device *gpu = &devices[CUDA];
    if (gpu->backend.name)
        return ddprt_fail(DDPRT_EINVAL, "ddprt has opened a GPU in this process already");
    kept = *host;
    gpu->backend.host = &kept;
    gpu->allocator.lender = &gpu->backend;
    return ddprt_device_open(&gpu, "cuda");
}

ddprt_status ddprt_gpu_use_stream(void *stream) {
    return devices[CUDA].backend.use_stream(stream);
}

void ddprt_gpu_free_scratch(void) {
    ddprt_device *gpu = &devices[CUDA];
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++) {
        if (gpu->scratch[id])
            ddprt_allocator_give(&gpu->allocator, gpu->scratch[id]);
        gpu->scratch[id] = NULL;
    }
    gpu->backend.free_scratch();
}

static ddprt_status report(ddprt_fault fault, bool late) {
    const char *when = late ? " (in this or an earlier operation on the GPU)" : "";
    switch (fault.kind) {
    case DDPRT_FAULT_POSITION:
        return ddprt_fail(DDPRT_EINVAL, "position %" PRId64 " is out of range: there are %" PRId64 ", counted from 0%s",
                          fault.value, fault.limit, when);
    case DDPRT_FAULT_LABEL:
        return ddprt_fail(DDPRT_EINVAL,
                          "label %" PRId64 " is out of range: the model has %" PRId64 " classes, counted from 0%s",
                          fault.value, fault.limit, when);
    case DDPRT_FAULT_DIVISION: return ddprt_fail(DDPRT_EINVAL, "integer division by zero%s", when);
    case DDPRT_FAULT_SELECTED:
        return ddprt_fail(DDPRT_EINVAL,
                          "the mask selects %" PRId64 " elements, but the packed tensor has %" PRId64 "%s", fault.value,
                          fault.limit, when);
    case DDPRT_FAULT_ORDER:
        return ddprt_fail(DDPRT_EINVAL, "positions must ascend, but %" PRId64 " follows %" PRId64 "%s", fault.value,
                          fault.limit, when);
    default:
        if (fault.limit > 0) /* a compute capability that is too low */
            return ddprt_fail(
                DDPRT_EDEVICE,
                "the precision bf16 needs a GPU of compute capability 8.0, and this one has %d.%d. Use fp16",
                (int)fault.limit / 10, (int)fault.limit % 10);
        return ddprt_fail(DDPRT_EDEVICE, "the matrix library failed with status %" PRId64, fault.value);
    }
}

ddprt_status ddprt_device_check(ddprt_device *device) {
    ddprt_status status = device->scratch_status;
    device->scratch_status = DDPRT_OK;
    DDPRT_TRY(status);
    DDPRT_TRY(device->backend.check());
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++) {
        ddprt_stream *stream = &device->backend.streams[id];
        if (__atomic_load_n(&stream->fault->kind, __ATOMIC_ACQUIRE) == DDPRT_FAULT_NONE)
            continue;
        DDPRT_TRY(device->backend.synchronize(stream)); /* the kernel may still be writing the details */
        ddprt_fault fault = *stream->fault;
        stream->fault->kind = DDPRT_FAULT_NONE;
        return report(fault, !device->backend.is_host);
    }
    return DDPRT_OK;
}

const char *ddprt_device_name(const ddprt_device *device) {
    return device->backend.name;
}

void ddprt_device_use_stream(ddprt_device *device, ddprt_stream_id id) {
    device->current = id;
}

ddprt_status ddprt_device_wait(ddprt_device *device) {
    for (int id = 0; id < DDPRT_STREAM_COUNT; id++)
        DDPRT_TRY(device->backend.synchronize(&device->backend.streams[id]));
    return DDPRT_OK;
}

ddprt_status ddprt_device_synchronize(ddprt_device *device) {
    DDPRT_TRY(ddprt_device_wait(device));
    return ddprt_device_check(device);
}

size_t ddprt_memory_in_use(void) {
    return devices[CPU].allocator.used_nbytes + devices[CUDA].allocator.used_nbytes;
}

// The GPUs, and each thread's choice among them.
#include <cstdio>

#include "state.h"

using namespace emulated;

namespace {

thread_local int chosen_device;

template <class Body> cudaError_t device_call(int device, Body body) {
    return runtime_call([&] { return device < 0 || device >= switches().gpus ? cudaErrorInvalidDevice : body(); });
}

cudaDeviceProp properties_of(int device) {
    cudaDeviceProp properties = {};
    snprintf(properties.name, sizeof properties.name, "Emulated GPU (runs on the CPU)");
    snprintf(properties.uuid.bytes, sizeof properties.uuid.bytes, "emulated-%d", device % 100);
    properties.totalGlobalMem = switches().memory_nbytes;
    properties.sharedMemPerBlock = 48 << 10;
    properties.warpSize = warpSize;
    properties.maxThreadsPerBlock = 1024;
    properties.major = switches().capability / 10;
    properties.minor = switches().capability % 10;
    properties.multiProcessorCount = 3; // few, so that grids are small and their loops go round
    properties.maxThreadsPerMultiProcessor = 2048;
    properties.canMapHostMemory = properties.unifiedAddressing = 1;
    properties.pciBusID = getenv("DDPRT_EMULATE_PARTITIONED") ? 1 : device + 1;
    return properties;
}

int attribute_of(const cudaDeviceProp &properties, cudaDeviceAttr attribute) {
    switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return int(properties.sharedMemPerBlock);
    case cudaDevAttrWarpSize: return properties.warpSize;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrCanMapHostMemory: return properties.canMapHostMemory;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrUnifiedAddressing: return properties.unifiedAddressing;
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    }
    return -1;
}

} // namespace

int emulated::current_device() {
    return chosen_device;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = switches().has_driver ? CUDART_VERSION : 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    return runtime_call([&] {
        *count = switches().gpus;
        return cudaSuccess;
    });
}

cudaError_t cudaGetDevice(int *device) {
    return runtime_call([&] {
        *device = chosen_device;
        return cudaSuccess;
    });
}

cudaError_t cudaSetDevice(int device) {
    return device_call(device, [&] {
        chosen_device = device;
        return cudaSuccess;
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return device_call(device, [&] {
        *properties = properties_of(device);
        return cudaSuccess;
    });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return device_call(device, [&] {
        *value = attribute_of(properties_of(device), attribute);
        return *value < 0 ? cudaErrorInvalidValue : cudaSuccess;
    });
}

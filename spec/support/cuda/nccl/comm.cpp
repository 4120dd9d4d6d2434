#include "comm.h"

#include <cerrno>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <fcntl.h>
#include <fstream>
#include <map>
#include <pthread.h>
#include <random>
#include <string_view>
#include <sys/mman.h>
#include <unistd.h>

using namespace emulated;

namespace {

constexpr int most_ranks = 32;
constexpr std::chrono::seconds longest_start{120}; // NCCL itself would wait for ever
constexpr char id_prefix[] = "/ddprt-emulated-nccl-";

// At the start of the shared memory, before the pipes. It begins as zeros.
struct Roll {
    std::atomic<int> arrived, size;
    std::atomic<int> bus_after[most_ranks]; // each rank's GPU's place on the bus, plus 1
    std::atomic<size_t> host[most_ranks];   // a hash of each rank's NCCL_HOSTID, or else of its host's name
    std::atomic<bool> is_inconsistent;
};

auto &comms = *new std::map<ncclComm_t, std::shared_ptr<ncclComm>>;
char last_error[512];

ncclResult_t attach(ncclComm &comm, const char *name) {
    // The same length whatever size a rank claims. Only the pages that are used take up room.
    comm.shared_nbytes = sizeof(Pipe) * (1 + 2 * most_ranks * most_ranks);
    int file = shm_open(name, O_RDWR | O_CREAT, 0600);
    void *shared = file < 0 || ftruncate(file, off_t(comm.shared_nbytes))
                       ? MAP_FAILED
                       : mmap(nullptr, comm.shared_nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int cause = errno;
    if (file >= 0)
        close(file);
    if (shared == MAP_FAILED)
        return refuse(ncclSystemError, "cannot map the shared memory %s: %s", name, strerror(cause));
    comm.shared = shared;
    return ncclSuccess;
}

// As in NCCL, the file's settings count only where the environment has none.
void read_configuration() {
    const char *path = getenv("NCCL_CONF_FILE");
    std::ifstream file(path ? path : "");
    for (std::string name, value; getline(file, name, '=') && getline(file, value);)
        setenv(name.c_str(), value.c_str(), 0);
}

// NCCL's search for rings recurses deeply on some machines.
bool has_small_stack() {
    pthread_attr_t attributes;
    size_t nbytes = 0;
    if (gettid() == getpid() || pthread_getattr_np(pthread_self(), &attributes))
        return false;
    pthread_attr_getstacksize(&attributes, &nbytes);
    pthread_attr_destroy(&attributes);
    return nbytes < size_t(8) << 20;
}

ncclResult_t call_roll(ncclComm &comm, int bus) {
    Roll &roll = *static_cast<Roll *>(comm.shared);
    int size = roll.size.exchange(comm.size);
    if ((size && size != comm.size) || roll.bus_after[comm.rank].exchange(bus + 1))
        roll.is_inconsistent = true;
    const char *host = getenv("NCCL_HOSTID");
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    roll.host[comm.rank] = std::hash<std::string_view>()(host ? host : name);
    roll.arrived++;
    auto deadline = std::chrono::steady_clock::now() + longest_start;
    while (roll.arrived < comm.size && !roll.is_inconsistent) {
        if (std::chrono::steady_clock::now() > deadline)
            return refuse(ncclSystemError, "only %d of %d ranks called ncclCommInitRank", int(roll.arrived), comm.size);
        Lock::pause();
    }
    if (roll.is_inconsistent)
        return refuse(ncclInvalidUsage, "the ranks disagree on their number, or two claim the same rank");
    comm.hosts.assign(roll.host, roll.host + comm.size);
    for (int a = 0; a < comm.size; a++)
        for (int b = a + 1; b < comm.size; b++)
            if (roll.bus_after[a] == roll.bus_after[b] && roll.host[a] == roll.host[b])
                return refuse(ncclInvalidUsage, "duplicate GPU: ranks %d and %d are both at bus id %d", a, b,
                              roll.bus_after[a] - 1);
    return ncclSuccess;
}

// Both wait for the communicator's work, which after an abort ends without waiting for other ranks.
ncclResult_t release(ncclComm_t handle, bool aborting) {
    if (!handle)
        return ncclSuccess;
    Lock lock;
    std::shared_ptr<ncclComm> comm = find_comm(handle);
    if (!comm)
        return ncclInvalidArgument;
    comm->is_aborted = aborting;
    wait_for(comm->last_work);
    comms.erase(handle);
    return ncclSuccess;
}

} // namespace

size_t Pipe::put(const char *bytes, size_t nbytes) {
    size_t offset = written % sizeof ring;
    nbytes = min(nbytes, min(sizeof ring - (written - taken), sizeof ring - offset));
    memcpy(ring + offset, bytes, nbytes);
    written += nbytes;
    return nbytes;
}

size_t Pipe::take(char *bytes, size_t nbytes) {
    size_t offset = taken % sizeof ring;
    nbytes = min(nbytes, min(written - taken, sizeof ring - offset));
    memcpy(bytes, ring + offset, nbytes);
    taken += nbytes;
    return nbytes;
}

ncclComm::~ncclComm() {
    if (shared)
        munmap(shared, shared_nbytes);
}

Pipe &ncclComm::pipe(int from, int to, bool is_collective) const {
    return static_cast<Pipe *>(shared)[1 + 2 * (from * size + to) + is_collective];
}

std::shared_ptr<ncclComm> emulated::find_comm(ncclComm_t handle) {
    auto found = comms.find(handle);
    if (found != comms.end())
        return found->second;
    refuse(ncclInvalidArgument, "the communicator was destroyed or never created");
    return nullptr;
}

ncclResult_t emulated::refuse(ncclResult_t result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    complain("NCCL: %s", last_error);
    return result;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote error";
    case ncclInProgress: return "in progress";
    }
    return "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
    return last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s%d-%08x%08x", id_prefix, getpid(), random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId id, int rank) {
    cudaDeviceProp properties = {};
    cudaGetDeviceProperties(&properties, current_device());
    Lock lock;
    *handle = nullptr;
    if (standing_error())
        return refuse(ncclUnhandledCudaError, "%s", cudaGetErrorString(standing_error()));
    if (has_small_stack())
        return refuse(ncclInternalError, "the calling thread has a stack of under 8 MB");
    read_configuration();
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strcmp(blocking, "0") == 0)
        return refuse(ncclInProgress, "NCCL_COMM_BLOCKING=0 has made the communicator non-blocking");
    if (size > most_ranks || rank < 0 || rank >= size)
        return refuse(ncclInvalidArgument, "rank %d of %d is invalid, or there are over %d", rank, size, most_ranks);
    if (strncmp(id.internal, id_prefix, sizeof id_prefix - 1) != 0 || id.internal[sizeof id.internal - 1])
        return refuse(ncclInvalidArgument, "the id did not come from ncclGetUniqueId");
    auto comm = std::make_shared<ncclComm>();
    comm->size = size;
    comm->rank = rank;
    comm->device = current_device();
    ncclResult_t result = attach(*comm, id.internal);
    if (result == ncclSuccess)
        result = call_roll(*comm, properties.pciBusID);
    shm_unlink(id.internal); // from here on not even a killed rank leaves a file behind
    if (result == ncclSuccess)
        *handle = comms.emplace(comm.get(), comm).first->first;
    return result;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return release(comm, false);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    return release(comm, true);
}

// A peer that died or aborted shows here no more than it does on a real host's shared memory: work just never ends.
ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *error) {
    Lock lock;
    if (!find_comm(handle))
        return ncclInvalidArgument;
    *error = handle->async_error;
    return ncclSuccess;
}

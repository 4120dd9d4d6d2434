// NCCL's operations: their checks, groups, and how they take their place in streams.
#include "../runtime/memory.h"
#include "reduction.h"
#include "traffic.h"
#include "transfer.h"

using namespace emulated;

namespace {

struct Group {
    int depth = 0;
    ncclResult_t error = ncclSuccess;
    std::vector<Call> calls;
};

thread_local Group group;

bool is_usable(Range buffer, const Call &call) {
    return buffer.begin == buffer.end || (buffer.begin % element_nbytes(call.signature.dtype) == 0 &&
                                          (is_on_device(buffer, call.comm->device) || is_on_device(buffer, pinned)));
}

ncclResult_t check_buffers(const Call &call) {
    Range input(call.input, call.input_nbytes()), output(call.output, call.output_nbytes());
    if (!is_usable(input, call) || !is_usable(output, call))
        return refuse(ncclInvalidArgument, "%s: the %s is misaligned, or not inside one allocation of device %d",
                      call.name(), is_usable(input, call) ? "output" : "input", call.comm->device);
    // In place, the smaller buffer is this rank's part of the larger.
    size_t offset = size_t(call.comm->rank) * call.part_nbytes();
    bool is_in_place = input.begin + (call.signature.operation == Operation::reduce_scatter ? offset : 0) ==
                       output.begin + (call.signature.operation == Operation::allgather ? offset : 0);
    if (call.input_nbytes() && call.output_nbytes() && input.overlaps(output) && !is_in_place)
        return refuse(ncclInvalidArgument, "%s: the buffers overlap, but not as NCCL defines in place", call.name());
    return ncclSuccess;
}

ncclResult_t check(Call &call, ncclComm_t comm, cudaStream_t stream) {
    const Signature &signature = call.signature;
    if (!(call.comm = find_comm(comm)))
        return ncclInvalidArgument;
    if (comm->async_error)
        return comm->async_error;
    if (standing_error())
        return refuse(ncclUnhandledCudaError, "%s: %s", call.name(), cudaGetErrorString(standing_error()));
    if (!(call.stream = find_stream(call.name(), stream, comm->device)))
        return refuse(ncclUnhandledCudaError, "%s: the stream is not one of device %d", call.name(), comm->device);
    if (!element_nbytes(signature.dtype) || unsigned(signature.op) > ncclAvg)
        return refuse(ncclInvalidArgument, "%s: unknown dtype %d or op %d", call.name(), signature.dtype, signature.op);
    for (int rank : {signature.root, call.peer})
        if (rank < 0 || rank >= comm->size)
            return refuse(ncclInvalidArgument, "%s: there is no rank %d among %d", call.name(), rank, comm->size);
    return check_buffers(call);
}

// The calls run together as one piece of work. It joins all their streams, and follows each communicator's last.
void launch_together(const std::vector<Call> &calls) {
    cudaStream_t stream = calls.front().stream;
    std::vector<Transfer> transfers;
    for (const Call &call : calls) {
        enqueue_wait(stream, end_of(call.stream));
        enqueue_wait(stream, call.comm->last_work);
        transfers.emplace_back(call);
    }
    Marker done = enqueue(stream, [transfers = std::move(transfers), has_started = false]() mutable {
        if (!std::exchange(has_started, true)) {
            for (Transfer &transfer : transfers)
                transfer.read_input();
            for (Transfer &transfer : transfers)
                transfer.spoil_output();
        }
        BusyEnds busy;
        bool is_over = true;
        for (Transfer &transfer : transfers)
            is_over &= transfer.progress(busy);
        return is_over;
    });
    for (const Call &call : calls) {
        if (call.stream != stream)
            enqueue_wait(call.stream, done);
        call.comm->last_work = done;
    }
    reach_eventually(done);
}

// The first send from one rank to another connects them, and for that the hosts of both wait.
void connect(const std::vector<Call> &calls) {
    std::vector<std::pair<const ncclComm *, const std::atomic<bool> *>> far_ends;
    for (const Call &call : calls) {
        if (call.is_collective())
            continue;
        bool sends = call.signature.operation == Operation::send;
        int rank = call.comm->rank;
        Pipe &pipe = call.comm->pipe(sends ? rank : call.peer, sends ? call.peer : rank, false);
        (sends ? pipe.has_sender : pipe.has_receiver) = true;
        far_ends.emplace_back(call.comm.get(), sends ? &pipe.has_receiver : &pipe.has_sender);
    }
    for (auto [comm, has_come] : far_ends)
        while (!*has_come && !comm->is_aborted)
            Lock::pause();
}

ncclResult_t end_group() {
    if (--group.depth)
        return ncclSuccess;
    Group ended = std::exchange(group, {});
    if (ended.error || ended.calls.empty())
        return ended.error;
    count_group(ended.calls);
    connect(ended.calls);
    launch_together(ended.calls);
    return ncclSuccess;
}

ncclResult_t submit(Call call, ncclComm_t comm, cudaStream_t stream) {
    Lock lock;
    counters.nccl_calls++;
    group.depth++;
    ncclResult_t result = check(call, comm, stream);
    if (result)
        group.error = result;
    else if (call.signature.count) // a rank with nothing to send takes no part, whatever the others do
        group.calls.push_back(std::move(call));
    end_group();
    return result;
}

} // namespace

ncclResult_t ncclGroupStart() {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    Lock lock;
    return group.depth ? end_group() : refuse(ncclInvalidUsage, "ncclGroupEnd: this thread has started no group");
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t dtype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit({{Operation::allreduce, dtype, op, 0, count}, input, output, 0}, comm, stream);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t dtype, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return submit({{Operation::reduce, dtype, op, root, count}, input, output, 0}, comm, stream);
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t dtype, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    return submit({{Operation::broadcast, dtype, ncclSum, root, count}, input, output, 0}, comm, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t dtype, ncclComm_t comm,
                           cudaStream_t stream) {
    return submit({{Operation::allgather, dtype, ncclSum, 0, count}, input, output, 0}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t dtype, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    return submit({{Operation::reduce_scatter, dtype, op, 0, count}, input, output, 0}, comm, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t dtype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit({{Operation::send, dtype, ncclSum, 0, count}, input, nullptr, peer}, comm, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t dtype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return submit({{Operation::recv, dtype, ncclSum, 0, count}, nullptr, output, peer}, comm, stream);
}

#include "transfer.h"

#include <string>

#include "../runtime/memory.h"
#include "reduction.h"

namespace emulated {
namespace {

const char *name_of(Operation operation) {
    static const char *const names[] = {"ncclAllReduce",     "ncclReduce", "ncclBroadcast", "ncclAllGather",
                                        "ncclReduceScatter", "ncclSend",   "ncclRecv"};
    return names[int(operation)];
}

std::string describe(const Signature &call) {
    return std::string(name_of(call.operation)) + " (count " + std::to_string(call.count) + ", dtype " +
           std::to_string(call.dtype) + ", op " + std::to_string(call.op) + ", root " + std::to_string(call.root) + ")";
}

bool matches(const Signature &ours, const Signature &theirs) {
    return theirs.operation == (ours.operation == Operation::recv ? Operation::send : ours.operation) &&
           ours.dtype == theirs.dtype && ours.op == theirs.op && ours.root == theirs.root && ours.count == theirs.count;
}

bool carries_data(const Signature &call, int from, int to) {
    return call.operation == Operation::reduce      ? to == call.root
           : call.operation == Operation::broadcast ? from == call.root
                                                    : true;
}

} // namespace

const char *Call::name() const {
    return name_of(signature.operation);
}

bool Call::is_collective() const {
    return signature.operation != Operation::send && signature.operation != Operation::recv;
}

size_t Call::part_nbytes() const {
    return signature.count * element_nbytes(signature.dtype);
}

size_t Call::input_nbytes() const {
    switch (signature.operation) {
    case Operation::recv: return 0;
    case Operation::broadcast: return comm->rank == signature.root ? part_nbytes() : 0;
    case Operation::reduce_scatter: return part_nbytes() * size_t(comm->size);
    default: return part_nbytes();
    }
}

size_t Call::output_nbytes() const {
    switch (signature.operation) {
    case Operation::send: return 0;
    case Operation::reduce: return comm->rank == signature.root ? part_nbytes() : 0;
    case Operation::allgather: return part_nbytes() * size_t(comm->size);
    default: return part_nbytes();
    }
}

void Transfer::add_message(int peer, bool is_outgoing, const void *payload, size_t nbytes) {
    std::vector<char> bytes(sizeof(Signature) + nbytes);
    memcpy(bytes.data(), &call.signature, sizeof(Signature));
    if (payload && nbytes)
        memcpy(bytes.data() + sizeof(Signature), payload, nbytes);
    messages.push_back({peer, is_outgoing, std::move(bytes)});
}

void Transfer::read_input() {
    const Signature &signature = call.signature;
    size_t nbytes = call.part_nbytes();
    open_device_memory();
    if (!call.is_collective())
        return add_message(call.peer, signature.operation == Operation::send, call.input, nbytes);
    for (int peer = 0, rank = call.comm->rank; peer < call.comm->size; peer++) {
        size_t offset = signature.operation == Operation::reduce_scatter ? size_t(peer) * nbytes : 0;
        add_message(peer, true, static_cast<const char *>(call.input) + offset,
                    carries_data(signature, rank, peer) ? nbytes : 0);
        add_message(peer, false, nullptr, carries_data(signature, peer, rank) ? nbytes : 0);
    }
}

void Transfer::spoil_output() {
    bool only_reads =
        call.signature.operation == Operation::broadcast && call.input_nbytes() && call.input == call.output;
    if (call.output_nbytes() && !only_reads)
        memset(call.output, poison, call.output_nbytes());
}

// A message counts as sent only once it has been taken, however small it is.
bool Transfer::send(Message &message, Pipe &pipe) {
    if (message.moved < message.bytes.size()) {
        while (size_t nbytes = pipe.put(message.bytes.data() + message.moved, message.bytes.size() - message.moved))
            message.moved += nbytes;
        message.end_in_pipe = pipe.written;
    }
    return message.moved == message.bytes.size() && pipe.taken >= message.end_in_pipe;
}

// NCCL would hang or corrupt memory on a mismatch. Here the call never ends, and the communicator has an error.
bool Transfer::receive(Message &message, Pipe &pipe) {
    auto take_until = [&](size_t end) {
        while (size_t nbytes = message.moved < end ? pipe.take(&message.bytes[message.moved], end - message.moved) : 0)
            message.moved += nbytes;
        return message.moved >= end;
    };
    if (!take_until(sizeof(Signature)))
        return false;
    Signature theirs;
    memcpy(&theirs, message.bytes.data(), sizeof theirs);
    if (matches(call.signature, theirs))
        return take_until(message.bytes.size());
    if (!call.comm->async_error)
        call.comm->async_error = refuse(ncclInvalidUsage, "rank %d called %s, but rank %d called %s", call.comm->rank,
                                        describe(call.signature).c_str(), message.peer, describe(theirs).c_str());
    return false;
}

void Transfer::write_output() {
    const Signature &signature = call.signature;
    std::vector<const char *> parts;
    for (const Message &message : messages)
        if (!message.is_outgoing && message.bytes.size() > sizeof(Signature))
            parts.push_back(message.bytes.data() + sizeof(Signature));
    size_t size = parts.size(), count = signature.count;
    open_device_memory();
    switch (signature.operation) {
    case Operation::allreduce: // each rank finishes one piece, so the order of the sum depends on the position
        for (size_t piece = 0; piece < size; piece++)
            reduce_in_ring(call.output, parts, count * piece / size, count * (piece + 1) / size, piece, signature.dtype,
                           signature.op);
        break;
    case Operation::reduce:
    case Operation::reduce_scatter:
        reduce_in_ring(call.output, parts, 0, count, size_t(call.comm->rank), signature.dtype, signature.op);
        break;
    default:
        for (size_t i = 0; i < size; i++)
            memcpy(static_cast<char *>(call.output) + i * call.part_nbytes(), parts[i], call.part_nbytes());
    }
}

bool Transfer::progress(BusyEnds &busy) {
    if (is_over || call.comm->is_aborted)
        return true;
    bool is_complete = true;
    for (Message &message : messages) {
        int rank = call.comm->rank;
        Pipe &pipe = message.is_outgoing ? call.comm->pipe(rank, message.peer, call.is_collective())
                                         : call.comm->pipe(message.peer, rank, call.is_collective());
        BusyEnds::value_type end(&pipe, message.is_outgoing);
        if (busy.count(end) || !(message.is_outgoing ? send(message, pipe) : receive(message, pipe))) {
            busy.insert(end);
            is_complete = false;
        }
    }
    if (is_complete && call.output_nbytes())
        write_output();
    return is_over = is_complete;
}

} // namespace emulated

// One unfinished call. In a collective every rank hears from every other, and then works out its own result.
#ifndef EMULATED_TRANSFER_H
#define EMULATED_TRANSFER_H

#include <set>
#include <vector>

#include "comm.h"

namespace emulated {

enum class Operation { allreduce, reduce, broadcast, allgather, reduce_scatter, send, recv };

// What the ranks must agree on. It heads each message.
struct Signature {
    Operation operation;
    ncclDataType_t dtype;
    ncclRedOp_t op;
    int root;
    size_t count;
};

struct Call {
    Signature signature;
    const void *input;
    void *output;
    int peer;
    std::shared_ptr<ncclComm> comm = {};
    cudaStream_t stream = nullptr;

    const char *name() const;
    bool is_collective() const;
    size_t part_nbytes() const;
    // 0 where this rank's buffer is not used.
    size_t input_nbytes() const;
    size_t output_nbytes() const;
};

// Pipe ends that an earlier call of the group still needs.
using BusyEnds = std::set<std::pair<const Pipe *, bool>>;

class Transfer {
  public:
    explicit Transfer(Call what) : call(std::move(what)) {}
    void read_input();
    // While the call runs, its output is garbage.
    void spoil_output();
    // Moves what it can without waiting, and returns whether the call is over.
    bool progress(BusyEnds &busy);

  private:
    struct Message {
        int peer;
        bool is_outgoing;
        std::vector<char> bytes;
        size_t moved = 0;
        uint64_t end_in_pipe = 0;
    };

    void add_message(int peer, bool is_outgoing, const void *payload, size_t nbytes);
    bool send(Message &message, Pipe &pipe);
    bool receive(Message &message, Pipe &pipe);
    void write_output();

    Call call;
    std::vector<Message> messages;
    bool is_over = false;
};

} // namespace emulated

#endif

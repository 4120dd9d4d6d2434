/* For a framework that hosts the engine: its memory as tensors, and a communicator over its sends and receives. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* A flat f32 tensor over the host's memory, which may be NULL until ddprt_tensor_move gives it some. */
ddprt_status ddprt_tensor_borrow(ddprt_tensor **tensor, ddprt_device *device, size_t count, void *data);
/* Points a borrowed tensor, and all views of it, at other memory. It copies nothing. */
ddprt_status ddprt_tensor_move(ddprt_tensor *tensor, void *data);
/* Comes before the host uses borrowed memory: waits for the work that holds it, and forgets that it was finite. */
ddprt_status ddprt_tensor_hand_back(ddprt_tensor *tensor);
/* Whether ddprt_tensor_data has given out the address, so that the tensor cannot move. */
bool ddprt_tensor_is_pinned(const ddprt_tensor *tensor);

enum { DDPRT_SMALL_MESSAGE_NBYTES = 1 << 16 };

/* A receive takes the peer's oldest send with its tag. That has the same size, unless both are a collective's and
 * small: then the shorter one counts. */
typedef struct {
    void *data;
    size_t nbytes;
    int peer; /* a rank of the root */
    int tag;  /* under 2^30 */
    bool is_sent;
    bool is_of_collective; /* its tag will be used again, and its sender need not wait for the receive */
} ddprt_message;

typedef enum { DDPRT_MESSAGES_FAILED, DDPRT_MESSAGES_PENDING, DDPRT_MESSAGES_DONE } ddprt_messages_state;

typedef enum { DDPRT_MESSAGES_TEST, DDPRT_MESSAGES_WAIT, DDPRT_MESSAGES_START } ddprt_messages_action;

/* The root's thread calls these too, so they must not call Lua. */
typedef struct {
    /* The first call with this address starts the messages, whatever else it does. Those with one peer are tested or
     * waited for in the order that they started in. `state` starts as FAILED, so that a callback which its language has
     * cut short counts as a failure. */
    void (*move)(ddprt_messages_state *state, const ddprt_message *messages, int count, ddprt_messages_action action);
    /* Ends all messages, here and on the other ranks. */
    void (*fail)(const char *message);
} ddprt_messenger;

/* As ddprt_comm_new. Ranks on one host have equal entries in `hosts`. Reductions give the same bits as the MPI module's
 * do for the same placement. */
ddprt_status ddprt_comm_over_messages(ddprt_comm **root, const ddprt_messenger *messenger, int rank, int size,
                                      const int *hosts);

#pragma GCC visibility pop

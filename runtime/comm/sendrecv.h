/* What the two ends of a send tell each other. sendrecv.c moves data through the transport, and sendrecv_nccl.c finds
 * out whether NCCL can move it instead. */
#pragma once

#include "comm/comm.h"

/* A work's slots. */
enum {
    DDPRT_SEND_OFFER,
    DDPRT_RECV_REPLY,
    DDPRT_SEND_DECISION,
    DDPRT_SEND_HEADER,
    DDPRT_SEND_DATA,
    DDPRT_RECV_HEADER,
    DDPRT_SEND_REPLY,
    DDPRT_RECV_DECISION,
    DDPRT_RECV_DATA
};

/* A send's first message has the tag 0. Receives may start out of order after that, so the others count from a tag of
 * the send's own. */
enum { DDPRT_TAG_DATA, DDPRT_TAG_REPLY, DDPRT_TAG_DECISION, DDPRT_TAG_HEADER, DDPRT_TAGS_OF_SEND };

typedef struct {
    uint64_t count;
    ddprt_shape shape;
    int tag;
    ddprt_dtype dtype, travels_as;
    float scale;
    /* An offer to use NCCL gets a reply, and is followed by a decision. If that is no, a plain header follows too. */
    bool is_offer;
    int64_t host_collectives;
    char description[DDPRT_TEXT_NBYTES];
} ddprt_header;

/* A work's scratch. */
typedef struct {
    ddprt_header offer, sent, received;
    struct {
        bool has_begun, has_ended; /* its first message is posted; the offer has had its reply or decision */
        uint8_t reply, decision;   /* 1 for NCCL */
        bool is_over_nccl;
    } out, in;
    uint16_t halves[]; /* of what is sent, and then of what is received, if the call has a 16-bit wire */
} ddprt_transfer;

/* Makes the scratch, unless the work has it. */
ddprt_status ddprt_transfer_open(ddprt_work *work);
/* Describes what the work sends, under a new tag. */
void ddprt_transfer_describe(ddprt_header *header, ddprt_work *work);
/* These move bytes, to and from the rank that is given. */
ddprt_status ddprt_transfer_send(ddprt_work *work, int slot, int to, int tag, const void *data, size_t nbytes);
ddprt_status ddprt_transfer_recv(ddprt_work *work, int slot, int from, int tag, void *data, size_t nbytes);
/* Posts the receive of the sender's first message, unless it has been. */
ddprt_status ddprt_transfer_listen(ddprt_work *work);
/* Checks the offer that has arrived, replies to it, and posts the receive of the decision. */
ddprt_status ddprt_transfer_reply(ddprt_work *work, bool accepts);

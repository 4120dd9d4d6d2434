/* NCCL, loaded by name. What ddprt uses of nccl.h is declared here, so that the module builds without it. */
#pragma once

#include "backend.h"

typedef struct ncclComm *ddprt_nccl_comm;

/* NCCL's own numbers. */
typedef enum { DDPRT_NCCL_SUM = 0, DDPRT_NCCL_MAX = 2 } ddprt_nccl_op;
typedef enum { DDPRT_NCCL_U8 = 1, DDPRT_NCCL_I32 = 2, DDPRT_NCCL_F32 = 7 } ddprt_nccl_dtype;

/* An int result is an ncclResult_t. A ddprt_unique_id is an ncclUniqueId. */
typedef struct {
    int (*GetVersion)(int *version);
    const char *(*GetErrorString)(int result);
    const char *(*GetLastError)(ddprt_nccl_comm comm);
    int (*GetUniqueId)(ddprt_unique_id *id);
    int (*CommInitRank)(ddprt_nccl_comm *comm, int size, ddprt_unique_id id, int rank);
    int (*CommDestroy)(ddprt_nccl_comm comm);
    int (*CommAbort)(ddprt_nccl_comm comm);
    int (*CommGetAsyncError)(ddprt_nccl_comm comm, int *error);
    int (*GroupStart)(void);
    int (*GroupEnd)(void);
    int (*AllReduce)(const void *sent, void *received, size_t count, ddprt_nccl_dtype dtype, ddprt_nccl_op op,
                     ddprt_nccl_comm comm, cudaStream_t stream);
    int (*Broadcast)(const void *sent, void *received, size_t count, ddprt_nccl_dtype dtype, int root,
                     ddprt_nccl_comm comm, cudaStream_t stream);
    int (*AllGather)(const void *sent, void *received, size_t sent_count, ddprt_nccl_dtype dtype, ddprt_nccl_comm comm,
                     cudaStream_t stream);
    int (*Send)(const void *sent, size_t count, ddprt_nccl_dtype dtype, int peer, ddprt_nccl_comm comm,
                cudaStream_t stream);
    int (*Recv)(void *received, size_t count, ddprt_nccl_dtype dtype, int peer, ddprt_nccl_comm comm,
                cudaStream_t stream);
} ddprt_nccl_library;

extern ddprt_nccl_library ddprt_nccl;

/* Fills ddprt_nccl. Safe to repeat. */
ddprt_status ddprt_nccl_load(void);
/* Fills ddprt_nccl with calls to a host instead. `members` is as in `adopt`, and must last. `free` frees `comm`. */
ddprt_status ddprt_nccl_of_host(ddprt_nccl_comm *comm, const ddprt_gpu_group *group, const int *members,
                                int most_messages);
ddprt_status ddprt_nccl_status(int result, const char *doing);

#define DDPRT_NCCL_TRY(call, doing) DDPRT_TRY(ddprt_nccl_status(call, doing))

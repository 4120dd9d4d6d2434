/* libddprt: tensors, collectives and gradient buckets for data-parallel training.
 *
 * This header and ddprt_embed.h are the whole public C interface, and their functions have the symbol version
 * DDPRT_0. Symbols of version DDPRT_INTERNAL are for ddprt's own bindings and modules, and may change in any release.
 *
 * Call it from one thread. Results come first in an argument list. A function that can fail returns a status and
 * leaves its message in ddprt_last_error(). `count` is elements and `nbytes` is bytes; everything counts from 0.
 * Shapes, dtypes and ranges are checked. Pointers and enums are not: pass NULL only where a comment allows it.
 *
 * The Lua bindings' declarations are generated from this file, so declarations here use no macros. */
#ifndef DDPRT_H
#define DDPRT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Basics ---- */

typedef enum { DDPRT_OK, DDPRT_EINVAL, DDPRT_ENOMEM, DDPRT_EIO, DDPRT_EDEVICE, DDPRT_ECOMM } ddprt_status;

/* DDPRT_F64 can be stored, converted and communicated, but has no arithmetic. */
typedef enum { DDPRT_F32, DDPRT_F16, DDPRT_BF16, DDPRT_I32, DDPRT_I64, DDPRT_U8, DDPRT_F64 } ddprt_dtype;

const char *ddprt_version(void);
const char *ddprt_last_error(void);
double ddprt_seconds(void); /* on a monotonic clock */
size_t ddprt_dtype_nbytes(ddprt_dtype dtype);
const char *ddprt_dtype_name(ddprt_dtype dtype);

/* ---- Devices ---- */

typedef struct ddprt_device ddprt_device;

/* A device runs each stream's work in order, and different streams side by side. The CPU runs everything at once. */
typedef enum { DDPRT_STREAM_COMPUTE, DDPRT_STREAM_HOOKS } ddprt_stream_id;

/* `name` is "cpu" or "cuda". Devices live as long as the process. */
ddprt_status ddprt_device_open(ddprt_device **device, const char *name);
const char *ddprt_device_name(const ddprt_device *device);
/* Sets the current stream, on which later operations are queued. */
void ddprt_device_use_stream(ddprt_device *device, ddprt_stream_id stream);
/* Work queued on `later` from now on waits for what `earlier` holds now. */
ddprt_status ddprt_device_order(ddprt_device *device, ddprt_stream_id later, ddprt_stream_id earlier);
bool ddprt_device_stream_is_idle(ddprt_device *device, ddprt_stream_id stream);
ddprt_status ddprt_device_synchronize(ddprt_device *device);
/* Bytes that live tensors hold, on all devices. */
size_t ddprt_memory_in_use(void);

/* The vector path in use once "cpu" is open, and path `index` of those that this CPU can run (NULL past the last). */
const char *ddprt_cpu_path(void);
const char *ddprt_cpu_available_path(int index);
int ddprt_cpu_threads(void);
ddprt_status ddprt_cpu_set_threads(int threads);

/* ---- Tensors ---- */

enum { DDPRT_MAX_DIMS = 8 };

typedef struct {
    int ndim;
    int64_t sizes[DDPRT_MAX_DIMS];
} ddprt_shape;

/* A strided view of reference-counted storage. Every tensor that a function returns needs one ddprt_tensor_free. */
typedef struct ddprt_tensor ddprt_tensor;

/* The contents are undefined. */
ddprt_status ddprt_tensor_new(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype, const ddprt_shape *shape);
/* Wraps contiguous memory of the caller's. `release`, unless NULL, gets `owner` when the last view is gone. */
ddprt_status ddprt_tensor_wrap(ddprt_tensor **tensor, ddprt_device *device, ddprt_dtype dtype, const ddprt_shape *shape,
                               void *data, void (*release)(void *owner), void *owner);
/* Lets go of the storage but keeps the handle, whose later use is an error. Safe to repeat. */
void ddprt_tensor_close(ddprt_tensor *tensor);
void ddprt_tensor_free(ddprt_tensor *tensor);

const ddprt_shape *ddprt_tensor_shape(const ddprt_tensor *tensor);
size_t ddprt_tensor_count(const ddprt_tensor *tensor);
ddprt_dtype ddprt_tensor_dtype(const ddprt_tensor *tensor);
ddprt_device *ddprt_tensor_device(const ddprt_tensor *tensor);
bool ddprt_tensor_is_contiguous(const ddprt_tensor *tensor);
/* The address of a contiguous tensor on its device. It keeps nothing alive. */
ddprt_status ddprt_tensor_data(void **data, const ddprt_tensor *tensor);
/* Makes writes to the storage fail, quoting `reason`, which must outlive it. NULL allows them again. */
void ddprt_tensor_protect(ddprt_tensor *tensor, const char *reason);

/* Views share storage with `tensor`. ddprt_tensor_view keeps the layout if `shape` is NULL, and otherwise needs a
 * contiguous tensor. ddprt_tensor_expand repeats missing leading dimensions and those of size 1, for reading only. */
ddprt_status ddprt_tensor_view(ddprt_tensor **view, const ddprt_tensor *tensor, const ddprt_shape *shape);
ddprt_status ddprt_tensor_narrow(ddprt_tensor **view, const ddprt_tensor *tensor, int dim, int64_t offset,
                                 int64_t length);
ddprt_status ddprt_tensor_permute(ddprt_tensor **view, const ddprt_tensor *tensor, const int *order);
ddprt_status ddprt_tensor_expand(ddprt_tensor **view, const ddprt_tensor *tensor, const ddprt_shape *shape);

/* Copies convert: floats round to nearest, and integers truncate and saturate. Reading waits for the device. */
ddprt_status ddprt_tensor_copy(ddprt_tensor *dst, const ddprt_tensor *src);
ddprt_status ddprt_tensor_write(ddprt_tensor *dst, const void *host, ddprt_dtype host_dtype);
ddprt_status ddprt_tensor_read(void *host, ddprt_dtype host_dtype, const ddprt_tensor *src);

/* ---- Arithmetic ---- */

typedef enum { DDPRT_ABS, DDPRT_SIGN, DDPRT_SQRT, DDPRT_ROUND, DDPRT_FLOOR, DDPRT_EXP, DDPRT_LOG } ddprt_unary;
typedef enum { DDPRT_ASSIGN, DDPRT_ADD, DDPRT_SUB, DDPRT_MUL, DDPRT_DIV, DDPRT_MINIMUM, DDPRT_MAXIMUM } ddprt_binary;
typedef enum { DDPRT_EQ, DDPRT_NE, DDPRT_LT, DDPRT_LE, DDPRT_GT, DDPRT_GE } ddprt_comparison;
typedef enum {
    DDPRT_STAT_SUM,
    DDPRT_STAT_MEAN,
    DDPRT_STAT_MIN,
    DDPRT_STAT_MAX,
    DDPRT_STAT_DOT,
    DDPRT_STAT_NORM
} ddprt_statistic;
typedef enum { DDPRT_UNIFORM, DDPRT_NORMAL } ddprt_distribution;

/* The second operand is `number` if `other` is NULL. Otherwise it is `other`, of x's shape or of one element, and
 * DDPRT_ADD and DDPRT_SUB scale it by `number`. Masks are u8, and true where not zero. */
ddprt_status ddprt_tensor_unary(ddprt_tensor *x, ddprt_unary op);
ddprt_status ddprt_tensor_binary(ddprt_tensor *x, ddprt_binary op, const ddprt_tensor *other, double number);
ddprt_status ddprt_tensor_compare(ddprt_tensor *mask, const ddprt_tensor *x, ddprt_comparison op,
                                  const ddprt_tensor *other, double number);
/* Keeps x where the mask is true, and takes the operand elsewhere. */
ddprt_status ddprt_tensor_where(ddprt_tensor *x, const ddprt_tensor *mask, const ddprt_tensor *other, double number);
/* Fills the one element of `out`. `y` is for DDPRT_STAT_DOT; `p` is for DDPRT_STAT_NORM, where 0 counts non-zeros. */
ddprt_status ddprt_tensor_statistic(ddprt_tensor *out, ddprt_statistic op, const ddprt_tensor *x, const ddprt_tensor *y,
                                    double p);
ddprt_status ddprt_tensor_sum_along(ddprt_tensor *out, const ddprt_tensor *x, int dim, bool accumulate);
/* c = alpha a b + beta c, of matrices or of equal batches of them. With beta 0, c is not read. */
ddprt_status ddprt_tensor_matmul(ddprt_tensor *c, const ddprt_tensor *a, const ddprt_tensor *b, double alpha,
                                 double beta);
/* Makes the columns of a matrix, or of each in a batch, orthonormal. Zero or dependent ones are drawn from `seed`. */
ddprt_status ddprt_tensor_orthonormalize(ddprt_tensor *x, uint64_t seed);
/* Uniform on [a, b), or normal with mean a and deviation b. The same `key` and `draw` give the same values. */
ddprt_status ddprt_tensor_random(ddprt_tensor *x, ddprt_distribution distribution, double a, double b, uint64_t key,
                                 uint64_t draw);
/* Fills an i32 tensor with distinct values from [0, population), in random order. */
ddprt_status ddprt_tensor_sample(ddprt_tensor *x, int64_t population, uint64_t key, uint64_t draw);

/* ---- Selection ---- */

enum { DDPRT_FLAT = -1 }; /* in place of a dimension: all elements, in row-major order */

/* `selected` is how many of the mask are true, as DDPRT_STAT_NORM with p = 0 counts them. */
ddprt_status ddprt_tensor_pack(ddprt_tensor **packed, const ddprt_tensor *x, const ddprt_tensor *mask, size_t selected);
ddprt_status ddprt_tensor_unpack(ddprt_tensor *x, const ddprt_tensor *mask, const ddprt_tensor *packed);
ddprt_status ddprt_tensor_nonzero(ddprt_tensor **positions, const ddprt_tensor *mask, size_t selected);
/* `positions` is i32 or i64. Along a dimension it is a vector, which picks whole slices, or has x's other sizes. */
ddprt_status ddprt_tensor_gather(ddprt_tensor **values, const ddprt_tensor *x, const ddprt_tensor *positions, int dim);
ddprt_status ddprt_tensor_scatter(ddprt_tensor *x, const ddprt_tensor *positions, const ddprt_tensor *values, int dim,
                                  bool add);
/* The k largest, in order of position. The lower position wins a tie. Positions are i32. */
ddprt_status ddprt_tensor_topk(ddprt_tensor **values, ddprt_tensor **positions, const ddprt_tensor *x, int64_t k,
                               int dim, bool by_magnitude);
/* Keeps the low 1 to 16 bits of each u8 or i32, with no gaps, the first value in the lowest bits of the first byte.
 * Unpacking gives u8 up to 8 bits, and i32 above. */
ddprt_status ddprt_tensor_pack_bits(ddprt_tensor **packed, const ddprt_tensor *x, int bits);
ddprt_status ddprt_tensor_unpack_bits(ddprt_tensor **x, const ddprt_tensor *packed, int bits, size_t count);

/* ---- Low-rank compression: PowerSGD's passes, each over all the matrices of a flat buffer ---- */

/* The next `count` values of the buffer, as rows x columns padded with zeros. At rank 0 they are sent as they are. */
typedef struct {
    int64_t count, rows, columns, rank;
} ddprt_lowrank_part;

typedef struct ddprt_lowrank ddprt_lowrank;
typedef enum { DDPRT_FACTOR_P, DDPRT_FACTOR_Q } ddprt_factor;

/* A factor is a flat f32 tensor that holds each part's columns in turn. P holds the parts of rank 0 too. */
ddprt_status ddprt_lowrank_new(ddprt_lowrank **plan, ddprt_device *device, const ddprt_lowrank_part *parts,
                               size_t part_count);
void ddprt_lowrank_free(ddprt_lowrank *plan);
size_t ddprt_lowrank_count(const ddprt_lowrank *plan, ddprt_factor which);
ddprt_status ddprt_lowrank_orthonormalize(ddprt_tensor *factor, const ddprt_lowrank *plan, ddprt_factor which,
                                          uint64_t seed);
/* P = M Q, where M is the buffer once the residual (it may be NULL) has been added to it. */
ddprt_status ddprt_lowrank_project(ddprt_tensor *p, ddprt_tensor *buffer, const ddprt_lowrank *plan,
                                   const ddprt_tensor *residual, const ddprt_tensor *q);
/* Q = M'P, where M is the buffer. */
ddprt_status ddprt_lowrank_backproject(ddprt_tensor *q, const ddprt_lowrank *plan, const ddprt_tensor *buffer,
                                       const ddprt_tensor *p);
/* buffer = P Q'. First, unless both are NULL, residual = buffer - P own_q'. */
ddprt_status ddprt_lowrank_reconstruct(ddprt_tensor *buffer, ddprt_tensor *residual, const ddprt_lowrank *plan,
                                       const ddprt_tensor *p, const ddprt_tensor *q, const ddprt_tensor *own_q);

/* ---- Codecs: a float buffer to a payload, and the payloads of `senders` ranks to their mean ----
 *
 * With a residual (it may be NULL) an encoder takes buffer + residual, and leaves in the residual what the payload
 * does not carry. Packed payloads are i32 vectors; docs/formats.md gives their layouts. */

/* The k largest in magnitude, in order of position, which is the order that the decoder needs. */
ddprt_status ddprt_topk_encode(ddprt_tensor **values, ddprt_tensor **positions, ddprt_tensor *residual,
                               const ddprt_tensor *buffer, int64_t k);
ddprt_status ddprt_topk_decode(ddprt_tensor *buffer, const ddprt_tensor *const *values,
                               const ddprt_tensor *const *positions, size_t senders);

/* One bit a value, and the mean magnitude of each of the parts that `counts` cuts the buffer into. */
ddprt_status ddprt_sign_encode(ddprt_tensor **payload, ddprt_tensor *residual, const ddprt_tensor *buffer,
                               const size_t *counts, size_t part_count);
ddprt_status ddprt_sign_decode(ddprt_tensor *buffer, const ddprt_tensor *const *payloads, size_t senders,
                               const size_t *counts, size_t part_count);

typedef struct {
    int bits;        /* 2, 4 or 8 */
    size_t block;    /* values that share a minimum and a maximum */
    bool stochastic; /* the encoder rounds at random, by `key` and `draw`, and so without bias */
    uint64_t key, draw;
} ddprt_quantizer;

/* The i32 words of the payload for `count` values. The quantizer must be valid. */
size_t ddprt_quantize_size(size_t count, const ddprt_quantizer *quantizer);
ddprt_status ddprt_quantize_encode(ddprt_tensor **payload, const ddprt_tensor *buffer,
                                   const ddprt_quantizer *quantizer);
ddprt_status ddprt_quantize_decode(ddprt_tensor *buffer, const ddprt_tensor *const *payloads, size_t senders,
                                   const ddprt_quantizer *quantizer);

/* ---- An MPI job: these load the module libddprt_mpi.so ---- */

typedef struct ddprt_comm ddprt_comm;

/* Joins the ranks that mpirun or srun started, or is the only one. The job then manages the process: it sets the thread
 * count, leaves when the process exits, and ends all ranks with one message if a collective fails or times out.
 * A program that wants none of that makes its communicator with ddprt_comm_new, in ddprt_embed.h. */
ddprt_status ddprt_world(ddprt_comm **world);
ddprt_status ddprt_job_set_timeout(double seconds);
/* Turns the cross-rank check off or on for the collectives of this header. It loads no module. */
void ddprt_job_set_checked(bool compare_calls);
/* Ends every rank. One of them prints `message`, once for all the ranks that gave it. If the module cannot be loaded,
 * it prints the message and returns. */
void ddprt_job_abort(const char *message);

/* ---- Collectives ----
 *
 * Every rank of `comm` makes the same calls in the same order. A call queues its work, which keeps its tensors alive;
 * the caller frees `*work`. Using one of the tensors waits for the work. Tensors are contiguous. Every rank gets the
 * same bits. In an MPI job sums are made in f32 or wider, in an order that depends on which ranks share a host. On a
 * device, waiting for work orders the current stream after it, and need not wait for the device.
 *
 * A root communicator and its splits share one queue. After a mismatch, a timeout or a transport's error, all of
 * their unfinished and later collectives fail with that message. */

typedef struct ddprt_work ddprt_work;
typedef enum { DDPRT_SUM, DDPRT_MEAN, DDPRT_PRODUCT, DDPRT_MIN, DDPRT_MAX } ddprt_reduction;

int ddprt_comm_rank(const ddprt_comm *comm);
int ddprt_comm_size(const ddprt_comm *comm);
/* Every rank of `comm` calls it, and waits. Members are ordered by `key`. A negative `color` gives NULL. */
ddprt_status ddprt_comm_split(ddprt_comm **part, ddprt_comm *comm, int color, int key);
/* The same ranks, but f32 travels as `wire`: f16, scaled by a power of two that fits it; bf16; or f32 again. Results
 * are rounded to it too. With one rank nothing travels, so nothing is rounded. A split of it is plain. */
ddprt_status ddprt_comm_with_wire(ddprt_comm **narrowed, ddprt_comm *comm, ddprt_dtype wire);

ddprt_status ddprt_comm_barrier(ddprt_work **work, ddprt_comm *comm);
ddprt_status ddprt_comm_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, ddprt_reduction op);
ddprt_status ddprt_comm_reduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, ddprt_reduction op, int root);
ddprt_status ddprt_comm_broadcast(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *x, int root);
/* `counts` has an entry a rank: its share of `all`. */
ddprt_status ddprt_comm_allgather(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *all, const ddprt_tensor *mine,
                                  const size_t *counts);
ddprt_status ddprt_comm_reduce_scatter(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *mine, const ddprt_tensor *all,
                                       const size_t *counts, ddprt_reduction op);
/* What one rank sends another must be as many as that one receives from it. */
ddprt_status ddprt_comm_alltoall(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *received,
                                 const size_t *received_counts, const ddprt_tensor *sent, const size_t *sent_counts);
/* Either tensor may be NULL. It involves only the ranks named, and does not hold up later calls. */
ddprt_status ddprt_comm_sendrecv(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *received, int from,
                                 const ddprt_tensor *sent, int to);

/* Whether waiting would return at once, with success or a failure. It moves the queue on, and never blocks. */
bool ddprt_work_poll(ddprt_work *work);
ddprt_status ddprt_work_wait(ddprt_work *work);
void ddprt_work_free(ddprt_work *work); /* the work still completes */

/* ---- Buckets and built-in hooks ---- */

/* Flat f32 gradients and weights, of which each parameter has a view. */
typedef struct ddprt_bucket ddprt_bucket;

/* Gives each parameter, in model order, its bucket. The last parameter starts bucket 0. Returns the bucket count. */
size_t ddprt_bucket_assign(size_t *buckets, const size_t *counts, size_t parameter_count, double bucket_mb);
ddprt_status ddprt_bucket_new(ddprt_bucket **bucket, ddprt_device *device, const ddprt_shape *shapes,
                              size_t parameter_count);
void ddprt_bucket_free(ddprt_bucket *bucket);
/* New views of one parameter, or of the whole buffer for DDPRT_FLAT. */
ddprt_status ddprt_bucket_gradient(ddprt_tensor **view, const ddprt_bucket *bucket, int64_t parameter);
ddprt_status ddprt_bucket_weight(ddprt_tensor **view, const ddprt_bucket *bucket, int64_t parameter);

/* If `buffer` holds an inf or a NaN, zeroes all of it and raises `flag` (one i32). */
ddprt_status ddprt_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag);
/* The default hook: leaves the ranks' mean in `buffer`. */
ddprt_status ddprt_hook_allreduce(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer);
/* The same, with an f32 buffer travelling in 16 bits. */
ddprt_status ddprt_hook_fp16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer);
ddprt_status ddprt_hook_bf16(ddprt_work **work, ddprt_comm *comm, ddprt_tensor *buffer);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif

#include "storage/pieces.h"

#include <stdlib.h>

enum { LARGEST_PIECE_NBYTES = 4 << 20 };

typedef struct {
    bool filling;
    ddprt_piece_fn *visit;
    void *context;
} walk;

/* Halves the outermost dimension that can be halved until the part fits the piece's memory. */
static ddprt_status visit_part(const walk *how, ddprt_tensor part, ddprt_piece piece) {
    size_t element_nbytes = ddprt_dtype_nbytes(part.dtype);
    if (part.count * element_nbytes <= LARGEST_PIECE_NBYTES) {
        piece.nbytes = part.count * element_nbytes;
        piece.shape = &part.shape;
        if (!how->filling)
            DDPRT_TRY(ddprt_tensor_read(piece.host, part.dtype, &part));
        DDPRT_TRY(how->visit(how->context, &piece));
        return how->filling ? ddprt_tensor_write(&part, piece.host, part.dtype) : DDPRT_OK;
    }
    int dim = 0;
    while (part.shape.sizes[dim] == 1)
        dim++;
    int64_t size = part.shape.sizes[dim], half = size / 2;
    size_t slice_count = part.count / size;
    part.shape.sizes[dim] = half;
    part.count = slice_count * half;
    DDPRT_TRY(visit_part(how, part, piece));
    part.data += half * part.strides[dim] * element_nbytes;
    part.shape.sizes[dim] = size - half;
    part.count = slice_count * (size - half);
    piece.offsets[dim] += half;
    return visit_part(how, part, piece);
}

ddprt_status ddprt_tensor_each_piece(const ddprt_tensor *tensor, bool filling, ddprt_piece_fn *visit, void *context) {
    DDPRT_TRY(ddprt_tensor_claim(tensor, filling));
    size_t nbytes = tensor->count * ddprt_dtype_nbytes(tensor->dtype);
    if (nbytes == 0)
        return DDPRT_OK;
    if (tensor->device->backend.is_host && ddprt_tensor_is_contiguous(tensor))
        return visit(context, &(ddprt_piece){.host = tensor->data, .nbytes = nbytes, .shape = &tensor->shape});
    void *host = malloc(nbytes < LARGEST_PIECE_NBYTES ? nbytes : LARGEST_PIECE_NBYTES);
    DDPRT_TRY(ddprt_expect_memory(host));
    ddprt_status status = visit_part(&(walk){filling, visit, context}, *tensor, (ddprt_piece){.host = host});
    free(host);
    return status;
}

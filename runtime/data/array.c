/* Arrays in files: mapped as they lie, or read and converted a piece at a time. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "data/reader.h"
#include "data/rounding.h"

enum { MAPPED_FROM = 1 << 20, PIECE_NBYTES = 1 << 16 };

static const bool HOST_IS_BIG_ENDIAN = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;

static ddprt_status dtype_for(ddprt_dtype *dtype, const ddprt_stored_array *stored) {
    int nbytes = stored->element_nbytes;
    bool is_known = nbytes == 1 || nbytes == 2 || nbytes == 4 || nbytes == 8;
    switch (stored->kind) {
    case DDPRT_STORED_FLOAT: *dtype = nbytes == 2 ? DDPRT_F16 : DDPRT_F32, is_known = is_known && nbytes > 1; break;
    case DDPRT_STORED_BFLOAT: *dtype = DDPRT_BF16, is_known = nbytes == 2; break;
    case DDPRT_STORED_SIGNED: *dtype = nbytes == 8 ? DDPRT_I64 : DDPRT_I32; break;
    case DDPRT_STORED_UNSIGNED: *dtype = nbytes == 1 ? DDPRT_U8 : nbytes == 2 ? DDPRT_I32 : DDPRT_I64; break;
    default: *dtype = DDPRT_U8, is_known = nbytes == 1;
    }
    return is_known ? DDPRT_OK : ddprt_fail(DDPRT_EINVAL, "no such number has %d bytes", nbytes);
}

typedef union {
    uint8_t u8[PIECE_NBYTES];
    int8_t i8[PIECE_NBYTES];
    uint16_t u16[PIECE_NBYTES / 2];
    int16_t i16[PIECE_NBYTES / 2];
    uint32_t u32[PIECE_NBYTES / 4];
    uint64_t u64[PIECE_NBYTES / 8];
    double f64[PIECE_NBYTES / 8];
} piece_of_array;

static void swap_bytes(piece_of_array *piece, size_t count, int nbytes) {
    for (size_t i = 0; nbytes == 2 && i < count; i++)
        piece->u16[i] = __builtin_bswap16(piece->u16[i]);
    for (size_t i = 0; nbytes == 4 && i < count; i++)
        piece->u32[i] = __builtin_bswap32(piece->u32[i]);
    for (size_t i = 0; nbytes == 8 && i < count; i++)
        piece->u64[i] = __builtin_bswap64(piece->u64[i]);
}

/* The columns of an array of doubles, which lie along its last dimension. `run` values in a row are of one column. */
typedef struct {
    ddprt_rounding *columns;
    size_t count, run, column, done_in_run;
} narrowing;

static ddprt_status begin_narrowing(narrowing *n, const ddprt_stored_array *stored, size_t count) {
    enum { FEWEST_ROWS = 3 }; /* two numbers are often close by chance */
    const ddprt_shape *shape = &stored->shape;
    size_t columns = shape->ndim < 2 ? 1 : shape->sizes[stored->is_fortran ? 0 : shape->ndim - 1];
    n->count = count > 0 && count / columns >= FEWEST_ROWS ? columns : 1;
    n->run = stored->is_fortran ? count / n->count : 1;
    n->columns = malloc(n->count * sizeof *n->columns);
    DDPRT_TRY(ddprt_expect_memory(n->columns));
    ddprt_rounding_clear(n->columns, n->count);
    return DDPRT_OK;
}

static float narrow(narrowing *n, double number) {
    float rounded = ddprt_rounding_add(&n->columns[n->column], number, 0);
    if (++n->done_in_run == n->run) {
        n->done_in_run = 0;
        n->column = n->column + 1 == n->count ? 0 : n->column + 1;
    }
    return rounded;
}

static ddprt_status expect_no_loss(const narrowing *n, const char *path) {
    for (size_t i = 0; i < n->count; i++)
        if (ddprt_rounding_is_lossy(&n->columns[i]))
            return ddprt_fail(DDPRT_EINVAL,
                              "%s: column %zu runs from %.16g to %.16g, and f32 would round that by up to %.3g: "
                              "standardise it before saving, or save float32 to accept the loss",
                              path, i + 1, n->columns[i].least, n->columns[i].greatest, n->columns[i].error);
    return DDPRT_OK;
}

/* Returns whether every value fits its new dtype. */
static bool convert(void *values, const piece_of_array *piece, size_t count, ddprt_stored_kind kind, int nbytes,
                    narrowing *doubles) {
    int misfits = 0;
    if (doubles->columns) {
        for (size_t i = 0; i < count; i++) {
            float narrowed = ((float *)values)[i] = narrow(doubles, piece->f64[i]);
            misfits |= (fabsf(narrowed) == INFINITY) & (fabs(piece->f64[i]) != INFINITY);
        }
    } else if (kind == DDPRT_STORED_SIGNED && nbytes <= 2) {
        for (size_t i = 0; i < count; i++)
            ((int32_t *)values)[i] = nbytes == 1 ? piece->i8[i] : piece->i16[i];
    } else if (kind == DDPRT_STORED_UNSIGNED && nbytes == 2) {
        for (size_t i = 0; i < count; i++)
            ((int32_t *)values)[i] = piece->u16[i];
    } else if (kind == DDPRT_STORED_UNSIGNED && nbytes > 2) {
        for (size_t i = 0; i < count; i++)
            misfits |= (((int64_t *)values)[i] = (int64_t)(nbytes == 4 ? piece->u32[i] : piece->u64[i])) < 0;
    } else {
        memcpy(values, piece, count * nbytes);
    }
    return !misfits;
}

static ddprt_status read_pieces(ddprt_tensor *array, ddprt_reader *reader, const char *path,
                                const ddprt_stored_array *stored, narrowing *doubles) {
    int nbytes = stored->element_nbytes;
    if (stored->kind == DDPRT_STORED_FLOAT && nbytes == 8)
        DDPRT_TRY(begin_narrowing(doubles, stored, array->count));
    piece_of_array piece;
    uint64_t skipped;
    DDPRT_TRY(ddprt_reader_skip(&skipped, reader, stored->offset));
    for (size_t done = 0, count, got; done < array->count; done += count) {
        count = array->count - done < sizeof piece / nbytes ? array->count - done : sizeof piece / nbytes;
        DDPRT_TRY(ddprt_reader_read(&got, &piece, reader, count * nbytes));
        if (got < count * nbytes)
            return ddprt_fail(DDPRT_EIO, "%s is cut short: it ends inside shape %s", path, DDPRT_SHAPE_OF(array));
        if (stored->is_big_endian != HOST_IS_BIG_ENDIAN)
            swap_bytes(&piece, count, nbytes);
        if (!convert(array->data + done * ddprt_dtype_nbytes(array->dtype), &piece, count, stored->kind, nbytes,
                     doubles))
            return ddprt_fail(DDPRT_EINVAL, "%s has a value that is too large for %s", path,
                              ddprt_dtype_name(array->dtype));
    }
    /* Reading on to the end makes zlib compare its checksum. */
    DDPRT_TRY(ddprt_reader_skip(&skipped, reader, ddprt_reader_is_gzipped(reader) ? UINT64_MAX : 0));
    return expect_no_loss(doubles, path);
}

static ddprt_status read_whole(ddprt_tensor **array, const char *path, const ddprt_stored_array *stored,
                               ddprt_dtype dtype) {
    ddprt_device *cpu;
    ddprt_reader *reader;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu"));
    DDPRT_TRY(ddprt_reader_open(&reader, path));
    narrowing doubles = {0};
    ddprt_status status = ddprt_tensor_new(array, cpu, dtype, &stored->shape);
    if (status == DDPRT_OK)
        status = ddprt_tensor_deliver(array, read_pieces(*array, reader, path, stored, &doubles));
    free(doubles.columns);
    ddprt_reader_free(reader);
    return status;
}

ddprt_status ddprt_array_read(ddprt_tensor **array, const char *path, const ddprt_stored_array *stored) {
    ddprt_dtype dtype;
    size_t count, nbytes = stored->element_nbytes;
    DDPRT_TRY(dtype_for(&dtype, stored));
    DDPRT_TRY(ddprt_shape_count(&count, &stored->shape));
    bool is_as_in_memory =
        nbytes == ddprt_dtype_nbytes(dtype) && stored->offset % nbytes == 0 &&
        (nbytes == 1 || (stored->is_big_endian == HOST_IS_BIG_ENDIAN && stored->kind != DDPRT_STORED_UNSIGNED));
    *array = NULL;
    if (is_as_in_memory && count * nbytes >= MAPPED_FROM)
        DDPRT_TRY(ddprt_map_array(array, path, stored->offset, count * nbytes, dtype, &stored->shape));
    if (!*array)
        DDPRT_TRY(read_whole(array, path, stored, dtype));
    ddprt_tensor_protect(*array, "it holds a file's data; change a clone");
    return DDPRT_OK;
}

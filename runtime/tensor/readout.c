/* Reading a device's numbers without waiting for its queue: later, or from what the host knows already. */
#include <math.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "tensor/tensor.h"

struct ddprt_readout {
    ddprt_device *device;
    uint64_t *pinned;
    int count;
    void *newest; /* of the events */
    struct {
        ddprt_dtype dtype;
        void *event;
    } slots[];
};

ddprt_status ddprt_readout_new(ddprt_readout **readout, ddprt_device *device, int slots) {
    ddprt_device *cpu;
    DDPRT_TRY(ddprt_device_open(&cpu, "cpu")); /* whose kernels convert the values */
    ddprt_readout *made = calloc(1, sizeof *made + slots * sizeof *made->slots);
    DDPRT_TRY(ddprt_expect_memory(made));
    made->device = device;
    made->count = slots;
    ddprt_status status = device->backend.async->pin((void **)&made->pinned, slots * sizeof *made->pinned);
    if (status == DDPRT_OK)
        *readout = made;
    else
        free(made);
    return status;
}

void ddprt_readout_free(ddprt_readout *readout) {
    const ddprt_async *async = readout->device->backend.async;
    if (readout->newest && !async->is_reached(readout->newest))
        async->wait(readout->newest);
    for (int slot = 0; slot < readout->count; slot++)
        if (readout->slots[slot].event)
            async->destroy(readout->slots[slot].event);
    async->unpin(readout->pinned);
    free(readout);
}

ddprt_status ddprt_readout_start(ddprt_readout *readout, int slot, const ddprt_tensor *scalar) {
    const ddprt_async *async = readout->device->backend.async;
    ddprt_stream *stream = ddprt_device_stream(readout->device);
    DDPRT_TRY(ddprt_tensor_claim(scalar, false));
    readout->slots[slot].dtype = scalar->dtype;
    DDPRT_TRY(async->start_download(readout->pinned + slot, scalar->data, ddprt_dtype_nbytes(scalar->dtype), stream));
    DDPRT_TRY(async->record(&readout->slots[slot].event, stream, false));
    readout->newest = readout->slots[slot].event;
    return DDPRT_OK;
}

bool ddprt_readout_has_arrived(const ddprt_readout *readout, int slot) {
    return readout->device->backend.async->is_reached(readout->slots[slot].event);
}

ddprt_status ddprt_readout_wait(ddprt_readout *readout, int slot) {
    DDPRT_TRY(readout->device->backend.async->wait(readout->slots[slot].event));
    return ddprt_device_check(readout->device);
}

double ddprt_readout_value(const ddprt_readout *readout, int slot) {
    double value;
    ddprt_cpu.kernels.convert(&value, DDPRT_F64, readout->pinned + slot, readout->slots[slot].dtype, 1, NULL);
    return isnan(value) ? NAN : value; /* LuaJIT would take a GPU's NaN for a pointer */
}

/* ---- Labels ---- */

enum { MOST_LABELS = 1 << 20 };

/* The host's copy of a contiguous tensor's values, if it has one. */
static const int32_t *known_labels(const ddprt_tensor *tensor) {
    const ddprt_storage *storage = tensor->storage;
    if (!storage || !storage->labels || storage->labels->version != storage->version || storage->is_pinned ||
        storage->labels->dtype != tensor->dtype || !ddprt_tensor_is_contiguous(tensor))
        return NULL;
    return storage->labels->values + (tensor->data - storage->data) / ddprt_dtype_nbytes(tensor->dtype);
}

static bool may_be_labels(const ddprt_tensor *dst, const ddprt_tensor *src) {
    bool are_bytes = dst->dtype == DDPRT_U8 && src->dtype == DDPRT_U8 && dst->shape.ndim == 1;
    return (dst->dtype == DDPRT_I32 || dst->dtype == DDPRT_I64 || are_bytes) && dst->storage->block &&
           dst->count <= MOST_LABELS && dst->count > 0 && dst->count == src->count &&
           dst->count * ddprt_dtype_nbytes(dst->dtype) == dst->storage->nbytes && ddprt_tensor_is_contiguous(dst) &&
           ddprt_tensor_is_contiguous(src);
}

void ddprt_tensor_note_labels(const ddprt_tensor *dst, const ddprt_tensor *src) {
    if (dst->device->backend.is_host || !may_be_labels(dst, src))
        return;
    bool is_upload = src->device->backend.is_host;
    const void *values = is_upload ? (const void *)src->data : known_labels(src);
    ddprt_labels *labels = values ? malloc(sizeof *labels + dst->count * sizeof(int32_t)) : NULL;
    if (!labels)
        return;
    labels->version = dst->storage->version;
    labels->dtype = dst->dtype;
    ddprt_cpu.kernels.convert(labels->values, DDPRT_I32, values, is_upload ? src->dtype : DDPRT_I32, dst->count, NULL);
    free(dst->storage->labels);
    dst->storage->labels = labels;
}

double ddprt_tensor_count_labels(const ddprt_tensor *labels, int32_t ignored) {
    const int32_t *values = known_labels(labels);
    size_t count = 0;
    for (size_t i = 0; values && i < labels->count; i++)
        count += values[i] != ignored;
    return values ? (double)count : -1;
}

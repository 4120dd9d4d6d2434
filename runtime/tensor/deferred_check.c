#include "tensor/deferred_check.h"

#include "device/comm_stream.h"
#include "internal/counters.h"
#include "internal/training.h"
#include "tensor/operation.h"

/* On the CPU a smaller buffer is still in cache when the hook reads it. */
enum { DEFERRED_FROM = 1 << 16 };

/* Whoever claims the memory of either makes the check first. */
static ddprt_hold on_buffer, on_flag;

/* Of a check on a GPU. */
static float deferred_scale;
static ddprt_stream_id deferred_on;

static void end_holds(void) {
    ddprt_hold_end(&on_buffer);
    ddprt_hold_end(&on_flag);
    on_buffer.view = on_flag.view = NULL;
}

/* It runs on the stream that deferred it, whichever asks. The device reports any failure at its next check. */
static void check_on_gpu(const ddprt_tensor *buffer, float divisor) {
    ddprt_device *device = buffer->device;
    ddprt_stream_id asking = device->current;
    device->current = deferred_on;
    device->backend.comm_stream->check_and_divide((float *)buffer->data, (int32_t *)on_flag.view->data, deferred_scale,
                                                  divisor, buffer->count, ddprt_device_stream(device));
    ddprt_tensor_note_use(buffer, true);
    ddprt_device_note_check(device);
    device->current = asking;
    size_t passes = deferred_scale == 1 && divisor == 1 ? 1 : 2;
    ddprt_tensor_counters()->deferred_check_nbytes += (double)(passes * buffer->count * sizeof(float));
}

static void check_on_cpu(const ddprt_tensor *buffer) {
    double started = ddprt_seconds();
    ddprt_operation op = ddprt_operation_begin(buffer);
    op.kernels->check_finite((float *)buffer->data, (int32_t *)on_flag.view->data, 1, buffer->count, op.stream);
    ddprt_tensor_counters()->deferred_check_seconds += ddprt_seconds() - started;
    ddprt_tensor_counters()->deferred_check_nbytes += (double)(buffer->count * sizeof(float));
}

void ddprt_finish_deferred_check(void) {
    const ddprt_tensor *buffer = on_buffer.view;
    if (!buffer)
        return;
    if (buffer->device->backend.is_host)
        check_on_cpu(buffer);
    else
        check_on_gpu(buffer, 1);
    ddprt_tensor_note_finite(buffer);
    end_holds();
}

static ddprt_status wait_for_check(ddprt_work *none) {
    ddprt_finish_deferred_check();
    return DDPRT_OK;
}

static bool can_wait(const ddprt_tensor *buffer, const ddprt_tensor *flag, float scale) {
    bool gains = buffer->device->backend.is_host ? buffer->count >= DEFERRED_FROM && scale == 1 : buffer->count > 0;
    return gains && flag->device == buffer->device && buffer->dtype == DDPRT_F32 &&
           ddprt_tensor_is_contiguous(buffer) && buffer->storage &&
           !buffer->storage->is_pinned; /* a pointer reads it with no claim */
}

ddprt_status ddprt_defer_check_finite(ddprt_tensor *buffer, ddprt_tensor *flag, float scale) {
    ddprt_finish_deferred_check();
    if (!can_wait(buffer, flag, scale))
        return ddprt_scale_and_check_finite(buffer, flag, scale);
    DDPRT_TRY(ddprt_tensor_expect_flag(flag));
    DDPRT_TRY(ddprt_tensor_claim(buffer, true));
    ddprt_tensor *held_buffer, *held_flag;
    DDPRT_TRY(ddprt_tensor_share(&held_buffer, buffer));
    DDPRT_TRY(ddprt_tensor_deliver(&held_buffer, ddprt_tensor_share(&held_flag, flag)));
    ddprt_hold_begin(&on_buffer, held_buffer, true, wait_for_check, NULL);
    ddprt_hold_begin(&on_flag, held_flag, true, wait_for_check, NULL);
    deferred_scale = scale;
    deferred_on = buffer->device->current;
    return DDPRT_OK;
}

static bool waits_for(const ddprt_tensor *buffer) {
    return on_buffer.view && ddprt_tensor_is_all_of(buffer, on_buffer.view);
}

ddprt_status ddprt_divide_in_deferred_check(bool *is_divided, const ddprt_tensor *buffer, float divisor) {
    *is_divided = waits_for(buffer) && !buffer->device->backend.is_host && deferred_on == buffer->device->current;
    if (!*is_divided)
        return DDPRT_OK;
    check_on_gpu(buffer, divisor);
    end_holds();
    return ddprt_device_check(buffer->device);
}

ddprt_tensor *ddprt_take_deferred_check(const ddprt_tensor *buffer) {
    ddprt_tensor *flag;
    if (!waits_for(buffer) || !buffer->device->backend.is_host || ddprt_tensor_share(&flag, on_flag.view) != DDPRT_OK)
        return NULL;
    end_holds();
    return flag;
}

/* The kernels that only the training loop needs. */
#include "optim.h"
#include "path.h"
#include "softmax.h"

/* Multiplies x[i] if `scales`, and returns the larger of its magnitude's bits and `largest`. */
DDPRT_INLINE uint32_t scan_value(uint32_t largest, float *x, size_t i, bool scales, float scale) {
    uint32_t magnitude = ddprt_bits_of(scales ? x[i] *= scale : x[i]) & 0x7fffffffU;
    return magnitude > largest ? magnitude : largest;
}

/* Returns whether all are finite. It reads four quarters side by side, which memory delivers faster than one run. */
DDPRT_INLINE bool scan(float *x, size_t count, bool scales, float scale) {
    uint32_t largest = 0;
    size_t quarter = count / 4;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < quarter; i++) {
        uint32_t of_four = scan_value(0, x, i, scales, scale);
        of_four = scan_value(of_four, x, quarter + i, scales, scale);
        of_four = scan_value(of_four, x, 2 * quarter + i, scales, scale);
        of_four = scan_value(of_four, x, 3 * quarter + i, scales, scale);
        largest = of_four > largest ? of_four : largest;
    }
    for (size_t i = 4 * quarter; i < count; i++)
        largest = scan_value(largest, x, i, scales, scale);
    return largest < 0x7f800000U;
}

bool ON_PATH(all_finite)(const float *x, size_t count) {
    return scan((float *)x, count, false, 1);
}

static bool check_chunk(float *x, float scale, size_t count) {
    return scale == 1 ? ON_PATH(all_finite)(x, count) : scan(x, count, true, scale);
}

void ON_PATH(check_finite)(float *x, int32_t *flag, float scale, size_t count, ddprt_stream *stream) {
    bool finite = true;
    if (count < THREADED_FROM) { /* entering OpenMP would cost more than a small bucket's scan */
        finite = check_chunk(x, scale, count);
    } else {
#pragma omp parallel for schedule(static) reduction(&& : finite)
        for (size_t done = 0; done < count; done += CHUNK) {
            /* The scan goes from the end, so that the start is in cache for the hook. */
            size_t length = least(CHUNK, count - done);
            finite = finite && check_chunk(x + count - done - length, scale, length);
        }
    }
    if (finite)
        return;
    memset(x, 0, count * sizeof *x);
    __atomic_store_n(flag, 1, __ATOMIC_RELAXED); /* the communication thread may be reading it */
}

DDPRT_INLINE void sgd_loop(float *restrict weights, float *restrict velocity, const float *restrict gradients,
                           ddprt_sgd settings, bool momentum, size_t count) {
    for (size_t i = 0; i < count; i++) {
        float moving = momentum ? velocity[i] : 0;
        weights[i] -= settings.lr * ddprt_sgd_direction(momentum ? &moving : NULL, weights[i], gradients[i], settings);
        if (momentum)
            velocity[i] = moving;
    }
}

void ON_PATH(sgd)(float *weights, float *velocity, const float *gradients, ddprt_sgd settings, size_t count,
                  ddprt_stream *stream) {
    THREADED(count)
    for (size_t first = 0; first < count; first += CHUNK)
        if (velocity)
            sgd_loop(weights + first, velocity + first, gradients + first, settings, true, least(CHUNK, count - first));
        else
            sgd_loop(weights + first, NULL, gradients + first, settings, false, least(CHUNK, count - first));
}

/* Takes the target's uniform part off the gradient, and returns how far the mean logit is below the largest. */
static double smooth_row(float *restrict gradient, const float *logits, float largest, float smoothing,
                         size_t classes) {
    float uniform = smoothing / (float)classes;
    double below = 0;
#pragma omp simd reduction(+ : below)
    for (size_t i = 0; i < classes; i++) {
        gradient[i] -= uniform;
        below += (double)largest - logits[i];
    }
    return below / (double)classes;
}

static void cross_entropy_row(float *loss, float *gradient, uint8_t *hit, const float *logits, size_t label,
                              float smoothing, size_t classes) {
    softmax_scale scale = softmax_row(gradient, logits, classes);
    float largest = scale.largest;
    double total = scale.total, below = (double)largest - logits[label];
    if (smoothing > 0) /* otherwise a masked logit would give 0 times inf */
        below = (1.0 - smoothing) * below + smoothing * smooth_row(gradient, logits, largest, smoothing, classes);
    gradient[label] -= 1 - smoothing;
    *loss = (float)(log(total) + below);
    bool is_first_largest = logits[label] == largest && total == total;
    for (size_t i = 0; is_first_largest && i < label; i++)
        is_first_largest = logits[i] < largest;
    *hit = is_first_largest;
}

void ON_PATH(cross_entropy)(float *losses, float *gradient, uint8_t *hits, float *counted, const float *logits,
                            const int32_t *labels, ddprt_cross_entropy_options options, size_t rows, size_t classes,
                            ddprt_stream *stream) {
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        if (labels[row] == options.ignore_index)
            continue;
        if (labels[row] < 0 || (size_t)labels[row] >= classes) {
            note_fault(stream, DDPRT_FAULT_LABEL, labels[row], classes);
            return;
        }
        count++;
    }
    *counted = (float)count;
    THREADED(rows * classes)
    for (size_t row = 0; row < rows; row++)
        if (labels[row] == options.ignore_index) {
            losses[row] = 0;
            hits[row] = 0;
            memset(gradient + row * classes, 0, classes * sizeof *gradient);
        } else {
            cross_entropy_row(losses + row, gradient + row * classes, hits + row, logits + row * classes, labels[row],
                              options.label_smoothing, classes);
        }
}

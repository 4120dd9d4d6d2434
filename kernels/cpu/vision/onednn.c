/* Convolutions through the primitives of oneDNN 2 or 3. They read the images in place, with the channels last, so
 * only the filters are reordered. */
#include "../signals.h"
#include "methods.h"

#include <dnnl.h>

enum { KEPT_PLANS = 256, ALIGNMENT = 256 };

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        dnnl_status_t tried = (call);                                                                                  \
        if (tried != dnnl_success)                                                                                     \
            return tried;                                                                                              \
    } while (0)

typedef enum { FORWARD, TO_INPUT, TO_FILTERS } pass;

/* PACKED is the filters in the layout that the primitive picks. */
typedef enum { X, Y, FILTERS, BIAS, PACKED, SCRATCHPAD, ROLES } role;

/* The key of a cached plan. It is compared with memcmp, so it has no padding. */
typedef struct {
    ddprt_conv_geometry geometry;
    int pass, has_bias, threads, unused;
} request;

typedef struct {
    request request;
    uint64_t last_used;
    dnnl_primitive_t convolution, reorder;
    dnnl_memory_t memories[ROLES];
    size_t packed_nbytes, scratchpad_nbytes;
} plan;

/* The descriptors, which are needed only while a plan is made. */
typedef struct {
    dnnl_primitive_attr_t attributes;
    dnnl_primitive_desc_t passes[TO_FILTERS + 1], reorder;
    const_dnnl_primitive_desc_t wanted;
#if DNNL_VERSION_MAJOR >= 3
    dnnl_memory_desc_t layouts[PACKED + 1];
#else
    dnnl_memory_desc_t layouts[PACKED + 1][1];
#endif
} descriptors;

static dnnl_engine_t engine;
static dnnl_stream_t queue;
static plan plans[KEPT_PLANS];

#if DNNL_VERSION_MAJOR >= 3

static dnnl_status_t lay_out(descriptors *of, role which, const dnnl_dims_t sizes, dnnl_format_tag_t order) {
    return dnnl_memory_desc_create_with_tag(&of->layouts[which], which == BIAS ? 1 : 4, sizes, dnnl_f32, order);
}

static dnnl_status_t describe(descriptors *of, pass which, bool has_bias, const dnnl_dims_t strides,
                              const dnnl_dims_t padding) {
    dnnl_primitive_desc_t *made = &of->passes[which];
    const_dnnl_memory_desc_t x = of->layouts[X], y = of->layouts[Y], packed = of->layouts[PACKED];
    if (which == FORWARD)
        return dnnl_convolution_forward_primitive_desc_create(
            made, engine, dnnl_forward_training, dnnl_convolution_direct, x, packed,
            has_bias ? of->layouts[BIAS] : NULL, y, strides, NULL, padding, padding, of->attributes);
    if (which == TO_INPUT)
        return dnnl_convolution_backward_data_primitive_desc_create(made, engine, dnnl_convolution_direct, x, packed, y,
                                                                    strides, NULL, padding, padding,
                                                                    of->passes[FORWARD], of->attributes);
    return dnnl_convolution_backward_weights_primitive_desc_create(made, engine, dnnl_convolution_direct, x, packed,
                                                                   NULL, y, strides, NULL, padding, padding,
                                                                   of->passes[FORWARD], of->attributes);
}

#else

static dnnl_status_t lay_out(descriptors *of, role which, const dnnl_dims_t sizes, dnnl_format_tag_t order) {
    return dnnl_memory_desc_init_by_tag(of->layouts[which], which == BIAS ? 1 : 4, sizes, dnnl_f32, order);
}

static dnnl_status_t describe(descriptors *of, pass which, bool has_bias, const dnnl_dims_t strides,
                              const dnnl_dims_t padding) {
    dnnl_convolution_desc_t operation;
    const dnnl_memory_desc_t *x = of->layouts[X], *y = of->layouts[Y], *packed = of->layouts[PACKED];
    if (which == FORWARD)
        TRY(dnnl_convolution_forward_desc_init(&operation, dnnl_forward_training, dnnl_convolution_direct, x, packed,
                                               has_bias ? of->layouts[BIAS] : NULL, y, strides, padding, padding));
    else if (which == TO_INPUT)
        TRY(dnnl_convolution_backward_data_desc_init(&operation, dnnl_convolution_direct, x, packed, y, strides,
                                                     padding, padding));
    else
        TRY(dnnl_convolution_backward_weights_desc_init(&operation, dnnl_convolution_direct, x, packed, NULL, y,
                                                        strides, padding, padding));
    return dnnl_primitive_desc_create(&of->passes[which], &operation, of->attributes, engine, of->passes[FORWARD]);
}

#endif

static void discard_descriptors(descriptors *of) {
    dnnl_primitive_attr_destroy(of->attributes);
    dnnl_primitive_desc_destroy(of->reorder);
    for (int which = FORWARD; which <= TO_FILTERS; which++)
        dnnl_primitive_desc_destroy(of->passes[which]);
#if DNNL_VERSION_MAJOR >= 3
    for (int which = X; which <= PACKED; which++)
        dnnl_memory_desc_destroy(of->layouts[which]);
#endif
}

static void discard_plan(plan *of) {
    if (of->convolution)
        dnnl_primitive_destroy(of->convolution);
    if (of->reorder)
        dnnl_primitive_destroy(of->reorder);
    for (int which = X; which < ROLES; which++)
        dnnl_memory_destroy(of->memories[which]);
    memset(of, 0, sizeof *of);
}

static dnnl_status_t make_descriptors(descriptors *of, const request *asked) {
    ddprt_conv_dim down = asked->geometry.height, across = asked->geometry.width;
    dnnl_dim_t samples = (dnnl_dim_t)asked->geometry.samples, channels = (dnnl_dim_t)asked->geometry.channels,
               outputs = (dnnl_dim_t)asked->geometry.outputs;
    dnnl_dims_t filters = {outputs, channels, down.kernel, across.kernel};
    dnnl_dims_t strides = {down.stride, across.stride}, padding = {down.padding, across.padding};
    TRY(lay_out(of, X, (dnnl_dims_t){samples, channels, down.size, across.size}, dnnl_nhwc));
    TRY(lay_out(of, Y, (dnnl_dims_t){samples, outputs, down.outputs, across.outputs}, dnnl_nhwc));
    TRY(lay_out(of, FILTERS, filters, dnnl_oihw));
    TRY(lay_out(of, BIAS, filters, dnnl_x));
    TRY(lay_out(of, PACKED, filters, dnnl_format_tag_any));
    TRY(dnnl_primitive_attr_create(&of->attributes));
    TRY(dnnl_primitive_attr_set_scratchpad_mode(of->attributes, dnnl_scratchpad_mode_user));
    TRY(describe(of, FORWARD, asked->has_bias, strides, padding));
    if (asked->pass != FORWARD)
        TRY(describe(of, asked->pass, false, strides, padding));
    of->wanted = of->passes[asked->pass];
    return dnnl_success;
}

static dnnl_status_t make_plan(plan *made, descriptors *of, const request *asked) {
    if (!engine)
        TRY(dnnl_engine_create(&engine, dnnl_cpu, 0));
    if (!queue)
        TRY(dnnl_stream_create(&queue, engine, dnnl_stream_default_flags));
    TRY(make_descriptors(of, asked));
    bool is_unpacked = asked->pass == TO_FILTERS;
    __auto_type packed =
        dnnl_primitive_desc_query_md(of->wanted, is_unpacked ? dnnl_query_diff_weights_md : dnnl_query_weights_md, 0);
    __auto_type scratchpad = dnnl_primitive_desc_query_md(of->wanted, dnnl_query_scratchpad_md, 0);
    TRY(dnnl_reorder_primitive_desc_create(&of->reorder, is_unpacked ? packed : of->layouts[FILTERS], engine,
                                           is_unpacked ? of->layouts[FILTERS] : packed, engine, NULL));
    TRY(dnnl_primitive_create(&made->convolution, of->wanted));
    TRY(dnnl_primitive_create(&made->reorder, of->reorder));
    for (int which = X; which < ROLES; which++) {
        __auto_type layout = which == SCRATCHPAD ? scratchpad : which == PACKED ? packed : of->layouts[which];
        TRY(dnnl_memory_create(&made->memories[which], layout, engine, DNNL_MEMORY_NONE));
    }
    made->packed_nbytes = (dnnl_memory_desc_get_size(packed) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    made->scratchpad_nbytes = dnnl_memory_desc_get_size(scratchpad);
    memcpy(&made->request, asked, sizeof *asked);
    return dnnl_success;
}

/* A new plan replaces the one that was used longest ago. */
static dnnl_status_t find_plan(plan **found, const request *asked) {
    static uint64_t uses;
    plan *oldest = plans;
    for (*found = plans; *found < plans + KEPT_PLANS; ++*found) {
        if (memcmp(&(*found)->request, asked, sizeof *asked) == 0) {
            (*found)->last_used = ++uses;
            return dnnl_success;
        }
        oldest = (*found)->last_used < oldest->last_used ? *found : oldest;
    }
    discard_plan(oldest);
    descriptors of = {0};
    dnnl_status_t status = make_plan(oldest, &of, asked);
    discard_descriptors(&of);
    oldest->last_used = ++uses;
    *found = oldest;
    return status;
}

static dnnl_status_t reorder(const plan *of, role to, role from) {
    dnnl_exec_arg_t arguments[] = {{DNNL_ARG_FROM, of->memories[from]}, {DNNL_ARG_TO, of->memories[to]}};
    return dnnl_primitive_execute(of->reorder, queue, 2, arguments);
}

/* `data` has the addresses of X, Y, FILTERS and BIAS. */
static dnnl_status_t execute(const request *asked, const void *data[ROLES], ddprt_stream *stream) {
    plan *of;
    TRY(find_plan(&of, asked));
    char *scratch = stream->scratch(stream, of->packed_nbytes + of->scratchpad_nbytes);
    if (!scratch)
        return dnnl_success;
    data[PACKED] = scratch;
    data[SCRATCHPAD] = scratch + of->packed_nbytes;
    for (int which = X; which < ROLES; which++)
        if (data[which])
            TRY(dnnl_memory_set_data_handle(of->memories[which], (void *)data[which]));
    dnnl_exec_arg_t arguments[] = {
        {asked->pass == TO_INPUT ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, of->memories[X]},
        {asked->pass == FORWARD ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, of->memories[Y]},
        {asked->pass == TO_FILTERS ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, of->memories[PACKED]},
        {DNNL_ARG_SCRATCHPAD, of->memories[SCRATCHPAD]},
        {DNNL_ARG_BIAS, of->memories[BIAS]},
    };
    if (asked->pass != TO_FILTERS)
        TRY(reorder(of, PACKED, FILTERS));
    TRY(dnnl_primitive_execute(of->convolution, queue, asked->has_bias ? 5 : 4, arguments));
    if (asked->pass == TO_FILTERS)
        TRY(reorder(of, FILTERS, PACKED));
    return dnnl_stream_wait(queue);
}

static void run(pass which, const void *data[ROLES], const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    request asked = {*geometry, which, data[BIAS] != NULL, omp_get_max_threads(), 0};
    sigset_t before;
    hold_signals(&before);
    dnnl_status_t status = execute(&asked, data, stream);
    release_signals(&before);
    if (status != dnnl_success)
        note_fault(stream, DDPRT_FAULT_LIBRARY, status, 0);
}

void ON_PATH(onednn_convolve)(float *y, const float *x, const float *filters, const float *bias,
                              const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    run(FORWARD, (const void *[ROLES]){x, y, filters, bias}, geometry, stream);
}

void ON_PATH(onednn_input_gradient)(float *grad_input, const float *grad_output, const float *filters,
                                    const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    run(TO_INPUT, (const void *[ROLES]){grad_input, grad_output, filters}, geometry, stream);
}

void ON_PATH(onednn_filter_gradient)(float *grad_filters, const float *grad_output, const float *x,
                                     const ddprt_conv_geometry *geometry, ddprt_stream *stream) {
    run(TO_FILTERS, (const void *[ROLES]){x, grad_output, grad_filters}, geometry, stream);
}

/* epifuse: fused transformer kernels, forward and backward, for CPUs and NVIDIA GPUs.
 *
 *     ef_tensor x = EF_TENSOR(x_data, EF_BF16, EF_CUDA(0), tokens, hidden);
 *     ef_tensor w = EF_TENSOR(w_data, EF_BF16, EF_CUDA(0), words, hidden);
 *     ef_tensor y = EF_TENSOR(y_data, EF_BF16, EF_CUDA(0), tokens, words);
 *     if (ef_linear_softmax(EF_ARGS(ef_linear_softmax_args, .x = &x, .weight = &w, .y = &y), NULL))
 *         fprintf(stderr, "%s\n", ef_last_error());
 *
 * The library needs no initialising, never prints or aborts, and may be called from many threads at
 * once. A refused call has written nothing. CUDA calls only enqueue work on the given stream, so
 * they can be captured in a graph.
 *
 * A tensor that is marked "broadcasts" is stretched to its stated shape by NumPy's rule.
 *
 * A struct whose first field is `size` only ever grows at its end, and zero means "the default" in
 * every field: zero the struct, set `size` to its sizeof, and fill in what you need. */
#ifndef EPIFUSE_H
#define EPIFUSE_H

#include <stddef.h>
#include <stdint.h>

#define EF_VERSION_MAJOR 0
#define EF_VERSION_MINOR 1
#define EF_VERSION_PATCH 0

#if defined(__GNUC__)
#define EF_API __attribute__((visibility("default")))
#else
#define EF_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t ef_status; /* later versions may add values; all but EF_OK are failures */
enum {
    EF_OK = 0,
    EF_INVALID_ARGUMENT = 1,    /* a shape, dtype, device, pointer, option or overlap is wrong */
    EF_WORKSPACE_TOO_SMALL = 2, /* for the given workspace, or for max_workspace */
    EF_OUT_OF_MEMORY = 3,       /* the library could not get a workspace of its own */
    EF_DEVICE_UNAVAILABLE = 4,  /* no such device, no driver, or a build without CUDA */
    EF_DEVICE_FAILURE = 5,      /* the only status after which outputs may be partly written */
};

/* The message of this thread's last failure, valid until its next one. Never null. */
EF_API const char *ef_last_error(void);

/* The version of the library that is running, as "major.minor.patch". */
EF_API const char *ef_version(void);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef int32_t ef_dtype; /* 0 is invalid */
enum { EF_F32 = 1, EF_BF16 = 2, EF_F16 = 3, EF_F64 = 4, EF_BOOL = 5, EF_I32 = 6, EF_I64 = 7 };

/* Bytes in one element; 0 for an invalid dtype. */
EF_API size_t ef_dtype_size(ef_dtype dtype);

typedef int32_t ef_device; /* the kind in the upper 16 bits, the ordinal in the lower 16 */
#define EF_CPU 0
#define EF_CUDA(ordinal) (0x10000 + (ordinal))

#define EF_MAX_RANK 16

/* A view of the caller's memory. Element alignment suffices. Inputs take any strides, zero and
 * negative included, and are never written, so their const may be cast away. The elements of an
 * output must be distinct. This struct never grows. */
typedef struct ef_tensor {
    void *data; /* element [0, ..., 0]; may be null if there are no elements */
    ef_dtype dtype;
    ef_device device;
    int64_t rank;
    int64_t shape[EF_MAX_RANK];
    int64_t strides[EF_MAX_RANK]; /* in elements */
} ef_tensor;

/* A row-major view. A bad rank or shape gives a tensor that every other function refuses.
 * EF_TENSOR(data, dtype, device, extents...) is the short form; for a scalar, give 0 and null. */
EF_API ef_tensor ef_dense(void *data, ef_dtype dtype, ef_device device, int64_t rank,
                          const int64_t *shape);

/* Views of views. None touches the data, negative axes count from the end, and `view` may be
 * `tensor` itself. */

/* `count` elements along `axis`, from `start`, `step` apart. A negative step walks backwards. */
EF_API ef_status ef_slice(const ef_tensor *tensor, int64_t axis, int64_t start, int64_t count,
                          int64_t step, ef_tensor *view);
/* One index of `axis`, which is dropped. */
EF_API ef_status ef_select(const ef_tensor *tensor, int64_t axis, int64_t index, ef_tensor *view);
/* `count` equal parts of `axis`, whose extent must be a multiple of it. */
EF_API ef_status ef_chunk(const ef_tensor *tensor, int64_t axis, int64_t count, ef_tensor *views);
/* Two axes exchanged. */
EF_API ef_status ef_transpose(const ef_tensor *tensor, int64_t first_axis, int64_t second_axis,
                              ef_tensor *view);
/* Axis i of the view is axis axes[i] of the tensor. */
EF_API ef_status ef_permute(const ef_tensor *tensor, const int64_t *axes, ef_tensor *view);
/* Stretched to `shape` by NumPy's rule, with zero strides. */
EF_API ef_status ef_broadcast(const ef_tensor *tensor, int64_t rank, const int64_t *shape,
                              ef_tensor *view);
/* The same elements in row-major order under another shape, in which one extent may be -1.
 * Refused if that would need a copy. */
EF_API ef_status ef_reshape(const ef_tensor *tensor, int64_t rank, const int64_t *shape,
                            ef_tensor *view);

/* ---- How a call runs ------------------------------------------------------------------------- */

typedef int32_t ef_path; /* later versions may add values */
enum {
    EF_PATH_TUNED = 1,   /* our tuned kernels, with every epilogue fused into its product */
    EF_PATH_GENERAL = 2, /* composed from plain products and row kernels */
};

/* What a call would do; see ef_exec.query. Set `size`, and the library fills in the rest. */
typedef struct ef_query {
    size_t size;
    size_t workspace_size; /* given this many bytes, at any alignment, the call allocates nothing */
    size_t saved_size;     /* for the call's `saved` buffer; 0 if it would save nothing */
    ef_path path;
    char kernels[244]; /* their names, separated by spaces; for people, and free to change */
} ef_query;

/* Must call task(argument, index) once for each index in [0, count), in any order and on any
 * threads, and return when all have returned. Tasks never wait for each other. */
typedef void (*ef_task)(void *argument, int64_t index);
typedef void (*ef_parallel_for)(void *context, int64_t count, ef_task task, void *argument);

/* Bad device data: what is wrong in a tensor's contents, which on a GPU only a kernel can see. The
 * CPU refuses such a call. On CUDA the call succeeds, the rows concerned are NaN, and the kernel
 * that finds the fault reports it through ef_exec. */
typedef int32_t ef_bad_data; /* later versions may add values */
enum {
    EF_BAD_LABEL = 1,    /* a label, or an embedding's index, is out of range */
    EF_BAD_SEQUENCE = 2, /* a start or a length is out of range, or breaks a promised maximum */
    EF_BAD_LSE = 3,      /* an lse is too large to do without its remainder, and has none */
    EF_BAD_POSITION = 4, /* a position lies outside its cache */
    EF_BAD_EXPERT = 5,   /* the index of an expert is negative */
};

/* The second argument of every operator. Null means all defaults. */
typedef struct ef_exec {
    size_t size;
    /* A CUstream or cudaStream_t, in whose context the call runs. Default: the legacy default
     * stream of the thread's current context, or of the primary one if that is not on the operands'
     * device.
     */
    void *stream;

    /* Scratch memory on the operands' device. Default: the library gets its own. */
    void *workspace;
    size_t workspace_size;
    /* Plan to use at most this many bytes for the workspace and a `saved` buffer together, in
     * smaller blocks if need be. Default: each operator's own choice of blocks. */
    size_t max_workspace;

    /* If set, the call is checked and planned but not run, and this is filled in. Tensors may then
     * have null data, and the answer holds for every alignment of theirs. */
    ef_query *query;

    /* The caller's threads, used instead of the library's pool. `threads` bounds its count. */
    ef_parallel_for parallel_for;
    void *parallel_context;

    /* Also receives the message of a failure, for callers that move between threads. */
    char *error;
    size_t error_size;

    int32_t threads;       /* at most this many; default: the CPUs the process may use */
    int32_t deterministic; /* give up speed wherever that is needed to repeat every bit */
    int32_t allow_tf32;    /* let f32 products on CUDA round their inputs to TF32 */
    int32_t force_general; /* take EF_PATH_GENERAL, as a device without tuned kernels would */

    /* Optional, in memory that the GPU can write, such as pinned host memory. A kernel that finds
     * bad device data stores its kind here. Nothing clears it, so one word can serve many calls. */
    ef_bad_data *bad_data;
    /* Such a kernel also fails a device-side assertion, as PyTorch's do. That prints the cause, and
     * no later work runs in the context. */
    int32_t assert_on_bad_data;
    int32_t reserved; /* must be 0 */
} ef_exec;

/* Set `size`, and ef_describe_device fills in the rest. */
typedef struct ef_device_info {
    size_t size;
    int32_t processors; /* usable CPUs, or multiprocessors */
    ef_path path;       /* that of a bf16 product */
    char isa[16];       /* "portable", "avx2", "avx512", "neon", "sm_90", ... */
    char name[96];
    char detail[128]; /* for people: what the general path uses, or why something is missing */
} ef_device_info;

/* Fails with EF_DEVICE_UNAVAILABLE, and a message that says why, if the device cannot be used. */
EF_API ef_status ef_describe_device(ef_device device, ef_device_info *info);

/* ---- Pieces of argument structs -------------------------------------------------------------- */

/* A number for which 0 is not the default: `.scale = EF_NUMBER(0.125)`. */
typedef struct ef_number {
    double value;
    int64_t given;
} ef_number;

/* Likewise: `.axis = EF_INTEGER(0)`. */
typedef struct ef_integer {
    int64_t value;
    int64_t given;
} ef_integer;

/* A gradient to compute: `.dx = EF_OVERWRITE(&dx), .dweight = EF_ADD_TO(&dw)`. It has the shape of
 * its input, and is summed over the axes along which that input was broadcast. */
typedef struct ef_gradient {
    const ef_tensor *tensor; /* null: not wanted */
    int64_t add;             /* add to the tensor's contents; otherwise they are never read */
} ef_gradient;

/* clang-format off */
#define EF_NUMBER(value) {(value), 1}
#define EF_INTEGER(value) {(value), 1}
#define EF_OVERWRITE(tensor) {(tensor), 0}
#define EF_ADD_TO(tensor) {(tensor), 1}
/* clang-format on */

typedef int32_t ef_activation;
enum {
    EF_IDENTITY = 0,
    EF_SIGMOID = 1,
    EF_TANH = 2,
    EF_RELU = 3,
    EF_SILU = 4,
    EF_HARDSWISH = 5,
    EF_GELU = 6,      /* exact: z * Phi(z) */
    EF_GELU_TANH = 7, /* its tanh approximation */
    EF_RELU_SQUARED = 8,
};

typedef int32_t ef_combine;
enum { EF_COMBINE_ADD = 0, EF_COMBINE_MULTIPLY = 1 };

/* Dropout of a matrix, or of a tensor whose leading axes count its rows in row-major order. An
 * element is kept, and divided by 1 - p, if its 16 random bits are at least round(p * 65536). The
 * `dropout_state` is i64 [2], a seed and an offset, and is only read. `site` tells the dropouts of
 * one call apart. With philox as for attention below, row i of N columns has
 *
 *     stream = philox(philox(seed, 2^31 + site) ^ offset, 0)
 *     bits   = philox(stream + i * ceil(N / 4) + j / 4, low(stream))
 *
 * and those of column j start at bit 16 * (j % 4).
 *
 * A LoRA adapter adds lora_scale * dropout(x) * lora_a^T * lora_b^T to x * weight^T. Its two
 * matrices, the second times lora_scale, and the narrow result between them are rounded to the
 * product's dtype. */

/* ---- Linear layers ---------------------------------------------------------------------------
 *
 * All share z = scale * x * weight^T + bias, with x [..., M, K], weight [..., N, K] and z
 * [..., M, N]. The leading axes of x and weight broadcast against each other. A bias may be [N],
 * [M, 1] or a whole matrix.
 *
 * Each tensor has its own dtype among f32, bf16 and f16, or all are f64. A log-sum-exp (lse), its
 * remainder and its gradient are f32 (f64 for f64). The remainder is what rounding took from the
 * lse. Every operator that reads an lse needs the remainder too once the lse is finite and has a
 * magnitude of 2^12 or more (2^26 for f64); without one, that is bad device data. */

/* y = final_activation((activation(z) op d0) op d1). y may be the very same view as d0 or d1. */
typedef struct ef_linear_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;          /* optional; broadcasts to [..., M, N] */
    const ef_tensor *d0;            /* optional; broadcasts to [..., M, N] */
    const ef_tensor *d1;            /* optional; broadcasts to [..., M, N] */
    const ef_tensor *y;             /* output [..., M, N] */
    const ef_tensor *product;       /* optional output [..., M, N]: z before the bias */
    const ef_tensor *preactivation; /* optional output [..., M, N]: z */
    ef_number scale;                /* default 1 */
    ef_activation activation;
    ef_combine d0_combine;
    ef_combine d1_combine;
    ef_activation final_activation;

    /* An optional adapter, which needs a weight of rank 2, and whose product has x's dtype. */
    const ef_tensor *lora_a;        /* [R, K] */
    const ef_tensor *lora_b;        /* [N, R] */
    const ef_tensor *dropout_state; /* needed with lora_dropout, whose site is 1 */
    ef_number lora_scale;           /* default 1; `scale` applies too */
    double lora_dropout;
} ef_linear_args;

EF_API ef_status ef_linear(const ef_linear_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs and options. x is needed only for dweight and weight only for
 * dx, unless z is needed (by an activation, or by the gradient of a factor) and `preactivation` is
 * absent: z is then recomputed from x, weight and bias. */
typedef struct ef_linear_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;
    const ef_tensor *d0;
    const ef_tensor *d1;
    const ef_tensor *preactivation; /* optional: the forward's output */
    const ef_tensor *dy;            /* [..., M, N] */
    /* If x = x_activation(x_preactivation) came from an earlier layer, give these two, and dx is
     * the gradient of x_preactivation. */
    const ef_tensor *x_preactivation;
    ef_gradient dx;
    ef_gradient dweight;
    ef_gradient dbias;
    ef_gradient dd0;
    ef_gradient dd1;
    ef_number scale;
    ef_activation activation;
    ef_combine d0_combine;
    ef_combine d1_combine;
    ef_activation final_activation;
    ef_activation x_activation;
    int32_t reserved; /* must be 0 */

    /* With an adapter, x and weight are always needed, and there can be no x_activation. */
    const ef_tensor *lora_a;
    const ef_tensor *lora_b;
    const ef_tensor *dropout_state;
    ef_gradient dlora_a;
    ef_gradient dlora_b;
    ef_number lora_scale;
    double lora_dropout;
} ef_linear_backward_args;

EF_API ef_status ef_linear_backward(const ef_linear_backward_args *args, const ef_exec *exec);

/* y = softmax(z) or log-softmax(z) along N, and lse = log(sum(exp(z))). Give y, lse or both; z is
 * never rounded to 16 bits, and with the lse alone it is never stored. */
typedef struct ef_linear_softmax_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;          /* optional; broadcasts to [..., M, N] */
    const ef_tensor *y;             /* optional output [..., M, N] */
    const ef_tensor *lse;           /* optional output [..., M] */
    const ef_tensor *lse_remainder; /* optional output [..., M]; needs lse */
    ef_number scale;                /* default 1 */
    int32_t log;                    /* y is the log-softmax */
    int32_t zero_masked_rows;       /* a row of all -inf gets probabilities of 0, not NaN */
} ef_linear_softmax_args;

EF_API ef_status ef_linear_softmax(const ef_linear_softmax_args *args, const ef_exec *exec);

/* Give dy, dlse or both, and y, lse or both. Probabilities are read from y if there are a y and a
 * dy. Otherwise they are rebuilt from x, weight, bias and lse, so dlse alone needs those. So does a
 * 16-bit log-softmax, which is too coarse to read. */
typedef struct ef_linear_softmax_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;
    const ef_tensor *y;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder;
    const ef_tensor *dy;   /* [..., M, N] */
    const ef_tensor *dlse; /* [..., M] */
    ef_gradient dx;
    ef_gradient dweight;
    ef_gradient dbias;
    ef_number scale;
    int32_t log;
    int32_t reserved; /* must be 0 */
} ef_linear_softmax_backward_args;

EF_API ef_status ef_linear_softmax_backward(const ef_linear_softmax_backward_args *args,
                                            const ef_exec *exec);

/* y = exp(z - lse), from an lse saved earlier. Where the lse is -inf or +inf, y is 0. */
typedef struct ef_linear_exp_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;          /* optional; broadcasts to [..., M, N] */
    const ef_tensor *lse;           /* broadcasts to [..., M], or to [..., N] if per column */
    const ef_tensor *lse_remainder; /* optional; like lse */
    const ef_tensor *y;             /* output [..., M, N] */
    ef_number scale;                /* default 1 */
    int32_t lse_per_column;
    int32_t reserved; /* must be 0 */
} ef_linear_exp_args;

EF_API ef_status ef_linear_exp(const ef_linear_exp_args *args, const ef_exec *exec);

/* Give y, or lse to have y recomputed. */
typedef struct ef_linear_exp_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder;
    const ef_tensor *y;
    const ef_tensor *dy; /* [..., M, N] */
    ef_gradient dx;
    ef_gradient dweight;
    ef_gradient dbias;
    ef_gradient dgiven_lse;
    ef_number scale;
    int32_t lse_per_column;
    int32_t reserved; /* must be 0 */
} ef_linear_exp_backward_args;

EF_API ef_status ef_linear_exp_backward(const ef_linear_exp_backward_args *args,
                                        const ef_exec *exec);

/* ---- Softmax --------------------------------------------------------------------------------
 *
 * Of z = scale * x + bias along any axis, with z = -inf wherever `mask` is false. "Per row" means
 * x's shape without that axis. Each tensor has its own floating dtype. The arithmetic, and with it
 * every lse, remainder and gradient of an lse, is f64 if another tensor is, and otherwise f32. */

/* Give y, lse or both. y may be the very same view as x. */
typedef struct ef_softmax_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *bias;          /* optional; broadcasts to x's shape */
    const ef_tensor *mask;          /* optional, bool; broadcasts to x's shape */
    const ef_tensor *y;             /* optional output of x's shape */
    const ef_tensor *lse;           /* optional output, per row */
    const ef_tensor *lse_remainder; /* optional output, per row; needs lse */
    ef_integer axis;                /* default -1 */
    ef_number scale;                /* default 1 */
    int32_t log;                    /* y is the log-softmax */
    int32_t zero_masked_rows;       /* a row of all -inf gets probabilities of 0, not NaN */
    /* lse and lse_remainder are inputs: y = exp(z - lse), and 0 where the lse is -inf or +inf. */
    int32_t lse_is_given;
    int32_t reserved; /* must be 0 */
} ef_softmax_args;

EF_API ef_status ef_softmax(const ef_softmax_args *args, const ef_exec *exec);

/* Give dy, dlse or both. Probabilities are rebuilt from x, bias, mask and lse if x and lse are
 * given, and otherwise read from y. Gradients are 0 wherever `mask` is false, though with `log` the
 * dy there still counts in its row's sum. An overwritten dx may be the very same view as x, y or
 * dy. */
typedef struct ef_softmax_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *bias;
    const ef_tensor *mask;
    const ef_tensor *y;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder;
    const ef_tensor *dy;
    const ef_tensor *dlse; /* per row; not with lse_is_given */
    ef_gradient dx;
    ef_gradient dbias;
    ef_gradient dgiven_lse; /* per row; only with lse_is_given */
    ef_integer axis;
    ef_number scale;
    int32_t log;
    int32_t lse_is_given;
} ef_softmax_backward_args;

EF_API ef_status ef_softmax_backward(const ef_softmax_backward_args *args, const ef_exec *exec);

/* ---- Gates ---------------------------------------------------------------------------------- */

/* y = activation(gate) * value, on two views that broadcast against each other; ef_chunk gives the
 * halves of a packed tensor. Each has its own floating dtype. y may be the very same view as either
 * input. */
typedef struct ef_glu_args {
    size_t size;
    const ef_tensor *value;
    const ef_tensor *gate;
    ef_activation activation;
    int32_t reserved;   /* must be 0 */
    const ef_tensor *y; /* output */
} ef_glu_args;

EF_API ef_status ef_glu(const ef_glu_args *args, const ef_exec *exec);

/* An overwritten gradient of dy's shape may be the very same view as value, gate or dy. */
typedef struct ef_glu_backward_args {
    size_t size;
    const ef_tensor *value;
    const ef_tensor *gate;
    ef_activation activation;
    int32_t reserved; /* must be 0 */
    const ef_tensor *dy;
    ef_gradient dvalue;
    ef_gradient dgate;
} ef_glu_backward_args;

EF_API ef_status ef_glu_backward(const ef_glu_backward_args *args, const ef_exec *exec);

/* y = activation(gate) * value, with gate = x * gate_weight^T + gate_bias and value likewise. The
 * weights are [N, K], and may be the halves of one tensor. Dtypes are as for linear layers. */
typedef struct ef_linear_glu_args {
    size_t size;
    const ef_tensor *x; /* [..., M, K] */
    const ef_tensor *gate_weight;
    const ef_tensor *value_weight;
    const ef_tensor *gate_bias;  /* optional [N] */
    const ef_tensor *value_bias; /* optional [N] */
    const ef_tensor *y;          /* output [..., M, N] */
    const ef_tensor *gate;       /* optional output [..., M, N], for the backward */
    const ef_tensor *value;      /* likewise; give both or neither */
    ef_activation activation;
    int32_t reserved; /* must be 0 */
} ef_linear_glu_args;

EF_API ef_status ef_linear_glu(const ef_linear_glu_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs. Without `gate` and `value`, they are recomputed. */
typedef struct ef_linear_glu_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *gate_weight;
    const ef_tensor *value_weight;
    const ef_tensor *gate_bias;
    const ef_tensor *value_bias;
    const ef_tensor *gate;
    const ef_tensor *value;
    const ef_tensor *dy; /* [..., M, N] */
    ef_gradient dx;
    ef_gradient dgate_weight;
    ef_gradient dvalue_weight;
    ef_gradient dgate_bias;
    ef_gradient dvalue_bias;
    ef_activation activation;
    int32_t reserved; /* must be 0 */
} ef_linear_glu_backward_args;

EF_API ef_status ef_linear_glu_backward(const ef_linear_glu_backward_args *args,
                                        const ef_exec *exec);

/* y = hidden * down_weight^T + down_bias, where hidden is the result of ef_linear_glu. That lives
 * only in the workspace, and may be rounded to x's dtype. */
typedef struct ef_gated_mlp_args {
    size_t size;
    const ef_tensor *x; /* [..., M, K] */
    const ef_tensor *gate_weight;
    const ef_tensor *value_weight;
    const ef_tensor *down_weight; /* [P, N] */
    const ef_tensor *gate_bias;
    const ef_tensor *value_bias;
    const ef_tensor *down_bias; /* optional [P] */
    const ef_tensor *y;         /* output [..., M, P] */
    const ef_tensor *gate;      /* optional output [..., M, N], for the backward */
    const ef_tensor *value;     /* likewise; give both or neither */
    ef_activation activation;
    int32_t reserved; /* must be 0 */
} ef_gated_mlp_args;

EF_API ef_status ef_gated_mlp(const ef_gated_mlp_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs. Without `gate` and `value`, they are recomputed. */
typedef struct ef_gated_mlp_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *gate_weight;
    const ef_tensor *value_weight;
    const ef_tensor *down_weight;
    const ef_tensor *gate_bias;
    const ef_tensor *value_bias;
    const ef_tensor *gate;
    const ef_tensor *value;
    const ef_tensor *dy; /* [..., M, P] */
    ef_gradient dx;
    ef_gradient dgate_weight;
    ef_gradient dvalue_weight;
    ef_gradient ddown_weight;
    ef_gradient dgate_bias;
    ef_gradient dvalue_bias;
    ef_gradient ddown_bias;
    ef_activation activation;
    int32_t reserved; /* must be 0 */
} ef_gated_mlp_backward_args;

EF_API ef_status ef_gated_mlp_backward(const ef_gated_mlp_backward_args *args, const ef_exec *exec);

/* ---- Cross-entropy --------------------------------------------------------------------------
 *
 * A token's logits z give scores s = softcap * tanh(z / softcap) / temperature, or z / temperature
 * without a softcap. With V classes of weights w, a label t from `target`, and label_smoothing e,
 * its loss is
 *
 *     (1 - e) w[t] (lse - s[t])  +  e / V * sum(w[j] (lse - s[j]))  +  z_loss * w[t] * lse^2.
 *
 * A token whose label is ignore_index is skipped whole: its outputs and gradients are 0, and its
 * prediction is -1. Any other label outside [0, V) is bad device data. Losses, lse, entropy and
 * their gradients are f32 (f64 for f64). In place of f32, a mean or a sum and its dloss may each be
 * bf16 or f16; the loss is then rounded once, at the end. */

/* A mean divides by `divisor`, by default the sum of the counted tokens' w[t]. If that is 0, so are
 * the loss and its gradients. Only EF_REDUCE_MEAN takes a divisor. */
typedef int32_t ef_reduction;
enum {
    EF_REDUCE_MEAN = 0,
    EF_REDUCE_SUM = 1,
    EF_REDUCE_NONE = 2,
    EF_REDUCE_MEAN_OR_NAN = 3, /* a mean over no weight is NaN, as in PyTorch; gradients stay 0 */
};

/* "Per token" means the logits' shape without the class axis. Given dlogits, the same pass also
 * does the backward. */
typedef struct ef_cross_entropy_args {
    size_t size;
    const ef_tensor *logits;
    const ef_tensor *target;        /* i32 or i64, per token */
    const ef_tensor *class_weights; /* optional [V] */
    const ef_tensor *divisor;       /* optional, of rank 0: floating, i32 or i64 */
    const ef_tensor *loss;          /* output of rank 0, or per token with EF_REDUCE_NONE */
    const ef_tensor *lse;           /* optional output, per token */
    const ef_tensor *lse_remainder; /* optional output, per token; needs lse */
    const ef_tensor *dloss;         /* optional, for dlogits: of loss's shape; default 1 */
    ef_gradient dlogits;            /* if overwritten, may be the very same view as logits */
    ef_integer axis;                /* of the classes; default -1 */
    ef_integer ignore_index;        /* default: no label is ignored */
    ef_number softcap;              /* default: none */
    ef_number temperature;          /* default 1 */
    double label_smoothing;
    double z_loss;
    ef_reduction reduction;
    int32_t reserved; /* must be 0 */
} ef_cross_entropy_args;

EF_API ef_status ef_cross_entropy(const ef_cross_entropy_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs and options, and give dloss, dlse or both. */
typedef struct ef_cross_entropy_backward_args {
    size_t size;
    const ef_tensor *logits;
    const ef_tensor *target;
    const ef_tensor *class_weights;
    const ef_tensor *divisor;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder; /* optional */
    const ef_tensor *dloss;
    const ef_tensor *dlse;
    ef_gradient dlogits; /* if overwritten, may be the very same view as logits */
    ef_integer axis;
    ef_integer ignore_index;
    ef_number softcap;
    ef_number temperature;
    double label_smoothing;
    double z_loss;
    ef_reduction reduction;
    int32_t reserved; /* must be 0 */
} ef_cross_entropy_backward_args;

EF_API ef_status ef_cross_entropy_backward(const ef_cross_entropy_backward_args *args,
                                           const ef_exec *exec);

/* The same for z = x * weight^T + bias, which is never stored. Dtypes are as for linear layers.
 * There are three ways to get gradients:
 *   - ask this call for them, if the upstream gradients are known already;
 *   - set `save`, query for saved_size, and hand such a buffer to this call and to the backward;
 *   - give the backward only the lse, and it spends a fourth product on recomputing z.
 *
 * `weight` may be a shard: the classes from class_offset on, out of class_count. Labels,
 * class_weights and predictions then count among all classes, there is no loss, gradient or saving,
 * and every output covers this shard's classes alone. Merge the shards' outputs, and give each
 * one's backward the merged lse and entropy; dx is the sum of theirs.
 *
 * `target` may be null if there is no loss, target_score, gradient, saving or ignore_index. For the
 * prediction alone, ef_linear_sample is faster. */
typedef struct ef_linear_cross_entropy_args {
    size_t size;
    const ef_tensor *x;             /* [M, K] */
    const ef_tensor *weight;        /* [V, K] */
    const ef_tensor *bias;          /* optional [V] */
    const ef_tensor *target;        /* [M], i32 or i64 */
    const ef_tensor *class_weights; /* optional [V] */
    const ef_tensor *divisor;       /* optional, of rank 0: floating, i32 or i64 */

    /* Optional outputs, each [M], except that a reduced loss has rank 0. */
    const ef_tensor *loss;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder; /* needs lse */
    const ef_tensor *entropy;
    const ef_tensor *prediction;   /* i32 or i64: the first class with the highest score */
    const ef_tensor *top_score;    /* that score */
    const ef_tensor *target_score; /* s[t]; 0 if t is in another shard */
    const ef_tensor *score_sum;    /* sum(w[j] s[j]) */

    /* For gradients from this call: upstream gradients, each of its output's shape. With none of
     * the three, dloss is 1. */
    const ef_tensor *dloss;
    const ef_tensor *dlse;
    const ef_tensor *dentropy;
    ef_gradient dx;
    ef_gradient dweight;
    ef_gradient dbias;

    /* On the operands' device, and aligned to 16 bytes. It is opaque, and good only for the
     * backward of the same library on the same device. */
    void *saved;
    size_t saved_size;

    ef_integer ignore_index; /* default: no label is ignored */
    ef_number softcap;       /* default: none */
    ef_number temperature;   /* default 1 */
    double label_smoothing;
    double z_loss;
    int64_t class_offset;
    int64_t class_count; /* default: weight has all the classes */
    ef_reduction reduction;
    int32_t save; /* fill `saved`, unless saved_size is 0, as a query may say */
} ef_linear_cross_entropy_args;

EF_API ef_status ef_linear_cross_entropy(const ef_linear_cross_entropy_args *args,
                                         const ef_exec *exec);

/* Repeat the forward call's inputs and options, and give at least one upstream gradient. */
typedef struct ef_linear_cross_entropy_backward_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *weight;
    const ef_tensor *bias;
    const ef_tensor *target;
    const ef_tensor *class_weights;
    const ef_tensor *divisor;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder; /* optional */
    const ef_tensor *entropy;       /* needed with dentropy */
    const ef_tensor *dloss;
    const ef_tensor *dlse;
    const ef_tensor *dentropy;
    ef_gradient dx;
    ef_gradient dweight;
    ef_gradient dbias;
    /* Optional: as the forward left it, and with the same saved_size. Under force_general, the
     * rows that a tuned forward left unwritten are set to zero. */
    const void *saved;
    size_t saved_size;
    ef_integer ignore_index;
    ef_number softcap;
    ef_number temperature;
    double label_smoothing;
    double z_loss;
    int64_t class_offset;
    int64_t class_count;
    ef_reduction reduction;
    int32_t reserved; /* must be 0 */
} ef_linear_cross_entropy_backward_args;

EF_API ef_status ef_linear_cross_entropy_backward(const ef_linear_cross_entropy_backward_args *args,
                                                  const ef_exec *exec);

/* ---- Attention ------------------------------------------------------------------------------
 *
 * y = dropout(softmax(s)) * v, where the scores s are scale * q * k^T, then softcap * tanh(s /
 * softcap), then plus the bias, and last -inf for every key that the query does not see. Dtypes are
 * as for linear layers. Query head h uses key head h / (H / Hk).
 *
 * Each of the B entries is one sequence, unless the batch is packed: then B is 1, and sequence n
 * has the queries from query_starts[n] up to query_starts[n + 1], and likewise the keys. A sequence
 * uses only its first key_lengths[n] keys. Negative, decreasing or excessive starts and lengths are
 * bad device data. Whatever lies in no sequence is never used, and gets an
 * output of 0, an lse of -inf and gradients of 0. bias and mask go by place in the tensors,
 * while i and j below count queries and keys from the start of their sequence.
 *
 * With causal_offset or bottom_right, query i sees key j if j <= i + offset, and with a window only
 * if also j > i + offset - window. The offset is causal_offset, to which bottom_right adds the
 * sequence's keys less its queries. A sink is one more score in every row of its head, with a value
 * of 0. A query that sees no key gets an output of 0, and its sink or else -inf as its lse.
 *
 * Dropout keeps a probability, and divides it by 1 - dropout, if its 16 random bits are at least
 * round(dropout * 65536). Let philox(counter, key) be Philox2x32-10, with its first word in the low
 * half of 64 bits, and fold(i) = i / 16 * 8 + i % 8. For sequence n and query head h,
 *
 *     stream = philox(philox(seed, h) ^ offset, n)
 *     bits   = philox((fold(i) ^ high(stream)) << 32 | fold(j), low(stream))
 *
 * and those of (i, j) start at bit 32 * (i / 8 % 2) + 16 * (j / 8 % 2). The state is only read. */

typedef struct ef_attention_args {
    size_t size;
    const ef_tensor *q;             /* [B, H, Sq, D] */
    const ef_tensor *k;             /* [B, Hk, Sk, D]; Hk divides H */
    const ef_tensor *v;             /* [B, Hk, Sk, Dv] */
    const ef_tensor *bias;          /* optional; broadcasts to [B, H, Sq, Sk] */
    const ef_tensor *mask;          /* optional, bool, true to attend; broadcasts like bias */
    const ef_tensor *sinks;         /* optional [H] */
    const ef_tensor *query_starts;  /* optional [sequences + 1], i32 or i64; needs key_starts */
    const ef_tensor *key_starts;    /* optional [sequences + 1], i32 or i64; needs query_starts */
    const ef_tensor *key_lengths;   /* optional [sequences], i32 or i64 */
    const ef_tensor *dropout_state; /* i64 [2], the seed and the offset; needed with dropout */
    const ef_tensor *y;             /* output [B, H, Sq, Dv] */
    const ef_tensor *lse;           /* optional output [B, H, Sq]; dropout does not change it */
    const ef_tensor *lse_remainder; /* optional output [B, H, Sq]; needs lse */
    ef_number scale;                /* default 1 / sqrt(D) */
    ef_number softcap;              /* default: none */
    ef_integer causal_offset;       /* default: 0 with bottom_right, and otherwise no causal rule */
    ef_integer window;              /* default: none; needs a causal rule */
    double dropout;
    /* A promise that no sequence has more, which lets a GPU fit its work to a packed batch. A
     * longer sequence is bad device data. */
    int64_t max_queries; /* default Sq */
    int64_t max_keys;    /* default Sk */
    int32_t bottom_right;
    int32_t reserved; /* must be 0 */
} ef_attention_args;

EF_API ef_status ef_attention(const ef_attention_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs, options and outputs, and give dy, dlse or both. */
typedef struct ef_attention_backward_args {
    size_t size;
    const ef_tensor *q;
    const ef_tensor *k;
    const ef_tensor *v;
    const ef_tensor *bias;
    const ef_tensor *mask;
    const ef_tensor *sinks;
    const ef_tensor *query_starts;
    const ef_tensor *key_starts;
    const ef_tensor *key_lengths;
    const ef_tensor *dropout_state;
    const ef_tensor *y;
    const ef_tensor *lse;
    const ef_tensor *lse_remainder; /* optional */
    const ef_tensor *dy;            /* [B, H, Sq, Dv] */
    const ef_tensor *dlse;          /* [B, H, Sq] */
    ef_gradient dq;
    ef_gradient dk;
    ef_gradient dv;
    ef_gradient dbias;
    ef_gradient dsinks;
    ef_number scale;
    ef_number softcap;
    ef_integer causal_offset;
    ef_integer window;
    double dropout;
    int64_t max_queries;
    int64_t max_keys;
    int32_t bottom_right;
    int32_t reserved; /* must be 0 */
} ef_attention_backward_args;

EF_API ef_status ef_attention_backward(const ef_attention_backward_args *args, const ef_exec *exec);

/* Attention over all the keys, from P results over disjoint parts of them:
 * lse = log(sum(exp(part_lse))) and y = sum(exp(part_lse - lse) * part_y). A part whose lse is -inf
 * is skipped, whatever it holds. Give sinks to only one of the parts. */
typedef struct ef_merge_attention_args {
    size_t size;
    const ef_tensor *part_y;             /* [P, ..., Dv] */
    const ef_tensor *part_lse;           /* [P, ...] */
    const ef_tensor *part_lse_remainder; /* optional [P, ...] */
    const ef_tensor *y;                  /* output [..., Dv] */
    const ef_tensor *lse;                /* optional output [...] */
    const ef_tensor *lse_remainder;      /* optional output [...]; needs lse */
} ef_merge_attention_args;

EF_API ef_status ef_merge_attention(const ef_merge_attention_args *args, const ef_exec *exec);

/* Repeat the forward call's inputs, and give dy, dlse or both. */
typedef struct ef_merge_attention_backward_args {
    size_t size;
    const ef_tensor *part_y;
    const ef_tensor *part_lse;
    const ef_tensor *part_lse_remainder;
    const ef_tensor *dy;   /* [..., Dv] */
    const ef_tensor *dlse; /* [...] */
    ef_gradient dpart_y;
    ef_gradient dpart_lse;
} ef_merge_attention_backward_args;

EF_API ef_status ef_merge_attention_backward(const ef_merge_attention_backward_args *args,
                                             const ef_exec *exec);

/* ---- Norms -----------------------------------------------------------------------------------
 *
 * Along the last axis, norm(x) = (x - mean) / sqrt(variance + epsilon) * gain + bias. The variance
 * is the mean of (x - mean)^2, and RMSNorm takes the mean to be 0. Each tensor has its own dtype
 * among f32, bf16 and f16, or all are f64. */

/* One struct describes a layer in both directions: a forward never looks at its gradients. */
typedef struct ef_norm_layer {
    size_t size;
    const ef_tensor *weight; /* optional [N]: the gain, which is otherwise 1 */
    const ef_tensor *bias;   /* optional [N] */
    ef_gradient dweight;     /* needs weight */
    ef_gradient dbias;       /* needs bias */
    ef_number epsilon;       /* default 1e-5 */
    int32_t centered;        /* LayerNorm, and not RMSNorm */
    int32_t unit_offset;     /* the gain is 1 + weight */
} ef_norm_layer;

/*     sum = residual + scale * dropout(x + x_bias)      y = norm(sum)
 * or, with residual_after,
 *     sum = dropout(x + x_bias)                         y = residual + scale * norm(sum).
 *
 * Give sum, y or both. If there is a sum, y is the norm of its rounded values. Either may be the
 * very same view as x or residual, except the sum with residual_after. */
typedef struct ef_norm_args {
    size_t size;
    const ef_tensor *x;             /* [..., N] */
    const ef_tensor *x_bias;        /* optional [N] */
    const ef_tensor *residual;      /* optional, of x's shape */
    const ef_tensor *dropout_state; /* needed with dropout, whose site is 0 */
    const ef_norm_layer *norm;      /* default: all of its defaults */
    const ef_tensor *sum;           /* optional output of x's shape */
    const ef_tensor *y;             /* likewise */
    ef_number scale;                /* default 1 */
    double dropout;
    int32_t residual_after;
    int32_t reserved; /* must be 0 */
} ef_norm_args;

EF_API ef_status ef_norm(const ef_norm_args *args, const ef_exec *exec);

/* Repeat the forward call's options, and give dy, dsum or both. An overwritten dx or dresidual may
 * be the very same view as either. */
typedef struct ef_norm_backward_args {
    size_t size;
    const ef_tensor *sum; /* needed with dy: the forward's, or x if nothing was done to it */
    const ef_tensor *dropout_state;
    const ef_norm_layer *norm; /* with its gradients */
    const ef_tensor *dy;
    const ef_tensor *dsum;
    ef_gradient dx;
    ef_gradient dx_bias;
    ef_gradient dresidual;
    ef_number scale;
    double dropout;
    int32_t residual_after;
    int32_t reserved; /* must be 0 */
} ef_norm_backward_args;

EF_API ef_status ef_norm_backward(const ef_norm_backward_args *args, const ef_exec *exec);

/* ---- Rotary embeddings -----------------------------------------------------------------------
 *
 * Let n be x, or with `norm` its norm, which is not rounded. The first R of the D columns form
 * pairs (j, k): k = j + R / 2 for j below R / 2, or if `interleaved` k = j + 1 for even j. Then
 *
 *     y[j] = n[j] cos[j] - n[k] sin[j]      y[k] = n[k] cos[k] + n[j] sin[k]
 *
 * and the other columns are those of n. Dtypes are as for norms. */

typedef struct ef_rope_args {
    size_t size;
    const ef_tensor *x;   /* [..., D] */
    const ef_tensor *cos; /* optional; broadcasts to [..., R], R being its last extent, and even */
    const ef_tensor *sin; /* of cos's shape; give both or neither */
    const ef_norm_layer *norm; /* optional */
    /* Optional, i32 or i64; broadcasts to [B, S]. x is then [B, H, S, D], and y is a cache
     * [B, H, capacity, D] with a contiguous last axis, of which only the rows at these positions
     * are written. Those of one sequence must differ. One outside [0, capacity) is bad device data,
     * and its token is written nowhere. */
    const ef_tensor *positions;
    const ef_tensor *y; /* output of x's shape; without positions, it may be the very same view */
    int32_t interleaved;
    int32_t reserved; /* must be 0 */
} ef_rope_args;

EF_API ef_status ef_rope(const ef_rope_args *args, const ef_exec *exec);

/* An overwritten dx may be the very same view as dy. The tables get no gradient. */
typedef struct ef_rope_backward_args {
    size_t size;
    const ef_tensor *x; /* needed with norm */
    const ef_tensor *cos;
    const ef_tensor *sin;
    const ef_norm_layer *norm; /* with its gradients */
    const ef_tensor *dy;
    ef_gradient dx;
    int32_t interleaved;
    int32_t reserved; /* must be 0 */
} ef_rope_backward_args;

EF_API ef_status ef_rope_backward(const ef_rope_backward_args *args, const ef_exec *exec);

/* ---- Blocks ----------------------------------------------------------------------------------
 *
 * Half a transformer layer in one call. Around a branch, which is an MLP or attention,
 *
 *     y = norm_after(x + branch_scale * norm_branch(dropout(branch(norm_before(x)))))
 *
 * where each norm is optional. The activations inside have `dtype`, and weights of another dtype
 * are rounded to it, as autocast would. Otherwise dtypes are as for norms. No weight may be empty.
 * The branch's dropout has site 0, and the adapters those from 1 on, by the place of their
 * projection in the struct.
 *
 * To train, set `save`, query for saved_size, and give such a buffer, aligned to 16 bytes. The
 * backward takes the forward's own struct, with the gradients that it should compute filled in.
 * saved_size is the number of tokens times a factor that depends on no device, address, stride or
 * other extent of x. */

/* x * weight^T + bias, with an optional adapter. */
typedef struct ef_projection {
    size_t size;
    const ef_tensor *weight; /* [N, K] */
    const ef_tensor *bias;   /* optional [N] */
    const ef_tensor *lora_a; /* optional [R, K] */
    const ef_tensor *lora_b; /* [N, R]; give both or neither */
    ef_gradient dweight;     /* these four each need their tensor */
    ef_gradient dbias;
    ef_gradient dlora_a;
    ef_gradient dlora_b;
    ef_number lora_scale; /* default 1 */
    double lora_dropout;
} ef_projection;

/* The branch is down(activation(gate(n)) * up(n)), or without a gate down(activation(up(n))). */
typedef struct ef_mlp_block_args {
    size_t size;
    const ef_tensor *x; /* [..., K] */
    const ef_tensor *y; /* output of x's shape; without `save`, it may be the very same view */
    const ef_norm_layer *norm_before;
    const ef_norm_layer *norm_branch;
    const ef_norm_layer *norm_after;
    const ef_tensor *dropout_state; /* needed with any dropout */
    void *saved;
    size_t saved_size;
    ef_number branch_scale; /* default 1 */
    double branch_dropout;
    ef_dtype dtype; /* default: x's */
    int32_t save;

    const ef_projection *gate; /* optional [N, K] */
    const ef_projection *up;   /* [N, K] */
    const ef_projection *down; /* [K, N] */
    ef_activation activation;
    int32_t joined; /* there is no `gate`, and `up` is [2 N, K], with the gate's rows first */
} ef_mlp_block_args;

EF_API ef_status ef_mlp_block(const ef_mlp_block_args *args, const ef_exec *exec);

typedef struct ef_mlp_block_backward_args {
    size_t size;
    const ef_mlp_block_args *block; /* its y is not looked at */
    const ef_tensor *dy;
    ef_gradient dx; /* if overwritten, may be the very same view as dy */
} ef_mlp_block_backward_args;

EF_API ef_status ef_mlp_block_backward(const ef_mlp_block_backward_args *args, const ef_exec *exec);

/* The branch is output(attention(rope(q(n)), rope(k(n)), v(n))), with H heads of queries and Hk of
 * keys and values, each of D columns. q_norm and k_norm are the norms of ef_rope. */
typedef struct ef_attention_block_args {
    size_t size;
    const ef_tensor *x; /* [B, S, K]; this and what follows it are as for ef_mlp_block */
    const ef_tensor *y;
    const ef_norm_layer *norm_before;
    const ef_norm_layer *norm_branch;
    const ef_norm_layer *norm_after;
    const ef_tensor *dropout_state;
    void *saved;
    size_t saved_size;
    ef_number branch_scale;
    double branch_dropout;
    ef_dtype dtype;
    int32_t save;

    const ef_projection *q; /* [H D, K]; without k and v, all three joined: [(H + 2 Hk) D, K] */
    const ef_projection *k; /* [Hk D, K] */
    const ef_projection *v; /* [Hk D, K] */
    const ef_projection *output; /* [K, H D] */
    int64_t head_dim;            /* D */
    const ef_norm_layer *q_norm; /* optional, over D */
    const ef_norm_layer *k_norm; /* likewise; give both or neither */
    const ef_tensor *cos;        /* optional; broadcasts to [B, S, R] */
    const ef_tensor *sin;

    /* Optional output [B, S, (H + 2 Hk) D] of `dtype`, dense: each token's q, k and v as attention
     * takes them. With q_norm, q and k are as projected, and (H + Hk) D more columns follow with
     * those that attention takes. It is then no part of `saved`, and the backward reads it. */
    const ef_tensor *qkv;

    /* An optional cache, without `save` or `qkv`. The new keys and values go to their positions as
     * in ef_rope, and attention runs over the cache, so Sk is its capacity and not S. A token whose
     * position is bad gets NaN. */
    const ef_tensor *key_cache;   /* [B, Hk, Sk, D], with a contiguous last axis */
    const ef_tensor *value_cache; /* likewise */
    const ef_tensor *positions;   /* broadcasts to [B, S] */

    /* As for ef_attention. */
    const ef_tensor *bias;
    const ef_tensor *mask;
    const ef_tensor *sinks;
    const ef_tensor *query_starts;
    const ef_tensor *key_starts;
    const ef_tensor *key_lengths;
    ef_number scale;
    ef_number softcap;
    ef_integer causal_offset;
    ef_integer window;
    double dropout;
    int64_t max_queries;
    int64_t max_keys;
    int32_t bottom_right;
    int32_t interleaved; /* as for ef_rope */
} ef_attention_block_args;

EF_API ef_status ef_attention_block(const ef_attention_block_args *args, const ef_exec *exec);

typedef struct ef_attention_block_backward_args {
    size_t size;
    const ef_attention_block_args *block; /* its y is not looked at */
    const ef_tensor *dy;
    ef_gradient dx; /* if overwritten, may be the very same view as dy */
    /* Optional [B, Hk, S, D]: gradients that reach the keys and values in `qkv` from elsewhere. */
    const ef_tensor *dkeys;
    const ef_tensor *dvalues;
    ef_gradient dbias;
    ef_gradient dsinks;
} ef_attention_block_backward_args;

EF_API ef_status ef_attention_block_backward(const ef_attention_block_backward_args *args,
                                             const ef_exec *exec);

/* ---- Experts ---------------------------------------------------------------------------------
 *
 * A mixture of E MLPs, of which each of T tokens chooses C:
 *
 *     y[t] = the sum over c of weights[t, c] * mlp(x[t]) of expert indices[t, c]
 *     mlp(x) = (activation(gate) * value) * down_weight^T + down_bias
 *
 * where gate = x * gate_weight^T + gate_bias, and the value likewise. Without a value the experts
 * are plain MLPs. No token is dropped, and results and gradients repeat bit for bit. An index of E
 * or more is another rank's expert: it adds nothing, and its weight gets a gradient of 0. A
 * negative one is bad device data.
 *
 * To train, set `save`, query for saved_size, and give such a buffer, aligned to 16 bytes. It takes
 * the gates and the values. saved_size is a + b T, where a and b depend on no device, address or
 * stride. */

/* Where the value's weight and bias lie. In the last two, the gate's have 2 N rows for both. */
typedef int32_t ef_joining;
enum {
    EF_SEPARATE = 0,    /* in tensors of their own, if there is a value */
    EF_HALVES = 1,      /* after the gate's */
    EF_INTERLEAVED = 2, /* in the odd rows */
};

typedef struct ef_experts_args {
    size_t size;
    const ef_tensor *x;            /* [T, K] */
    const ef_tensor *indices;      /* i32 or i64 [T, C] */
    const ef_tensor *weights;      /* [T, C] */
    const ef_tensor *gate_weight;  /* [E, N, K] */
    const ef_tensor *value_weight; /* optional [E, N, K] */
    const ef_tensor *down_weight;  /* [E, K, N] */
    const ef_tensor *gate_bias;    /* optional [E, N] */
    const ef_tensor *value_bias;   /* optional [E, N]; needs value_weight */
    const ef_tensor *down_bias;    /* optional [E, K] */

    /* The gate is at most `limit`, and so is the value's magnitude. Default: no limit. */
    ef_number limit;
    /* With s here, the activation is activation(s * gate) / s. Default 1. */
    ef_number gate_scale;
    double value_offset; /* is added to the value, after its limit */
    ef_activation activation;
    ef_joining joining;

    const ef_tensor *y; /* output [T, K] */
    void *saved;
    size_t saved_size;
    int32_t save;
    int32_t reserved; /* must be 0 */
} ef_experts_args;

EF_API ef_status ef_experts(const ef_experts_args *args, const ef_exec *exec);

typedef struct ef_experts_backward_args {
    size_t size;
    const ef_tensor *x; /* this and what follows it are the forward's */
    const ef_tensor *indices;
    const ef_tensor *weights;
    const ef_tensor *gate_weight;
    const ef_tensor *value_weight;
    const ef_tensor *down_weight;
    const ef_tensor *gate_bias;
    const ef_tensor *value_bias;
    const ef_tensor *down_bias;
    ef_number limit;
    ef_number gate_scale;
    double value_offset;
    ef_activation activation;
    ef_joining joining;

    const ef_tensor *dy; /* [T, K] */
    const void *saved;
    size_t saved_size;
    ef_gradient dx;
    ef_gradient dweights;
    ef_gradient dgate_weight;
    ef_gradient dvalue_weight; /* this and dvalue_bias need value_weight */
    ef_gradient ddown_weight;
    ef_gradient dgate_bias;
    ef_gradient dvalue_bias;
    ef_gradient ddown_bias;
} ef_experts_backward_args;

EF_API ef_status ef_experts_backward(const ef_experts_backward_args *args, const ef_exec *exec);

/* ---- The two ends of a decoder, and conversion ----------------------------------------------- */

/* y[..., :] = weight[indices[...], :], converted as by ef_convert. An index outside [0, V) is bad
 * device data. */
typedef struct ef_embedding_args {
    size_t size;
    const ef_tensor *indices; /* [...], i32 or i64 */
    const ef_tensor *weight;  /* [V, K] */
    const ef_tensor *y;       /* output [..., K] */
} ef_embedding_args;

EF_API ef_status ef_embedding(const ef_embedding_args *args, const ef_exec *exec);

/* Chooses a class for each row of z = x * weight^T + bias. Dtypes are as for linear layers, and the
 * scores s as for a cross-entropy, but they are f32 even for f64. Without a `state`, the class is
 * the first with the highest score. With one it is drawn from softmax(s): it is the first with the
 * highest s - log(-log(1 - u)), where class j of row i has
 *
 *     stream = that of a dropout whose site is 2^30
 *     draw   = philox(stream + i * ceil(V / 2) + j / 2, low(stream))
 *     bits   = the low half of the draw if j is even, and otherwise its high half
 *     u      = (bits | 1) * (2^-32 - 2^-56), with the first factor and the product in f32.
 *
 * So every device draws the same, up to rounding. A class whose score is -inf is never chosen. A
 * row that has no other, or has a score of NaN or +inf, gets -1. */
typedef struct ef_linear_sample_args {
    size_t size;
    const ef_tensor *x;          /* [M, K] */
    const ef_tensor *weight;     /* [V, K] */
    const ef_tensor *bias;       /* optional [V] or [M, V] */
    const ef_tensor *state;      /* optional i64 [2], a seed and an offset */
    const ef_tensor *prediction; /* output [M], i32 or i64 */
    /* Optional output: the state with 1 added to its offset. If this is the very same view as
     * `state`, each call, and each replay of a graph, draws anew. */
    const ef_tensor *next_state;
    ef_number softcap;     /* default: none */
    ef_number temperature; /* default 1; needs state */
} ef_linear_sample_args;

EF_API ef_status ef_linear_sample(const ef_linear_sample_args *args, const ef_exec *exec);

/* y = x, between any two floating dtypes and layouts, rounded to nearest with ties to even. From
 * f64 to 16 bits it may round to f32 first. y may be the very same view as x. */
typedef struct ef_convert_args {
    size_t size;
    const ef_tensor *x;
    const ef_tensor *y; /* output of x's shape */
} ef_convert_args;

EF_API ef_status ef_convert(const ef_convert_args *args, const ef_exec *exec);

/* ---- Shorthand -------------------------------------------------------------------------------
 *
 * EF_TENSOR(data, dtype, device, extents...) calls ef_dense. EF_ARGS(type, .field = value, ...)
 * points to a struct with its size filled in, which lives at least until the call that it is an
 * argument of returns. C++ needs C++20, and the fields in their order of declaration. */

#ifdef __cplusplus
} /* extern "C" */

template <typename... Extents>
inline ef_tensor ef_dense_of(void *data, ef_dtype dtype, ef_device device, Extents... extents) {
    const int64_t shape[] = {static_cast<int64_t>(extents)...};
    return ef_dense(data, dtype, device, sizeof...(extents), shape);
}

template <typename Struct> inline const Struct *ef_address_of(const Struct &temporary) {
    return &temporary;
}

#define EF_TENSOR(data, dtype, device, ...) ef_dense_of(data, dtype, device, __VA_ARGS__)
#define EF_ARGS(type, ...) ef_address_of(type{.size = sizeof(type), __VA_ARGS__})
#else
#define EF_TENSOR(data, dtype, device, ...)                                                        \
    ef_dense(data, dtype, device, (int64_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),   \
             (int64_t[]){__VA_ARGS__})
#define EF_ARGS(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})
#endif

#endif

/* cuBLASLt computes D = alpha * op(A) * op(B) + beta * C + bias, in column-major terms. Our
 * row-major y = a * b^T is its D = b * a^T, so A is b, B is a, and its bias runs along our columns.
 */
#include <pthread.h>
#include <string.h>

#include "cuda/gemm/dispatch.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/cublas_library.h"

enum { A, B, C, D, OPERANDS };

enum {
    /* No kernel needs more. Never claiming more keeps the choice of algorithm, and so the bits of
     * the result, the same wherever aligned operands lie. */
    FULL_ALIGNMENT = 16,
    /* cuBLASLt puts batches, and the tiles of its bias pass, on grid axes with 65,535 blocks. */
    MAX_BATCH = 65535,
    MAX_BIASED_EXTENT = 65535 * 32,
    CACHED_CHOICES = 256,
    CANDIDATES = 8,
};

/* A column-major matrix. */
typedef struct layout {
    int64_t type, rows, columns, leading_stride, batch_stride, alignment;
} layout;

/* Everything that the choice of algorithm depends on. It has no padding, so it compares as bytes.
 */
typedef struct signature {
    layout layouts[OPERANDS];
    int64_t transposes_a, transposes_b;
    int64_t batch, compute_type, has_bias, workspace_bytes, ordinal;
    int64_t multiprocessors; /* 0 for the whole device */
} signature;

typedef struct request {
    signature signature;
    char *data[OPERANDS];
    char *bias;
    bool adds_c;
} request;

typedef struct descriptors {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t layouts[OPERANDS];
} descriptors;

typedef struct choice {
    signature signature;
    cublasLtMatmulAlgo_t algorithm;
    bool exists;
    int failures; /* better algorithms that cuBLASLt proposed, and then could not run */
} choice;

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static choice cache[CACHED_CHOICES];

/* ---- From our problem to a request ----------------------------------------------------------- */

static const cudaDataType types[] = {
    [EF_F32] = CUDA_R_32F, [EF_BF16] = CUDA_R_16BF, [EF_F16] = CUDA_R_16F, [EF_F64] = CUDA_R_64F};

/* Describes `matrix` as its column-major transpose, if its rows are contiguous and in order. */
static bool set_operand(request *wanted, int operand, ef_matrix matrix, ef_extents extents) {
    const int64_t size = ef_element_size(matrix.dtype);
    if (extents.batch == 1) matrix.batch_stride = 0;
    if (extents.rows == 1) matrix.row_stride = ef_round_up(extents.columns, FULL_ALIGNMENT / size);
    if ((extents.columns > 1 && matrix.column_stride != 1) || matrix.batch_stride < 0 ||
        matrix.row_stride < extents.columns || matrix.row_stride > INT32_MAX / size ||
        extents.rows > INT32_MAX)
        return false;

    const uint64_t bits = (uintptr_t)matrix.data | (uint64_t)(matrix.row_stride * size) |
                          (uint64_t)(matrix.batch_stride * size) | FULL_ALIGNMENT;
    wanted->data[operand] = matrix.data;
    wanted->signature.layouts[operand] = (layout){
        .type = types[matrix.dtype],
        .rows = extents.columns,
        .columns = extents.rows,
        .leading_stride = matrix.row_stride,
        .batch_stride = matrix.batch_stride,
        .alignment = (int64_t)(bits & -bits),
    };
    return true;
}

/* a or b, of `rows` by K, either of which may be the contiguous axis. */
static bool set_factor(request *wanted, int operand, ef_matrix matrix, int64_t rows,
                       const ef_gemm *gemm) {
    const int64_t batch = gemm->extents.batch;
    if (matrix.column_stride == 1)
        return set_operand(wanted, operand, matrix, (ef_extents){batch, rows, gemm->k});
    return set_operand(wanted, operand, ef_transposed(matrix), (ef_extents){batch, gemm->k, rows});
}

/* The operand of a lone row could be y itself, which only C may be. */
static bool is_bias(ef_matrix matrix, ef_extents extents) {
    return (extents.batch > 1 || extents.rows > 1) &&
           (extents.batch == 1 || matrix.batch_stride == 0) &&
           (extents.rows == 1 || matrix.row_stride == 0) &&
           (extents.columns == 1 || matrix.column_stride == 1) &&
           (uintptr_t)matrix.data % FULL_ALIGNMENT == 0 &&
           ef_max(extents.rows, extents.columns) <= MAX_BIASED_EXTENT;
}

/* It can add one bias and one whole matrix, both of y's dtype. It rounds the product to that dtype
 * before it adds the matrix, so a 16-bit one is left to us. */
static bool set_epilogue(request *wanted, const ef_epilogue *epilogue, ef_extents extents) {
    if (!set_operand(wanted, D, epilogue->y, extents)) return false;
    wanted->data[C] = wanted->data[D];
    wanted->signature.layouts[C] = wanted->signature.layouts[D];

    for (int i = 0; i < epilogue->op_count; i++) {
        const ef_matrix operand = epilogue->ops[i].operand;
        if (epilogue->ops[i].kind != EF_OP_ADD || operand.dtype != epilogue->y.dtype) return false;
        if (!wanted->signature.has_bias && is_bias(operand, extents)) {
            wanted->signature.has_bias = true;
            wanted->bias = operand.data;
        } else if (!wanted->adds_c && ef_element_size(operand.dtype) > 2 &&
                   (extents.batch == 1 || operand.batch_stride != 0) &&
                   set_operand(wanted, C, operand, extents)) {
            wanted->adds_c = true;
        } else {
            return false;
        }
    }
    return true;
}

/* Mostly room for the partial results of split-K. It depends on the shape alone,
 * not on the algorithm, so that a query's answer holds for every alignment. */
static int64_t workspace_bytes(const ef_call *call, const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const int64_t recommended = (ef_cuda_device_of(call)->major >= 9 ? INT64_C(32) : 4) << 20;
    const int64_t outputs = ef_times(extents.batch, ef_times(extents.rows, extents.columns));
    const int64_t splits = ef_min(ef_divide_up(gemm->k, 64), 256);
    const int64_t useful = ef_max(ef_times(outputs, splits * 8), 64 << 10);
    const int64_t bytes = ef_min(ef_min(recommended, useful), call->block_bytes / 32);
    return bytes - bytes % EF_WORKSPACE_ALIGNMENT;
}

static bool make_request(const ef_call *call, const ef_gemm *gemm, request *wanted) {
    const ef_extents extents = gemm->extents;
    const ef_dtype input = gemm->a.dtype;
    const ef_dtype output = gemm->epilogue.y.dtype;
    *wanted = (request){.signature = {
                            .transposes_a = gemm->b.column_stride == 1,
                            .transposes_b = gemm->a.column_stride != 1,
                            .batch = extents.batch,
                            .compute_type = CUBLAS_COMPUTE_32F,
                            .ordinal = ef_cuda_device_of(call)->ordinal,
                        }};
    if (ef_cuda_context_of(call)->is_share)
        wanted->signature.multiprocessors = ef_cuda_device_of(call)->multiprocessors;
    if (input == EF_F64) wanted->signature.compute_type = CUBLAS_COMPUTE_64F;
    if (input == EF_F32 && call->exec.allow_tf32)
        wanted->signature.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32;

    /* With an alpha of 0, BLAS skips the product and so loses its NaNs. */
    const double scale = gemm->epilogue.scale;
    if ((input == EF_F64 ? scale : (float)scale) == 0) return false;
    if ((output != input && output != EF_F32) || extents.batch > MAX_BATCH) return false;
    if (!set_factor(wanted, A, gemm->b, extents.columns, gemm) ||
        !set_factor(wanted, B, gemm->a, extents.rows, gemm) ||
        !set_epilogue(wanted, &gemm->epilogue, extents))
        return false;

    /* Its 16-bit kernels for unaligned rows are several times slower than a GEMM and a copy. */
    const layout *layouts = wanted->signature.layouts;
    return ef_element_size(input) > 2 ||
           ef_min(layouts[C].alignment, layouts[D].alignment) == FULL_ALIGNMENT;
}

/* ---- From a request to cuBLASLt -------------------------------------------------------------- */

static cublasStatus_t create_layout(const layout *wanted, int32_t batch,
                                    cublasLtMatrixLayout_t *made) {
    cublasStatus_t status = ef_cublas.cublasLtMatrixLayoutCreate(
        made, (cudaDataType)wanted->type, (uint64_t)wanted->rows, (uint64_t)wanted->columns,
        wanted->leading_stride);
    if (status || batch == 1) return status;
    status = ef_cublas.cublasLtMatrixLayoutSetAttribute(*made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                                        &batch, sizeof batch);
    if (status) return status;
    return ef_cublas.cublasLtMatrixLayoutSetAttribute(
        *made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &wanted->batch_stride, sizeof(int64_t));
}

static cublasStatus_t set_option(cublasLtMatmulDesc_t operation,
                                 cublasLtMatmulDescAttributes_t option, int32_t value) {
    return ef_cublas.cublasLtMatmulDescSetAttribute(operation, option, &value, sizeof value);
}

/* Whatever it returns, `made` needs destroy_descriptors. */
static cublasStatus_t create_descriptors(const signature *wanted, const void *bias,
                                         descriptors *made) {
    *made = (descriptors){0};
    const cublasComputeType_t compute_type = (cublasComputeType_t)wanted->compute_type;
    cublasStatus_t status = ef_cublas.cublasLtMatmulDescCreate(
        &made->operation, compute_type,
        compute_type == CUBLAS_COMPUTE_64F ? CUDA_R_64F : CUDA_R_32F);
    if (!status && wanted->transposes_a)
        status = set_option(made->operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (!status && wanted->transposes_b)
        status = set_option(made->operation, CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
    if (!status && wanted->multiprocessors)
        status = set_option(made->operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET,
                            (int32_t)wanted->multiprocessors);
    if (!status && wanted->has_bias)
        status = set_option(made->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (!status && wanted->has_bias)
        status = ef_cublas.cublasLtMatmulDescSetAttribute(
            made->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, sizeof bias);
    for (int i = 0; i < OPERANDS && !status; i++)
        status = create_layout(&wanted->layouts[i], (int32_t)wanted->batch, &made->layouts[i]);
    return status;
}

static void destroy_descriptors(const descriptors *made) {
    if (made->operation) ef_cublas.cublasLtMatmulDescDestroy(made->operation);
    for (int i = 0; i < OPERANDS; i++)
        if (made->layouts[i]) ef_cublas.cublasLtMatrixLayoutDestroy(made->layouts[i]);
}

static cublasStatus_t set_preferences(cublasLtMatmulPreference_t preference,
                                      const signature *wanted, cublasLtReductionScheme_t scheme) {
    static const cublasLtMatmulPreferenceAttributes_t alignments[OPERANDS] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    __typeof__(cublasLtMatmulPreferenceSetAttribute) *set =
        ef_cublas.cublasLtMatmulPreferenceSetAttribute;
    cublasStatus_t status = set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                &wanted->workspace_bytes, sizeof(uint64_t));
    if (!status)
        status =
            set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &scheme, sizeof(uint32_t));
    for (int i = 0; i < OPERANDS && !status; i++)
        status = set(preference, alignments[i], &(uint32_t){(uint32_t)wanted->layouts[i].alignment},
                     sizeof(uint32_t));
    return status;
}

/* One of the algorithm's settings; the highest value if it does not say. */
static int32_t setting_of(const cublasLtMatmulAlgo_t *algorithm,
                          cublasLtMatmulAlgoConfigAttributes_t name) {
    int32_t value;
    size_t written;
    const cublasStatus_t status = ef_cublas.cublasLtMatmulAlgoConfigGetAttribute(
        algorithm, name, &value, sizeof value, &written);
    return status ? INT32_MAX : value;
}

/* Algorithm 66 gives each range K / splits, rounded down and then up to whole K tiles. If the
 * quotient is whole K tiles already, the remainder is never summed. Older algorithms do sum it. */
static bool drops_depth(const signature *wanted, const cublasLtMatmulAlgo_t *algorithm) {
    enum { FIRST_SUSPECT = 66, LEAST_TILE_K = 16 };
    const int64_t k = wanted->transposes_a ? wanted->layouts[A].rows : wanted->layouts[A].columns;
    const int32_t splits = setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
    return splits > 1 && k % splits != 0 && k / splits % LEAST_TILE_K == 0 &&
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_ID) >= FIRST_SUSPECT;
}

/* The kernel that joins the parts rounds their sum to y's dtype, and only then adds the bias. */
static bool rounds_twice(const signature *wanted, const cublasLtMatmulAlgo_t *algorithm) {
    const int64_t type = wanted->layouts[D].type;
    return wanted->has_bias && type != CUDA_R_32F && type != CUDA_R_64F &&
           setting_of(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1;
}

/* Takes the best algorithm that sums the whole of K, after passing over `*failures` of them and
 * counting those off. Having none is not a failure. */
static cublasStatus_t ask_heuristic(cublasLtHandle_t handle, cublasLtReductionScheme_t scheme,
                                    int *failures, choice *chosen) {
    /* Only the alignment of the bias pointer matters here. */
    static const _Alignas(2 * FULL_ALIGNMENT) char stand_in[2 * FULL_ALIGNMENT];
    descriptors made;
    cublasLtMatmulPreference_t preference = NULL;
    cublasLtMatmulHeuristicResult_t ranked[CANDIDATES];
    int count = 0;

    cublasStatus_t status =
        create_descriptors(&chosen->signature, stand_in + FULL_ALIGNMENT, &made);
    if (!status) status = ef_cublas.cublasLtMatmulPreferenceCreate(&preference);
    if (!status) status = set_preferences(preference, &chosen->signature, scheme);
    if (!status)
        status = ef_cublas.cublasLtMatmulAlgoGetHeuristic(
            handle, made.operation, made.layouts[A], made.layouts[B], made.layouts[C],
            made.layouts[D], preference, CANDIDATES, ranked, &count);
    if (preference) ef_cublas.cublasLtMatmulPreferenceDestroy(preference);
    destroy_descriptors(&made);

    const cublasLtMatmulHeuristicResult_t *best = ranked, *end = ranked + (status ? 0 : count);
    for (; best < end; best++) {
        if (best->state || drops_depth(&chosen->signature, &best->algo)) continue;
        /* Once a call has planned on the bias being added here, it is too late to decline. */
        if (chosen->failures > 0 && rounds_twice(&chosen->signature, &best->algo)) continue;
        if (*failures == 0) break;
        --*failures;
    }
    chosen->exists = best < end;
    if (chosen->exists) chosen->algorithm = best->algo;
    const bool declined =
        status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
    return declined ? CUBLAS_STATUS_SUCCESS : status;
}

/* Fills in the rest of a choice from its signature and its failures. */
static cublasStatus_t find_algorithm(cublasLtHandle_t handle, choice *chosen) {
    int failures = chosen->failures;
    /* The other schemes of split-K round partial sums to the output's dtype. */
    cublasStatus_t status =
        ask_heuristic(handle, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, &failures, chosen);
    if (!status && !chosen->exists)
        status = ask_heuristic(handle, CUBLASLT_REDUCTION_SCHEME_NONE, &failures, chosen);
    /* Declining keeps the split, and leaves the bias to a pass of ours. */
    chosen->exists = chosen->exists && !rounds_twice(&chosen->signature, &chosen->algorithm);
    return status;
}

static choice *cache_slot(const signature *wanted) {
    uint64_t words[sizeof *wanted / sizeof(uint64_t)];
    memcpy(words, wanted, sizeof words);
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = (hash + words[i]) * UINT64_C(0x9e3779b97f4a7c15);
    return &cache[(hash >> 48) % CACHED_CHOICES];
}

static void remember(const choice *chosen) {
    pthread_mutex_lock(&cache_lock);
    *cache_slot(&chosen->signature) = *chosen;
    pthread_mutex_unlock(&cache_lock);
}

/* The heuristic takes tens of microseconds, so its answers are kept. */
static choice choose(ef_call *call, cublasLtHandle_t handle, const signature *wanted) {
    const choice *slot = cache_slot(wanted);
    pthread_mutex_lock(&cache_lock);
    choice chosen = *slot;
    pthread_mutex_unlock(&cache_lock);
    if (memcmp(&chosen.signature, wanted, sizeof *wanted) == 0) return chosen;

    chosen = (choice){.signature = *wanted};
    if (ef_cublas_check(call, find_algorithm(handle, &chosen), "choosing an algorithm"))
        remember(&chosen);
    return chosen;
}

static cublasStatus_t multiply(const ef_call *call, cublasLtHandle_t handle, const request *wanted,
                               double scale, const cublasLtMatmulAlgo_t *algorithm,
                               void *workspace) {
    const double doubles[] = {scale, wanted->adds_c};
    const float floats[] = {(float)scale, wanted->adds_c};
    const bool wide = wanted->signature.compute_type == CUBLAS_COMPUTE_64F;
    const void *alpha = wide ? (const void *)&doubles[0] : &floats[0];
    const void *beta = wide ? (const void *)&doubles[1] : &floats[1];

    descriptors made;
    cublasStatus_t status = create_descriptors(&wanted->signature, wanted->bias, &made);
    if (!status)
        status = ef_cublas.cublasLtMatmul(
            handle, made.operation, alpha, wanted->data[A], made.layouts[A], wanted->data[B],
            made.layouts[B], beta, wanted->data[C], made.layouts[C], wanted->data[D],
            made.layouts[D], algorithm, workspace, (size_t)wanted->signature.workspace_bytes,
            call->exec.stream);
    destroy_descriptors(&made);
    return status;
}

/* The heuristic also proposes algorithms that then refuse to launch, such as some past 2^31
 * elements or on a share of the GPU. The next is tried, and remembered if it works. */
static void multiply_somehow(ef_call *call, cublasLtHandle_t handle, const request *wanted,
                             double scale, choice chosen, void *workspace) {
    const cublasStatus_t status =
        multiply(call, handle, wanted, scale, &chosen.algorithm, workspace);
    for (bool failed = status; failed;) {
        chosen.failures++;
        if (find_algorithm(handle, &chosen) || !chosen.exists) {
            ef_cublas_check(call, status, "cublasLtMatmul");
            return;
        }
        failed = multiply(call, handle, wanted, scale, &chosen.algorithm, workspace);
        if (!failed) remember(&chosen);
    }
}

bool ef_suits_cublas(ef_call *call, const ef_gemm *gemm) {
    if (gemm->fusion != EF_FUSE_ELEMENTWISE || gemm->a_sums ||
        gemm->term_count + gemm->piece_count > 0)
        return false;
    ef_gemm aligned = *gemm;
    aligned.epilogue.y.data = NULL;
    for (int i = 0; i < aligned.epilogue.op_count; i++) aligned.epilogue.ops[i].operand.data = NULL;
    request wanted;
    return make_request(call, &aligned, &wanted) && ef_cublas_handle(call);
}

bool ef_cublas_gemm(ef_call *call, const ef_gemm *gemm, bool takes_workspace) {
    request wanted;
    if (!make_request(call, gemm, &wanted)) return false;
    if (takes_workspace) wanted.signature.workspace_bytes = workspace_bytes(call, gemm);
    cublasLtHandle_t handle = ef_cublas_handle(call);
    if (!handle) return false;
    const choice chosen = choose(call, handle, &wanted.signature);
    if (!chosen.exists) return false;

    const int64_t used = call->used;
    const int64_t bytes = wanted.signature.workspace_bytes;
    void *workspace = bytes ? ef_take(call, bytes) : NULL;
    ef_name_kernel(call, "cublasLtMatmul");
    if (ef_running(call))
        multiply_somehow(call, handle, &wanted, gemm->epilogue.scale, chosen, workspace);
    call->used = used;
    return true;
}

/* A cuBLASLt that proposes the algorithms that it is told to, and records which one is used. */
#include <cublasLt.h>
#include <string.h>

#include "faults.h"

static bool may_split, has_bias;

static cublasStatus_t create_operation(void) {
    has_bias = false;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t give_handle(void **handle) {
    *handle = &machine.cublas;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set_option(void *operation, cublasLtMatmulDescAttributes_t name) {
    (void)operation;
    has_bias = has_bias || name == CUBLASLT_MATMUL_DESC_BIAS_POINTER;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set_preference(void *preference, cublasLtMatmulPreferenceAttributes_t name,
                                     const uint32_t *value) {
    (void)preference;
    if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) may_split = *value != 0;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t propose(void *handle, void *operation, void *a, void *b, void *c, void *d,
                              void *preference, int most, cublasLtMatmulHeuristicResult_t *results,
                              int *count) {
    (void)handle, (void)operation, (void)a, (void)b, (void)c, (void)d, (void)preference;
    static const fake_algorithm unsplit[FAKE_ALGORITHMS] = {{FAKE_UNSPLIT_ID, 1, false}};
    const fake_algorithm *ranked = may_split ? machine.cublas.ranked : unsplit;
    for (*count = 0; *count < most && *count < FAKE_ALGORITHMS && ranked[*count].id; ++*count) {
        results[*count] = (cublasLtMatmulHeuristicResult_t){0};
        memcpy(&results[*count].algo, &ranked[*count], sizeof *ranked);
    }
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t get_setting(const cublasLtMatmulAlgo_t *algorithm,
                                  cublasLtMatmulAlgoConfigAttributes_t name, int32_t *value) {
    fake_algorithm settings;
    memcpy(&settings, algorithm, sizeof settings);
    if (name != CUBLASLT_ALGO_CONFIG_ID && name != CUBLASLT_ALGO_CONFIG_SPLITK_NUM)
        return CUBLAS_STATUS_INVALID_VALUE;
    *value = name == CUBLASLT_ALGO_CONFIG_ID ? settings.id : settings.splits;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t multiply(void *handle, void *operation, void *alpha, void *a, void *a_layout,
                               void *b, void *b_layout, void *beta, void *c, void *c_layout,
                               void *d, void *d_layout, const cublasLtMatmulAlgo_t *algorithm) {
    (void)handle, (void)operation, (void)alpha, (void)a, (void)a_layout, (void)b, (void)b_layout;
    (void)beta, (void)c, (void)c_layout, (void)d, (void)d_layout;
    memcpy(&machine.cublas.used, algorithm, sizeof machine.cublas.used);
    machine.cublas.added_bias = has_bias;
    machine.cublas.attempts++;
    return machine.cublas.used.fails ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

const fake_function cublas_functions[] = {
    {"cublasLtCreate", (stand_in)give_handle},
    {"cublasLtMatmul", (stand_in)multiply},
    {"cublasLtMatmulAlgoConfigGetAttribute", (stand_in)get_setting},
    {"cublasLtMatmulAlgoGetHeuristic", (stand_in)propose},
    {"cublasLtMatmulDescCreate", (stand_in)create_operation},
    {"cublasLtMatmulDescSetAttribute", (stand_in)set_option},
    {"cublasLtMatmulPreferenceSetAttribute", (stand_in)set_preference},
    {0},
};

/* What the forward and the backward of ef_experts share. Both sort the pairs of tokens and experts
 * (see backend/experts.h), and run grouped GEMMs on matrices that have a row for each. */
#ifndef EF_OPS_EXPERTS_EXPERTS_H
#define EF_OPS_EXPERTS_EXPERTS_H

#include "ops/gradients.h"

/* The fields that both structs start with. */
typedef struct ef_mixture_args {
    size_t size;
    const ef_tensor *x, *indices, *weights;
    const ef_tensor *gate_weight, *value_weight, *down_weight;
    const ef_tensor *gate_bias, *value_bias, *down_bias;
    ef_number limit, gate_scale;
    double value_offset;
    ef_activation activation;
    ef_joining joining;
    const ef_tensor *y; /* or dy */
    const void *saved;
    size_t saved_size;
} ef_mixture_args;

/* One of the tensors that lead from x to the gates and values, which are columns of a matrix z. */
typedef struct ef_mixture_part {
    ef_matrix weight, bias; /* [E, columns, K] and [E, 1, columns] */
    int64_t first_column, columns;
} ef_mixture_part;

typedef struct ef_mixture {
    ef_mixture_args args;
    ef_table table; /* which the entry point starts, with y or dy and the gradients */
    bool backward, saves;

    /* Filled in by ef_bind_mixture. */
    ef_tensor saved;
    int64_t tokens, choices, experts, features, width; /* T, C, E, K and N */
    int part_count;
    ef_mixture_part parts[2];
    ef_matrix down_weight, down_bias;
    int64_t z_columns;
    ef_gate_rule rule;
    ef_dtype arithmetic;
    ef_dtype z_dtype; /* that of x and the weights if they share one, or else the arithmetic's */
} ef_mixture;

bool ef_bind_mixture(ef_call *call, ef_mixture *mixture);

/* A tensor [E, rows, columns], or [E, columns] as single rows. Absent if it is null. */
ef_matrix ef_experts_matrix(const ef_tensor *tensor);

/* The gate's columns of z or its gradient, and the value's, which may be absent. */
ef_matrix ef_gates_in(const ef_mixture *mixture, ef_matrix z);
ef_matrix ef_values_in(const ef_mixture *mixture, ef_matrix z);

/* Whether the gate is that of the GEMMs' epilogues. */
bool ef_has_plain_gate(const ef_mixture *mixture);

/* Where a plan stands. */
typedef struct ef_mixture_pass {
    ef_call *call;
    const ef_mixture *mixture;
    ef_routing routing;
    ef_dtype dtype; /* of the GEMMs' sorted operands */
    ef_matrix z;    /* in `saved`, or absent */
} ef_mixture_pass;

/* Finds z, and sorts the pairs if there are any. Returns false if the call has failed. */
bool ef_start_mixture(ef_mixture_pass *pass, ef_call *call, const ef_mixture *mixture);

/* Workspace with a row for each pair. */
ef_matrix ef_take_sorted(const ef_mixture_pass *pass, int64_t columns, ef_dtype dtype);

/* A tensor [T, K] as an operand with a row for each pair. GEMMs gather those as they load them,
 * until one needs a copy. */
typedef struct ef_token_rows {
    const ef_tensor *tensor;
    ef_matrix copy; /* from ef_take_sorted */
    bool is_copied;
} ef_token_rows;

/* Gives the copy, which is made only once. It has zeros in the groups' padding. */
ef_matrix ef_copy_tokens(const ef_mixture_pass *pass, ef_token_rows *rows);

/* As ef_try_grouped_gemm, with those rows as its a; or for groups of K, with their transpose.
 * The backend says whether gathering pays. */
bool ef_multiply_tokens(const ef_mixture_pass *pass, ef_token_rows *rows, ef_gemm gemm);

/* The way back: each token gets the sum of its rows, under optional weights [T, C]. */
void ef_combine_tokens(const ef_mixture_pass *pass, ef_matrix sorted, const ef_tensor *weights,
                       ef_target target);

/* The GEMM of sorted rows a [rows, k] and each expert's b [E, columns, k], with no epilogue yet. */
ef_gemm ef_gemm_by_expert(const ef_mixture_pass *pass, ef_matrix a, ef_matrix b, int64_t columns,
                          int64_t k);

/* The gate's pass over z, with no outputs yet. */
ef_expert_gate ef_gate_of(const ef_mixture_pass *pass, ef_matrix z);

#endif

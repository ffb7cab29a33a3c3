/* Projections of one input, side by side in one result: z = x [W0; W1; W2]^T, with adapters.
 *
 * The adapters ride in that GEMM as further K. Their lora_a are stacked into A, and their scaled
 * lora_b lie along the diagonal of B. With t = x A^T and dt = dz B:
 *
 *     z = [x t] [W B]^T      dx = [dz dt] [W; A]      dA = dt^T x      dB = dz^T t */
#ifndef EF_OPS_LINEAR_PROJECTIONS_H
#define EF_OPS_LINEAR_PROJECTIONS_H

#include "ops/flat.h"
#include "ops/gemm.h"
#include "ops/options.h"

typedef struct ef_projection_names {
    const char *projection, *weight, *bias, *lora_a, *lora_b;
    const char *dweight, *dbias, *dlora_a, *dlora_b, *lora_scale, *lora_dropout;
} ef_projection_names;

/* They must outlive the call's checks. */
#define EF_PROJECTION_NAMES(name, dot)                                                             \
    {                                                                                              \
        name, name dot "weight", name dot "bias", name dot "lora_a", name dot "lora_b",            \
            name dot "dweight", name dot "dbias", name dot "dlora_a", name dot "dlora_b",          \
            name dot "lora_scale", name dot "lora_dropout"                                         \
    }

/* A part's columns in z, or in t. */
typedef struct ef_columns {
    int64_t first, count;
} ef_columns;

typedef struct ef_projection_part {
    const ef_projection_names *names;
    ef_projection given; /* with no gradients in a forward */
    uint32_t site;
    ef_columns outputs, ranks;
    double lora_scale;
    ef_dropout dropout;
} ef_projection_part;

enum { EF_MAX_PARTS = 1 + EF_MAX_GEMM_PIECES };

/* Start it with a count of 0. */
typedef struct ef_projections {
    int count;
    ef_projection_part parts[EF_MAX_PARTS];
    int64_t inputs, outputs, rank; /* the columns of x, z and t */
    bool drops;                    /* some adapter's input, so that each has an x of its own */
} ef_projections;

/* Reads one more part, and lists its tensors. */
void ef_list_projection(ef_call *call, ef_table *table, ef_projections *group,
                        const ef_projection_names *names, const ef_projection *given, uint32_t site,
                        bool backward);

/* Once the table is bound, checks their shapes and options for an x of these extents. */
void ef_check_projections(ef_call *call, ef_projections *group, ef_extents x,
                          const ef_tensor *dropout_state);

/* Whether any gradient is wanted, and whether any of those needs x. */
bool ef_learns_projections(const ef_projections *group);
bool ef_needs_input(const ef_projections *group);

/* A group in a running plan. What its functions take of the workspace, the plan gives back. The
 * GEMMs that they describe point into it. */
typedef struct ef_product {
    ef_call *call;
    const ef_projections *group;
    int64_t rows;
    ef_dtype dtype;  /* of t and of the adapters */
    bool rounds;     /* the weights to that dtype too */
    double scale;    /* of z */
    ef_matrix t, dt; /* t is the plan's to provide, if there are adapters */
    ef_matrix a;     /* the stacked lora_a, in a backward */
    bool has_db;     /* the gradients of lora_b came with dt */
    ef_gemm_term terms[EF_MAX_GEMM_TERMS];
    ef_gemm_piece pieces[EF_MAX_GEMM_PIECES];
} ef_product;

/* Computes t, and gives the term t B^T. There must be adapters. */
ef_gemm_term ef_adapt(const ef_product *product, ef_matrix x);

/* The GEMM for z, with no bias or y yet. */
ef_gemm ef_describe_product(ef_product *product, ef_matrix x);

/* The parts' biases as one row; absent if none has one. */
ef_matrix ef_join_biases(const ef_product *product);

/* Starts a backward, by computing any dt and stacking A. It may write dB already. */
void ef_start_gradients(ef_product *product, ef_matrix dz);

/* The GEMM for dx, with no y yet. Its epilogue has one op if the adapters drop, and otherwise none.
 */
ef_gemm ef_describe_input_gradient(ef_product *product, ef_matrix dz);

/* Writes the parameters' gradients. x may be absent unless ef_needs_input. */
void ef_finish_gradients(const ef_product *product, ef_matrix x, ef_matrix dz);

#endif

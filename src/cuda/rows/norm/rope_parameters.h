/* What RoPE adds to a walk of the row engine, whose rows are runs of a token's heads, token after
 * token. The heads of a run share their tables. */
#ifndef EF_CUDA_ROWS_NORM_ROPE_PARAMETERS_H
#define EF_CUDA_ROWS_NORM_ROPE_PARAMETERS_H

#include "backend/rope.h"
#include "cuda/common/divisor.h"

typedef struct ef_rope_options {
    ef_rope_problem problem; /* in a backward, its y is dx */
    ef_heads input;          /* what is rotated: x, or in a backward dy */
    int32_t run;
    ef_divisor runs, tokens; /* of a token, and of a sequence */
    int64_t rotated_pieces;  /* which come before those that pass through */
} ef_rope_options;

#endif

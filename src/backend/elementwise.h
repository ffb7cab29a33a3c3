/* Elementwise problems and sums. Shared with device code. */
#ifndef EF_BACKEND_ELEMENTWISE_H
#define EF_BACKEND_ELEMENTWISE_H

#include "backend/epilogue.h"

/* The epilogue of `source`, or of zeros if that is absent. y may be the very same view as it. */
typedef struct ef_map {
    ef_extents extents;
    ef_matrix source;
    ef_epilogue epilogue;
} ef_map;

/* The epilogue of `source` summed over the chosen axes: at least one, each longer than 1. The
 * extents are the source's; the epilogue's operands have extent 1 on those axes. The order of the
 * additions depends on the shape and layout alone. */
typedef struct ef_sum {
    ef_map map;
    bool over_batch, over_rows, over_columns;
} ef_sum;

enum { EF_GLU_VALUE, EF_GLU_GATE, EF_GLU_DY, EF_GLU_Y, EF_GLU_DVALUE, EF_GLU_DGATE, EF_GLU_SLOTS };

/* y = activation(gate) * value, dvalue = dy * activation(gate) and
 * dgate = dy * value * activation'(gate), in one pass. Each output is optional, and may be the very
 * same view as any input. There is a dy only if there is a gradient. */
typedef struct ef_glu_problem {
    ef_extents extents;
    ef_matrix value, gate, dy;
    ef_matrix y, dvalue, dgate;
    ef_activation activation;     /* may be EF_IDENTITY */
    bool add_dvalue, add_dgate;   /* to their contents */
    const struct ef_space *space; /* see ef_backend.takes_spaces */
} ef_glu_problem;

#endif

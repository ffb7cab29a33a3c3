/* What a softmax and its gradient add to the parameters of the row engine. */
#ifndef EF_CUDA_ROWS_SOFTMAX_OPTIONS_H
#define EF_CUDA_ROWS_SOFTMAX_OPTIONS_H

#include "cuda/rows/engine/parameters.h"

typedef struct ef_softmax_options {
    ef_factor late_scale; /* positive; what the engine has not applied of the scale */
    ef_factor dx_scale;
    bool log, zero_masked_rows, lse_is_given, add_dlse;
} ef_softmax_options;

#endif

/* Several small copies, which a GPU makes in one launch. Shared with device code. */
#ifndef EF_BACKEND_COPIES_H
#define EF_BACKEND_COPIES_H

#include "core/matrix.h"

/* y = scale * source, or zeros if that is absent. */
typedef struct ef_scaled_copy {
    int64_t rows, columns;
    ef_matrix source, y;
    double scale;
} ef_scaled_copy;

enum { EF_MAX_COPIES = 12 };

/* They run in any order, so no y overlaps another matrix. */
typedef struct ef_copies {
    int32_t count;
    ef_scaled_copy at[EF_MAX_COPIES];
} ef_copies;

#endif

/* Plans several small copies as one launch. */
#include "cuda/common/tiling.h"
#include "cuda/primitives.h"

extern ef_cuda_image ef_image_elementwise_copies;
static ef_cuda_kernel kernel = {.image = &ef_image_elementwise_copies, .name = "ef_copy_several"};

enum { MOST_BLOCKS = 1024 }; /* for each copy */

bool ef_cuda_copy_several(ef_call *call, const ef_copies *copies) {
    ef_copies arranged = *copies;
    int64_t chunks = 0;
    for (ef_scaled_copy *copy = arranged.at; copy < arranged.at + arranged.count; copy++) {
        if (copy->source.dtype == EF_F64 || copy->y.dtype == EF_F64) return false;
        /* A chunk is stored at once if it is contiguous. */
        if (copy->y.column_stride != 1)
            *copy = (ef_scaled_copy){copy->columns, copy->rows, ef_transposed(copy->source),
                                     ef_transposed(copy->y), copy->scale};
        chunks = ef_max(chunks, copy->rows * ef_count_chunks(copy->columns, false));
    }
    const int64_t blocks = ef_min(ef_divide_up(chunks, EF_TILE_THREADS), MOST_BLOCKS);
    ef_cuda_launch(call, &kernel, ef_pdl_grid_for(blocks * arranged.count, EF_TILE_THREADS),
                   &arranged);
    return true;
}

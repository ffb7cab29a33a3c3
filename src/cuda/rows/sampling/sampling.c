#include "cuda/common/tiling.h"
#include "cuda/primitives.h"
#include "cuda/rows/sampling/parameters.h"

extern ef_cuda_image ef_image_rows_sampling_sampling;

void ef_cuda_contest(ef_call *call, const ef_contest *contest) {
    static ef_cuda_kernel kernel = {.image = &ef_image_rows_sampling_sampling,
                                    .name = "ef_contest_logits"};
    const int64_t spans = ef_divide_up(contest->extents.columns, EF_CONTEST_SPAN);
    ef_cuda_launch(call, &kernel,
                   ef_pdl_grid_for(contest->extents.rows * spans, EF_SAMPLING_THREADS), contest);
}

void ef_cuda_name_winners(ef_call *call, const ef_winners *winners) {
    static ef_cuda_kernel kernel = {.image = &ef_image_rows_sampling_sampling,
                                    .name = "ef_name_winners"};
    const int64_t ctas = ef_divide_up(ef_max(winners->rows, 1), EF_SAMPLING_THREADS);
    ef_cuda_launch(call, &kernel, ef_pdl_grid_for(ctas, EF_SAMPLING_THREADS), winners);
}

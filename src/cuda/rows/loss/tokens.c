/* The kernels that look at labels, sum losses and move rows. */
#include "cuda/primitives.h"

#include "cuda/common/tiling.h"
#include "cuda/rows/loss/parameters.h"

extern ef_cuda_image ef_image_rows_loss_loss, ef_image_rows_loss_loss_f64;

/* Indexed by whether the arithmetic is f64. */
#define BOTH(kernel)                                                                               \
    {                                                                                              \
        {.image = &ef_image_rows_loss_loss, .name = kernel "_f32"}, {                              \
            .image = &ef_image_rows_loss_loss_f64, .name = kernel "_f64"                           \
        }                                                                                          \
    }

static const ef_cuda_grid lone_block = {.blocks = 1, .threads = EF_LOSS_LONE_THREADS, .pdl = true};

void ef_cuda_survey_labels(ef_call *call, const ef_label_survey *survey) {
    static ef_cuda_kernel weigh[] = BOTH("ef_weigh_labels");
    static ef_cuda_kernel order[] = BOTH("ef_order_tokens");
    const bool is_f64 = survey->tokens.arithmetic == EF_F64;
    const int threads = survey->order ? EF_LOSS_LONE_THREADS : EF_LOSS_THREADS;
    const int64_t blocks = ef_divide_up(survey->batch * survey->rows, threads);
    if (survey->order)
        ef_cuda_launch(call, &order[is_f64], ef_pdl_grid_for(1 + blocks, threads), survey);
    else if (ef_present(survey->weights))
        ef_cuda_launch(call, &weigh[is_f64], ef_pdl_grid_for(blocks, threads), survey);
}

void ef_cuda_sum_losses(ef_call *call, const ef_loss_sum *sum) {
    static ef_cuda_kernel kernels[] = BOTH("ef_sum_losses");
    ef_cuda_launch(call, &kernels[sum->terms.dtype == EF_F64], lone_block, sum);
}

static ef_cuda_grid warp_for_each(int64_t rows) {
    return ef_pdl_grid_for(ef_divide_up(rows, EF_LOSS_THREADS >> EF_WARP_BITS), EF_LOSS_THREADS);
}

static void find_unit(ef_call *call, const ef_row_move *move) {
    static ef_cuda_kernel peaks = {.image = &ef_image_rows_loss_loss, .name = "ef_find_peaks"};
    static ef_cuda_kernel unit = {.image = &ef_image_rows_loss_loss, .name = "ef_find_unit"};
    const int64_t used = call->used;
    ef_unit_search search = {*move, NULL};
    if (move->destination.dtype == EF_F16) {
        search.peaks = ef_take(call, move->rows * (int64_t)sizeof *search.peaks);
        ef_cuda_launch(call, &peaks, warp_for_each(move->rows), &search);
    }
    ef_cuda_launch(call, &unit, lone_block, &search);
    call->used = used;
}

void ef_cuda_move_rows(ef_call *call, const ef_row_move *move) {
    static ef_cuda_kernel kernels[] = BOTH("ef_move_rows");
    if (move->unit) find_unit(call, move);
    /* A warp takes its chunks one after the other, so each costs it the latency of memory. */
    enum { WARPS_TO_FILL = 4096 };
    const int64_t row_warps = ef_min(ef_divide_up(move->columns, EF_CHUNK << EF_WARP_BITS),
                                     WARPS_TO_FILL / ef_max(move->rows, 1));
    const bool is_f64 = move->source.dtype == EF_F64 || move->destination.dtype == EF_F64;
    ef_cuda_launch(call, &kernels[is_f64], warp_for_each(move->rows * ef_max(row_warps, 1)), move);
}

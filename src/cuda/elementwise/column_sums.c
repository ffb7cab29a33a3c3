#include "cuda/elementwise/column_sums.h"

#include "cuda/common/tiling.h"

extern ef_cuda_image ef_image_elementwise_column_sums;
static ef_cuda_kernel kernel = {.image = &ef_image_elementwise_column_sums,
                                .name = "ef_sum_columns"};

/* Beyond these, the general kernel's vector loads and its second stage pay. */
enum { MOST_ROWS = 1024, MOST_ELEMENTS = 1 << 21 };

static bool suits(const ef_sum *sum) {
    const ef_map *map = &sum->map;
    const ef_epilogue *epilogue = &map->epilogue;
    return sum->over_rows && !sum->over_columns && map->extents.batch == 1 &&
           map->extents.rows <= MOST_ROWS && map->source.dtype == EF_F32 &&
           epilogue->y.dtype != EF_F64 && map->source.column_stride == 1 &&
           map->source.row_stride >= map->extents.columns &&
           map->source.row_stride <= MOST_ELEMENTS / map->extents.rows &&
           (epilogue->op_count == 0 ||
            (epilogue->op_count == 1 && epilogue->ops[0].kind == EF_OP_ADD &&
             epilogue->ops[0].operand.dtype != EF_F64));
}

bool ef_try_column_sums(ef_call *call, const ef_sum *sums, int count) {
    const ef_extents extents = sums->map.extents;
    ef_column_sums all = {(int32_t)extents.rows, (int32_t)extents.columns,
                          (int32_t)sums->map.source.row_stride,
                          .blocks = (int32_t)ef_divide_up(extents.columns, EF_COLUMN_SUM_WIDTH)};
    for (int i = 0; i < count; i++) {
        if (!suits(&sums[i])) return false;
        const ef_epilogue *epilogue = &sums[i].map.epilogue;
        all.at[i] = (ef_column_sum){(const float *)(void *)sums[i].map.source.data, epilogue->y,
                                    epilogue->op_count ? epilogue->ops[0].operand : (ef_matrix){0},
                                    (float)epilogue->scale};
    }
    ef_cuda_launch(call, &kernel,
                   ef_pdl_grid_for((int64_t)all.blocks * count, EF_COLUMN_SUM_THREADS), &all);
    return true;
}

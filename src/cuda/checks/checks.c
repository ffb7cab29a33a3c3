#include "cuda/checks/checks_parameters.h"
#include "cuda/common/tiling.h"
#include "cuda/primitives.h"

extern ef_cuda_image ef_image_checks_checks;

void ef_cuda_check_lse(ef_call *call, const ef_lse_check *check) {
    static ef_cuda_kernel kernel = {.image = &ef_image_checks_checks, .name = "ef_check_lse"};
    const int64_t count = check->extents.batch * check->extents.rows * check->extents.columns;
    ef_cuda_launch(call, &kernel,
                   ef_pdl_grid_for(ef_divide_up(count, EF_CHECK_THREADS), EF_CHECK_THREADS),
                   &(ef_lse_check_parameters){*check, ef_alarm_of(call)});
}

/* Few blocks keep the usual case short, in which they write nothing. */
void ef_cuda_check_sequences(ef_call *call, const ef_sequence_check *check) {
    enum { BLOCKS = 16 };
    static ef_cuda_kernel kernel = {.image = &ef_image_checks_checks, .name = "ef_check_sequences"};
    ef_cuda_launch(call, &kernel, ef_pdl_grid_for(BLOCKS, EF_CHECK_THREADS), check);
}

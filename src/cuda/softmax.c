/* Plans a softmax, or its gradient, along the columns. */
#include "cuda/rows.h"
#include "cuda/tiling.h"

extern ef_cuda_image ef_image_softmax;
static ef_cuda_kernel softmax_f32 = {.image = &ef_image_softmax, .name = "ef_softmax_f32"};
static ef_cuda_kernel softmax_f64 = {.image = &ef_image_softmax, .name = "ef_softmax_f64"};
static ef_cuda_kernel gradient_f32 = {.image = &ef_image_softmax,
                                      .name = "ef_softmax_gradient_f32"};
static ef_cuda_kernel gradient_f64 = {.image = &ef_image_softmax,
                                      .name = "ef_softmax_gradient_f64"};

enum { MIN_BLOCK_THREADS = 128 };

/* The smallest team that holds a row in registers. Chunks are aligned for `leader`. */
static ef_teams form_teams(ef_extents extents, ef_matrix leader) {
    const bool peels = ef_should_peel(leader, extents);
    const int64_t chunks = ef_count_chunks(extents.columns, peels);
    const int64_t threads = ef_divide_up(chunks, EF_SOFTMAX_HELD_CHUNKS);
    return (ef_teams){
        .team_bits = ef_bits_for(ef_min(threads, EF_SOFTMAX_MAX_THREADS)),
        .peels = peels,
    };
}

static ef_cuda_grid grid_of(ef_extents extents, ef_teams teams) {
    const int32_t threads = (int32_t)ef_max(1 << teams.team_bits, MIN_BLOCK_THREADS);
    return ef_grid_for(ef_divide_up(extents.batch * extents.rows, threads >> teams.team_bits),
                       threads);
}

void ef_cuda_softmax(ef_call *call, const ef_softmax_problem *softmax) {
    const ef_softmax_parameters parameters = {
        .softmax = *softmax,
        .teams = form_teams(softmax->extents, ef_present(softmax->y) ? softmax->y : softmax->x),
    };
    const bool is_f64 = softmax->x.dtype == EF_F64 || softmax->y.dtype == EF_F64 ||
                        softmax->normalization.lse.dtype == EF_F64;
    ef_cuda_launch(call, is_f64 ? &softmax_f64 : &softmax_f32,
                   grid_of(softmax->extents, parameters.teams), &parameters);
}

void ef_cuda_softmax_gradient(ef_call *call, const ef_softmax_gradient *gradient) {
    const ef_softmax_gradient_parameters parameters = {
        .gradient = *gradient,
        .teams = form_teams(gradient->extents, gradient->dx),
    };
    const bool is_f64 = gradient->source.dtype == EF_F64 || gradient->dy.dtype == EF_F64 ||
                        gradient->dx.dtype == EF_F64 || gradient->lse.dtype == EF_F64 ||
                        gradient->dlse.dtype == EF_F64;
    ef_cuda_launch(call, is_f64 ? &gradient_f64 : &gradient_f32,
                   grid_of(gradient->extents, parameters.teams), &parameters);
}

/* Launches the kernels around the experts' GEMMs. */
#include "cuda/common/tiling.h"
#include "cuda/experts/parameters.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_experts_route, ef_image_experts_gate, ef_image_experts_combine,
    ef_image_experts_spread, ef_image_experts_few_tokens;

static ef_cuda_grid grid_of(int64_t pieces, int64_t per_block) {
    return ef_pdl_grid_for(ef_max(ef_divide_up(pieces, per_block), 1), EF_EXPERTS_THREADS);
}

void ef_cuda_route(ef_call *call, const ef_routing *routing) {
    static ef_cuda_kernel count = {.image = &ef_image_experts_route, .name = "ef_count_pairs"};
    static ef_cuda_kernel scan = {.image = &ef_image_experts_route, .name = "ef_scan_pairs"};
    static ef_cuda_kernel place = {.image = &ef_image_experts_route, .name = "ef_place_pairs"};
    /* Counting waits for memory once for every 32 pairs of a segment, and the scan once for every
     * 32 segments. */
    enum { LEAST_SEGMENT_PAIRS = 256, MOST_COUNTS = 1 << 22 };
    const int64_t pairs = routing->tokens * routing->choices, experts = routing->groups.count;
    const int64_t most_segments = ef_max(MOST_COUNTS / ef_max(experts, 1), 1);
    const int64_t segment_pairs = ef_max(ef_divide_up(pairs, most_segments), LEAST_SEGMENT_PAIRS);
    const int64_t segments = ef_divide_up(pairs, segment_pairs), used = call->used;

    ef_route_parameters parameters = {*routing, ef_alarm_of(call), (int32_t)segments,
                                      .segment_pairs = (int32_t)segment_pairs};
    parameters.counts = ef_take(call, experts * segments * (int64_t)sizeof *parameters.counts);
    parameters.finished_blocks = ef_take(call, sizeof *parameters.finished_blocks);
    ef_cuda_launch(call, &count, grid_of(segments, EF_EXPERTS_WARPS), &parameters);
    ef_cuda_launch(call, &scan, grid_of(experts, EF_EXPERTS_WARPS), &parameters);
    ef_cuda_launch(call, &place, grid_of(ef_max(pairs, routing->rows), EF_EXPERTS_THREADS),
                   &parameters);
    call->used = used;
}

void ef_cuda_expert_gate(ef_call *call, const ef_expert_gate *problem) {
    static ef_cuda_kernel kernels[] = {
        {.image = &ef_image_experts_gate, .name = "ef_expert_gate_f32"},
        {.image = &ef_image_experts_gate, .name = "ef_expert_gate_f64"}};
    ef_cuda_launch(call, &kernels[call->has_f64], grid_of(problem->rows, EF_EXPERTS_WARPS),
                   problem);
}

void ef_cuda_spread(ef_call *call, const ef_spreading *problem) {
    static ef_cuda_kernel kernel = {.image = &ef_image_experts_spread, .name = "ef_spread"};
    const ef_routing *routing = &problem->routing;
    const int64_t warps = routing->tokens + routing->groups.count * EF_GROUP_ROWS;
    ef_cuda_launch(call, &kernel, grid_of(warps, EF_EXPERTS_WARPS), problem);
}

void ef_cuda_combine(ef_call *call, const ef_combination *problem) {
    static ef_cuda_kernel kernels[] = {
        [EF_F32] = {.image = &ef_image_experts_combine, .name = "ef_combine_f32"},
        [EF_BF16] = {.image = &ef_image_experts_combine, .name = "ef_combine_bf16"},
        [EF_F16] = {.image = &ef_image_experts_combine, .name = "ef_combine_f16"},
        [EF_F64] = {.image = &ef_image_experts_combine, .name = "ef_combine_f64"}};
    const ef_extents extents = problem->extents;
    const ef_dtype dtype = problem->sorted.dtype;
    const int64_t chunks = ef_divide_up(extents.columns, EF_VECTOR_BYTES / ef_element_size(dtype));
    ef_cuda_launch(call, &kernels[dtype],
                   grid_of(extents.batch * extents.rows * chunks, EF_EXPERTS_THREADS), problem);
}

void ef_cuda_few_experts(ef_call *call, const ef_few_experts *problem) {
    static ef_cuda_kernel hidden[] = {
        {.image = &ef_image_experts_few_tokens, .name = "mma_few_hidden_bf16"},
        {.image = &ef_image_experts_few_tokens, .name = "mma_few_hidden_f16"}};
    static ef_cuda_kernel down[] = {
        {.image = &ef_image_experts_few_tokens, .name = "mma_few_down_bf16"},
        {.image = &ef_image_experts_few_tokens, .name = "mma_few_down_f16"}};
    _Static_assert((int)EF_FEW_PAIRS <= EF_EXPERTS_THREADS, "a thread loads each pair's index");
    const int64_t pairs = problem->tokens * problem->choices;
    const int64_t down_bytes = problem->features * problem->width * (int64_t)sizeof(uint16_t);
    const int64_t fitting = ef_cuda_device_of(call)->l2_bytes / 2 / down_bytes;
    const ef_few_parameters parameters = {*problem, ef_alarm_of(call),
                                          (int32_t)ef_min(pairs, fitting)};
    const bool is_f16 = problem->x.dtype == EF_F16;
    ef_cuda_launch(call, &hidden[is_f16], grid_of(pairs * problem->width, EF_FEW_HIDDEN_COLUMNS),
                   &parameters);
    ef_cuda_launch(
        call, &down[is_f16],
        ef_pdl_grid_for(ef_divide_up(problem->features, EF_FEW_DOWN_COLUMNS), EF_FEW_DOWN_THREADS),
        &parameters);
}

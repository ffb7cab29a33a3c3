/* Grouped GEMMs, as one GEMM after another. Measuring cannot see the groups' sizes, so all share a
 * team whose scratch suits any. */
#include "cpu/kernels/gemm/main_loop.h"

static ef_gemm gemm_of_group(const ef_gemm *whole, int64_t group) {
    const int64_t start = whole->groups->starts[group], size = whole->groups->ends[group] - start;
    const int64_t row = whole->groups_k ? 0 : start, k = whole->groups_k ? start : 0;
    ef_gemm part = {
        .extents = {1, whole->groups_k ? whole->extents.rows : size, whole->extents.columns},
        .k = whole->groups_k ? size : whole->k,
        .a = ef_matrix_at(whole->a, 0, row, k),
        .b = ef_matrix_at(whole->b, group, 0, k),
        .epilogue = whole->epilogue};
    ef_shift_epilogue(&part.epilogue, group, row, 0);
    return part;
}

bool ef_cpu_grouped_gemm(ef_call *call, const ef_gemm *problem) {
    enum { SMALLER_BLOCKS = 4 }; /* than a lone GEMM's, since every thread gets the most */
    if (problem->fusion != EF_FUSE_ELEMENTWISE || problem->term_count > 0) return false;
    ef_name_kernel(call, "gemm_grouped_" EF_ISA_NAME);
    const int64_t used = call->used, block_bytes = call->block_bytes;
    const ef_extents largest = {1, problem->extents.rows, problem->extents.columns};
    call->block_bytes /= SMALLER_BLOCKS;
    const ef_team team =
        ef_take_team(call, ef_loop_cycles(largest, problem->k), ef_most_loop_scratch(call));
    for (int64_t group = 0; ef_running(call) && group < problem->groups->count; group++) {
        const ef_gemm part = gemm_of_group(problem, group);
        if (part.extents.rows == 0) continue;
        if (part.k > 0)
            ef_multiply(call, &part, &team);
        else
            ef_cpu_map(call, &(ef_map){part.extents, .epilogue = part.epilogue});
    }
    call->used = used;
    call->block_bytes = block_bytes;
    return true;
}

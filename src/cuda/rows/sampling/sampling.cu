// The contest among logits that lie in memory, and the end of every contest.
#include "cuda/ptx/sm80.cuh"
#include "cuda/rows/sampling/compete.cuh"

// A CTA takes a span of one row at a time.
extern "C" __global__ void __launch_bounds__(EF_SAMPLING_THREADS)
    ef_contest_logits(const __grid_constant__ ef_contest contest) {
    const ef_matrix &matrix = contest.logits;
    const int classes = contest.extents.columns;
    const int spans = (classes + EF_CONTEST_SPAN - 1) / EF_CONTEST_SPAN;
    griddepcontrol_launch_and_wait();
    const uint64_t stream = ef_sampling_stream(&contest.sampling);
    for (int64_t span = blockIdx.x; span < contest.extents.rows * spans; span += gridDim.x) {
        const int64_t row = span / spans;
        const int group = (span - row * spans) * EF_SAMPLING_THREADS + threadIdx.x;
        float logits[EF_LANE_CLASSES];
#pragma unroll
        for (int j = 0; j < EF_LANE_CLASSES; j++) {
            const int64_t at =
                row * matrix.row_stride + min(EF_LANE_CLASSES * group + j, classes - 1);
            logits[j] = matrix.dtype == EF_F64 ? reinterpret_cast<const double *>(matrix.data)[at]
                                               : reinterpret_cast<const float *>(matrix.data)[at];
        }
        compete_in_warp(contest.sampling, stream, classes, row, group, logits,
                        read_leader(contest.sampling, row));
    }
}

extern "C" __global__ void __launch_bounds__(EF_SAMPLING_THREADS)
    ef_name_winners(const __grid_constant__ ef_winners winners) {
    const int64_t row = int64_t(blockIdx.x) * EF_SAMPLING_THREADS + threadIdx.x;
    griddepcontrol_launch_and_wait();
    if (row < winners.rows) ef_write_winner(&winners, row);
    if (row == 0) ef_write_next_state(&winners);
}

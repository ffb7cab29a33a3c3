// Softmax along the columns, and its gradient. A team of threads makes two passes over each row.
// The second runs backwards, so it starts with what is still in registers or in the cache.
//
// A thread writes only the chunks that it read itself, so both kernels work in place.
#include "cuda/kernels/tiling.cuh"

constexpr int held = EF_SOFTMAX_HELD_CHUNKS;

template <typename Real> using Chunk = Fragment<Real, 1, EF_CHUNK>;

// One thread's view of its team's row.
struct Member {
    int64_t batch, row;
    int64_t columns; // 0 past the last row: such teams only attend the barriers
    int head;        // how many columns the first chunk lacks
    int rank, size;  // in the team, and of it
    bool leads;      // writes the row's statistics
};

__device__ __forceinline__ int64_t rows_per_block(ef_teams teams) {
    return blockDim.x >> teams.team_bits;
}

// The team's place among the block's rows, which start at `first` of batch * rows.
__device__ __forceinline__ Member join_team(const ef_extents &extents, ef_teams teams,
                                            uint64_t first, const ef_matrix &leader) {
    const uint64_t line = first + (threadIdx.x >> teams.team_bits);
    Member me;
    me.batch = line / extents.rows;
    me.row = line - me.batch * extents.rows;
    me.columns = me.batch < extents.batch ? extents.columns : 0;
    me.size = 1 << teams.team_bits;
    me.rank = threadIdx.x & (me.size - 1);
    me.leads = me.rank == 0 && me.batch < extents.batch;
    me.head = teams.peels ? find_head(leader, me.batch, me.row) : 0;
    return me;
}

// In each turn, the team takes as many neighbouring chunks as it has threads.
__device__ __forceinline__ int64_t count_turns(const Member &me, ef_teams teams) {
    const int64_t chunks = (me.columns + me.head + EF_CHUNK - 1) / EF_CHUNK;
    return (chunks + me.size - 1) >> teams.team_bits;
}

__device__ __forceinline__ Place place_at(const Member &me, int64_t turn) {
    return at_chunk({me.batch, me.row, 0, 0, 1, 0}, turn * me.size + me.rank, me.head, me.columns);
}

// Whatever the place or the matrix lacks reads as 0.
template <typename Real>
__device__ __forceinline__ Chunk<Real> read(const ef_matrix &matrix, const Place &place) {
    Chunk<Real> values = {};
    if (matrix.dtype && place.columns) load_fragment(matrix, place, values);
    return values;
}

// The row's entry in a [batch, rows] matrix, or null.
template <typename Real>
__device__ __forceinline__ Real *statistic(const ef_matrix &matrix, const Member &me) {
    if (!matrix.dtype) return nullptr;
    return reinterpret_cast<Real *>(matrix.data) + me.batch * matrix.batch_stride +
           me.row * matrix.row_stride;
}

// Gives every member the same result. The whole block must call it.
template <typename Real, typename Combine>
__device__ __forceinline__ Real reduce(Real value, const Member &me, Combine combine) {
    for (int distance = 1; distance < min(me.size, warp_threads); distance *= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if (me.size <= warp_threads) return value;

    __shared__ Real of_warp[EF_SOFTMAX_MAX_THREADS / warp_threads];
    __syncthreads(); // the previous reduction has been read
    if (threadIdx.x % warp_threads == 0) of_warp[threadIdx.x / warp_threads] = value;
    __syncthreads();
    const int warps = me.size / warp_threads;
    value = of_warp[(threadIdx.x - me.rank) / warp_threads + (me.rank & (warps - 1))];
    for (int distance = 1; distance < warps; distance *= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <typename Real> __device__ __forceinline__ Real team_sum(Real value, const Member &me) {
    return reduce(value, me, [](Real a, Real b) { return a + b; });
}

template <typename Real>
__device__ __forceinline__ Real team_maximum(Real value, const Member &me) {
    return reduce(value, me, [](Real a, Real b) { return fmax(a, b); });
}

// ---- Forward ---------------------------------------------------------------------------------

// What to subtract before an exponential. An infinite maximum would cancel to NaN; with 0 instead,
// the sum is 0 for a row of all -inf and +inf for one that holds +inf, and NaN only from a NaN.
template <typename Real> __device__ __forceinline__ Real shift_for(Real maximum) {
    return isinf(maximum) ? Real(0) : maximum;
}

// exp(shifted) * factor, and exactly 0 where that is below the normal range.
__device__ __forceinline__ float probability(float shifted, float factor) {
    return multiply_add_flushing(exponential(shifted), factor, 0);
}
__device__ __forceinline__ double probability(double shifted, double factor) {
    const double result = exponential(shifted) * factor;
    return result < 0x1p-1022 ? 0 : result;
}

template <typename Real>
__device__ __forceinline__ void read_logits(const ef_matrix &x, const Member &me, int64_t turn,
                                            Chunk<Real> (&logits)[held]) {
#pragma unroll
    for (int k = 0; k < held; k++) {
        const Place place = place_at(me, turn + k);
        logits[k] = read<Real>(x, place);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++)
            if (j >= place.columns) logits[k].at[0][j] = -INFINITY;
    }
}

// Folds logits into a running maximum, and a sum of exponentials that is shifted for it.
template <typename Real>
__device__ __forceinline__ void absorb(const Chunk<Real> (&logits)[held], Real &maximum,
                                       Real &sum) {
    const Real previous = maximum;
#pragma unroll
    for (int i = 0; i < held * EF_CHUNK; i++)
        maximum = fmax(maximum, logits[i / EF_CHUNK].at[0][i % EF_CHUNK]);
    const Real shift = shift_for(maximum);
    Real added = 0;
#pragma unroll
    for (int i = 0; i < held * EF_CHUNK; i++)
        added += exponential(logits[i / EF_CHUNK].at[0][i % EF_CHUNK] - shift);
    sum = sum * exponential(previous - shift) + added;
}

template <typename Real>
__device__ __forceinline__ void normalize_row(const ef_softmax_problem &softmax, const Member &me,
                                              int64_t turns) {
    const ef_normalization &options = softmax.normalization;
    Chunk<Real> logits[held] = {};
    Real own_maximum = -INFINITY, own_sum = 0;
    int64_t end = 0;
    for (; end < turns; end += held) {
        read_logits(softmax.x, me, end, logits);
        absorb(logits, own_maximum, own_sum);
    }
    const Real maximum = team_maximum(own_maximum, me);
    const Real shift = shift_for(maximum);
    const Real sum = team_sum(own_sum * exponential(own_maximum - shift), me);

    const Real log_sum = log(sum);
    const Real lse = shift + log_sum;
    if (me.leads) {
        if (Real *to = statistic<Real>(options.lse, me)) *to = lse;
        if (Real *to = statistic<Real>(options.lse_remainder, me))
            *to = isfinite(lse) ? (shift - lse) + log_sum : 0;
    }
    if (!softmax.y.dtype) return;

    // What log-probabilities subtract, or what probabilities are multiplied by.
    Real norm = options.log ? log_sum : 1 / sum;
    if (!isfinite(lse)) norm = sum == 0 && options.zero_masked_rows ? 0 : NAN;
    for (int64_t turn = end - held; turn >= 0; turn -= held) {
        if (turn != end - held) read_logits(softmax.x, me, turn, logits);
#pragma unroll
        for (int k = 0; k < held; k++) {
            const Place place = place_at(me, turn + k);
            if (place.columns == 0) continue;
            if (options.log)
                update(logits[k], [=](Real x) { return (x - shift) - norm; });
            else
                update(logits[k], [=](Real x) { return probability(x - shift, norm); });
            store_fragment(softmax.y, place, logits[k]);
        }
    }
}

template <typename Real>
__device__ __forceinline__ void normalize_rows(const ef_softmax_parameters &parameters) {
    const ef_softmax_problem &softmax = parameters.softmax;
    const ef_teams teams = parameters.teams;
    for (int64_t first = blockIdx.x * rows_per_block(teams);
         first < softmax.extents.batch * softmax.extents.rows;
         first += gridDim.x * rows_per_block(teams)) {
        const Member me =
            join_team(softmax.extents, teams, first, softmax.y.dtype ? softmax.y : softmax.x);
        normalize_row<Real>(softmax, me, count_turns(me, teams));
    }
}

// ---- Backward --------------------------------------------------------------------------------

template <typename Real> struct Saved { Real lse, remainder, dlse; };

template <typename Real>
__device__ __forceinline__ Real read_statistic(const ef_matrix &matrix, const Member &me) {
    const Real *from = statistic<Real>(matrix, me);
    return from && me.columns ? *from : 0;
}

// 0 for whatever the place lacks.
template <typename Real>
__device__ __forceinline__ Chunk<Real> read_probabilities(const ef_softmax_gradient &gradient,
                                                          const Place &place,
                                                          const Saved<Real> &saved) {
    Chunk<Real> p = read<Real>(gradient.source, place);
    if (!gradient.lse.dtype && !gradient.log) return p;
    const Real lse = saved.lse == INFINITY ? NAN : saved.lse;
    const int count = lse == -INFINITY ? 0 : place.columns;
#pragma unroll
    for (int j = 0; j < EF_CHUNK; j++)
        p.at[0][j] = j < count ? exponential((p.at[0][j] - lse) - saved.remainder) : 0;
    return p;
}

template <typename Real>
__device__ __forceinline__ void differentiate_row(const ef_softmax_gradient &gradient,
                                                  const Member &me, int64_t turns) {
    const Saved<Real> saved = {
        read_statistic<Real>(gradient.lse, me),
        gradient.lse.dtype ? read_statistic<Real>(gradient.lse_remainder, me) : 0,
        read_statistic<Real>(gradient.dlse, me),
    };
    Real own_sum = 0;
    for (int64_t turn = 0; turn < turns && gradient.dy.dtype; turn++) {
        const Place place = place_at(me, turn);
        Chunk<Real> terms = read<Real>(gradient.dy, place);
        if (!gradient.log)
            update(terms, read_probabilities(gradient, place, saved),
                   [](Real dy, Real p) { return p * dy; });
        Real added = 0;
#pragma unroll
        for (const Real term : terms.at[0]) added += term;
        own_sum += added;
    }
    const Real sum = team_sum(own_sum, me), dlse = saved.dlse;

    for (int64_t turn = turns - 1; turn >= 0; turn--) {
        const Place place = place_at(me, turn);
        if (place.columns == 0) continue;
        Chunk<Real> dx = read<Real>(gradient.dy, place);
        const Chunk<Real> probabilities = read_probabilities(gradient, place, saved);
        if (gradient.log)
            update(dx, probabilities, [=](Real dy, Real p) { return dy - p * (sum - dlse); });
        else
            update(dx, probabilities, [=](Real dy, Real p) { return p * ((dy - sum) + dlse); });
        if (gradient.add)
            update(dx, read<Real>(gradient.dx, place), [](Real v, Real old) { return v + old; });
        store_fragment(gradient.dx, place, dx);
    }
}

template <typename Real>
__device__ __forceinline__ void
differentiate_rows(const ef_softmax_gradient_parameters &parameters) {
    const ef_softmax_gradient &gradient = parameters.gradient;
    const ef_teams teams = parameters.teams;
    for (int64_t first = blockIdx.x * rows_per_block(teams);
         first < gradient.extents.batch * gradient.extents.rows;
         first += gridDim.x * rows_per_block(teams)) {
        const Member me = join_team(gradient.extents, teams, first, gradient.dx);
        differentiate_row<Real>(gradient, me, count_turns(me, teams));
    }
}

extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, 2)
    ef_softmax_f32(const __grid_constant__ ef_softmax_parameters parameters) {
    normalize_rows<float>(parameters);
}

extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, 1)
    ef_softmax_f64(const __grid_constant__ ef_softmax_parameters parameters) {
    normalize_rows<double>(parameters);
}

extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS, 2)
    ef_softmax_gradient_f32(const __grid_constant__ ef_softmax_gradient_parameters parameters) {
    differentiate_rows<float>(parameters);
}

extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_MAX_THREADS)
    ef_softmax_gradient_f64(const __grid_constant__ ef_softmax_gradient_parameters parameters) {
    differentiate_rows<double>(parameters);
}

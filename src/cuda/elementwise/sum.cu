// Sums over axes, in a fixed order: each thread adds up its own terms, the threads that share a
// result add theirs together, and the first of them runs the epilogue.
#include "cuda/common/tiling.cuh"

template <typename Real> using Totals = Fragment<Real, 1, EF_CHUNK>;

// `count` evenly spaced terms, each an aligned chunk or each a single column. In elements.
struct Run {
    int64_t first, step, count;
};

// Adds column j of each term to total j, a batch of terms at a time. A short batch loads its last
// term again rather than nothing: the compiler unpacks a conditional load at once, and so waits for
// it before it starts the next.
template <int Columns, typename Element, typename Real>
__device__ __forceinline__ void add_run(const Element *data, const Run &run, Totals<Real> &totals) {
    using Term = Packed<Element, Columns>;
    constexpr int batch = Columns == 1 ? 16 : 16 / sizeof(Element);

    data += run.first;
#pragma unroll 1
    for (int64_t left = run.count; left > 0; left -= batch, data += run.step) {
        const int count = clamp_count(left, batch);
        Term terms[batch];
#pragma unroll
        for (int i = 0; i < batch; i++) {
            terms[i] = *reinterpret_cast<const Term *>(data);
            if (i + 1 < count) data += run.step;
        }
#pragma unroll
        for (int j = 0; j < Columns; j++) {
            Real subtotal = widen<Real>(terms[0].at[j]);
#pragma unroll
            for (int i = 1; i < batch; i++) {
                const Real more = subtotal + widen<Real>(terms[i].at[j]);
                subtotal = i < count ? more : subtotal;
            }
            totals.at[0][j] += subtotal;
        }
    }
}

template <int Columns, typename Real>
__device__ __forceinline__ void add_run(const ef_matrix &source, int64_t offset, const Run &run,
                                        Totals<Real> &totals) {
    if (source.dtype == EF_BF16)
        add_run<Columns>(reinterpret_cast<__nv_bfloat16 *>(source.data) + offset, run, totals);
    else if (source.dtype == EF_F16)
        add_run<Columns>(reinterpret_cast<__half *>(source.data) + offset, run, totals);
    else if (sizeof(Real) == 4 || source.dtype == EF_F32)
        add_run<Columns>(reinterpret_cast<float *>(source.data) + offset, run, totals);
    else
        add_run<Columns>(reinterpret_cast<Real *>(source.data) + offset, run, totals);
}

__device__ __forceinline__ int64_t threads_along(const ef_tiling &tiling, int axis) {
    return tiling.tiles[axis] << tiling.bits[axis];
}

// The thread's slice of `extent` terms along an axis, which lie `stride` apart.
__device__ __forceinline__ Run share_of(const ef_tiling &tiling, const Seat &seat, int axis,
                                        int64_t extent, int64_t stride) {
    const uint64_t threads = threads_along(tiling, axis);
    const int64_t index = seat.index[axis];
    return {index * stride, int64_t(threads) * stride,
            index < extent ? int64_t((extent - index - 1) / threads + 1) : 0};
}

// Where the thread's results go. If the columns are kept, those are also the columns it reads.
__device__ __forceinline__ Place find_results(const ef_sum_parameters &parameters,
                                              const Seat &seat) {
    const ef_sum &sum = parameters.sum;
    const ef_extents &extents = sum.map.extents;
    Place place = {};
    place.batch = sum.over_batch ? seat.tile[EF_BATCH_AXIS] : seat.index[EF_BATCH_AXIS];
    place.row = sum.over_rows ? seat.tile[EF_ROW_AXIS] : seat.index[EF_ROW_AXIS];
    place.rows = place.batch < extents.batch && place.row < extents.rows;

    const int64_t index = seat.index[EF_COLUMN_AXIS];
    const int64_t single =
        index - (parameters.chunk_tiles << parameters.tiling.bits[EF_COLUMN_AXIS]);
    if (sum.over_columns) {
        place.column = seat.tile[EF_COLUMN_AXIS];
        place.columns = 1;
    } else if (single < 0) {
        place.column = index * EF_CHUNK;
        place.columns = index < parameters.chunks ? EF_CHUNK : 0;
    } else {
        place.column = parameters.chunks * EF_CHUNK + single;
        place.columns = place.column < extents.columns;
    }
    return place;
}

// Along a kept axis there are at least as many threads as indices, so its loop turns once at most.
template <typename Real>
__device__ __forceinline__ Totals<Real> add_own_terms(const ef_sum_parameters &parameters,
                                                      const Seat &seat, const Place &results) {
    const ef_tiling &tiling = parameters.tiling;
    const ef_extents &extents = parameters.sum.map.extents;
    const ef_matrix &source = parameters.sum.map.source;
    const bool over_columns = parameters.sum.over_columns;

    Run chunks = {}, singles = {};
    int64_t outer_rows = extents.rows;
    if (over_columns) {
        const int64_t first_single = parameters.chunks * EF_CHUNK;
        chunks = share_of(tiling, seat, EF_COLUMN_AXIS, parameters.chunks, EF_CHUNK);
        singles = share_of(tiling, seat, EF_COLUMN_AXIS, extents.columns - first_single,
                           source.column_stride);
        singles.first += first_single;
    } else {
        Run rows = share_of(tiling, seat, EF_ROW_AXIS, extents.rows, source.row_stride);
        rows.first = results.column * source.column_stride;
        if (results.columns == EF_CHUNK) chunks = rows;
        if (results.columns == 1) singles = rows;
        outer_rows = seat.index[EF_ROW_AXIS] + 1; // the run covers the others
    }

    Totals<Real> totals = {};
    for (int64_t batch = seat.index[EF_BATCH_AXIS]; batch < extents.batch;
         batch += threads_along(tiling, EF_BATCH_AXIS)) {
        for (int64_t row = seat.index[EF_ROW_AXIS]; row < outer_rows;
             row += threads_along(tiling, EF_ROW_AXIS)) {
            const int64_t offset = batch * source.batch_stride + row * source.row_stride;
            add_run<EF_CHUNK>(source, offset, chunks, totals);
            add_run<1>(source, offset, singles, totals);
        }
    }
    if (over_columns) {
#pragma unroll
        for (int j = 1; j < EF_CHUNK; j++) totals.at[0][0] += totals.at[0][j];
    }
    return totals;
}

// Threads share a result if their indices differ only in these bits.
__device__ __forceinline__ unsigned sharing_bits(const ef_sum_parameters &parameters) {
    const int32_t *bits = parameters.tiling.bits;
    const unsigned columns = (1u << bits[EF_COLUMN_AXIS]) - 1;
    const unsigned rows = ((1u << bits[EF_ROW_AXIS]) - 1) << bits[EF_COLUMN_AXIS];
    const unsigned batch = (EF_TILE_THREADS - 1) & ~(columns | rows);
    return (parameters.sum.over_columns ? columns : 0) | (parameters.sum.over_rows ? rows : 0) |
           (parameters.sum.over_batch ? batch : 0);
}

// Leaves the sum of each set of sharers with its first thread. The whole block must call it.
template <typename Real>
__device__ __forceinline__ void add_sharers(Totals<Real> &totals, unsigned sharing) {
#pragma unroll 1
    for (int bit = 1; bit < warp_threads; bit *= 2)
        if (sharing & bit) update(totals, [bit](Real v) { return v + shuffle_xor(v, bit); });
    if (sharing < warp_threads) return;

    __shared__ Real posted[EF_CHUNK][EF_TILE_THREADS];
    __syncthreads(); // the previous tile's totals have been read
#pragma unroll
    for (int j = 0; j < EF_CHUNK; j++) posted[j][threadIdx.x] = totals.at[0][j];
    __syncthreads();
    if (threadIdx.x & sharing) return;
#pragma unroll 1
    for (unsigned other = warp_threads; other < EF_TILE_THREADS; other += warp_threads) {
        if (other & ~sharing) continue;
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) totals.at[0][j] += posted[j][threadIdx.x + other];
    }
}

template <typename Real>
__device__ __forceinline__ void add_up(const ef_sum_parameters &parameters) {
    const unsigned sharing = sharing_bits(parameters);
    for (int64_t tile = blockIdx.x; tile < count_tiles(parameters.tiling); tile += gridDim.x) {
        const Seat seat = find_seat(parameters.tiling, tile);
        const Place results = find_results(parameters, seat);
        griddepcontrol_launch_and_wait();
        Totals<Real> totals = add_own_terms<Real>(parameters, seat, results);
        add_sharers(totals, sharing);
        if (!(threadIdx.x & sharing) && results.rows && results.columns)
            run_epilogue(parameters.sum.map.epilogue, results, totals);
    }
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, EF_SUM_BLOCKS_PER_MULTIPROCESSOR)
    ef_sum_f32(const __grid_constant__ ef_sum_parameters parameters) {
    add_up<float>(parameters);
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS)
    ef_sum_f64(const __grid_constant__ ef_sum_parameters parameters) {
    add_up<double>(parameters);
}

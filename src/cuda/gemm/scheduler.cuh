// Which tiles a persistent CTA takes, and in what order. Producers and consumers each run a copy of
// the same scheduler, and so agree on the tiles without talking to each other.
#ifndef EF_CUDA_GEMM_SCHEDULER_CUH
#define EF_CUDA_GEMM_SCHEDULER_CUH

#include "cuda/gemm/parameters.h"

// One CTA's tile. Its first row may lie beyond the matrix, if the cluster has an odd tile out.
struct WorkTile {
    int batch, row, n_tile;
    int first_k_tile, k_tiles;
    bool has_own_b; // since the cluster's other tile lies in another group
};

// Returns the quotient of a number below 2^31, and leaves the remainder in its place.
__device__ __forceinline__ unsigned take_quotient(unsigned &number, ef_tile_divisor divisor) {
    unsigned quotient = __umulhi(number, divisor.inverse);
    number -= quotient * divisor.value;
    if (number >= divisor.value) quotient++, number -= divisor.value;
    return quotient;
}

// For a batch of GEMMs of one shape. `Grid` has the static functions cluster(), clusters() and
// rank(), which place this CTA in the launch; without clusters, each CTA is a cluster of one.
template <int TileM, int TileK, bool SplitK, typename Grid> struct DenseScheduler {
    using Params = ef_gemm_schedule;
    const ef_gemm_shape &shape;
    Params schedule;
    int index; // of the current cluster tile

    // Cuts the schedule down to the M and K that the device says are live. A whole warp calls it.
    __device__ __forceinline__ DenseScheduler(const ef_gemm_shape &shape, const Params &params)
        : shape(shape), schedule(params) {
        // The shuffle keeps the count, and so the loops that it bounds, in uniform registers.
        const auto read = [](const int32_t *count) {
            return unsigned(max(__shfl_sync(~0u, *count, 0), 0));
        };
        if (schedule.live_rows) {
            const unsigned tiles = (read(schedule.live_rows) + TileM - 1) / TileM;
            const int m_clusters =
                min((tiles + schedule.cluster_m - 1) / schedule.cluster_m, schedule.m_clusters);
            schedule.count = unsigned(schedule.count) / schedule.m_clusters * m_clusters;
            schedule.m_clusters = m_clusters;
            schedule.per_matrix = ef_tile_divisor_of(m_clusters * shape.n_tiles);
        }
        if (schedule.live_k) {
            const unsigned k_tiles = (read(schedule.live_k) + TileK - 1) / TileK;
            schedule.total_k_tiles = min(k_tiles, schedule.total_k_tiles);
            const unsigned ranges = schedule.split_k * schedule.cluster_k;
            schedule.k_tiles = max((schedule.total_k_tiles + ranges - 1) / ranges, 1);
        }
    }

    // Goes to this CTA's first tile, or its second.
    __device__ __forceinline__ void start(int skipped = 0) {
        index = Grid::cluster() + skipped * Grid::clusters();
    }
    __device__ __forceinline__ int first_k_tiles() const { return schedule.k_tiles; }
    // Moves on by `tiles` of this CTA's, and returns how many K tiles those had.
    __device__ __forceinline__ int advance(int tiles = 1) {
        index += tiles * Grid::clusters();
        return tiles * schedule.k_tiles;
    }
    __device__ __forceinline__ bool has_tile() const { return index < schedule.count; }
    __device__ __forceinline__ bool has_previous() const { return index >= Grid::clusters(); }
    __device__ __forceinline__ bool has_next() const {
        return index + Grid::clusters() < schedule.count;
    }

    __device__ __forceinline__ WorkTile tile() const {
        unsigned rest = index;
        const int batch = take_quotient(rest, schedule.per_matrix);
        const unsigned group = take_quotient(rest, schedule.per_group);
        const unsigned top = group * schedule.group_m.value;
        ef_tile_divisor height = schedule.group_m;
        if (schedule.m_clusters - top < height.value)
            height = ef_tile_divisor_of(schedule.m_clusters - top);
        const unsigned column = take_quotient(rest, height);
        const int m_cluster = top + rest;
        // Every other group runs backwards, and so starts on the columns of B that are still in L2.
        const int n_tile = group % 2 ? shape.n_tiles - 1 - column : column;
        const int shift = schedule.cluster_m - 1;
        const int range = schedule.split_k > 1 ? batch : Grid::rank() >> shift;
        return {batch, ((m_cluster << shift) + (Grid::rank() & shift)) * TileM, n_tile,
                SplitK ? range * schedule.k_tiles : 0, schedule.k_tiles};
    }

    // Where a K tile starts. One that only pads a range of split-K starts past any K.
    __device__ __forceinline__ int k_of(int k_tile) const {
        return k_tile < schedule.total_k_tiles ? k_tile * TileK : 1 << 30;
    }
};

// For the groups of ef_gemm. Their padding lets it deal out the same tiles as for a dense GEMM.
// With groups of rows, a tile's batch is the group that it lies in. With groups of K, the batch
// chooses the tile's range of K.
template <int TileM, int TileK, bool MayGroupK, typename Grid>
struct GroupedScheduler : DenseScheduler<TileM, TileK, false, Grid> {
    using Dense = DenseScheduler<TileM, TileK, false, Grid>;
    using Dense::index, Dense::schedule, Dense::shape;
    static_assert(EF_GROUP_ROWS == TileM && EF_GROUP_ROWS % TileK == 0);
    int last_m_tile; // of the groups of rows

    __device__ __forceinline__ GroupedScheduler(const ef_gemm_shape &shape,
                                                const ef_gemm_schedule &params)
        : Dense(shape, params),
          last_m_tile(groups_k() ? 0 : __shfl_sync(~0u, *params.live_rows, 0) / TileM - 1) {}

    __device__ __forceinline__ bool groups_k() const { return MayGroupK && schedule.groups_k; }

    // An empty group multiplies one K tile past the end, whose zeros are its result.
    __device__ __forceinline__ void find_range(WorkTile &work) const {
        const unsigned start = schedule.groups.starts[work.batch];
        const unsigned size = schedule.groups.ends[work.batch] - start;
        work.first_k_tile = size ? start / TileK : schedule.total_k_tiles;
        work.k_tiles = max((size + TileK - 1) / TileK, 1);
    }

    __device__ __forceinline__ int k_tiles_at(unsigned tile_index) const {
        if (!groups_k() || tile_index >= schedule.count) return schedule.k_tiles;
        WorkTile work = {int(take_quotient(tile_index, schedule.per_matrix))};
        find_range(work);
        return work.k_tiles;
    }

    __device__ __forceinline__ int first_k_tiles() const { return k_tiles_at(Grid::cluster()); }
    __device__ __forceinline__ int advance(int tiles = 1) {
        int k_tiles = 0;
        for (int i = 0; i < tiles; i++, index += Grid::clusters()) k_tiles += k_tiles_at(index);
        return k_tiles;
    }

    // A cluster's odd tile out shares the last group's B, and is moved beyond the matrix.
    __device__ __forceinline__ void find_group(WorkTile &work) const {
        const int m_tile = unsigned(work.row) / TileM;
        const auto group_of = [&](int tile) {
            return schedule.groups.of_tiles[min(tile, last_m_tile)];
        };
        work.batch = group_of(m_tile);
        work.has_own_b = group_of(m_tile ^ schedule.cluster_m - 1) != work.batch;
        if (m_tile > last_m_tile) work.row = shape.m;
    }

    __device__ __forceinline__ WorkTile tile() const {
        WorkTile work = Dense::tile();
        if (groups_k())
            find_range(work);
        else
            find_group(work);
        return work;
    }
};

#endif

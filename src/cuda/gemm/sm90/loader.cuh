// The loaders, which bring one K tile of A and B into a stage by TMA. A loader is made for each
// tile by the producer's one thread. In a cluster, each CTA multicasts half of B to both, unless
// they are in different groups.
#ifndef EF_CUDA_GEMM_SM90_LOADER_CUH
#define EF_CUDA_GEMM_SM90_LOADER_CUH

#include "cuda/gemm/scheduler.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"

// Loads a K tile of `extent` rows, at most Extent, of A or B.
template <int Extent, bool MayStream>
__device__ __forceinline__ void
load_operand(uint32_t target, const CUtensorMap &map, ef_tma_operand operand, int batch, int first,
             int extent, int k, bool multicasts, int rank, uint32_t barrier) {
    const auto load = [&](uint32_t offset, int contiguous, int other) {
        const int3 at = {contiguous, other, operand.batched ? batch : 0};
        if (multicasts)
            tma_load_multicast(target + offset, map, at, barrier);
        else if (MayStream && operand.streams)
            tma_load_evict_first(target + offset, map, at, barrier);
        else
            tma_load(target + offset, map, at, barrier);
    };
    if (operand.mn_major) {
#pragma unroll
        for (int atom = 0; atom < Extent / EF_SM90_ATOM; atom++)
            load(atom * atom_bytes + rank * (atom_bytes / 2), first + atom * EF_SM90_ATOM,
                 k + rank * (EF_SM90_TILE_K / 2));
    } else {
        load(rank * extent * EF_SM90_TILE_K, k, first + rank * (extent >> 1));
    }
}

// What the box of an operand at row `first` brings, if a whole one brings `bytes`.
__device__ __forceinline__ int box_bytes(const ef_tma_operand &operand, int first, int bytes) {
    return first < operand.edge ? bytes : first == operand.edge ? operand.edge_bytes : 0;
}

template <typename Config> struct TmaLoader {
    const ef_tma_loader &params;
    int multicasts, rank; // 0 or 1 each
    int batch, row, column, width;
    int piece_start;    // the column at which b_map's matrix starts
    int a_bytes, bytes; // that arrive in this CTA for each K tile
    const CUtensorMap *a_map, *b_map;
    bool loads_b, loads_weights, has_own_b;

    static __device__ __forceinline__ void prefetch_maps(const ef_tma_loader &params) {
        if (!Config::gathers || !params.gathered.indices) prefetch_tensormap(params.a_map);
        prefetch_tensormap(params.b_map);
        if (params.a.edge_bytes) prefetch_tensormap(params.a_edge_map);
        if (params.b.edge_bytes) prefetch_tensormap(params.b_edge_map);
        if (Config::terms && params.term_starts[0] < INT32_MAX) {
            prefetch_tensormap(params.a_maps[params.a.edge_bytes ? 2 : 1]);
            if (params.a.edge_bytes) prefetch_tensormap(params.a_maps[3]);
            prefetch_tensormap(params.b_maps[1]);
        }
    }

    __device__ __forceinline__ TmaLoader(const ef_tma_loader &params, int width)
        : params(params), multicasts(params.cluster_m - 1), rank(cluster_ctarank() & multicasts),
          width(width), loads_weights(Config::a_sums && params.has_sum_weights) {}

    __device__ __forceinline__ void move_to(const WorkTile &work) {
        batch = work.batch, row = work.row, column = work.n_tile * width;
        const int own_column = column + (rank ? width / 2 : 0);
        a_bytes = box_bytes(params.a, row, params.a.bytes);
        bytes = a_bytes + box_bytes(params.b, column, params.b.bytes >> multicasts) +
                (multicasts ? box_bytes(params.b, column + width / 2, params.b.bytes / 2) : 0) +
                (loads_weights ? EF_SM90_TILE_K * sizeof(uint16_t) : 0);
        a_map = row < params.a.edge ? &params.a_map : &params.a_edge_map;
        b_map = own_column < params.b.edge ? &params.b_map : &params.b_edge_map;
        loads_b = box_bytes(params.b, own_column, 1) > 0;
        has_own_b = Config::groups && work.has_own_b;
        piece_start = 0;
#pragma unroll
        for (int i = 0; Config::terms && i < EF_MAX_GEMM_PIECES; i++)
            if (column >= params.piece_starts[i])
                piece_start = params.piece_starts[i], b_map = &params.b_maps[EF_SM90_MAPS - 1 - i];
    }

    // Returns the term that has `k`, and makes `k` count from its start.
    __device__ __forceinline__ int take_term(int &k) const {
        if (!Config::terms || k < params.term_starts[0]) return 0;
        const int term = 1 + (k >= params.term_starts[1]) + (k >= params.term_starts[2]);
        k -= params.term_starts[term - 1];
        return term;
    }

    template <typename Pipeline>
    __device__ __forceinline__ void load_a(const Pipeline &pipeline, int term, int k,
                                           uint32_t full) const {
        mbarrier_arrive_expect_tx(full, bytes);
        if (a_bytes > 0)
            load_operand<Config::tile_m, false>(
                pipeline.a(), a_map[params.a.edge_bytes ? 2 * term : term], params.a, batch, row,
                Config::tile_m, k, false, 0, full);
    }

    // Waits until the pipeline's stage is empty, and fills it with the K tile that starts at `k`.
    template <typename Pipeline>
    __device__ __forceinline__ void load(const Pipeline &pipeline, int k) const {
        const uint32_t full = pipeline.full(), b = pipeline.b();
        const int term = take_term(k);
        mbarrier_wait(pipeline.empty(), pipeline.parity ^ 1);
        load_a(pipeline, term, k, full);
        const auto load_b = [&](bool to_both, int half) {
            load_operand<Config::tile_n, true>(b, term ? params.b_maps[term] : *b_map, params.b,
                                               batch, term ? column : column - piece_start, width,
                                               k, to_both, half, full);
        };
        if (has_own_b)
            load_b(false, 0), load_b(false, 1);
        else if (loads_b)
            load_b(multicasts, rank);
        if (loads_weights)
            tma_load(shared_address(pipeline.shared.sum_weights[pipeline.stage]),
                     params.sum_weights_map, {k, 0, 0}, full);
    }
};

// Half of B is rows of a gate's weight, and half the same rows of a value's. In a cluster, each CTA
// multicasts one of the two.
template <typename Config> struct PairedTmaLoader : TmaLoader<Config> {
    using TmaLoader<Config>::TmaLoader;

    template <typename Pipeline>
    __device__ __forceinline__ void load(const Pipeline &pipeline, int k) const {
        const ef_tma_loader &params = this->params;
        const uint32_t full = pipeline.full(), b = pipeline.b();
        const int term = this->take_term(k);
        const CUtensorMap &gate = params.b_maps[term],
                          &value = params.b_maps[EF_SM90_MAPS - 1 - term];
        mbarrier_wait(pipeline.empty(), pipeline.parity ^ 1);
        this->load_a(pipeline, term, k, full);
        constexpr int half_bytes = Config::tile_n * EF_SM90_TILE_K;
        const int first = this->column / 2;
        const int batch = Config::groups && params.b.batched ? this->batch : 0;
        const int3 at = params.b.mn_major ? int3{first, k, batch} : int3{k, first, batch};
        if (this->multicasts && !this->has_own_b) {
            tma_load_multicast(b + this->rank * half_bytes, this->rank ? value : gate, at, full);
        } else if (params.b.streams) {
            tma_load_evict_first(b, gate, at, full);
            tma_load_evict_first(b + half_bytes, value, at, full);
        } else {
            tma_load(b, gate, at, full);
            tma_load(b + half_bytes, value, at, full);
        }
    }
};

#endif

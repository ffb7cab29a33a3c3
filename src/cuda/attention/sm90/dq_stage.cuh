// How a step's partial dq leaves the backward through shared memory. The consumers put it in a
// stage and go on, while a writer adds it to the f32 sums by TMA.
//
// The work tiles that see a tile of queries have turns at its sums, in the order of their keys. The
// first stores, so nothing has to be cleared. The next ones wait only for that one, unless the
// order is to be kept. For the last, the writer loads the sums into the stage instead, and the
// consumers add their own part and store dq. So the sums need never leave L2. Without finishes_dq,
// every work tile just adds.
#ifndef EF_CUDA_ATTENTION_SM90_DQ_STAGE_CUH
#define EF_CUDA_ATTENTION_SM90_DQ_STAGE_CUH

#include "cuda/attention/backward_scheduler.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/sm90/pipeline.cuh"
#include "cuda/ptx/bulk_sums.cuh"

// The writers are the producer's spare warps. They take the steps in rotation, since one step's way
// to L2 and back can outlast the next step.
constexpr int dq_writers = 3;

// What a writer tells the consumers about a step.
struct alignas(16) DqNotice {
    int64_t offset; // of the tile in dq
    int rows;
    bool is_first, is_last;
};

template <typename Element, int HeadDim> struct alignas(128) DqStage {
    static constexpr int tile_keys = EF_ATTENTION_BACKWARD_KEYS;
    static constexpr int queries = EF_ATTENTION_TILE_QUERIES(HeadDim);
    using Step = QueryStep<queries, queries>;

    float4 sums[queries * HeadDim / 4]; // laid out like a tile of those in global memory
    DqNotice notice;
    Pipeline<DqNotice, 1> pipeline; // from a writer to the consumers
    // From a writer to the next. With two, the phase before the one that it awaits was its own.
    Pipeline<DqNotice, 2> handover;

    __device__ __forceinline__ void initialize() {
        pipeline.initialize(consumer_warps);
        handover.initialize(1);
    }

    // ---- A writer

    // One thread sees a step's dq off. Returns how many bytes of sums are no longer needed.
    __device__ __forceinline__ int send(const ef_attention_parameters &parameters,
                                        const WorkTile &work, const Step &step, uint32_t item) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        const unsigned tile = step.tile(parameters);
        uint32_t *const finished = backward.dq_turns + uint64_t(tile) * consumer_warps;
        const uint32_t turn = dq_turn<tile_keys>(work, step.query);
        const bool is_first = backward.finishes_dq && turn == 0;
        const bool is_last =
            backward.finishes_dq && turn == last_dq_turn<tile_keys, queries>(work, step.query);
        if (backward.dq_turns && turn > 0) {
            wait_for_turn(finished, is_last || backward.orders_dq ? turn : min(turn, 1u));
            fence_proxy_async_global();
        }

        float4 *const target = dq_slice(backward, tile, {0, 0}, 0);
        const int rows = min(step.queries - step.query, 16 * backward.dq_piece_rows);
        const int bytes = (rows + 15) / 16 * backward.dq_piece_columns * 32 * sizeof(float4);
        const int loaded = is_last && !is_first ? bytes : 0;
        handover.consumer_wait(item - 1);
        notice = {offset_in(backward.dq, work.batch, step.head, work.query_start + step.query),
                  rows, is_first, is_last};
        const uint32_t barrier = pipeline.producer_commit(item, loaded);
        if (loaded) cp_async_bulk(shared_address(sums), target, bytes, barrier);
        pipeline.producer_wait(item + 1);
        if (!is_last) {
            fence_proxy_async(); // for the consumers' stores; their own would idle the tensor cores
            if (is_first)
                cp_async_bulk_store(target, shared_address(sums), bytes);
            else
                cp_reduce_async_bulk_add(target, shared_address(sums), bytes);
            tma_store_commit();
            tma_store_wait_read();
        }
        handover.producer_commit(item, 0);
        if (is_last) return loaded;
        tma_store_wait();
        if (backward.dq_turns) red_release_increment(finished);
        return 0;
    }

    __device__ __forceinline__ void write(const ef_attention_parameters &parameters,
                                          const WorkTile &work, int steps, int writer,
                                          uint32_t &item) {
        Step step(work);
#pragma unroll 1
        for (; steps > 0; steps--, item++, step.advance()) {
            if (item % dq_writers != writer) continue;
            int spent = 0;
            if (elect_sync()) spent = send(parameters, work, step, item);
            spent = __reduce_max_sync(~0u, spent);
            const char *const lines = reinterpret_cast<const char *>(
                dq_slice(parameters.backward, step.tile(parameters), {0, 0}, 0));
#pragma unroll 1
            for (int at = 128 * fresh_lane(); at < spent; at += 128 * 32) discard_l2(lines + at);
        }
    }

    // ---- The consumers

    __device__ __forceinline__ DqNotice wait(uint32_t item) {
        pipeline.consumer_wait(item);
        return notice;
    }

    // Takes the warp's part of the step's dq.
    __device__ __forceinline__ void take(const ef_attention_parameters &parameters, int warp,
                                         uint32_t item, const DqNotice &notice, float (&dq)[32]) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        const DqPlace place = dq_place(queries, 0, warp);
        const int lane = fresh_lane(), pieces = backward.dq_piece_columns - place.column / 8;
        float4 *const slice =
            sums + 2 * place.row * backward.dq_piece_columns + 4 * place.column + lane;
        if (__all_sync(~0u, !notice.is_last)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (i < pieces)
                    slice[32 * i] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
            pipeline.consumer_release(item);
            return;
        }
        if (!notice.is_first) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float4 sum = i < pieces ? slice[32 * i] : float4{};
                dq[4 * i] += sum.x, dq[4 * i + 1] += sum.y, dq[4 * i + 2] += sum.z,
                    dq[4 * i + 3] += sum.w;
            }
        }
        pipeline.consumer_release(item);
        ef_heads target = backward.dq;
        target.dtype = EF_BF16; // or f16: the compiler need only know that it is not f32
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = place.row + lane / 4 + 8 * half;
            store_row<Element>(target, notice.offset + row * target.row_stride + place.column,
                               row < notice.rows ? 8 * pieces : 0, dq, half,
                               parameters.scoring.scale);
        }
    }
};

#endif

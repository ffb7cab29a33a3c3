// The loader, with which all threads of a CTA bring the K tiles of one term into stages by
// cp.async. It is made for each term of each tile.
//
// The main loop sees no edge. The last K tile, which alone may be ragged, goes first. Rows past the
// matrix repeat its last ones, which spoils only results that do not exist.
#ifndef EF_CUDA_GEMM_SM80_LOADER_CUH
#define EF_CUDA_GEMM_SM80_LOADER_CUH

#include "cuda/common/ragged_copy.cuh"
#include "cuda/gemm/scheduler.cuh"
#include "cuda/gemm/sm80/stage.cuh"

// Some K tiles of a term that has `k` in all.
struct KTileRange {
    int first, last, k;
};

// `Rows` rows of one matrix, in passes in which each thread copies a chunk.
template <typename Layout, int Rows> struct OperandCopy {
    static constexpr int pass_bytes = EF_SM80_THREADS * 16,
                         passes = Rows * Layout::tile_k * 2 / pass_bytes;
    static constexpr int line_chunks = Layout::line_bytes / 16;
    const char *chunks[passes]; // the thread's, of the next K tile
    int64_t k_tile_bytes;       // from one K tile to the next

    static __device__ __forceinline__ uint32_t target_of(unsigned thread) {
        return swizzled<Layout::line_bytes>(thread / line_chunks, thread % line_chunks);
    }

    // The row and the k of a thread's chunk within a K tile.
    static __device__ __forceinline__ int2 place_of(unsigned thread, int pass) {
        const int first = pass * pass_bytes / Layout::line_bytes, line = thread / line_chunks;
        const int along = thread % line_chunks * 8;
        return Layout::mn_major ? int2{first / Layout::tile_k * EF_SM80_PANEL + along,
                                       first % Layout::tile_k + line}
                                : int2{first + line, along};
    }

    // Copies the last K tile of a range, with zeros past K, and goes to the first. The matrix has
    // so many `rows`, of which the tile's start at `first_row`. Any `sources` are the rows that
    // those stand for, as in ef_gemm.a_rows, and padding then repeats the tile's first, which is
    // the least.
    __device__ __forceinline__ void start(const ef_matrix &matrix, int batch, int rows,
                                          int first_row, KTileRange range, uint32_t target,
                                          int thread, const int32_t *sources = nullptr) {
        const int64_t line_stride =
            2 * (Layout::mn_major ? matrix.column_stride : matrix.row_stride);
        const char *const origin = matrix.data + batch * matrix.batch_stride * 2;
        const int last_row = Layout::mn_major ? (rows - 1) & ~7 : rows - 1;
        k_tile_bytes = Layout::tile_k * (Layout::mn_major ? line_stride : 2);
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int2 place = place_of(thread, pass);
            const unsigned k = range.first * Layout::tile_k + place.y;
            unsigned row = min(first_row + place.x, last_row);
            if (!Layout::mn_major && sources) row = max(sources[row], sources[first_row]);
            chunks[pass] =
                origin + (Layout::mn_major ? k * line_stride + 2 * row : row * line_stride + 2 * k);

            const int k_left = range.k - range.last * Layout::tile_k - place.y;
            const int elements = !Layout::mn_major ? k_left : k_left > 0 ? rows - row : 0;
            copy_ragged_chunk(target + pass * pass_bytes,
                              chunks[pass] + unsigned(range.last - range.first) * k_tile_bytes,
                              2 * min(elements, 8));
        }
    }

    // Copies the next K tile, which is number `Turn` of a round of `Turns`. The chunks move only
    // once a round, since along lines the turn can be an immediate.
    template <int Turn, int Turns>
    __device__ __forceinline__ void copy_next(uint32_t target, bool exists) {
        constexpr int offset = Layout::mn_major ? 0 : Turn * Layout::line_bytes;
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            cp_async_l2_128b_if<offset>(exists, target + pass * pass_bytes,
                                        chunks[pass] +
                                            (Layout::mn_major ? Turn * k_tile_bytes : 0));
            if (Turn == Turns - 1) chunks[pass] += Turns * k_tile_bytes;
        }
    }
};

// A loader has a constructor and copy_next, each of which commits one group of copies.
template <typename Config, typename LayoutA, typename LayoutB> struct CpAsyncLoader {
    static constexpr int parts = Config::b_parts, part_rows = Config::tile_n / parts;
    static constexpr int part_bytes = part_rows * Config::tile_k * 2;
    OperandCopy<LayoutA, Config::tile_m> a;
    OperandCopy<LayoutB, part_rows> b[parts];
    uint32_t a_target, b_target; // of the thread's first chunks, in the first stage

    // The range's last K tile goes to `stage` at once.
    __device__ __forceinline__ CpAsyncLoader(const ef_cp_async_loader &params,
                                             const ef_gemm_shape &shape, const WorkTile &work,
                                             int term_index, KTileRange range, uint32_t stage) {
        const ef_gemm_term &term = params.terms[term_index];
        const int thread = fresh_thread();
        a_target = stage + a.target_of(thread);
        b_target = stage + b[0].target_of(thread) + Config::a_bytes;
        a.start(term.a, work.batch, shape.m, work.row, range, a_target, thread,
                Config::groups ? params.a_rows : nullptr);
#pragma unroll
        for (int part = 0; part < parts; part++) {
            // A gate's tile has the same rows of two weights. Otherwise pieces may meet in a tile.
            const ef_matrix *matrix = Config::paired_b && part ? &term.second_b : &term.b;
            const int column =
                (Config::paired_b ? work.n_tile : work.n_tile * parts + part) * part_rows;
            int start = 0;
#pragma unroll
            for (int i = 0; Config::pieces && i < EF_MAX_GEMM_PIECES; i++) {
                const ef_gemm_piece &piece = params.pieces[i];
                if (term_index == 0 && i < params.piece_count && column >= piece.first_column)
                    matrix = &piece.b, start = piece.first_column;
            }
            b[part].start(*matrix, work.batch, shape.n - start, column - start, range,
                          b_target + part * part_bytes, thread);
        }
        cp_async_commit();
    }

    template <int Turn, int Turns>
    __device__ __forceinline__ void copy_next(uint32_t stage, bool exists) {
        a.template copy_next<Turn, Turns>(stage + a_target, exists);
#pragma unroll
        for (int part = 0; part < parts; part++)
            b[part].template copy_next<Turn, Turns>(stage + b_target + part * part_bytes, exists);
        cp_async_commit();
    }
};

#endif

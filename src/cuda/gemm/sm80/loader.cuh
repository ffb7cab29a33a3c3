// The loader, with which all threads of a CTA bring the K tiles of one term into stages by
// cp.async. It is made for each term of each tile.
//
// It starts with the last K tile, which alone may be ragged. So the main loop has no edge along K.
#ifndef EF_CUDA_GEMM_SM80_LOADER_CUH
#define EF_CUDA_GEMM_SM80_LOADER_CUH

#include "cuda/gemm/scheduler.cuh"
#include "cuda/gemm/sm80/stage.cuh"

// `Rows` rows of one matrix, in passes in which each thread copies a chunk. What lies past the
// matrix is filled with zeros.
template <typename Layout, int Rows> struct OperandCopy {
    static constexpr int pass_bytes = EF_SM80_THREADS * 16,
                         passes = Rows * Layout::tile_k * 2 / pass_bytes;
    static constexpr int line_chunks = Layout::line_bytes / 16;
    const char *source;   // the thread's first chunk of the next K tile
    uint32_t line_stride; // in chunks
    int rows_left;        // from that chunk on

    // The row and the k of a thread's first chunk within a K tile.
    static __device__ __forceinline__ int2 start_of(unsigned thread) {
        const int line = thread / line_chunks, along = thread % line_chunks * 8;
        return Layout::mn_major ? int2{along, line} : int2{line, along};
    }
    // How far a pass lies from the first.
    static __device__ constexpr int2 step_of(int pass) {
        const int line = pass * pass_bytes / Layout::line_bytes;
        return Layout::mn_major ? int2{line / Layout::tile_k * EF_SM80_PANEL, line % Layout::tile_k}
                                : int2{line, 0};
    }
    static __device__ __forceinline__ uint32_t target_of(unsigned thread) {
        return swizzled<Layout::line_bytes>(thread / line_chunks, thread % line_chunks);
    }
    static __device__ __forceinline__ int bytes_of(int elements_left) {
        return 2 * min(max(elements_left, 0), 8);
    }

    __device__ __forceinline__ const char *moved(const char *from, unsigned row, unsigned k) const {
        const unsigned lines = Layout::mn_major ? k : row, along = Layout::mn_major ? row : k;
        return from + uint64_t(lines) * line_stride * 16 + 2 * along;
    }

    // Goes to (row, k) of a matrix that has so many rows.
    __device__ __forceinline__ void start(const ef_matrix &matrix, int batch, int rows, int row,
                                          int k, int thread) {
        const int2 own = start_of(thread);
        line_stride = (Layout::mn_major ? matrix.column_stride : matrix.row_stride) >> 3;
        source = moved(matrix.data + batch * matrix.batch_stride * 2, row + own.x, k + own.y);
        rows_left = rows - row - own.x;
    }

    // Copies the K tile that starts `ahead` of the next, where K has only `k_left` left.
    __device__ __forceinline__ void copy_ragged(uint32_t target, int ahead, int k_left,
                                                int thread) const {
        const char *const first = moved(source, 0, ahead);
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int2 step = step_of(pass);
            const int rows = rows_left - step.x, ks = k_left - start_of(thread).y - step.y;
            const int lines = Layout::mn_major ? ks : rows, along = Layout::mn_major ? rows : ks;
            cp_async_bytes(target + pass * pass_bytes, moved(first, step.x, step.y),
                           lines > 0 ? bytes_of(along) : 0);
        }
    }

    // Once no K tile `exists`, it fills in zeros, which spares the loop a branch.
    __device__ __forceinline__ void copy_next(uint32_t target, bool exists) {
        if (!exists) rows_left = 0;
#pragma unroll
        for (int pass = 0; pass < passes; pass++, target += pass_bytes) {
            const int2 step = step_of(pass);
            const char *const chunk = moved(source, step.x, step.y);
            if constexpr (Layout::mn_major)
                cp_async_bytes(target, chunk, bytes_of(rows_left - step.x));
            else
                cp_async_or_clear_l2_128b(target, chunk, step.x < rows_left);
        }
        source = moved(source, 0, Layout::tile_k);
    }
};

// A loader has a constructor and copy_next, each of which commits one group of copies.
template <typename Config, typename LayoutA, typename LayoutB> struct CpAsyncLoader {
    static constexpr int parts = Config::b_parts, part_rows = Config::tile_n / parts;
    static constexpr int part_bytes = part_rows * Config::tile_k * 2;
    OperandCopy<LayoutA, Config::tile_m> a;
    OperandCopy<LayoutB, part_rows> b[parts];
    uint32_t a_target, b_target; // of the thread's first chunks, within a stage

    // For K tiles `first` to `last` of a term. The last one goes to `stage` at once.
    __device__ __forceinline__ CpAsyncLoader(const ef_cp_async_loader &params,
                                             const ef_gemm_shape &shape, const WorkTile &work,
                                             int term_index, int first, int last, uint32_t stage) {
        const ef_gemm_term &term = params.terms[term_index];
        const int thread = fresh_thread(), k = first * Config::tile_k;
        const int ahead = (last - first) * Config::tile_k, k_left = int(term.k) - k - ahead;
        a_target = a.target_of(thread);
        b_target = b[0].target_of(thread) + Config::a_bytes;
        a.start(term.a, work.batch, shape.m, work.row, k, thread);
        a.copy_ragged(stage + a_target, ahead, k_left, thread);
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
            b[part].start(*matrix, work.batch, shape.n - start, column - start, k, thread);
            b[part].copy_ragged(stage + b_target + part * part_bytes, ahead, k_left, thread);
        }
        cp_async_commit();
    }

    __device__ __forceinline__ void copy_next(uint32_t stage, bool exists) {
        a.copy_next(stage + a_target, exists);
#pragma unroll
        for (int part = 0; part < parts; part++)
            b[part].copy_next(stage + b_target + part * part_bytes, exists);
        cp_async_commit();
    }
};

#endif

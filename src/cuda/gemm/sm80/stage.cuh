// How a K tile of an operand lies in shared memory.
#ifndef EF_CUDA_GEMM_SM80_STAGE_CUH
#define EF_CUDA_GEMM_SM80_STAGE_CUH

#include "cuda/gemm/sm80/parameters.h"
#include "cuda/ptx/sm80.cuh"

// A chunk is 8 elements of a line. The XOR gives the same chunk of 8 lines different banks.
template <int LineBytes> __device__ constexpr unsigned swizzled(unsigned line, unsigned chunk) {
    return line * LineBytes + (chunk ^ line / (128 / LineBytes)) % (LineBytes / 16) * 16;
}

// Lines run along the operand's contiguous axis. If that is K, each row is a line. Otherwise each
// panel of 64 rows has a line for each k. Either way, the panels lie one after another.
template <int TileK, bool MnMajor> struct OperandLayout {
    static constexpr int tile_k = TileK;
    static constexpr bool mn_major = MnMajor;
    static constexpr int line_bytes = 2 * (MnMajor ? EF_SM80_PANEL : TileK);

    // Of the chunk that starts at this element.
    static __device__ constexpr unsigned offset(unsigned row, unsigned k) {
        return MnMajor
                   ? swizzled<line_bytes>(row / EF_SM80_PANEL * TileK + k, row % EF_SM80_PANEL / 8)
                   : swizzled<line_bytes>(row, k / 8);
    }

    // The address of (r + row, c + k) from that of (r, c), in a stage that starts on a line. Both
    // steps are multiples of 8, and have no bit in common with r and c.
    static __device__ constexpr uint32_t moved(uint32_t address, unsigned row, unsigned k) {
        const unsigned step = offset(row, k);
        return (address ^ step % line_bytes) + step / line_bytes * line_bytes;
    }
};

#endif

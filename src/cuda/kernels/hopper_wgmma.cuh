// The warpgroup product, D[64 x N] (+)= A[64 x 16] * B[N x 16]^T, with A and B in shared memory.
//
// Register i of lane l in warp w holds
//     row 16 w + l / 4 + 8 (i / 2 % 2),   column 8 (i / 4) + 2 (l % 4) + i % 2.
#ifndef EF_CUDA_KERNELS_HOPPER_WGMMA_CUH
#define EF_CUDA_KERNELS_HOPPER_WGMMA_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

// An operand lies in slabs of 64 x 64 elements with the 128-byte swizzle, aligned to 1024 bytes.
// Rows of a slab run along K, or along M or N if the operand is transposed.
constexpr int slab_bytes = 64 * 128;

// Attention's slabs have other numbers of rows.
template <bool Transposed, int SlabRows = 64>
__device__ __forceinline__ uint64_t describe(uint32_t address) {
    constexpr uint64_t next_slab = Transposed ? SlabRows * 128 / 16 : 1;
    constexpr uint64_t next_eight_rows = 1024 / 16, swizzle_128 = 1;
    return (address & 0x3ffff) / 16 | next_slab << 16 | next_eight_rows << 32 | swizzle_128 << 62;
}

// The bytes from one 16 of K to the next.
template <bool Transposed> constexpr int depth_bytes = Transposed ? 16 * 128 : 16 * 2;

__device__ __forceinline__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending> __device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler does not know that a wait writes the accumulators. This pins their reads after it.
template <int Count> __device__ __forceinline__ void pin(float (&d)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++) asm volatile("" : "+f"(d[i])::"memory");
}

template <int Count> __device__ __forceinline__ void pin(uint32_t (&a)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++) asm volatile("" : "+r"(a[i])::"memory");
}

template <typename Element> struct Spelling;
template <> struct Spelling<__nv_bfloat16> {
    static constexpr const char types[] = ".f32.bf16.bf16";
};
template <> struct Spelling<__half> { static constexpr const char types[] = ".f32.f16.f16"; };

// Inline PTX has no arrays, so each register has to be named twice.
// clang-format off
#define EF_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define EF_D32(i) EF_D8(i), EF_D8(i + 8), EF_D8(i + 16), EF_D8(i + 24)
#define EF_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, " \
                  "%" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define EF_THIRTY EF_TEN() EF_TEN(1) EF_TEN(2)
#define EF_SIXTY EF_THIRTY EF_TEN(3) EF_TEN(4) EF_TEN(5)
#define EF_NINETY EF_SIXTY EF_TEN(6) EF_TEN(7) EF_TEN(8)
#define EF_INPUTS "l"(a), "l"(b), "r"(int(add)), "n"(int(TransposedA)), "n"(int(TransposedB)), \
                  "C"(Spelling<Element>::types)

template <typename Element, bool TransposedA, bool TransposedB, int Count>
__device__ __forceinline__ void wgmma(float (&d)[Count], uint64_t a, uint64_t b, bool add) {
    if constexpr (Count == 32) {
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;"
                     "  wgmma.mma_async.sync.aligned.m64n64k16%37"
                     "  {" EF_THIRTY "%30, %31}, %32, %33, add, 1, 1, %35, %36; }"
                     : EF_D32(0) : EF_INPUTS);
    } else if constexpr (Count == 40) {
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %42, 0;"
                     "  wgmma.mma_async.sync.aligned.m64n80k16%45"
                     "  {" EF_THIRTY "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39},"
                     "  %40, %41, add, 1, 1, %43, %44; }"
                     : EF_D32(0), EF_D8(32) : EF_INPUTS);
    } else if constexpr (Count == 64) {
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0;"
                     "  wgmma.mma_async.sync.aligned.m64n128k16%69"
                     "  {" EF_SIXTY "%60, %61, %62, %63}, %64, %65, add, 1, 1, %67, %68; }"
                     : EF_D32(0), EF_D32(32) : EF_INPUTS);
    } else if constexpr (Count == 96) {
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %98, 0;"
                     "  wgmma.mma_async.sync.aligned.m64n192k16%101"
                     "  {" EF_NINETY "%90, %91, %92, %93, %94, %95},"
                     "  %96, %97, add, 1, 1, %99, %100; }"
                     : EF_D32(0), EF_D32(32), EF_D32(64) : EF_INPUTS);
    } else {
        static_assert(Count == 128, "tiles are 64, 80, 128, 192 or 256 wide");
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;"
                     "  wgmma.mma_async.sync.aligned.m64n256k16%133"
                     "  {" EF_NINETY EF_TEN(9) EF_TEN(10) EF_TEN(11)
                     "   %120, %121, %122, %123, %124, %125, %126, %127},"
                     "  %128, %129, add, 1, 1, %131, %132; }"
                     : EF_D32(0), EF_D32(32), EF_D32(64), EF_D32(96) : EF_INPUTS);
    }
}

#define EF_REGISTER_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
                           "C"(Spelling<Element>::types)

// D += A * B^T for a transposed B. A is laid out like 8 registers of D, packed in pairs.
template <typename Element, int Count>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[Count], const uint32_t *a,
                                                     uint64_t b) {
    if constexpr (Count == 32) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16%37 {" EF_THIRTY "%30, %31},"
                     "  {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : EF_D32(0) : EF_REGISTER_INPUTS);
    } else if constexpr (Count == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16%69 {" EF_SIXTY "%60, %61, %62, %63},"
                     "  {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : EF_D32(0), EF_D32(32) : EF_REGISTER_INPUTS);
    } else {
        static_assert(Count == 128, "heads are 64, 128 or 256 wide");
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k16%133"
                     "  {" EF_NINETY EF_TEN(9) EF_TEN(10) EF_TEN(11)
                     "   %120, %121, %122, %123, %124, %125, %126, %127},"
                     "  {%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
                     : EF_D32(0), EF_D32(32), EF_D32(64), EF_D32(96) : EF_REGISTER_INPUTS);
    }
}
// clang-format on

// D[64 x 8] += A * B^T. Only column 0 of D, which is in registers 0 and 2 of every fourth lane,
// means anything: it is the product of A with the 16 elements at `vector`, which is followed by 112
// more readable bytes.
template <typename Element, bool TransposedA>
__device__ __forceinline__ void wgmma_with_vector(float (&d)[4], uint64_t a, uint32_t vector) {
    // Unswizzled, B's rows are 16 bytes apart. Stepping along K by the same overlaps its 8 x 8
    // matrices so that their first rows are consecutive.
    const uint64_t b = (vector & 0x3ffff) / 16 | uint64_t(1) << 16;
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16%7 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, %6, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "l"(a), "l"(b), "n"(int(TransposedA)), "C"(Spelling<Element>::types));
}

#endif

// The warpgroup MMA, D[64 x N] (+)= A[64 x 16] * B[N x 16]^T, with A and B in shared memory.
//
// Register i of lane l in warp w holds
//     row 16 w + l / 4 + 8 (i / 2 % 2),   column 8 (i / 4) + 2 (l % 4) + i % 2.
#ifndef EF_CUDA_PTX_WGMMA_CUH
#define EF_CUDA_PTX_WGMMA_CUH

#include "cuda/ptx/sm80.cuh"

constexpr int warpgroup_threads = 128;

// An operand lies in swizzle atoms of 64 x 64 elements with the 128-byte swizzle, aligned to 1024
// bytes. An atom's rows run along K (K-major), or along M or N if the operand is transposed.
constexpr int atom_bytes = 64 * 128;

// The matrix descriptor of an operand. Attention's atoms have other numbers of rows.
template <bool Transposed, int AtomRows = 64>
__device__ __forceinline__ uint64_t describe(uint32_t address) {
    constexpr uint64_t next_atom = Transposed ? AtomRows * 128 / 16 : 1;
    constexpr uint64_t next_eight_rows = 1024 / 16, swizzle_128 = 1;
    return (address & 0x3ffff) / 16 | next_atom << 16 | next_eight_rows << 32 | swizzle_128 << 62;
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

// Inline PTX has no arrays, so each register has to be named twice.
// clang-format off
#define EF_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define EF_D32(i) EF_D8(i), EF_D8(i + 8), EF_D8(i + 16), EF_D8(i + 24)
#define EF_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define EF_NAMES_32 EF_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define EF_NAMES_48 EF_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define EF_NAMES_64 EF_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define EF_NAMES_80 EF_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define EF_NAMES_96 EF_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define EF_NAMES_112 EF_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define EF_NAMES_128 EF_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define EF_NAMES_144 EF_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define EF_NAMES_160 EF_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define EF_NAMES_176 EF_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define EF_NAMES_192 EF_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define EF_NAMES_208 EF_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define EF_NAMES_224 EF_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define EF_NAMES_240 EF_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define EF_NAMES_256 EF_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// One width, the numbers of its six inputs, and its accumulators.
#define EF_WGMMA(width, A, B, ADD, TRANSPOSED_A, TRANSPOSED_B, TYPES, ...)                         \
    if constexpr (Count == width / 2)                                                              \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;"                            \
                     "  wgmma.mma_async.sync.aligned.m64n" #width "k16%" #TYPES                    \
                     "  {" EF_NAMES_##width "}, %" #A ", %" #B ", add, 1, 1,"                      \
                     "  %" #TRANSPOSED_A ", %" #TRANSPOSED_B "; }"                                 \
                     : __VA_ARGS__                                                                 \
                     : "l"(a), "l"(b), "r"(int(add)), "n"(int(TransposedA)),                       \
                       "n"(int(TransposedB)), "C"(Spelling<Element>::types));

template <typename Element, bool TransposedA, bool TransposedB, int Count>
__device__ __forceinline__ void wgmma(float (&d)[Count], uint64_t a, uint64_t b, bool add) {
    static_assert(Count % 8 == 0 && Count <= 128, "widths are multiples of 16, up to 256");
    EF_WGMMA(16, 8, 9, 10, 11, 12, 13, EF_D8(0))
    EF_WGMMA(32, 16, 17, 18, 19, 20, 21, EF_D8(0), EF_D8(8))
    EF_WGMMA(48, 24, 25, 26, 27, 28, 29, EF_D8(0), EF_D8(8), EF_D8(16))
    EF_WGMMA(64, 32, 33, 34, 35, 36, 37, EF_D32(0))
    EF_WGMMA(80, 40, 41, 42, 43, 44, 45, EF_D32(0), EF_D8(32))
    EF_WGMMA(96, 48, 49, 50, 51, 52, 53, EF_D32(0), EF_D8(32), EF_D8(40))
    EF_WGMMA(112, 56, 57, 58, 59, 60, 61, EF_D32(0), EF_D8(32), EF_D8(40), EF_D8(48))
    EF_WGMMA(128, 64, 65, 66, 67, 68, 69, EF_D32(0), EF_D32(32))
    EF_WGMMA(144, 72, 73, 74, 75, 76, 77, EF_D32(0), EF_D32(32), EF_D8(64))
    EF_WGMMA(160, 80, 81, 82, 83, 84, 85, EF_D32(0), EF_D32(32), EF_D8(64), EF_D8(72))
    EF_WGMMA(176, 88, 89, 90, 91, 92, 93, EF_D32(0), EF_D32(32), EF_D8(64), EF_D8(72), EF_D8(80))
    EF_WGMMA(192, 96, 97, 98, 99, 100, 101, EF_D32(0), EF_D32(32), EF_D32(64))
    EF_WGMMA(208, 104, 105, 106, 107, 108, 109, EF_D32(0), EF_D32(32), EF_D32(64), EF_D8(96))
    EF_WGMMA(224, 112, 113, 114, 115, 116, 117, EF_D32(0), EF_D32(32), EF_D32(64), EF_D8(96), EF_D8(104))
    EF_WGMMA(240, 120, 121, 122, 123, 124, 125, EF_D32(0), EF_D32(32), EF_D32(64), EF_D8(96), EF_D8(104), EF_D8(112))
    EF_WGMMA(256, 128, 129, 130, 131, 132, 133, EF_D32(0), EF_D32(32), EF_D32(64), EF_D32(96))
}

#define EF_REGISTER_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
                           "C"(Spelling<Element>::types)

// D += A * B^T for a transposed B. A is laid out like 8 registers of D, packed in pairs.
template <typename Element, int Count>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[Count], const uint32_t *a,
                                                     uint64_t b) {
    if constexpr (Count == 32) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16%37 {" EF_NAMES_64 "},"
                     "  {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : EF_D32(0) : EF_REGISTER_INPUTS);
    } else if constexpr (Count == 64) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16%69 {" EF_NAMES_128 "},"
                     "  {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                     : EF_D32(0), EF_D32(32) : EF_REGISTER_INPUTS);
    } else {
        static_assert(Count == 128, "heads are 64, 128 or 256 wide");
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k16%133 {" EF_NAMES_256 "},"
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

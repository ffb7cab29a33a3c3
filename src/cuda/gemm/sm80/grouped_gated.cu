#include "cuda/gemm/epilogue/gated.cuh"
#include "cuda/gemm/sm80/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = GatedEpilogue<Tile, Element>;

EF_SM80_GROUPED_GATED_TILES(EF_SM80_GROUPED_KERNEL_FOR_EITHER)

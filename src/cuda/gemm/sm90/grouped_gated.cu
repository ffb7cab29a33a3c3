#include "cuda/gemm/epilogue/gated.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = GatedEpilogue<Tile, Element>;

EF_SM90_GROUPED_GATED_TILES(EF_SM90_GROUPED_KERNEL_FOR_EITHER)

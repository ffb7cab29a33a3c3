#include "cuda/gemm/epilogue/ops.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = OpsEpilogue<Tile, Element>;

EF_SM90_GROUPED_OPS_TILES(EF_SM90_GROUPED_KERNEL_FOR_EITHER)

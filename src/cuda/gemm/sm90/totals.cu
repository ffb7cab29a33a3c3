#include "cuda/gemm/epilogue/totals.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = TotalsEpilogue<Tile, Element>;

EF_SM90_TOTALS_TILES(EF_SM90_KERNEL_FOR_EITHER)

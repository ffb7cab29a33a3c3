#include "cuda/gemm/epilogue/bias.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = BiasEpilogue<Tile, Element>;

EF_SM90_GROUPED_BIAS_TILES(EF_SM90_GROUPED_KERNEL_PAIR)

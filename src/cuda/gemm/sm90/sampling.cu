#include "cuda/gemm/epilogue/sampling.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = SamplingEpilogue<Tile>;

EF_SM90_SAMPLING_TILES(EF_SM90_KERNEL_FOR_EITHER)

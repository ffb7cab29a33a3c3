#include "cuda/gemm/epilogue/sampling.cuh"
#include "cuda/gemm/sm80/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = SamplingEpilogue<Tile>;

EF_SM80_SAMPLING_TILES(EF_SM80_KERNEL_FOR_EITHER)

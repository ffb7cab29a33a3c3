#include "cuda/gemm/epilogue/exp.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = ExpEpilogue<Tile, Element>;

EF_SM90_EXP_TILES(EF_SM90_KERNEL_PAIR)

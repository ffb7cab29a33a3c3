#include "cuda/gemm/epilogue/swiglu.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = SwigluEpilogue<Tile, Element>;

EF_SM90_GROUPED_SWIGLU_TILES(EF_SM90_GROUPED_KERNEL_PAIR)

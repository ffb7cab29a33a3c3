#include "cuda/gemm/sm90/kernel.cuh"
#include "cuda/gemm/sm90/swiglu_gradient.cuh"

template <typename Tile, typename Element> using Epilogue = SwigluGradientEpilogue<Tile, Element>;

EF_SM90_GROUPED_SWIGLU_GRADIENT_TILES(EF_SM90_GROUPED_KERNEL_PAIR)

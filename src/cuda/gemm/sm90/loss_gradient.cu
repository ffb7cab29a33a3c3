#include "cuda/gemm/epilogue/loss_gradient.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = LossGradientEpilogue<Tile, Element>;

EF_SM90_LOSS_GRADIENT_TILES(EF_SM90_KERNEL_PAIR)

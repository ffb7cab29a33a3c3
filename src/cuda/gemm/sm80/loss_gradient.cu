#include "cuda/gemm/epilogue/loss_gradient.cuh"
#include "cuda/gemm/sm80/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = LossGradientEpilogue<Tile, Element>;

EF_SM80_LOSS_GRADIENT_TILES(EF_SM80_KERNEL_PAIR)

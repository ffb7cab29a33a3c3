#include "cuda/gemm/epilogue/loss.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = LossEpilogue<Tile, Element>;

EF_SM90_LOSS_TILES(EF_SM90_KERNEL_PAIR)

#include "cuda/gemm/epilogue/loss.cuh"
#include "cuda/gemm/sm80/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = LossEpilogue<Tile, Element>;

EF_SM80_LOSS_TILES(EF_SM80_KERNEL_PAIR)

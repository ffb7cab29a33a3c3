#include "cuda/gemm/epilogue/softmax.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = SoftmaxEpilogue<Tile, Element>;

EF_SM90_SOFTMAX_TILES(EF_SM90_KERNEL_PAIR)

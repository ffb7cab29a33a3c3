#include "cuda/gemm/epilogue/gate_gradient.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element>
using Epilogue = GateGradientEpilogue<Tile, Element, true>;

EF_SM90_GROUPED_GATE_GRADIENT_TILES(EF_SM90_GROUPED_KERNEL_PAIR)

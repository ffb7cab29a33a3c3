#include "cuda/gemm/epilogue/rotation.cuh"
#include "cuda/gemm/sm90/kernel.cuh"

template <typename Tile, typename Element> using Epilogue = RotationEpilogue<Tile, Element>;

EF_SM90_ROTATION_TILES(EF_SM90_KERNEL_PAIR)

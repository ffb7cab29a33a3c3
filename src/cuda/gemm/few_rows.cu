// The GEMMs of few rows that every GPU runs.
#include "cuda/gemm/few_rows.cuh"

EF_FEW_ROWS_TILES(EF_FEW_ROWS_KERNELS)

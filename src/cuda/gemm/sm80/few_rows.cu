// The GEMMs of few rows that only RTX cards run.
#include "cuda/gemm/few_rows.cuh"

EF_SM80_FEW_ROWS_TILES(EF_FEW_ROWS_KERNELS)

#include "cuda/rows/loss/cross_entropy.cuh"

ROW_DTYPES(ef_cross_entropy, ROW_BLOCKS(2), run_general, CrossEntropy)

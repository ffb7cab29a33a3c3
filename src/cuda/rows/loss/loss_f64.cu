// The losses in f64.
#define EF_REAL_F64
#define LOSS_KERNEL(name) name##_f64
#include "cuda/rows/loss/cross_entropy.cuh"
#include "cuda/rows/loss/entry_points.cuh"

ROW_KERNEL(ef_cross_entropy_f64, ROW_BLOCKS(2), run_general, CrossEntropy<double>)

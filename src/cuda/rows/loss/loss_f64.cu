// The losses in f64.
#define EF_REAL_F64
#define LOSS_KERNEL(name) name##_f64
#include "cuda/rows/loss/entry_points.cuh"

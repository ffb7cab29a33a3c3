/* The primitives of ef_backend that run at the speed of memory. */
#ifndef EF_CUDA_PRIMITIVES_H
#define EF_CUDA_PRIMITIVES_H

#include "backend/backend.h"

void ef_cuda_map(ef_call *call, const ef_map *map);
void ef_cuda_sum(ef_call *call, const ef_sum *sum);
void ef_cuda_softmax(ef_call *call, const ef_softmax_problem *softmax);
void ef_cuda_softmax_gradient(ef_call *call, const ef_softmax_gradient *gradient);
void ef_cuda_glu(ef_call *call, const ef_glu_problem *glu);

#endif

/* The primitives of ef_backend that are the same on every GPU. */
#ifndef EF_CUDA_PRIMITIVES_H
#define EF_CUDA_PRIMITIVES_H

#include "backend/backend.h"

#define EF_DECLARE(name, type) void ef_cuda_##name(ef_call *call, const type *);
EF_PRIMITIVES(EF_DECLARE)
#undef EF_DECLARE

void ef_cuda_check_sequences(ef_call *call, const ef_sequence_check *check);
bool ef_cuda_reduced_cross_entropy(ef_call *call, const ef_loss_rows *rows, bool averages);

#endif

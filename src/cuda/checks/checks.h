#ifndef EF_CUDA_CHECKS_CHECKS_H
#define EF_CUDA_CHECKS_CHECKS_H

#include "backend/attention_general.h"
#include "backend/backend.h"

/* The entries of the same names in ef_backend. */
void ef_cuda_check_lse(ef_call *call, const ef_lse_check *check);
void ef_cuda_check_sequences(ef_call *call, const ef_sequence_check *check);

#endif

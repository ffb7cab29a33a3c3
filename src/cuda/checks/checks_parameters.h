/* What the host passes to the kernels that look for bad device data. */
#ifndef EF_CUDA_CHECKS_CHECKS_PARAMETERS_H
#define EF_CUDA_CHECKS_CHECKS_PARAMETERS_H

#include "backend/attention_general.h"

enum { EF_CHECK_THREADS = 256 };

typedef struct ef_lse_check_parameters {
    ef_lse_check check;
    ef_alarm alarm;
} ef_lse_check_parameters;

#endif

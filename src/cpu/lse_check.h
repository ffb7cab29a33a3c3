#ifndef EF_CPU_LSE_CHECK_H
#define EF_CPU_LSE_CHECK_H

#include "backend/backend.h"

void ef_cpu_check_lse(ef_call *call, const ef_lse_check *check);

#endif

/* The primitives that are the same for every instruction set; see backend/backend.h. */
#ifndef EF_CPU_PRIMITIVES_H
#define EF_CPU_PRIMITIVES_H

#include "backend/backend.h"

#define EF_DECLARE(name, type) void ef_cpu_##name(ef_call *call, const type *);
EF_SCALAR_PRIMITIVES(EF_DECLARE)
#undef EF_DECLARE

#endif

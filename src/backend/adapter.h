/* The two products of an adapter's backward that read all of dz. With a low rank they do little but
 * that, so one pass for both takes half the time of two GEMMs. */
#ifndef EF_BACKEND_ADAPTER_H
#define EF_BACKEND_ADAPTER_H

#include "backend/epilogue.h"

/* dt = dz (b_scale b), with that factor rounded to dz's dtype, and db = dz^T t.
 * dz is [rows, outputs], t and dt are [rows, rank], and b and db are [outputs, rank]. dz, t and dt
 * share a dtype. */
typedef struct ef_adapter_gradient {
    int64_t rows, outputs, rank;
    ef_matrix dz, t, b, dt;
    double b_scale;
    ef_epilogue db;
} ef_adapter_gradient;

#endif

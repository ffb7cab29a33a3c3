/* What the library knows about each dtype. A new dtype starts with a row here. */
#ifndef EF_CORE_DTYPE_H
#define EF_CORE_DTYPE_H

#include <stdbool.h>

#include "epifuse.h"

/* For small functions that host and device code both compile. */
#ifdef __CUDACC__
#define EF_SHARED_FUNCTION static __host__ __device__ __forceinline__
#else
#define EF_SHARED_FUNCTION static inline
#endif

typedef struct ef_dtype_traits {
    const char *name;
    int32_t size; /* in bytes */
    bool is_float;
} ef_dtype_traits;

enum { EF_DTYPE_COUNT = EF_I64 + 1 };

/* For a valid dtype, or for 0, which marks an absent operand. */
static inline const ef_dtype_traits *ef_traits_of(ef_dtype dtype) {
    static const ef_dtype_traits table[EF_DTYPE_COUNT] = {
        {"none", 0, false}, {"f32", 4, true},   {"bf16", 2, true}, {"f16", 2, true},
        {"f64", 8, true},   {"bool", 1, false}, {"i32", 4, false}, {"i64", 8, false},
    };
    return &table[dtype];
}

static inline bool ef_valid_dtype(int64_t dtype) { return dtype > 0 && dtype < EF_DTYPE_COUNT; }
static inline int64_t ef_element_size(ef_dtype dtype) { return ef_traits_of(dtype)->size; }
static inline bool ef_is_float(ef_dtype dtype) { return ef_traits_of(dtype)->is_float; }
static inline const char *ef_dtype_name(ef_dtype dtype) { return ef_traits_of(dtype)->name; }

/* Kernels need this one, and cannot read the host's table. */
EF_SHARED_FUNCTION bool ef_is_integer(ef_dtype dtype) { return dtype == EF_I32 || dtype == EF_I64; }

#endif

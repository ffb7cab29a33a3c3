/* What the library knows about each dtype. A new dtype starts with a row here. */
#ifndef EF_CORE_DTYPE_H
#define EF_CORE_DTYPE_H

#include <stdbool.h>

#include "epifuse.h"

typedef enum ef_dtype_kind {
    EF_KIND_NONE,
    EF_KIND_FLOAT,
    EF_KIND_BOOL,
    EF_KIND_INTEGER
} ef_dtype_kind;

typedef struct ef_dtype_traits {
    const char *name;
    int32_t size; /* in bytes */
    ef_dtype_kind kind;
} ef_dtype_traits;

enum { EF_DTYPE_COUNT = EF_I64 + 1 };

/* For a valid dtype, or for 0, which marks an absent operand. */
static inline const ef_dtype_traits *ef_traits_of(ef_dtype dtype) {
    static const ef_dtype_traits table[EF_DTYPE_COUNT] = {
        {"none", 0, EF_KIND_NONE},   {"f32", 4, EF_KIND_FLOAT},   {"bf16", 2, EF_KIND_FLOAT},
        {"f16", 2, EF_KIND_FLOAT},   {"f64", 8, EF_KIND_FLOAT},   {"bool", 1, EF_KIND_BOOL},
        {"i32", 4, EF_KIND_INTEGER}, {"i64", 8, EF_KIND_INTEGER},
    };
    return &table[dtype];
}

static inline bool ef_valid_dtype(int64_t dtype) { return dtype > 0 && dtype < EF_DTYPE_COUNT; }
static inline int64_t ef_element_size(ef_dtype dtype) { return ef_traits_of(dtype)->size; }
static inline bool ef_is_float(ef_dtype dtype) {
    return ef_traits_of(dtype)->kind == EF_KIND_FLOAT;
}

#endif

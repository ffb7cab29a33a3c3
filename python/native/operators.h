/* The operators and their argument structs, described as data. */
#ifndef EF_PYTHON_OPERATORS_H
#define EF_PYTHON_OPERATORS_H

#include "epifuse.h"

/* The entry points, without ef_. Each has a table of fields in operators.c. */
#define EF_PY_WITH_BACKWARD(X, name) X(name) X(name##_backward)
#define EF_PY_ENTRY_POINTS(X)                                                                      \
    EF_PY_WITH_BACKWARD(X, linear)                                                                 \
    EF_PY_WITH_BACKWARD(X, linear_softmax)                                                         \
    EF_PY_WITH_BACKWARD(X, linear_exp)                                                             \
    EF_PY_WITH_BACKWARD(X, softmax)                                                                \
    EF_PY_WITH_BACKWARD(X, glu)                                                                    \
    EF_PY_WITH_BACKWARD(X, linear_glu)                                                             \
    EF_PY_WITH_BACKWARD(X, gated_mlp)                                                              \
    EF_PY_WITH_BACKWARD(X, cross_entropy)                                                          \
    EF_PY_WITH_BACKWARD(X, linear_cross_entropy)                                                   \
    EF_PY_WITH_BACKWARD(X, attention)                                                              \
    EF_PY_WITH_BACKWARD(X, merge_attention)

typedef enum ef_py_kind {
    EF_PY_INPUT,      /* const ef_tensor * */
    EF_PY_OUTPUT,     /* const ef_tensor *, or an ef_gradient that is overwritten */
    EF_PY_NUMBER,     /* ef_number */
    EF_PY_INTEGER,    /* ef_integer */
    EF_PY_INT64,      /* int64_t */
    EF_PY_DOUBLE,     /* double */
    EF_PY_FLAG,       /* int32_t */
    EF_PY_ACTIVATION, /* ef_activation, by name */
    EF_PY_COMBINE,    /* ef_combine, by name */
    EF_PY_REDUCTION,  /* ef_reduction, by name */
    EF_PY_OR_NAN,     /* a flag after it, which turns a mean into EF_REDUCE_MEAN_OR_NAN */
    /* A pointer and the size after it, from an array of bytes. Given True instead, the call makes
     * that array as it does a workspace, and returns it; or None, if there is nothing to save. */
    EF_PY_SAVED,
} ef_py_kind;

typedef struct ef_py_field {
    const char *name;
    ef_py_kind kind;
    size_t offset;
} ef_py_field;

typedef struct ef_py_operator {
    const char *name;
    ef_status (*run)(const void *args, const ef_exec *exec);
    size_t size;               /* of its argument struct */
    const ef_py_field *fields; /* ends with a null name */
} ef_py_operator;

#define EF_PY_INDEX(name) EF_PY_INDEX_##name,
enum { EF_PY_ENTRY_POINTS(EF_PY_INDEX) EF_PY_OPERATORS };
enum { EF_PY_MAX_ARGS_SIZE = 512 };

extern const ef_py_operator ef_py_operators[EF_PY_OPERATORS];

#endif

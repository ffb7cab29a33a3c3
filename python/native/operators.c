/* The entry points that Python may call. It reads their structs from the header: see _structs.py.
 */
#include "invoke.h"

/* Each has a backward too. */
#define OPERATORS(X)                                                                               \
    X(linear)                                                                                      \
    X(linear_softmax)                                                                              \
    X(linear_exp)                                                                                  \
    X(softmax)                                                                                     \
    X(glu)                                                                                         \
    X(linear_glu)                                                                                  \
    X(gated_mlp)                                                                                   \
    X(cross_entropy)                                                                               \
    X(linear_cross_entropy)                                                                        \
    X(attention)                                                                                   \
    X(merge_attention)                                                                             \
    X(norm)                                                                                        \
    X(rope)                                                                                        \
    X(mlp_block)                                                                                   \
    X(attention_block)                                                                             \
    X(experts)

/* Calling an operator through a pointer of another type would be undefined, hence the adapters. */
#define ADAPTER(name)                                                                              \
    _Static_assert(sizeof(ef_##name##_args) <= EF_PY_MAX_ARGS_SIZE, "too large");                  \
    static ef_status run_##name(const void *args, const ef_exec *exec) {                           \
        return ef_##name(args, exec);                                                              \
    }
#define ADAPTERS(name) ADAPTER(name) ADAPTER(name##_backward)
OPERATORS(ADAPTERS)

#define ENTRY(name) {#name, run_##name, .size = sizeof(ef_##name##_args)},
#define ENTRIES(name) ENTRY(name) ENTRY(name##_backward)
ef_py_entry ef_py_entries[] = {OPERATORS(ENTRIES){0}};

/* From an operator's table of tensors to a checked index space. */
#ifndef EF_CORE_OPERANDS_H
#define EF_CORE_OPERANDS_H

#include "core/call.h"
#include "core/space.h"

/* With none of these, an operand is an optional input of exactly the space's shape. */
enum {
    EF_REQUIRED = 1 << 0,
    EF_OUTPUT = 1 << 1,
    EF_DEFINES = 1 << 2,          /* the space gets its extents from such operands */
    EF_BROADCASTS = 1 << 3,       /* on every axis */
    EF_BATCH_BROADCASTS = 1 << 4, /* on the axes before its last two */
    EF_STATISTIC = 1 << 5,        /* has the arithmetic's dtype */
    EF_IN_PLACE = 1 << 6,         /* an output and an input that both say so may be the same view */
    EF_BOOLEAN = 1 << 7,          /* is bool, and not floating */
    EF_INDICES = 1 << 8,          /* is i32 or i64, and not floating */
    EF_NUMERIC = 1 << 9,          /* may be i32 or i64 too, and has no say in the arithmetic */
    EF_ADDS = 1 << 10,            /* a gradient that is added to its contents */
    EF_MAY_NARROW = 1 << 11,      /* a statistic that may have 16 bits in place of f32 */
};

typedef struct ef_operand {
    const char *name;
    const ef_tensor *tensor; /* null: absent */
    ef_form form;
    uint32_t flags;
} ef_operand;

/* A gradient as an output. One that adds reads its contents, so it is never in place. */
static inline ef_operand ef_gradient_operand(const char *name, ef_gradient gradient, ef_form form,
                                             uint32_t flags) {
    if (gradient.add) flags = (flags & ~(uint32_t)EF_IN_PLACE) | EF_ADDS;
    return (ef_operand){name, gradient.tensor, form, flags | EF_OUTPUT};
}

static inline bool ef_adds(const ef_operand *gradient) { return gradient->flags & EF_ADDS; }

/* Checks each tensor, their shapes, devices and overlaps, and sets call->device. Operand i becomes
 * view i of the space, which is not yet folded. */
bool ef_bind(ef_call *call, const ef_operand *operands, int count, ef_space *space);

/* The same, where the columns are `axis` of the first operand that defines the space, and by
 * default its last. An EF_FORM_M operand has every axis but that one, an EF_FORM_N operand has only
 * that one, and an EF_FORM_SCALAR operand has none. */
bool ef_bind_along(ef_call *call, const ef_operand *operands, int count, ef_integer axis,
                   ef_space *space);

/* The same checks but for those of shapes, for operators that have no single index space. Forms are
 * not looked at. Gives the arithmetic's dtype, or 0 after ef_fail. */
ef_dtype ef_check_operands(ef_call *call, const ef_operand *operands, int count);

/* Fails if some floating operands are f64 and others are not, which no GEMM takes. */
bool ef_check_unmixed_f64(ef_call *call, const ef_operand *operands, int count);

/* Fails unless the operand, which has been checked, is absent or has this shape. */
bool ef_check_shape(ef_call *call, const ef_operand *operand, int64_t rank, const int64_t *shape);

/* A checked tensor's data. If that is null, a stand-in that is aligned as badly as the dtype
 * allows, so that a query bounds every case. */
static inline char *ef_data_of(const ef_tensor *tensor) {
    return tensor->data ? tensor->data : ef_stand_in(ef_element_size(tensor->dtype));
}

/* Fails unless the two have one shape, or either is absent. They have been bound. */
bool ef_check_same_shape(ef_call *call, const ef_operand *first, const ef_operand *second);

/* Fails on an ef_number or ef_integer whose value was set alone. */
bool ef_check_given(ef_call *call, const char *name, bool given, bool has_value);

/* Gives the number, or `fallback` if it is not given. Fails on NaN and beyond 2^60. */
bool ef_read_number(ef_call *call, const char *name, ef_number number, double fallback,
                    double *value);
/* Also fails below 2^-60. */
bool ef_read_positive(ef_call *call, const char *name, ef_number number, double fallback,
                      double *value);
/* Gives 0 for none, which an infinite cap is too. */
bool ef_read_softcap(ef_call *call, ef_number number, double *value);

bool ef_check_activation(ef_call *call, const char *name, ef_activation activation);

/* Fails with the message unless the condition holds. */
static inline bool ef_require(ef_call *call, bool condition, const char *message) {
    return condition || ef_fail(call, EF_INVALID_ARGUMENT, "%s", message);
}

static inline bool ef_check_reserved(ef_call *call, int32_t reserved) {
    return ef_require(call, reserved == 0, "reserved must be 0");
}

static inline bool ef_check_remainder(ef_call *call, const ef_tensor *lse,
                                      const ef_tensor *remainder) {
    return ef_require(call, lse || !remainder, "lse_remainder needs lse");
}

#endif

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
    const char *axes;        /* a capital letter for each; M is the rows and any axes before them */
    uint32_t flags;
} ef_operand;

/* A gradient as an output. One that adds reads its contents, so it is never in place. */
static inline ef_operand ef_gradient_operand(const char *name, ef_gradient gradient,
                                             const char *axes, uint32_t flags) {
    if (gradient.add) flags = (flags & ~(uint32_t)EF_IN_PLACE) | EF_ADDS;
    return (ef_operand){name, gradient.tensor, axes, flags | EF_OUTPUT};
}

static inline bool ef_adds(const ef_operand *gradient) { return gradient->flags & EF_ADDS; }

static inline ef_gradient ef_gradient_in(const ef_operand *operand) {
    return (ef_gradient){operand->tensor, ef_adds(operand)};
}

/* For an operator whose operands come from several structs. Start it with a count of 0. */
enum { EF_TABLE_SIZE = 80 };
typedef struct ef_table {
    int count;
    ef_operand operands[EF_TABLE_SIZE];
} ef_table;

static inline void ef_list(ef_table *table, ef_operand operand) {
    if (operand.tensor || operand.flags & EF_REQUIRED) table->operands[table->count++] = operand;
}

/* Checks each tensor, their shapes, devices and overlaps, and sets call->device. Operand i becomes
 * view i of the space, which is not yet folded. The axes are M, N and K of a GEMM. */
bool ef_bind(ef_call *call, const ef_operand *operands, int count, ef_space *space);

/* The same, where N is `axis` of the first operand that defines the space, and by default its last.
 * M is all its other axes. */
bool ef_bind_along(ef_call *call, const ef_operand *operands, int count, ef_integer axis,
                   ef_space *space);

/* What the letters stand for, where an operator has more axes than one index space holds. */
typedef struct ef_named_axes {
    const ef_operand *sources['Z' + 1]; /* the first operand to have each, or null */
    int64_t extents['Z' + 1];           /* only of those that some have; for M, its rank */
    const int64_t *rows;                /* the extents of those */
    ef_dtype arithmetic;
} ef_named_axes;

/* The checks of ef_bind, for any letters. Operands with EF_DEFINES are read before the others. */
bool ef_bind_named(ef_call *call, const ef_operand *operands, int count, ef_named_axes *named);

/* Its check of the shapes alone. It passes over operands whose axes are null. */
bool ef_name_axes(ef_call *call, const ef_operand *operands, int count, ef_named_axes *named);

/* The space of M and so many columns, for some of those operands. Any last letter of theirs but M
 * lies along the columns, whatever its extent, and a letter before M is left out. */
bool ef_lay_out(ef_call *call, const ef_operand *operands, int count, const ef_named_axes *named,
                int64_t columns, ef_space *space);

/* Fails if some floating operands are f64 and others are not, which no GEMM takes. */
bool ef_check_unmixed_f64(ef_call *call, const ef_operand *operands, int count);

/* A checked tensor's data. If that is null, a stand-in that is aligned as badly as the dtype
 * allows, so that a query bounds every case. */
static inline char *ef_data_of(const ef_tensor *tensor) {
    return tensor->data ? tensor->data : ef_stand_in(ef_element_size(tensor->dtype));
}

/* A checked tensor of rank 2, or one of rank 1 as a single row. Absent if it is null. */
ef_matrix ef_matrix_of(const ef_tensor *tensor);

/* Fails unless the tensor, which has been checked, is null or has this shape. */
void ef_check_shape(ef_call *call, const char *name, const ef_tensor *tensor, int64_t rank,
                    const int64_t *shape);

/* Fails unless the two have one shape, or either is absent. They have been bound. */
void ef_check_same_shape(ef_call *call, const ef_operand *first, const ef_operand *second);

/* These give the option, or `fallback` if it is not given. They fail on a value that was set alone.
 */
int64_t ef_read_integer(ef_call *call, const char *name, ef_integer integer, int64_t fallback);
/* Also fails on NaN and beyond 2^60. */
double ef_read_number(ef_call *call, const char *name, ef_number number, double fallback);
/* Also fails below 2^-60. */
double ef_read_positive(ef_call *call, const char *name, ef_number number, double fallback);

static inline void ef_check_reserved(ef_call *call, int32_t reserved) {
    ef_require(call, reserved == 0, "reserved must be 0");
}

#endif

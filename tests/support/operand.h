/* One tensor of a test: its layout, its bytes before and after the call, and what to expect. */
#ifndef TESTS_OPERAND_H
#define TESTS_OPERAND_H

#include "numbers.h"

/* See notation.h. */
enum {
    TRANSPOSED = 1 << 0,
    ROWS_OUTERMOST = 1 << 1,
    PADDED = 1 << 2,
    ODD = 1 << 3,
    GAPPED = 1 << 4,
    STEPPED = 1 << 5,
    SHIFTED = 1 << 6,
    FLIPPED = 1 << 7,
    MIRRORED = 1 << 8,
    REVERSED = 1 << 9,
    JUNK_STRIDES = 1 << 10,
    FAR_ROWS = 1 << 11,
    MASKED = 1 << 12,
    ADDED_TO = 1 << 13,
    OMITTED = 1 << 14,
    CHANNELS_LAST = 1 << 15,
    TOKENS_OUTSIDE = 1 << 16,
    OUTLIERS = 1 << 17,
    COMMON = 1 << 18,
    PEAKED = 1 << 19,
    OPAQUE = 1 << 20, /* an output whose contents are the library's business */
};

/* An exact value, and how far from it a correct implementation may be. */
typedef struct estimate {
    double value, error;
    /* For blend.h: the part of `error` that comes from roundings to 16 bits, and their effect to
     * first order, with those of successive stages added in quadrature. */
    double rounding, deviation;
} estimate;

/* Which axes of an operator's rows a tensor has. */
typedef enum form { PER_ELEMENT, PER_ROW, PER_COLUMN } form;

typedef struct operand {
    const char *name; /* as in the header */
    bool present, output;
    unsigned flags;
    uint64_t layout_seed; /* if not 0, it chooses the strides instead of the flags */
    bool tangled;         /* and these may make elements coincide */
    form form;
    char axes[EF_MAX_RANK + 1];
    bool axes_given;
    double amplitude, center; /* of its random values */
    struct operand *twin;     /* the tensor whose buffer this one shares */
    bool other_half;          /* it lies beside its twin, instead of being the very same view */
    int64_t halved_axis;      /* counted from 1, if a buffer of two halves belongs to this one */

    /* Images of the whole allocation, guard bands and gaps included, and the place of each element
     * in them: origin + the sum of index * layout.strides. */
    ef_tensor layout;
    int64_t origin, length;
    char *before, *after;
    estimate *expected;

    char *memory;   /* on the target */
    ef_tensor view; /* what the library is given */
} operand;

/* The bytes of one element. */
static inline int64_t size_of(const operand *tensor) { return formats[tensor->layout.dtype].size; }

int64_t element_count(const operand *tensor);
/* Where the element with this row-major index is in the images. */
int64_t place_of(const operand *tensor, int64_t index);

/* Chooses strides for the dtype and shape in `layout`, and allocates poisoned images and memory.
 * A tight tensor has no guard bands: its allocation ends with its last element. */
void create_operand(operand *tensor, bool tight);
/* Moves a tensor into the buffer of another, which grows if need be, so that its first element lies
 * about `distance` bytes after the host's. Neither may share a buffer already, or hold values. */
void move_into(operand *host, operand *guest, int64_t distance);
void destroy_operand(operand *tensor);
void randomize(operand *tensor, uint64_t seed);

void upload(const operand *tensor);
void download(const operand *tensor);
/* Takes what the target holds now as the contents before the call. */
void adopt_contents(const operand *tensor);

/* Checks each element of an output against `expected`. `context` goes into the report. */
bool check_elements(const operand *tensor, const char *context);
/* The greatest of its errors, as a multiple of that element's bound. */
double worst_error(const operand *tensor);
/* Checks that no byte has changed, but for the elements of `writers`: null, or a list that ends in
 * null. */
bool check_untouched(const operand *tensor, const operand *const *writers, const char *context);

#endif

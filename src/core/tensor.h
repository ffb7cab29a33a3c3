/* What makes a single ef_tensor well formed, whether tensors share memory, and how to name them. */
#ifndef EF_CORE_TENSOR_H
#define EF_CORE_TENSOR_H

#include "core/dtype.h"

static inline int64_t ef_magnitude(int64_t stride) { return stride < 0 ? -stride : stride; }

static inline bool ef_valid_device(ef_device device) {
    return device == EF_CPU || (device >= EF_CUDA(0) && device <= EF_CUDA(0xffff));
}

/* What is wrong with a tensor's description, as words to follow its name, or null. A tensor that
 * passes can be indexed, and its bytes counted, without overflow. Its data is not looked at. */
const char *ef_tensor_fault(const ef_tensor *tensor);

/* The rest take tensors that have passed. */

bool ef_is_empty(const ef_tensor *tensor);
bool ef_same_shape(const ef_tensor *a, const ef_tensor *b);
bool ef_same_view(const ef_tensor *a, const ef_tensor *b);

/* The bytes from the lowest to the highest that a non-empty tensor covers, both included. */
typedef struct ef_span {
    uintptr_t first, last;
} ef_span;
ef_span ef_span_of(const ef_tensor *tensor);

/* These two take non-empty tensors, and answer true where a bounded search proves nothing. */
bool ef_may_overlap(const ef_tensor *a, const ef_tensor *b);
bool ef_may_overlap_itself(const ef_tensor *tensor);

/* "[2, 3]", by value so that it can be formatted in place: ef_shape_text(...).text. */
typedef struct ef_text {
    char text[EF_MAX_RANK * 22 + 4];
} ef_text;
ef_text ef_shape_text(int64_t rank, const int64_t *shape);
ef_text ef_shape_of(const ef_tensor *tensor);

ef_text ef_device_text(ef_device device);

#endif

/* Descriptions of tensors for the TMA, which moves them in swizzled boxes that are 128 bytes wide.
 */
#ifndef EF_CUDA_RUNTIME_TENSOR_MAP_H
#define EF_CUDA_RUNTIME_TENSOR_MAP_H

#include "cuda/runtime/driver.h"

enum { EF_MAP_OUTER_AXES = 3 };

typedef struct ef_map_axis {
    int64_t extent, stride; /* in elements; the stride means nothing for an extent of 1 */
    int64_t box;
} ef_map_axis;

typedef struct ef_mapped_tensor {
    void *data;
    ef_dtype dtype;                       /* 16-bit, or bool */
    int64_t columns;                      /* the dense axis */
    ef_map_axis outer[EF_MAP_OUTER_AXES]; /* from the innermost; a box of 0 ends them */
    int32_t plain_width; /* if not 0, its boxes have this many columns and are not swizzled */
    bool reads_ahead;    /* a miss in L2 fetches 256 bytes, not 128 */
} ef_mapped_tensor;

/* Does nothing unless the call is running. */
void ef_encode_tensor_map(ef_call *call, CUtensorMap *map, const ef_mapped_tensor *tensor);

#endif

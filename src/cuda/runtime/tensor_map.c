#include "cuda/runtime/tensor_map.h"

void ef_encode_tensor_map(ef_call *call, CUtensorMap *map, const ef_mapped_tensor *tensor) {
    enum { BOX_BYTES = 128, LEAST_STRIDE = 16, MOST_AXES = 1 + EF_MAP_OUTER_AXES };
    if (!ef_running(call)) return;
    const cuuint32_t size = tensor->dtype == EF_BOOL ? 1 : 2, unit_steps[MOST_AXES] = {1, 1, 1, 1};
    cuuint64_t extents[MOST_AXES] = {(cuuint64_t)tensor->columns}, strides[EF_MAP_OUTER_AXES] = {0};
    cuuint32_t box[MOST_AXES] = {tensor->plain_width ? (cuuint32_t)tensor->plain_width
                                                     : BOX_BYTES / size},
               rank = 1;
    for (; rank < MOST_AXES && tensor->outer[rank - 1].box > 0; rank++) {
        const ef_map_axis axis = tensor->outer[rank - 1];
        extents[rank] = (cuuint64_t)axis.extent;
        box[rank] = (cuuint32_t)axis.box;
        /* An axis of extent 1 needs a valid stride all the same. */
        strides[rank - 1] = axis.extent > 1 ? (cuuint64_t)axis.stride * size : LEAST_STRIDE;
    }
    const CUresult result = ef_driver.cuTensorMapEncodeTiled(
        map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
        tensor->data, extents, strides, box, unit_steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        tensor->plain_width ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
        tensor->reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                            : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    ef_cuda_check(call, result, "describing a tensor to the TMA");
}

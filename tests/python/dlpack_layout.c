/* Prints what the extension relies on in the DLPack header that HEADER names. */
#include <stddef.h>
#include <stdio.h>

#include HEADER

#define SHOW(value) printf("%s %ld\n", #value, (long)(value))
#define FIELD(type, field) (SHOW(offsetof(type, field)), SHOW(sizeof(((type *)0)->field)))

int main(void) {
    SHOW(DLPACK_MAJOR_VERSION);
    SHOW(kDLCPU), SHOW(kDLCUDA), SHOW(kDLCUDAHost), SHOW(kDLCUDAManaged);
    SHOW(kDLInt), SHOW(kDLUInt), SHOW(kDLFloat), SHOW(kDLBfloat), SHOW(kDLComplex), SHOW(kDLBool);
    SHOW(DLPACK_FLAG_BITMASK_READ_ONLY), SHOW(DLPACK_FLAG_BITMASK_IS_COPIED);

    FIELD(DLTensor, data);
    FIELD(DLTensor, device.device_type);
    FIELD(DLTensor, device.device_id);
    FIELD(DLTensor, ndim);
    FIELD(DLTensor, dtype.code);
    FIELD(DLTensor, dtype.bits);
    FIELD(DLTensor, dtype.lanes);
    FIELD(DLTensor, shape);
    FIELD(DLTensor, strides);
    FIELD(DLTensor, byte_offset);
    FIELD(DLManagedTensor, dl_tensor);
    FIELD(DLManagedTensorVersioned, version.major);
    FIELD(DLManagedTensorVersioned, deleter);
    FIELD(DLManagedTensorVersioned, flags);
    FIELD(DLManagedTensorVersioned, dl_tensor);
    FIELD(DLPackExchangeAPI, header.version.major);
    FIELD(DLPackExchangeAPI, header.prev_api);
    FIELD(DLPackExchangeAPI, managed_tensor_from_py_object_no_sync);
    FIELD(DLPackExchangeAPI, dltensor_from_py_object_no_sync);
    FIELD(DLPackExchangeAPI, current_work_stream);
    return 0;
}

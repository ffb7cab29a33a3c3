/* Calls from C in a loop, so that overheads.py can time them without the interpreter's share. */
#include "epifuse.h"

EF_API ef_status repeat_linear(void *x_data, void *weight_data, void *bias_data, void *y_data,
                               ef_dtype dtype, ef_device device, int m, int n, int k, int calls);

ef_status repeat_linear(void *x_data, void *weight_data, void *bias_data, void *y_data,
                        ef_dtype dtype, ef_device device, int m, int n, int k, int calls) {
    const ef_tensor x = EF_TENSOR(x_data, dtype, device, m, k);
    const ef_tensor weight = EF_TENSOR(weight_data, dtype, device, n, k);
    const ef_tensor bias = EF_TENSOR(bias_data, dtype, device, n);
    const ef_tensor y = EF_TENSOR(y_data, dtype, device, m, n);
    ef_status status = EF_OK;
    for (int call = 0; call < calls && status == EF_OK; call++)
        status = ef_linear(
            EF_ARGS(ef_linear_args, .x = &x, .weight = &weight, .bias = &bias, .y = &y), NULL);
    return status;
}

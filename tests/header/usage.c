/* Every macro of the header, in a program that is both C11 and C++20. */
#include "epifuse.h"

int main(void) {
    float x_data[] = {1, 2};
    float weight_data[] = {3, 4};
    float y_data[] = {0};
    float dx_data[] = {0, 0};
    float dweight_data[] = {1, 1};
    const int64_t depth = 2;
    const ef_tensor x = EF_TENSOR(x_data, EF_F32, EF_CPU, 1, depth);
    const ef_tensor weight = EF_TENSOR(weight_data, EF_F32, EF_CPU, 1, depth);
    const ef_tensor y = EF_TENSOR(y_data, EF_F32, EF_CPU, 1, 1);
    const ef_tensor dx = EF_TENSOR(dx_data, EF_F32, EF_CPU, 1, depth);
    const ef_tensor dweight = EF_TENSOR(dweight_data, EF_F32, EF_CPU, 1, depth);

    if (ef_linear(
            EF_ARGS(ef_linear_args, .x = &x, .weight = &weight, .y = &y, .scale = EF_NUMBER(2)),
            EF_ARGS(ef_exec, .threads = 1)) != EF_OK ||
        ef_linear_backward(EF_ARGS(ef_linear_backward_args, .x = &x, .weight = &weight, .dy = &y,
                                   .dx = EF_OVERWRITE(&dx), .dweight = EF_ADD_TO(&dweight)),
                           NULL) != EF_OK)
        return 1;
    const ef_integer axis = EF_INTEGER(0);
    return !(axis.given && y_data[0] == 22 && dx_data[1] == 88 && dweight_data[1] == 45 &&
             EF_CUDA(0) != EF_CPU);
}

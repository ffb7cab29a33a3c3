/* Computes a softmax, and prints the library's version. */
#include <epifuse.h>
#include <stdio.h>

/* The name of a function inside the library, which a program is free to use too. */
int ef_take = 2;

int main(void) {
    float x_data[] = {3, 3}, y_data[2];
    const ef_tensor x = EF_TENSOR(x_data, EF_F32, EF_CPU, ef_take);
    const ef_tensor y = EF_TENSOR(y_data, EF_F32, EF_CPU, ef_take);
    if (ef_softmax(EF_ARGS(ef_softmax_args, .x = &x, .y = &y), NULL) != EF_OK) {
        (void)fprintf(stderr, "%s\n", ef_last_error());
        return 1;
    }
    printf("%s: %g %g\n", ef_version(), y_data[0], y_data[1]);
    return 0;
}

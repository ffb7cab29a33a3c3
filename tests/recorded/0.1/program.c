/* A program of version 0.1: views, a query, a workspace, each family of operators, and an error. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <epifuse.h>

#define EXPECT(condition) expect(condition, __LINE__)

static void expect(int condition, int line) {
    if (condition) return;
    printf("line %d: %s\n", line, ef_last_error());
    exit(EXIT_FAILURE);
}

static int near(double got, double want) { return fabs(got - want) < 1e-5; }

/* x is (1, 2), and the weight gives it the logits (1, 2). */
static float x_data[] = {1, 2}, weight_data[] = {1, 0, 0, 1}, y_data[2], dx_data[2];

static void linear_and_loss(void) {
    const ef_tensor x = EF_TENSOR(x_data, EF_F32, EF_CPU, 1, 2);
    const ef_tensor weight = EF_TENSOR(weight_data, EF_F32, EF_CPU, 2, 2);
    const ef_tensor y = EF_TENSOR(y_data, EF_F32, EF_CPU, 1, 2);
    const ef_tensor dx = EF_TENSOR(dx_data, EF_F32, EF_CPU, 1, 2);
    const double p = 1 / (1 + exp(1));

    EXPECT(!ef_linear(EF_ARGS(ef_linear_args, .x = &x, .weight = &weight, .d0 = &x, .y = &y,
                              .scale = EF_NUMBER(2), .d0_combine = EF_COMBINE_MULTIPLY),
                      NULL));
    EXPECT(y_data[0] == 2 && y_data[1] == 8);
    EXPECT(!ef_linear_softmax(EF_ARGS(ef_linear_softmax_args, .x = &x, .weight = &weight, .y = &y),
                              NULL));
    EXPECT(near(y_data[0], p));
    EXPECT(!ef_softmax(EF_ARGS(ef_softmax_args, .x = &x, .y = &y, .axis = EF_INTEGER(0)), NULL));
    EXPECT(near(y_data[0], 1) && near(y_data[1], 1));

    int32_t label = 0;
    float loss_value = 0;
    const ef_tensor target = EF_TENSOR(&label, EF_I32, EF_CPU, 1);
    const ef_tensor loss = ef_dense(&loss_value, EF_F32, EF_CPU, 0, NULL);
    const ef_linear_cross_entropy_args head = {.size = sizeof head,
                                               .x = &x,
                                               .weight = &weight,
                                               .target = &target,
                                               .loss = &loss,
                                               .dx = EF_OVERWRITE(&dx)};
    ef_query query = {.size = sizeof query};
    EXPECT(!ef_linear_cross_entropy(&head, EF_ARGS(ef_exec, .query = &query)));
    void *workspace = malloc(query.workspace_size + 1);
    EXPECT(!ef_linear_cross_entropy(
        &head, EF_ARGS(ef_exec, .workspace = workspace, .workspace_size = query.workspace_size)));
    free(workspace);
    EXPECT(near(loss_value, -log(p)) && near(dx_data[0], p - 1));

    EXPECT(!ef_linear_backward(
        EF_ARGS(ef_linear_backward_args, .weight = &weight, .dy = &x, .dx = EF_ADD_TO(&dx)), NULL));
    EXPECT(near(dx_data[0], p));
    EXPECT(ef_linear(EF_ARGS(ef_linear_args, .x = &x, .y = &y), NULL) == EF_INVALID_ARGUMENT);
    EXPECT(strstr(ef_last_error(), "weight") != NULL);
}

static void gate_and_attention(void) {
    const ef_tensor x = EF_TENSOR(x_data, EF_F32, EF_CPU, 2);
    const ef_tensor gated = EF_TENSOR(y_data, EF_F32, EF_CPU, 1);
    ef_tensor halves[2];
    EXPECT(!ef_chunk(&x, -1, 2, halves));
    EXPECT(!ef_glu(EF_ARGS(ef_glu_args, .value = &halves[0], .gate = &halves[1],
                           .activation = EF_SIGMOID, .y = &gated),
                   NULL));
    EXPECT(near(y_data[0], 1 / (1 + exp(-2))));

    const ef_tensor tokens = EF_TENSOR(x_data, EF_F32, EF_CPU, 1, 1, 2, 1);
    const ef_tensor y = EF_TENSOR(y_data, EF_F32, EF_CPU, 1, 1, 2, 1);
    EXPECT(!ef_attention(EF_ARGS(ef_attention_args, .q = &tokens, .k = &tokens, .v = &tokens,
                                 .y = &y, .scale = EF_NUMBER(0), .causal_offset = EF_INTEGER(0)),
                         NULL));
    EXPECT(near(y_data[0], 1) && near(y_data[1], 1.5));
}

int main(void) {
    ef_device_info info = {.size = sizeof info};
    EXPECT(!ef_describe_device(EF_CPU, &info) && info.processors > 0);
    linear_and_loss();
    gate_and_attention();
    puts("ok");
    return EXIT_SUCCESS;
}

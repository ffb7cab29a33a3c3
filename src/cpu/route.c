/* Sorts the pairs of tokens and experts by counting. */
#include "cpu/primitives.h"
#include "cpu/scalar.h"

static void clear_weights(const ef_routing *routing) {
    const ef_matrix weights = routing->row_weights;
    if (ef_present(weights))
        memset(weights.data, 0, (size_t)(routing->rows * ef_element_size(weights.dtype)));
}

static void copy_weight(const ef_routing *routing, int64_t token, int64_t choice, int64_t row) {
    const void *source = ef_element(&routing->weights, 0, token, choice);
    void *target = ef_element(&routing->row_weights, 0, row, 0);
    if (routing->weights.dtype == EF_F64)
        *(double *)target = *(const double *)source;
    else
        *(float *)target = ef_get(source, routing->weights.dtype, 0);
}

/* The operator has refused negative indices. */
void ef_cpu_route(ef_call *call, const ef_routing *routing) {
    ef_name_kernel(call, "route");
    if (!ef_running(call)) return;
    const ef_groups groups = routing->groups;
    memset(groups.ends, 0, (size_t)groups.count * sizeof *groups.ends);
    for (int64_t token = 0; token < routing->tokens; token++)
        for (int64_t choice = 0; choice < routing->choices; choice++) {
            const int64_t expert = ef_expert_at(&routing->indices, token, choice);
            if (expert < groups.count) groups.ends[expert]++;
        }

    /* Each group's end moves on from its start as its pairs arrive. */
    groups.starts[0] = 0;
    for (int64_t expert = 0; expert < groups.count; expert++) {
        groups.starts[expert + 1] = groups.starts[expert] + groups.ends[expert];
        groups.ends[expert] = groups.starts[expert];
    }
    for (int64_t row = groups.starts[groups.count]; row < routing->rows; row++)
        routing->row_tokens[row] = -1;
    clear_weights(routing);
    int32_t *pair_row = routing->pair_rows;
    for (int64_t token = 0; token < routing->tokens; token++)
        for (int64_t choice = 0; choice < routing->choices; choice++) {
            const int64_t expert = ef_expert_at(&routing->indices, token, choice);
            const int32_t row = *pair_row++ =
                expert < groups.count ? groups.ends[expert]++ : EF_NO_ROW;
            if (row == EF_NO_ROW) continue;
            routing->row_tokens[row] = (int32_t)token;
            if (ef_present(routing->row_weights)) copy_weight(routing, token, choice, row);
        }
}

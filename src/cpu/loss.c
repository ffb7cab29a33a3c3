/* The parts of the losses that are the same for every instruction set. */
#define EF_REAL_F64
#include <inttypes.h>

#include "cpu/primitives.h"
#include "cpu/scalar.h"
#include "math/loss_formula.h"

void ef_cpu_survey_labels(ef_call *call, const ef_label_survey *survey) {
    if (!ef_running(call)) return;
    const ef_tokens *tokens = &survey->tokens;
    /* The outputs of ignored tokens must wait until all labels have passed. */
    for (int64_t batch = 0; batch < survey->batch; batch++)
        for (int64_t row = 0; row < survey->rows; row++) {
            const ef_token token = ef_token_at(tokens, batch, row);
            ef_weigh_token(survey, &token);
            if (!token.counted || ef_has_class(&tokens->rule, &token)) continue;
            ef_fail(call, EF_INVALID_ARGUMENT,
                    "target has the label %" PRId64 ", which is out of range for %" PRId64
                    " classes",
                    token.label, tokens->rule.class_count);
            return;
        }
    if (!survey->order) return;

    int32_t count = 0;
    long double weight = 0;
    for (int32_t row = 0; row < survey->rows; row++) {
        const ef_token token = ef_token_at(tokens, 0, row);
        survey->order[row] = -1;
        if (token.counted) {
            survey->order[count++] = row;
            weight += ef_class_weight(&tokens->rule, token.label);
        } else {
            ef_write_ignored(tokens, &token);
        }
    }
    *survey->live = count;
    if (ef_present(survey->total_weight))
        ef_put(survey->total_weight.data, survey->total_weight.dtype, 0, (double)weight);
}

void ef_cpu_sum_losses(ef_call *call, const ef_loss_sum *sum) {
    if (!ef_running(call)) return;
    long double total = 0;
    for (int64_t i = 0; i < sum->count; i++) total += ef_real_at(&sum->terms, i);
    const bool is_empty = ef_present(sum->weight) && ef_real_at(&sum->weight, 0) == 0;
    ef_put(sum->loss.data, sum->loss.dtype, 0, is_empty ? NAN : (double)total);
}

/* The parts of the losses that are the same for every instruction set: labels, and f64. */
#define EF_REAL_F64
#include <inttypes.h>

#include "cpu/f64.h"
#include "cpu/parallel.h"
#include "cpu/primitives.h"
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
    accumulator weight = {0};
    for (int32_t row = 0; row < survey->rows; row++) {
        const ef_token token = ef_token_at(tokens, 0, row);
        survey->order[row] = -1;
        if (token.counted) {
            survey->order[count++] = row;
            accumulate(&weight, ef_class_weight(&tokens->rule, token.label));
        } else {
            ef_write_ignored(tokens, &token);
        }
    }
    *survey->live = count;
    put(survey->total_weight, (position){0}, result_of(weight));
}

void ef_cpu_sum_losses(ef_call *call, const ef_loss_sum *sum) {
    if (!ef_running(call)) return;
    const position first = {0};
    accumulator total = {0};
    for (position at = first; at.column < sum->count; at.column++)
        accumulate(&total, get(sum->terms, at));
    const bool is_empty = ef_present(sum->weight) && get(sum->weight, first) == 0;
    put(sum->loss, first, is_empty ? NAN : result_of(total));
}

void ef_cpu_move_rows_f64(ef_call *call, const ef_row_move *move) {
    for (int64_t i = 0; ef_running(call) && i < move->rows; i++) {
        const int64_t token = move->order[i];
        if (token < 0 && move->scatters) continue;
        const double factor = token >= 0 ? ef_row_scale(move, i) * ef_token_scale(move, i) : 0;
        const bool reads = token >= 0 && ef_present(move->source);
        for (int64_t column = 0; column < move->columns; column++) {
            const position from = {0, move->scatters ? i : token, column},
                           to = {0, move->scatters ? token : i, column};
            deposit(move->destination, move->add, to,
                    reads ? get(move->source, from) * factor : factor);
        }
    }
}

static double score_at(const ef_loss_rows *rows, position at) {
    const ef_loss_rule *rule = &rows->tokens.rule;
    const double logit = get(rows->logits, at) + get(rows->bias, at);
    return (rule->capped ? tanh(logit * rule->inner_scale) : logit) * rule->outer_scale;
}

static double weight_at(const ef_loss_rows *rows, position at) {
    return ef_class_weight(&rows->tokens.rule, rows->first_class + at.column);
}

static ef_normalizer summarize(const ef_loss_rows *rows, position row, const ef_token *token) {
    ef_scores scores = {.maximum = -INFINITY};
    for (position at = row; at.column < rows->extents.columns; at.column++) {
        const double score = score_at(rows, at);
        if (score > scores.maximum) scores = (ef_scores){.maximum = score, .best = at.column};
    }
    accumulator sum = {0}, moment = {0}, score_sum = {0};
    for (position at = row; at.column < rows->extents.columns; at.column++) {
        const double score = score_at(rows, at), below = score - ef_shift_for(scores.maximum);
        const double term = exponential(below);
        accumulate(&sum, term);
        accumulate(&moment, term * fmax(below, EF_NEGLIGIBLE));
        accumulate(&score_sum, weight_at(rows, at) * score);
    }
    scores.sum = result_of(sum);
    scores.moment = result_of(moment);
    scores.score_sum = result_of(score_sum);

    const ef_normalizer normalizer = ef_normalizer_of(&scores);
    row.column = ef_target_column(rows, token);
    ef_write_outputs(rows, token, &scores, normalizer, row.column < 0 ? 0 : score_at(rows, row));
    return normalizer;
}

static void differentiate(const ef_loss_rows *rows, position row, const ef_token *token,
                          ef_normalizer normalizer) {
    const ef_coefficients terms = ef_start_gradient(rows, row.row, token, normalizer, true);
    const int64_t target = ef_target_column(rows, token);
    for (position at = row; at.column < rows->extents.columns; at.column++) {
        double gradient = 0;
        if (token->counted) {
            const double score = score_at(rows, at), below = (score - terms.lse) - terms.remainder;
            gradient = ef_gradient_of(&terms, below, exponential(below), weight_at(rows, at),
                                      at.column == target) *
                       ef_cap_slope(score, ef_inverse_cap(&rows->tokens.rule));
        }
        deposit(rows->dlogits, rows->add, at, gradient);
    }
}

static void work(const void *context, ef_worker *worker) {
    const ef_loss_rows *rows = context;
    while (ef_next_item(worker)) {
        const position row = {worker->item / rows->extents.rows, worker->item % rows->extents.rows,
                              0};
        const ef_token token = ef_token_of_row(rows, row.batch, row.row);
        ef_normalizer normalizer = ef_begin_token(rows, &token, true);
        if (!rows->lse_is_given && token.counted) normalizer = summarize(rows, row, &token);
        if (ef_present(rows->dlogits)) differentiate(rows, row, &token, normalizer);
    }
}

void ef_cpu_cross_entropy_f64(ef_call *call, const ef_loss_rows *rows) {
    enum { CYCLES_PER_ELEMENT = 64 };
    ef_name_kernel(call, "cross_entropy_f64");
    ef_run_items(call, ef_times(ef_count_elements(rows->extents), CYCLES_PER_ELEMENT),
                 rows->extents.batch * rows->extents.rows, work, rows);
}

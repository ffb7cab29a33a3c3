/* The stages of attention's general path, a row at a time. See math/row_view.h. */
#ifndef EF_MATH_ATTENTION_ROWS_H
#define EF_MATH_ATTENTION_ROWS_H

#include "math/row_view.h"

EF_ROW_FUNCTION ef_dtype arithmetic_of(const ef_attention_stage *stage) {
    return ef_attention_arithmetic(&stage->gradient.forward);
}

/* exp(score - lse), for an lse that is not -inf. */
EF_ROW_FUNCTION real probability_of(const ef_attention_stage *stage, real score, real lse,
                                    real remainder) {
    return isinf(lse) ? NAN : exp_in(arithmetic_of(stage), (score - lse) - remainder);
}

/* ---- Whole tensors --------------------------------------------------------------------------- */

EF_ROW_FUNCTION void assign_row(const ef_attention_stage *stage, int64_t index) {
    const row_place place = place_of_row(index, stage->heads, stage->height);
    const row_view target = tensor_row(&stage->tensor, place);
    const row_view source = tensor_row(&stage->source, place);
    for (int64_t j = lane(); j < stage->columns; j += LANES)
        update_at(target, j, stage->add, source.dtype ? read_at(source, j) : (real)stage->number);
}

/* Sequences of a packed batch follow each other without gaps. */
EF_ROW_FUNCTION bool is_in_a_sequence(const ef_attention_problem *problem, int64_t query) {
    return !problem->query_starts.dtype ||
           (ef_integer_at(problem->query_starts, 0) <= query &&
            query < ef_integer_at(problem->query_starts, problem->sequences));
}

EF_ROW_FUNCTION void find_row_terms(const ef_attention_stage *stage, int64_t index) {
    const ef_attention_gradient *gradient = &stage->gradient;
    const ef_attention_problem *problem = &gradient->forward;
    const row_place place = place_of_row(index, problem->heads, problem->queries);
    const real term = dot_rows(tensor_row(&gradient->dy, place), tensor_row(&problem->y, place),
                               problem->value_head_dim) -
                      read_at(tensor_row(&gradient->dlse, place), 0);
    if (lane() != 0) return;
    write_at(tensor_row(&stage->row_terms, place), 0, term);
    if (!stage->sink_terms.dtype) return;

    const real lse = read_at(tensor_row(&problem->lse, place), 0);
    const real weight = probability_of(stage, read_at(tensor_row(&problem->sinks, place), 0), lse,
                                       read_at(tensor_row(&problem->lse_remainder, place), 0));
    const bool counts = is_in_a_sequence(problem, place.row) && lse != -INFINITY;
    write_at(tensor_row(&stage->sink_terms, place), 0, counts ? -weight * term : 0);
}

/* The largest comes first, and equal ones keep their order. */
EF_ROW_FUNCTION void rank_sequence(const ef_attention_stage *stage, int64_t index) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const int64_t own = ef_sequence_size(problem, index);
    real ahead = 0;
    for (int64_t other = lane(); other < problem->sequences; other += LANES)
        if (ef_sequence_size(problem, other) + (other < index) > own) ahead += 1;
    ahead = sum_over_lanes(ahead);
    if (lane() == 0) stage->box.ranking[(int64_t)ahead] = (int32_t)index;
}

/* ---- Rows of a box --------------------------------------------------------------------------- */

EF_ROW_FUNCTION row_view box_row(const ef_matrix *matrix, int64_t index) {
    const row_view row = {matrix->data, index * matrix->row_stride, 1, matrix->dtype};
    return row;
}

/* What a row of a box stands for. */
typedef struct box_place {
    bool exists;
    int64_t sequence_index;
    ef_sequence sequence;
    int64_t position;  /* of the row's query or key in the sequence */
    int64_t first_key; /* the same for the box's first key */
    row_place place;   /* in the tensors */
} box_place;

/* `local` counts sequences, heads and rows from the box's corner. */
EF_ROW_FUNCTION box_place locate(const ef_attention_stage *stage, row_place local, bool is_key) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const ef_score_box *box = &stage->box;
    box_place at;
    const int64_t rank = box->first_rank + local.batch;
    at.exists = rank < box->end_rank;
    at.sequence_index = !at.exists ? 0 : box->ranking ? box->ranking[rank] : rank;
    at.sequence = ef_sequence_at(problem, at.sequence_index);
    at.first_key = box->key_offset + ef_visible_keys(problem, &at.sequence, box->first_query,
                                                     box->first_query + box->queries)
                                         .first;
    at.place.batch = at.sequence.batch;
    if (is_key) {
        at.position = at.first_key + local.row;
        at.place.head = box->first_key_head + local.head;
        at.place.row = at.sequence.first_key + at.position;
        at.exists &= at.place.head < problem->key_heads && at.position < at.sequence.keys;
    } else {
        at.position = box->first_query + local.row;
        at.place.head = box->first_key_head * ef_group_size(problem) + local.head;
        at.place.row = at.sequence.first_query + at.position;
        at.exists &= at.place.head < problem->heads && at.position < at.sequence.queries;
    }
    return at;
}

EF_ROW_FUNCTION int64_t query_heads_of(const ef_attention_stage *stage) {
    return stage->box.key_heads * ef_group_size(&stage->gradient.forward);
}

EF_ROW_FUNCTION box_place locate_query(const ef_attention_stage *stage, int64_t index) {
    return locate(stage, place_of_row(index, query_heads_of(stage), stage->box.queries), false);
}

EF_ROW_FUNCTION box_place locate_key(const ef_attention_stage *stage, int64_t index) {
    return locate(stage, place_of_row(index, stage->box.key_heads, stage->box.keys), true);
}

/* In a backward, a query that saw no key is treated as absent, so even its NaNs add nothing. */
EF_ROW_FUNCTION box_place locate_live_query(const ef_attention_stage *stage, int64_t index) {
    box_place at = locate_query(stage, index);
    if (at.exists && stage->gradient.dy.dtype)
        at.exists = read_at(tensor_row(&stage->gradient.forward.lse, at.place), 0) != -INFINITY;
    return at;
}

EF_ROW_FUNCTION void gather_row(const ef_attention_stage *stage, int64_t index, box_place at) {
    const row_view source = tensor_row(&stage->tensor, at.place);
    const row_view target = box_row(&stage->matrix, index);
    for (int64_t j = lane(); j < stage->columns; j += LANES)
        write_at(target, j, at.exists ? read_at(source, j) : 0);
}

EF_ROW_FUNCTION void scatter_row(const ef_attention_stage *stage, int64_t index, box_place at) {
    if (!at.exists) return;
    const row_view source = box_row(&stage->matrix, index);
    const row_view target = tensor_row(&stage->tensor, at.place);
    for (int64_t j = lane(); j < stage->columns; j += LANES)
        update_at(target, j, true, (real)stage->number * read_at(source, j));
}

/* One thread or warp takes all the rows that may share a row of dbias, in turn, and a lane always
 * takes the same columns of dbias. So no two threads meet, and the order of the additions is fixed.
 */
EF_ROW_FUNCTION void scatter_bias_rows(const ef_attention_stage *stage, int64_t index) {
    const ef_heads *dbias = &stage->tensor;
    const int64_t heads = query_heads_of(stage),
                  height = dbias->row_stride ? stage->box.queries : 1;
    const int64_t shared_heads = dbias->head_stride ? 1 : heads;
    const int64_t shared_sequences = dbias->batch_stride ? 1 : stage->box.sequences;
    const row_place first = place_of_row(index, heads / shared_heads, height);
    for (int64_t turn = 0; turn < shared_sequences * shared_heads; turn++) {
        const row_place local = {first.batch + turn / shared_heads,
                                 first.head + turn % shared_heads, first.row};
        const box_place at = locate(stage, local, false);
        if (!at.exists) continue;
        const row_view target = tensor_row(dbias, at.place);
        const row_view source =
            box_row(&stage->matrix, (local.batch * heads + local.head) * height + local.row);
        const int64_t start = target.stride ? at.sequence.first_key + at.first_key : 0;
        const int64_t count = ef_confine(at.sequence.keys - at.first_key, 0, stage->columns);
        for (int64_t j = (lane() - start) & (LANES - 1); j < count; j += LANES)
            update_at(target, start + j, true, read_at(source, j));
    }
}

/* ---- Scores ---------------------------------------------------------------------------------- */

/* What turns a query's products into scores and weights. Columns count from the box's first key. */
typedef struct score_rules {
    const ef_attention_problem *problem;
    int64_t query, first_key;
    ef_range visible; /* columns */
    row_view bias, mask;
    uint64_t stream;
} score_rules;

EF_ROW_FUNCTION score_rules rules_for(const ef_attention_stage *stage, const box_place *at) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const ef_range keys = ef_visible_keys(problem, &at->sequence, at->position, at->position + 1);
    score_rules rules = {problem,
                         at->position,
                         at->first_key,
                         {keys.first - at->first_key, at->exists ? keys.end - at->first_key : 0},
                         tensor_row(&problem->bias, at->place),
                         tensor_row(&problem->mask, at->place),
                         0};
    rules.bias.start += (at->sequence.first_key + at->first_key) * rules.bias.stride;
    rules.mask.start += (at->sequence.first_key + at->first_key) * rules.mask.stride;
    if (problem->dropout_state.dtype)
        rules.stream = ef_dropout_stream(problem, at->sequence_index, at->place.head);
    return rules;
}

EF_ROW_FUNCTION bool is_visible(const score_rules *rules, int64_t column) {
    return column >= rules->visible.first && column < rules->visible.end &&
           (!rules->mask.dtype ||
            rules->mask.data[rules->mask.start + column * rules->mask.stride]);
}

EF_ROW_FUNCTION bool is_kept(const score_rules *rules, int64_t column) {
    const int64_t key = rules->first_key + column;
    return !rules->problem->dropout_state.dtype ||
           ef_dropout_keeps(ef_dropout_draw(rules->stream, rules->query, key), rules->query, key,
                            rules->problem->dropout_threshold);
}

/* A score, and the slope of the softcap there. Forward and backward must agree to the last bit, or
 * a large lse would not cancel. */
typedef struct capped_score {
    real value, slope;
} capped_score;

EF_ROW_FUNCTION capped_score score_at(const score_rules *rules, int64_t column, real product) {
    const ef_dtype arithmetic = ef_attention_arithmetic(rules->problem);
    const real softcap = (real)rules->problem->softcap;
    capped_score score = {settled(arithmetic, (real)rules->problem->scale * product), 1};
    if (softcap > 0) {
        const real ratio = score.value / softcap, tail = exp_in(arithmetic, -2 * fabs(ratio));
        score.value = settled(arithmetic, softcap * tanh(ratio));
        score.slope = 4 * tail / ((1 + tail) * (1 + tail));
    }
    score.value = settled(arithmetic, score.value + read_at(rules->bias, column));
    return score;
}

EF_ROW_FUNCTION void update_softmax(const ef_attention_stage *stage, int64_t index) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const box_place at = locate_query(stage, index);
    const score_rules rules = rules_for(stage, &at);
    const row_view scores = box_row(&stage->scores, index), sums = box_row(&stage->sums, index);
    const row_view weights = box_row(&stage->weights, index);
    const row_view statistics = box_row(&stage->statistics, index);

    const bool continues = stage->box.key_offset > 0;
    real earlier = continues ? read_at(statistics, 0) : -INFINITY;
    if (!continues && at.exists && problem->sinks.dtype)
        earlier = read_at(tensor_row(&problem->sinks, at.place), 0);
    real maximum = earlier;
    for (int64_t j = lane(); j < stage->box.keys; j += LANES) {
        const real score =
            is_visible(&rules, j) ? score_at(&rules, j, read_at(scores, j)).value : -INFINITY;
        write_at(scores, j, score);
        maximum = maximum_or_nan(maximum, score);
    }
    maximum = maximum_over_lanes(maximum);

    const real shift = maximum == -INFINITY ? 0 : maximum;
    const real factor = exp_in(arithmetic_of(stage), earlier - shift);
    real total = 0;
    for (int64_t j = lane(); j < stage->box.keys; j += LANES) {
        const real weight = exp_in(arithmetic_of(stage), read_at(scores, j) - shift);
        write_at(weights, j, is_kept(&rules, j) ? weight : 0);
        total += weight;
    }
    total = sum_over_lanes(total);
    for (int64_t j = lane(); continues && j < problem->value_head_dim; j += LANES)
        write_at(sums, j, factor * read_at(sums, j));
    if (lane() != 0) return;
    write_at(statistics, 0, maximum);
    write_at(statistics, 1, factor * (continues ? read_at(statistics, 1) : 1) + total);
}

EF_ROW_FUNCTION void finish_softmax(const ef_attention_stage *stage, int64_t index) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const box_place at = locate_query(stage, index);
    if (!at.exists) return;
    const row_view statistics = box_row(&stage->statistics, index);
    const row_view sums = box_row(&stage->sums, index), y = tensor_row(&problem->y, at.place);
    const real maximum = read_at(statistics, 0), total = read_at(statistics, 1);
    const real factor = (real)problem->dropout_scale / total;
    for (int64_t j = lane(); j < problem->value_head_dim; j += LANES)
        write_at(y, j, maximum == -INFINITY ? 0 : factor * read_at(sums, j));
    write_lse(arithmetic_of(stage), tensor_row(&problem->lse, at.place),
              tensor_row(&problem->lse_remainder, at.place), maximum, total);
}

EF_ROW_FUNCTION void differentiate_scores(const ef_attention_stage *stage, int64_t index) {
    const ef_attention_problem *problem = &stage->gradient.forward;
    const box_place at = locate_live_query(stage, index);
    const score_rules rules = rules_for(stage, &at);
    const row_view scores = box_row(&stage->scores, index);
    const row_view dweights = box_row(&stage->dweights, index);
    const real lse = at.exists ? read_at(tensor_row(&problem->lse, at.place), 0) : 0;
    const real remainder =
        at.exists ? read_at(tensor_row(&problem->lse_remainder, at.place), 0) : 0;
    const real term = at.exists ? read_at(tensor_row(&stage->row_terms, at.place), 0) : 0;
    for (int64_t j = lane(); j < stage->box.keys; j += LANES) {
        real weight = 0, dscore = 0, dproduct = 0;
        if (is_visible(&rules, j)) {
            const capped_score score = score_at(&rules, j, read_at(scores, j));
            const real p = probability_of(stage, score.value, lse, remainder);
            const bool kept = is_kept(&rules, j);
            weight = kept ? p : 0;
            dscore = p * ((kept ? (real)problem->dropout_scale * read_at(dweights, j) : 0) - term);
            dproduct = dscore * score.slope;
        }
        write_at(box_row(&stage->weights, index), j, weight);
        write_at(box_row(&stage->dproducts, index), j, dproduct);
        if (stage->gradient.dbias.dtype) write_at(scores, j, dscore);
    }
}

EF_ROW_FUNCTION void run_stage_row(const ef_attention_stage *stage, int64_t index) {
    switch (stage->kind) {
    case EF_ATTENTION_ASSIGN: assign_row(stage, index); break;
    case EF_ATTENTION_ROW_TERMS: find_row_terms(stage, index); break;
    case EF_ATTENTION_RANK: rank_sequence(stage, index); break;
    case EF_ATTENTION_GATHER_QUERIES:
        gather_row(stage, index, locate_live_query(stage, index));
        break;
    case EF_ATTENTION_GATHER_KEYS: gather_row(stage, index, locate_key(stage, index)); break;
    case EF_ATTENTION_SCATTER_QUERIES:
        scatter_row(stage, index, locate_live_query(stage, index));
        break;
    case EF_ATTENTION_SCATTER_KEYS: scatter_row(stage, index, locate_key(stage, index)); break;
    case EF_ATTENTION_SCATTER_BIAS: scatter_bias_rows(stage, index); break;
    case EF_ATTENTION_SOFTMAX: update_softmax(stage, index); break;
    case EF_ATTENTION_FINISH: finish_softmax(stage, index); break;
    case EF_ATTENTION_GRADIENT: differentiate_scores(stage, index); break;
    }
}

#endif

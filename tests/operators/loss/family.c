/* ef_cross_entropy, ef_linear_cross_entropy and their backwards. Besides the header's options:
 *
 *     V=500        with class_offset, the count of all classes; N is then the shard's
 *     ignored=0.5  the share of labels that are ignore_index; a quarter by default
 *     save         in a backward, first run the forward to fill `saved` */
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

enum { CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD };

static bool is_linear(const trial *t) { return t->entry >= LINEAR_CROSS_ENTROPY; }
static bool is_shard(const trial *t) { return option(t, "class_offset").given; }
static int64_t class_count(const trial *t) { return is_shard(t) ? extent(t, 'V') : t->n; }

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[TARGET].present = true;
    operands[LOSS].present |= t->entry == CROSS_ENTROPY;
    operands[LSE].present |= is_backward(t);
    operands[ENTROPY].present |= is_backward(t) && has(t, DENTROPY);
    for (role which = LSE; which <= SCORE_SUM; which++) operands[which].output = !is_backward(t);
    if (is_linear(t)) {
        operands[X].present = operands[WEIGHT].present = true;
        default_projection(t, WEIGHT, BIAS);
    } else {
        operands[LOGITS].present = true;
        default_axes(t, LOGITS, "MN");
        widen_space(t, operands[LOGITS].axes, 0);
        choose_row_axis(t);
    }
    const char classes[] = {t->space[(int64_t)strlen(t->space) - 1 - t->axis_from_end], '\0'};
    default_axes(t, CLASS_WEIGHTS, is_shard(t) ? "V" : classes);
    default_axes(t, DIVISOR, "");
    if (t->reduction == EF_REDUCE_NONE) return;
    default_axes(t, LOSS, "");
    default_axes(t, DLOSS, "");
}

/* The first two labels that count are the last class and the first. */
static void populate(trial *t) {
    const ef_number ignore_index = option(t, "ignore_index");
    const bool fits = fabs(ignore_index.value) <= formats[t->operands[TARGET].layout.dtype].largest;
    const double ignored = ignore_index.given && fits ? number_or(option(t, "ignored"), 0.25) : 0;
    const uint64_t classes = class_count(t) ? (uint64_t)class_count(t) : 1;
    uint64_t counted = 0;
    for (int64_t i = 0; i < element_count(&t->operands[TARGET]); i++) {
        const bool is_ignored = (uniform((uint64_t)i + 1) + 1) / 2 < ignored;
        const uint64_t label = counted < 2 ? counted + classes - 1 : scramble(counted);
        set_element(t, TARGET, i, is_ignored ? ignore_index.value : (double)(label % classes));
        counted += !is_ignored;
    }
}

/* ---- Calls ----------------------------------------------------------------------------------- */

#define LOSS_FIELDS                                                                                \
    .target = view_of(t, TARGET), .class_weights = view_of(t, CLASS_WEIGHTS),                      \
    .divisor = view_of(t, DIVISOR), .lse = view_of(t, LSE),                                        \
    .lse_remainder = view_of(t, LSE_REMAINDER), .dloss = view_of(t, DLOSS),                        \
    .ignore_index = integer_option(t, "ignore_index"), .softcap = option(t, "softcap"),            \
    .temperature = option(t, "temperature"), .z_loss = option(t, "z_loss").value,                  \
    .label_smoothing = option(t, "label_smoothing").value, .reduction = t->reduction
#define LOGITS_FIELDS                                                                              \
    .logits = view_of(t, LOGITS), .dlogits = gradient_of(t, DLOGITS),                              \
    .axis = integer_option(t, "axis")
#define LINEAR_FIELDS                                                                              \
    .x = view_of(t, X), .weight = view_of(t, WEIGHT), .bias = view_of(t, BIAS),                    \
    .entropy = view_of(t, ENTROPY), .dlse = view_of(t, DLSE), .dentropy = view_of(t, DENTROPY),    \
    .dx = gradient_of(t, DX), .dweight = gradient_of(t, DWEIGHT), .dbias = gradient_of(t, DBIAS),  \
    .saved = saved_buffer(t), .saved_size = (size_t)t->saved_bytes,                                \
    .class_offset = integer_option(t, "class_offset").value,                                       \
    .class_count = is_shard(t) ? class_count(t) : 0

/* Not its view's data, which a query without data clears. */
static void *saved_buffer(const trial *t) {
    return has(t, SAVED) ? t->operands[SAVED].memory + t->operands[SAVED].origin : NULL;
}

static void fill(const trial *t, arguments *args) {
    switch (t->entry) {
    case CROSS_ENTROPY:
        set_arguments(args, EF_ARGS(ef_cross_entropy_args, LOSS_FIELDS, LOGITS_FIELDS,
                                    .loss = view_of(t, LOSS)));
        break;
    case CROSS_ENTROPY_BACKWARD:
        set_arguments(args, EF_ARGS(ef_cross_entropy_backward_args, LOSS_FIELDS, LOGITS_FIELDS,
                                    .dlse = view_of(t, DLSE)));
        break;
    case LINEAR_CROSS_ENTROPY:
        set_arguments(args, EF_ARGS(ef_linear_cross_entropy_args, LOSS_FIELDS, LINEAR_FIELDS,
                                    .loss = view_of(t, LOSS), .prediction = view_of(t, PREDICTION),
                                    .top_score = view_of(t, TOP_SCORE),
                                    .target_score = view_of(t, TARGET_SCORE),
                                    .score_sum = view_of(t, SCORE_SUM),
                                    .save = (int32_t)option(t, "save").given));
        break;
    default:
        set_arguments(args,
                      EF_ARGS(ef_linear_cross_entropy_backward_args, LOSS_FIELDS, LINEAR_FIELDS));
    }
}

static ef_path promised_path(const trial *t) {
    return is_linear(t) ? fused_product_path(t, (role[]){X, WEIGHT, ROLES}) : 0;
}

/* The forward that goes before this backward. It has no gradients, and writes the lse and the
 * entropy over those of the backward. */
static trial forward_before(const trial *t) {
    trial forward = *t;
    forward.entry = LINEAR_CROSS_ENTROPY;
    forward.exec.workspace = NULL;
    forward.exec.workspace_size = 0;
    for (role which = DLOSS; which < ROLES; which++) forward.operands[which].present = false;
    return forward;
}

static void create_saved_buffer(trial *t) {
    trial forward = is_backward(t) ? forward_before(t) : *t;
    ef_query query = {.size = sizeof query};
    forward.exec.query = &query;
    check(invoke(&forward, &forward.exec) == EF_OK, "query refused: %s", ef_last_error());
    if (query.saved_size == 0) return;

    operand *saved = &t->operands[SAVED];
    t->saved_bytes = (int64_t)query.saved_size;
    saved->present = true;
    saved->output = !is_backward(t);
    saved->flags = OPAQUE;
    saved->layout = EF_TENSOR(NULL, EF_BOOL, EF_CPU, (t->saved_bytes + 15) / 16 * 16);
    create_operand(saved, options.quick);
    upload(saved);
    target_wait("uploading");
}

static void after_load(trial *t) {
    if (!option(t, "save").given) return;
    if (!has(t, SAVED)) create_saved_buffer(t);
    if (!has(t, SAVED) || !is_backward(t)) return;

    trial forward = forward_before(t);
    call_trial(&forward);
    target_wait("the forward that saves");
    const role written[] = {SAVED, LSE, LSE_REMAINDER, ENTROPY};
    for (int i = 0; i < COUNT(written); i++)
        if (has(t, written[i])) adopt_contents(&t->operands[written[i]]);
}

/* ---- Reference ------------------------------------------------------------------------------- */

typedef struct batch_facts {
    int64_t offset, classes;
    ef_number ignore_index, softcap;
    double temperature, smoothing, z_loss;
    estimate weight_sum; /* of all classes */
    estimate share;      /* of each token's loss in the reduced one */
    bool saves;
    matrix losses, slopes; /* [m, 1], and ds/dz as [m, n] */
} batch_facts;

static double class_weight(const trial *t, int64_t label) {
    return has(t, CLASS_WEIGHTS) ? input_element(t, CLASS_WEIGHTS, label) : 1;
}

static bool counts(const batch_facts *facts, double label) {
    return !facts->ignore_index.given || label != facts->ignore_index.value;
}

/* A few weights come again and again, so their roundings do not cancel, and a sum in f64 would be
 * less exact than the f64 kernels. */
static estimate divisor_of(const trial *t, const batch_facts *facts) {
    if (has(t, DIVISOR)) return exact(input_element(t, DIVISOR, 0));
    const int64_t tokens = element_count(&t->operands[TARGET]);
    long double sum = 0;
    double magnitude = 0;
    for (int64_t i = 0; i < tokens; i++) {
        const double label = input_element(t, TARGET, i);
        const double weight = counts(facts, label) ? class_weight(t, (int64_t)label) : 0;
        sum += weight;
        magnitude += fabs(weight);
    }
    return within((double)sum, sum_tolerance(roundoff(t), tokens) * magnitude);
}

static estimate share_of_a_token(const trial *t, const batch_facts *facts) {
    if (t->reduction == EF_REDUCE_SUM || t->reduction == EF_REDUCE_NONE) return exact(1);
    const estimate divisor = divisor_of(t, facts);
    if (divisor.value == 0) return exact(0);
    const double share = 1 / divisor.value;
    return within(share, fabs(share) * (divisor.error * fabs(share) + 2 * roundoff(t)));
}

static batch_facts gather_facts(const trial *t) {
    batch_facts facts = {.offset = integer_option(t, "class_offset").value,
                         .classes = class_count(t),
                         .ignore_index = option(t, "ignore_index"),
                         .softcap = softcap_of(t),
                         .temperature = number_or(option(t, "temperature"), 1),
                         .smoothing = option(t, "label_smoothing").value,
                         .z_loss = option(t, "z_loss").value,
                         .saves = has(t, SAVED),
                         .losses = new_matrix(t, t->m, 1)};
    if (facts.softcap.given) facts.slopes = new_matrix(t, t->m, t->n);
    for (int64_t label = 0; label < facts.classes; label++)
        accumulate(&facts.weight_sum, exact(class_weight(t, label)),
                   sum_tolerance(roundoff(t), facts.classes));
    facts.share = share_of_a_token(t, &facts);
    return facts;
}

static estimate times_number(const row_view *row, estimate a, double number) {
    return number == 1 ? a : multiply(row->u, a, exact(number));
}

/* From z to the scores s. */
static void score_row(const row_view *row) {
    const batch_facts *facts = row->context;
    for (int64_t j = 0; j < row->t->n; j++) {
        estimate z = row->z[j];
        if (has(row->t, BIAS)) z = add(row->u, z, get(row->lines[BIAS], j));
        if (facts->softcap.given) {
            z = isinf(z.value) ? exact(z.value) : times_number(row, z, 1 / facts->softcap.value);
            row_of(facts->slopes, row->index)[j] =
                isinf(z.value) ? exact(0) : slope(row->u, EF_TANH, z);
            z = times_number(row, activate(row->u, EF_TANH, z), facts->softcap.value);
        }
        row->z[j] = times_number(row, z, 1 / facts->temperature);
    }
}

static estimate log_probability(const row_view *row, normalizer sums, int64_t column) {
    if (!isfinite(sums.maximum)) return exact(NAN);
    return add(row->u, subtract(row->u, row->z[column], sums.maximum), negate(sums.log_sum));
}

static estimate lse_of(const row_view *row, normalizer sums) {
    return add(row->u, exact(sums.maximum), sums.log_sum);
}

/* The tolerance is that of lse - sum(p * s), the form in which it can be had in one pass. */
static estimate entropy_of(const row_view *row, normalizer sums) {
    const double tolerance = sum_tolerance(row->u, row->t->n);
    estimate entropy = within(0, tolerance * fabs(sums.maximum) + sums.log_sum.error);
    for (int64_t j = 0; j < row->t->n; j++) {
        const estimate log_p = log_probability(row, sums, j);
        if (log_p.value != -INFINITY)
            accumulate(&entropy,
                       negate(multiply(row->u, exponential(row->t->arithmetic, log_p), log_p)),
                       tolerance);
    }
    return entropy;
}

static estimate score_sum_of(const row_view *row) {
    const batch_facts *facts = row->context;
    const double tolerance = sum_tolerance(row->u, row->t->n);
    estimate sum = exact(0);
    for (int64_t j = 0; j < row->t->n; j++)
        accumulate(&sum, times_number(row, row->z[j], class_weight(row->t, facts->offset + j)),
                   tolerance);
    return sum;
}

/* The first of the highest scores, unless the library chose a lower one that may be as high. */
static void put_prediction(const row_view *row, normalizer sums) {
    const batch_facts *facts = row->context;
    int64_t best = 0;
    estimate top = exact(sums.maximum);
    for (int64_t j = row->t->n - 1; j >= 0; j--) {
        if (row->z[j].value == sums.maximum) best = j;
        if (row->z[j].value + row->z[j].error >= sums.maximum)
            top.error = fmax(top.error, row->z[j].error);
    }
    put(row->lines[TOP_SCORE], 0, top);
    if (!has(row->t, PREDICTION)) return;
    const int64_t got = (int64_t)stored_value(row->lines[PREDICTION]) - facts->offset;
    if (got >= 0 && got < row->t->n && row->z[got].value != top.value &&
        row->z[got].value + row->z[got].error >= top.value - top.error)
        best = got;
    put(row->lines[PREDICTION], 0, exact((double)(facts->offset + best)));
}

static estimate loss_of(const row_view *row, normalizer sums, int64_t label) {
    const batch_facts *facts = row->context;
    const double u = row->u;
    const double weight = class_weight(row->t, label);
    const estimate lse = lse_of(row, sums);
    estimate loss =
        times_number(row, log_probability(row, sums, label), -(1 - facts->smoothing) * weight);
    if (facts->smoothing != 0) {
        const estimate spread =
            add(u, multiply(u, facts->weight_sum, lse), negate(score_sum_of(row)));
        loss = add(u, loss, times_number(row, spread, facts->smoothing / (double)facts->classes));
    }
    if (facts->z_loss != 0)
        loss = add(u, loss, times_number(row, multiply(u, lse, lse), facts->z_loss * weight));
    return loss;
}

/* What the gradient is computed from: found by this call, or given to a backward. */
typedef struct token {
    int64_t label;
    normalizer sums;
    estimate entropy;
} token;

static void gradient_row(const row_view *row, token known) {
    const trial *t = row->t;
    const batch_facts *facts = row->context;
    const double u = row->u;
    const double weight = class_weight(t, known.label);
    const bool has_upstream = has(t, DLOSS) || has(t, DLSE) || has(t, DENTROPY);
    const estimate dloss =
        multiply(u, has_upstream ? get(row->lines[DLOSS], 0) : exact(1), facts->share);
    const estimate on_label = times_number(row, dloss, (1 - facts->smoothing) * weight);
    const estimate on_each = times_number(row, dloss, facts->smoothing / (double)facts->classes);
    const estimate dentropy = get(row->lines[DENTROPY], 0);

    estimate dlse = add(u, on_label, multiply(u, on_each, facts->weight_sum));
    dlse = add(u, dlse, get(row->lines[DLSE], 0));
    if (facts->z_loss != 0)
        dlse = add(u, dlse,
                   multiply(u, times_number(row, dloss, 2 * facts->z_loss * weight),
                            lse_of(row, known.sums)));

    for (int64_t j = 0; j < t->n; j++) {
        const estimate log_p = log_probability(row, known.sums, j);
        estimate factor = dlse;
        if (has(t, DENTROPY) && log_p.value != -INFINITY)
            factor = add(u, factor, negate(multiply(u, dentropy, add(u, log_p, known.entropy))));
        /* A saved exponential is rounded, and so may be the factor that is applied to it later. */
        estimate ds = staged(t, multiply(u, staged(t, exponential(t->arithmetic, log_p)), factor));
        if (facts->smoothing != 0)
            ds = add(u, ds, times_number(row, on_each, -class_weight(t, facts->offset + j)));
        if (facts->offset + j == known.label) ds = add(u, ds, negate(on_label));
        if (facts->softcap.given) ds = multiply(u, ds, row_of(facts->slopes, row->index)[j]);
        row->z[j] = staged(t, times_number(row, ds, 1 / facts->temperature));
    }
}

static bool wants_gradient(const trial *t) {
    return has(t, DLOGITS) || has(t, DX) || has(t, DWEIGHT) || has(t, DBIAS);
}

/* Returns false for an ignored token, having made its gradient 0. */
static bool start_token(const row_view *row, token *known) {
    const double label = get(row->lines[TARGET], 0).value;
    *known = (token){.label = (int64_t)label};
    if (counts(row->context, label)) {
        score_row(row);
        return true;
    }
    memset(row->z, 0, (size_t)row->t->n * sizeof *row->z);
    return false;
}

static void forward_row(const row_view *row) {
    const trial *t = row->t;
    const batch_facts *facts = row->context;
    token known;
    if (!start_token(row, &known)) {
        for (role which = LSE; which <= SCORE_SUM; which++)
            if (which != LOSS) put(row->lines[which], 0, exact(which == PREDICTION ? -1 : 0));
        return;
    }
    known.sums = normalizer_of(row);
    if (has(t, ENTROPY) || has(t, DENTROPY)) known.entropy = entropy_of(row, known.sums);
    /* A shard's backward is given the statistics of all shards, as if the others held this much. */
    if (is_shard(t) && is_backward(t)) {
        known.sums.log_sum.value += 0.75;
        known.entropy.value += 0.5;
    }
    put_lse(row, known.sums);
    put(row->lines[ENTROPY], 0, known.entropy);
    if (is_backward(t)) return;

    const int64_t column = known.label - facts->offset;
    put(row->lines[TARGET_SCORE], 0, column >= 0 && column < t->n ? row->z[column] : exact(0));
    if (has(t, SCORE_SUM)) put(row->lines[SCORE_SUM], 0, score_sum_of(row));
    if (has(t, PREDICTION) || has(t, TOP_SCORE)) put_prediction(row, known.sums);
    if (has(t, LOSS))
        *row_of(facts->losses, row->index) =
            multiply(row->u, loss_of(row, known.sums, known.label), facts->share);
    if (wants_gradient(t)) gradient_row(row, known);
}

static void backward_row(const row_view *row) {
    const batch_facts *facts = row->context;
    token known;
    if (!start_token(row, &known)) return;
    known.sums = (normalizer){get(row->lines[LSE], 0).value, get(row->lines[LSE_REMAINDER], 0)};
    known.entropy = get(row->lines[ENTROPY], 0);
    /* `saved` may hold statistics of its own, which were rounded in their own way. */
    if (facts->saves) known.sums.log_sum.error = lse_of(row, normalizer_of(row)).error;
    gradient_row(row, known);
}

static void evaluate(const trial *t, void (*formula)(const row_view *), bool expects) {
    const batch_facts facts = gather_facts(t);
    const matrix dz = is_linear(t) ? project(t, WEIGHT) : read_matrix(t, LOGITS, t->m, t->n);
    for_each_row(t, dz, formula, &facts);
    if (expects) {
        expect_gradient(t, LOSS, facts.losses); /* a reduced loss is a sum of the same kind */
        if (t->reduction == EF_REDUCE_MEAN_OR_NAN && is_output(t, LOSS) &&
            divisor_of(t, &facts).value == 0)
            put(line_of(t, LOSS, 0, 0), 0, exact(NAN));
        expect_gradient(t, DLOGITS, dz);
        const matrix dx = expect_projection_gradients(t, dz, DWEIGHT, DBIAS);
        expect_gradient(t, DX, dx);
        free(dx.elements);
    }
    free(dz.elements);
    free(facts.losses.elements);
    free(facts.slopes.elements);
}

static void compute_saved_inputs(trial *t) { evaluate(t, forward_row, false); }
static void compute_expected(trial *t) {
    evaluate(t, is_backward(t) ? backward_row : forward_row, true);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

static void describe(generator *g, int entry, bool backward) {
    choose_rows(g, 1); /* with no classes, no label would be valid */
    choose(g, "| ignore_index=-100| ignore_index=0 ignored=0.75");
    choose(g, "| target:i32| target:mirror");
    maybe_tensor(g, "class_weights");
    choose(g, "| label_smoothing=0.2");
    choose(g, "| z_loss=0.003");
    choose(g, "| softcap=2.5");
    choose(g, "| temperature=1.5");
    choose(g, "| divisor| reduction=sum| reduction=none| reduction=mean_or_nan");
    choose(g, backward ? " dloss| dlse| dloss dlse lse_remainder" : " loss| loss lse");
    if (!strstr(g->text, "f64") && !strstr(g->text, "reduction=none"))
        choose(g, backward ? "|| dloss:bf16" : "|| loss:bf16");
    if (entry <= CROSS_ENTROPY_BACKWARD) {
        tensor(g, "logits|logits[AMN]|logits[ABMN]");
        choose(g, "|| axis=0| axis=1");
        maybe_gradients(g, "dlogits");
        return;
    }
    tensor(g, "x");
    tensor(g, "weight");
    maybe_tensor(g, "bias");
    choose(g, backward ? "|| dentropy" : "| entropy prediction| top_score target_score score_sum");
    if (backward && !strstr(g->text, "shrink")) choose(g, "| save");
    maybe_gradients(g, "dx dweight dbias");
}

static const char trained[] =
    " logits:outliers| logits:common| logits:-100| logits:peaked| logits:peaked:+100";

extern const case_lists loss_cases;

const family loss_family = {
    .entry_points =
        {
            {.name = "cross_entropy",
             .reserved = offsetof(ef_cross_entropy_args, reserved),
             .shaped_by = "logits",
             .trained_values = trained},
            {.name = "cross_entropy_backward",
             .reserved = offsetof(ef_cross_entropy_backward_args, reserved),
             .shaped_by = "logits",
             .trained_values = trained},
            {.name = "linear_cross_entropy", .trained_values = TRAINED_LOGITS},
            {.name = "linear_cross_entropy_backward",
             .reserved = offsetof(ef_linear_cross_entropy_backward_args, reserved),
             .trained_values = TRAINED_LOGITS},
        },
    .options = {{"axis", ANY_INTEGER},
                {"ignore_index", ANY_INTEGER},
                {"ignored", NEVER_DAMAGED},
                {"softcap", ANY_REAL},
                {"temperature", ANY_REAL},
                {"label_smoothing", ANY_REAL},
                {"z_loss", ANY_REAL},
                {"class_offset", NEVER_DAMAGED},
                {"save", NEVER_DAMAGED}},
    .cases = &loss_cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .after_load = after_load,
    .fill = fill,
    .promised_path = promised_path,
    .compute_saved_inputs = compute_saved_inputs,
    .compute_expected = compute_expected,
};

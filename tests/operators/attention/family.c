/* ef_attention and its backward as a family. */
#include "attention.h"

#include <stdlib.h>

#include "support/dropout.h"
#include "support/family.h"

static void choose_axes(trial *t) {
    const ef_number value_size = option(t, "value_size");
    t->extents['K' - 'A'] = extent(t, 'H') / extent(t, 'G');
    t->extents['E' - 'A'] = value_size.given ? (int64_t)value_size.value : extent(t, 'D');
    t->extents['R' - 'A'] = has(t, QUERY_STARTS) ? extent(t, 'S') - 1 : extent(t, 'B');
    const struct {
        role which;
        const char *axes;
    } defaults[] = {
        {Q, "BHMD"},        {K, "BKND"},    {V, "BKNE"},         {Y, "BHME"},
        {DY, "BHME"},       {SINKS, "H"},   {QUERY_STARTS, "S"}, {KEY_STARTS, "S"},
        {KEY_LENGTHS, "R"}, {BIAS, "BHMN"}, {MASK, "BHMN"},
    };
    for (int i = 0; i < COUNT(defaults); i++) default_axes(t, defaults[i].which, defaults[i].axes);
    widen_space(t, "BHMN", 0);
}

static void complete(trial *t) {
    operand *operands = t->operands;
    const bool backward = is_backward(t);
    for (role which = DLSE; which < ROLES; which++) operands[which].present &= backward;
    operands[Q].present = operands[K].present = operands[V].present = operands[Y].present = true;
    imply_dropout_state(t, option(t, "dropout").value != 0);
    operands[LSE].present |= backward;
    operands[DY].present = backward && !(has(t, DLSE) && (operands[DY].flags & OMITTED));
    operands[Y].output = operands[LSE].output = operands[LSE_REMAINDER].output = !backward;
    choose_axes(t);
}

static int compare(const void *first, const void *second) {
    return (*(const int64_t *)first > *(const int64_t *)second) -
           (*(const int64_t *)first < *(const int64_t *)second);
}

/* Equal extents get equal starts. Some sequences are empty, and some rows may be in none. */
static void choose_starts(trial *t, role which, int64_t rows) {
    const int64_t count = element_count(&t->operands[which]);
    int64_t *starts = allocate((size_t)count, sizeof *starts);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = scramble(scramble((uint64_t)(rows + count)) + (uint64_t)i);
        starts[i] =
            i > 0 && bits >> 61U == 0 ? starts[i - 1] : (int64_t)(bits % (uint64_t)(rows + 1));
    }
    qsort(starts, (size_t)count, sizeof *starts, compare);
    for (int64_t i = 0; i < count; i++) set_element(t, which, i, (double)starts[i]);
    free(starts);
}

/* The first sequence uses most of its keys, the second all, and the third none. */
static void choose_lengths(trial *t) {
    for (int64_t i = 0; i < element_count(&t->operands[KEY_LENGTHS]); i++) {
        set_element(t, KEY_LENGTHS, i, INT32_MAX);
        const span room = sequence_at(t, i).keys;
        const double share = i < 3 ? (double[]){0.71, 1, 0}[i] : fabs(uniform((uint64_t)i));
        set_element(t, KEY_LENGTHS, i, floor(share * (double)(room.end - room.first)));
    }
}

static void populate(trial *t) {
    t->staging[0] = t->operands[Q].layout.dtype;
    t->staging[1] = t->operands[V].layout.dtype;
    if (has(t, QUERY_STARTS)) choose_starts(t, QUERY_STARTS, extent(t, 'M'));
    if (has(t, KEY_STARTS)) choose_starts(t, KEY_STARTS, extent(t, 'N'));
    if (has(t, KEY_LENGTHS) && element_count(&t->operands[KEY_LENGTHS]) == sizes_of(t).sequences)
        choose_lengths(t);
}

static int64_t longest(const trial *t, role which) {
    const ef_number given = option(t, which == Q ? "max_queries" : "max_keys");
    int64_t most = (int64_t)given.value;
    for (int64_t i = 0; option(t, "promise").given && i < sizes_of(t).sequences; i++) {
        const sequence s = sequence_at(t, i);
        const span rows = which == Q ? s.queries : s.keys;
        if (rows.end - rows.first > most) most = rows.end - rows.first;
    }
    return most;
}

#define SHARED_FIELDS                                                                              \
    .q = view_of(t, Q), .k = view_of(t, K), .v = view_of(t, V), .bias = view_of(t, BIAS),          \
    .mask = view_of(t, MASK), .sinks = view_of(t, SINKS),                                          \
    .query_starts = view_of(t, QUERY_STARTS), .key_starts = view_of(t, KEY_STARTS),                \
    .key_lengths = view_of(t, KEY_LENGTHS), .dropout_state = view_of(t, DROPOUT_STATE),            \
    .y = view_of(t, Y), .lse = view_of(t, LSE), .lse_remainder = view_of(t, LSE_REMAINDER),        \
    .scale = t->scale, .softcap = option(t, "softcap"),                                            \
    .causal_offset = integer_option(t, "causal_offset"), .window = integer_option(t, "window"),    \
    .dropout = option(t, "dropout").value, .max_queries = longest(t, Q),                           \
    .max_keys = longest(t, K), .bottom_right = (int32_t)option(t, "bottom_right").given

static void fill(const trial *t, arguments *args) {
    if (!is_backward(t))
        set_arguments(args, EF_ARGS(ef_attention_args, SHARED_FIELDS));
    else
        set_arguments(args,
                      EF_ARGS(ef_attention_backward_args, SHARED_FIELDS, .dy = view_of(t, DY),
                              .dlse = view_of(t, DLSE), .dq = gradient_of(t, DQ),
                              .dk = gradient_of(t, DK), .dv = gradient_of(t, DV),
                              .dbias = gradient_of(t, DBIAS), .dsinks = gradient_of(t, DSINKS)));
}

static bool is_chained(const trial *t) { return is_backward(t) && option(t, "chained").given; }

static void compute_saved_inputs(trial *t) {
    if (!is_chained(t)) save_attention(t);
}

static void after_load(trial *t) {
    poison_unused(t);
    if (!is_chained(t)) return;
    check(ef_attention(EF_ARGS(ef_attention_args, SHARED_FIELDS),
                       EF_ARGS(ef_exec, .force_general = target.general)) == EF_OK,
          "the forward: %s", ef_last_error());
    target_wait("the forward");
    const role outputs[] = {Y, LSE, LSE_REMAINDER};
    for (int i = 0; i < COUNT(outputs); i++)
        if (has(t, outputs[i])) adopt_contents(&t->operands[outputs[i]]);
}

static bool suits_gpu_kernels(const trial *t) {
    const role factors[] = {K, V, DY};
    for (int i = 0; i < COUNT(factors); i++)
        if (has(t, factors[i]) &&
            t->operands[factors[i]].layout.dtype != t->operands[Q].layout.dtype)
            return false;
    const heads dbias = heads_of(t, DBIAS);
    return !(t->exec.deterministic && dbias.tensor && (!dbias.strides[2] || !dbias.strides[3]));
}

static ef_path promised_path(const trial *t) {
    const attention_sizes n = sizes_of(t);
    if (n.sequences * n.heads * n.queries * n.keys * n.depth * n.value_depth == 0) return 0;
    if (is_backward(t) && !has(t, DQ) && !has(t, DK) && !has(t, DV) && !has(t, DBIAS)) return 0;
    if (target.general || t->arithmetic == EF_F64) return EF_PATH_GENERAL;
    if (t->shrink || t->exec.max_workspace || (is_backward(t) && !has(t, DY))) return 0;
    if (!target.cuda) return EF_PATH_TUNED;
    const int64_t widest = is_16_bit(t->operands[Q].layout.dtype) ? 512 : 128;
    if (n.depth > widest || n.value_depth > widest) return EF_PATH_GENERAL;
    return suits_gpu_kernels(t) ? EF_PATH_TUNED : 0;
}

static void describe(generator *g, int entry, bool backward) {
    (void)entry;
    /* Every query and key brings thousands of elements, over the batch and the heads. */
    enum { LONGEST = 1200 };
    append(g->text, " M=%d", random_extent(g) % LONGEST);
    append(g->text, " N=%d", random_extent(g) % LONGEST);
    choose(g, " H=1| H=2| H=4 G=2| H=3 G=3");
    choose(g, "| B=1 S=5 query_starts key_starts| B=1 S=3 query_starts key_starts promise|");
    /* Half of the cases keep the head sizes and layouts that tuned kernels like. */
    if (one_in(g, 2)) {
        g->mixes_dtypes = false;
        choose(g, " D=8| D=32| D=64| D=72| D=128| D=192 value_size=64| D=256");
        choose(g, "| q:tokens k:tokens v:tokens y:tokens dy:tokens| k:pad v:gap");
    } else {
        append(g->text, " D=%d value_size=%d", 1 + below(g, 40), 1 + below(g, 40));
        const char *const names[] = {"q", "k", "v", "y", "dy"};
        for (int i = 0; i < COUNT(names); i++) tensor(g, names[i]);
    }
    if (one_in(g, 2)) {
        choose(g, " causal_offset=0| causal_offset=-5| bottom_right| bottom_right causal_offset=7");
        choose(g, "|| window=5| window=70");
    }
    if (one_in(g, 3)) tensor(g, "bias|bias[HMN]|bias[B11N]|bias[MN]");
    choose(g, "|||| mask| mask[B11N]:step| mask[MN]:t");
    choose(g, "|| key_lengths");
    choose(g, "||| sinks");
    choose(g, "||| softcap=2.5");
    choose(g, "|||| scale=-0.1");
    choose(g, "||| dropout=0.2");
    choose(g, "||| deterministic");
    choose(g, "| lse:step| lse lse_remainder");
    if (!backward) return;
    choose(g, "|| dlse");
    maybe_gradients(g, strstr(g->text, "bias") ? "dbias" : "dsinks");
    if (one_in(g, 2))
        choose(g, " dq dk dv| dq:tokens dk:tokens dv:tokens");
    else
        maybe_gradients(g, "dq dk dv");
}

static const char trained[] =
    " q:outliers k:outliers v:outliers| q:common k:common| k:common v:common| q:*15|"
    " bias:*3:peaked v:peaked";

extern const case_lists attention_cases;

const family attention_family = {
    .entry_points =
        {
            {.name = "attention",
             .reserved = offsetof(ef_attention_args, reserved),
             .shaped_by = "q v query_starts",
             .trained_values = trained},
            {.name = "attention_backward",
             .reserved = offsetof(ef_attention_backward_args, reserved),
             .shaped_by = "q v query_starts",
             .trained_values = trained},
        },
    .options = {{"softcap", ANY_REAL},
                {"causal_offset", ANY_INTEGER},
                {"window", ANY_INTEGER},
                {"bottom_right", NEVER_DAMAGED},
                {"dropout", ANY_REAL},
                {"max_queries", ANY_LIMIT},
                {"max_keys", ANY_LIMIT},
                {"value_size", NEVER_DAMAGED},
                {"promise", NEVER_DAMAGED},
                {"chained", NEVER_DAMAGED},
                {"sample", NEVER_DAMAGED}},
    .takes_scale = true,
    .cases = &attention_cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .after_load = after_load,
    .fill = fill,
    .promised_path = promised_path,
    .compute_saved_inputs = compute_saved_inputs,
    .compute_expected = expect_attention,
};

/* ef_experts and its backward as a family. */
#include "experts.h"

static void imply_projection(trial *t, role weight, role bias, const char *axes) {
    t->operands[bias].present |= has(t, weight) && says(t, "biases");
    default_axes(t, weight, axes);
    default_axes(t, bias, (char[]){'E', axes[1], '\0'});
    default_amplitude(t, weight, 4 / sqrt((double)extent(t, axes[2])));
}

/* It is no tensor to the library. It starts with room to spare, which after_load takes away. */
static void imply_saved(trial *t) {
    const int64_t rows = extent(t, 'M') * extent(t, 'C') + 128 * extent(t, 'E');
    reserve_saved(t, rows * (extent(t, 'N') + 8) * 16);
}

static void complete(trial *t) {
    operand *operands = t->operands;
    const bool backward = is_backward(t);
    const role required[] = {X, INDICES, WEIGHTS, GATE_WEIGHT, DOWN_WEIGHT, Y};
    for (int i = 0; i < COUNT(required); i++) operands[required[i]].present = true;
    operands[VALUE_WEIGHT].present |= says(t, "gated");
    operands[Y].output = !backward;
    operands[DY].present = backward;
    if (backward) operands[Y].flags |= OMITTED;

    set_extent(t, 'W', extent(t, 'N') * (joining_of(t) ? 2 : 1));
    default_axes(t, X, "MK");
    default_axes(t, INDICES, "MC");
    default_axes(t, WEIGHTS, "MC");
    widen_space(t, "MK", 0);
    imply_projection(t, GATE_WEIGHT, GATE_BIAS, "EWK");
    imply_projection(t, VALUE_WEIGHT, VALUE_BIAS, "EWK");
    imply_projection(t, DOWN_WEIGHT, DOWN_BIAS, "EKN");
    for (role which = X; backward && says(t, "trained") && which < ROLES; which++)
        if (is_gradient(t, which)) operands[which].present |= is_passed(t, facts_of(t, which)->of);
    if (backward || says(t, "save")) imply_saved(t);
}

static int64_t choose_expert(const trial *t, int64_t pair) {
    const int64_t experts = extent(t, 'E');
    const uint64_t bits = scramble((uint64_t)pair + 1);
    if (experts == 0 || (says(t, "others") && bits % 3 == 0)) return experts + pair % 2 * 1000;
    if (says(t, "rows")) return (double)pair < option(t, "rows").value ? 0 : experts - 1;
    const double place = (double)(bits >> 11U) * 0x1p-53;
    return (int64_t)((double)experts * (says(t, "skewed") ? pow(place, 6) : place));
}

static void populate(trial *t) {
    for (int64_t pair = 0; pair < element_count(&t->operands[INDICES]); pair++)
        set_element(t, INDICES, pair, (double)choose_expert(t, pair));
}

#define MIXTURE_FIELDS                                                                             \
    .x = view_of(t, X), .indices = view_of(t, INDICES), .weights = view_of(t, WEIGHTS),            \
    .gate_weight = view_of(t, GATE_WEIGHT), .value_weight = view_of(t, VALUE_WEIGHT),              \
    .down_weight = view_of(t, DOWN_WEIGHT), .gate_bias = view_of(t, GATE_BIAS),                    \
    .value_bias = view_of(t, VALUE_BIAS), .down_bias = view_of(t, DOWN_BIAS),                      \
    .limit = option(t, "limit"), .gate_scale = option(t, "gate_scale"),                            \
    .value_offset = option(t, "value_offset").value, .activation = t->activation,                  \
    .joining = says(t, "joining") ? (ef_joining)option(t, "joining").value : joining_of(t),        \
    .saved = t->operands[SAVED].view.data, .saved_size = (size_t)t->saved_bytes

static void fill(const trial *t, arguments *args) {
    if (!is_backward(t)) {
        set_arguments(args, EF_ARGS(ef_experts_args, MIXTURE_FIELDS, .y = view_of(t, Y),
                                    .save = has(t, SAVED)));
        return;
    }
    set_arguments(args, EF_ARGS(ef_experts_backward_args, MIXTURE_FIELDS, .dy = view_of(t, DY),
                                .dx = gradient_of(t, DX), .dweights = gradient_of(t, DWEIGHTS),
                                .dgate_weight = gradient_of(t, DGATE_WEIGHT),
                                .dvalue_weight = gradient_of(t, DVALUE_WEIGHT),
                                .ddown_weight = gradient_of(t, DDOWN_WEIGHT),
                                .dgate_bias = gradient_of(t, DGATE_BIAS),
                                .dvalue_bias = gradient_of(t, DVALUE_BIAS),
                                .ddown_bias = gradient_of(t, DDOWN_BIAS)));
}

static void after_load(trial *t) { load_saved(t, EXPERTS, (role[]){SAVED, Y, ROLES}); }

/* Every GPU has grouped kernels for 16 bits. */
static ef_path promised_path(const trial *t) {
    if (t->m * extent(t, 'C') * extent(t, 'E') * extent(t, 'N') * extent(t, 'K') == 0) return 0;
    if (is_backward(t) && !has(t, DGATE_WEIGHT) && !has(t, DDOWN_WEIGHT)) return 0;
    if (target.general || t->arithmetic == EF_F64) return EF_PATH_GENERAL;
    const ef_dtype dtype = t->operands[X].view.dtype;
    bool is_narrow = is_16_bit(dtype);
    for (role which = VALUE_WEIGHT; which <= DOWN_WEIGHT; which++)
        is_narrow &= !has(t, which) || t->operands[which].view.dtype == dtype;
    return !target.cuda || is_narrow ? EF_PATH_TUNED : EF_PATH_GENERAL;
}

/* Outliers of full size would overflow f16 in a gate. */
static const char trained[] = " x:outliers:*0.2| x:peaked:*0.5";
static const char shaped_by[] = "x indices down_weight";

const family experts_family = {
    .entry_points =
        {
            {.name = "experts",
             .reserved = offsetof(ef_experts_args, reserved),
             .shaped_by = shaped_by,
             .trained_values = trained},
            {.name = "experts_backward", .shaped_by = shaped_by, .trained_values = trained},
        },
    .roles =
        {
            {.name = "indices", .dtype = EF_I64},
            {.name = "weights", .any_values = true, .center = 0.4, .amplitude = 0.5},
            {.name = "dweights", .kind = GRADIENT, .of = WEIGHTS},
        },
    .options = {{"limit", ANY_REAL},
                {"gate_scale", ANY_REAL},
                {"value_offset", ANY_REAL},
                {"joining", NEVER_DAMAGED},
                {"gated", NEVER_DAMAGED},
                {"halves", NEVER_DAMAGED},
                {"interleaved", NEVER_DAMAGED},
                {"biases", NEVER_DAMAGED},
                {"trained", NEVER_DAMAGED},
                {"save", NEVER_DAMAGED},
                {"skewed", NEVER_DAMAGED},
                {"others", NEVER_DAMAGED},
                {"rows", NEVER_DAMAGED}},
    .cases = &experts_cases,
    .describe = describe_experts,
    .complete = complete,
    .populate = populate,
    .after_load = after_load,
    .fill = fill,
    .promised_path = promised_path,
    .compute_expected = expect_experts,
};

/* ef_mlp_block, ef_attention_block and their backwards as a family. */
#include "block.h"
#include "support/dropout.h"

extern const family attention_family;

bool has_norm(const trial *t, role norm) {
    const char *const words[] = {"norm_before", "norm_branch", "norm_after", "head_norms",
                                 "head_norms"};
    return says(t, words[(norm - NORM_BEFORE) / NORM_ROLES]) || has_any(t, norm, NORM_ROLES);
}

ef_number lora_scale_of(const trial *t, role projection) {
    ef_number scale = option(t, "lora_scale");
    scale.value *= 1 + place_in_block(projection) / 4.0;
    return scale;
}

static ef_dtype dtype_option(const trial *t) {
    return says(t, "as_bf16") ? EF_BF16 : says(t, "as_f16") ? EF_F16 : 0;
}

/* ---- Tensors --------------------------------------------------------------------------------- */

/* The projections that read the block's input. */
static role first_of_group(const trial *t) { return attends(t) ? TO_Q : TO_GATE; }
static role last_of_group(const trial *t) { return attends(t) ? TO_V : TO_UP; }

static void imply_projection(trial *t, role projection, char rows, char columns) {
    operand *own = &t->operands[projection];
    own[OWN_WEIGHT].present = true;
    own[OWN_BIAS].present |= says(t, "biases");
    own[LORA_A].present = own[LORA_B].present =
        says(t, "adapters") || own[LORA_A].present || own[LORA_B].present;
    default_axes(t, projection + OWN_WEIGHT, (char[]){rows, columns, '\0'});
    default_axes(t, projection + OWN_BIAS, (char[]){rows, '\0'});
    default_axes(t, projection + LORA_A, (char[]){'R', columns, '\0'});
    default_axes(t, projection + LORA_B, (char[]){rows, 'R', '\0'});
    /* So that each keeps the size of its input, or about doubles it. */
    default_amplitude(t, projection + OWN_WEIGHT, 2.5 / sqrt((double)extent(t, columns)));
    default_amplitude(t, projection + OWN_BIAS, 0.5);
    default_amplitude(t, projection + LORA_A, 2 / sqrt((double)extent(t, columns)));
    default_amplitude(t, projection + LORA_B, 1 / sqrt((double)extent(t, 'R')));
}

/* The first of adjacent tensors starts as the whole buffer, and `populate` deals it out. */
static void reserve_adjacent(trial *t) {
    const role first = first_of_group(t);
    set_extent(t, 'E', (attends(t) ? 3 : 2) * extent(t, 'R'));
    default_axes(t, first + OWN_WEIGHT, "UK");
    default_axes(t, first + OWN_BIAS, "U");
    default_axes(t, first + LORA_A, "EK");
}

static const int adjacent_roles[] = {OWN_WEIGHT, OWN_BIAS, LORA_A, OWN_DWEIGHT, OWN_DBIAS, DLORA_A};

static void share_adjacent(trial *t) {
    const role first = first_of_group(t);
    for (role which = first + PROJECTION_ROLES; which <= last_of_group(t);
         which += PROJECTION_ROLES)
        for (int i = 0; i < COUNT(adjacent_roles); i++)
            if (has(t, first + adjacent_roles[i]))
                t->operands[which + adjacent_roles[i]].twin =
                    &t->operands[first + adjacent_roles[i]];
}

static void deal_out(trial *t, int part) {
    int64_t start = 0;
    for (role which = first_of_group(t); which <= last_of_group(t); which += PROJECTION_ROLES) {
        operand *tensor = &t->operands[which + part];
        const bool is_narrow = part == LORA_A || part == DLORA_A;
        const int64_t of_weight =
            which == TO_Q ? extent(t, 'Q') : extent(t, attends(t) ? 'V' : 'N');
        const int64_t rows = is_narrow ? extent(t, 'R') : of_weight;
        const int64_t offset = tensor->twin ? start * tensor->layout.strides[0] : 0;
        start += rows;
        if (!tensor->present) continue;
        tensor->layout.shape[0] = tensor->view.shape[0] = rows;
        tensor->origin += offset;
        tensor->view.data = (char *)tensor->view.data + offset * size_of(tensor);
    }
}

static void complete_mlp(trial *t) {
    set_extent(t, 'U', 2 * extent(t, 'N'));
    default_axes(t, X, "MK");
    if (says(t, "gated") || says(t, "adjacent") || has_projection(t, TO_GATE))
        imply_projection(t, TO_GATE, 'N', 'K');
    imply_projection(t, TO_UP, says(t, "joined") ? 'U' : 'N', 'K');
    imply_projection(t, TO_DOWN, 'K', 'N');
}

static void complete_attention(trial *t) {
    operand *operands = t->operands;
    const bool caches = has_any(t, KEY_CACHE, 3);
    set_extent(t, 'J', extent(t, 'H') / extent(t, 'G'));
    set_extent(t, 'Q', extent(t, 'H') * extent(t, 'D'));
    set_extent(t, 'V', extent(t, 'J') * extent(t, 'D'));
    set_extent(t, 'U', extent(t, 'Q') + 2 * extent(t, 'V'));
    set_extent(t, 'W',
               extent(t, 'U') + (has_norm(t, Q_NORM) ? extent(t, 'Q') + extent(t, 'V') : 0));
    set_extent(t, 'L', has(t, QUERY_STARTS) ? extent(t, 'S') - 1 : extent(t, 'B'));
    set_extent(t, 'P', extent(t, 'M'));
    if (extent(t, 'C') == 1) set_extent(t, 'C', extent(t, 'D'));
    if (!caches) set_extent(t, 'N', extent(t, 'M'));
    const struct {
        role which;
        const char *axes;
    } defaults[] = {
        {X, "BMK"},          {COS, "MC"},           {QKV, "BMW"},
        {KEY_CACHE, "BJND"}, {VALUE_CACHE, "BJND"}, {POSITIONS, "BP"},
        {DKEYS, "BJND"},     {DVALUES, "BJND"},     {BIAS, "BHMN"},
        {MASK, "BHMN"},      {SINKS, "H"},          {QUERY_STARTS, "S"},
        {KEY_STARTS, "S"},   {KEY_LENGTHS, "L"},    {Q, "BHMD"},
        {V, "BJND"},
    };
    for (int i = 0; i < COUNT(defaults); i++) default_axes(t, defaults[i].which, defaults[i].axes);
    default_axes(t, SIN, operands[COS].axes);
    operands[SIN].present |= has(t, COS);
    operands[QKV].output = !is_backward(t);
    for (role which = KEY_CACHE; caches && which <= POSITIONS; which++) {
        operands[which].present = true;
        operands[which].output = which != POSITIONS;
        if (which != POSITIONS) operands[which].flags |= ADDED_TO; /* so that it has contents */
    }
    /* The rules of attention take their sizes from these. */
    operands[Q].present = operands[V].present = true;
    operands[Q].flags = operands[V].flags = OMITTED;

    imply_projection(t, TO_Q, says(t, "joined") ? 'U' : 'Q', 'K');
    if (!says(t, "joined")) imply_projection(t, TO_K, 'V', 'K');
    if (!says(t, "joined")) imply_projection(t, TO_V, 'V', 'K');
    imply_projection(t, TO_OUTPUT, 'K', 'Q');
}

/* It is no tensor to the library. It starts with room to spare, which after_load takes away. */
static void imply_saved(trial *t) {
    int64_t tokens = 1;
    for (const char *axis = t->space; axis[0] && axis[1]; axis++)
        if (*axis != '1') tokens *= extent(t, *axis);
    const int64_t columns = 2 * (extent(t, 'K') + extent(t, 'U') + extent(t, 'H')) +
                            4 * extent(t, 'R') + extent(t, 'Q') + 64;
    /* A multiple of 16, since under --quick it is the buffer's end that is aligned. */
    reserve_saved(t, (tokens * columns + 1) / 2 * 16);
}

static void complete(trial *t) {
    operand *operands = t->operands;
    const bool backward = is_backward(t);
    operands[X].present = operands[Y].present = true;
    operands[Y].output = !backward;
    operands[DY].present = backward;
    if (backward) operands[Y].flags |= OMITTED;
    imply_dropout_state(t,
                        says(t, "dropout") || says(t, "branch_dropout") || says(t, "lora_dropout"));
    if (says(t, "adjacent")) reserve_adjacent(t);
    (attends(t) ? complete_attention : complete_mlp)(t);
    widen_space(t, operands[X].axes, 0);
    for (role norm = NORM_BEFORE; norm <= K_NORM; norm += NORM_ROLES) {
        const bool is_whole = has_norm(t, norm) && says(t, "gains");
        operands[norm + NORM_WEIGHT].present |= is_whole;
        operands[norm + NORM_BIAS].present |= is_whole && says(t, "centered");
        default_norm(t, norm, norm < Q_NORM ? "K" : "D");
    }
    for (role which = X; backward && says(t, "trained") && which < ROLES; which++)
        if (is_gradient(t, which)) operands[which].present |= is_passed(t, facts_of(t, which)->of);
    if (says(t, "adjacent")) share_adjacent(t);
    if (backward || says(t, "save")) imply_saved(t);
}

static void populate(trial *t) {
    if (attends(t)) attention_family.populate(t); /* the starts and the lengths */
    t->staging[1] = t->operands[X].layout.dtype;
    t->staging[0] = dtype_option(t) ? dtype_option(t) : t->staging[1];
    choose_positions(t, POSITIONS, extent(t, 'N'));
    for (int i = 0; says(t, "adjacent") && i < COUNT(adjacent_roles); i++)
        deal_out(t, adjacent_roles[i]);
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static const ef_norm_layer *any_norm(const trial *t, arguments *args, role norm) {
    return has_norm(t, norm) ? norm_argument(t, args, norm) : NULL;
}

static const ef_projection *projection_argument(const trial *t, arguments *args, role first) {
    if (!has_projection(t, first)) return NULL;
    const bool adapts = has(t, first + LORA_A);
    return nest(
        args,
        EF_ARGS(
            ef_projection, .weight = view_of(t, first + OWN_WEIGHT),
            .bias = view_of(t, first + OWN_BIAS), .lora_a = view_of(t, first + LORA_A),
            .lora_b = view_of(t, first + LORA_B), .dweight = gradient_of(t, first + OWN_DWEIGHT),
            .dbias = gradient_of(t, first + OWN_DBIAS), .dlora_a = gradient_of(t, first + DLORA_A),
            .dlora_b = gradient_of(t, first + DLORA_B), .lora_scale = lora_scale_of(t, first),
            .lora_dropout = adapts ? option(t, "lora_dropout").value : 0));
}

#define FRAME_FIELDS                                                                               \
    .x = view_of(t, X), .y = view_of(t, Y), .norm_before = any_norm(t, args, NORM_BEFORE),         \
    .norm_branch = any_norm(t, args, NORM_BRANCH), .norm_after = any_norm(t, args, NORM_AFTER),    \
    .dropout_state = view_of(t, DROPOUT_STATE), .saved = t->operands[SAVED].view.data,             \
    .saved_size = (size_t)t->saved_bytes, .branch_scale = option(t, "branch_scale"),               \
    .branch_dropout = option(t, "branch_dropout").value, .dtype = dtype_option(t),                 \
    .save = has(t, SAVED)

static const void *mlp_argument(const trial *t, arguments *args) {
    return nest(args, EF_ARGS(ef_mlp_block_args, FRAME_FIELDS,
                              .gate = projection_argument(t, args, TO_GATE),
                              .up = projection_argument(t, args, TO_UP),
                              .down = projection_argument(t, args, TO_DOWN),
                              .activation = t->activation, .joined = says(t, "joined")));
}

static const void *attention_argument(const trial *t, arguments *args) {
    return nest(
        args,
        EF_ARGS(ef_attention_block_args, FRAME_FIELDS, .q = projection_argument(t, args, TO_Q),
                .k = projection_argument(t, args, TO_K), .v = projection_argument(t, args, TO_V),
                .output = projection_argument(t, args, TO_OUTPUT), .head_dim = extent(t, 'D'),
                .q_norm = any_norm(t, args, Q_NORM), .k_norm = any_norm(t, args, K_NORM),
                .cos = view_of(t, COS), .sin = view_of(t, SIN), .qkv = view_of(t, QKV),
                .key_cache = view_of(t, KEY_CACHE), .value_cache = view_of(t, VALUE_CACHE),
                .positions = view_of(t, POSITIONS), .bias = view_of(t, BIAS),
                .mask = view_of(t, MASK), .sinks = view_of(t, SINKS),
                .query_starts = view_of(t, QUERY_STARTS), .key_starts = view_of(t, KEY_STARTS),
                .key_lengths = view_of(t, KEY_LENGTHS), .scale = t->scale,
                .softcap = option(t, "softcap"),
                .causal_offset = integer_option(t, "causal_offset"),
                .window = integer_option(t, "window"), .dropout = option(t, "dropout").value,
                .max_queries = integer_option(t, "max_queries").value,
                .max_keys = integer_option(t, "max_keys").value,
                .bottom_right = says(t, "bottom_right"), .interleaved = says(t, "interleaved")));
}

static void fill(const trial *t, arguments *args) {
    const void *block = (attends(t) ? attention_argument : mlp_argument)(t, args);
    if (!is_backward(t))
        set_arguments(args, block);
    else if (!attends(t))
        set_arguments(args, EF_ARGS(ef_mlp_block_backward_args, .block = block,
                                    .dy = view_of(t, DY), .dx = gradient_of(t, DX)));
    else
        set_arguments(args,
                      EF_ARGS(ef_attention_block_backward_args, .block = block,
                              .dy = view_of(t, DY), .dx = gradient_of(t, DX),
                              .dkeys = view_of(t, DKEYS), .dvalues = view_of(t, DVALUES),
                              .dbias = gradient_of(t, DBIAS), .dsinks = gradient_of(t, DSINKS)));
}

static void after_load(trial *t) {
    load_saved(t, attends(t) ? ATTENTION_BLOCK : MLP_BLOCK, (role[]){SAVED, Y, QKV, ROLES});
}

/* clang-format off */
#define PROJECTION_FACTS(first, prefix) \
    {.name = prefix ".weight", .any_values = true}, \
    {.name = prefix ".bias", .any_values = true}, \
    {.name = prefix ".lora_a", .any_values = true}, \
    {.name = prefix ".lora_b", .any_values = true}, \
    {.name = prefix ".dweight", .kind = GRADIENT, .of = (first) + OWN_WEIGHT}, \
    {.name = prefix ".dbias", .kind = GRADIENT, .of = (first) + OWN_BIAS}, \
    {.name = prefix ".dlora_a", .kind = GRADIENT, .of = (first) + LORA_A}, \
    {.name = prefix ".dlora_b", .kind = GRADIENT, .of = (first) + LORA_B}
/* clang-format on */

/* Outliers of full size would overflow f16 in a gate, and tokens that are alike would be rounded
 * alike. */
static const char trained[] = " x:outliers:*0.2| x:peaked:*0.5";
static const char shaped_by[] = "x output.weight q.weight query_starts";

const family block_family = {
    .entry_points =
        {
            {.name = "mlp_block", .shaped_by = "x", .trained_values = trained},
            {.name = "mlp_block_backward", .shaped_by = "x", .trained_values = trained},
            {.name = "attention_block", .shaped_by = shaped_by, .trained_values = trained},
            {.name = "attention_block_backward", .shaped_by = shaped_by, .trained_values = trained},
        },
    .roles =
        {
            NORM_FACTS(NORM_BEFORE, "norm_before"),
            NORM_FACTS(NORM_BRANCH, "norm_branch"),
            NORM_FACTS(NORM_AFTER, "norm_after"),
            NORM_FACTS(Q_NORM, "q_norm"),
            NORM_FACTS(K_NORM, "k_norm"),
            PROJECTION_FACTS(TO_GATE, "gate"),
            PROJECTION_FACTS(TO_UP, "up"),
            PROJECTION_FACTS(TO_DOWN, "down"),
            PROJECTION_FACTS(TO_Q, "q"),
            PROJECTION_FACTS(TO_K, "k"),
            PROJECTION_FACTS(TO_V, "v"),
            PROJECTION_FACTS(TO_OUTPUT, "output"),
            {.name = "cos", .any_values = true},
            {.name = "sin", .any_values = true},
            {.name = "qkv"},
            {.name = "key_cache"},
            {.name = "value_cache"},
            {.name = "positions", .dtype = EF_I64},
            {.name = "dkeys", .any_values = true},
            {.name = "dvalues", .any_values = true},
        },
    .options = {NORM_OPTIONS,
                {"branch_scale", ANY_REAL},
                {"branch_dropout", ANY_REAL},
                {"lora_scale", ANY_REAL},
                {"lora_dropout", ANY_REAL},
                {"softcap", ANY_REAL},
                {"dropout", ANY_REAL},
                {"causal_offset", ANY_INTEGER},
                {"window", ANY_INTEGER},
                {"max_queries", ANY_LIMIT},
                {"max_keys", ANY_LIMIT},
                {"bottom_right", NEVER_DAMAGED},
                {"interleaved", NEVER_DAMAGED},
                {"save", NEVER_DAMAGED},
                {"joined", NEVER_DAMAGED},
                {"gated", NEVER_DAMAGED},
                {"adjacent", NEVER_DAMAGED},
                {"biases", NEVER_DAMAGED},
                {"adapters", NEVER_DAMAGED},
                {"gains", NEVER_DAMAGED},
                {"trained", NEVER_DAMAGED},
                {"as_bf16", NEVER_DAMAGED},
                {"as_f16", NEVER_DAMAGED},
                {"norm_before", NEVER_DAMAGED},
                {"norm_branch", NEVER_DAMAGED},
                {"norm_after", NEVER_DAMAGED},
                {"head_norms", NEVER_DAMAGED}},
    .takes_scale = true,
    .cases = &block_cases,
    .describe = describe_block,
    .complete = complete,
    .populate = populate,
    .after_load = after_load,
    .fill = fill,
    .compute_expected = expect_block,
};

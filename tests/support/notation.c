#include "notation.h"

#include <ctype.h>
#include <stdlib.h>

const char *const entry_point_names[] = {
    "linear",     "linear_backward",     "linear_softmax", "linear_softmax_backward",
    "linear_exp", "linear_exp_backward", "softmax",        "softmax_backward",
};
const char *const activation_names[] = {"identity", "sigmoid",   "tanh", "relu",
                                        "silu",     "hardswish", "gelu", "gelu_tanh"};
static const char *const combine_names[] = {"add", "multiply"};
static const char *const role_names[ROLES] = {
    "x",       "weight",
    "bias",    "d0",
    "d1",      "x_preactivation",
    "dy",      "y",
    "product", "preactivation",
    "lse",     "lse_remainder",
    "dx",      "dweight",
    "dbias",   "dd0",
    "dd1",     "dlse",
};
/* In the order of their bits. */
static const char *const flag_names[] = {"t",    "outer", "pad",  "odd",    "gap",
                                         "step", "shift", "flip", "mirror", "reverse",
                                         "junk", "far",   "mask", "add",    "omit"};

typedef struct parser {
    trial *t;
    ef_dtype dtype;
    int64_t extents['Z' - 'A' + 1];
} parser;

static int find(const char *word, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (strcmp(word, names[i]) == 0) return i;
    return -1;
}

static int find_known(const char *word, const char *const *names, int count) {
    const int index = find(word, names, count);
    if (index < 0) abandon("unknown word \"%s\" in the case", word);
    return index;
}

static ef_dtype find_dtype(const char *word) {
    for (ef_dtype dtype = EF_F32; dtype <= EF_F64; dtype++)
        if (strcmp(word, formats[dtype].name) == 0) return dtype;
    return 0;
}

/* ---- Words ----------------------------------------------------------------------------------- */

static void parse_modifier(trial *t, operand *tensor, const char *word) {
    if (find_dtype(word))
        tensor->layout.dtype = find_dtype(word);
    else if (word[0] == '*')
        tensor->amplitude = strtod(word + 1, NULL);
    else if (word[0] == '+' || word[0] == '-')
        tensor->center = strtod(word, NULL);
    else if (word[0] == '@')
        tensor->twin = &t->operands[find_known(word + 1, role_names, ROLES)];
    else
        tensor->flags |= 1U << (unsigned)find_known(word, flag_names, COUNT(flag_names));
}

static void parse_tensor(trial *t, char *word) {
    char *name = strsep(&word, ":");
    char *axes = name;
    strsep(&axes, "[");
    operand *tensor = &t->operands[find_known(name, role_names, ROLES)];
    tensor->present = true;
    if (axes) {
        const size_t rank = strcspn(axes, "]");
        if (rank > EF_MAX_RANK) abandon("too many axes in the case");
        memset(tensor->axes, 0, sizeof tensor->axes);
        memcpy(tensor->axes, axes, rank);
        tensor->axes_given = true;
    }
    while (word) parse_modifier(t, tensor, strsep(&word, ":"));
}

static bool parse_option(trial *t, const char *name, const char *value) {
    const struct {
        const char *name;
        int32_t *field;
        const char *const *values;
        int value_count;
    } fields[] = {
        {"activation", &t->activation, activation_names, COUNT(activation_names)},
        {"final_activation", &t->final_activation, activation_names, COUNT(activation_names)},
        {"x_activation", &t->x_activation, activation_names, COUNT(activation_names)},
        {"d0_combine", &t->d0_combine, combine_names, COUNT(combine_names)},
        {"d1_combine", &t->d1_combine, combine_names, COUNT(combine_names)},
        {"log", &t->log, NULL, 0},
        {"zero_masked_rows", &t->zero_masked_rows, NULL, 0},
        {"lse_per_column", &t->lse_per_column, NULL, 0},
        {"shrink", &t->shrink, NULL, 0},
        {"own_workspace", &t->own_workspace, NULL, 0},
        {"threads", &t->exec.threads, NULL, 0},
        {"deterministic", &t->exec.deterministic, NULL, 0},
        {"allow_tf32", &t->exec.allow_tf32, NULL, 0},
    };
    for (int i = 0; i < COUNT(fields); i++) {
        if (strcmp(name, fields[i].name) != 0) continue;
        *fields[i].field = fields[i].values
                               ? find_known(value, fields[i].values, fields[i].value_count)
                               : (int32_t)strtol(value, NULL, 10);
        return true;
    }
    if (strcmp(name, "scale") == 0)
        t->scale = (ef_number)EF_NUMBER(strtod(value, NULL));
    else if (strcmp(name, "max_workspace") == 0)
        t->exec.max_workspace = strtoul(value, NULL, 10);
    else
        return false;
    return true;
}

static void parse_word(parser *state, char *word) {
    char *name = strsep(&word, "=");
    const char *value = word ? word : "1";
    if (find_dtype(name))
        state->dtype = find_dtype(name);
    else if (isupper((unsigned char)name[0]))
        state->extents[name[0] - 'A'] = strtol(value, NULL, 10);
    else if (!parse_option(state->t, name, value))
        parse_tensor(state->t, name);
}

/* ---- Defaults -------------------------------------------------------------------------------- */

static void add_implied_tensors(trial *t) {
    operand *operands = t->operands;
    const bool takes_lse = t->entry == LINEAR_EXP || t->entry == LINEAR_EXP_BACKWARD;
    operands[X].present = true;
    operands[WEIGHT].present = has_product(t);
    operands[Y].present |= t->entry == LINEAR || t->entry == LINEAR_EXP;
    operands[DY].present |= t->entry == LINEAR_BACKWARD || t->entry == LINEAR_EXP_BACKWARD;
    operands[LSE].present |= takes_lse;
    operands[X_PREACTIVATION].present |= t->x_activation != EF_IDENTITY;
    for (role which = DX; which <= DD1; which++) operands[input_of(which)].present |= has(t, which);

    for (role which = Y; which < ROLES; which++) {
        if (which == DLSE)
            operands[which].output = takes_lse;
        else if (which >= DX)
            operands[which].output = true;
        else
            operands[which].output = !is_backward(t) && !(takes_lse && is_statistic(which));
    }
}

static char capital(char letter) { return (char)toupper((unsigned char)letter); }

/* Takes the first `count` of the axes, as capitals, and then the tail. */
static void default_axes(operand *tensor, const char *axes, size_t count, const char *tail) {
    if (tensor->axes_given) return;
    for (size_t i = 0; i < count; i++) tensor->axes[i] = capital(axes[i]);
    memcpy(tensor->axes + count, tail, strlen(tail) + 1);
}

static void copy_axes(operand *tensor, const operand *model) {
    default_axes(tensor, model->axes, strlen(model->axes), "");
}

/* The leading axes of x and weight, broadcast against each other, and then MN. */
static void product_axes(operand *z, const char *x, const char *weight) {
    const char *longer = strlen(x) < strlen(weight) ? weight : x;
    const char *shorter = longer == x ? weight : x;
    const size_t offset = strlen(longer) - strlen(shorter);
    default_axes(z, longer, strlen(longer) - 2, "MN");
    for (size_t i = 0; i + 2 < strlen(shorter); i++)
        if (shorter[i] != '1') z->axes[offset + i] = capital(shorter[i]);
}

static void choose_axes(trial *t) {
    operand *operands = t->operands;
    default_axes(&operands[X], "", 0, has_product(t) ? "MK" : "MN");
    default_axes(&operands[WEIGHT], "", 0, "NK");
    default_axes(&operands[BIAS], "", 0, "N");

    operand z = {0};
    if (has_product(t))
        product_axes(&z, operands[X].axes, operands[WEIGHT].axes);
    else
        copy_axes(&z, &operands[X]);
    const size_t rank = strlen(z.axes);
    for (role which = D0; which <= PREACTIVATION; which++)
        copy_axes(&operands[which], which == X_PREACTIVATION ? &operands[X] : &z);
    if (t->lse_per_column)
        default_axes(&operands[LSE], z.axes, rank - 2, "N");
    else
        default_axes(&operands[LSE], z.axes, rank - 1, "");
    copy_axes(&operands[LSE_REMAINDER], &operands[LSE]);
    for (role which = DX; which < ROLES; which++)
        copy_axes(&operands[which], &operands[input_of(which)]);
}

static void choose_shapes(const parser *state) {
    trial *t = state->t;
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        tensor->layout.rank = (int64_t)strlen(tensor->axes);
        for (int axis = 0; axis < tensor->layout.rank; axis++) {
            const char letter = capital(tensor->axes[axis]);
            tensor->layout.shape[axis] = letter == '1' ? 1 : state->extents[letter - 'A'];
        }
    }
    t->m = state->extents['M' - 'A'];
    t->n = state->extents['N' - 'A'];
    t->k = state->extents['K' - 'A'];
    t->batch = 1;
    const ef_tensor *z = &t->operands[PRODUCT].layout;
    for (; t->batch_rank + 2 < z->rank; t->batch_rank++) {
        t->batch_shape[t->batch_rank] = z->shape[t->batch_rank];
        t->batch *= z->shape[t->batch_rank];
    }
}

static void choose_dtypes(const parser *state) {
    trial *t = state->t;
    t->arithmetic = EF_F32;
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        if (is_statistic(which)) continue;
        if (tensor->twin) tensor->layout.dtype = tensor->twin->layout.dtype;
        if (!tensor->layout.dtype) tensor->layout.dtype = state->dtype;
        if (is_passed(t, which) && tensor->layout.dtype == EF_F64) t->arithmetic = EF_F64;
    }
    for (role which = X; which < ROLES; which++)
        if (is_statistic(which)) t->operands[which].layout.dtype = t->arithmetic;
}

/* z has a deviation of about 2 at every K, which reaches the curved part of each activation. */
static double default_amplitude(const trial *t, role which) {
    switch (which) {
    case X: return has_product(t) ? 1 : 4;
    case WEIGHT: return 6 / sqrt((double)t->k);
    case X_PREACTIVATION: return 4;
    case LSE_REMAINDER: return 0.05; /* far more than a real one, so that dropping it shows */
    default: return 1;
    }
}

void parse_case(const char *description, trial *t) {
    parser state = {.t = t, .dtype = EF_F32};
    for (int i = 0; i < COUNT(state.extents); i++) state.extents[i] = 1;
    for (role which = X; which < ROLES; which++) {
        t->operands[which].name = role_names[which];
        t->operands[which].amplitude = NAN;
    }
    t->operands[LSE].center = 3;

    char text[TEXT_SIZE] = "";
    append(text, "%s", description);
    char *rest = text;
    t->entry = (entry_point)find_known(strsep(&rest, " "), entry_point_names, ENTRY_POINTS);
    while (rest) {
        char *word = strsep(&rest, " ");
        if (*word) parse_word(&state, word);
    }
    add_implied_tensors(t);
    choose_axes(t);
    choose_shapes(&state);
    choose_dtypes(&state);
    for (role which = X; which < ROLES; which++)
        if (isnan(t->operands[which].amplitude))
            t->operands[which].amplitude = default_amplitude(t, which);
}

/* ---- Patterns -------------------------------------------------------------------------------- */

/* Writes the pattern's case with this number, and returns false if there are not that many. */
static bool expand(const char *pattern, int number, char *description) {
    size_t length = 0;
    int chosen = 0;
    int current = 0;
    for (const char *next = pattern; *next; next++) {
        if (*next == '{') {
            int alternatives = 1;
            for (const char *scan = next; *scan && *scan != '}'; scan++)
                alternatives += *scan == ',';
            chosen = number % alternatives;
            number /= alternatives;
        } else if (*next == ',') {
            current++;
        } else if (*next == '}') {
            chosen = current = 0;
        } else if (current == chosen && length + 1 < TEXT_SIZE &&
                   (*next != ' ' || (length && description[length - 1] != ' '))) {
            description[length++] = *next;
        }
    }
    if (length && description[length - 1] == ' ') length--;
    description[length] = '\0';
    return number == 0;
}

void for_each_case(const char *prefix, const char *pattern, void (*test)(const char *description)) {
    start_group();
    char description[TEXT_SIZE];
    for (int number = 0; expand(pattern, number, description); number++) {
        if (options.quick && number > 0 && hash_text(description) >> 60U != 0) continue;
        if (start_variant("%s: %s", prefix, description)) test(description);
    }
}

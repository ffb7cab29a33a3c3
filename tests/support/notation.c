#include "notation.h"

#include <ctype.h>
#include <stdlib.h>

#include "family.h"

const char *const activation_names[] = {"identity",  "sigmoid", "tanh",      "relu",        "silu",
                                        "hardswish", "gelu",    "gelu_tanh", "relu_squared"};
static const char *const combine_names[] = {"add", "multiply"};
static const char *const reduction_names[] = {"mean", "sum", "none", "mean_or_nan"};
/* In the order of their bits. */
static const char *const flag_names[] = {
    "t",    "outer", "pad",  "odd", "gap",  "step", "shift",  "flip",     "mirror", "reverse",
    "junk", "far",   "mask", "add", "omit", "last", "tokens", "outliers", "common", "peaked"};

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
    for (ef_dtype dtype = EF_F32; dtype <= EF_I64; dtype++)
        if (strcmp(word, formats[dtype].name) == 0) return dtype;
    return 0;
}

static operand *find_tensor(trial *t, const char *name) {
    const role which = role_named(t, name);
    if (which == ROLES) abandon("unknown word \"%s\" in the case", name);
    return &t->operands[which];
}

static int find_option(const trial *t, const char *name) {
    for (int i = 0; i < MAX_OPTIONS && t->family->options[i].name; i++)
        if (strcmp(name, t->family->options[i].name) == 0) return i;
    return -1;
}

ef_number option(const trial *t, const char *name) {
    const int index = find_option(t, name);
    if (index < 0) abandon("the family has no option \"%s\"", name);
    return t->options[index];
}

/* ---- Words ----------------------------------------------------------------------------------- */

/* "value" for the last axis, or "0value" for another. */
static void pack_beside(trial *t, operand *tensor, const char *word) {
    const bool has_axis = isdigit((unsigned char)word[0]);
    tensor->twin = find_tensor(t, word + has_axis);
    tensor->twin->present = tensor->other_half = true;
    tensor->twin->halved_axis = has_axis ? word[0] - '0' + 1 : -1;
}

static void parse_modifier(trial *t, operand *tensor, const char *word) {
    if (find_dtype(word))
        tensor->layout.dtype = find_dtype(word);
    else if (word[0] == '*')
        tensor->amplitude = strtod(word + 1, NULL);
    else if (word[0] == '+' || word[0] == '-')
        tensor->center = strtod(word, NULL);
    else if (word[0] == '~')
        tensor->layout_seed = strtoul(word + 1, NULL, 10);
    else if (word[0] == '@')
        tensor->twin = find_tensor(t, word + 1);
    else if (word[0] == '^')
        pack_beside(t, tensor, word + 1);
    else
        tensor->flags |= 1U << (unsigned)find_known(word, flag_names, COUNT(flag_names));
}

static void parse_tensor(trial *t, char *word) {
    char *name = strsep(&word, ":");
    char *axes = name;
    strsep(&axes, "[");
    operand *tensor = find_tensor(t, name);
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
        {"reduction", &t->reduction, reduction_names, COUNT(reduction_names)},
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
    const ef_number number = EF_NUMBER(strtod(value, NULL));
    if (find_option(t, name) >= 0)
        t->options[find_option(t, name)] = number;
    else if (strcmp(name, "scale") == 0)
        t->scale = number;
    else if (strcmp(name, "max_workspace") == 0)
        t->exec.max_workspace = strtoul(value, NULL, 10);
    else
        return false;
    return true;
}

static void parse_word(trial *t, char *word, ef_dtype *dtype) {
    char *name = strsep(&word, "=");
    const char *value = word ? word : "1";
    if (find_dtype(name))
        *dtype = find_dtype(name);
    else if (isupper((unsigned char)name[0]))
        t->extents[name[0] - 'A'] = strtol(value, NULL, 10);
    else if (!parse_option(t, name, value))
        parse_tensor(t, name);
}

/* ---- Defaults -------------------------------------------------------------------------------- */

static char capital(char letter) { return (char)toupper((unsigned char)letter); }

static int64_t extent_of(const trial *t, char axis) {
    return axis == '1' ? 1 : extent(t, capital(axis));
}

void default_axes(trial *t, role which, const char *axes) {
    operand *tensor = &t->operands[which];
    if (tensor->axes_given) return;
    for (size_t i = 0; axes[i]; i++) tensor->axes[i] = capital(axes[i]);
    tensor->axes_given = true;
}

void default_amplitude(trial *t, role which, double amplitude) {
    if (isnan(t->operands[which].amplitude)) t->operands[which].amplitude = amplitude;
}

void widen_space(trial *t, const char *axes, size_t dropped) {
    const size_t rank = strlen(t->space);
    const size_t own = strlen(axes);
    if (own > rank) {
        memmove(t->space + own - rank, t->space, rank + 1);
        memset(t->space, '1', own - rank);
    }
    char *first = t->space + strlen(t->space) - own;
    for (size_t i = 0; i + dropped < own; i++)
        if (axes[i] != '1') first[i] = capital(axes[i]);
}

void default_projection(trial *t, role weight, role bias) {
    default_axes(t, X, "MK");
    default_axes(t, weight, "NK");
    default_axes(t, bias, "N");
    widen_space(t, "MN", 0);
    widen_space(t, t->operands[X].axes, 2);
    widen_space(t, t->operands[weight].axes, 2);
    /* z has a deviation of about 2 at every K, which reaches the curved part of each activation. */
    default_amplitude(t, weight, 6 / sqrt((double)extent(t, 'K')));
}

void choose_row_axis(trial *t) {
    const int64_t rank = (int64_t)strlen(t->space);
    const ef_integer axis = integer_option(t, "axis");
    const int64_t index = axis.value < 0 ? axis.value + rank : axis.value;
    if (axis.given && index >= 0 && index < rank) t->axis_from_end = rank - 1 - index;
}

/* The space's axes without the one at this distance from its end. */
static void drop_axis(const trial *t, int64_t from_end, char *axes) {
    const int64_t rank = (int64_t)strlen(t->space);
    for (int64_t i = 0; i < rank; i++)
        if (i != rank - 1 - from_end) *axes++ = t->space[i];
    *axes = '\0';
}

static void measure_space(trial *t) {
    char others[EF_MAX_RANK + 1] = "";
    drop_axis(t, t->axis_from_end, others);
    const int64_t count = (int64_t)strlen(others);
    t->n = *t->space ? extent_of(t, t->space[count - t->axis_from_end]) : 1;
    t->m = count ? extent_of(t, others[count - 1]) : 1;
    t->k = extent(t, 'K');
    t->batch = 1;
    for (; t->batch_rank + 1 < count; t->batch_rank++) {
        t->batch_shape[t->batch_rank] = extent_of(t, others[t->batch_rank]);
        t->batch *= t->batch_shape[t->batch_rank];
    }
}

static void choose_shape(trial *t, role which) {
    operand *tensor = &t->operands[which];
    if (is_gradient(t, which) || which == LSE_REMAINDER) {
        const operand *model = &t->operands[which == LSE_REMAINDER ? LSE : facts_of(t, which)->of];
        tensor->form = model->form;
        default_axes(t, which, model->axes);
    }
    char axes[EF_MAX_RANK + 1] = "";
    drop_axis(t, tensor->form == PER_ROW ? t->axis_from_end : 1, axes);
    default_axes(t, which, tensor->form == PER_ELEMENT ? t->space : axes);

    tensor->layout.rank = (int64_t)strlen(tensor->axes);
    for (int axis = 0; axis < tensor->layout.rank; axis++)
        tensor->layout.shape[axis] = extent_of(t, tensor->axes[axis]);
    if (tensor->halved_axis < 0) tensor->halved_axis = tensor->layout.rank;
}

static void choose_dtypes(trial *t, ef_dtype of_case) {
    t->arithmetic = EF_F32;
    for (role which = X; which < ROLES; which++) {
        ef_dtype *dtype = &t->operands[which].layout.dtype;
        if (t->operands[which].twin) *dtype = t->operands[which].twin->layout.dtype;
        if (facts_of(t, which)->statistic) continue;
        if (!*dtype) *dtype = facts_of(t, which)->dtype ? facts_of(t, which)->dtype : of_case;
        if (is_passed(t, which) && *dtype == EF_F64) t->arithmetic = EF_F64;
    }
    for (role which = X; which < ROLES; which++)
        if (!t->operands[which].layout.dtype) t->operands[which].layout.dtype = t->arithmetic;

    const role weight = has(t, WEIGHT) ? WEIGHT : GATE_WEIGHT;
    if (!has(t, weight)) return;
    t->staging[0] = t->operands[X].layout.dtype;
    t->staging[1] = t->operands[weight].layout.dtype;
}

void parse_case(const char *description, trial *t) {
    char text[TEXT_SIZE] = "";
    append(text, "%s", description);
    char *rest = text;
    choose_entry_point(t, strsep(&rest, " "));
    for (int i = 0; i < COUNT(t->extents); i++) t->extents[i] = 1;
    for (role which = X; which < ROLES; which++)
        t->operands[which] = (operand){.name = facts_of(t, which)->name,
                                       .output = is_gradient(t, which),
                                       .form = facts_of(t, which)->form,
                                       .center = facts_of(t, which)->center,
                                       .amplitude = NAN};
    ef_dtype dtype = EF_F32;
    while (rest) {
        char *word = strsep(&rest, " ");
        if (*word) parse_word(t, word, &dtype);
    }
    for (role which = X; which < ROLES; which++)
        if (is_gradient(t, which)) t->operands[facts_of(t, which)->of].present |= has(t, which);

    t->family->complete(t);
    measure_space(t);
    choose_dtypes(t, dtype);
    for (role which = X; which < ROLES; which++) {
        choose_shape(t, which);
        default_amplitude(t, which,
                          facts_of(t, which)->amplitude ? facts_of(t, which)->amplitude : 1);
    }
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

void for_each_listed(const char *prefix, const char *const *patterns,
                     void (*test)(const char *description)) {
    for (; patterns && *patterns; patterns++) for_each_case(prefix, *patterns, test);
}

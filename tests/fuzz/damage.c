#include "damage.h"

#include <inttypes.h>
#include <stdlib.h>

#include "support/family.h"

/* Some tensor that the call has. */
static role pick_role(generator *g, const trial *t) {
    role passed[ROLES];
    int count = 0;
    for (role which = X; which < ROLES; which++)
        if (is_passed(t, which)) passed[count++] = which;
    return passed[below(g, count)];
}

static bool shares_a_buffer(const trial *t, const operand *tensor) {
    for (role which = X; which < ROLES; which++)
        if (t->operands[which].twin == tensor) return true;
    return tensor->twin != NULL;
}

/* Whether any values will do, because they are not labels, lengths or an earlier call's results. */
static bool takes_any_values(const trial *t, role which) {
    if (which == DY) return !has(t, Q); /* attention's tests poison the rows that are not used */
    return facts_of(t, which)->any_values;
}

/* On or beside a power of two at which something overflows. */
static int64_t extreme(generator *g) {
    const unsigned powers[] = {0, 1, 4, 16, 24, 31, 32, 40, 56, 57, 58, 59, 60, 61, 62, 63};
    const uint64_t power = UINT64_C(1) << powers[below(g, COUNT(powers))];
    const uint64_t bits = power + (uint64_t)below(g, 3) - 1;
    return (int64_t)(one_in(g, 3) ? -bits : bits);
}

/* ---- The text -------------------------------------------------------------------------------- */

static void append_option(generator *g, const trial *t) {
    static const char integers[] = "0|-1|1|-2|3|15|-16|16|2147483647|2147483648|-2147483649|"
                                   "4294967297|0x1.fffffffffffffp62|-0x1p63";
    static const char limits[] = "-1|2147483648|4294967297|0x1.fffffffffffffp62|-0x1p63";
    static const char reals[] = "0|-0|1|-1|0.5|1.5|nan|inf|-inf|1e300|1e-300";
    const char *const values[] = {
        [ANY_INTEGER] = integers, [ANY_LIMIT] = limits, [ANY_REAL] = reals};
    option_facts fields[MAX_OPTIONS + 1] = {{"scale", ANY_REAL}};
    int count = t->family->takes_scale;
    for (int i = 0; i < MAX_OPTIONS; i++)
        if (t->family->options[i].damage != NEVER_DAMAGED) fields[count++] = t->family->options[i];
    if (count == 0) return;
    const option_facts field = fields[below(g, count)];
    append(g->text, " %s=", field.name);
    choose(g, values[field.damage]);
}

void damage_text(generator *g) {
    const size_t length = strlen(g->text);
    trial *t = parse_trial(g->text);
    if (one_in(g, 2))
        append_option(g, t);
    else
        append(g->text, " %s:%s", t->operands[pick_role(g, t)].name,
               formats[1 + below(g, EF_I64)].name);
    annotate(" +%s", g->text + length);
    free(t);
}

/* ---- Operands -------------------------------------------------------------------------------- */

/* Whether another tensor stands for this extent. If none did, a change would only give a valid case
 * of other sizes, which the reference would not know of. Of two axes with one letter, the other
 * tensor may have only one. */
static bool is_witnessed(const trial *t, role changed, char letter) {
    if (letter < 'A' || letter > 'Z' || extent(t, letter) == 1) return false;
    const char *axes = t->operands[changed].axes;
    if (strchr(axes, letter) != strrchr(axes, letter)) return false;
    for (role which = X; which < ROLES; which++)
        if (which != changed && is_passed(t, which) && strchr(t->operands[which].axes, letter))
            return true;
    return false;
}

static void change_extent(generator *g, trial *t, role which) {
    operand *tensor = &t->operands[which];
    if (tensor->layout.rank == 0) return;
    const int axis = below(g, (int)tensor->layout.rank);
    if (!is_witnessed(t, which, tensor->axes[axis])) return;
    int64_t *extent = &tensor->layout.shape[axis];
    const int64_t choices[] = {0, 1, 1, *extent + 1, *extent / 2, *extent * 2};
    *extent = choices[below(g, COUNT(choices))];
    annotate(" + %s.shape[%d] = %" PRId64, tensor->name, axis, *extent);
}

static void change_rank(generator *g, operand *tensor) {
    ef_tensor *layout = &tensor->layout;
    const size_t rank = (size_t)layout->rank;
    if (rank == EF_MAX_RANK || (rank > 0 && one_in(g, 2))) {
        memmove(layout->shape, layout->shape + 1, (rank - 1) * sizeof *layout->shape);
        memmove(tensor->axes, tensor->axes + 1, rank);
        layout->rank--;
    } else {
        memmove(layout->shape + 1, layout->shape, rank * sizeof *layout->shape);
        memmove(tensor->axes + 1, tensor->axes, rank + 1);
        layout->shape[0] = 1;
        tensor->axes[0] = '1';
        layout->rank++;
    }
    annotate(" + %s.rank = %" PRId64, tensor->name, layout->rank);
}

static void change_setting(generator *g, trial *t) {
    int32_t *const fields[] = {&t->activation, &t->final_activation,  &t->d0_combine,
                               &t->d1_combine, &t->exec.threads,      &t->exec.deterministic,
                               &t->reduction,  &t->exec.force_general};
    const int index = below(g, COUNT(fields));
    const int32_t value = (int32_t)extreme(g);
    /* The small values of an enumerator are valid cases, with other tensors. */
    if (value >= 0 && value <= LAST_ACTIVATION) return;
    if (fields[index] == &t->exec.force_general && !target.general) return;
    *fields[index] = value;
    annotate(" + setting %d = %" PRId32, index, value);
}

void damage_operands(generator *g, trial *t) {
    const role which = pick_role(g, t);
    operand *tensor = &t->operands[which];
    switch (shares_a_buffer(t, tensor) ? below(g, 2) : below(g, 8)) {
    case 0: change_setting(g, t); break;
    case 1:
        t->shrink = false;
        t->exec.max_workspace = (size_t)(1 + below(g, 255)) << (unsigned)below(g, 16);
        if (one_in(g, 4)) t->exec.max_workspace = (size_t)extreme(g);
        annotate(" + max_workspace = %zu", t->exec.max_workspace);
        break;
    case 2: change_rank(g, tensor); break;
    case 3:
        if (t->arithmetic == EF_F64) break; /* this may be the one tensor that makes it so */
        tensor->present = false;
        annotate(" + no %s", tensor->name);
        break;
    case 4:
    case 5:
        if (!tensor->output && !takes_any_values(t, which)) break;
        tensor->tangled = true;
        tensor->layout_seed = 1 + (uint64_t)below(g, 65535);
        annotate(" + %s tangled by %" PRIu64, tensor->name, tensor->layout_seed);
        break;
    default: change_extent(g, t, which);
    }
}

/* ---- Addresses ------------------------------------------------------------------------------- */

static bool is_same_view(const operand *a, const operand *b) {
    if (a->layout.dtype != b->layout.dtype || element_count(a) != element_count(b)) return false;
    for (int64_t i = 0; i < element_count(a); i++)
        if (place_of(a, i) != place_of(b, i)) return false;
    return true;
}

static bool share_a_byte(const operand *a, const operand *b) {
    char *taken = allocate((size_t)a->length, (size_t)size_of(a));
    for (int64_t i = 0; i < element_count(a); i++)
        memset(taken + place_of(a, i) * size_of(a), 1, (size_t)size_of(a));
    bool shared = false;
    for (int64_t i = 0; i < element_count(b) && !shared; i++)
        shared = memchr(taken + place_of(b, i) * size_of(b), 1, (size_t)size_of(b)) != NULL;
    free(taken);
    return shared;
}

bool damage_addresses(generator *g, trial *t) {
    const role first = pick_role(g, t);
    const role second = pick_role(g, t);
    operand *host = &t->operands[first];
    operand *guest = &t->operands[second];
    const bool written = host->output || guest->output;
    const bool same_values = host->layout.dtype == guest->layout.dtype &&
                             takes_any_values(t, first) && takes_any_values(t, second);
    if (host == guest || shares_a_buffer(t, host) || shares_a_buffer(t, guest)) return false;
    if (!written && !same_values) return false;

    /* At the host's start, at its end, or a row further, give or take an element. */
    const int64_t axis = host->layout.rank ? below(g, (int)host->layout.rank) : 0;
    const int64_t span = host->layout.strides[axis] * host->layout.shape[axis];
    const int64_t steps[] = {0, 0, host->layout.strides[axis], span};
    const int64_t distance = steps[below(g, COUNT(steps))] + (one_in(g, 2) ? below(g, 3) - 1 : 0);
    move_into(host, guest, distance * size_of(host));
    annotate(" + %s %" PRId64 " elements into %s", guest->name, distance, host->name);
    return written && share_a_byte(host, guest) && !is_same_view(host, guest);
}

/* ---- Descriptors ----------------------------------------------------------------------------- */

/* Gives one of the case's extents a huge value in every tensor, each of which is then dense. */
static void stretch(generator *g, trial *t, char letter) {
    const int64_t extent = extreme(g);
    annotate(" + %c = %" PRId64, letter, extent);
    for (role which = X; which < ROLES; which++) {
        ef_tensor *view = &t->operands[which].view;
        uint64_t stride = 1;
        for (int64_t axis = view->rank - 1; axis >= 0; axis--) {
            if (t->operands[which].axes[axis] == letter) view->shape[axis] = extent;
            view->strides[axis] = (int64_t)stride;
            stride *= (uint64_t)view->shape[axis];
        }
    }
}

bool damage_views(generator *g, trial *t) {
    operand *tensor = &t->operands[pick_role(g, t)];
    ef_tensor *view = &tensor->view;
    const int axis = below(g, one_in(g, 4) ? EF_MAX_RANK : (int)view->rank + (view->rank == 0));
    const int field = below(g, 9);
    if (field >= 6) {
        stretch(g, t, (char)(axis < view->rank ? tensor->axes[axis] : 'M'));
        if (field == 8) stretch(g, t, "MNKDE"[below(g, 5)]);
        return false;
    }

    const char *const names[] = {"rank", "dtype", "device", "shape", "strides", "strides"};
    const int64_t value = extreme(g);
    const ef_tensor original = *view;
    annotate(" + %s.%s[%d] = %" PRId64, tensor->name, names[field], axis, value);
    switch (field) {
    case 0: view->rank = value; return value == original.rank;
    case 1: view->dtype = (ef_dtype)value; return view->dtype == original.dtype;
    case 2: view->device = (ef_device)value; return view->device == original.device;
    case 3: view->shape[axis] = value; return axis >= view->rank;
    default:
        view->strides[axis] = value;
        return axis >= view->rank || view->shape[axis] == 1 || element_count(tensor) == 0;
    }
}

bool damage_struct(generator *g, arguments *args) {
    const size_t known = args->size;
    size_t needed = known;
    while (needed > sizeof(size_t) && args->bytes[needed - 1] == 0) needed--;

    size_t size = one_in(g, 2) ? needed + (size_t)below(g, 64) : (size_t)below(g, (int)known + 64);
    if (!one_in(g, 4)) size = size / sizeof(size_t) * sizeof(size_t);
    const size_t poisoned = size > known && one_in(g, 3) ? size - 1 : size;
    memset(args->bytes + poisoned, POISON, sizeof args->bytes - poisoned);
    args->size = size;
    annotate(" + args.size = %zu of %zu, poisoned from %zu", size, known, poisoned);
    return size >= needed && poisoned == size;
}

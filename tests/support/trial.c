#include "trial.h"

#include <stdlib.h>

#include "dropout.h"
#include "estimate.h"
#include "family.h"

enum { WORKSPACE_GUARD = 256 };

/* Choices that no result may depend on. Each is made for half of the cases, by their hash. */
enum { TIGHT = 1, ON_STREAM = 2, MISALIGNED_WORKSPACE = 4, SIZED_WITHOUT_DATA = 8 };

trial *parse_trial(const char *description) {
    trial *t = allocate(1, sizeof *t);
    parse_case(description, t);
    t->hash = hash_text(description);
    t->exec.size = sizeof t->exec;
    t->exec.force_general = target.general;
    t->exec.stream = t->hash & ON_STREAM ? target.stream : NULL;
    return t;
}

void create_operands(trial *t) {
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        if (!tensor->present) continue;
        /* Stray writes show in guard bands, and stray reads only at the end of an allocation. */
        create_operand(tensor, options.quick || ((t->hash & TIGHT) && !tensor->output));
    }
}

void populate_trial(trial *t) {
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        if (tensor->present && (!tensor->output || (tensor->flags & ADDED_TO)))
            randomize(tensor, which);
    }
    seed_dropout_state(t);
    if (t->family->populate) t->family->populate(t);
}

trial *open_trial(const char *description) {
    trial *t = parse_trial(description);
    create_operands(t);
    populate_trial(t);
    return t;
}

void close_trial(trial *t) {
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) destroy_operand(&t->operands[which]);
    target_release(t->scratch, t->scratch_bytes);
    free(t);
}

void set_element(trial *t, role which, int64_t index, double value) {
    const operand *tensor = &t->operands[which];
    store_number(tensor->layout.dtype, tensor->before, place_of(tensor, index), value);
}

double input_element(const trial *t, role which, int64_t index) {
    const operand *tensor = &t->operands[which];
    return load_number(tensor->layout.dtype, tensor->before, place_of(tensor, index));
}

double result_element(const trial *t, role which, int64_t index) {
    const operand *tensor = &t->operands[which];
    return load_number(tensor->layout.dtype, tensor->after, place_of(tensor, index));
}

void upload_trial(const trial *t) {
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) upload(&t->operands[which]);
    target_wait("uploading");
}

void load_trial(trial *t) {
    if (is_backward(t) && t->family->compute_saved_inputs) t->family->compute_saved_inputs(t);
    upload_trial(t);
    if (t->family->after_load) t->family->after_load(t);
}

void reserve_saved(trial *t, int64_t bytes) {
    set_extent(t, 'Z', bytes);
    t->saved_bytes = bytes;
    default_axes(t, SAVED, "Z");
    t->operands[SAVED].present = t->operands[SAVED].output = true;
    t->operands[SAVED].flags = OPAQUE | OMITTED;
}

void load_saved(trial *t, int forward_entry, const role *written) {
    operand *saved = &t->operands[SAVED];
    if (!saved->present) return;
    trial forward = *t;
    forward.entry = forward_entry;
    forward.operands[Y].flags &= ~(unsigned)OMITTED;
    forward.exec = (ef_exec){.size = sizeof forward.exec, .force_general = target.general};

    ef_query query = {.size = sizeof query};
    check(invoke(&forward, EF_ARGS(ef_exec, .query = &query)) == EF_OK, "query refused: %s",
          ef_last_error());
    if (!check((int64_t)query.saved_size <= t->saved_bytes, "%zu bytes to save", query.saved_size))
        return;
    saved->layout.shape[0] = t->saved_bytes = forward.saved_bytes = (int64_t)query.saved_size;
    if (!is_backward(t)) return;

    call_trial(&forward);
    target_wait("the forward that saves");
    saved->output = false;
    for (; *written != ROLES; written++)
        if (has(t, *written)) adopt_contents(&t->operands[*written]);
}

/* ---- Planning -------------------------------------------------------------------------------- */

ef_path fused_product_path(const trial *t, const role *factors) {
    if (t->batch * t->m * t->n * t->k == 0) return 0;
    if (target.general || !(target.tuned || is_rtx(target.capability))) return EF_PATH_GENERAL;
    if (t->arithmetic == EF_F64) return target.cuda ? EF_PATH_GENERAL : 0;
    if (!target.cuda) return EF_PATH_TUNED;
    const ef_dtype dtype = t->operands[*factors].view.dtype;
    for (; *factors != ROLES; factors++)
        if (has(t, *factors) && t->operands[*factors].view.dtype != dtype) return 0;
    return dtype == EF_F32 ? EF_PATH_GENERAL : EF_PATH_TUNED;
}

ef_path product_path(const trial *t, const role *factors) {
    const ef_path path = fused_product_path(t, factors);
    return path == EF_PATH_TUNED && !target.tuned ? 0 : path;
}

static ef_status ask(const trial *t, ef_query *query) {
    ef_exec exec = t->exec;
    *query = (ef_query){.size = sizeof *query};
    exec.query = query;
    return invoke(t, &exec);
}

static ef_status ask_without_data(const trial *t, ef_query *query) {
    trial bare = *t;
    for (role which = X; which < ROLES; which++) bare.operands[which].view.data = NULL;
    return ask(&bare, query);
}

static void shrink_workspace(trial *t) {
    ef_query query;
    t->exec.max_workspace = 1024;
    while (ask_without_data(t, &query) == EF_WORKSPACE_TOO_SMALL &&
           t->exec.max_workspace >> 40U == 0)
        t->exec.max_workspace *= 2;
}

void give_workspace(trial *t, size_t bytes) {
    const int64_t front = WORKSPACE_GUARD + (t->hash & MISALIGNED_WORKSPACE ? 1 : 0);
    target_release(t->scratch, t->scratch_bytes);
    t->scratch_bytes = front + (int64_t)bytes + (options.quick ? 0 : WORKSPACE_GUARD);
    t->scratch = target_allocate(t->scratch_bytes);
    target_fill(t->scratch, POISON, t->scratch_bytes);
    target_wait("filling the workspace");
    t->exec.workspace = t->scratch + front;
    t->exec.workspace_size = bytes;
}

bool plan_trial(trial *t) {
    t->exec.workspace = NULL;
    t->exec.workspace_size = 0;
    if (t->shrink) shrink_workspace(t);
    ef_query bare;
    if (ask(t, &t->query) != EF_OK) return check(false, "query refused: %s", ef_last_error());
    if (ask_without_data(t, &bare) != EF_OK)
        return check(false, "query without data refused: %s", ef_last_error());

    const ef_path path = t->family->promised_path ? t->family->promised_path(t) : 0;
    const size_t needed = t->query.workspace_size;
    const size_t limit = t->exec.max_workspace;
    check(!path || (t->query.path == path && bare.path == path),
          "%s | path %d, and %d without data, want %d", t->query.kernels, t->query.path, bare.path,
          path);
    check(limit ? needed <= limit && bare.workspace_size <= limit : needed <= bare.workspace_size,
          "%s | workspace %zu, and %zu without data, under a limit of %zu", t->query.kernels,
          needed, bare.workspace_size, limit);
    check(!limit || needed + t->query.saved_size <= limit, "%zu bytes saved, beyond the limit",
          t->query.saved_size);
    if (!t->own_workspace)
        give_workspace(t, t->hash & SIZED_WITHOUT_DATA ? bare.workspace_size : needed);
    return true;
}

/* ---- Running and checking -------------------------------------------------------------------- */

bool call_trial(trial *t) {
    const ef_status status = invoke(t, &t->exec);
    if (status == EF_DEVICE_FAILURE) abandon("%s | %s", t->query.kernels, ef_last_error());
    return check(status == EF_OK, "%s | status %d: %s", t->query.kernels, status, ef_last_error());
}

void fetch_trial(trial *t) {
    target_wait(t->query.kernels);
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) download(&t->operands[which]);
}

static bool is_poison(const char *start, const char *end) {
    unsigned char band[WORKSPACE_GUARD + 1];
    target_copy(band, start, end - start);
    for (int64_t i = 0; i < end - start; i++)
        if (band[i] != POISON) return false;
    return true;
}

static bool check_workspace_guards(const trial *t) {
    const char *start = t->exec.workspace;
    return check(!start ||
                     (is_poison(t->scratch, start) &&
                      is_poison(start + t->exec.workspace_size, t->scratch + t->scratch_bytes)),
                 "%s | stray write beside the workspace", t->query.kernels);
}

static const operand *owner_of(const operand *tensor) {
    while (tensor->twin) tensor = tensor->twin;
    return tensor;
}

static bool check_buffer(const trial *t, const operand *owner) {
    const operand *writers[ROLES + 1] = {0};
    int count = 0;
    for (role which = X; which < ROLES; which++)
        if (is_output(t, which) && owner_of(&t->operands[which]) == owner)
            writers[count++] = &t->operands[which];
    return check_untouched(owner, writers, t->query.kernels);
}

static void start_expectation(const trial *t, operand *output) {
    free(output->expected);
    output->expected = allocate((size_t)output->length, sizeof(estimate));
    const double tolerance = sum_tolerance(formats[t->arithmetic].roundoff, t->batch * t->m + t->n);
    for (int64_t place = 0; (output->flags & ADDED_TO) && place < output->length; place++)
        accumulate(&output->expected[place],
                   exact(load_number(output->layout.dtype, output->before, place)), tolerance);
}

static bool is_predictable(const trial *t, role which) {
    return is_output(t, which) && !(t->operands[which].flags & OPAQUE);
}

void expect_outputs(trial *t) {
    for (role which = X; which < ROLES; which++)
        if (is_predictable(t, which)) start_expectation(t, &t->operands[which]);
    t->family->compute_expected(t);
}

bool check_trial(trial *t) {
    fetch_trial(t);
    expect_outputs(t);
    for (role which = X; which < ROLES; which++) {
        const operand *tensor = &t->operands[which];
        if (is_predictable(t, which) && options.margin > 0)
            report_margin(tensor->name, worst_error(tensor));
        if (is_predictable(t, which) && !check_elements(tensor, t->query.kernels)) return false;
        if (tensor->present && !tensor->twin && !check_buffer(t, tensor)) return false;
    }
    return check_workspace_guards(t);
}

bool check_unwritten(trial *t) {
    fetch_trial(t);
    for (role which = X; which < ROLES; which++)
        if (has(t, which) && !check_untouched(&t->operands[which], NULL, "a refused call"))
            return false;
    return check_workspace_guards(t);
}

bool check_same_bits(trial *t, const trial *model) {
    fetch_trial(t);
    for (role which = X; which < ROLES; which++) {
        const operand *tensor = &t->operands[which];
        if (!is_predictable(t, which)) continue;
        const size_t bytes = (size_t)(tensor->length * formats[tensor->layout.dtype].size);
        if (memcmp(tensor->after, model->operands[which].after, bytes) != 0)
            return check(false, "%s | %s has other bits", model->query.kernels, tensor->name);
    }
    return true;
}

bool run_trial(trial *t) {
    load_trial(t);
    return plan_trial(t) && call_trial(t) && check_trial(t);
}

void run_case(const char *description) {
    trial *t = open_trial(description);
    run_trial(t);
    close_trial(t);
}

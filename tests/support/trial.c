#include "trial.h"

#include <stdlib.h>

#include "notation.h"
#include "reference.h"

enum { WORKSPACE_GUARD = 256 };

/* Choices that no result may depend on. Each is made for half of the cases, by their hash. */
enum { TIGHT = 1, ON_STREAM = 2, MISALIGNED_WORKSPACE = 4, SIZED_WITHOUT_DATA = 8 };

trial *open_trial(const char *description) {
    trial *t = allocate(1, sizeof *t);
    parse_case(description, t);
    t->hash = hash_text(description);
    t->exec.size = sizeof t->exec;
    t->exec.force_general = target.general;
    t->exec.stream = t->hash & ON_STREAM ? target.stream : NULL;
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        if (!tensor->present) continue;
        /* Stray writes show in guard bands, and stray reads only at the end of an allocation. */
        create_operand(tensor, options.quick || ((t->hash & TIGHT) && !tensor->output));
        if (!tensor->output || (tensor->flags & ADDED_TO)) randomize(tensor, which);
    }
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

void load_trial(trial *t) {
    if (is_backward(t)) compute_saved_inputs(t);
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) upload(&t->operands[which]);
    target_wait("uploading");
}

/* ---- Planning -------------------------------------------------------------------------------- */

static bool varies_along(const ef_tensor *tensor, int64_t axis) {
    return axis >= 0 && tensor->shape[axis] > 1 && tensor->strides[axis] != 0;
}

static bool hopper_fuses_softmax(const trial *t) {
    const ef_tensor *y = &t->operands[Y].view;
    if (has(t, Y) &&
        (y->dtype != t->operands[X].view.dtype || (t->n > 1 && y->strides[y->rank - 1] != 1)))
        return false;
    /* When M is 1, a batch axis may serve as the rows. */
    const ef_tensor *bias = &t->operands[BIAS].view;
    for (int64_t axis = t->m > 1 ? bias->rank - 2 : 0; axis < bias->rank - 1; axis++)
        if (varies_along(bias, axis)) return false;
    return true;
}

/* The path that the documentation promises, or 0. */
static ef_path promised_path(const trial *t) {
    if (!has_product(t) || t->batch * t->m * t->n * t->k == 0) return 0;
    if (is_backward(t) && !has(t, DX) && !has(t, DWEIGHT)) return 0;
    if (target.general || !target.tuned) return EF_PATH_GENERAL;
    if (t->arithmetic == EF_F64) return target.cuda ? EF_PATH_GENERAL : 0;
    if (!target.cuda) return EF_PATH_TUNED;

    const ef_dtype dtype = t->operands[X].view.dtype;
    if (t->operands[WEIGHT].view.dtype != dtype) return 0;
    if (has(t, DY) && t->operands[DY].view.dtype != dtype) return 0;
    if (dtype == EF_F32) return EF_PATH_GENERAL;
    return t->entry != LINEAR_SOFTMAX || hopper_fuses_softmax(t) ? EF_PATH_TUNED : 0;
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

static void give_workspace(trial *t, size_t bytes) {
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

    const ef_path path = promised_path(t);
    const size_t needed = t->query.workspace_size;
    const size_t limit = t->exec.max_workspace;
    check(!path || (t->query.path == path && bare.path == path),
          "%s | path %d, and %d without data, want %d", t->query.kernels, t->query.path, bare.path,
          path);
    check(limit ? needed <= limit && bare.workspace_size <= limit : needed <= bare.workspace_size,
          "%s | workspace %zu, and %zu without data, under a limit of %zu", t->query.kernels,
          needed, bare.workspace_size, limit);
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

static const operand *writer_of(const trial *t, const operand *tensor) {
    for (role which = X; which < ROLES; which++)
        if (t->operands[which].twin == tensor) return &t->operands[which];
    return tensor->output ? tensor : NULL;
}

bool check_trial(trial *t) {
    fetch_trial(t);
    compute_expected(t);
    for (role which = X; which < ROLES; which++) {
        const operand *tensor = &t->operands[which];
        if (!tensor->present) continue;
        if (tensor->output && !check_elements(tensor, t->query.kernels)) return false;
        if (!check_untouched(tensor, writer_of(t, tensor), t->query.kernels)) return false;
    }
    return check_workspace_guards(t);
}

bool check_same_bits(trial *t, const trial *model) {
    fetch_trial(t);
    for (role which = X; which < ROLES; which++) {
        const operand *tensor = &t->operands[which];
        if (!tensor->present || !tensor->output) continue;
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

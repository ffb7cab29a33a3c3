/* Bad input gets a status and a message that names the argument, and nothing is written. */
#include <ctype.h>

#include "suites.h"
#include "support/family.h"

static bool is_word_character(char c) { return isalnum((unsigned char)c) || c == '_'; }

static bool mentions(const char *message, const char *word) {
    for (const char *at = strstr(message, word); at; at = strstr(at + 1, word))
        if ((at == message || !is_word_character(at[-1])) && !is_word_character(at[strlen(word)]))
            return true;
    return false;
}

static void expect_message(const trial *t, ef_status got, ef_status want, const char *culprit) {
    char function[TEXT_SIZE] = "";
    append(function, "ef_%s", name_of(t));
    const char *message = ef_last_error();
    if (check(got == want, "a bad %s gave status %d, want %d", culprit, got, want))
        check(mentions(message, function) && mentions(message, culprit),
              "\"%s\" does not name %s and %s", message, function, culprit);
}

static void expect_refusal(const trial *t, ef_status want, const char *culprit) {
    expect_message(t, invoke(t, &t->exec), want, culprit);
}

static trial *open_loaded(const char *description) {
    trial *t = open_trial(description);
    load_trial(t);
    return t;
}

static void close_unwritten(trial *t) {
    check_unwritten(t);
    close_trial(t);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum fault {
    NO_DTYPE,
    UNKNOWN_DTYPE,
    OTHER_KIND_OF_DTYPE,
    NEGATIVE_RANK,
    EXCESSIVE_RANK,
    NEGATIVE_EXTENT,
    WRONG_EXTENT,
    OVERFLOWING_SHAPE,
    OVERFLOWING_STRIDE,
    NULL_DATA,
    MISALIGNED_DATA,
    OTHER_DEVICE,
    UNKNOWN_DEVICE,
    REPEATED_ELEMENTS,
    OVERLAPS_AN_INPUT,
    HALF_STATISTIC,
    FAULTS,
} fault;

static role first_input(const trial *t) {
    role which = X;
    while (!is_passed(t, which) || is_output(t, which)) which++;
    return which;
}

static bool gives_the_shape(const trial *t, role which) {
    const char *names = t->family->entry_points[t->entry].shaped_by;
    return names && mentions(names, t->operands[which].name);
}

/* Returns false if the fault does not apply to this tensor. */
static bool spoil(trial *t, role which, fault kind) {
    const bool output = t->operands[which].output;
    ef_tensor *view = &t->operands[which].view;
    switch (kind) {
    case NO_DTYPE: view->dtype = 0; return true;
    case UNKNOWN_DTYPE: view->dtype = 99; return true;
    case OTHER_KIND_OF_DTYPE: view->dtype = view->dtype == EF_I64 ? EF_F32 : EF_I32; return true;
    case NEGATIVE_RANK: view->rank = -1; return true;
    case EXCESSIVE_RANK: view->rank = EF_MAX_RANK + 1; return true;
    case NEGATIVE_EXTENT: view->shape[0] = -1; return true;

    case WRONG_EXTENT: view->shape[view->rank - 1]--; return !gives_the_shape(t, which);
    case OVERFLOWING_SHAPE: view->shape[0] = INT64_MAX / 2; return true;
    case OVERFLOWING_STRIDE: view->strides[view->shape[0] == 1] = INT64_MIN / 2; return true;
    case NULL_DATA: view->data = NULL; return true;
    case MISALIGNED_DATA: view->data = (char *)view->data + 2; return which != MASK;
    case OTHER_DEVICE: view->device = target.cuda ? EF_CPU : EF_CUDA(0); return true;
    case UNKNOWN_DEVICE: view->device = -5; return true;
    case REPEATED_ELEMENTS: view->strides[view->shape[0] == 1] = 0; return output;
    case OVERLAPS_AN_INPUT:
        view->data = (float *)t->operands[first_input(t)].view.data + 2;
        return output;
    default: view->dtype = EF_BF16; return facts_of(t, which)->statistic;
    }
}

static void each_fault_in_each_tensor(const char *description) {
    trial *t = open_loaded(description);
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        const ef_tensor good = tensor->view;
        for (fault kind = NO_DTYPE; is_passed(t, which) && kind < FAULTS; kind++) {
            if (spoil(t, which, kind)) expect_refusal(t, EF_INVALID_ARGUMENT, tensor->name);
            tensor->view = good;
        }
    }
    close_unwritten(t);
    run_case(description); /* so the faults were the only cause */
}

static const char *current_culprit;

static void refused_call(const char *description) {
    trial *t = open_trial(description);
    upload_trial(t);
    expect_refusal(t, EF_INVALID_ARGUMENT, current_culprit);
    close_unwritten(t);
}

/* ---- Options and structs --------------------------------------------------------------------- */

static void expect_enumerator(trial *t, const char *name, int32_t *field, int32_t last) {
    *field = -1;
    expect_refusal(t, EF_INVALID_ARGUMENT, name);
    *field = last + 1;
    expect_refusal(t, EF_INVALID_ARGUMENT, name);
    *field = 0;
}

static void unknown_enumerators(const char *description) {
    trial *t = open_loaded(description);
    if (has(t, TARGET))
        expect_enumerator(t, "reduction", &t->reduction, EF_REDUCE_MEAN_OR_NAN);
    else
        expect_enumerator(t, "activation", &t->activation, LAST_ACTIVATION);
    if (has(t, X_PREACTIVATION))
        expect_enumerator(t, "x_activation", &t->x_activation, LAST_ACTIVATION);
    if (has(t, D0)) {
        expect_enumerator(t, "final_activation", &t->final_activation, LAST_ACTIVATION);
        expect_enumerator(t, "d0_combine", &t->d0_combine, EF_COMBINE_MULTIPLY);
        expect_enumerator(t, "d1_combine", &t->d1_combine, EF_COMBINE_MULTIPLY);
    }
    close_unwritten(t);
}

static void bad_structs(const char *description) {
    trial *t = open_loaded(description);
    expect_message(t, call_entry_point(t, NULL, NULL), EF_INVALID_ARGUMENT, "args");

    arguments args;
    fill_arguments(t, &args);
    const size_t size = args.size;
    args.size = 0;
    expect_message(t, call_entry_point(t, &args, NULL), EF_INVALID_ARGUMENT, "size");
    args.size = sizeof(size_t) + sizeof(void *) / 2;
    expect_message(t, call_entry_point(t, &args, NULL), EF_INVALID_ARGUMENT, "size");
    args.size = size + 8;
    args.bytes[size + 5] = 1;
    expect_message(t, call_entry_point(t, &args, NULL), EF_INVALID_ARGUMENT, "size");

    const size_t reserved = t->family->entry_points[t->entry].reserved;
    if (reserved) {
        args.size = size;
        args.bytes[reserved] = 1;
        expect_message(t, call_entry_point(t, &args, NULL), EF_INVALID_ARGUMENT, "reserved");
    }

    struct {
        ef_exec known;
        int64_t unknown;
    } later = {{.size = sizeof later}, 1};
    expect_message(t, invoke(t, &later.known), EF_INVALID_ARGUMENT, "exec");
    expect_message(t, invoke(t, &(ef_exec){0}), EF_INVALID_ARGUMENT, "exec");
    expect_message(t, invoke(t, EF_ARGS(ef_exec, .query = &(ef_query){0})), EF_INVALID_ARGUMENT,
                   "query");
    close_unwritten(t);
}

static void bad_workspaces(const char *description) {
    trial *t = open_loaded(description);
    if (plan_trial(t) && CHECK(t->query.workspace_size > 0)) {
        const ef_exec good = t->exec;
        t->exec.workspace_size = t->query.workspace_size - 1;
        expect_refusal(t, EF_WORKSPACE_TOO_SMALL, "workspace");

        t->exec = good;
        t->exec.max_workspace = 1;
        expect_refusal(t, EF_WORKSPACE_TOO_SMALL, "max_workspace");

        t->exec = good;
        t->exec.workspace = NULL;
        expect_refusal(t, EF_INVALID_ARGUMENT, "workspace");
        t->exec.workspace = t->operands[X].view.data;
        expect_refusal(t, EF_INVALID_ARGUMENT, "workspace");
        t->exec.workspace = t->operands[DX].view.data;
        expect_refusal(t, EF_INVALID_ARGUMENT, "workspace");
        t->exec = good;
    }
    close_unwritten(t);
}

static void bad_saved_buffers(const char *description) {
    trial *t = open_loaded(description);
    if (has(t, SAVED)) { /* a device may have no use for one */
        t->saved_bytes /= 2;
        CHECK(invoke(t, &t->exec) != EF_OK && strstr(ef_last_error(), "saved"));
        t->saved_bytes *= 2;
        t->operands[SAVED].origin++;
        expect_refusal(t, EF_INVALID_ARGUMENT, "saved");
        t->operands[SAVED].origin--;
    }
    close_unwritten(t);
}

static void missing_device(const char *description) {
    trial *t = open_loaded(description);
    for (role which = X; which < ROLES; which++) t->operands[which].view.device = EF_CUDA(999);
    CHECK(invoke(t, NULL) == EF_DEVICE_UNAVAILABLE);
    CHECK(strstr(ef_last_error(), "999") != NULL);
    close_unwritten(t);
}

static void refuse_listed(const case_lists *cases) {
    for_each_listed("bad tensors", cases->full_calls, each_fault_in_each_tensor);
    for_each_listed("bad structs", cases->full_calls, bad_structs);
    for_each_listed("bad options", cases->enumerated, unknown_enumerators);
    for (const bad_call *bad = cases->bad_calls; bad && bad->culprit; bad++) {
        current_culprit = bad->culprit;
        for_each_case("bad call", bad->pattern, refused_call);
    }
}

void test_refusals(void) {
    for (int i = 0; families[i]; i++) refuse_listed(families[i]->cases);
    for_each_case("bad saved buffer",
                  "{linear_cross_entropy lse,linear_cross_entropy_backward dloss dx} bf16 M=64 "
                  "N=512 K=64 save",
                  bad_saved_buffers);
    for_each_case(
        "bad workspace",
        "{linear_backward activation=gelu,linear_softmax_backward lse dy} dx" REFUSED_SIZE,
        bad_workspaces);
    for_each_case("missing device", "{linear,softmax y}" REFUSED_SIZE, missing_device);
}

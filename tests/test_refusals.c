/* Bad input gets a status and a message that names the argument, and nothing is written. */
#include <ctype.h>

#include "suites.h"
#include "support/notation.h"

#define SHAPE " M=4 N=6 K=8"

/* Each entry point with every tensor that it takes. */
static const char full_calls[] =
    "{linear bias d0 d1 product preactivation,"
    "linear_backward preactivation activation=silu x_activation=relu dx dweight dbias dd0 dd1,"
    "linear_softmax bias y lse lse_remainder,"
    "linear_softmax_backward y lse lse_remainder dy dlse dx dweight dbias,"
    "linear_exp bias lse_remainder,"
    "linear_exp_backward y lse_remainder dx dweight dbias dlse,"
    "softmax y lse lse_remainder,"
    "softmax_backward y lse lse_remainder dy dlse dx}" SHAPE;

static bool is_word_character(char c) { return isalnum((unsigned char)c) || c == '_'; }

static bool mentions(const char *message, const char *word) {
    for (const char *at = strstr(message, word); at; at = strstr(at + 1, word))
        if ((at == message || !is_word_character(at[-1])) && !is_word_character(at[strlen(word)]))
            return true;
    return false;
}

static void expect_message(const trial *t, ef_status got, ef_status want, const char *culprit) {
    char function[TEXT_SIZE] = "";
    append(function, "ef_%s", entry_points[t->entry].name);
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
    fetch_trial(t);
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) check_untouched(&t->operands[which], NULL, "a refused call");
    close_trial(t);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef enum fault {
    NO_DTYPE,
    UNKNOWN_DTYPE,
    INTEGER_DTYPE,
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
    OVERLAPS_X,
    HALF_STATISTIC,
    FAULTS,
} fault;

/* Returns false if the fault does not apply to this tensor. */
static bool spoil(trial *t, role which, fault kind) {
    const bool output = t->operands[which].output;
    ef_tensor *view = &t->operands[which].view;
    switch (kind) {
    case NO_DTYPE: view->dtype = 0; return true;
    case UNKNOWN_DTYPE: view->dtype = 99; return true;
    case INTEGER_DTYPE: view->dtype = EF_I32; return true;
    case NEGATIVE_RANK: view->rank = -1; return true;
    case EXCESSIVE_RANK: view->rank = EF_MAX_RANK + 1; return true;
    case NEGATIVE_EXTENT: view->shape[0] = -1; return true;
    /* Without a product, x alone gives the shape, and the others take the blame. */
    case WRONG_EXTENT: view->shape[view->rank - 1]--; return which != X || has(t, WEIGHT);
    case OVERFLOWING_SHAPE: view->shape[0] = INT64_MAX / 2; return true;
    case OVERFLOWING_STRIDE: view->strides[0] = INT64_MIN / 2; return true;
    case NULL_DATA: view->data = NULL; return true;
    case MISALIGNED_DATA: view->data = (char *)view->data + 2; return true;
    case OTHER_DEVICE: view->device = target.cuda ? EF_CPU : EF_CUDA(0); return true;
    case UNKNOWN_DEVICE: view->device = -5; return true;
    case REPEATED_ELEMENTS: view->strides[0] = 0; return output;
    case OVERLAPS_X: view->data = (float *)t->operands[X].view.data + 1; return output;
    default: view->dtype = EF_BF16; return roles[which].statistic;
    }
}

static void each_fault_in_each_tensor(const char *description) {
    trial *t = open_loaded(description);
    for (role which = X; which < ROLES; which++) {
        operand *tensor = &t->operands[which];
        const ef_tensor good = tensor->view;
        for (fault kind = NO_DTYPE; tensor->present && kind < FAULTS; kind++) {
            if (spoil(t, which, kind)) expect_refusal(t, EF_INVALID_ARGUMENT, tensor->name);
            tensor->view = good;
        }
    }
    close_unwritten(t);
    run_case(description); /* so the faults were the only cause */
}

/* Cases that the notation can spell, with the argument that is at fault. */
static const struct {
    const char *culprit, *pattern;
} bad_calls[] = {
    {"x", "{linear,linear_softmax y,linear_exp,softmax y,linear_backward dweight,"
          "linear_backward activation=gelu dx,linear_softmax_backward lse dy dx,"
          "linear_exp_backward dx,softmax_backward lse dy dx} x:omit" SHAPE},
    {"weight", "{linear,linear_softmax y,linear_exp,linear_backward dx} weight:omit" SHAPE},
    {"y", "{linear y:omit,linear_exp y:omit,linear_softmax,softmax,linear_softmax_backward dy dx,"
          "softmax_backward dy dx}" SHAPE},
    {"dy", "{linear_backward,linear_exp_backward,linear_softmax_backward y,softmax_backward y}"
           " dy:omit dx" SHAPE},
    {"lse", "{linear_exp lse:omit,linear_exp_backward lse:omit dx,linear_softmax y lse_remainder,"
            "softmax y lse_remainder,linear_softmax_backward bf16 log y dy dx}" SHAPE},
    {"x_preactivation", "linear_backward x_activation=gelu x_preactivation:omit dx" SHAPE},
    {"d0", "linear_backward d0:omit d0_combine=multiply dd0" SHAPE},
    {"scale", "{linear,linear_backward dx,linear_softmax y,linear_softmax_backward y dy dx,"
              "linear_exp,linear_exp_backward dx} scale=nan" SHAPE},
    {"weight", "linear {weight:f64,f64 weight:f32,A=2 B=3 x[AMK] weight[BNK]}" SHAPE},
    {"bias", "linear A=2 {bias[M],bias[AMN],bias:f64}" SHAPE},
    {"y", "linear A=2 {y[NM],y[N],y[1N],y[AMN],x[AMK] y[MN]}" SHAPE},
    {"y", "{linear y:@x,linear y:@weight,linear bias[MN] y:@bias,linear_softmax y:@x,"
          "linear_exp y:@x} M=8 N=8 K=8"},
    {"preactivation", "linear {preactivation:@y,d0 preactivation:@d0}" SHAPE},
    {"dx", "{linear_backward dx:@dy,linear_backward dweight dx:@x,softmax_backward y dy dx:@dy:add}"
           " M=8 N=8 K=8"},
    {"threads", "linear threads=-1" SHAPE},
};

static const char *current_culprit;

static void bad_call(const char *description) {
    trial *t = open_trial(description);
    for (role which = X; which < ROLES; which++)
        if (has(t, which)) upload(&t->operands[which]);
    expect_refusal(t, EF_INVALID_ARGUMENT, current_culprit);
    close_unwritten(t);
}

/* ---- Options and structs --------------------------------------------------------------------- */

static void unknown_enumerators(const char *description) {
    trial *t = open_loaded(description);
    const struct {
        const char *name;
        int32_t *field, too_large;
    } fields[] = {
        {"activation", &t->activation, EF_GELU_TANH + 1},
        {"final_activation", &t->final_activation, EF_GELU_TANH + 1},
        {"d0_combine", &t->d0_combine, EF_MULTIPLY + 1},
        {"d1_combine", &t->d1_combine, EF_MULTIPLY + 1},
        {"x_activation", &t->x_activation, EF_GELU_TANH + 1},
    };
    for (int i = 0; i < COUNT(fields) - !is_backward(t); i++) {
        *fields[i].field = -1;
        expect_refusal(t, EF_INVALID_ARGUMENT, fields[i].name);
        *fields[i].field = fields[i].too_large;
        expect_refusal(t, EF_INVALID_ARGUMENT, fields[i].name);
        *fields[i].field = 0;
    }
    close_unwritten(t);
}

static void bad_structs(const char *description) {
    trial *t = open_loaded(description);
    expect_message(t, call_entry_point(t->entry, NULL, NULL), EF_INVALID_ARGUMENT, "args");

    arguments args;
    fill_arguments(t, &args);
    const size_t size = args.size;
    args.size = 0;
    expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "size");
    args.size = size + 8;
    args.bytes[size + 5] = 1;
    expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "size");

    /* Wherever `reserved` exists, it is the last field. */
    if (t->entry != LINEAR && t->entry != LINEAR_SOFTMAX && t->entry < SOFTMAX) {
        args.size = size;
        args.bytes[size - 1] = 1;
        expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "reserved");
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

void test_refusals(void) {
    for_each_case("bad tensors", full_calls, each_fault_in_each_tensor);
    for_each_case("bad structs", full_calls, bad_structs);
    for (int i = 0; i < COUNT(bad_calls); i++) {
        current_culprit = bad_calls[i].culprit;
        for_each_case("bad call", bad_calls[i].pattern, bad_call);
    }
    for_each_case("bad options", "{linear,linear_backward x_preactivation dx} d0 d1" SHAPE,
                  unknown_enumerators);
    for_each_case("bad workspace",
                  "{linear_backward activation=gelu,linear_softmax_backward lse dy} dx" SHAPE,
                  bad_workspaces);
    for_each_case("missing device", "{linear,softmax y}" SHAPE, missing_device);
}

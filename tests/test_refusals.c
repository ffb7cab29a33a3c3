/* Bad input gets a status and a message that names the argument, and nothing is written. */
#include <ctype.h>

#include "suites.h"
#include "support/notation.h"

#define LOSSES                                                                                     \
    "{cross_entropy,cross_entropy_backward dloss dlogits,linear_cross_entropy "                    \
    "loss,linear_cross_entropy_backward dloss dx}"
#define ATTENTIONS "{attention,attention_backward dq} B=2 H=4 M=3 N=5 D=8"
#define SHAPE " M=4 N=6 K=8"

/* Each entry point with every tensor that it takes. */
static const char full_calls[] =
    "{linear bias d0 d1 product preactivation,"
    "linear_backward preactivation activation=silu x_activation=relu dx dweight dbias dd0 dd1,"
    "linear_softmax bias y lse lse_remainder,"
    "linear_softmax_backward y lse lse_remainder dy dlse dx dweight dbias,"
    "linear_exp bias lse_remainder,"
    "linear_exp_backward y lse_remainder dx dweight dbias dgiven_lse,"
    "softmax y lse lse_remainder,"
    "softmax_backward y lse lse_remainder dy dlse dx,"
    "softmax bias mask y,softmax_backward lse_is_given mask dy dx dbias dgiven_lse,"
    "glu,glu_backward dvalue dgate,"
    "linear_glu gate_bias value_bias gate value,gated_mlp P=3 gate_bias value_bias down_bias gate "
    "value,"
    "linear_glu_backward gate value dx dgate_weight dvalue_weight dgate_bias dvalue_bias,"
    "gated_mlp_backward P=3 gate value dx dgate_weight dvalue_weight ddown_weight ddown_bias,"
    "cross_entropy reduction=none class_weights lse lse_remainder dloss dlogits,"
    "cross_entropy_backward reduction=none class_weights lse_remainder dloss dlse dlogits,"
    "linear_cross_entropy reduction=none class_weights loss lse lse_remainder entropy prediction"
    " top_score target_score score_sum dloss dlse dentropy dx dweight dbias,"
    "linear_cross_entropy_backward reduction=none class_weights lse_remainder dloss dlse dentropy"
    " dx dweight dbias}" SHAPE;

static const char full_attention_calls[] =
    "{attention lse lse_remainder,attention_backward lse_remainder dlse dq dk dv dbias dsinks}"
    " H=4 G=2 M=6 N=6 D=4 bias mask sinks key_lengths:i64 dropout=0.5"
    " {B=2,S=3 query_starts:i64 key_starts:i64}";
static const char full_merges[] =
    "{merge_attention lse lse_remainder,merge_attention_backward dy dlse dpart_y dpart_lse}"
    " P=2 H=2 M=3 E=4 part_lse_remainder";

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
    while (!has(t, which)) which++;
    return which;
}

/* Whether the others take the blame if this tensor's last extent is wrong. */
static bool gives_the_shape(const trial *t, role which) {
    if (has(t, Q)) return which == Q || which == V || which == QUERY_STARTS;
    if (which == first_input(t)) return !has(t, WEIGHT);
    return which == DOWN_WEIGHT;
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
    default: view->dtype = EF_BF16; return roles[which].statistic;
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

/* Cases that the notation can spell, with the argument that is at fault. */
static const struct {
    const char *culprit, *pattern;
} bad_calls[] = {
    {"x", "{linear,linear_softmax y,linear_exp,softmax y,linear_backward dweight,"
          "linear_backward activation=gelu dx,linear_softmax_backward lse dy dx,"
          "linear_softmax_backward y lse dlse dx,linear_exp_backward dx,"
          "softmax_backward lse dy dx} x:omit" SHAPE},
    {"weight", "{linear,linear_softmax y,linear_exp,linear_backward dx} weight:omit" SHAPE},
    {"y", "{linear y:omit,linear_exp y:omit,linear_softmax,softmax,linear_softmax_backward dy dx,"
          "softmax_backward dy dx}" SHAPE},
    {"dy", "{linear_backward,linear_exp_backward,linear_softmax_backward y,softmax_backward y}"
           " dy:omit dx" SHAPE},
    {"lse", "{linear_exp lse:omit,linear_exp_backward lse:omit dx,linear_softmax y lse_remainder,"
            "softmax y lse_remainder,linear_softmax_backward bf16 log y dy dx,"
            "linear_softmax_backward y dlse dx}" SHAPE},
    {"x_preactivation", "linear_backward x_activation=gelu x_preactivation:omit dx" SHAPE},
    {"d0", "linear_backward d0:omit d0_combine=multiply dd0" SHAPE},
    {"scale", "{linear,linear_backward dx,linear_softmax y,linear_softmax_backward y dy dx,"
              "linear_exp,linear_exp_backward dx} scale={nan,inf,-1e19}" SHAPE},
    {"weight", "linear {weight:f64,f64 weight:f32,A=2 B=3 x[AMK] weight[BNK]}" SHAPE},
    {"bias", "linear A=2 {bias[M],bias[AMN],bias:f64}" SHAPE},
    {"y", "linear A=2 {y[NM],y[N],y[1N],y[AMN],x[AMK] y[MN]}" SHAPE},
    {"y", "{linear y:@x,linear y:@weight,linear bias[MN] y:@bias,linear_softmax y:@x,"
          "linear_exp y:@x} M=8 N=8 K=8"},
    {"preactivation", "linear {preactivation:@y,d0 preactivation:@d0}" SHAPE},
    {"dx", "{linear_backward dx:@dy,linear_backward dweight dx:@x,softmax_backward y dy dx:@dy:add}"
           " M=8 N=8 K=8"},
    {"threads", "linear threads=-1" SHAPE},
    {"axis", "{softmax y,softmax_backward y dy dx,cross_entropy,cross_entropy_backward dloss "
             "dlogits} axis={2,-3}" SHAPE},
    {"scale", "{softmax y,softmax_backward y dy dx} scale={nan,inf,-1e19}" SHAPE},
    {"lse", "softmax lse_is_given lse:omit y" SHAPE},
    {"dlse", "softmax_backward lse_is_given dy dlse dx" SHAPE},
    {"dgiven_lse", "softmax_backward dy dgiven_lse" SHAPE},
    {"y", "softmax {bias y:@bias,axis=0 lse_is_given}" SHAPE},
    {"gate", "{glu,glu_backward dgate} gate:omit" SHAPE},
    {"value", "{glu value:omit,linear_glu gate,gated_mlp gate,linear_glu_backward gate value:omit "
              "dx}" SHAPE},
    {"y", "{glu y[N],linear_glu y:@x,gated_mlp y:@x} M=8 N=8 K=8 P=8"},
    {"dgate", "glu_backward {dgate:@gate:add,dvalue dgate:@dvalue}" SHAPE},
    {"value_weight",
     "{linear_glu,gated_mlp} {value_weight:omit,value_weight[MK],value_weight:f64}" SHAPE},
    {"down_weight",
     "{gated_mlp,gated_mlp_backward dx} P=3 {down_weight:omit,down_weight[PK]}" SHAPE},
    {"target", LOSSES " target:omit" SHAPE},
    {"temperature", LOSSES " temperature={0,-1,nan,inf,1e-19}" SHAPE},
    {"softcap", LOSSES " softcap={0,-1,nan,1e19,1e-19}" SHAPE},
    {"label_smoothing", LOSSES " label_smoothing={-0.1,1.1,nan}" SHAPE},
    {"z_loss", LOSSES " z_loss={nan,inf}" SHAPE},
    {"divisor", LOSSES " divisor[M]" SHAPE},
    {"divisor", LOSSES " divisor reduction={sum,mean_or_nan}" SHAPE},
    {"loss", "{cross_entropy,linear_cross_entropy} {f64 loss:bf16,f32 loss:f64}" SHAPE},
    {"class_weights", LOSSES " class_weights[K]" SHAPE},
    {"loss", "{cross_entropy,linear_cross_entropy} {loss[M],reduction=none loss[]}" SHAPE},
    {"dloss", "{cross_entropy_backward dlogits,linear_cross_entropy_backward dx}" SHAPE},
    {"lse",
     "{cross_entropy_backward dlogits,linear_cross_entropy_backward dx} dloss lse:omit" SHAPE},
    {"entropy", "linear_cross_entropy_backward dentropy entropy:omit dx" SHAPE},
    {"dlogits", "cross_entropy dlogits:@logits:add" SHAPE},
    {"class_offset", "linear_cross_entropy lse V=10 class_offset={-1,5}" SHAPE},
    {"loss", "linear_cross_entropy loss V=10 class_offset=2" SHAPE},
    {"q", ATTENTIONS " {q:omit,q[HMD],S=3 query_starts key_starts}"},
    {"k", ATTENTIONS " {k:omit,k[1KND],k[BKNM],k[BMND] v[BMNE],k:f64}"},
    {"v", ATTENTIONS " {v:omit,v[BKME],v[B1NE]}"},
    {"y", ATTENTIONS " {y:omit,y[BHNE]}"},
    {"y", "attention M=8 N=8 D=8 {y:@q,y:@v}"},
    {"dq", "attention_backward M=8 N=8 D=8 {dq:@q,dq:@dy,dq dk:@dq}"},
    {"lse", "{attention lse_remainder,attention_backward dq lse:omit} M=3 N=5 D=8"},
    {"dy", "{attention_backward dq dy:omit,merge_attention_backward dpart_y} M=3 N=5 D=8"},
    {"bias", ATTENTIONS " bias[NM]"},
    {"mask", ATTENTIONS " {mask[NM],mask:f32}"},
    {"sinks", ATTENTIONS " {sinks[M],sinks[BH]}"},
    {"key_starts", ATTENTIONS " B=1 S=3 {query_starts,key_starts,query_starts key_starts[H]}"},
    {"key_lengths", ATTENTIONS " key_lengths[H]"},
    {"scale", ATTENTIONS " scale={nan,inf,-1e19}"},
    {"softcap", ATTENTIONS " softcap={0,-1,nan,1e19,1e-19}"},
    {"window", ATTENTIONS " {window=3,bottom_right window=0,causal_offset=0 window=-1}"},
    {"dropout", ATTENTIONS " dropout={-0.1,1.1,nan}"},
    {"dropout_state", ATTENTIONS " dropout=0.5 dropout_state{:omit,:i32,[M]}"},
    {"max_keys", ATTENTIONS " max_keys=-1"},
    {"max_queries", ATTENTIONS " max_queries=2 {,key_lengths}"},
    {"part_lse", "merge_attention P=2 M=3 E=4 part_lse{:omit,[HM]}"},
};

static const char *current_culprit;

static void bad_call(const char *description) {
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

/* 0 if the struct has no such field. */
static size_t offset_of_reserved(entry_point entry, size_t size) {
    switch (entry) {
    case LINEAR:
    case LINEAR_SOFTMAX:
    case SOFTMAX_BACKWARD:
    case MERGE_ATTENTION:
    case MERGE_ATTENTION_BACKWARD:
    case LINEAR_CROSS_ENTROPY: return 0;
    case GLU: return offsetof(ef_glu_args, reserved);
    case GLU_BACKWARD: return offsetof(ef_glu_backward_args, reserved);
    default: return size - sizeof(int32_t);
    }
}

static void bad_structs(const char *description) {
    trial *t = open_loaded(description);
    expect_message(t, call_entry_point(t->entry, NULL, NULL), EF_INVALID_ARGUMENT, "args");

    arguments args;
    fill_arguments(t, &args);
    const size_t size = args.size;
    args.size = 0;
    expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "size");
    args.size = sizeof(size_t) + sizeof(void *) / 2;
    expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "size");
    args.size = size + 8;
    args.bytes[size + 5] = 1;
    expect_message(t, call_entry_point(t->entry, &args, NULL), EF_INVALID_ARGUMENT, "size");

    if (offset_of_reserved(t->entry, size)) {
        args.size = size;
        args.bytes[offset_of_reserved(t->entry, size)] = 1;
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

void test_refusals(void) {
    for_each_case("bad tensors", full_calls, each_fault_in_each_tensor);
    for_each_case("bad structs", full_calls, bad_structs);
    for_each_case("bad tensors", full_attention_calls, each_fault_in_each_tensor);
    for_each_case("bad structs", full_attention_calls, bad_structs);
    for_each_case("bad tensors", full_merges, each_fault_in_each_tensor);
    for_each_case("bad structs", full_merges, bad_structs);
    for (int i = 0; i < COUNT(bad_calls); i++) {
        current_culprit = bad_calls[i].culprit;
        for_each_case("bad call", bad_calls[i].pattern, bad_call);
    }
    for_each_case("bad options",
                  "{linear d0 d1,linear_backward d0 d1 x_preactivation dx,glu,glu_backward "
                  "dgate,linear_glu,linear_glu_backward dx,gated_mlp,gated_mlp_backward dx}" SHAPE,
                  unknown_enumerators);
    for_each_case("bad options", LOSSES SHAPE, unknown_enumerators);
    for_each_case("bad saved buffer",
                  "{linear_cross_entropy lse,linear_cross_entropy_backward dloss dx} bf16 M=64 "
                  "N=512 K=64 save",
                  bad_saved_buffers);
    for_each_case("bad workspace",
                  "{linear_backward activation=gelu,linear_softmax_backward lse dy} dx" SHAPE,
                  bad_workspaces);
    for_each_case("missing device", "{linear,softmax y}" SHAPE, missing_device);
}

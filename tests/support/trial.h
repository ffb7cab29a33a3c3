/* One call of an operator under test, from its description to the verdict. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "check.h"
#include "operand.h"
#include "target.h"

/* Each forward is followed by its backward. */
typedef enum entry_point {
    LINEAR,
    LINEAR_BACKWARD,
    LINEAR_SOFTMAX,
    LINEAR_SOFTMAX_BACKWARD,
    LINEAR_EXP,
    LINEAR_EXP_BACKWARD,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    ENTRY_POINTS,
} entry_point;

/* Every input comes before its gradient, and before any output that can share its view. */
typedef enum role {
    X,
    WEIGHT,
    BIAS,
    D0,
    D1,
    X_PREACTIVATION,
    DY,
    Y,
    PRODUCT,
    PREACTIVATION,
    LSE,
    LSE_REMAINDER,
    DX,
    DWEIGHT,
    DBIAS,
    DD0,
    DD1,
    DLSE,
    ROLES,
} role;

typedef struct trial {
    entry_point entry;
    operand operands[ROLES];
    ef_dtype arithmetic;
    int64_t batch, m, n, k; /* batch counts all leading axes together */
    int64_t batch_rank, batch_shape[EF_MAX_RANK];

    ef_number scale;
    ef_activation activation, final_activation, x_activation;
    ef_combine d0_combine, d1_combine;
    int32_t log, zero_masked_rows, lse_per_column;
    int32_t shrink, own_workspace;
    uint64_t hash; /* of the description; varies what no description spells out */

    ef_exec exec;
    ef_query query;
    char *scratch; /* the workspace, between its guard bands */
    int64_t scratch_bytes;
} trial;

static inline bool is_backward(const trial *t) { return t->entry % 2 == 1; }
static inline bool has_product(const trial *t) { return t->entry < SOFTMAX; }
static inline bool has(const trial *t, role which) { return t->operands[which].present; }
static inline bool is_passed(const trial *t, role which) {
    return has(t, which) && !(t->operands[which].flags & OMITTED);
}
static inline bool is_statistic(role which) {
    return which == LSE || which == LSE_REMAINDER || which == DLSE;
}

/* The input whose gradient this is. */
static inline role input_of(role gradient) {
    return gradient == DLSE ? LSE : (role)(X + (gradient - DX));
}

/* Creates the described tensors, with random inputs that depend only on their role and layout. */
trial *open_trial(const char *description);
void close_trial(trial *t);

/* Elements by row-major index: of an input before the call, and of an output after it. */
void set_element(trial *t, role which, int64_t index, double value);
double input_element(const trial *t, role which, int64_t index);
double result_element(const trial *t, role which, int64_t index);

/* The steps of a test. Those that return false have reported why. */

/* Computes what a backward takes from its forward, and copies every tensor to the target. */
void load_trial(trial *t);
/* Queries the call, checks its path, and gives t->exec a poisoned workspace of just that size. */
bool plan_trial(trial *t);
/* Calls the operator, and checks only its status. */
bool call_trial(trial *t);
/* Waits for the target and copies every tensor back. */
void fetch_trial(trial *t);
/* Fetches, then checks the outputs against the reference and all other bytes for changes. */
bool check_trial(trial *t);
/* Fetches, then checks that every output equals that of a model which has been fetched. */
bool check_same_bits(trial *t, const trial *model);
/* Loads, plans, calls and checks. */
bool run_trial(trial *t);
/* Opens, runs and closes. */
void run_case(const char *description);

/* Any operator's arguments, with room to play a caller from a later version. */
typedef union arguments {
    size_t size;
    ef_linear_args linear;
    ef_linear_backward_args linear_backward;
    ef_linear_softmax_args linear_softmax;
    ef_linear_softmax_backward_args linear_softmax_backward;
    ef_linear_exp_args linear_exp;
    ef_linear_exp_backward_args linear_exp_backward;
    ef_softmax_args softmax;
    ef_softmax_backward_args softmax_backward;
    unsigned char bytes[512];
} arguments;

void fill_arguments(const trial *t, arguments *args);
ef_status call_entry_point(entry_point entry, const void *args, const ef_exec *exec);
/* The two together. Safe on any thread. */
ef_status invoke(const trial *t, const ef_exec *exec);

#endif

/* One call of an operator under test, from its description to the verdict. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "check.h"
#include "operand.h"
#include "target.h"

enum { MAX_OWN_ROLES = 88, MAX_OPTIONS = 32 };

/* The tensor arguments that families or tests share, and then those of the trial's own family. A
 * tensor can share the buffer of an earlier one. */
/* clang-format off */
typedef int role;
enum {
    X, WEIGHT, BIAS, MASK, D0, D1, X_PREACTIVATION,
    VALUE_WEIGHT, GATE_WEIGHT, DOWN_WEIGHT, VALUE_BIAS, GATE_BIAS, DOWN_BIAS, VALUE, GATE,
    LOGITS, TARGET, CLASS_WEIGHTS, DIVISOR, SAVED,
    Q, K, V, SINKS, QUERY_STARTS, KEY_STARTS, KEY_LENGTHS, DROPOUT_STATE,
    DY, Y, PRODUCT, PREACTIVATION, LSE, LSE_REMAINDER,
    LOSS, ENTROPY, PREDICTION, TOP_SCORE, TARGET_SCORE, SCORE_SUM, DLOSS, DENTROPY, DLSE,
    DX, DWEIGHT, DBIAS, DD0, DD1, DGIVEN_LSE, DLOGITS, DVALUE, DGATE,
    DVALUE_WEIGHT, DGATE_WEIGHT, DDOWN_WEIGHT, DVALUE_BIAS, DGATE_BIAS, DDOWN_BIAS,
    DQ, DK, DV, DSINKS,
    OWN_ROLES,
    ROLES = OWN_ROLES + MAX_OWN_ROLES,
};
/* clang-format on */

typedef struct role_facts {
    const char *name;
    /* A gradient is an output and belongs to an input. An upstream is the reverse. */
    enum { PLAIN, GRADIENT, UPSTREAM } kind;
    role of;
    form form;
    bool statistic;           /* has the dtype of the arithmetic */
    bool any_values;          /* is no label, length or result of an earlier call */
    ef_dtype dtype;           /* by default; 0 for the case's */
    double center, amplitude; /* of its random values; 0 for an amplitude of 1 */
} role_facts;

typedef struct trial {
    const struct family *family;
    int entry; /* in the family's list */
    operand operands[ROLES];
    int64_t extents['Z' - 'A' + 1];
    ef_dtype arithmetic;
    ef_dtype staging[2]; /* what may be rounded between stages may be rounded to either of these */
    /* If not 0, the reference does round it, to staging[0], as a kernel would that held it
     * multiplied by this. Such a reference stands in for a GPU, to test the bounds. */
    double emulated_scale;

    /* The operator's rows: its space of elements has these axes, and the rows run along the one
     * that is `axis_from_end` before the last. The others are folded into batch by m. */
    char space[EF_MAX_RANK + 1];
    int64_t axis_from_end;
    int64_t batch, m, n, k;
    int64_t batch_rank, batch_shape[EF_MAX_RANK];

    ef_number scale;
    ef_activation activation, final_activation, x_activation;
    ef_combine d0_combine, d1_combine;
    ef_reduction reduction;
    int32_t log, zero_masked_rows, lse_per_column;
    int32_t shrink, own_workspace;
    ef_number options[MAX_OPTIONS]; /* the family's own, in the order of its list */
    uint64_t hash;                  /* of the description; varies what no description spells out */

    ef_exec exec;
    ef_query query;
    char *scratch; /* the workspace, between its guard bands */
    int64_t scratch_bytes, saved_bytes;
} trial;

/* Any operator's argument struct, with room to play a caller from a later version, and the structs
 * that it points to. */
typedef struct arguments {
    union {
        size_t size;
        unsigned char bytes[640];
    };
    size_t nested[256], nested_words;
} arguments;

/* The name of the entry point, without "ef_". */
const char *name_of(const trial *t);
const role_facts *facts_of(const trial *t, role which);
/* ROLES if the trial's family knows no tensor of that name. */
role role_named(const trial *t, const char *name);

static inline bool is_entry(const trial *t, const char *name) {
    return strcmp(name_of(t), name) == 0;
}
static inline bool is_backward(const trial *t) { return strstr(name_of(t), "_backward") != NULL; }
static inline bool is_gradient(const trial *t, role which) {
    return facts_of(t, which)->kind == GRADIENT;
}
static inline bool has(const trial *t, role which) { return t->operands[which].present; }
static inline bool is_passed(const trial *t, role which) {
    return has(t, which) && !(t->operands[which].flags & OMITTED);
}
static inline bool is_output(const trial *t, role which) {
    return has(t, which) && t->operands[which].output;
}
static inline int64_t extent(const trial *t, char letter) { return t->extents[letter - 'A']; }
static inline void set_extent(trial *t, char letter, int64_t value) {
    t->extents[letter - 'A'] = value;
}

/* One of the family's own options; not `given` if the case does not name it. */
ef_number option(const trial *t, const char *name);

/* Creates the described tensors, with random inputs that depend only on their role and layout. */
trial *open_trial(const char *description);
void close_trial(trial *t);
/* The three steps of open_trial, for tests that meddle between them. */
trial *parse_trial(const char *description);
void create_operands(trial *t);
void populate_trial(trial *t);

/* Elements by row-major index: of an input before the call, and of an output after it. */
void set_element(trial *t, role which, int64_t index, double value);
double input_element(const trial *t, role which, int64_t index);
double result_element(const trial *t, role which, int64_t index);

/* The steps of a test. Those that return false have reported why. */

/* Copies every tensor to the target. */
void upload_trial(const trial *t);
/* The same, after computing what a backward takes from its forward. */
void load_trial(trial *t);
/* Queries the call, checks its path, and gives t->exec a poisoned workspace of just that size. */
bool plan_trial(trial *t);
/* Replaces that workspace by one of another size. */
void give_workspace(trial *t, size_t bytes);
/* Calls the operator, and checks only its status. */
bool call_trial(trial *t);
/* Waits for the target and copies every tensor back. */
void fetch_trial(trial *t);
/* Runs the reference, after a fetch. */
void expect_outputs(trial *t);
/* Fetches, then checks the outputs against the reference and all other bytes for changes. */
bool check_trial(trial *t);
/* Fetches, then checks that no tensor has changed. */
bool check_unwritten(trial *t);
/* Fetches, then checks that every output equals that of a model which has been fetched. */
bool check_same_bits(trial *t, const trial *model);
/* Loads, plans, calls and checks. */
bool run_trial(trial *t);
/* Opens, runs and closes. */
void run_case(const char *description);

/* For a family's `fill`. */
const ef_tensor *view_of(const trial *t, role which);
ef_gradient gradient_of(const trial *t, role which);
ef_integer integer_option(const trial *t, const char *name);
void set_arguments(arguments *args, const void *filled);
/* A copy of a struct that starts with its size, which lasts as long as `args`. */
const void *nest(arguments *args, const void *filled);
/* For its `complete`: gives the case a `saved` of so many bytes, which must be enough. */
void reserve_saved(trial *t, int64_t bytes);
/* For its `after_load`: cuts any `saved` down to the size that a query gives. For a backward, it
 * runs the forward, which writes the roles of a list that ends in ROLES. */
void load_saved(trial *t, int forward_entry, const role *written);
/* For its `promised_path`: that of products whose factors have these roles, ending in ROLES. */
ef_path product_path(const trial *t, const role *factors);
/* The same for products that cuBLASLt could not do, which more GPUs have a kernel for. */
ef_path fused_product_path(const trial *t, const role *factors);

void fill_arguments(const trial *t, arguments *args);
ef_status call_entry_point(const trial *t, const void *args, const ef_exec *exec);
/* The two together. Safe on any thread. */
ef_status invoke(const trial *t, const ef_exec *exec);

#endif

/* One call of an operator under test, from its description to the verdict. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "check.h"
#include "operand.h"
#include "target.h"

typedef enum entry_point {
    LINEAR,
    LINEAR_BACKWARD,
    LINEAR_SOFTMAX,
    LINEAR_SOFTMAX_BACKWARD,
    LINEAR_EXP,
    LINEAR_EXP_BACKWARD,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    GLU,
    GLU_BACKWARD,
    LINEAR_GLU,
    LINEAR_GLU_BACKWARD,
    GATED_MLP,
    GATED_MLP_BACKWARD,
    CROSS_ENTROPY,
    CROSS_ENTROPY_BACKWARD,
    LINEAR_CROSS_ENTROPY,
    LINEAR_CROSS_ENTROPY_BACKWARD,
    ATTENTION,
    ATTENTION_BACKWARD,
    MERGE_ATTENTION,
    MERGE_ATTENTION_BACKWARD,
    ENTRY_POINTS,
} entry_point;

/* Every tensor argument of every entry point. A tensor can share the buffer of an earlier one. */
/* clang-format off */
typedef enum role {
    X, WEIGHT, BIAS, MASK, D0, D1, X_PREACTIVATION,
    VALUE_WEIGHT, GATE_WEIGHT, DOWN_WEIGHT, VALUE_BIAS, GATE_BIAS, DOWN_BIAS, VALUE, GATE,
    LOGITS, TARGET, CLASS_WEIGHTS, DIVISOR, SAVED,
    Q, K, V, SINKS, QUERY_STARTS, KEY_STARTS, KEY_LENGTHS, DROPOUT_STATE,
    PART_Y, PART_LSE, PART_LSE_REMAINDER,
    DY, Y, PRODUCT, PREACTIVATION, LSE, LSE_REMAINDER,
    LOSS, ENTROPY, PREDICTION, TOP_SCORE, TARGET_SCORE, SCORE_SUM, DLOSS, DENTROPY, DLSE,
    /* From here on, each is an output: a gradient. */
    DX, DWEIGHT, DBIAS, DD0, DD1, DGIVEN_LSE, DLOGITS, DVALUE, DGATE,
    DVALUE_WEIGHT, DGATE_WEIGHT, DDOWN_WEIGHT, DVALUE_BIAS, DGATE_BIAS, DDOWN_BIAS,
    DQ, DK, DV, DSINKS, DPART_Y, DPART_LSE,
    ROLES,
} role;
/* clang-format on */

enum { MAX_OPTIONS = 16 };

typedef struct trial {
    entry_point entry;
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

/* Any operator's argument struct, with room to play a caller from a later version. */
typedef union arguments {
    size_t size;
    unsigned char bytes[640];
} arguments;

/* What the tests know about some related entry points. */
typedef struct family {
    const char *options[MAX_OPTIONS]; /* names, for `option` */
    /* Adds the tensors that a case implies, marks its outputs, and sets t->space and whatever
     * default axes are not those of the tensor's form. */
    void (*complete)(trial *t);
    void (*populate)(trial *t);   /* optional: replaces random inputs that would be invalid */
    void (*after_load)(trial *t); /* optional: once the inputs are on the target */
    /* Copies the entry point's struct into `args` with set_arguments. */
    void (*fill)(const trial *t, arguments *args);
    /* Optional: the path that the documentation promises, or 0. */
    ef_path (*promised_path)(const trial *t);
    /* Optional: fills the inputs of a backward that are outputs of its forward. */
    void (*compute_saved_inputs)(trial *t);
    /* Fills `expected` of every output, which starts as 0 or as the contents that are added to.
     * The results have been fetched, since a right remainder depends on how the lse was rounded. */
    void (*compute_expected)(trial *t);
} family;

typedef struct entry_point_facts {
    const char *name; /* without "ef_" */
    const family *family;
} entry_point_facts;

typedef struct role_facts {
    const char *name;
    role input; /* of a gradient */
    form form;
    bool statistic;           /* has the dtype of the arithmetic */
    ef_dtype dtype;           /* by default; 0 for the case's */
    double center, amplitude; /* of its random values; 0 for an amplitude of 1 */
} role_facts;

/* In registry.c. */
extern const entry_point_facts entry_points[ENTRY_POINTS];
extern const role_facts roles[ROLES];

static inline const family *family_of(const trial *t) { return entry_points[t->entry].family; }
static inline bool is_backward(const trial *t) {
    return strstr(entry_points[t->entry].name, "_backward") != NULL;
}
static inline bool has(const trial *t, role which) { return t->operands[which].present; }
static inline bool is_passed(const trial *t, role which) {
    return has(t, which) && !(t->operands[which].flags & OMITTED);
}
static inline bool is_output(const trial *t, role which) {
    return has(t, which) && t->operands[which].output;
}
static inline int64_t extent(const trial *t, char letter) { return t->extents[letter - 'A']; }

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
/* For its `promised_path`: that of products whose factors have these roles, ending in ROLES. */
ef_path product_path(const trial *t, const role *factors);

void fill_arguments(const trial *t, arguments *args);
ef_status call_entry_point(entry_point entry, const void *args, const ef_exec *exec);
/* The two together. Safe on any thread. */
ef_status invoke(const trial *t, const ef_exec *exec);

#endif

/* The CPU's side of backend/attention_general.h, in scalar f64. */
#define EF_REAL_F64
#include "cpu/parallel.h"
#include "cpu/primitives.h"
#include "cpu/scalar.h"

enum { CYCLES_PER_ROW = 128, CYCLES_PER_ELEMENT = 8 };

/* What math/row_view.h asks for, with one thread as the only lane. */
#define EF_ROW_FUNCTION static inline
#define get ef_get
#define put ef_put
typedef double real;
enum { LANES = 1 };

static int64_t lane(void) { return 0; }
static real sum_over_lanes(real x) { return x; }
static real maximum_over_lanes(real x) { return x; }
static real maximum_or_nan(real a, real b) { return a > b || isnan(a) ? a : b; }
static real settled(ef_dtype arithmetic, real x) { return arithmetic == EF_F64 ? x : (float)x; }

static real exp_in(ef_dtype arithmetic, real x) {
    const real result = exp(x);
    return result < (arithmetic == EF_F64 ? DBL_MIN : FLT_MIN) ? 0 : result;
}

#include "math/attention_rows.h"
#include "math/merge_rows.h"

static int64_t cycles_for(int64_t rows, int64_t columns) {
    return ef_times(rows,
                    ef_times(columns + CYCLES_PER_ROW / CYCLES_PER_ELEMENT, CYCLES_PER_ELEMENT));
}

static void stage_work(const void *context, ef_worker *worker) {
    while (ef_next_item(worker)) run_stage_row(context, worker->item);
}

void ef_cpu_attention_stage(ef_call *call, const ef_attention_stage *stage) {
    ef_name_kernel(call, "attention_stage");
    ef_run_items(call, cycles_for(stage->rows, stage->columns), stage->rows, stage_work, stage);
}

static void merge_work(const void *context, ef_worker *worker) {
    while (ef_next_item(worker)) merge_row(context, worker->item);
}

void ef_cpu_merge_attention(ef_call *call, const ef_merge_problem *problem) {
    ef_name_kernel(call, "merge_attention");
    ef_run_items(call, cycles_for(ef_times(problem->rows, problem->parts), problem->columns),
                 problem->rows, merge_work, problem);
}

/* Rotary embeddings and the norm of each head, forward and backward; see backend/rope.h.
 *
 * The engine's rows are the heads of a token, or the tokens of a head, whichever lie closer
 * together. Its matrices count the other of the two. */
#include <stdlib.h>

#include "cpu/kernels/rows/normalize.h"

enum { COS_BLOCK, SIN_BLOCK, TURNED_BLOCK };

typedef struct rope_plan {
    const ef_rotation *rotation;
    const ef_heads *source, *result; /* x and y, or dy and dx */
    const ef_heads *x, *positions;   /* null unless it is a backward, or scatters */
    bool by_token;                   /* the engine's rows are heads */
} rope_plan;

static ef_rows rows_of(const rope_plan *plan, const ef_heads *tensor) {
    if (!tensor->dtype) return (ef_rows){0};
    const int64_t size = ef_element_size(tensor->dtype);
    const int64_t token = tensor->row_stride * size, head = tensor->head_stride * size;
    return (ef_rows){
        tensor->data,
        {tensor->batch_stride * size, plan->by_token ? token : head, plan->by_token ? head : token},
        .dtype = tensor->dtype};
}

/* To bypass the caches, each half of the rotated columns must fill whole lines too. */
static ef_rows result_of(const rope_plan *plan) {
    enum { LINE = EF_CACHE_LINE / sizeof(ef_real) };
    const ef_heads_shape shape = plan->rotation->shape;
    const ef_heads *heads = plan->result;
    const ef_matrix first = {heads->data, 0, heads->row_stride, 1, heads->dtype};
    ef_rows result = rows_of(plan, heads);
    result.uncached =
        ef_outgrows_caches(&first, shape.batch * shape.heads * shape.rows * shape.columns,
                           &(ef_region){.columns = shape.columns}) &&
        heads->batch_stride % LINE == 0 && heads->head_stride % LINE == 0 &&
        plan->rotation->rotated / 2 % LINE == 0 && heads->data != plan->source->data;
    return result;
}

/* How far a token's position is from its own row of the result. */
static int64_t displacement(const rope_plan *plan, const ef_rows *result, ef_place at) {
    const ef_heads *positions = plan->positions;
    const int64_t position = ef_integer_at((ef_integers){positions->data, 1, positions->dtype},
                                           ef_row_offset(positions, at.entry, 0, at.matrix));
    return (position - at.matrix) * result->strides.matrix;
}

/* ---- Rotating -------------------------------------------------------------------------------- */

typedef struct turn {
    ef_norm_input in;  /* its rows s are normalized first if it has statistics */
    ef_norm_output to; /* with no scale or addend */
    ef_rows cos, sin;
    int64_t half; /* of the rotated columns */
    bool interleaved, backward;
} turn;

EF_INLINE void get(const turn *pass, ef_stretch at, ef_vector *x) {
    ef_read_stretch(&pass->in.s, at, x);
    if (pass->in.rows) ef_normalize(&pass->in, at, x);
}

EF_INLINE void get_table(const ef_rows *table, ef_stretch at, ef_vector *x) {
    ef_read_stretch_as(EF_REAL_DTYPE, table, at, x);
}

/* The partners of a stretch are half the rotated columns further. */
EF_INLINE void turn_halves(void *operands, ef_stretch at) {
    const turn *pass = operands;
    ef_stretch partners = at;
    partners.j += pass->half;
    ef_vector a[EF_BUNDLE], b[EF_BUNDLE], cos[EF_BUNDLE], sin[EF_BUNDLE], y[EF_BUNDLE] = {0};
    ef_stretch both = at; /* as much as the two, in the order of memory */
    both.j *= 2;
    both.vectors *= 2;
    ef_fetch_stretch(pass->to.ahead, both);
    get(pass, at, a);
    get(pass, partners, b);
    const ef_real sign = pass->backward ? 1 : -1;

    get_table(&pass->cos, at, cos);
    get_table(&pass->sin, pass->backward ? partners : at, sin);
    EF_EACH_VECTOR (k, at) y[k] = ef_fma(a[k], cos[k], sign * (b[k] * sin[k]));
    ef_write_stretch(&pass->to.target, at, y);

    get_table(&pass->cos, partners, cos);
    get_table(&pass->sin, pass->backward ? at : partners, sin);
    EF_EACH_VECTOR (k, at) y[k] = ef_fma(b[k], cos[k], -sign * (a[k] * sin[k]));
    ef_write_stretch(&pass->to.target, partners, y);
}

EF_INLINE void turn_neighbors(void *operands, ef_stretch at) {
    const turn *pass = operands;
    const ef_bits partners = ef_lane_indices() ^ 1;
    const ef_vector signs = ef_shuffle(ef_lane_numbers(), ef_lane_indices() & 1) * 2 - 1;
    ef_vector x[EF_BUNDLE], cos[EF_BUNDLE], sin[EF_BUNDLE];
    ef_fetch_stretch(pass->to.ahead, at);
    get(pass, at, x);
    get_table(&pass->cos, at, cos);
    get_table(&pass->sin, at, sin);
    EF_EACH_VECTOR (k, at) {
        const ef_vector sines = sin[k] * signs;
        const ef_vector crossed = pass->backward ? ef_shuffle(x[k] * sines, partners)
                                                 : ef_shuffle(x[k], partners) * sines;
        x[k] = ef_fma(x[k], cos[k], crossed);
    }
    ef_write_stretch(&pass->to.target, at, x);
}

EF_INLINE void pass_through(void *operands, ef_stretch at) {
    const turn *pass = operands;
    ef_vector x[EF_BUNDLE];
    ef_fetch_stretch(pass->to.ahead, at);
    get(pass, at, x);
    ef_write_stretch(&pass->to.target, at, x);
}

/* A pass that widens a table. */
typedef struct copy {
    ef_rows from, to;
} copy;

EF_INLINE void copy_stretch(void *operands, ef_stretch at) {
    const copy *pass = operands;
    ef_vector x[EF_BUNDLE];
    ef_read_stretch(&pass->from, at, x);
    ef_write_stretch_as(EF_REAL_DTYPE, &pass->to, at, x);
}

/* A table is widened beforehand, since the heads of a token share a row. */
EF_INLINE ef_rows table_in_band(const ef_band *band, const ef_rows *table, int64_t columns,
                                int block) {
    if (table->dtype == EF_REAL_DTYPE || columns == 0) return ef_in_band(band, table);
    copy pass = {ef_in_band(band, table), ef_in_band(band, &band->blocks[block])};
    ef_extents extents = {band->extents.batch, band->extents.rows, columns};
    if (table->strides.row == 0) {
        extents.rows = 1;
        pass.to.strides.row = 0;
    }
    ef_walk_rows(copy_stretch, &pass, extents, EF_BUNDLE, false);
    return pass.to;
}

/* Half of a small head is one short stretch. */
EF_INLINE void turn_pairs(ef_step *step, bool backward, turn *pass, ef_extents extents) {
    pass->backward = backward;
    if (backward) pass->in.rows = NULL;
    ef_walk_rows(step, pass, extents, EF_SHORT_STRETCH, ef_is_real_pass(&pass->in.s, &pass->to));
}

static void rotate(const ef_band *band, const turn *whole) {
    const int64_t half = whole->half;
    const ef_extents halves = {band->extents.batch, band->extents.rows, half},
                     rotated = {halves.batch, halves.rows, 2 * half};
    turn pass = {ef_input_in_band(band, &whole->in), ef_output_in_band(band, &whole->to),
                 table_in_band(band, &whole->cos, 2 * half, COS_BLOCK),
                 table_in_band(band, &whole->sin, 2 * half, SIN_BLOCK), .half = half};
    if (whole->interleaved)
        turn_pairs(turn_neighbors, whole->backward, &pass, rotated);
    else if (whole->backward)
        turn_pairs(turn_halves, true, &pass, halves);
    else
        turn_pairs(turn_halves, false, &pass, halves);
    ef_walk_strip(pass_through, &pass, band->extents, (ef_stretch){.j = 2 * half, .vectors = 1});
}

/* ---- Operations ------------------------------------------------------------------------------ */

/* The target may be the source. */
static turn turn_to(const rope_plan *plan, ef_rows target) {
    const ef_rotation *rotation = plan->rotation;
    const ef_rows source = rows_of(plan, plan->source);
    return (turn){{.s = source},
                  {target, .ahead = {ef_all_ahead(source), ef_all_ahead(target)}},
                  rows_of(plan, &rotation->cos),
                  rows_of(plan, &rotation->sin),
                  rotation->rotated / 2,
                  rotation->interleaved,
                  plan->x != NULL};
}

/* Forward, or backward without a norm. */
static void rotate_bands(const void *context, ef_band *band) {
    const rope_plan *plan = context;
    const ef_rows result = result_of(plan);
    turn pass = turn_to(plan, result);
    ef_norm_statistics rows;
    if (plan->rotation->normalizes) {
        pass.in = ef_norm_input_of(band, &plan->rotation->rule, pass.in.s, &rows);
        ef_share_ahead(band, pass.in.s, 0, &pass.in, &pass.to);
        ef_share_ahead(band, result, 1, &pass.in, &pass.to);
    }
    if (plan->positions) pass.in.ahead[1] = pass.to.ahead[1] = (ef_ahead){0};

    while (ef_next_band(band)) {
        if (plan->positions)
            pass.to.target.data = result.data + displacement(plan, &result, band->corner);
        if (pass.in.rows) ef_find_statistics(band, &pass.in);
        rotate(band, &pass);
    }
}

static void differentiate_norm(const void *context, ef_band *band) {
    const rope_plan *plan = context;
    const turn pass = turn_to(plan, band->blocks[TURNED_BLOCK]);
    ef_norm_statistics rows;
    ef_norm_input in = ef_norm_input_of(band, &plan->rotation->rule, rows_of(plan, plan->x), &rows);
    in.dy = pass.to.target;
    ef_norm_output dx = {plan->result->dtype ? result_of(plan) : in.dy, .scale = 1};
    ef_share_ahead(band, in.s, 0, &in, &dx);
    ef_share_ahead(band, dx.target, 1, &in, &dx);

    while (ef_next_band(band)) {
        rotate(band, &pass);
        ef_find_statistics(band, &in);
        ef_write_norm_gradient(band, &in, &dx);
    }
}

static void run(ef_call *call, rope_plan plan, ef_norm_sums sums) {
    const ef_heads_shape shape = plan.rotation->shape;
    const bool normalizes = plan.rotation->normalizes, keeps = normalizes && plan.x;
    plan.by_token =
        plan.positions || shape.rows == 1 ||
        (shape.heads > 1 && llabs(plan.source->head_stride) < llabs(plan.source->row_stride));
    ef_band_job job = {keeps ? differentiate_norm : rotate_bands,
                       &plan,
                       shape.batch,
                       {plan.by_token ? shape.rows : shape.heads,
                        plan.by_token ? shape.heads : shape.rows, shape.columns},
                       2 * ef_element_size(plan.source->dtype),
                       TURNED_BLOCK + keeps,
                       .one_matrix = plan.positions,
                       .sums = {sums.dweight, sums.dbias},
                       .sum_scales = {1, 1}};
    if (normalizes) ef_add_norm_vectors(&job, &plan.rotation->rule);
    ef_run_whole_rows(call, &job);
}

void ef_cpu_rope(ef_call *call, const ef_rope_problem *problem) {
    ef_name_kernel(call, "rope_" EF_ISA_NAME);
    run(call,
        (rope_plan){&problem->rotation, &problem->x, &problem->y,
                    .positions = problem->scatters ? &problem->positions : NULL},
        (ef_norm_sums){0});
}

void ef_cpu_rope_gradient(ef_call *call, const ef_rope_gradient *problem) {
    ef_name_kernel(call, "rope_gradient_" EF_ISA_NAME);
    run(call, (rope_plan){&problem->rotation, &problem->dy, &problem->dx, .x = &problem->x},
        problem->sums);
}

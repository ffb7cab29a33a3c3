/* Rotary embeddings and the norm of each head, forward and backward; see backend/rope.h.
 *
 * The engine's rows are the heads of a token, or the tokens of a head, whichever lie closer
 * together. Its batch counts the rest. */
#include <stdlib.h>

#include "cpu/kernels/rows/normalize.h"

enum { SOURCE_BLOCK, COS_BLOCK, SIN_BLOCK, X_BLOCK };

typedef struct rope_plan {
    const ef_rotation *rotation;
    const ef_heads *source, *result; /* x and y, or dy and dx */
    const ef_heads *x, *positions;   /* null unless it is a backward, or scatters */
    bool by_token;                   /* the engine's rows are heads */
    int64_t elements;
    bool may_bypass; /* the caches, if the result is large */
} rope_plan;

/* The matrix of a tensor at one place of the engine's batch. Its own batch stride is 0. */
static ef_matrix matrix_at(const rope_plan *plan, const ef_heads *tensor, int64_t entry,
                           int64_t outer) {
    const int64_t outer_stride = plan->by_token ? tensor->row_stride : tensor->head_stride;
    const ef_matrix entries = {tensor->data, tensor->batch_stride, outer_stride, 1, tensor->dtype};
    return (ef_matrix){ef_matrix_at(entries, entry, outer, 0).data, 0,
                       plan->by_token ? tensor->head_stride : tensor->row_stride, 1, tensor->dtype};
}

/* A band's parts of the source and the result. */
typedef struct place {
    int64_t entry, outer;
    ef_matrix source, result;
} place;

static place place_of(const rope_plan *plan, int64_t index) {
    const ef_heads_shape *shape = &plan->rotation->shape;
    const int64_t count = plan->by_token ? shape->rows : shape->heads;
    const int64_t entry = index / count, outer = index % count;
    int64_t target = outer;
    if (plan->positions)
        target = ef_integer_at((ef_integers){plan->positions->data, 1, plan->positions->dtype},
                               ef_row_offset(plan->positions, entry, 0, outer));
    return (place){entry, outer, matrix_at(plan, plan->source, entry, outer),
                   matrix_at(plan, plan->result, entry, target)};
}

typedef struct turn {
    ef_floats x, cos, sin;
    int64_t rows, rotated, columns;
    ef_lines to;
    bool uncached;
    ef_stream fetched[2];
} turn;

EF_INLINE void put(ef_dtype dtype, const turn *in, ef_spot at, ef_vector x) {
    void *address = ef_address(in->to, dtype, at.i, at.j);
    ef_fetch(in->fetched[0], at);
    ef_fetch(in->fetched[1], at);
    if (dtype == EF_REAL_DTYPE && in->uncached)
        ef_store_uncached(address, x);
    else
        ef_write(address, dtype, at.count, x);
}

/* `count` pairs from column j on, whose partners are half the rotated columns further. */
EF_INLINE void turn_halves(ef_dtype dtype, bool backward, const turn *in, ef_spot at) {
    ef_spot partner = at;
    partner.j += in->rotated / 2;
    const ef_vector a = ef_vector_at(in->x, at), b = ef_vector_at(in->x, partner);
    const ef_vector down = -ef_vector_at(in->sin, at), up = ef_vector_at(in->sin, partner);
    const ef_vector first = ef_fma(a, ef_vector_at(in->cos, at), b * (backward ? up : down));
    const ef_vector second = ef_fma(b, ef_vector_at(in->cos, partner), a * (backward ? down : up));
    put(dtype, in, at, first);
    put(dtype, in, partner, second);
}

EF_INLINE void turn_neighbors(ef_dtype dtype, bool backward, const turn *in, ef_spot at) {
    const ef_bits partners = ef_lane_indices() ^ 1;
    const ef_vector signs = ef_shuffle(ef_lane_numbers(), ef_lane_indices() & 1) * 2 - 1;
    const ef_vector x = ef_vector_at(in->x, at), sines = ef_vector_at(in->sin, at) * signs;
    const ef_vector crossed =
        backward ? ef_shuffle(x * sines, partners) : ef_shuffle(x, partners) * sines;
    put(dtype, in, at, ef_fma(x, ef_vector_at(in->cos, at), crossed));
}

EF_INLINE void turn_rows(ef_dtype dtype, bool interleaved, bool backward, turn in) {
    const int64_t end = interleaved ? in.rotated : in.rotated / 2, whole = end & -EF_LANES;
    for (int64_t i = 0; i < in.rows; i++) {
        for (int64_t j = 0; j < whole; j += EF_LANES)
            (interleaved ? turn_neighbors : turn_halves)(
                dtype, backward, &in, (ef_spot){i, j, EF_LANES, .prefetches = true});
        if (whole < end)
            (interleaved ? turn_neighbors : turn_halves)(
                dtype, backward, &in,
                (ef_spot){i, whole, end & (EF_LANES - 1), .prefetches = true});
        for (int64_t j = in.rotated; j < in.columns; j += EF_LANES) {
            const ef_spot at = {i, j, in.columns - j, .prefetches = true};
            put(dtype, &in, at, ef_vector_at(in.x, at));
        }
    }
}

EF_INLINE void turn_as(ef_dtype dtype, bool interleaved, bool backward, const turn *in) {
    if (interleaved)
        turn_rows(dtype, true, backward, *in);
    else if (backward)
        turn_rows(dtype, false, true, *in);
    else
        turn_rows(dtype, false, false, *in);
}

static ef_floats view_table(const rope_plan *plan, const ef_heads *table, const ef_band *band,
                            const place *at, int block) {
    ef_region region = band->tile.region;
    region.columns = plan->rotation->rotated;
    const ef_matrix matrix = matrix_at(plan, table, at->entry, at->outer);
    return region.columns > 0 ? ef_view_block(&matrix, &region, band->blocks[block])
                              : (ef_floats){0};
}

/* Takes no scale and no addend from the output, whose target may be x. */
static void rotate(const rope_plan *plan, const ef_band *band, const place *at, ef_floats x,
                   const ef_norm_output *to) {
    const ef_rotation *rotation = plan->rotation;
    const turn in = {x,
                     view_table(plan, &rotation->cos, band, at, COS_BLOCK),
                     view_table(plan, &rotation->sin, band, at, SIN_BLOCK),
                     band->tile.region.rows,
                     rotation->rotated,
                     band->tile.region.columns,
                     to->target.lines,
                     to->uncached,
                     {to->fetched[0], to->fetched[1]}};
    EF_WITH_DTYPE(turn_as, to->target.dtype, rotation->interleaved, plan->x != NULL, &in);
}

/* To the band's part of y or dx. It prefetches the next part, unless it bypasses the caches. */
static ef_norm_output result_of(const rope_plan *plan, const ef_band *band, const place *at,
                                const place *next) {
    if (!ef_present(at->result))
        return ef_plain_output(band, ef_block_target(band->blocks[SOURCE_BLOCK]));
    const ef_region *region = &band->tile.region;
    ef_norm_output result = ef_plain_output(band, ef_matrix_target(&at->result, region));
    result.uncached = plan->may_bypass && ef_outgrows_caches(&at->result, plan->elements, region);
    if (!result.uncached) result.fetched[1] = ef_stream_of(&next->result, &band->tile.next);
    return result;
}

static void forward(const void *context, const ef_band *band) {
    const rope_plan *plan = context;
    const place at = place_of(plan, band->tile.region.batch),
                next = place_of(plan, band->tile.next.batch);
    const ef_stream sources = ef_stream_of(&next.source, &band->tile.next);
    ef_floats x = ef_view_band(band, &at.source, SOURCE_BLOCK);
    ef_norm_output y = result_of(plan, band, &at, &next);
    if (plan->rotation->normalizes) {
        const ef_norm_input in = {&plan->rotation->rule, x,
                                  .fetched = {sources, ef_idle_stream(band)}};
        x = band->blocks[SOURCE_BLOCK];
        const ef_norm_output normalized = ef_plain_output(band, ef_block_target(x));
        ef_norm_statistics rows;
        ef_find_statistics(band, &in, &rows);
        ef_write_norm(band, &in, &rows, &normalized);
    } else {
        y.fetched[0] = sources;
    }
    rotate(plan, band, &at, x, &y);
}

static void backward(const void *context, const ef_band *band) {
    const rope_plan *plan = context;
    const place at = place_of(plan, band->tile.region.batch),
                next = place_of(plan, band->tile.next.batch);
    const ef_floats dy = ef_view_band(band, &at.source, SOURCE_BLOCK);
    ef_norm_output dx = result_of(plan, band, &at, &next);
    dx.fetched[0] = ef_stream_of(&next.source, &band->tile.next);
    if (!plan->rotation->normalizes) {
        rotate(plan, band, &at, dy, &dx);
        return;
    }

    const ef_matrix x = matrix_at(plan, plan->x, at.entry, at.outer);
    const ef_matrix next_x = matrix_at(plan, plan->x, next.entry, next.outer);
    ef_norm_output turned = ef_plain_output(band, ef_block_target(band->blocks[SOURCE_BLOCK]));
    turned.fetched[0] = ef_stream_of(&next_x, &band->tile.next);
    rotate(plan, band, &at, dy, &turned);
    const ef_norm_input in = {&plan->rotation->rule,
                              ef_view_band(band, &x, X_BLOCK),
                              band->blocks[SOURCE_BLOCK],
                              {ef_idle_stream(band), ef_idle_stream(band)}};
    ef_norm_statistics rows;
    ef_find_statistics(band, &in, &rows);
    ef_write_norm_gradient(band, &in, &rows, &dx);
}

static void run(ef_call *call, rope_plan plan, ef_norm_sums sums) {
    const ef_heads_shape shape = plan.rotation->shape;
    plan.by_token =
        plan.positions || shape.rows == 1 ||
        (shape.heads > 1 && llabs(plan.source->head_stride) < llabs(plan.source->row_stride));
    plan.elements = shape.batch * shape.heads * shape.rows * shape.columns;
    plan.may_bypass = plan.result->data != plan.source->data &&
                      plan.rotation->rotated / 2 * sizeof(ef_real) % EF_CACHE_LINE == 0;
    ef_band_job job = {.operation = plan.x ? backward : forward,
                       .problem = &plan,
                       .extents = {shape.batch * (plan.by_token ? shape.rows : shape.heads),
                                   plan.by_token ? shape.heads : shape.rows, shape.columns},
                       .blocks = EF_BAND_BLOCKS,
                       .sums = {sums.dweight, sums.dbias}};
    if (plan.rotation->normalizes) ef_add_norm_vectors(&job, &plan.rotation->rule);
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

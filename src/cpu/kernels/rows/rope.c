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
    ef_stream fetched[2];
} turn;

/* `count` pairs from column j on, whose partners are half the rotated columns further. */
EF_INLINE void turn_halves(ef_dtype dtype, bool backward, const turn *in, ef_lines to, ef_spot at) {
    ef_spot partner = at;
    partner.j += in->rotated / 2;
    EF_UNROLL for (int i = 0; i < 2; i++) {
        ef_fetch(in->fetched[i], at);
        ef_fetch(in->fetched[i], partner);
    }
    const ef_vector a = ef_vector_at(in->x, at), b = ef_vector_at(in->x, partner);
    const ef_vector down = -ef_vector_at(in->sin, at), up = ef_vector_at(in->sin, partner);
    const ef_vector first = ef_fma(a, ef_vector_at(in->cos, at), b * (backward ? up : down));
    const ef_vector second = ef_fma(b, ef_vector_at(in->cos, partner), a * (backward ? down : up));
    ef_write(ef_address(to, dtype, at.i, at.j), dtype, at.count, first);
    ef_write(ef_address(to, dtype, at.i, partner.j), dtype, at.count, second);
}

EF_INLINE void turn_neighbors(ef_dtype dtype, bool backward, const turn *in, ef_lines to,
                              ef_spot at) {
    const ef_bits partners = ef_lane_indices() ^ 1;
    const ef_vector signs = ef_shuffle(ef_lane_numbers(), ef_lane_indices() & 1) * 2 - 1;
    const ef_vector x = ef_vector_at(in->x, at), sines = ef_vector_at(in->sin, at) * signs;
    const ef_vector crossed =
        backward ? ef_shuffle(x * sines, partners) : ef_shuffle(x, partners) * sines;
    EF_UNROLL for (int i = 0; i < 2; i++) ef_fetch(in->fetched[i], at);
    ef_write(ef_address(to, dtype, at.i, at.j), dtype, at.count,
             ef_fma(x, ef_vector_at(in->cos, at), crossed));
}

EF_INLINE void turn_rows(ef_dtype dtype, bool interleaved, bool backward, turn in, ef_lines to) {
    const int64_t end = interleaved ? in.rotated : in.rotated / 2, whole = end & -EF_LANES;
    for (int64_t i = 0; i < in.rows; i++) {
        for (int64_t j = 0; j < whole; j += EF_LANES)
            (interleaved ? turn_neighbors : turn_halves)(
                dtype, backward, &in, to, (ef_spot){i, j, EF_LANES, .prefetches = true});
        if (whole < end)
            (interleaved ? turn_neighbors : turn_halves)(
                dtype, backward, &in, to,
                (ef_spot){i, whole, end & (EF_LANES - 1), .prefetches = true});
        for (int64_t j = in.rotated; j < in.columns; j += EF_LANES)
            ef_write(ef_address(to, dtype, i, j), dtype, in.columns - j,
                     ef_load_up_to(ef_row_of(in.x, i) + j, in.columns - j));
    }
}

EF_INLINE void turn_as(ef_dtype dtype, bool interleaved, bool backward, const turn *in,
                       ef_lines to) {
    if (interleaved)
        turn_rows(dtype, true, backward, *in, to);
    else if (backward)
        turn_rows(dtype, false, true, *in, to);
    else
        turn_rows(dtype, false, false, *in, to);
}

static ef_floats view_table(const rope_plan *plan, const ef_heads *table, const ef_band *band,
                            const place *at, int block) {
    ef_region region = band->tile.region;
    region.columns = plan->rotation->rotated;
    const ef_matrix matrix = matrix_at(plan, table, at->entry, at->outer);
    return region.columns > 0 ? ef_view_block(&matrix, &region, band->blocks[block])
                              : (ef_floats){0};
}

/* The target may be x. */
static void rotate(const rope_plan *plan, const ef_band *band, const place *at, ef_floats x,
                   ef_target to) {
    const ef_rotation *rotation = plan->rotation;
    const ef_row_tile *tile = &band->tile;
    const place next =
        tile->next.batch == tile->region.batch ? *at : place_of(plan, tile->next.batch);
    const turn in = {
        x,
        view_table(plan, &rotation->cos, band, at, COS_BLOCK),
        view_table(plan, &rotation->sin, band, at, SIN_BLOCK),
        tile->region.rows,
        rotation->rotated,
        tile->region.columns,

        {ef_stream_of(&next.source, &tile->next), ef_stream_of(&next.result, &tile->next)}};
    EF_WITH_DTYPE(turn_as, to.dtype, rotation->interleaved, plan->x != NULL, &in, to.lines);
}

static void forward(const void *context, const ef_band *band) {
    const rope_plan *plan = context;
    const place at = place_of(plan, band->tile.region.batch);
    ef_floats x = ef_view_band(band, &at.source, SOURCE_BLOCK);
    if (plan->rotation->normalizes) {
        ef_normalized rows;
        ef_find_statistics(band, &plan->rotation->rule, x, ef_idle_stream(band), &rows);
        x = band->blocks[SOURCE_BLOCK];
        const ef_destination own = ef_destination_of(band, ef_block_target(x));
        ef_write_norm(band, &rows, &own);
    }
    rotate(plan, band, &at, x, ef_matrix_target(&at.result, &band->tile.region));
}

static void backward(const void *context, const ef_band *band) {
    const rope_plan *plan = context;
    const place at = place_of(plan, band->tile.region.batch);
    const ef_floats dy = ef_view_band(band, &at.source, SOURCE_BLOCK),
                    own = band->blocks[SOURCE_BLOCK];
    const ef_target dx = ef_present(at.result) ? ef_matrix_target(&at.result, &band->tile.region)
                                               : ef_block_target(own);
    rotate(plan, band, &at, dy, plan->rotation->normalizes ? ef_block_target(own) : dx);
    if (!plan->rotation->normalizes) return;

    const place next = place_of(plan, band->tile.next.batch);
    const ef_matrix x = matrix_at(plan, plan->x, at.entry, at.outer),
                    next_x = matrix_at(plan, plan->x, next.entry, next.outer);
    const ef_destination to = ef_destination_of(band, dx);
    ef_normalized rows;
    ef_find_statistics(band, &plan->rotation->rule, ef_view_band(band, &x, X_BLOCK),
                       ef_idle_stream(band), &rows);
    ef_write_norm_gradient(band, &rows, own, ef_stream_of(&next_x, &band->tile.next), &to);
}

static void run(ef_call *call, rope_plan plan, ef_norm_sums sums) {
    const ef_heads_shape shape = plan.rotation->shape;
    plan.by_token =
        plan.positions || shape.rows == 1 ||
        (shape.heads > 1 && llabs(plan.source->head_stride) < llabs(plan.source->row_stride));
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

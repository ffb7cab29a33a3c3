/* The index space that all operands of a call share, and blocks of it.
 *
 * Every operand becomes a view with one stride per axis of the space, 0 where it is broadcast or
 * lacks the axis. For an output, a stride of 0 means a sum over that axis. Folding then joins the
 * axes that every view steps through evenly, so that most calls are one batched matrix. */
#ifndef EF_CORE_SPACE_H
#define EF_CORE_SPACE_H

#include "core/call.h"

/* K, N and M of a GEMM, then the leading axes from the innermost outwards. */
enum { EF_AXIS_K, EF_AXIS_COLUMNS, EF_AXIS_ROWS, EF_AXIS_BATCH, EF_MAX_AXES = EF_MAX_RANK + 2 };

/* The trailing axes of an operand: a bit for each of the first three axes that it has. */
typedef uint32_t ef_form;
enum {
    EF_FORM_N = 1 << EF_AXIS_COLUMNS,
    EF_FORM_M = 1 << EF_AXIS_ROWS,
    EF_FORM_MN = EF_FORM_M | EF_FORM_N,
    EF_FORM_MK = EF_FORM_M | 1 << EF_AXIS_K,
    EF_FORM_NK = EF_FORM_N | 1 << EF_AXIS_K,
};

typedef struct ef_view {
    char *data;
    ef_dtype dtype; /* 0: absent, and nothing else here is set */
    ef_form form;
    bool output;
    int64_t strides[EF_MAX_AXES];
} ef_view;

enum { EF_MAX_VIEWS = 24 };

typedef struct ef_space {
    int rank; /* at least EF_AXIS_BATCH + 1 */
    int64_t extents[EF_MAX_AXES];
    ef_dtype arithmetic; /* f32 or f64 */
    int view_count;
    ef_view views[EF_MAX_VIEWS];
} ef_space;

/* Joins what axes it can, then makes the longest suitable one the rows and the longest other one
 * the batch. `widen` lets leading axes join the columns too, which a normalisation must not. */
void ef_fold(ef_space *space, bool widen);

/* For operators without a GEMM. Joins what axes it can, then makes the one along which the view
 * in `leader` moves least the rows, and the longest other one the batch. With `widen`, the columns
 * are an axis like the others, and get first choice. */
void ef_fold_by_strides(ef_space *space, int leader, bool widen);

void ef_swap_axes(ef_space *space, int first, int second);

/* A space with the extents of `like`, and these two views. */
void ef_pair_views(ef_space *space, const ef_space *like, const ef_view *first,
                   const ef_view *second);

/* Whether any axis but K and the columns is empty. */
bool ef_has_no_rows(const ef_space *space);

/* Whether any axis but K is empty. */
static inline bool ef_has_no_elements(const ef_space *space) {
    return ef_has_no_rows(space) || space->extents[EF_AXIS_COLUMNS] == 0;
}

static inline ef_extents ef_space_extents(const ef_space *space) {
    return (ef_extents){space->extents[EF_AXIS_BATCH], space->extents[EF_AXIS_ROWS],
                        space->extents[EF_AXIS_COLUMNS]};
}

/* The extents of the largest blocks of whole rows that fit in `budget` bytes: 8 rows at least. */
ef_extents ef_fitting_block(ef_extents whole, int64_t element_bytes, int64_t budget);

/* A batch of whole rows, at one index of every further axis. Visit them all with
 *     for (ef_block block = ef_first_block(space, step); block.valid; ef_next_block(call, &block))
 */
typedef struct ef_block {
    const ef_space *space;
    ef_extents step;    /* the extents of a full block */
    ef_extents extents; /* those of this one */
    int64_t start[EF_MAX_AXES];
    bool valid;
} ef_block;

ef_block ef_first_block(const ef_space *space, ef_extents step);
void ef_next_block(const ef_call *call, ef_block *block);

/* The first of the largest blocks, which differ only on the further axes. */
static inline ef_block ef_whole_block(const ef_space *space) {
    return ef_first_block(space, ef_space_extents(space));
}

/* The block's part of a view: [batch, M, K], [batch, N, K] or [batch, M, N], by its form. */
ef_matrix ef_part_of(const ef_block *block, const ef_view *view);

static inline ef_matrix ef_part(const ef_block *block, int slot) {
    const ef_view *view = &block->space->views[slot];
    return view->dtype ? ef_part_of(block, view) : (ef_matrix){0};
}

/* Blocks that differ only on axes along which a view is broadcast share their part of it. */
bool ef_is_first_visit(const ef_block *block, const ef_view *view);
bool ef_is_last_visit(const ef_block *block, const ef_view *view);

#endif

/* What the two blocks have around their branch: the norms, the dropout, the residual, and `saved`.
 *
 * A branch starts with some projections of the normalised input, and ends with one more. The frame
 * keeps no norm's output: the gradient of norm_before writes it again, and the first weights'
 * gradients follow. */
#ifndef EF_OPS_BLOCKS_FRAME_H
#define EF_OPS_BLOCKS_FRAME_H

#include "ops/linear/projections.h"
#include "ops/rows/norm.h"

/* The fields that both blocks' structs start with. */
typedef struct ef_frame_args {
    size_t size;
    const ef_tensor *x, *y;
    const ef_norm_layer *norm_before, *norm_branch, *norm_after;
    const ef_tensor *dropout_state;
    void *saved;
    size_t saved_size;
    ef_number branch_scale;
    double branch_dropout;
    ef_dtype dtype;
    int32_t save;
} ef_frame_args;

typedef struct ef_frame {
    ef_frame_args args;
    bool backward;
    const ef_tensor *dy;
    ef_gradient dx;
    ef_table table;
    ef_tensor saved; /* as bytes, for the check of overlaps */
    ef_listed_norm before, branch, after;
    ef_projections first, last; /* which the block lists */

    /* Filled in by ef_bind_frame. */
    ef_extents extents; /* of x, as a matrix */
    ef_dtype dtype, arithmetic;
    ef_dropout dropout;
    double scale;
} ef_frame;

/* Starts the table, from a block's imported struct. dx is null in a forward. */
void ef_list_frame(ef_call *call, ef_frame *frame, const void *args, const ef_tensor *dy,
                   const ef_gradient *dx);

/* Binds the whole table, in which x is "MK", and checks the first projections. */
bool ef_bind_frame(ef_call *call, ef_frame *frame, ef_named_axes *named);

/* Checks the last projection, whose input has so many columns. */
void ef_check_last(ef_call *call, ef_frame *frame, int64_t columns);

/* Where a plan stands. */
typedef struct ef_frame_pass {
    ef_call *call;
    const ef_frame *frame;
    ef_product first, last;
    ef_matrix x;
    ef_matrix branch, sum; /* the inputs of norm_branch and norm_after */
    ef_matrix dstream;     /* the gradient that the residual carries */
    bool has_few_rows;     /* the backend took the first projections as such */
} ef_frame_pass;

/* Both directions of a plan start with the same calls: ef_start_frame, ef_keep for each matrix of
 * the branch that the backward needs, and ef_keep_frame, which returns false if there is no more to
 * do. */
void ef_start_frame(ef_frame_pass *pass, ef_call *call, const ef_frame *frame);
ef_matrix ef_keep(const ef_frame_pass *pass, int64_t columns, ef_dtype dtype);
bool ef_keep_frame(ef_frame_pass *pass);

/* Workspace with a row for each token, in the block's dtype. */
ef_matrix ef_take_rows(const ef_frame_pass *pass, int64_t columns);

/* Forward: the input of the first projections; and all that follows from that of the last. */
ef_matrix ef_enter_branch(const ef_frame_pass *pass);
void ef_leave_branch(ef_frame_pass *pass, ef_matrix input);

/* Offers the backend norm_before and the first projections as an ef_few_rows, with its y and its
 * activation from `output`. If it declines, nothing is written. */
bool ef_try_few_rows(ef_frame_pass *pass, ef_few_rows output);

/* Backward: the gradient of the last projection's result, with which that has been started. */
ef_matrix ef_enter_branch_backward(ef_frame_pass *pass);

/* Whether any gradient of the frame or the first projections is wanted. */
bool ef_needs_first_gradient(const ef_frame *frame);

/* All that follows from the gradient of the first projections' result. */
void ef_leave_branch_backward(ef_frame_pass *pass, ef_matrix dz);

#endif

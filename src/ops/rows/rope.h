/* The checks that ef_rope shares with the attention block. They take tensors that have been bound.
 */
#ifndef EF_OPS_ROWS_ROPE_H
#define EF_OPS_ROWS_ROPE_H

#include "ops/rows/norm.h"

/* Lists the optional tables, as [..., R]. */
void ef_list_tables(ef_table *table, const ef_tensor *cos, const ef_tensor *sin);

/* Gives R, or 0 if there are none. */
int64_t ef_check_tables(ef_call *call, const ef_tensor *cos, const ef_tensor *sin,
                        int64_t head_dim);

/* For positions that broadcast to [batch, tokens]. The host checks them if it can read them. */
ef_heads ef_check_positions(ef_call *call, const ef_tensor *positions, int64_t batch,
                            int64_t tokens, int64_t capacity);

/* For a cache of this shape, but for its capacity, which it gives. */
int64_t ef_check_cache(ef_call *call, const char *name, const ef_tensor *cache,
                       ef_heads_shape shape);

#endif

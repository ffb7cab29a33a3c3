/* An lse that came without its remainder; see ef_lse_check. */
#ifndef EF_OPS_BARE_LSE_H
#define EF_OPS_BARE_LSE_H

#include "backend/backend.h"
#include "ops/options.h"

/* Checks an lse of so many parts, and gives what stands in for the remainder: workspace on a GPU,
 * and otherwise nothing. */
ef_view ef_check_bare_lse(ef_call *call, const ef_space *space, const ef_view *lse, int64_t parts,
                          int64_t part_stride);

/* ef_run for a plan that reads the lse in a slot of this folded space, which is its problem's. The
 * remainder is in the next slot. */
ef_status ef_run_with_lse(ef_call *call, ef_plan *plan, const void *problem, ef_space *space,
                          int lse);

#endif

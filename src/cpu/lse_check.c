#include "cpu/primitives.h"

void ef_cpu_check_lse(ef_call *call, const ef_lse_check *check) {
    const ef_extents extents = check->extents;
    for (int64_t batch = 0; ef_running(call) && batch < extents.batch; batch++)
        for (int64_t row = 0; row < extents.rows; row++)
            for (int64_t column = 0; column < extents.columns; column++) {
                const double lse = ef_largest_lse(check, batch, row, column);
                if (!ef_needs_remainder(lse, check->lse.dtype)) continue;
                ef_fail(call, EF_INVALID_ARGUMENT,
                        "an lse is %g, which is too large to do without its remainder; give the "
                        "forward's, or zeros if the lse is exact",
                        lse);
                return;
            }
}

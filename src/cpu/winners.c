#include "cpu/primitives.h"
#include "math/sampling.h"

void ef_cpu_name_winners(ef_call *call, const ef_winners *winners) {
    if (!ef_running(call)) return;
    for (int64_t row = 0; row < winners->rows; row++) ef_write_winner(winners, row);
    ef_write_next_state(winners);
}

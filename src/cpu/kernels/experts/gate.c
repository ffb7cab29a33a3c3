/* The gate of the experts' sorted rows, forward and backward. It is a small part beside their
 * GEMMs, so one loop serves every rule. */
#include "cpu/kernels/block.h"
#include "cpu/vector/functions.h"

/* A worker takes a row at a time, in spans that it keeps in these buffers. Each result replaces
 * the input beside it. */
enum { GATE, VALUE, HIDDEN, BUFFERS, SPAN = EF_BUFFER_FLOATS / 4 };

/* Gives the span's part of the row's dot. */
static ef_real gate_span(const ef_expert_gate *problem, ef_real weight, int64_t columns,
                         ef_real (*spans)[SPAN]) {
    const ef_gate_rule *rule = &problem->rule;
    const ef_real limit = (ef_real)rule->limit, scale = (ef_real)rule->scale;
    const ef_vector bound = ef_splat(limit);
    ef_vector dots = ef_zero();
    for (int64_t j = 0; j < columns; j += EF_LANES) {
        const ef_vector gate = ef_load(spans[GATE] + j), scaled = ef_lesser(bound, gate) * scale;
        const ef_vector active = ef_activate(rule->activation, scaled) * (1 / scale);
        const ef_vector value = ef_load(spans[VALUE] + j);
        const ef_vector factor = ef_present(problem->value)
                                     ? ef_clamp(value, -limit, limit) + (ef_real)rule->offset
                                     : ef_splat(1);
        if (ef_present(problem->dhidden)) {
            const ef_vector dhidden = ef_load(spans[HIDDEN] + j), weighted = dhidden * weight;
            const ef_vector dgate = weighted * factor * ef_slope(rule->activation, scaled);
            dots += ef_keep_up_to(dhidden * (active * factor), columns - j, 0);
            ef_store(spans[GATE] + j, ef_choose(ef_less(bound, gate), ef_zero(), dgate));
            ef_store(spans[VALUE] + j,
                     ef_choose(ef_less(bound, ef_abs(value)), ef_zero(), weighted * active));
        }
        ef_store(spans[HIDDEN] + j, active * factor * weight);
    }
    return ef_lane_sum(dots);
}

static void gate_row(const ef_expert_gate *problem, int64_t row, ef_real (*spans)[SPAN]) {
    const ef_matrix *inputs[] = {&problem->gate, &problem->value, &problem->dhidden};
    const ef_matrix *outputs[] = {&problem->dgate, &problem->dvalue, &problem->hidden};
    const ef_real weight = ef_present(problem->row_weights)
                               ? *(const ef_real *)ef_element(&problem->row_weights, 0, row, 0)
                               : 1;
    ef_real dot = 0;
    for (int64_t column = 0; column < problem->columns; column += SPAN) {
        const ef_region span = {0, row, column, 1, ef_min(SPAN, problem->columns - column)};
        for (int i = 0; i < BUFFERS; i++)
            ef_read_block(inputs[i], &span, (ef_floats){spans[i], SPAN});
        dot += gate_span(problem, weight, span.columns, spans);
        for (int i = 0; i < BUFFERS; i++)
            if (ef_present(*outputs[i]))
                ef_write_block(outputs[i], &span, (ef_floats){spans[i], SPAN});
    }
    if (ef_present(problem->dots)) *(ef_real *)ef_element(&problem->dots, 0, row, 0) = dot;
}

static void work(const void *problem, ef_worker *worker) {
    while (ef_next_item(worker)) gate_row(problem, worker->item, worker->scratch);
}

void ef_cpu_expert_gate(ef_call *call, const ef_expert_gate *problem) {
    ef_name_kernel(call, "expert_gate_" EF_ISA_NAME);
    if (ef_running(call))
        ef_run_items(call, *problem->live_rows * problem->columns, *problem->live_rows, work,
                     problem);
}

/* The operands of ef_experts, and the steps that both its directions take. */
#include <inttypes.h>

#include "core/tensor.h"
#include "ops/experts/experts.h"
#include "ops/gemm.h"
#include "ops/options.h"

_Static_assert(offsetof(ef_mixture_args, saved_size) == offsetof(ef_experts_args, saved_size) &&
                   offsetof(ef_mixture_args, saved_size) ==
                       offsetof(ef_experts_backward_args, saved_size),
               "both structs start with the mixture's fields");

/* Kernels count sorted rows in 32 bits. */
enum { MOST_ROWS = 1 << 30 };

ef_matrix ef_experts_matrix(const ef_tensor *tensor) {
    if (!tensor) return (ef_matrix){0};
    int64_t strides[3] = {0};
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1) strides[axis] = tensor->strides[axis];
    const int64_t last = tensor->rank - 1;
    return (ef_matrix){ef_data_of(tensor), strides[0], last == 2 ? strides[1] : 0,
                       tensor->shape[last] > 1 ? strides[last] : 1, tensor->dtype};
}

/* ---- Binding --------------------------------------------------------------------------------- */

/* W is the rows of the gate's tensors, which are N or 2 N. */
static void list_inputs(ef_call *call, ef_mixture *mixture) {
    const ef_mixture_args *args = &mixture->args;
    const uint32_t defines = EF_REQUIRED | EF_DEFINES;
    const ef_operand inputs[] = {
        {"x", args->x, "TK", defines},
        {"indices", args->indices, "TC", defines | EF_INDICES},
        {"weights", args->weights, "TC", EF_REQUIRED},
        {"gate_weight", args->gate_weight, "EWK", defines},
        {"value_weight", args->value_weight, "EWK", 0},
        {"down_weight", args->down_weight, "EKN", defines},
        {"gate_bias", args->gate_bias, "EW", 0},
        {"value_bias", args->value_bias, "EW", 0},
        {"down_bias", args->down_bias, "EK", 0},
    };
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) ef_list(&mixture->table, inputs[i]);

    ef_require(call, mixture->saves || args->saved_size == 0, "saved needs save");
    mixture->saved = ef_read_saved(call, args->saved, args->saved_size, args->x);
    if (args->saved_size > 0)
        ef_list(&mixture->table, (ef_operand){"saved", &mixture->saved, NULL,
                                              EF_BOOLEAN | (mixture->backward ? 0 : EF_OUTPUT)});
}

static void read_options(ef_call *call, ef_mixture *mixture) {
    const ef_mixture_args *args = &mixture->args;
    ef_check_activation(call, "activation", args->activation);
    if (args->joining < EF_SEPARATE || args->joining > EF_INTERLEAVED)
        ef_refuse(call, "joining is %d, which is no way to join", args->joining);
    ef_require(call, !args->value_weight || args->joining == EF_SEPARATE,
               "value_weight cannot be given with joining");
    ef_require(call, args->value_weight || !args->value_bias, "value_bias needs value_weight");
    ef_require(call, args->value_weight || args->joining || args->value_offset == 0,
               "value_offset needs a value");
    const bool is_unlimited = args->limit.given && args->limit.value == INFINITY;
    mixture->rule = (ef_gate_rule){
        args->activation,
        is_unlimited ? INFINITY : ef_read_positive(call, "limit", args->limit, INFINITY),
        ef_read_positive(call, "gate_scale", args->gate_scale, 1),
        ef_read_number(call, "value_offset", (ef_number)EF_NUMBER(args->value_offset), 0)};
}

/* A value with tensors of its own starts on a whole 16 bytes of z. */
static void find_parts(ef_mixture *mixture, int64_t columns) {
    const ef_mixture_args *args = &mixture->args;
    const int64_t padded = ef_round_up(columns, 8);
    mixture->part_count = args->value_weight ? 2 : 1;
    mixture->parts[0] = (ef_mixture_part){ef_experts_matrix(args->gate_weight),
                                          ef_experts_matrix(args->gate_bias), 0, columns};
    mixture->parts[1] = (ef_mixture_part){ef_experts_matrix(args->value_weight),
                                          ef_experts_matrix(args->value_bias), padded, columns};
    mixture->z_columns = mixture->part_count * padded;
    mixture->down_weight = ef_experts_matrix(args->down_weight);
    mixture->down_bias = ef_experts_matrix(args->down_bias);

    const ef_dtype dtype = args->x->dtype;
    const bool is_shared = args->gate_weight->dtype == dtype && args->down_weight->dtype == dtype &&
                           (!args->value_weight || args->value_weight->dtype == dtype);
    mixture->z_dtype = is_shared ? dtype : mixture->arithmetic;
}

static void check_indices(ef_call *call, const ef_mixture *mixture) {
    const ef_matrix indices = ef_matrix_of(mixture->args.indices);
    for (int64_t pair = 0; pair < mixture->tokens * mixture->choices; pair++) {
        const int64_t token = pair / mixture->choices, choice = pair % mixture->choices;
        const int64_t expert = ef_expert_at(&indices, token, choice);
        if (expert >= 0) continue;
        ef_refuse(call, "indices[%" PRId64 ", %" PRId64 "] is %" PRId64 ", which is no expert",
                  token, choice, expert);
        return;
    }
}

bool ef_bind_mixture(ef_call *call, ef_mixture *mixture) {
    read_options(call, mixture);
    list_inputs(call, mixture);
    const ef_table *table = &mixture->table;
    ef_named_axes named;
    if (!ef_bind_named(call, table->operands, table->count, &named) ||
        !ef_check_unmixed_f64(call, table->operands, table->count))
        return false;
    mixture->tokens = named.extents['T'];
    mixture->choices = named.extents['C'];
    mixture->experts = named.extents['E'];
    mixture->features = named.extents['K'];
    mixture->width = named.extents['N'];
    mixture->arithmetic = named.arithmetic;

    const int64_t columns = ef_times(mixture->width, mixture->args.joining ? 2 : 1);
    if (named.extents['W'] != columns)
        return ef_refuse(call, "gate_weight has shape %s, but needs %" PRId64 " rows to fit %s",
                         ef_shape_of(mixture->args.gate_weight).text, columns,
                         mixture->args.joining ? "down_weight and joining" : "down_weight");
    const int64_t pairs = ef_times(mixture->tokens, mixture->choices);
    if (ef_times(mixture->experts, EF_GROUP_ROWS) > MOST_ROWS - pairs)
        return ef_refuse(call, "T * C + %d * E must be at most 2^30", EF_GROUP_ROWS);
    if (ef_times(pairs + mixture->experts, ef_max(columns, mixture->features)) >
        EF_MAX_BYTES / 64 / EF_GROUP_ROWS)
        return ef_refuse(call, "the workspace's byte count overflows");
    find_parts(mixture, columns);
    if (ef_host_reads(call)) check_indices(call, mixture);
    return call->status == EF_OK;
}

ef_matrix ef_gates_in(const ef_mixture *mixture, ef_matrix z) {
    if (mixture->args.joining == EF_INTERLEAVED) z.column_stride *= 2;
    return z;
}

ef_matrix ef_values_in(const ef_mixture *mixture, ef_matrix z) {
    switch (mixture->args.joining) {
    case EF_INTERLEAVED: return ef_gates_in(mixture, ef_matrix_at(z, 0, 0, 1));
    case EF_HALVES: return ef_matrix_at(z, 0, 0, mixture->width);
    default:
        return mixture->part_count == 2 ? ef_matrix_at(z, 0, 0, mixture->parts[1].first_column)
                                        : (ef_matrix){0};
    }
}

bool ef_has_plain_gate(const ef_mixture *mixture) {
    const ef_gate_rule *rule = &mixture->rule;
    return rule->limit == INFINITY && rule->scale == 1 && rule->offset == 0 &&
           mixture->args.joining != EF_INTERLEAVED;
}

/* ---- Steps of a plan ------------------------------------------------------------------------- */

/* `saved` has room for padded groups on every device, so that its size follows from the shapes. */
static bool find_saved(ef_mixture_pass *pass) {
    ef_call *call = pass->call;
    const ef_mixture *mixture = pass->mixture;
    const ef_mixture_args *args = &mixture->args;
    const int64_t rows = mixture->tokens * mixture->choices + mixture->experts * EF_GROUP_ROWS;
    call->saved_bytes = rows * mixture->z_columns * ef_element_size(mixture->z_dtype);
    pass->z = (ef_matrix){call->exec.query || !args->saved ? ef_stand_in(0) : (char *)args->saved,
                          0, mixture->z_columns, 1, mixture->z_dtype};
    return call->exec.query || (size_t)call->saved_bytes <= args->saved_size ||
           ef_refuse(call, "saved_size is %zu, but the call needs %" PRId64, args->saved_size,
                     call->saved_bytes);
}

static int32_t *take_words(ef_call *call, int64_t count) {
    return ef_take(call, count * (int64_t)sizeof(int32_t));
}

bool ef_start_mixture(ef_mixture_pass *pass, ef_call *call, const ef_mixture *mixture) {
    const ef_backend *backend = call->backend;
    *pass = (ef_mixture_pass){
        call, mixture,
        .dtype = ef_rounds_beside(call, mixture->z_dtype) ? mixture->z_dtype : mixture->arithmetic};
    if (mixture->saves && !find_saved(pass)) return false;
    const int64_t pairs = mixture->tokens * mixture->choices;
    if (pairs == 0) return true;

    /* Padding is worst if every group ends one row into a tile. */
    const int64_t unit = backend->pads_groups ? EF_GROUP_ROWS : 1;
    const int64_t tiles = (pairs + ef_min(mixture->experts, pairs) * (unit - 1)) / unit;
    ef_routing *routing = &pass->routing;
    *routing = (ef_routing){mixture->tokens,
                            mixture->choices,
                            ef_max(tiles, 1) * unit,
                            ef_matrix_of(mixture->args.indices),
                            ef_matrix_of(mixture->args.weights),
                            .groups.count = mixture->experts};
    routing->groups.starts = take_words(call, mixture->experts + 1);
    routing->groups.ends = take_words(call, mixture->experts);
    if (backend->pads_groups) routing->groups.of_tiles = take_words(call, routing->rows / unit);
    routing->pair_rows = take_words(call, pairs);
    routing->row_tokens = take_words(call, routing->rows);
    if (mixture->backward)
        routing->row_weights = ef_take_vector(call, routing->rows, mixture->arithmetic);
    backend->route(call, routing);
    return true;
}

ef_matrix ef_take_sorted(const ef_mixture_pass *pass, int64_t columns, ef_dtype dtype) {
    ef_matrix sorted =
        ef_take_matrix(pass->call, (ef_extents){1, pass->routing.rows, columns}, dtype);
    sorted.batch_stride = 0; /* all experts share it */
    return sorted;
}

/* Whether the tensor has aligned, contiguous rows of whole 16 bytes, in the dtype of its copy. */
static bool has_whole_chunks(const ef_mixture_pass *pass, ef_matrix *source) {
    const ef_extents extents = {1, pass->mixture->tokens, pass->mixture->features};
    return extents.columns > 0 && extents.columns * ef_element_size(pass->dtype) % 16 == 0 &&
           source->dtype == pass->dtype && ef_is_usable(pass->call, source, extents, pass->dtype) &&
           source->column_stride == 1;
}

ef_matrix ef_copy_tokens(const ef_mixture_pass *pass, ef_token_rows *rows) {
    const ef_backend *backend = pass->call->backend;
    const ef_routing *routing = &pass->routing;
    const int64_t columns = pass->mixture->features;
    if (rows->is_copied || columns == 0) return rows->copy;
    rows->is_copied = true;
    ef_matrix source = ef_matrix_of(rows->tensor);
    if (backend->spread && has_whole_chunks(pass, &source))
        backend->spread(pass->call, &(ef_spreading){*routing, columns, source, rows->copy});
    else
        backend->move_rows(pass->call, &(ef_row_move){routing->rows, columns, routing->row_tokens,
                                                      .source = ef_matrix_of(rows->tensor),
                                                      .destination = rows->copy});
    return rows->copy;
}

bool ef_multiply_tokens(const ef_mixture_pass *pass, ef_token_rows *rows, ef_gemm gemm) {
    const ef_backend *backend = pass->call->backend;
    ef_matrix source = ef_matrix_of(rows->tensor);
    if (!rows->is_copied && (gemm.groups_k ? backend->gathers_k : backend->gathers_m) &&
        has_whole_chunks(pass, &source)) {
        ef_gemm gathering = gemm;
        gathering.a = gemm.groups_k ? ef_transposed(source) : source;
        gathering.a_rows = pass->routing.row_tokens;
        if (ef_try_grouped_gemm(pass->call, &gathering)) return true;
    }
    const ef_matrix copy = ef_copy_tokens(pass, rows);
    gemm.a = gemm.groups_k ? ef_transposed(copy) : copy;
    return ef_try_grouped_gemm(pass->call, &gemm);
}

void ef_combine_tokens(const ef_mixture_pass *pass, ef_matrix sorted, const ef_tensor *weights,
                       ef_target target) {
    const ef_mixture *mixture = pass->mixture;
    const ef_combination sums = {{1, mixture->tokens, mixture->features},
                                 mixture->choices,
                                 pass->routing.pair_rows,
                                 sorted,
                                 ef_matrix_of(weights),
                                 target.matrix,
                                 target.add};
    if (!ef_has_none(sums.extents)) pass->call->backend->combine(pass->call, &sums);
}

ef_gemm ef_gemm_by_expert(const ef_mixture_pass *pass, ef_matrix a, ef_matrix b, int64_t columns,
                          int64_t k) {
    return (ef_gemm){{1, pass->routing.rows, columns}, k, a, b, .epilogue.scale = 1,
                     .groups = &pass->routing.groups};
}

ef_expert_gate ef_gate_of(const ef_mixture_pass *pass, ef_matrix z) {
    const ef_mixture *mixture = pass->mixture;
    return (ef_expert_gate){pass->routing.rows,
                            mixture->width,
                            pass->routing.groups.starts + mixture->experts,
                            mixture->rule,
                            ef_gates_in(mixture, z),
                            ef_values_in(mixture, z),
                            .row_weights = pass->routing.row_weights};
}

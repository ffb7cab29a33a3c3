/* ef_linear_sample: one GEMM whose logits compete, as backend/sampling.h explains. */
#include "ops/gemm.h"
#include "ops/options.h"

enum { X, WEIGHT, BIAS, STATE, PREDICTION, NEXT_STATE, SLOTS };

typedef struct problem {
    ef_gemm gemm;
    ef_winners winners;
} problem;

static void plan(ef_call *call, const void *untyped) {
    problem all = *(const problem *)untyped;
    const int64_t rows = all.winners.rows;
    /* Twice as many floats, which a map can clear. */
    const ef_matrix words = ef_take_vector(call, 2 * rows, EF_F32);
    ef_copy(call, (ef_extents){1, 1, 2 * rows}, (ef_matrix){0}, ef_transposed(words));
    all.gemm.sampling.leaders = (void *)words.data;
    all.winners.sampling = all.gemm.sampling;
    ef_run_gemm(call, &all.gemm);
    call->backend->name_winners(call, &all.winners);
}

static ef_sampling read_sampling(ef_call *call, const ef_linear_sample_args *args) {
    const double softcap = ef_read_softcap(call, args->softcap);
    const double temperature = ef_read_positive(call, "temperature", args->temperature, 1);
    ef_require(call, args->state || !args->temperature.given, "temperature needs state");
    ef_require(call, args->state || !args->next_state, "next_state needs state");
    return (ef_sampling){.inner_scale = softcap > 0 ? (float)(1 / softcap) : 0,
                         .outer_scale = (float)((softcap > 0 ? softcap : 1) / temperature)};
}

ef_status ef_linear_sample(const ef_linear_sample_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_sample_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_sampling sampling = read_sampling(&call, &args);
    const char *bias_axes = args.bias && args.bias->rank > 1 ? "MV" : "V";
    const ef_operand operands[SLOTS] = {
        [X] = {"x", args.x, "MK", EF_REQUIRED | EF_DEFINES},
        [WEIGHT] = {"weight", args.weight, "VK", EF_REQUIRED | EF_DEFINES},
        [BIAS] = {"bias", args.bias, bias_axes, 0},
        [STATE] = {"state", args.state, NULL, EF_INDICES | EF_IN_PLACE},
        [PREDICTION] = {"prediction", args.prediction, "M", EF_REQUIRED | EF_OUTPUT | EF_INDICES},
        [NEXT_STATE] = {"next_state", args.next_state, NULL, EF_OUTPUT | EF_INDICES | EF_IN_PLACE},
    };
    ef_require(&call, !args.x || args.x->rank == 2, "x needs a rank of 2");
    ef_named_axes named;
    if (!ef_bind_named(&call, operands, SLOTS, &named)) return call.status;
    ef_check_unmixed_f64(&call, operands, SLOTS);
    ef_check_state(&call, "state", args.state);
    ef_check_state(&call, "next_state", args.next_state);
    const int64_t rows = named.rows[0], classes = named.extents['V'], k = named.extents['K'];
    /* Classes are counted in 32 bits. */
    ef_require(&call, ef_max(ef_max(rows, k), classes) <= 1 << 30,
               "x and weight need extents of at most 2^30");
    if (call.status != EF_OK) return call.status;

    sampling.state = ef_integers_of(args.state);
    problem all = {{{1, rows, classes},
                    k,
                    ef_matrix_of(args.x),
                    ef_matrix_of(args.weight),
                    .epilogue.scale = 1,
                    .fusion = EF_FUSE_SAMPLING,
                    .sampling = sampling},
                   {rows, .classes = ef_matrix_of(args.prediction),
                    .next_state = ef_matrix_of(args.next_state)}};
    ef_add_op(&all.gemm.epilogue, EF_OP_ADD, ef_matrix_of(args.bias));
    return ef_run(&call, plan, &all);
}

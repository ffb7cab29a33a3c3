/* The one table through which operators reach a device. Each architecture has its own.
 *
 * Every primitive is called in both passes of a plan (see core/call.h). It takes what workspace it
 * needs and gives it back, names its kernels, works only if ef_running(call), and reports a failure
 * of the device through ef_fail.
 *
 * Problems are plain data, which backends never validate. Extents are at least 1 unless noted.
 * Arithmetic is f64 if any operand is f64, and otherwise f32; on the CPU it is the whole call's. */
#ifndef EF_BACKEND_BACKEND_H
#define EF_BACKEND_BACKEND_H

#include "backend/adapter.h"
#include "backend/attention_general.h"
#include "backend/copies.h"
#include "backend/decoding.h"
#include "backend/elementwise.h"
#include "backend/experts.h"
#include "backend/gemm.h"
#include "backend/loss.h"
#include "backend/rope.h"
#include "core/call.h"
#include "core/space.h"

/* The primitives that every backend has and none declines, as X(name, its problem's type). The
 * tables and the declarations all follow from these lists: a primitive is ef_cuda_<name> on a GPU
 * and ef_cpu_<name> on the CPU. There a vector primitive is a kernel in cpu/kernels, which is
 * compiled in f32 and in f64, and a scalar primitive is one function for every dtype. */
// clang-format off
#define EF_VECTOR_PRIMITIVES(X) \
    X(map, ef_map) \
    X(sum, ef_sum) \
    X(softmax, ef_softmax_problem) \
    X(softmax_gradient, ef_softmax_gradient) \
    X(glu, ef_glu_problem) \
    X(cross_entropy, ef_loss_rows) \
    X(move_rows, ef_row_move) \
    X(contest, ef_contest) \
    X(norm, ef_norm_problem) \
    X(norm_gradient, ef_norm_gradient) \
    X(rope, ef_rope_problem) \
    X(rope_gradient, ef_rope_gradient) \
    X(expert_gate, ef_expert_gate) \
    X(combine, ef_combination)

#define EF_SCALAR_PRIMITIVES(X) \
    X(check_lse, ef_lse_check) \
    X(survey_labels, ef_label_survey) \
    X(sum_losses, ef_loss_sum) \
    X(name_winners, ef_winners) \
    X(attention_stage, ef_attention_stage) \
    X(merge_attention, ef_merge_problem) \
    X(route, ef_routing)
// clang-format on

#define EF_PRIMITIVES(X) EF_VECTOR_PRIMITIVES(X) EF_SCALAR_PRIMITIVES(X)

/* What plans weigh when they choose. None of it limits what a primitive must take. */
typedef struct ef_tuning {
    /* What the head's matrices and `saved` may take together if there is no max_workspace. */
    int64_t head_bytes;
    /* With fewer classes, the head's logits cost less to recompute than saved ones do to scale. */
    int64_t least_saved_classes;
    /* The K at which a GEMM repays a pass over an f32 total of its result. */
    int64_t repaying_rows;
    /* The most terms for `sum_losses`. More go to `sum`, which can divide its work. */
    int64_t most_loss_terms;
    /* From this extent on, a general GEMM whose extent is no multiple of 8 is faster as two: the
     * bulk and the ragged end. 0 if it never is. */
    int64_t least_ragged_extent;
    /* Whether any ops cost less in a GEMM's epilogue than in a pass after it. */
    bool favors_epilogues;
} ef_tuning;

struct ef_backend {
    const ef_tuning *tuning;

    /* Whether a plan can read what a primitive has written. It then needs no counts on the device,
     * and bad data fails the call at once. */
    bool is_synchronous;

    /* If set, `gemm` sees only an a and b that are aligned as TMA wants: the base is on 16 bytes;
     * the rows or the columns have stride 1; the other stride is a multiple of 16 bytes and at
     * least the extent of the first; and the batch stride is 0 or a positive multiple of 16 bytes.
     * That holds on axes of extent 1 too, and every stride is under 2^36 bytes. Others are copied.
     */
    bool needs_aligned_operands;
    /* If set, `gemm` multiplies in its operands' own dtype, as tensor cores do. So a and b always
     * share one, and plans round the matrices that they make to the dtype of their partners.
     * Otherwise it widens whatever it gets, and plans keep those in the arithmetic's dtype. */
    bool multiplies_narrow;
    /* Optional, for one that widens. Whether it is faster all the same if both operands have this
     * dtype, so that plans may round to it. */
    bool (*favors)(ef_dtype dtype);
    /* If not set, `gemm` never sees the tags of gates. */
    bool fuses_gates;
    /* The same for EF_FUSE_ROTATION, and for `grouped_gemm`. */
    bool fuses_rotation, fuses_grouped_gates;
    /* Whether `gemm` can take a_sums at all. */
    bool fuses_sums;
    /* Whether each group of rows starts on a multiple of EF_GROUP_ROWS. */
    bool pads_groups;
    /* Whether `grouped_gemm` can take a_rows at all along M, and along K. */
    bool gathers_m, gathers_k;

    /* If set, a softmax, its gradient or a GLU comes once, with its `space`: each matrix is the
     * first block of the view in its slot, any of the three axes may be the contiguous one, and the
     * backend covers all the blocks. Otherwise it comes once for each block, with no space. */
    bool takes_spaces;

    /* Returns false, having done nothing, if it cannot fuse what is asked. It always takes a bare
     * GEMM whose y comes from ef_take_matrix in the arithmetic's dtype. With the elementwise tag, a
     * y that is contiguous along one axis is so along N. */
    bool (*gemm)(ef_call *call, const ef_gemm *gemm);
    /* The same for a GEMM with groups, whose K may be 0. It always takes one with the elementwise
     * tag and no term. */
    bool (*grouped_gemm)(ef_call *call, const ef_gemm *gemm);

#define EF_ENTRY(name, type) void (*(name))(ef_call *, const type *);
    EF_PRIMITIVES(EF_ENTRY)
#undef EF_ENTRY

    /* Only if the backend is not synchronous, since the host checks what it can read. It follows
     * the kernels that used the starts and the lengths. */
    void (*check_sequences)(ef_call *call, const ef_sequence_check *check);

    /* Optional, and may decline anything. The work of a `map` for each copy. */
    bool (*copy_several)(ef_call *call, const ef_copies *copies);
    /* Optional, and may decline anything, but only all of them at once. */
    bool (*adapter_gradients)(ef_call *call, const ef_adapter_gradient *gradients, int count);
    /* Optional, and may decline anything. `cross_entropy` for all the tokens of a call, without a
     * survey: their loss, if they have one, is a single sum. If it `averages`, it finds the divisor
     * too. */
    bool (*reduced_cross_entropy)(ef_call *call, const ef_loss_rows *rows, bool averages);
    /* Optional. */
    void (*few_experts)(ef_call *call, const ef_few_experts *problem);
    /* Optional, and may decline anything. */
    bool (*few_rows)(ef_call *call, const ef_few_rows *problem);
    /* Likewise, but a backend has both or neither. The second is the first and then `attention`
     * over those caches, which have room for a key. It may leave the queries in x as they were. */
    bool (*update_cache)(ef_call *call, const ef_cache_update *update);
    bool (*update_and_attend)(ef_call *call, const ef_cache_update *update,
                              const ef_attention_problem *problem);
    /* Optional. */
    void (*spread)(ef_call *call, const ef_spreading *problem);
    /* Optional. The bytes of ef_fused_loss.scratch for each row of so many columns, which are 0 if
     * the lse is given. It is 0 if `gemm` does not take EF_FUSE_LOSS in this dtype; otherwise it
     * always does.
     */
    int64_t (*loss_scratch)(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns);
    /* Optional: the time, in any unit, that a chunk of so many classes adds to a fused backward of
     * the head: its GEMM for dweight [classes, k], and one more pass over dx. */
    int64_t (*chunk_cost)(const ef_call *call, int64_t classes, int64_t k);

    /* The tuned attention kernels, or null. They are not asked under force_general, and return
     * false, having done nothing, to leave a problem to the general path. A forward that they
     * take includes any `check_sequences`. */
    bool (*attention)(ef_call *call, const ef_attention_problem *problem);
    bool (*attention_gradient)(ef_call *call, const ef_attention_gradient *gradient);
};

/* Whether the checks of a call that has been bound may read its tensors. */
static inline bool ef_host_reads(const ef_call *call) {
    const ef_runtime *runtime = ef_runtime_of(call->device);
    return runtime && runtime->backend->is_synchronous && !call->exec.query;
}

static inline ef_alarm ef_alarm_of(const ef_call *call) {
    return (ef_alarm){call->exec.bad_data, call->exec.assert_on_bad_data != 0};
}

/* Moves on to the next block of a problem that may have a `space`, if the backend has not done all.
 */
static inline void ef_next_problem(const ef_call *call, ef_block *block) {
    if (call->backend->takes_spaces)
        block->valid = false;
    else
        ef_next_block(call, block);
}

/* Makes an elementwise GEMM with no a_sums, terms or pieces compute y^T = b a^T. */
static inline void ef_transpose_gemm(ef_gemm *gemm) {
    const ef_matrix a = gemm->a;
    gemm->a = gemm->b;
    gemm->b = a;
    gemm->extents = (ef_extents){gemm->extents.batch, gemm->extents.columns, gemm->extents.rows};
    gemm->live_rows = NULL;
    ef_epilogue *epilogue = &gemm->epilogue;
    epilogue->y = ef_transposed(epilogue->y);
    for (int i = 0; i < epilogue->op_count; i++)
        epilogue->ops[i].operand = ef_transposed(epilogue->ops[i].operand);
}

/* y = source, or zeros if that is absent. Extents may be 0. Gives y. */
static inline ef_matrix ef_copy(ef_call *call, ef_extents extents, ef_matrix source, ef_matrix y) {
    if (!ef_has_none(extents)) call->backend->map(call, &(ef_map){extents, source, ef_into(y)});
    return y;
}

/* The same into a matrix from ef_take_matrix. */
static inline ef_matrix ef_copy_of(ef_call *call, ef_matrix source, ef_extents extents,
                                   ef_dtype dtype) {
    return ef_copy(call, extents, source, ef_take_matrix(call, extents, dtype));
}

/* The epilogue of `source`, summed over the axes on which the extents shrink to 1, if any. Those of
 * the source may be 0. */
static inline void ef_reduce(ef_call *call, ef_extents from, ef_extents to, ef_matrix source,
                             ef_epilogue epilogue) {
    ef_sum sum = {{from, source, epilogue},
                  to.batch < from.batch,
                  to.rows < from.rows,
                  to.columns < from.columns};
    if (ef_has_none(from))
        call->backend->map(call, &(ef_map){to, .epilogue = epilogue});
    else if (sum.over_batch || sum.over_rows || sum.over_columns)
        call->backend->sum(call, &sum);
    else
        call->backend->map(call, &sum.map);
}

#endif

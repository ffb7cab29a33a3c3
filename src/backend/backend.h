/* The one table through which operators reach a device.
 *
 * Every primitive is called in both passes of a plan (see call.h). It takes what workspace it needs
 * and gives it back, names its kernels, works only if ef_running(call), and reports a failure of
 * the device through ef_fail. */
#ifndef EF_BACKEND_BACKEND_H
#define EF_BACKEND_BACKEND_H

#include "backend/attention_general.h"
#include "backend/elementwise.h"
#include "backend/gemm.h"
#include "backend/loss.h"
#include "core/call.h"
#include "core/space.h"

struct ef_backend {
    /* The default for ef_call.block_bytes. */
    int64_t block_bytes;

    /* The rows that a product needs to repay a pass over an f32 total of its other operand's size.
     */
    int64_t repaying_rows;
    /* The most that `sum_losses` takes. More are for `sum`, which can divide its work. */
    int64_t most_loss_terms;
    /* If set, a plan can read what a primitive has written, so no kernel needs a live count. */
    bool is_synchronous;

    /* If set, `product` sees only an a and b that share a dtype and are regular: the base is
     * aligned to 16 bytes; the rows or the columns have stride 1; the other stride is a multiple of
     * 16 bytes and at least the extent of the first; and the batch stride is 0 or a positive
     * multiple of 16 bytes. That holds on axes of extent 1 too, and every stride is under 2^40
     * bytes. Other operands are copied first. */
    bool needs_regular_operands;
    /* If not set, `product` is never asked for ef_gemm.a_sums. */
    bool fuses_sums;
    /* If not set, `product` is never given an ef_gemm.second_b. */
    bool takes_second_b;
    /* If not set, `gemm` is never given EF_FUSE_GATE or EF_FUSE_GATE_GRADIENT. */
    bool fuses_gates;
    /* If set, any steps cost less in a product's epilogue than in a pass after it. */
    bool favors_epilogues;

    /* If set, a softmax, its gradient or a GLU comes once, with its `space`. Otherwise it comes
     * once for each block, with none. */
    bool takes_spaces;

    /* Takes nothing from the device, so it needs no `enter`. */
    void (*describe)(ef_call *call, ef_device_info *info);

    /* Bracket every call of an operator. If `enter` fails, nothing else is called. */
    bool (*enter)(ef_call *call);
    void (*leave)(ef_call *call);

    /* The library's own workspace, at any alignment. Returns null after ef_fail. */
    void *(*allocate)(ef_call *call, size_t bytes);
    void (*release)(ef_call *call, void *memory);

    /* Returns false, having done nothing, if it cannot fuse this epilogue. It always takes one with
     * no steps and no normalisation whose y comes from ef_take_matrix in the arithmetic's dtype.
     * Unless the product normalises, a y that is dense along one axis is dense along columns. */
    bool (*gemm)(ef_call *call, const ef_gemm *gemm);

    void (*map)(ef_call *call, const ef_map *map);
    void (*sum)(ef_call *call, const ef_sum *sum);
    void (*softmax)(ef_call *call, const ef_softmax_problem *softmax);
    void (*softmax_gradient)(ef_call *call, const ef_softmax_gradient *gradient);
    void (*glu)(ef_call *call, const ef_glu_problem *glu);

    void (*check_lse)(ef_call *call, const ef_lse_check *check);
    /* Only if the backend is not synchronous, since the host checks what it can read. It follows
     * the kernels that used the starts and the lengths. */
    void (*check_sequences)(ef_call *call, const ef_sequence_check *check);

    void (*attention_stage)(ef_call *call, const ef_attention_stage *step);
    void (*merge_attention)(ef_call *call, const ef_merge_problem *problem);

    void (*survey_labels)(ef_call *call, const ef_label_survey *survey);
    void (*cross_entropy)(ef_call *call, const ef_loss_rows *rows);
    /* Optional, and may decline anything. The same for all the tokens of a call, without a survey:
     * their loss, if they have one, is a single sum. If it `averages`, it finds the divisor too. */
    bool (*reduced_cross_entropy)(ef_call *call, const ef_loss_rows *rows, bool averages);
    void (*sum_losses)(ef_call *call, const ef_loss_sum *sum);
    void (*move_rows)(ef_call *call, const ef_row_move *move);
    /* The bytes of ef_fused_loss.scratch for each row of so many columns, which are 0 if the lse is
     * given. It is 0 if `gemm` does not take EF_FUSE_LOSS in this dtype; otherwise it always does.
     */
    int64_t (*loss_scratch)(const ef_call *call, const ef_tokens *tokens, ef_dtype dtype,
                            int64_t columns);

    /* The tuned attention kernels, or null. They are not asked under force_general, and return
     * false, having done nothing, to leave a problem to the general path. A forward that they
     * take includes any `check_sequences`. */
    bool (*attention)(ef_call *call, const ef_attention_problem *problem);
    bool (*attention_gradient)(ef_call *call, const ef_attention_gradient *gradient);
};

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

/* A sum over no axis is a map, and backends do not take it as a sum. */
static inline void ef_sum_or_map(ef_call *call, const ef_sum *sum) {
    if (sum->over_batch || sum->over_rows || sum->over_columns)
        call->backend->sum(call, sum);
    else
        call->backend->map(call, &sum->map);
}

extern const ef_backend ef_cpu_backend;
extern const ef_backend ef_cuda_backend; /* only if EF_WITH_CUDA */

#endif

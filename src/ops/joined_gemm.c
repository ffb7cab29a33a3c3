/* GEMMs that are several products: further terms along K, pieces along N, and gates. The backend
 * gets the first try, and otherwise they are composed from single ones. */
#include "ops/gemm.h"

/* One of a GEMM's matrices, which is optional, beside others of `dtype`. */
static ef_matrix usable(ef_call *call, ef_matrix operand, int64_t rows, int64_t k, ef_dtype dtype) {
    return ef_present(operand) ? ef_usable_operand(call, operand, (ef_extents){1, rows, k}, dtype)
                               : operand;
}

static bool has_one_dtype(const ef_gemm *gemm) {
    const ef_dtype dtype = gemm->a.dtype;
    bool same =
        gemm->b.dtype == dtype && (!ef_present(gemm->second_b) || gemm->second_b.dtype == dtype);
    for (int i = 0; i < gemm->term_count; i++) {
        const ef_gemm_term *term = &gemm->terms[i];
        same &= term->a.dtype == dtype && term->b.dtype == dtype &&
                (!ef_present(term->second_b) || term->second_b.dtype == dtype);
    }
    for (int i = 0; i < gemm->piece_count; i++) same &= gemm->pieces[i].b.dtype == dtype;
    return same;
}

/* Where piece `index` starts. Piece 0 is b itself, and one past the last is the end. */
static int64_t piece_start(const ef_gemm *gemm, int index) {
    if (index == 0) return 0;
    return index > gemm->piece_count ? gemm->extents.columns : gemm->pieces[index - 1].first_column;
}

/* Offers the backend a GEMM with a gate, terms or pieces. If it declines, nothing is written. */
static bool try_whole(ef_call *call, const ef_gemm *gemm) {
    if (gemm->k == 0 || !has_one_dtype(gemm)) return false;
    const int64_t m = gemm->extents.rows, n = gemm->extents.columns, used = call->used;
    const ef_dtype dtype = gemm->a.dtype;
    ef_gemm_term terms[EF_MAX_GEMM_TERMS];
    ef_gemm_piece pieces[EF_MAX_GEMM_PIECES];
    ef_gemm whole = *gemm;
    whole.a = usable(call, gemm->a, m, gemm->k, dtype);
    whole.b = usable(call, gemm->b, piece_start(gemm, 1), gemm->k, dtype);
    whole.second_b = usable(call, gemm->second_b, n, gemm->k, dtype);
    for (int i = 0; i < gemm->term_count; i++) {
        ef_gemm_term *term = &terms[i];
        *term = gemm->terms[i];
        term->a = usable(call, term->a, m, term->k, dtype);
        term->b = usable(call, term->b, n, term->k, dtype);
        term->second_b = usable(call, term->second_b, n, term->k, dtype);
    }
    for (int i = 0; i < gemm->piece_count; i++) {
        pieces[i] = gemm->pieces[i];
        pieces[i].b = usable(call, pieces[i].b, piece_start(gemm, i + 2) - pieces[i].first_column,
                             gemm->k, dtype);
    }
    whole.terms = terms;
    whole.pieces = pieces;
    const bool done = call->backend->gemm(call, &whole);
    call->used = used;
    return done;
}

bool ef_try_rotating_gemm(ef_call *call, ef_gemm gemm, const ef_rotated_heads *heads) {
    gemm.fusion = EF_FUSE_ROTATION;
    gemm.heads = heads;
    return call->backend->fuses_rotation && try_whole(call, &gemm);
}

/* The terms go first, into a wide total, which the GEMM itself adds before its ops. */
static void add_terms(ef_call *call, const ef_gemm *gemm) {
    const ef_dtype dtype = ef_arithmetic_of(gemm);
    const bool in_y = gemm->epilogue.y.dtype == dtype && gemm->epilogue.op_count == 0;
    const ef_extents step =
        in_y ? gemm->extents
             : ef_fitting_block(gemm->extents, ef_element_size(dtype), call->block_bytes);
    const ef_matrix total = in_y ? gemm->epilogue.y : ef_take_matrix(call, step, dtype);
    for (int64_t row = 0; row < gemm->extents.rows;
         row = ef_next_start(call, row, step.rows, gemm->extents.rows, EF_ALIGNMENT_PERIOD)) {
        const ef_gemm own = ef_gemm_rows(gemm, 0, row, step);
        const bool has_room = own.epilogue.op_count < EF_MAX_EPILOGUE_OPS;
        for (int i = 0; i <= gemm->term_count; i++) {
            const bool is_own = i == gemm->term_count;
            ef_gemm part = {own.extents, own.k, own.a, own.b,
                            .epilogue = {own.epilogue.scale, .y = total}};
            if (i > 0) ef_add_op(&part.epilogue, EF_OP_ADD, total);
            if (!is_own) {
                part.k = gemm->terms[i].k;
                part.a = ef_matrix_at(gemm->terms[i].a, 0, row, 0);
                part.b = gemm->terms[i].b;
            } else if (has_room) {
                ef_append_epilogue(&part.epilogue, &own.epilogue);
            }
            ef_run_single_gemm(call, &part);
        }
        if (has_room) continue;
        ef_map rest = {own.extents, total, own.epilogue};
        rest.epilogue.scale = 1;
        call->backend->map(call, &rest);
    }
}

/* Whether each term's a continues the rows of the one before. */
static bool lie_side_by_side(const ef_gemm *gemm) {
    bool do_so = gemm->a.column_stride == 1;
    int64_t k = gemm->k;
    for (const ef_gemm_term *term = gemm->terms; term < gemm->terms + gemm->term_count; term++) {
        do_so &= term->a.data == ef_matrix_at(gemm->a, 0, 0, k).data &&
                 term->a.column_stride == 1 && term->a.row_stride == gemm->a.row_stride;
        k += term->k;
    }
    return do_so && k <= gemm->a.row_stride;
}

/* A copy [rows, k] of every term's a or b, with the major axis of the first. */
static ef_matrix join_along_k(ef_call *call, const ef_gemm *gemm, bool is_b, int64_t k) {
    const int64_t rows = is_b ? gemm->extents.columns : gemm->extents.rows;
    const ef_matrix first = is_b ? gemm->b : gemm->a;
    const ef_matrix all =
        ef_is_column_major(first, (ef_extents){1, rows, gemm->k})
            ? ef_transposed(ef_take_matrix(call, (ef_extents){1, k, rows}, first.dtype))
            : ef_take_matrix(call, (ef_extents){1, rows, k}, first.dtype);
    ef_copy(call, (ef_extents){1, rows, gemm->k}, first, all);
    int64_t done = gemm->k;
    for (const ef_gemm_term *term = gemm->terms; term < gemm->terms + gemm->term_count; term++) {
        ef_copy(call, (ef_extents){1, rows, term->k}, is_b ? term->b : term->a,
                ef_matrix_at(all, 0, 0, done));
        done += term->k;
    }
    return all;
}

/* One GEMM of copies that join the terms, if that moves fewer bytes than add_terms would. A copy
 * reads and writes 16 bits, and each term a total of 32. */
static bool try_joined(ef_call *call, ef_gemm *gemm) {
    const int64_t m = gemm->extents.rows, n = gemm->extents.columns;
    int64_t k = gemm->k;
    for (int i = 0; i < gemm->term_count; i++) k += gemm->terms[i].k;
    const bool copies_a = !lie_side_by_side(gemm);
    const int64_t copied = ef_times(k, n + (copies_a ? m : 0));
    if (!call->backend->multiplies_narrow || ef_element_size(gemm->a.dtype) != 2 ||
        !has_one_dtype(gemm) || copied > call->block_bytes / 2 ||
        copied / 2 / (gemm->term_count + 1) > ef_times(m, n))
        return false;
    if (copies_a) gemm->a = join_along_k(call, gemm, false, k);
    gemm->b = join_along_k(call, gemm, true, k);
    gemm->k = k;
    gemm->term_count = 0;
    ef_run_single_gemm(call, gemm);
    return true;
}

static bool try_elementwise(ef_call *call, const ef_gemm *gemm) {
    return !ef_is_column_major(gemm->epilogue.y, gemm->extents) && try_whole(call, gemm);
}

static void run_with_terms(ef_call *call, ef_gemm *gemm) {
    const int64_t used = call->used;
    if (gemm->term_count == 0)
        ef_run_single_gemm(call, gemm);
    else if (!try_elementwise(call, gemm) && !try_joined(call, gemm))
        add_terms(call, gemm);
    call->used = used;
}

/* A GEMM for each piece. */
static void split_pieces(ef_call *call, const ef_gemm *gemm) {
    for (int i = 0; i <= gemm->piece_count; i++) {
        const int64_t first = piece_start(gemm, i);
        ef_gemm_term terms[EF_MAX_GEMM_TERMS];
        ef_gemm piece = *gemm;
        piece.extents.columns = piece_start(gemm, i + 1) - first;
        if (i > 0) piece.b = gemm->pieces[i - 1].b;
        piece.piece_count = 0;
        piece.terms = terms;
        for (int j = 0; j < gemm->term_count; j++) {
            terms[j] = gemm->terms[j];
            terms[j].b = ef_matrix_at(terms[j].b, 0, first, 0);
        }
        ef_shift_epilogue(&piece.epilogue, 0, 0, first);
        run_with_terms(call, &piece);
    }
}

/* ---- Gates ----------------------------------------------------------------------------------- */

/* Some rows of the gate's product or the value's, with its bias. `terms` is room for those. */
static ef_gemm half_of_gate(const ef_gemm *whole, bool is_value, int64_t row, int64_t rows,
                            ef_gemm_term *terms) {
    for (int i = 0; i < whole->term_count; i++) {
        const ef_gemm_term *term = &whole->terms[i];
        terms[i] = (ef_gemm_term){term->k, ef_matrix_at(term->a, 0, row, 0),
                                  .b = is_value ? term->second_b : term->b};
    }
    ef_gemm half = {.extents = {1, rows, whole->extents.columns},
                    .k = whole->k,
                    .a = ef_matrix_at(whole->a, 0, row, 0),
                    .b = is_value ? whole->second_b : whole->b,
                    .epilogue.scale = 1,
                    .term_count = whole->term_count,
                    .terms = terms};
    ef_add_op(&half.epilogue, EF_OP_ADD,
              is_value ? whole->gating->value_bias : whole->gating->gate_bias);
    return half;
}

/* Whether to gate in a pass after two plain GEMMs. Those round the gate and the value, as saving
 * them does, so all must have the operands' dtype. */
static bool gates_in_pass(const ef_call *call, const ef_gemm *whole) {
    const ef_gating *gating = whole->gating;
    const ef_dtype dtype = whole->a.dtype;
    return !call->backend->tuning->favors_epilogues && has_one_dtype(whole) &&
           gating->hidden.dtype == dtype &&
           (!ef_present(gating->gate) || gating->gate.dtype == dtype) &&
           (!ef_present(gating->value) || gating->value.dtype == dtype);
}

/* Two GEMMs, and then a pass if there is a hidden. Where they are not saved, the gate waits in
 * hidden and the value in `scratch`. */
static void gate_rows_in_pass(ef_call *call, ef_gemm *value, ef_gemm *gate, ef_gating rows,
                              ef_matrix scratch) {
    if (!ef_present(rows.value)) rows.value = scratch;
    if (!ef_present(rows.gate)) rows.gate = rows.hidden;
    const ef_extents extents = gate->extents;
    value->epilogue.y = rows.value;
    gate->epilogue.y = rows.gate;
    run_with_terms(call, value);
    run_with_terms(call, gate);
    ef_rebuild_hidden(call, extents, &rows);
}

/* The first GEMM leaves the value unrounded, and the second gates it in its epilogue. */
static void gate_rows_in_epilogue(ef_call *call, ef_gemm *value, ef_gemm *gate, ef_gating rows,
                                  ef_matrix scratch) {
    ef_add_op(&value->epilogue, EF_OP_STORE, rows.value);
    value->epilogue.y = scratch;
    ef_add_op(&gate->epilogue, EF_OP_STORE, rows.gate);
    ef_add_activation(&gate->epilogue, EF_OP_ACTIVATE, rows.activation, (ef_matrix){0});
    ef_add_op(&gate->epilogue, EF_OP_MULTIPLY, scratch);
    gate->epilogue.y = rows.hidden;
    run_with_terms(call, value);
    run_with_terms(call, gate);
}

static void compose_gate(ef_call *call, const ef_gemm *whole) {
    const ef_gating *gating = whole->gating;
    const bool in_pass = !ef_present(gating->hidden) || gates_in_pass(call, whole);
    const bool needs_scratch = !in_pass || !ef_present(gating->value);
    const ef_dtype dtype = in_pass ? whole->a.dtype : ef_arithmetic_of(whole);
    const ef_extents all = whole->extents;
    const ef_extents step =
        needs_scratch ? ef_fitting_block(all, ef_element_size(dtype), call->block_bytes) : all;
    const ef_matrix scratch = needs_scratch ? ef_take_matrix(call, step, dtype) : (ef_matrix){0};
    for (int64_t row = 0; row < all.rows;
         row = ef_next_start(call, row, step.rows, all.rows, EF_ALIGNMENT_PERIOD)) {
        const int64_t count = ef_min(step.rows, all.rows - row);
        ef_gemm_term terms[2][EF_MAX_GEMM_TERMS];
        ef_gemm value = half_of_gate(whole, true, row, count, terms[0]);
        ef_gemm gate = half_of_gate(whole, false, row, count, terms[1]);
        const ef_gating rows = {.gate = ef_matrix_at(gating->gate, 0, row, 0),
                                .value = ef_matrix_at(gating->value, 0, row, 0),
                                .hidden = ef_matrix_at(gating->hidden, 0, row, 0),
                                .activation = gating->activation};
        (in_pass ? gate_rows_in_pass : gate_rows_in_epilogue)(call, &value, &gate, rows, scratch);
    }
}

void ef_rebuild_hidden(ef_call *call, ef_extents extents, const ef_gating *gating) {
    if (!ef_present(gating->hidden)) return;
    if (ef_present(gating->value)) {
        call->backend->glu(call, &(ef_glu_problem){extents, gating->value, gating->gate,
                                                   .y = gating->hidden,
                                                   .activation = gating->activation});
        return;
    }
    ef_map map = {extents, gating->gate, ef_into(gating->hidden)};
    ef_add_activation(&map.epilogue, EF_OP_ACTIVATE, gating->activation, (ef_matrix){0});
    call->backend->map(call, &map);
}

void ef_compose_gate_gradient(ef_call *call, ef_gemm *gemm) {
    const ef_gating *gating = gemm->gating;
    ef_glu_problem glu = ef_glu_of(gemm->extents, gating, gating->dvalue);
    gemm->fusion = EF_FUSE_ELEMENTWISE;
    gemm->epilogue.scale = 1;
    if (!ef_present(gating->value)) {
        ef_add_activation(&gemm->epilogue, EF_OP_SLOPE, gating->activation, gating->gate);
        gemm->epilogue.y = gating->dgate;
        run_with_terms(call, gemm);
        ef_rebuild_hidden(call, glu.extents, gating);
        return;
    }

    /* The gradient of hidden waits in dvalue. Either the GEMM makes dgate on the way, or the pass
     * after it makes everything. */
    gemm->epilogue.y = glu.dvalue;
    if (call->backend->tuning->favors_epilogues) {
        ef_add_op(&gemm->epilogue, EF_OP_STORE, glu.dvalue);
        ef_add_op(&gemm->epilogue, EF_OP_MULTIPLY, glu.value);
        ef_add_activation(&gemm->epilogue, EF_OP_SLOPE, glu.activation, glu.gate);
        gemm->epilogue.y = glu.dgate;
        glu.dgate = (ef_matrix){0};
    }
    run_with_terms(call, gemm);
    call->backend->glu(call, &glu);
}

static void run_gated(ef_call *call, ef_gemm *gemm) {
    if (call->backend->fuses_gates && try_whole(call, gemm)) return;
    call->general |= call->backend->fuses_gates;
    if (gemm->fusion == EF_FUSE_GATE)
        compose_gate(call, gemm);
    else
        ef_compose_gate_gradient(call, gemm);
}

void ef_run_gemm(ef_call *call, ef_gemm *gemm) {
    const bool is_gated = gemm->fusion == EF_FUSE_GATE || gemm->fusion == EF_FUSE_GATE_GRADIENT;
    const int64_t used = call->used;
    if (gemm->extents.batch == 0 || gemm->extents.rows == 0) return;
    if (gemm->extents.columns == 0 && (is_gated || gemm->term_count > 0)) return;
    if (is_gated)
        run_gated(call, gemm);
    else if (gemm->piece_count == 0)
        run_with_terms(call, gemm);
    else if (!try_elementwise(call, gemm))
        split_pieces(call, gemm);
    call->used = used;
}

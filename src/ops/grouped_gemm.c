/* Brings a grouped GEMM into the form that backends take. */
#include "ops/gemm.h"

/* The sorted matrices are in the workspace, so only the groups' own may need a copy. */
static void make_usable(ef_call *call, const ef_gemm *gemm, ef_gemm_term *term) {
    const ef_dtype dtype = gemm->a.dtype;
    const ef_extents of_b = {gemm->groups->count, gemm->extents.columns, term->k};
    if (!gemm->a_rows)
        term->a =
            ef_usable_operand(call, term->a, (ef_extents){1, gemm->extents.rows, term->k}, dtype);
    term->b = ef_usable_operand(call, term->b, of_b, dtype);
    if (ef_present(term->second_b))
        term->second_b = ef_usable_operand(call, term->second_b, of_b, dtype);
}

bool ef_try_grouped_gemm(ef_call *call, const ef_gemm *given) {
    ef_gemm gemm = *given;
    const bool is_elementwise = gemm.fusion == EF_FUSE_ELEMENTWISE;
    if (!is_elementwise && (gemm.k == 0 || !call->backend->fuses_grouped_gates)) return false;
    if (gemm.groups->count == 0 || ef_has_none(gemm.extents)) return true;
    if (gemm.groups_k && ef_is_column_major(gemm.epilogue.y, gemm.extents)) {
        if (gemm.a_rows) return false;
        ef_transpose_gemm(&gemm);
    }

    const int64_t used = call->used;
    ef_gemm_term terms[1 + EF_MAX_GEMM_TERMS] = {{gemm.k, gemm.a, gemm.b, gemm.second_b}};
    for (int i = 0; i < gemm.term_count; i++) terms[1 + i] = gemm.terms[i];
    for (int i = 0; gemm.k > 0 && i <= gemm.term_count; i++) make_usable(call, &gemm, &terms[i]);
    gemm.a = terms[0].a;
    gemm.b = terms[0].b;
    gemm.second_b = terms[0].second_b;
    gemm.terms = terms + 1;
    const bool done = call->backend->grouped_gemm(call, &gemm);
    call->used = used;
    return done;
}

/* What lies around attention's main loops on every architecture: the checks, aligned copies of the
 * operands, the workspace, and the small kernels before and after. The caller launches its main
 * loop between a `begin` and its `end`, and then gives back the workspace. */
#ifndef EF_CUDA_ATTENTION_FRAME_H
#define EF_CUDA_ATTENTION_FRAME_H

#include "cuda/attention/heuristics.h"

/* The power of two from 64 on that holds both head dimensions, or 0 if no main loop takes the
 * problem. */
int ef_padded_head_dim(const ef_call *call, const ef_attention_problem *problem);

/* What a backward needs besides. */
bool ef_takes_attention_gradient(const ef_call *call, const ef_attention_gradient *gradient);

/* A plain kernel has only the mask of ef_visible_keys and a positive scale. A full one also has a
 * bias, a mask, a softcap, dropout and any scale. */
bool ef_needs_full_attention(const ef_attention_problem *problem);

/* Whether it has a bias, a softcap or an unusual scale. */
bool ef_modifies_scores(const ef_attention_problem *problem);

/* Whether a tensor with contiguous rows of whole pieces has this dtype, and needs no such copy. */
bool ef_is_addressable(ef_heads tensor, ef_dtype dtype);

/* The problem with copies in place of any of q, k and v that the loader cannot address. */
ef_attention_problem ef_with_aligned_operands(ef_call *call, ef_attention_problem problem,
                                              ef_attention_loader loader);

/* The whole forward, if the kernel for decoding suits it. Otherwise it returns false. */
bool ef_decode_attention(ef_call *call, const ef_attention_problem *problem, int padded_dim);

/* The caller has filled in the schedule and the tile. */
void ef_begin_attention(ef_call *call, const ef_attention_problem *problem,
                        ef_attention_loader loader, ef_attention_parameters *parameters);
void ef_end_attention(ef_call *call, const ef_attention_parameters *parameters);

/* Fills in `finish`, whose parameters are the main loop's too. */
void ef_begin_attention_gradient(ef_call *call, const ef_attention_gradient *gradient,
                                 const ef_backward_tiling *tiling, ef_attention_finish *finish);
void ef_end_attention_gradient(ef_call *call, ef_attention_finish *finish);

#endif

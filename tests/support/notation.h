/* The notation in which a case is written, reported, and given to --case:
 *
 *     linear_backward bf16 A=2 M=37 N=50 K=19 x[AMK]:t activation=gelu dx dweight:f32:add
 *
 * The entry point comes first. The other words come in any order:
 *
 *     bf16             the dtype of the tensors that name none; f32 by default
 *     M=37             the extent of a capital letter; 1 by default
 *     scale=0.5, log   a field of the argument struct or of ef_exec, by its name in the header
 *     shrink           the least max_workspace, in steps of two, that the call accepts
 *     own_workspace    give the call no workspace
 *     bias[M1]:f32     a tensor, by its name in the header, with optional axes and modifiers
 *
 * An axis is a capital letter, 1, or a small letter for that extent with stride 0. The defaults are
 * x[MK] (x[MN] without a product), weight[NK], bias[N], and the header's for the rest. A tensor
 * that every call of the entry point needs, or whose gradient is named, need not be named.
 *
 *     :t       the last two axes exchanged in memory    :flip     a negative row stride
 *     :outer   rows outermost in memory                 :mirror   a negative column stride
 *     :pad     gaps between rows of 16-byte multiples   :reverse  a negative first stride
 *     :odd     gaps between rows of an odd stride       :shift    starts one element in
 *     :gap     gaps between batches                     :junk     wild strides on axes of extent 1
 *     :step    every other element                      :far      a row stride of 2^30 + 8
 *     :add     a gradient that is added to              :omit     known to the reference alone
 *     :@d0     the very same view as that input         :mask     a quarter of the values are -inf
 *     :^value  the other half of that tensor's buffer   :^0value  halved on axis 0, not the last
 *     :last    axis 1 innermost in memory, as channels are in a channels-last image
 *     :tokens  [B, H, S, D] stored as [B, S, H, D]
 *     :~7      an order of axes, gaps and signs that are drawn from this seed
 *     :*4      random values within 4 of their center   :+50      that center
 *
 * These give values like a trained model's. A channel is a place on the last axis.
 *
 *     :outliers  one channel in 16 is 32 times as large as the rest
 *     :common    all rows share a vector that is twice as large as their own values
 *     :peaked    one value in 32 is raised by 6 times the amplitude
 *
 * In a pattern, {a,b} stands for each alternative in turn, as in a shell. */
#ifndef TESTS_NOTATION_H
#define TESTS_NOTATION_H

#include "trial.h"

enum { LAST_ACTIVATION = EF_RELU_SQUARED };
extern const char *const activation_names[LAST_ACTIVATION + 1];

/* Fills in a zeroed trial's options, and each operand's dtype, shape and flags. */
void parse_case(const char *description, trial *t);

/* For a family's `complete`. The first default wins. */
void default_axes(trial *t, role which, const char *axes);
void default_amplitude(trial *t, role which, double amplitude);
/* Broadcasts t->space against the axes, but for the last `dropped` of them. */
void widen_space(trial *t, const char *axes, size_t dropped);
/* The defaults and the space of x * weight^T + bias. */
void default_projection(trial *t, role weight, role bias);
/* Makes the rows run along the family's option "axis". */
void choose_row_axis(trial *t);

/* Starts a group, and in it a test called "prefix: case" for each case of the pattern. With
 * --quick, only for the first and for one in sixteen of the rest. */
void for_each_case(const char *prefix, const char *pattern, void (*test)(const char *description));
/* The same for a list that ends in null, if there is one. */
void for_each_listed(const char *prefix, const char *const *patterns,
                     void (*test)(const char *description));

#endif

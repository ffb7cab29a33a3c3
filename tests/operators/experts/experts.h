/* ef_experts in the notation. M tokens of K features each choose C of E experts of width N. W is
 * the rows of the gate's tensors.
 *
 *     gated, halves, interleaved   a value in tensors of its own, or joined in that way
 *     biases, trained              every bias; the gradient of every tensor
 *     skewed                       most pairs go to the first few experts
 *     others                       a third of the pairs go to other ranks
 *     rows=65                      so many pairs go to the first expert, and the rest to the last
 */
#ifndef TESTS_EXPERTS_H
#define TESTS_EXPERTS_H

#include "support/family.h"

enum { EXPERTS, EXPERTS_BACKWARD };
enum { INDICES = OWN_ROLES, WEIGHTS, DWEIGHTS };

static inline bool says(const trial *t, const char *word) { return option(t, word).given; }

static inline ef_joining joining_of(const trial *t) {
    return says(t, "halves") ? EF_HALVES : says(t, "interleaved") ? EF_INTERLEAVED : EF_SEPARATE;
}

extern const case_lists experts_cases;
void describe_experts(generator *g, int entry, bool backward);
void expect_experts(trial *t);

#endif

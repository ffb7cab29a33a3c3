/* The oracle: each operator's formula from the header, in plain f64, on the same rounded inputs.
 *
 * estimate.h has the error bounds. On top of those, probabilities and the gradient of z may be
 * rounded once to the dtype of x or weight; logits and sums may not. */
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "trial.h"

/* Fills the inputs of a backward that are outputs of its forward. */
void compute_saved_inputs(trial *t);

/* Fills `expected` of every output. The results must have been fetched, because the right remainder
 * depends on how the lse was rounded. */
void compute_expected(trial *t);

#endif

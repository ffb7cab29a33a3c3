#ifndef TESTS_RANDOM_H
#define TESTS_RANDOM_H

#include "support/generator.h"

/* Writes a valid call of this entry point into the empty text of the generator. */
void describe_random_case(generator *g, entry_point entry);
/* Appends to such a case values like a trained model's: outlier channels, a common offset of the
 * logits, or peaked rows. */
void describe_trained_values(generator *g, entry_point entry);

#endif

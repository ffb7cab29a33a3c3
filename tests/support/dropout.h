/* Dropout's bits as the header states them. Shares no code with the library. */
#ifndef TESTS_DROPOUT_H
#define TESTS_DROPOUT_H

#include "trial.h"

/* For a family's `complete`. The state has the axis T. */
void imply_dropout_state(trial *t, bool is_needed);
void seed_dropout_state(const trial *t);

/* Philox2x32-10, of Salmon, Moraes, Dror and Shaw. */
uint64_t philox(uint64_t counter, uint64_t key);
/* philox(philox(seed, first) ^ offset, second) */
uint64_t stream_of_state(const trial *t, uint64_t first, uint64_t second);
/* What an element is multiplied by, given its draw in the low 16 bits. */
double kept_factor(double rate, uint64_t bits);

#endif

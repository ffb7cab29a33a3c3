/* Writes seeded random cases in the notation of notation.h. EPIFUSE_TESTS_SEED chooses others. */
#ifndef TESTS_GENERATOR_H
#define TESTS_GENERATOR_H

#include "notation.h"

typedef struct generator {
    uint64_t counter;
    char text[TEXT_SIZE];
    bool mixes_dtypes;
} generator;

int below(generator *g, int limit);
bool one_in(generator *g, int count);
/* Mostly small, and often on or beside a multiple of 16. */
int random_extent(generator *g);

/* Appends one of the alternatives, which are separated by '|'. */
void choose(generator *g, const char *alternatives);
/* Appends modifiers to the tensor that the text ends in. */
void layout(generator *g);
/* Appends one of the alternatives, with a layout and perhaps a dtype. */
void tensor(generator *g, const char *names);
void maybe_tensor(generator *g, const char *names);
/* Appends some of the gradients, which are separated by spaces. */
void maybe_gradients(generator *g, const char *names);

/* Runs a group of cases. `describe` appends to a text that starts with the entry point and a dtype.
 */
void run_random_cases(entry_point entry, void (*describe)(generator *g, entry_point entry));

#endif

/* Writes random cases in the notation of notation.h. */
#ifndef TESTS_GENERATOR_H
#define TESTS_GENERATOR_H

#include "notation.h"

typedef struct generator {
    /* Choices are read from a fuzzer's bytes, if there are any, and otherwise made from a counter.
     */
    const uint8_t *bytes, *end;
    uint64_t counter;

    char text[TEXT_SIZE];
    int64_t room; /* if not 0, about the most that the further extents may multiply to */
    bool mixes_dtypes;
    char leading_axes[EF_MAX_RANK]; /* what the axis A of a tensor stands for */
} generator;

int below(generator *g, int limit);
bool one_in(generator *g, int count);
/* Mostly small, and often on or beside a multiple of 16. */
int random_extent(generator *g);

/* Appends one of the alternatives, which are separated by '|'. */
void choose(generator *g, const char *alternatives);
/* Appends the extent of A, and now and then makes it stand for up to 13 axes. */
void choose_leading_axes(generator *g);
/* Appends modifiers to the tensor that the text ends in. */
void layout(generator *g);
/* Appends one of the alternatives, with a layout and perhaps a dtype. */
void tensor(generator *g, const char *names);
void maybe_tensor(generator *g, const char *names);
/* Appends some of the gradients, which are separated by spaces. */
void maybe_gradients(generator *g, const char *names);
/* Appends M, N and K, each at least so large, and the leading axes. */
void choose_rows(generator *g, int least);
/* Appends the outputs of a softmax, or what its backward takes in their place. */
void softmax_options(generator *g, bool backward);

#endif

/* A family is all that the tests know about some related entry points. It is one file or folder of
 * tests/operators, which defines NAME_family for its own name. CMake lists them, and every suite,
 * the fuzzer included, takes them from that list. */
#ifndef TESTS_FAMILY_H
#define TESTS_FAMILY_H

#include <stddef.h>

#include "generator.h"
#include "patterns.h"

typedef struct entry_point {
    const char *name; /* without "ef_" */
    size_t reserved;  /* the offset of that field in its struct, or 0 */
    /* The tensors for whose last extent, if it is wrong, another one takes the blame. */
    const char *shaped_by;
    /* Alternatives for `choose`, that give a random case values like a trained model's. */
    const char *trained_values;
} entry_point;

/* A field of the family's structs, or a word of its own notation. */
typedef struct option_facts {
    const char *name;
    enum { NEVER_DAMAGED, ANY_INTEGER, ANY_LIMIT, ANY_REAL } damage; /* what the fuzzer tries */
} option_facts;

typedef struct bad_call {
    const char *culprit; /* the argument that the message must name */
    const char *pattern;
} bad_call;

/* Patterns, in lists that end in null. Any may be absent. */
typedef struct case_lists {
    const char *const *table; /* checked against the reference */
    /* The same, sized for a GPU of 132 multiprocessors and tiles of up to 128 by 256: several tiles
     * for each block, ragged edges, odd counts of tiles, long sums over few tiles, and rows of many
     * tiles. */
    const char *const *large;
    void (*more)(
        void (*test)(const char *description)); /* for the table, if no pattern spells them */
    const char *const *gradients;  /* backwards in f64, checked against finite differences */
    const char *const *full_calls; /* each entry point with every tensor, to be spoiled in turn */
    const char *const *enumerated; /* calls whose activations, or the like, are to be spoiled */
    const bad_call *bad_calls;
} case_lists;

enum { MAX_ENTRY_POINTS = 8 };

typedef struct family {
    entry_point entry_points[MAX_ENTRY_POINTS];
    role_facts roles[MAX_OWN_ROLES]; /* from OWN_ROLES on */
    option_facts options[MAX_OPTIONS];
    bool takes_scale;
    const case_lists *cases;

    /* Appends the rest of a valid random case to its entry point and dtype. */
    void (*describe)(generator *g, int entry, bool backward);
    /* Adds the tensors that a case implies, marks its outputs, and sets t->space and whatever
     * default axes are not those of the tensor's form. */
    void (*complete)(trial *t);
    void (*populate)(trial *t);   /* optional: replaces random inputs that would be invalid */
    void (*after_load)(trial *t); /* optional: once the inputs are on the target */
    /* Copies the entry point's struct into `args` with set_arguments. */
    void (*fill)(const trial *t, arguments *args);
    /* Optional: the path that the documentation promises, or 0. */
    ef_path (*promised_path)(const trial *t);
    /* Optional: fills the inputs of a backward that are outputs of its forward. */
    void (*compute_saved_inputs)(trial *t);
    /* Fills `expected` of every output, which starts as 0 or as the contents that are added to.
     * The results have been fetched, since a right remainder depends on how the lse was rounded. */
    void (*compute_expected)(trial *t);
} family;

extern const family *const families[]; /* ends in null */

/* The entry points of all families are numbered from 0. */
int count_entry_points(void);
const char *entry_point_name(int number);
/* Sets t->family and t->entry. */
void choose_entry_point(trial *t, const char *name);

/* Writes a valid call of this entry point into the empty text of the generator. */
void describe_random_case(generator *g, int number);
/* Appends to such a case outlier channels, a common offset of the logits, or peaked rows. */
void describe_trained_values(generator *g, int number);

#endif

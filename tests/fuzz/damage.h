/* Ways to damage a valid call, one for each stage of its making. The result may still be valid,
 * and then the reference follows it. Each adds what it did to the test's name. */
#ifndef TESTS_DAMAGE_H
#define TESTS_DAMAGE_H

#include "support/generator.h"

/* Before parsing: a tensor's dtype, or an option. */
void damage_text(generator *g);

/* Before the buffers exist: an extent, a rank, strides that make elements coincide, a missing
 * tensor, an enumerator, or the settings in ef_exec. */
void damage_operands(generator *g, trial *t);

/* Before they hold values: puts two tensors into one buffer. Returns whether a byte then belongs to
 * an output and to another view, so that the call must be refused. */
bool damage_addresses(generator *g, trial *t);

/* Sets fields of the descriptors to extremes. Returns whether they still describe their buffers. */
bool damage_views(generator *g, trial *t);

/* Changes the struct's size, and the bytes beyond it. Returns whether it means what it did. */
bool damage_struct(generator *g, arguments *args);

#endif

#ifndef TESTS_HOSTILE_H
#define TESTS_HOSTILE_H

#include "support/generator.h"

/* Damages the valid case in the generator's text, and makes the call. The library may refuse it, if
 * it then writes nothing. Otherwise it must agree with the reference. */
void run_hostile_case(generator *g);

#endif

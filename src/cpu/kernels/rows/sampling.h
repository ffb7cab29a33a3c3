#ifndef EF_CPU_KERNELS_ROWS_SAMPLING_H
#define EF_CPU_KERNELS_ROWS_SAMPLING_H

#include "cpu/kernels/block.h"

/* Lets a padded block of logits compete, from rows of so many classes. */
void ef_contest_block(const ef_sampling *sampling, int64_t classes, const ef_region *region,
                      ef_floats logits);

#endif

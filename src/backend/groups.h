/* Rows that are sorted into groups, each with matrices of its own. Shared with device code. */
#ifndef EF_BACKEND_GROUPS_H
#define EF_BACKEND_GROUPS_H

#include "core/matrix.h"

/* If a backend pads groups, each starts on a multiple of so many rows. A GEMM's tile then never
 * spans two groups, and needs no edge of its own. */
enum { EF_GROUP_ROWS = 128 };

/* Only the device knows how large the groups are. */
typedef struct ef_groups {
    int64_t count;
    int32_t *starts;   /* [count + 1] */
    int32_t *ends;     /* [count]; padding follows, up to the next start */
    int32_t *of_tiles; /* with padding: the group of every EF_GROUP_ROWS rows, or else `count` */
} ef_groups;

#endif

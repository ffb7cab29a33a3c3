/* What the host passes to the GLU kernels for rows that are not whole, aligned vectors. */
#ifndef EF_CUDA_ELEMENTWISE_GLU_PARAMETERS_H
#define EF_CUDA_ELEMENTWISE_GLU_PARAMETERS_H

#include "cuda/common/parameters.h"

/* A thread takes this many elements of f32, or EF_CHUNK of 16 bits. */
enum { EF_GLU_FLOATS = 6 };

/* A block takes a tile: a run of one matrix's pieces, which goes on from each row into the next. */
typedef struct ef_glu_tiles {
    ef_glu_parameters glu;   /* whose chunks are the pieces, and count those of one matrix */
    ef_divisor tiles;        /* of a matrix */
    ef_small_divisor period; /* the pieces of a row, or of a tile if those are fewer */
} ef_glu_tiles;

#endif

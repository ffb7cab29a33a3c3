/* What the host tells the Hopper attention kernels, and the shapes of their tiles. */
#ifndef EF_CUDA_ATTENTION_SM90_PARAMETERS_H
#define EF_CUDA_ATTENTION_SM90_PARAMETERS_H

#include <cuda.h>

#include "cuda/attention/parameters.h"
#include "cuda/ptx/sm90_limits.h"

/* The kernels are built for these head dimensions, to which the TMA pads D and Dv with zeros. Each
 * comes plain and full; see ef_needs_full_attention. The narrower ones have a form in between, for
 * dropout and an optional mask of the keys. */
#define EF_ATTENTION_HEAD_DIMS(X) X(64) X(128) X(256)
#define EF_ATTENTION_DROPOUT_HEAD_DIMS(X) X(64) X(128)

typedef enum ef_attention_form { EF_PLAIN_FORM, EF_DROPOUT_FORM, EF_FULL_FORM } ef_attention_form;

enum {
    EF_ATTENTION_BACKWARD_KEYS = 128, /* of a work tile */
    EF_ATTENTION_SMALL_STEP_KEYS = 64,
};

/* The forward's most consumer warpgroups, at 64 queries each, and the keys of its steps: what
 * registers and shared memory have room for. */
#define EF_ATTENTION_WARPGROUPS(head_dim, full) ((head_dim) == 64 && !(full) ? 3 : 2)
#define EF_ATTENTION_STEP_KEYS(head_dim, full) ((head_dim) < 256 ? 128 : (full) ? 64 : 80)

/* The small forward is a plain one with one consumer warpgroup and shorter steps, so that several
 * blocks fit on a multiprocessor and hide each other's latency. The system takes 1 KiB for each. */
#define EF_ATTENTION_SMALL_HEAD_DIMS(X) X(64) X(128)
#define EF_ATTENTION_SMALL_BLOCKS(head_dim) ((head_dim) == 64 ? 3 : 2)
#define EF_ATTENTION_SHARED_BYTES(blocks) ((EF_HOPPER_SHARED_BYTES + 1024) / (blocks)-1024)

/* Drawing for dropout outweighs a narrow head's GEMMs and loads, so that forward is small too. */
#define EF_ATTENTION_DROPOUT_IS_SMALL(head_dim) ((head_dim) == 64)

/* A backward step takes a tile of queries. Each tile of keys is split into so many work tiles. */
#define EF_ATTENTION_BACKWARD_SPLITS(head_dim) ((head_dim) == 256 ? 2 : 1)

/* Whether a backward's shared memory has room for a step's dq, and for the next work tile's k. */
#define EF_ATTENTION_STAGES_DQ(head_dim, form) ((head_dim) < 256 && (form) != EF_FULL_FORM)

typedef struct ef_attention_maps {
    CUtensorMap q, k, v, dy, staged;
} ef_attention_maps;

typedef struct ef_mapped_attention {
    ef_attention_maps maps;
    ef_attention_parameters parameters;
} ef_mapped_attention;

#endif

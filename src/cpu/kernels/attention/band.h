/* The heart of attention's backward: a band's weights, rebuilt from the lse, and the gradient of
 * its scores. See tile.h. */
#ifndef EF_CPU_KERNELS_ATTENTION_BAND_H
#define EF_CPU_KERNELS_ATTENTION_BAND_H

#include "cpu/kernels/attention/tile.h"

typedef struct ef_band_scratch {
    /* For a tile of rows. q has the scale, and dy that of dropout. */
    ef_floats q, dy, y;
    float *lses, *remainders, *terms; /* terms = sum(dy y) - dlse */
    /* For a tile of keys. */
    ef_floats k_columns, v_columns;
    ef_key_tile k, v;
    /* For a band, which has at most this many rows. */
    int64_t band;
    ef_floats weights, dscores, slopes, kept;
} ef_band_scratch;

ef_tile_sizes ef_size_gradient_tiles(const ef_attention_problem *problem);
ef_band_scratch ef_carve_band_scratch(const ef_attention_problem *problem, ef_tile_sizes sizes,
                                      ef_arena *arena);

void ef_start_rows(const ef_band_scratch *room, const ef_attention_gradient *gradient,
                   const ef_query_tile *tile);
void ef_start_keys(ef_band_scratch *room, const ef_query_tile *tile, ef_range keys);

/* Fills `weights` and `dscores`, with zeros in their padding, for the band that starts at row
 * `first` of the tile. dscores is the gradient from before the softcap, or else from after it. */
void ef_differentiate_band(const ef_band_scratch *room, const ef_query_tile *band, int64_t first,
                           ef_range keys, bool before_softcap);

/* dbias, in a pass of its own. */
void ef_sum_bias_gradient(ef_call *call, const ef_attention_gradient *gradient);

#endif

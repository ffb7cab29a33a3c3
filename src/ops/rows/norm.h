/* An ef_norm_layer as a part of a call. */
#ifndef EF_OPS_ROWS_NORM_H
#define EF_OPS_ROWS_NORM_H

#include "ops/flat.h"
#include "ops/options.h"

typedef struct ef_norm_names {
    const char *layer, *weight, *bias, *dweight, *dbias, *epsilon;
} ef_norm_names;

#define EF_NORM_NAMES(name)                                                                        \
    (&(const ef_norm_names){name, name ".weight", name ".bias", name ".dweight", name ".dbias",    \
                            name ".epsilon"})

typedef struct ef_listed_norm {
    bool present;
    ef_norm_layer layer; /* all defaults if it is absent, and with no gradients in a forward */
    double epsilon;
} ef_listed_norm;

/* Reads the optional layer, and lists its tensors as vectors along `axis`. */
ef_listed_norm ef_list_norm(ef_call *call, ef_table *table, const ef_norm_names *names,
                            const ef_norm_layer *given, const char *axis, bool backward);

static inline bool ef_learns_norm(const ef_listed_norm *norm) {
    return norm->layer.dweight.tensor || norm->layer.dbias.tensor;
}

/* For a plan. It may take workspace. */
ef_norm_rule ef_rule_of(ef_call *call, const ef_listed_norm *norm);

/* The layer's gradients, as epilogues that are kept in `room`. */
ef_norm_sums ef_sums_of(const ef_listed_norm *norm, ef_epilogue room[2]);

/* Completes the problem with the layer's rule and gradients, and runs it. */
void ef_differentiate_norm(ef_call *call, const ef_listed_norm *norm, ef_norm_gradient gradient);

#endif

/* What ef_cross_entropy and ef_linear_cross_entropy share: their options, and the work on tokens
 * that comes before and after the logits. */
#ifndef EF_OPS_LOSS_LOSS_H
#define EF_OPS_LOSS_LOSS_H

#include "ops/bare_lse.h"

/* The slots that follow the vectors of ef_tokens in a table of operands, and in the space. */
enum { EF_LOSS_CLASS_WEIGHTS = EF_TOKEN_VECTORS, EF_LOSS_DIVISOR, EF_LOSS_SLOTS };

/* The fields that the four argument structs have in common. */
typedef struct ef_loss_options {
    const ef_tensor *target, *class_weights, *divisor;
    const ef_tensor *lse, *lse_remainder, *dloss;
    ef_integer ignore_index;
    ef_number softcap, temperature;
    double label_smoothing, z_loss;
    ef_reduction reduction;
} ef_loss_options;

#define EF_LOSS_OPTIONS(args)                                                                      \
    (&(ef_loss_options){(args).target, (args).class_weights, (args).divisor, (args).lse,           \
                        (args).lse_remainder, (args).dloss, (args).ignore_index, (args).softcap,   \
                        (args).temperature, (args).label_smoothing, (args).z_loss,                 \
                        (args).reduction})

typedef struct ef_loss {
    ef_space space; /* its rows and further axes are the tokens */
    ef_loss_rule rule;
    ef_reduction reduction; /* EF_REDUCE_MEAN for either mean */
    bool backward;
} ef_loss;

/* Checks the options, and fills in their operands and `output`, the loss's. What is left is to bind
 * the space, and to set the rule's class_count. */
void ef_start_loss(ef_call *call, ef_loss *loss, ef_operand *operands,
                   const ef_loss_options *options, const ef_tensor *output, bool backward);

/* Where a plan stands. */
typedef struct ef_loss_pass {
    ef_call *call;
    const ef_loss *loss;
    ef_loss_rule rule; /* with its tensors */
    int64_t token_count;
    /* In the workspace, one for each token: first the labels' weights and then the losses, each
     * only if it has to be summed. */
    ef_matrix terms;
    ef_matrix dloss;       /* a wide copy, if the caller's has 16 bits */
    int32_t *order, *live; /* as in ef_label_survey */
} ef_loss_pass;

/* Completes the rule, but for the divisor that the labels determine. */
void ef_prepare_loss(ef_loss_pass *pass, ef_call *call, const ef_loss *loss);

/* Looks at the labels, and finds that divisor. With `orders` it lists the tokens that count. */
void ef_survey_loss(ef_loss_pass *pass, bool orders);

static inline bool ef_lacks_divisor(const ef_loss_pass *pass) {
    return pass->loss->reduction == EF_REDUCE_MEAN && !ef_present(pass->rule.divisor);
}

/* The tokens of a block, which come after `before` others. */
ef_tokens ef_tokens_of(const ef_loss_pass *pass, const ef_block *block, int64_t before);

/* Reduces the tokens' losses, if that was asked for. */
void ef_end_loss(const ef_loss_pass *pass);

/* A [1, count] vector, dense and of the given dtype: itself if it is so, and otherwise a copy. */
ef_matrix ef_dense_vector(ef_call *call, ef_matrix vector, int64_t count, ef_dtype dtype);

#endif

/* The grammar of random cases. Every case that it gives is valid. */
#include "cases/random.h"

static void maybe_activation(generator *g, const char *field) {
    if (one_in(g, 3))
        append(g->text, " %s=%s", field, activation_names[1 + below(g, LAST_ACTIVATION)]);
}

static void linear_options(generator *g, bool backward) {
    maybe_activation(g, "activation");
    maybe_activation(g, "final_activation");
    maybe_tensor(g, "preactivation");
    if (backward)
        maybe_activation(g, "x_activation");
    else
        maybe_tensor(g, "product");
    if (one_in(g, 2)) {
        tensor(g, "d0|d0[MN]|d0[N]|d0[M1]");
        choose(g, "| d0_combine=multiply");
        if (backward) maybe_gradients(g, "dd0");
    }
    if (one_in(g, 3)) {
        tensor(g, "d1|d1[mN]|d1[]");
        choose(g, "| d1_combine=multiply");
        if (backward) maybe_gradients(g, "dd1");
    }
    if (!backward) tensor(g, "y");
}

static void softmax_options(generator *g, bool backward) {
    choose(g, "| log");
    choose(g, " lse| lse:step| lse lse_remainder");
    if (!one_in(g, 4)) tensor(g, "y");
    if (backward) choose(g, "| dlse| dlse:mirror");
}

static void exp_options(generator *g, bool backward) {
    /* A larger lse keeps the sums of a backward within the range of f16. */
    choose(g, " lse:+6| lse:+6:step| lse:+6 lse_remainder");
    choose(g, "| lse_per_column");
    if (!backward || one_in(g, 2)) tensor(g, "y");
    if (backward) choose(g, "| dgiven_lse| dgiven_lse:add");
}

static void linear_case(generator *g, entry_point entry, bool backward) {
    /* The weight's leading axes must line up with those of x. */
    const bool has_a_last = one_in(g, 3);
    tensor(g, has_a_last ? "x[AMK]|x[aMK]" : "x|x|x|x[ABMK]|x[A1MK]");
    tensor(g, has_a_last ? "weight|weight[ANK]" : "weight|weight|weight|weight[BNK]");
    maybe_tensor(g, "bias|bias|bias[M1]|bias[MN]");
    choose(g, "|| scale=0.25| scale=-1");
    if (entry <= LINEAR_BACKWARD)
        linear_options(g, backward);
    else if (entry <= LINEAR_SOFTMAX_BACKWARD)
        softmax_options(g, backward);
    else
        exp_options(g, backward);
    if (backward) maybe_gradients(g, "dx dweight dbias");
}

static void softmax_case(generator *g, bool backward) {
    tensor(g, "x|x[AMN]|x[ABMN]");
    choose(g, "|| axis=0| axis=1| axis=-2");
    choose(g, "|| scale=0.25| scale=-1");
    if (one_in(g, 3)) tensor(g, "bias|bias[N]|bias[M1]");
    if (one_in(g, 3)) {
        choose(g, " zero_masked_rows mask| zero_masked_rows mask[N]| zero_masked_rows mask[MN]");
        layout(g);
    }
    softmax_options(g, backward);
    if (backward) maybe_gradients(g, strstr(g->text, "bias") ? "dx dbias" : "dx");
}

static void gate_case(generator *g, entry_point entry, bool backward) {
    append(g->text, " activation=%s", activation_names[below(g, LAST_ACTIVATION + 1)]);
    if (!backward) tensor(g, "y");
    if (entry <= GLU_BACKWARD) {
        tensor(g, "value|value[AMN]|value[ABMN]|value[M1]");
        if (one_in(g, 2))
            choose(g, " gate:^value| gate:^0value| gate:^1value");
        else
            tensor(g, "gate|gate|gate[N]|gate[mN]");
        if (backward) maybe_gradients(g, "dvalue dgate");
        return;
    }
    append(g->text, " P=%d", random_extent(g));
    tensor(g, "x|x|x[AMK]");
    tensor(g, "value_weight");
    if (one_in(g, 2))
        choose(g, " gate_weight:^0value_weight");
    else
        tensor(g, "gate_weight");
    maybe_tensor(g, "gate_bias");
    maybe_tensor(g, "value_bias");
    choose(g, "| gate value| gate:^value| gate:t value:odd");
    if (backward) maybe_gradients(g, "dx dgate_weight dvalue_weight dgate_bias dvalue_bias");
    if (entry < GATED_MLP) return;
    tensor(g, "down_weight");
    if (backward)
        maybe_gradients(g, "ddown_weight ddown_bias");
    else
        maybe_tensor(g, "down_bias");
}

static void loss_case(generator *g, entry_point entry, bool backward) {
    choose(g, "| ignore_index=-100| ignore_index=0 ignored=0.75");
    choose(g, "| target:i32| target:mirror");
    maybe_tensor(g, "class_weights");
    choose(g, "| label_smoothing=0.2");
    choose(g, "| z_loss=0.003");
    choose(g, "| softcap=2.5");
    choose(g, "| temperature=1.5");
    choose(g, "| divisor| reduction=sum| reduction=none| reduction=mean_or_nan");
    choose(g, backward ? " dloss| dlse| dloss dlse lse_remainder" : " loss| loss lse");
    if (!strstr(g->text, "f64") && !strstr(g->text, "reduction=none"))
        choose(g, backward ? "|| dloss:bf16" : "|| loss:bf16");
    if (entry <= CROSS_ENTROPY_BACKWARD) {
        tensor(g, "logits|logits[AMN]|logits[ABMN]");
        choose(g, "|| axis=0| axis=1");
        maybe_gradients(g, "dlogits");
        return;
    }
    tensor(g, "x");
    tensor(g, "weight");
    maybe_tensor(g, "bias");
    choose(g, backward ? "|| dentropy" : "| entropy prediction| top_score target_score score_sum");
    if (backward && !strstr(g->text, "shrink")) choose(g, "| save");
    maybe_gradients(g, "dx dweight dbias");
}

static void attention_case(generator *g, entry_point entry) {
    /* Every query and key brings thousands of elements, over the batch and the heads. */
    enum { LONGEST = 1200 };
    append(g->text, " M=%d", random_extent(g) % LONGEST);
    append(g->text, " N=%d", random_extent(g) % LONGEST);
    choose(g, " H=1| H=2| H=4 G=2| H=3 G=3");
    choose(g, "| B=1 S=5 query_starts key_starts| B=1 S=3 query_starts key_starts promise|");
    /* Half of the cases keep the head sizes and layouts that tuned kernels like. */
    if (one_in(g, 2)) {
        g->mixes_dtypes = false;
        choose(g, " D=8| D=32| D=64| D=72| D=128| D=192 value_size=64| D=256");
        choose(g, "| q:tokens k:tokens v:tokens y:tokens dy:tokens| k:pad v:gap");
    } else {
        append(g->text, " D=%d value_size=%d", 1 + below(g, 40), 1 + below(g, 40));
        const char *const names[] = {"q", "k", "v", "y", "dy"};
        for (int i = 0; i < COUNT(names); i++) tensor(g, names[i]);
    }
    if (one_in(g, 2)) {
        choose(g, " causal_offset=0| causal_offset=-5| bottom_right| bottom_right causal_offset=7");
        choose(g, "|| window=5| window=70");
    }
    if (one_in(g, 3)) tensor(g, "bias|bias[HMN]|bias[B11N]|bias[MN]");
    choose(g, "|||| mask| mask[B11N]:step| mask[MN]:t");
    choose(g, "|| key_lengths");
    choose(g, "||| sinks");
    choose(g, "||| softcap=2.5");
    choose(g, "|||| scale=-0.1");
    choose(g, "||| dropout=0.2");
    choose(g, "||| deterministic");
    choose(g, "| lse:step| lse lse_remainder");
    if (entry == ATTENTION) return;
    choose(g, "|| dlse");
    maybe_gradients(g, strstr(g->text, "bias") ? "dbias" : "dsinks");
    if (one_in(g, 2))
        choose(g, " dq dk dv| dq:tokens dk:tokens dv:tokens");
    else
        maybe_gradients(g, "dq dk dv");
}

static void merge_case(generator *g, bool backward) {
    append(g->text, " P=%d H=%d", below(g, 6), 1 + below(g, 3));
    append(g->text, " M=%d", 1 + below(g, 9));
    append(g->text, " E=%d", random_extent(g));
    tensor(g, "part_y|part_y[PE]|part_y[PBHME]");
    choose(g, " part_lse| part_lse:mask| part_lse:+1e6 part_lse_remainder");
    layout(g);
    choose(g, "| part_lse_remainder");
    tensor(g, backward ? "dy" : "y");
    if (!backward) {
        choose(g, "| lse| lse:step lse_remainder");
        return;
    }
    choose(g, "| dlse");
    maybe_gradients(g, "dpart_y");
    choose(g, "| dpart_lse| dpart_lse:add");
}

static void rows_case(generator *g, entry_point entry, bool backward) {
    const bool is_loss = entry >= CROSS_ENTROPY;
    /* With no classes, no label would be valid. */
    for (const char *letter = "MNK"; *letter; letter++)
        append(g->text, " %c=%d", *letter, random_extent(g) + is_loss);
    choose_leading_axes(g);

    if (entry < SOFTMAX)
        linear_case(g, entry, backward);
    else if (entry < GLU)
        softmax_case(g, backward);
    else if (is_loss)
        loss_case(g, entry, backward);
    else
        gate_case(g, entry, backward);
    if (backward && !is_loss) tensor(g, "dy");
}

void describe_random_case(generator *g, entry_point entry) {
    const bool backward = strstr(entry_points[entry].name, "backward") != NULL;
    const bool wide = one_in(g, 8);
    g->mixes_dtypes = !wide && one_in(g, 4);
    append(g->text, "%s ", entry_points[entry].name);
    choose(g, wide ? "f64" : "bf16|f16|f32");
    choose(g, " B=2| B=2| B=2| B=2 shrink| B=2 own_workspace");

    if (entry >= MERGE_ATTENTION)
        merge_case(g, backward);
    else if (entry >= ATTENTION)
        attention_case(g, entry);
    else
        rows_case(g, entry, backward);
}

/* Alternatives for the values of an entry point's inputs. A later modifier overrides an earlier. */
static const char *trained_values(entry_point entry) {
    switch (entry) {
    case LINEAR:
    case LINEAR_BACKWARD:
    case LINEAR_SOFTMAX:
    case LINEAR_SOFTMAX_BACKWARD:
    case LINEAR_CROSS_ENTROPY:
    case LINEAR_CROSS_ENTROPY_BACKWARD:
        return " x:outliers| x:outliers weight:outliers| x:common weight:common| weight:common|"
               " bias:+100| bias:*3:peaked| x:*6";
    /* Nothing normalizes these, so the lse has to follow the logits. */
    case LINEAR_EXP:
    case LINEAR_EXP_BACKWARD:
        return " x:outliers:*0.25| x:common:*0.25| bias:+100 lse:+106| bias:peaked lse:+12";
    case SOFTMAX:
    case SOFTMAX_BACKWARD: return " x:outliers| x:common| x:-100| x:peaked| x:peaked:+100";
    case GLU:
    case GLU_BACKWARD: return " gate:outliers value:outliers| gate:common value:peaked";
    case LINEAR_GLU:
    case LINEAR_GLU_BACKWARD:
    case GATED_MLP:
    case GATED_MLP_BACKWARD:
        return " x:outliers| x:common| x:outliers gate_weight:outliers| gate_bias:-3:peaked";
    case CROSS_ENTROPY:
    case CROSS_ENTROPY_BACKWARD:
        return " logits:outliers| logits:common| logits:-100| logits:peaked| logits:peaked:+100";
    case ATTENTION:
    case ATTENTION_BACKWARD:
        return " q:outliers k:outliers v:outliers| q:common k:common| k:common v:common| q:*15|"
               " bias:*3:peaked v:peaked";
    default: return " part_y:outliers| part_y:common part_lse:+100| part_lse:peaked";
    }
}

void describe_trained_values(generator *g, entry_point entry) {
    choose(g, trained_values(entry));
    if (strstr(g->text, " dy")) choose(g, "| dy:outliers| dy:common");
}

#include "experts.h"

#define BOTH_WAYS "{experts,experts_backward trained}"
#define ALL_WAYS "{experts,experts save,experts_backward trained}"
#define WHOLE " M=70 C=2 E=3 N=72 K=80 activation=silu"
#define RAGGED " M=37 C=3 E=5 N=27 K=19 activation=silu"
#define SMALL " {M=70 C=2 E=3 N=72 K=80,M=37 C=3 E=5 N=27 K=19} activation=silu"
#define ANY_VALUE " {gated,halves,interleaved,}"
#define CLAMPED " limit=1.5 gate_scale=1.702 value_offset=1"
#define TRANSPOSED_WEIGHTS " gate_weight:t down_weight:t"

static const char *const table[] = {
    ALL_WAYS EVERY SMALL ANY_VALUE " {,biases}",
    BOTH_WAYS BOTH WHOLE " {halves,} activation={identity,gelu,relu,gelu_tanh,relu_squared}",
    BOTH_WAYS BOTH SMALL " {halves,interleaved} {limit=1.5,gate_scale=1.702,value_offset=1}",
    "{experts,experts_backward trained dgate_weight:t ddown_weight:t}" TUNED SMALL
    " {halves,interleaved" CLAMPED "} biases" TRANSPOSED_WEIGHTS,

    /* Routing: groups around the edges of tiles, empty ones, and other ranks' experts */
    BOTH_WAYS " bf16 M=150 C=2 E=3 N=24 K=24 halves biases activation=silu"
              " rows={0,1,63,64,65,127,128,129,299,300}",
    BOTH_WAYS BOTH " M={1,16,90} C={1,8} E={1,70} N=24 K=32 halves activation=silu {,skewed}",
    BOTH_WAYS BOTH SMALL " gated biases others indices{,:i32}",
    BOTH_WAYS BOTH " M=200 C=5 E=40 N=16 K=16 gated skewed others",

    /* Few tokens, with several batches of one expert, and a K that several warps share */
    "experts" HALVES " {M=1 C=2 E=3,M=3 C=5 E=9,M=32 C=8 E=50} N={8,552} K=72 activation=silu"
    " {gated biases,halves skewed,interleaved biases" CLAMPED ",others}",
    "experts bf16 M=9 C=2 E=3 N=24 K={8,1320} halves activation=gelu"
    " {rows=17,x:t,x:shift,gate_weight:odd,down_weight:shift,y:t:f32,weights:f32 indices:i32:t}",

    /* Layouts and dtypes */
    BOTH_WAYS BOTH WHOLE " gated {x,indices,weights,gate_weight,value_weight,down_weight}"
                         "{:t,:odd,:step,:flip,:reverse}",
    BOTH_WAYS " bf16" WHOLE " {gate_weight:^1value_weight,value_weight[eNK],gated gate_weight[eNK],"
              "halves gate_weight[eWK] down_weight[eKN],gated gate_bias:step:f32 down_bias:mirror}",
    "experts" BOTH WHOLE " halves y" OUTPUT_LAYOUT,
    "experts_backward" BOTH WHOLE " halves {dy,dx,dweights,dgate_weight,ddown_weight}"
    "{:t,:odd,:step,:mirror} dx",
    BOTH_WAYS " bf16" WHOLE " gated {weights:f32,x:f32,down_weight:f16,y:f32,dy:f32}",

    /* Each gradient alone, and added to */
    "experts_backward" BOTH SMALL " gated {dx,dweights,dgate_weight,dvalue_weight,ddown_weight,"
    "dgate_bias,dvalue_bias,ddown_bias,down_bias dweights}{,:add,:f32:add}",

    BOTH_WAYS BOTH " M=5 C=2 E=3 N=8 K=8 {M=0,C=0,E=0,N=0,K=0,N=1,K=1} {gated,halves} biases",
    BOTH_WAYS BOTH " M=9 C=2 E=2 {N=1100 K=24,N=24 K=4200} halves activation=silu",
    BOTH_WAYS BOTH WHOLE " gated {shrink,own_workspace}",
    NULL,
};

/* Many small groups give each block several tiles, of unequal lengths in the weights' gradients. */
static const char *const large[] = {
    BOTH_WAYS HALVES " M=700 C=2 E=300 N=72 K=40 {halves,gated biases} skewed activation=silu",
    BOTH_WAYS HALVES " M=150 C=2 E=80 N=136 K=256 halves others activation=silu",
    BOTH_WAYS HALVES " M=12 C=2 E=3 {N=1024 K=256,N=256 K=1024} halves activation=silu",
    "experts_backward" HALVES " M=1300 C=2 E=2 N=136 K=256 rows=1100 dgate_weight",
    /* Groups so high that tiles pair up, within them and across their ends */
    ALL_WAYS HALVES
    " M=330 C=2 E=2 {N=64 K=72,N=200 K=24,N=320 K=40} halves activation=silu {,rows=100}",
    BOTH_WAYS " bf16 M=400 C=3 E=3 N=192 K=136 {gated,halves biases,halves" TRANSPOSED_WEIGHTS
              "} others activation=silu",
    "experts bf16 M=330 C=2 E=2 N=85 K=24 gated activation=silu {,save}",
    "experts_backward bf16 M=330 C=2 E=2 N=128 K=72 halves activation={silu,gelu} "
    "{dx,ddown_weight}",
    BOTH_WAYS " bf16 M=9000 C=2 E=40 N=8 K=16 halves skewed others activation=silu",
    NULL,
};

static const char *const gradients[] = {
    "experts_backward f64 M=4 C=2 E=3 N=5 K=4 activation=silu {gated dvalue_weight dvalue_bias,"
    "halves,interleaved" CLAMPED ",others} dx dweights dgate_weight ddown_weight dgate_bias "
    "ddown_bias",
    NULL,
};

#define REFUSED " C=2 E=3" REFUSED_SIZE

static const char *const full_calls[] = {BOTH_WAYS " gated biases" REFUSED, NULL};
static const char *const enumerated[] = {BOTH_WAYS REFUSED, NULL};

static const bad_call bad_calls[] = {
    {"joining", "experts {joining=3,joining=-1,halves value_weight}" REFUSED},
    {"gate_weight", "experts {joining=1,halves gate_weight[ENK]}" REFUSED},
    {"value_bias", "experts value_bias" REFUSED},
    {"value_offset", "experts {value_offset=1,gated value_offset=nan}" REFUSED},
    {"limit", "experts gated limit={0,-1,nan}" REFUSED},
    {"gate_scale", "experts gate_scale={0,inf,nan}" REFUSED},
    {"indices", "experts indices:f32" REFUSED},
    {"y", "experts y:@x" REFUSED},
    {0},
};

const case_lists experts_cases = {.table = table,
                                  .large = large,
                                  .gradients = gradients,
                                  .full_calls = full_calls,
                                  .enumerated = enumerated,
                                  .bad_calls = bad_calls};

/* No stage is very narrow; see noisy.h. */
void describe_experts(generator *g, int entry, bool backward) {
    (void)entry;
    append(g->text, " M=%d", random_extent(g));
    append(g->text, " N=%d", random_extent(g) % 72 + 8);
    append(g->text, " K=%d", random_extent(g) % 72 + 8);
    append(g->text, " C=%d", 1 + below(g, 3));
    append(g->text, " E=%d", 1 + below(g, 5));
    append(g->text, " activation=%s", activation_names[below(g, LAST_ACTIVATION + 1)]);
    choose(g, "|| skewed| others");
    choose(g, "||| limit=2| gate_scale=1.702");
    choose(g, " indices| indices:i32");
    layout(g);
    const char *const always[] = {"x", "weights", "gate_weight", "down_weight"};
    for (int i = 0; i < COUNT(always); i++) tensor(g, always[i]);
    maybe_tensor(g, "gate_bias");
    maybe_tensor(g, "down_bias");
    if (one_in(g, 2)) {
        tensor(g, "value_weight");
        maybe_tensor(g, "value_bias");
        if (backward) maybe_gradients(g, "dvalue_weight dvalue_bias");
    } else {
        choose(g, "| halves| halves| interleaved value_offset=1");
    }
    if (backward)
        maybe_gradients(g, "dx dweights dgate_weight ddown_weight dgate_bias ddown_bias");
    else
        choose(g, "| save");
    tensor(g, backward ? "dy" : "y");
}

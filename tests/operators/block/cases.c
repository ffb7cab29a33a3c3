/* See block.h for the notation of these cases. */
#include "block.h"

#define MLP "{mlp_block,mlp_block_backward trained}"
#define ATTENTION "{attention_block,attention_block_backward trained}"
#define SMALL_MLP " M=19 N=40 K=24 R=4 activation=silu"
#define SMALL_ATTENTION " B=2 M=11 K=24 H=4 G=2 D=8 R=4"
#define FEW_MLP "mlp_block bf16 M=5 N=96 K=64 R=4 activation=gelu"
#define FEW_ATTENTION "attention_block bf16 B=3 M=1 K=96 H=6 G=3 D=48 N=40 positions"
/* Either, with what Llama has. */
#define EITHER(direction)                                                                          \
    "{mlp_block" direction " gated" SMALL_MLP ",attention_block" direction                         \
    " cos causal_offset=0" SMALL_ATTENTION "}"
#define FORWARD EITHER("")
#define BACKWARD EITHER("_backward")
#define FRAMES                                                                                     \
    " {norm_before,,norm_after,norm_branch,norm_before norm_branch,norm_before norm_branch "       \
    "norm_after}"                                                                                  \
    " gains {,centered branch_dropout=0.2} {,branch_scale=0.3}"
#define LORA " adapters lora_scale=2"
#define LAYOUT "{:t,:pad,:odd,:step,:shift,:flip}"

static const char *const table[] = {
    /* The frame */
    FORWARD BOTH FRAMES,
    BACKWARD BOTH FRAMES " trained",
    FORWARD EVERY " norm_before gains {save,y:@x,y:@x norm_after,y:@x "
                  "branch_dropout=0.2,unit_offset epsilon=0.1}",
    BACKWARD EVERY " norm_before gains {dx:@dy,dx:@dy trained "
                   "norm_after,dx:add,norm_before.dweight,trained unit_offset epsilon=0.1}",
    BACKWARD BOTH " {dx:@dy,dx:add} trained {,branch_dropout=0.2,norm_branch}",
    FORWARD " f32 {as_bf16,as_f16} norm_before gains biases {,norm_after,norm_branch} {," LORA "}",
    BACKWARD " f32 {as_bf16,as_f16} norm_before gains biases {,norm_after,norm_branch} {," LORA
             "} trained",
    FORWARD BOTH " {norm_before,} {x,y}" LAYOUT,
    BACKWARD BOTH " {norm_before,} trained {x,dy,dx}" LAYOUT,
    FORWARD BOTH " norm_before gains biases" LORA " {M=0,M=1,shrink,own_workspace}",
    BACKWARD BOTH " norm_before gains biases trained" LORA " {M=0,M=1,shrink,own_workspace}",

    /* MLPs */
    MLP EVERY SIZES " activation=silu norm_before gains {gated,joined,adjacent,} {,biases}",
    MLP BOTH SMALL_MLP
    " norm_before {gated,} activation={identity,gelu,gelu_tanh,relu_squared,sigmoid,tanh}",
    MLP " f64" SMALL_MLP " {gated,} activation={relu,hardswish}",
    MLP TUNED SIZES " activation=silu norm_before {gated,joined,adjacent,} R={16,5}" LORA
                    " {,lora_dropout=0.2}",
    MLP BOTH EVEN_SIZE
    " activation=gelu gated R=8 {gate.lora_a,up.lora_a,down.lora_a,gate.bias,up.bias}",
    MLP HALVES EVEN_SIZE
    " activation=silu gated R=8 up.lora_a:f32 up.lora_b:f32 down.lora_a:f32 down.lora_b:f32",
    MLP BOTH EVEN_SIZE " activation=gelu gated {gate.weight,up.weight,down.weight}{:t,:odd,:f32}",
    MLP BOTH EVEN_SIZE
    " activation=gelu_tanh biases norm_before gains centered up.weight:t down.weight:t",
    MLP BOTH EVEN_SIZE " activation=gelu_tanh R={16,5} up.weight:t down.weight:t {,joined}" LORA,
    MLP BOTH " A=2 B=3" SMALL_MLP
             " gated norm_before branch_dropout=0.2 x{[K],[AMK],[ABMK]:gap,[AMK]:outer}",
    "mlp_block_backward bf16 M=1030 N=136 K=24 activation=silu gated R={16,5} gate.dlora_b:f32 "
    "up.dlora_b:add",
    "mlp_block_backward" HALVES " M=170 N=40 K=24 activation=gelu_tanh up.dbias down.dbias:add "
    "up.dweight:t{,:add,:f32} down.dweight:t",
    "mlp_block_backward" HALVES EVEN_SIZE " activation={gelu,silu} {trained,dx,down.dweight}",
    "mlp_block_backward" BOTH EVEN_SIZE
    " activation=silu gated norm_before R=8 {,adapters} {dx,gate.dweight,"
    "up.dweight:f32:add,down.dweight:t,down.dbias,gate.dbias:add "
    "dx,up.dlora_a:f32,gate.dlora_b:add,down.dlora_a down.dlora_b}",

    /* Attention */
    ATTENTION EVERY " B=2 M=37 K=72 {H=2 D=64,H=6 G=3 D=10} norm_before gains cos causal_offset=0 "
                    "{,joined,adjacent} {,biases head_norms}",
    ATTENTION BOTH SMALL_ATTENTION " {cos,cos interleaved,cos C=4,cos[BMC]:f32 sin:f32,} "
                                   "{,head_norms,head_norms gains centered} {,qkv}",
    ATTENTION TUNED " B=2 M=37 K=72 H=4 G=2 D=16 norm_before cos {,joined,adjacent} R={16,5}" LORA
                    " {,lora_dropout=0.2}",
    ATTENTION BOTH SMALL_ATTENTION
    " {q.lora_a v.lora_a,k.lora_a,output.lora_a,q.bias v.bias,k.bias}",
    ATTENTION HALVES SMALL_ATTENTION
    " R={1,16} lora_scale=2 q.lora_a:f32 q.lora_b:f32:t k.bias:step "
    "v.lora_a:odd v.lora_b:f32:shift",
    ATTENTION BOTH SMALL_ATTENTION " {q.weight,k.weight,v.weight,output.weight}{:t,:odd,:f32}",
    ATTENTION BOTH SMALL_ATTENTION
    " joined biases norm_before gains centered q.weight:t output.weight:t",
    ATTENTION BOTH SMALL_ATTENTION
    " cos {bias[HMN],mask[B11N],sinks,B=3 key_lengths,softcap=1.5,scale=0.2,dropout=0.3,"
    "causal_offset=0 window=4,bottom_right key_lengths,B=1 S=4 causal_offset=0" PACKED
    ",B=1 S=4 max_queries=11 max_keys=11" PACKED "}",
    ATTENTION BOTH SMALL_ATTENTION
    " norm_after gains centered biases dropout=0.1 branch_dropout=0.1 lora_dropout=0.1 adapters",
    "attention_block_backward" BOTH SMALL_ATTENTION
    " cos qkv {,head_norms} trained {dkeys,dvalues:tokens,dkeys:tokens dvalues:f32}",
    "attention_block_backward" BOTH SMALL_ATTENTION
    " cos head_norms {,adapters} {dx,q.dweight,k.dweight:f32:add,v.dweight:t v.dbias,"
    "output.dweight,q_norm.dweight,k_norm.dbias:add,k.dlora_a,v.dlora_b:f32,output.dlora_a,dbias:"
    "add,dsinks}",
    "attention_block" EVERY SMALL_ATTENTION
    " M={1,11} N=30 positions{,[1P]:i32} {cos,head_norms gains,} {,key_lengths bottom_right}",
    "attention_block" BOTH SMALL_ATTENTION
    " N=30 cos {key_cache:tokens value_cache:tokens,key_cache:odd,positions mask[B11N],positions "
    "joined}",

    /* Decoding, whose GEMMs have few rows, and an N and a K in whole steps of 32. A GPU's tiles
     * are narrow or wide and take one round along K or several, and a CTA may have several. */
    "mlp_block" HALVES " M={1,8,9,16,27} N={160,4256} K=32 activation=silu norm_before gains gated",
    FEW_MLP " gated M={2,11,19} N=2144 K=32",
    FEW_MLP " gated M=3 N=8512 K=32 norm_before gains biases",
    FEW_MLP " gated norm_before gains {M=2 N=2144 K=544,M=2 N=32 K=1568,M=11 N=32 K=1568}",
    FEW_MLP " {gated,joined,} biases norm_before"
            " {gains unit_offset,gains centered,,gains x:shift,gains y:@x}",
    FEW_MLP " gated {x:f32 as_bf16 norm_before,y:f32,norm_branch,norm_after biases,"
            "branch_scale=0.3,activation=identity,down.lora_a,up.lora_a,up.bias,"
            "up.bias:step down.bias:f16,up.weight:pad gate.weight:flip,x:pad y:pad}",
    FEW_ATTENTION HALVES " B=2 M={1,3} H=4 G=2 D={16,128,256} cos norm_before gains"
                         " key_lengths bottom_right {head_norms biases,softcap=3}",
    FEW_ATTENTION " {,cos interleaved,cos C=16,cos[BMC]:f32 sin:f32,cos joined,"
                  "cos head_norms gains unit_offset,positions[1P]:i32,mask[B11N] sinks,"
                  "key_cache:tokens value_cache:tokens,M=9,cos N=700,"
                  "key_lengths bottom_right window=5}",
    "attention_block bf16 B=2 M=5 K=32 H=2 D=16 cos norm_before gains {,head_norms qkv}",
    NULL,
};

/* Several tiles each way, with the heads and the forms of Qwen3, Llama with LoRA, Gemma and BERT.
 */
static const char *const large[] = {
    MLP " bf16 M=400 N={392,381} K=200 activation=silu norm_before gains {gated,adjacent R=16" LORA
        "}",
    MLP HALVES
    " M=410 N=392 K=200 activation={gelu_tanh,gelu,relu_squared} {gated,} biases norm_before",
    "mlp_block_backward bf16 M=4100 N=2056 K=16 R=8 activation=silu gated dx gate.dlora_b "
    "up.dlora_b "
    "up.dlora_a" LORA,
    MLP " f32 as_bf16 M=400 N=392 K=200 activation=gelu biases norm_after gains centered "
        "branch_dropout=0.1",
    ATTENTION " bf16 B=2 M=200 K=264 H=4 G=2 D={128,64} cos causal_offset=0 norm_before gains "
              "{head_norms,adjacent R=16" LORA "}",
    /* Enough tiles for a GPU to rotate in the epilogue */
    "attention_block" HALVES " B=23 M=35 K=40 {H=8 G=2 D=128,H=16 G=2 D=64} cos causal_offset=0 "
    "{,head_norms gains} {,save}",
    ATTENTION " bf16 B=23 M=35 K=40 H=8 G=2 D=128 causal_offset=0 {cos[BMC] biases qkv,"
              "cos:shift head_norms gains unit_offset,cos adjacent R=16" LORA "}",
    ATTENTION " bf16 M=260 K=136 H=2 G=2 D=256 cos causal_offset=0 window=100 softcap=20 "
              "norm_before norm_branch gains unit_offset",
    ATTENTION " f16 B=3 M=150 K=192 H=3 D=64 biases key_lengths dropout=0.1 branch_dropout=0.1 "
              "norm_after gains centered",
    NULL,
};

#define EVERYTHING                                                                                 \
    " norm_before norm_branch norm_after gains centered biases adapters branch_dropout=0.2 "       \
    "lora_dropout=0.2"

static const char *const gradients[] = {
    "mlp_block_backward f64 M=3 N=5 K=4 R=2 trained activation=gelu {gated,joined,} {,norm_before "
    "gains,branch_scale=0.7 lora_scale=2" EVERYTHING "}",
    "attention_block_backward f64 B=2 M=3 K=5 H=2 G=2 D=4 R=2 trained cos {,joined}"
    " {causal_offset=0,head_norms gains bias[HMN] sinks softcap=2 "
    "dropout=0.3,lora_scale=2" EVERYTHING "}",
    NULL,
};

static const char *const full_calls[] = {
    MLP SMALL_MLP " gated" EVERYTHING,
    ATTENTION SMALL_ATTENTION " cos head_norms qkv bias mask sinks key_lengths:i64" EVERYTHING,
    "attention_block_backward dx dkeys dvalues qkv" SMALL_ATTENTION,
    "attention_block positions N=13" SMALL_ATTENTION,
    NULL,
};

static const char *const enumerated[] = {MLP SMALL_MLP, NULL};

static const bad_call bad_calls[] = {
    {"x", FORWARD " {x:omit,x[]}"},
    {"x", "attention_block x[MK]" SMALL_ATTENTION},
    {"y", FORWARD " {y:omit,y[K],save y:@x}"},
    {"dy", BACKWARD " dx dy:omit"},
    {"dx", BACKWARD " dx:@dy:add"},
    {"dtype", FORWARD " f64 as_bf16"},
    {"branch_scale", FORWARD " branch_scale={nan,inf}"},
    {"branch_dropout", FORWARD " branch_dropout={-0.1,1.1,nan}"},
    {"dropout_state", FORWARD " {branch_dropout=0.5,adapters lora_dropout=0.5} dropout_state:omit"},
    {"norm_after.epsilon", FORWARD " norm_after epsilon={nan,inf}"},
    {"norm_before.weight", BACKWARD " norm_before.dweight norm_before.weight{:omit,[M],[MK]}"},
    {"gate", MLP SMALL_MLP " gated joined"},
    {"up.weight", MLP SMALL_MLP " gated up.weight{:omit,[MK],[NM],[K],:f64}"},
    {"down.weight", MLP SMALL_MLP " down.weight{:omit,[NK],[KM]}"},
    {"up.lora_a", MLP SMALL_MLP " up.lora_a{:omit,[RN],[K],[RRK]}"},
    {"down.lora_b", MLP SMALL_MLP " down.lora_b{:omit,[NR],[KM]}"},
    {"down.lora_dropout", MLP SMALL_MLP " down.lora_a lora_dropout={-0.1,1.1,nan}"},
    {"k.weight", ATTENTION SMALL_ATTENTION " k.weight{:omit,[QK],[VM],[MK]}"},
    {"output.weight", ATTENTION SMALL_ATTENTION " output.weight{:omit,[QQ],[KM]}"},
    {"k_norm", ATTENTION SMALL_ATTENTION " q_norm.weight"},
    {"cos", ATTENTION SMALL_ATTENTION " {cos C=3,cos C=10,cos[HC]}"},
    {"qkv", ATTENTION SMALL_ATTENTION " qkv{:t,:bf16,[BMQ]}"},
    {"key_cache",
     "attention_block" SMALL_ATTENTION " N=13 key_cache{ save, qkv,:omit,:step,[BHND]}"},
    {"positions", "attention_block" SMALL_ATTENTION " N=13 positions{:omit,:f32,[HP]}"},
    {"softcap", ATTENTION SMALL_ATTENTION " softcap=0"},
    {"window", ATTENTION SMALL_ATTENTION " window=3"},
    {0},
};

const case_lists block_cases = {.table = table,
                                .large = large,
                                .gradients = gradients,
                                .full_calls = full_calls,
                                .enumerated = enumerated,
                                .bad_calls = bad_calls};

/* ---- Random cases ---------------------------------------------------------------------------- */

static void describe_projection(generator *g, const char *name, bool backward) {
    const bool adapts = one_in(g, 3);
    const bool wanted[] = {true, one_in(g, 3), adapts, adapts};
    const char *const parts[] = {"weight", "bias", "lora_a", "lora_b"};
    for (int i = 0; i < COUNT(parts); i++)
        if (wanted[i]) describe_parameter(g, name, parts[i], backward);
}

static int least_width(const generator *g) { return strstr(g->text, "f64") ? 1 : 20; }

/* These return the width of the branch. */
static int describe_mlp(generator *g, bool backward) {
    append(g->text, " M=%d", random_extent(g) % 400);
    const int width = least_width(g) + random_extent(g) % 400;
    append(g->text, " N=%d", width);
    choose(g, " activation=silu| activation=gelu| activation=gelu_tanh| activation=relu_squared");
    tensor(g, "x|x[BMK]");
    if (one_in(g, 2))
        describe_projection(g, "gate", backward);
    else
        choose(g, "| joined");
    describe_projection(g, "up", backward);
    describe_projection(g, "down", backward);
    return width;
}

static int describe_attention(generator *g, bool backward) {
    const int tokens = random_extent(g) % 70;
    append(g->text, " M=%d", tokens);
    const int head_dims[] = {6, 8, 10, 32, 64};
    const int head_dim = head_dims[below(g, COUNT(head_dims))];
    const int key_heads = 1 + below(g, 2);
    const int group = 1 + below(g, 3);
    append(g->text, " H=%d G=%d D=%d", key_heads * group, group, head_dim);
    choose(g, "|| C=4");
    tensor(g, "x");
    describe_projection(g, "q", backward);
    if (one_in(g, 4)) {
        append(g->text, " joined");
    } else {
        describe_projection(g, "k", backward);
        describe_projection(g, "v", backward);
    }
    describe_projection(g, "output", backward);
    maybe_tensor(g, "cos|cos[BMC]");
    choose(g, "| interleaved");
    if (one_in(g, 3)) {
        append(g->text, " head_norms");
        describe_norm(g, "q_norm", backward);
        describe_norm(g, "k_norm", backward);
    }
    choose(g, "| causal_offset=0| bottom_right| causal_offset=0 window=5");
    choose(g, "|||| mask[B11N]| bias[HMN]| sinks| softcap=2.5| dropout=0.2");
    if (!backward && !strstr(g->text, "save") && one_in(g, 3))
        append(g->text, " key_lengths positions N=%d", tokens + 1 + below(g, 20));
    else
        choose(g, "|| key_lengths| B=1 S=4 query_starts key_starts");
    return key_heads * head_dim;
}

void describe_block(generator *g, int entry, bool backward) {
    append(g->text, " R=%d", 1 + below(g, 20));
    if (!backward) choose(g, "| save");
    const int width = (entry >= ATTENTION_BLOCK ? describe_attention : describe_mlp)(g, backward);
    /* Through a few columns, all others would get the same few errors; see noisy.h. */
    append(g->text, " K=%d", least_width(g) + random_extent(g) % width);
    const char *const norms[] = {"norm_before", "norm_branch", "norm_after"};
    for (int i = 0; i < COUNT(norms); i++) {
        if (one_in(g, 4) == (i == 0)) continue;
        append(g->text, " %s", norms[i]);
        describe_norm(g, norms[i], backward);
    }
    describe_norm_options(g);
    choose(g, "|| branch_scale=0.5");
    choose(g, "|| branch_dropout=0.2");
    choose(g, "| lora_scale=0.5| lora_dropout=0.2");
    if (!strstr(g->text, "f64")) choose(g, "||| as_bf16");
    tensor(g, backward ? "dy" : "y");
    if (backward) maybe_gradients(g, "dx");
}

#include "support/family.h"

#define SMALL " M=20 N=300 K=24"
#define EACH_OPTION                                                                                \
    " {ignore_index=-100,} {class_weights,} {label_smoothing=0.1,} {z_loss=0.01,} {softcap=3,} "   \
    "{temperature=0.7,}"
#define ALL_OPTIONS                                                                                \
    "ignore_index=-100 class_weights label_smoothing=0.1 z_loss=0.01 softcap=3 temperature=0.7"
#define REDUCTIONS                                                                                 \
    " {reduction=mean,reduction=sum,reduction=none,reduction=mean_or_nan,divisor,divisor:i32,"     \
    "divisor:i64}"
#define EMPTY_OR_NOT                                                                               \
    " reduction=mean_or_nan {ignore_index=-100,ignore_index=-100 ignored=1,class_weights:*0:+0}"
#define STATISTICS " lse lse_remainder entropy prediction top_score target_score score_sum"
/* The loss alone, with its gradient, and the gradient alone. */
#define CALLS "{cross_entropy lse,cross_entropy lse dlogits,cross_entropy_backward dloss dlogits}"
/* In one call, from a saved buffer, and by recomputing. */
#define PLANS                                                                                      \
    "{linear_cross_entropy loss,linear_cross_entropy_backward save "                               \
    "dloss,linear_cross_entropy_backward dloss}"

static const char *const table[] = {
    "cross_entropy {bf16,f32} M=9 N=136" EACH_OPTION " {reduction=mean,reduction=none} lse dlogits",
    "cross_entropy" EVERY " M=37 N=51 {," ALL_OPTIONS "}" REDUCTIONS
    " {,lse lse_remainder,dlogits dloss}",
    "cross_entropy" BOTH " M={9,1} N={1000,1,2,7,33,4097,50257} {," ALL_OPTIONS
    "} dlogits{,:@logits}",
    "cross_entropy" BOTH " M=70000 N=3 ignore_index=1 class_weights dlogits",
    "cross_entropy f64 M=114 N=22 A=2 logits[AMN] axis=0 class_weights dlogits",
    "cross_entropy" BOTH " A=3 N={21,300} M={72,2,5} logits[ANM]{,:last} axis=1 {," ALL_OPTIONS
    "} {reduction=none lse,dlogits}",
    "cross_entropy" BOTH " A=70 N=3 M={2,15} logits[ANM] axis=1 {," ALL_OPTIONS
    "} {reduction=none lse,dlogits}",
    "cross_entropy" BOTH " A=2 B=3 M=5 N=7 logits[ABMN] axis={0,1,-2} class_weights dlogits",
    "cross_entropy" BOTH " N=40 logits[N] {reduction=none,} dlogits",
    "cross_entropy" BOTH " M=9 N=136 {logits,dlogits}" OUTPUT_LAYOUT " dlogits",
    "cross_entropy" BOTH " M=9 N=136 reduction=none "
    "{target:i32,target:step,target:mirror,target[m],loss:step,dloss[m],class_"
    "weights:f32:step,dlogits:f32:add} dlogits",
    "cross_entropy" BOTH
    " M=40 N=100 logits:{+1000,*60} {,softcap=5,temperature=0.01} lse lse_remainder dlogits",
    "cross_entropy" BOTH " M=9 N=40 {label_smoothing=1,ignore_index=3 "
    "ignored=1,ignore_index=0,divisor:*0:+0,class_weights:*0:+0} dlogits",
    "cross_entropy" BOTH " M=0 N=5" REDUCTIONS " lse dlogits",

    /* Without the options that need the general kernel, on both sides of where CUDA's plans change.
     * First rows in tiles, as one run or one run each, and then teams, blocks and clusters. */
    CALLS TUNED " M=300 N={10,1,2,3,15,16,21,100} logits{,:shift}",
    CALLS TUNED " M=21 N={63,64,127,128,129,256,257,1001} logits{,:odd,:pad}",
    CALLS TUNED " M=3 N={2055,4104,8192,16391,32776}",
    "cross_entropy" TUNED
    " {M=300 N=21,M=300 N=32,M=9 N=1001,M=21 N=301 axis=0} logits{,:odd,:shift} dlogits:@logits",
    /* What only the row engine takes, along rows and across them. */
    CALLS BOTH " {M=700 N=3,M=70 N=33,M=3 N=20001,A=2 N=3 M=130 logits[ANM] axis=1,A=2 N=301 M=7 "
               "logits[ANM] axis=1,N=40 M=131 logits[NM]:shift axis=0} ignore_index=-100 "
               "class_weights label_smoothing=0.1",
    /* Tiles across the rows: whole matrices, or a run for each class, up to the most that fit. */
    CALLS TUNED " A=3 N={21,2,150} M={64,67,3} logits[ANM]{,:gap} axis=1",
    CALLS TUNED " A=700 N=3 M={2,9} logits[ANM] axis=1 {,target:gap}",
    CALLS TUNED " N={1000,1030,1600,1900} M=19 logits[NM] axis=0",
    /* On both sides of the CPU's runs of sums in f32. */
    "cross_entropy f32 {N=2048,N=2049,N=4096,N=6200} M=19 logits[NM] axis=0 "
    "{logits:mask,logits:*60," ALL_OPTIONS "} lse dlogits",
    "linear_cross_entropy f32 M=2 N=270000 K=2 bias{,:*60} loss" STATISTICS,
    CALLS TUNED " {M=300 N=21,M=20 N=999,M=3 N=20001,A=2 N=21 M=100 logits[ANM] axis=1} "
                "ignore_index=-100 {class_weights "
                "z_loss=0.01,label_smoothing=0.1,temperature=0.7,reduction=none "
                "lse_remainder,reduction=sum target:i32,divisor}",
    /* Streams under a softcap, with all logits below it or not, and skewed against the gradient. */
    CALLS TUNED " {M=21 N=131,M=5 N=4104,M=3 N=50257} softcap={3,30} {,logits:shift,logits:mask,"
                "ignore_index=-100 label_smoothing=0.1 z_loss=0.01 temperature=0.7}",
    /* Times their rounded inverses, these caps are just under 1: 41 in f32, and 49 in f64. */
    CALLS " {bf16,f32,f64} M=21 N=131 softcap={41,49} {,temperature=0.7,axis=0} logits:mask",
    "cross_entropy{,_backward dloss} f32 M=5 N={301,4104} {,softcap=3} logits{,:shift} "
    "dlogits:bf16",
    "cross_entropy{,_backward dloss} bf16 M=3 N={1001,50257} softcap=3 dlogits:@logits",
    CALLS " bf16 A=2 M=9 N=1001 logits[AMN]:outer",
    CALLS TUNED " {M=21 N=301,M=3 N=50257} ignore_index=-100 logits:{pad,shift,flip}",
    /* Tiles of sliced logits, whose gradient is dense. */
    CALLS TUNED " A=3 M={300,2} N={1,3,65,100,256} logits[AMN]:{gap,pad,odd}",
    /* Tiles whose gradient starts elsewhere in a vector than their logits. */
    CALLS " bf16 A=3 N=21 M=64 logits[ANM]:shift axis=1",
    "cross_entropy bf16 M=21 N=100 logits:pad:shift dlogits:pad",
    CALLS TUNED " N=3 M={36000,70000} logits[NM] axis=0 ignore_index=1 class_weights",
    CALLS " bf16 M={16384,16385} N=3 ignore_index=1",

    /* The sum of the losses: by one block or several, and on both sides of most_loss_terms. */
    "cross_entropy" TUNED " {M=3 N=21,M=300 N=21,M=1 N=1001,M=40 N=1001} {,softcap=3}" EMPTY_OR_NOT
    " loss{,:bf16} {,dlogits}",
    "cross_entropy {f32,f64} M={256,257,32768,32769} N=2 softcap=3" EMPTY_OR_NOT,
    "cross_entropy {bf16,f32} M={3,300} N=21 {,softcap=3} {,reduction=sum,divisor} "
    "{loss:f16,loss:bf16 dloss:f16 dlogits}",
    "cross_entropy_backward" TUNED " M={3,300} N={21,1001} {,softcap=3} dloss:{bf16,f16} dlogits",
    "linear_cross_entropy bf16 M={1024,1025,2100} N=9 K=8 ignore_index=-100 ignored=0.75 "
    "loss" STATISTICS,
    PLANS EVERY SMALL EMPTY_OR_NOT " dx dweight",
    PLANS TUNED SMALL " {,reduction=sum} dloss:{bf16,f16} dx dweight",
    "linear_cross_entropy" TUNED " M={0,20,1100} N=40 K=8" EMPTY_OR_NOT " loss:{bf16,f16}",

    "cross_entropy_backward {bf16,f32} M=9 N=136" EACH_OPTION " dloss dlogits",
    "cross_entropy_backward" EVERY " M=37 N=51 {," ALL_OPTIONS "}" REDUCTIONS
    " {dloss,dlse,dloss dlse lse_remainder} dlogits",
    "cross_entropy_backward" BOTH " M={9,1} N={1000,1,7,50257} " ALL_OPTIONS
    " dloss dlogits{,:@logits,:add}",
    "cross_entropy_backward" BOTH " A=3 N=21 M={72,2} logits[ANM]{,:last} axis=1 " ALL_OPTIONS
    " reduction=none dloss{,[am]} dlse dlogits{,:@logits}",
    "cross_entropy_backward" BOTH " M=9 N=136 {logits,dlogits}" OUTPUT_LAYOUT " dloss dlogits",
    "cross_entropy_backward" BOTH " M=9 N=51 logits:+1000 lse_remainder dloss dlogits",
    "cross_entropy_backward" BOTH " {M=0,M=4 ignore_index=-1 ignored=1} N=5 dloss dlogits",

    /* No labels. */
    "linear_cross_entropy" EVERY " M={1,20,0} N={300,1} K=24 target:omit prediction",
    "linear_cross_entropy" BOTH SMALL " target:omit bias {,class_weights,class_weights:*0:+0,"
    "softcap=3 temperature=0.7,V=700 class_offset=200} lse entropy prediction top_score score_sum",

    /* No gradients. */
    "linear_cross_entropy" BOTH SMALL EACH_OPTION " bias loss" STATISTICS,
    "linear_cross_entropy" EVERY SIZES " {,bias " ALL_OPTIONS
    "} {loss,lse,entropy,prediction:i32,top_score,target_score,score_sum}",
    "linear_cross_entropy" BOTH
    " M={67,1} N={1000,1,2,129,256,257,4097} K=24 bias loss reduction=none" STATISTICS,
    "linear_cross_entropy" BOTH SMALL " bias:f32:{+200,-200} reduction=none loss" STATISTICS,
    "linear_cross_entropy" BOTH " M=20 N=700 K=8 {x:*0,weight[nK]} prediction top_score",
    "linear_cross_entropy" EVERY
    " M=40 N={136,51} K=24 V=400 class_offset={0,130,264} {,bias " ALL_OPTIONS "}" STATISTICS,

    /* Gradients by each plan. */
    PLANS " bf16" SMALL EACH_OPTION GRADIENTS,
    PLANS EVERY SIZES " {," ALL_OPTIONS "} dloss" REDUCTIONS GRADIENTS,
    PLANS BOTH SMALL " " ALL_OPTIONS
                     " bias {dx,dx:add,} {dweight,dweight:f32:add,} {dbias,dbias:add}",
    PLANS BOTH SMALL " bias {dx,dweight}",
    PLANS " f32" SMALL " softcap=3 ignore_index=-100 dx dweight",
    PLANS BOTH SMALL
    " {," ALL_OPTIONS
    "} reduction=none {dlse,dentropy,dlse dentropy lse lse_remainder} dloss" GRADIENTS,
    "{linear_cross_entropy,linear_cross_entropy_backward,linear_cross_entropy_backward save}" BOTH
        SMALL " {dlse,dentropy}" GRADIENTS,
    PLANS BOTH " M={130,1} N={1000,1,257} K={72,1} ignore_index=-100" GRADIENTS,
    /* So few classes that the CPU stores their logits, in one chunk of tokens or in several. */
    PLANS BOTH " M=150 N={10,16,17,32,33,64,65} K=72 {,bias " ALL_OPTIONS "}" GRADIENTS,
    PLANS " f32 M=17000 N=10 K=4 ignore_index=-100 {,max_workspace=400000}" GRADIENTS,
    "linear_cross_entropy f32 M={17000,150} N=10 K=4 ignore_index=-100 reduction=none "
    "loss" STATISTICS,
    PLANS BOTH " M=3 N=50257 K=8" GRADIENTS,
    PLANS BOTH
    " M=300 N=136 K=16 ignore_index=-100 ignored={0,0.75,0.99,1} reduction=none dloss" GRADIENTS,
    PLANS BOTH SMALL " ignore_index=7 "
                     "{x:t,weight:t,x:odd:shift,weight:odd,dx:t,dweight:t,dx:odd,dweight:step,bias:"
                     "f32:mirror,target:i32:step,x:f16,weight:f16}" GRADIENTS,
    PLANS TUNED SMALL
    " {bias:f32:+200,bias:f32:-200,x:*20,temperature=0.05} lse lse_remainder" GRADIENTS,
    /* A cap under which smoothing can still be had from 16-bit exponentials. */
    PLANS TUNED SMALL
    " softcap=30 label_smoothing=0.1 {,x:*10,class_weights z_loss=0.01}" GRADIENTS,
    /* Whole tiles below the cap, beside some above it, and scores that are all far from 0. */
    PLANS " bf16 M=130 N=400 K=8 softcap={30,4} {,label_smoothing=0.1} bias:f32{,:+20,:-20,:*16} "
          "lse lse_remainder dx dweight dbias",
    "linear_cross_entropy" TUNED
    " M=130 N=400 K=8 softcap=30 {,x:*0,bias:f32:-25} {loss lse,score_sum target_score,top_score}",
    /* A class that the bias masks has no gradient, even if the cap's inverse rounds down. */
    PLANS " {bf16,f32} M=130 N=400 K=8 softcap=41 bias:f32:mask dx dbias",
    /* Enough tokens for smoothing to stay out of D, in rows that are rewritten too. */
    PLANS " bf16 M=40 N={200,51,1} K=24 label_smoothing={0.1,1} {,x:*20,ignore_index=-100 "
          "z_loss=0.01 reduction=none} {bias dx dweight dbias,dx:add,dweight:f32:add,bias dbias}",
    /* A weight that must be copied, and does not fit the limit. */
    PLANS TUNED " M=20 N=4000 K=70 max_workspace=900000 {," ALL_OPTIONS "}" GRADIENTS,
    PLANS BOTH TINY_SIZE " {M=0,K=0} {,reduction=none}" GRADIENTS,
    PLANS BOTH
    " M=300 N=700 K=16 {," ALL_OPTIONS
    "} {max_workspace=200000,max_workspace=700000,own_workspace,deterministic}" GRADIENTS,
    "{linear_cross_entropy loss,linear_cross_entropy_backward dloss}" TUNED
    " M=300 N=700 K=16 {," ALL_OPTIONS "} shrink" GRADIENTS,
    "linear_cross_entropy" BOTH SMALL " save {," ALL_OPTIONS "} {,max_workspace=100000} loss lse",
    "linear_cross_entropy_backward" EVERY
    " M=40 N=136 K=24 V=400 class_offset={0,264} {,save} {," ALL_OPTIONS
    "} dloss {,dlse dentropy}" GRADIENTS,
    NULL,
};

static const char *const large[] = {
    "cross_entropy bf16 {M=1100 N=4096,M=90 N=50257,A=3 N=21 M=65536 logits[ANM] axis=1} "
    "{," ALL_OPTIONS "} dlogits:@logits",
    /* Rows that are too long for a cluster. */
    CALLS " f32 {N=17000 M=130 logits[NM] axis=0,M=3 N=400001} ignore_index=-100 class_weights "
          "label_smoothing=0.1",
    /* Enough tokens for tiles of full size and for rings that wrap around. */
    CALLS TUNED " {M=140001 N=10,M=140001 N=16,M=17001 N=100,N=21 M=132096 logits[NM] axis=0,A=2 "
                "N=21 M=66049 logits[ANM] axis=1,"
                "A=3000 N=21 M=49 logits[ANM] axis=1,M=17000 N=700,M=2 N=131075,M=2 N=700001} "
                "ignore_index=-100",
    CALLS " bf16 {M=2 N=700001 softcap=30,M=140001 N=10} logits:{shift,pad}",
    "linear_cross_entropy bf16 {M=1900 N=3001,M=17 N=262145,M=40000 N=130} K=40 {loss,loss "
    "bias " ALL_OPTIONS STATISTICS "}",
    PLANS " bf16 M=1100 N={4096,3001} K=72 {," ALL_OPTIONS "}" GRADIENTS,
    PLANS " bf16 M=2500 N=1500 K=16 label_smoothing=0.3 ignore_index=-100 "
          "{,max_workspace=6000000}" GRADIENTS,
    PLANS " f16 M=260 N=30522 K=24 reduction=sum {,max_workspace=6000000}" GRADIENTS,
    PLANS " bf16 M=9000 N=520 K=40 ignore_index=-100 ignored=0.75 reduction=none dloss dx",
    NULL,
};

#define FEW_OPTIONS                                                                                \
    " {,reduction=none} {,ignore_index=2 class_weights label_smoothing=0.1 z_loss=0.01 softcap=3 " \
    "temperature=0.7}"

static const char *const gradients[] = {
    "cross_entropy_backward f64 M=6 N=5 dlogits {dloss,dlse}" FEW_OPTIONS,
    "linear_cross_entropy_backward f64 M=6 N=5 K=4 {dloss,dloss save,dlse,dentropy}" GRADIENTS
        FEW_OPTIONS,
    NULL,
};

static const char *const full_calls[] = {
    "cross_entropy reduction=none class_weights lse lse_remainder dloss dlogits" REFUSED_SIZE,
    "cross_entropy_backward reduction=none class_weights lse_remainder dloss dlse "
    "dlogits" REFUSED_SIZE,
    "linear_cross_entropy reduction=none class_weights loss lse lse_remainder entropy prediction"
    " top_score target_score score_sum dloss dlse dentropy dx dweight dbias" REFUSED_SIZE,
    "linear_cross_entropy_backward reduction=none class_weights lse_remainder dloss dlse dentropy"
    " dx dweight dbias" REFUSED_SIZE,
    NULL,
};

#define LOSSES                                                                                     \
    "{cross_entropy,cross_entropy_backward dloss dlogits,linear_cross_entropy "                    \
    "loss,linear_cross_entropy_backward dloss dx}"

static const char *const enumerated[] = {
    LOSSES REFUSED_SIZE,
    NULL,
};

static const bad_call bad_calls[] = {
    {"axis", "{cross_entropy,cross_entropy_backward dloss dlogits} axis={2,-3}" REFUSED_SIZE},
    {"target", LOSSES " target:omit" REFUSED_SIZE},
    {"target", "linear_cross_entropy target:omit lse" REFUSED_SIZE
               " {target_score,dx,dweight,dbias,save,ignore_index=0,N=0}"},
    {"temperature", LOSSES " temperature={0,-1,nan,inf,1e-19}" REFUSED_SIZE},
    {"softcap", LOSSES " softcap={0,-1,nan,1e19,1e-19}" REFUSED_SIZE},
    {"label_smoothing", LOSSES " label_smoothing={-0.1,1.1,nan}" REFUSED_SIZE},
    {"z_loss", LOSSES " z_loss={nan,inf}" REFUSED_SIZE},
    {"divisor", LOSSES " divisor[M]" REFUSED_SIZE},
    {"divisor", LOSSES " divisor reduction={sum,mean_or_nan}" REFUSED_SIZE},
    {"loss", "{cross_entropy,linear_cross_entropy} {f64 loss:bf16,f32 loss:f64}" REFUSED_SIZE},
    {"class_weights", LOSSES " class_weights[K]" REFUSED_SIZE},
    {"loss", "{cross_entropy,linear_cross_entropy} {loss[M],reduction=none loss[]}" REFUSED_SIZE},
    {"dloss", "{cross_entropy_backward dlogits,linear_cross_entropy_backward dx}" REFUSED_SIZE},
    {"lse", "{cross_entropy_backward dlogits,linear_cross_entropy_backward dx} dloss "
            "lse:omit" REFUSED_SIZE},
    {"entropy", "linear_cross_entropy_backward dentropy entropy:omit dx" REFUSED_SIZE},
    {"dlogits", "cross_entropy dlogits:@logits:add" REFUSED_SIZE},
    {"class_offset", "linear_cross_entropy lse V=10 class_offset={-1,5}" REFUSED_SIZE},
    {"loss", "linear_cross_entropy loss V=10 class_offset=2" REFUSED_SIZE},
    {0},
};

const case_lists loss_cases = {.table = table,
                               .large = large,
                               .gradients = gradients,
                               .full_calls = full_calls,
                               .enumerated = enumerated,
                               .bad_calls = bad_calls};

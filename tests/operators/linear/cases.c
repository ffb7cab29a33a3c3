#include "support/family.h"

#define ADAPTER_GRADIENTS " dlora_a dlora_b"
#define ADAPTED "{linear lora_a,linear_backward dx" ADAPTER_GRADIENTS "}"

static const char *const table[] = {
    "linear_softmax bf16 M=75 N={300,9000} K=16 x:t:pad y{,:t} lse {shrink,max_workspace=1300000}",
    "linear" EVERY SIZES " {bias,} x{,:t} weight{,:t} y{,:t}",
    "linear" BOTH " M={129,1,2,3,4,5,7,8,9,16,17,65} N={264,1,7,33} K={72,1,13} bias",
    "linear" BOTH " M={16,1,6} N={130,515} K={1100,257} weight{,:t} bias",
    /* The CPU's methods for a short side: each size of tile, and both sides of each limit. */
    "linear" TUNED " A={70,16,15} {M=4 N=4 K=4,M=3 N=5 K=2,M=9 N=9 K=9,M=1 N=32 K=3} x[AMK]{,:t} "
    "weight[ANK]{,:t,:pad} {,bias activation=gelu,y:t}",
    "linear" TUNED " M={7,3,4,5,6,12,13,17,24,25} N=101 K={147,144} bias",
    "linear f32 M={16,8,20,40,48,49} N=200 K={577,63,64,66,99,100,399,400,575,576} bias",
    "linear {f32,bf16} M=101 N={10,1,4,5,6,7,16,24,25,48,49} K={577,63,64} x{,:odd} bias",
    "linear" TUNED " {M=10 N=1100,M=1100 N=10,M=48 N=100,M=5 N=200} K=4101 {,shrink}",
    "linear f32 M={3,2,6} N=50 K={1025,384,385,1024} bias",
    "linear f32 M=12 N=100 K=70 {x:t,x:step,x[mK],weight[nK],weight:flip,y:t,A=3 weight[ANK]} d0",
    "linear_softmax {f32,bf16} M={9,40} N={96,97,1100} K=400 bias y lse {,shrink}",
    /* Its tiles store plain sums themselves, also after several blocks of the depth. */
    "linear f32 M=200 N={208,207} K={40,1024,1025} x{,:t} {,bias,bias:bf16,bias scale=2,d0 y:@d0}",
    "linear_softmax {f32,bf16} M=200 N={1104,1100} K={40,1025} {,bias:f32,bias scale=2} y lse",
    "linear" TUNED " M=150 N=270 K={520,67} x{,:t} weight{,:t} bias",
    "linear" TUNED " M={20,1,70} N={24,1} K=9000 bias {,activation=relu d0 y:@d0}",
    "linear" BOTH " M=520 N=1100 K=24 bias",
    /* Teams of blocks that split K, with one warp's rows and with several warps' */
    "linear" HALVES " M={3,40,100} N={200,131} K={1544,3000} bias {,activation=silu,d0 y:@d0}",
    "linear bf16 A=2 M=20 N=136 K=2056 x[AMK]{,:t} weight[ANK]{,:t} bias",
    /* The loop on mma.sync: both tiles and every layout, with one K tile and with more than its
     * stages hold; then with more tiles than CTAs. */
    "linear" HALVES " M={97,33} N=131 K={323,32} x{,:t:pad} weight{,:t:pad} activation=relu",
    "linear bf16 A=600 M=3 N=8 K=72 x[AMK] weight[ANK] activation=relu",
    "linear" BOTH SIZES " {x,weight,y}" OUTPUT_LAYOUT " bias",
    "linear" BOTH SIZES " {x[mK],x[Mk],x[mk],weight[nK],weight[Nk]} bias",
    "linear" BOTH " {M=1 N=40 K=24,M=40 N=1 K=24,M=40 N=24 K=1} x:junk weight:junk y:junk{,:t}",
    "linear" TUNED SIZES " bias" BIAS_AXES,
    "linear" EVERY ODD_SIZE " bias scale={0.125,-3,0}",
    "linear" EVERY ODD_SIZE " bias {activation,final_activation}=" ACTIVATION,
    "linear" HALVES EVEN_SIZE " bias activation=" ACTIVATION " y{,:f32}",
    "linear" BOTH SIZES " bias activation={identity,sigmoid} {d0,d0 d0_combine=multiply,}"
    " {d1,d1 d1_combine=multiply,} final_activation={identity,tanh}",
    "linear" BOTH SIZES " d0{[N],[M1],[],:t,:odd,:shift,:f32,:f16} d1:flip d1_combine=multiply",
    "linear" EVERY SIZES " bias activation=silu {product,} {preactivation,preactivation:t:odd,}",
    "linear" BOTH SIZES " bias scale=0.5 activation=gelu d0 d1 final_activation=relu product:f32"
    " preactivation y{,:t}",
    "linear" EVERY SIZES " bias d0{,:pad,:t} d1 y:{@d0,@d1} d0_combine={add,multiply}",
    "linear M={37,2} N=51 K=19 x:{bf16,f16,f32} weight:{bf16,f16,f32} bias:f16 y:{bf16,f16,f32}",
    "linear" BOTH " {M=72 N=40 K=24,M=5 N=11 K=7,M=1 N=11 K=8} bias" BATCHES,
    "linear" BOTH " A=3 B=2" ODD_SIZE " x[ABMK] d0[BMN] y{:gap,:outer,:reverse,:t} bias",
    "linear" EVERY " T=3 H=4 M=40 N=16 K=64 weight[THNK] bias[TH1N] y:outer",
    "linear f32 A=2 B=2" TINY_SIZE " x[A1111111111111MK] weight[B1NK] bias",
    "linear" BOTH " A=70000 M=1 N=2 K=3 x[AMK] weight[ANK]",
    "linear" EVERY " A=2" TINY_SIZE " {K=0,M=0,N=0,A=0,M=0 N=0 K=0} x[AMK] bias d0 activation=tanh"
    " product preactivation",
    "linear" TUNED
    " M=300 N=200 K=100 x{,:odd} weight{,:step} bias activation=gelu d0 y:@d0 shrink",
    "linear" BOTH ODD_SIZE " x:odd bias {own_workspace,deterministic,allow_tf32,threads=1}",

    "linear_backward" EVERY SIZES " {dx,dx:add,} {dweight,dweight:add,} {dbias,dbias:add,}",
    "linear_backward" BOTH SIZES " x{,:t} weight{,:t} dy{,:t} dx{,:t} dweight{,:t} dbias",
    "linear_backward" HALVES SIZES " dx:f32{,:add} dweight:f32{,:add} dbias:f32{,:add}",
    "linear_backward" BOTH " M={130,1,3,16} N={70,1} K={264,1}" GRADIENTS,
    "linear_backward" TUNED " {M=5000 N=24 K=40,M=24 N=5000 K=40,M=270 N=300 K=280}" GRADIENTS,
    "linear_backward" BOTH SIZES " {dy,dx,dweight}" OUTPUT_LAYOUT GRADIENTS,
    "linear_backward" BOTH SIZES " {dy[mn],dy[Mn],dy[mN],x[mK],weight[Nk]}" GRADIENTS,
    "linear_backward" BOTH SIZES
    " {x:omit dx,weight:omit dweight,x:omit weight:omit dbias} bias:omit",
    "linear_backward" BOTH SIZES " bias" BIAS_AXES " dbias{,:add:step}",
    "linear_backward" EVERY ODD_SIZE " scale={0.125,-3,0}" GRADIENTS,
    "linear_backward" EVERY ODD_SIZE " {activation,final_activation}=" ACTIVATION
    " {preactivation,}" GRADIENTS,
    "linear_backward" EVERY ODD_SIZE " x_activation=" ACTIVATION " dx{,:add} dweight",
    "linear_backward" BOTH EVEN_SIZE " x_activation=gelu x_preactivation{,:t,:f32} scale=2 dx",
    "linear_backward" BOTH ODD_SIZE " bias d0 d1 activation={silu,identity}"
    " d0_combine={multiply,add} d1_combine={multiply,add} final_activation={tanh,identity}"
    " {dd0,} {dd1,} {dx dweight dbias,}",
    "linear_backward" BOTH ODD_SIZE " d0{[N],[M1],[],:t} d1 d0_combine={multiply,add} dd0{,:add}"
    " dd1:f32:add dx",
    "linear_backward" ODD_SIZE " x:{bf16,f16,f32} weight:{bf16,f16,f32} dy:{bf16,f32}" GRADIENTS,
    "linear_backward" BOTH " {M=72 N=40 K=24,M=5 N=11 K=7} {,activation=gelu}" BATCHES GRADIENTS,
    "linear_backward" BOTH TINY_SIZE BATCHES " x_activation=silu dx:add dweight:add dbias:add",
    "linear_backward" BOTH " A=3 B=2" TINY_SIZE " x[ABMK] dy{:gap,:outer,:reverse} d0[B1N] dd0"
    " dx{,:gap}" GRADIENTS,
    "linear_backward" EVERY " T=3 H=4 M=40 N=16 K=64 weight[THNK] bias[TH1N] dy:outer" GRADIENTS,
    "linear_backward" EVERY " A=2" TINY_SIZE " {K=0,M=0,N=0,A=0} x[AMK] {,activation=silu}"
    " {dx dweight dbias,dx:add dweight:add dbias:add} d0[N] dd0",
    "linear_backward" BOTH " M=300 N=200 K=40 activation=gelu {,preactivation} dx dweight{,:add}"
    " dbias d0[N] dd0 {shrink,max_workspace=150000}",
    "linear_backward" BOTH ODD_SIZE " activation=silu" GRADIENTS
    " {own_workspace,deterministic,allow_tf32}",

    "linear_softmax" EVERY SIZES " {bias,} {,log} {y,lse,y lse lse_remainder,lse lse_remainder}",
    "linear_softmax" BOTH
    " M={67,1,5} N={256,1,2,3,8,17,64,127,128,129,192,255,257} K=24 bias y lse",
    "linear_softmax" TUNED " M={18,1} N={1000,513,4096,4097} K=16 bias {y lse,y log,lse}",
    "linear_softmax" BOTH " M=2 N={30522,262145} K=8 bias {y lse,y log}",
    "linear_softmax bf16 M=9 N={32640,32641} K=8 bias {y lse,lse}", /* 255 tiles, and 256 */
    "linear_softmax" BOTH " M={20,1} N=40 K=3000 bias y lse",
    /* So few tiles that a GPU takes the softmax apart from the GEMM. */
    "linear_softmax" TUNED " M={23,130} N={1000,129} K=520 {y,bias y lse lse_remainder log,lse}",
    "linear_softmax" BOTH " M=600 N=300 K=16 bias y lse",
    "linear_softmax" BOTH " M=40 N={136,600} K=24 x{,:t} weight{,:t} y lse",
    "linear_softmax" BOTH " M=40 N={136,301} K=24 {y,x,weight}" OUTPUT_LAYOUT " bias y lse",
    "linear_softmax" BOTH ODD_SIZE " y lse{:step,:mirror,:shift} lse_remainder:step",
    "linear_softmax" BOTH " M=40 N={136,301} K=24 bias" BIAS_AXES " y lse",
    "linear_softmax" TUNED " M=20 N={100,700} K=24 bias scale={0.125,-3,0,30} y lse {,log}",
    /* Logits near 200 that were rounded to 16 bits would move the probabilities by 6% or more. */
    "linear_softmax" HALVES " M=20 N={100,700,9000} K=24 bias:f32:{+200,-200} y lse lse_remainder",
    "linear_softmax" TUNED " M=40 N={2,100,700} K=8 bias{[N],[MN]}:mask y lse"
    " {,log,zero_masked_rows,log zero_masked_rows}",
    "linear_softmax M=20 N={51,700} K=19 x:{bf16,f32} weight:{bf16,f16,f32} y:{bf16,f16,f32} lse",
    "linear_softmax" BOTH " {M=72 N=40 K=24,M=5 N=300 K=7} bias" BATCHES " y lse",
    "linear_softmax" EVERY " A=2" TINY_SIZE " {K=0,M=0,N=0,A=0} x[AMK] bias y lse lse_remainder",
    "linear_softmax" TUNED
    " M=150 N=600 K=16 bias {y lse,lse,y:t log} {shrink,max_workspace=150000}",
    "linear_softmax" BOTH " M=20 N=700 K=19 y lse {own_workspace,deterministic,allow_tf32}",

    "linear_softmax_backward" BOTH " M=48 N=40 K=16 weight[nK] log lse dy dlse dx",
    "linear_softmax_backward" EVERY ODD_SIZE " {,log} {y lse,lse,lse lse_remainder}"
    " {dy,dlse,dy dlse}" GRADIENTS,
    "linear_softmax_backward" BOTH EVEN_SIZE
    " bias {y,lse} dy {dx,dx:add,} {dweight,dweight:f32:add,}"
    " {dbias,}",
    "linear_softmax_backward {f32,f64}" ODD_SIZE " log y {dy,dy dlse}" GRADIENTS,
    "linear_softmax_backward f32 M=1 N=19094 K=2 y:f16 lse dlse dweight",
    "linear_softmax_backward" BOTH ODD_SIZE " y dy bias:omit {x:omit dx,weight:omit dweight}",
    "linear_softmax_backward" BOTH " M={9,1} N={1000,1,4097} K=16 {y dy,lse dy,lse dlse}" GRADIENTS,
    "linear_softmax_backward" BOTH ODD_SIZE " {y,dy}" OUTPUT_LAYOUT " y dy dlse:step" GRADIENTS,
    "linear_softmax_backward" BOTH ODD_SIZE " lse dy[mn] dlse[m] x:t weight:t scale=-0.5" GRADIENTS,
    "linear_softmax_backward" BOTH ODD_SIZE " bias" BIAS_AXES " lse dy" GRADIENTS,
    "linear_softmax_backward" HALVES ODD_SIZE
    " bias:f32:+200 lse lse_remainder {dy,dlse}" GRADIENTS,
    "linear_softmax_backward" BOTH " M=40 N={2,100} K=8 bias[MN]:mask zero_masked_rows"
    " {y dy,lse dy,lse dlse,y lse dlse}" GRADIENTS,
    "linear_softmax_backward" BOTH TINY_SIZE BATCHES " {y dy,lse dy dlse}" GRADIENTS,
    "linear_softmax_backward" BOTH " A=2" TINY_SIZE
    " {K=0,M=0,N=0,A=0} x[AMK] {y,lse} dy dlse" GRADIENTS,
    "linear_softmax_backward" BOTH " M=150 N=400 K=16 {y dy,lse dy,lse dlse}" GRADIENTS
    " {shrink,max_workspace=150000,own_workspace}",

    "linear_exp" EVERY SIZES " {bias,} {,lse_per_column} {,lse_remainder}",
    "linear_exp" BOTH " M={130,1,4} N={264,1,33} K={72,1} {,lse_per_column}",
    "linear_exp" BOTH SIZES " x{,:t} weight{,:t} y{,:t} {,lse_per_column}",
    "linear_exp" BOTH SIZES " y" OUTPUT_LAYOUT " lse:step lse_remainder:mirror:shift",
    "linear_exp" BOTH SIZES " bias" BIAS_AXES " scale=-0.5 {,lse_per_column}",
    "linear_exp" TUNED SIZES " {bias[MN]:mask,lse:mask,lse[],lse[1]} {,lse_per_column}",
    "linear_exp" HALVES SIZES " bias:f32:+200 lse:+203 y{,:f32}",
    "linear_exp" BOTH TINY_SIZE BATCHES " {,lse_per_column}",
    "linear_exp" BOTH " A=2 B=3" EVEN_SIZE " x[ABMK] weight[ABNK] bias[1BMN] lse{[BM],[A1M]}",
    "linear_exp" EVERY " A=2" TINY_SIZE " {K=0,M=0,N=0,A=0} x[AMK] bias",
    "linear_exp" BOTH " M=300 N=200 K=40 x:odd {shrink,own_workspace}",

    "linear_exp_backward" EVERY ODD_SIZE
    " {y,,lse_remainder} {,lse_per_column} dgiven_lse" GRADIENTS,
    "linear_exp_backward" BOTH EVEN_SIZE
    " bias {y,} {dx,} {dweight:f32:add,} {dbias,} {dgiven_lse,dgiven_lse:add,}",
    "linear_exp_backward" BOTH ODD_SIZE
    " y lse:omit bias:omit {x:omit dx,weight:omit dweight,dgiven_lse}",
    "linear_exp_backward" BOTH ODD_SIZE " {y,} {dy[mn],dy:t,x:t weight:odd,lse[],lse:mask,"
    "bias[MN]:mask,scale=-0.5} dgiven_lse" GRADIENTS,
    "linear_exp_backward" BOTH TINY_SIZE BATCHES " {,lse_per_column} dgiven_lse" GRADIENTS,
    "linear_exp_backward" BOTH " A=2" TINY_SIZE
    " {K=0,M=0,N=0,A=0} x[AMK] {y,} dgiven_lse" GRADIENTS,
    "linear_exp_backward" BOTH " M=300 N=200 K=16 {,lse_per_column} dgiven_lse" GRADIENTS
    " {shrink,max_workspace=150000}",

    /* Adapters */
    ADAPTED EVERY SIZES " R={16,1,5,64,72} {,lora_scale=0.3 lora_dropout=0.25}",
    ADAPTED HALVES SIZES
    " R=8 lora_a:f32 lora_b:f32 lora_scale=2 {,bias scale=-0.5,activation=gelu d0}",
    ADAPTED BOTH EVEN_SIZE " R=16 {x,weight,lora_a,lora_b}{:t,:odd,:shift,:mirror}",
    ADAPTED BOTH " A=2 B=3" TINY_SIZE " R=4 x{[AMK],[ABMK]:gap,[AMK]:outer} lora_dropout={0,0.5,1}",
    ADAPTED BOTH " M={1,6,300} N=200 K={40,1100} R=16 {,shrink}",
    ADAPTED BOTH TINY_SIZE " R=4 {M=0,N=0,K=0}",
    "linear" BOTH SIZES " R=16 lora_a bias activation=silu product preactivation {,d0 y:@d0}",
    "linear_backward" BOTH SIZES " R=16 lora_a {,activation=silu,activation=silu preactivation}"
    " {dx:add,dlora_a:f32:add,dlora_b:f32:add,dlora_a:t dlora_b:t," GRADIENTS ADAPTER_GRADIENTS "}",
    NULL,
};

static const char *const large[] = {
    "linear bf16 M=2950 N={3000,3001} K=72 bias {,activation=gelu d0}",
    "linear f16 M=2950 N=3000 K=72 {x:t weight:t,bias y:f32}",
    "linear" BOTH " M=40000 N={130,128} K=40 bias",
    "linear bf16 M=130 N=40000 K=40 bias{[N],[M1]} weight{,:t}",
    "linear" HALVES " M=1100 N=1160 K=456 x{,:t} weight{,:t} bias",
    "linear bf16 M={1400,1536} N={1536,2304} K=128 bias",
    /* One wave with a long K, which Hopper leaves to cuBLASLt if that has the epilogue */
    "linear" HALVES " M=1336 N=1024 K=1096 {,bias,bias:f32,d0,d0 y:@d0,activation=relu,y:odd}",
    "linear bf16 M=2100 N=2056 K=64 bias activation=silu d0 d1 d1_combine=multiply preactivation "
    "y:@d0",
    "linear" HALVES " M={130,16} N={260,257} K=16392 x{,:t} bias activation=relu",
    "linear" HALVES " M={1900,2000} N={1500,2041} K=4104 y:f32 {,d0:f32}",
    "linear {bf16 N=3000 d0:f32,f16 N=3001} M=1000 K=4104 y:f32",
    "linear f32 M=3 N={3072,3073} K=2048 bias",
    "linear bf16 M={16,1,64} N=12296 K=520 bias",
    /* Tiles of many widths, last tiles that are nearly empty, and teams of wide tiles */
    "linear" HALVES " M=9 N={2168,4280,6392,8504,10616,12728} K=1096 bias {,activation=relu}",
    "linear bf16 M=1409 N={872,1048,1224,1400,1576,1752,1928,2104,2280,2456,2632,2808} K=200 bias"
    " {,activation=gelu,d0 y:@d0}",
    "linear f16 M=1409 N={1047,1752} K=200 bias y{,:pad,:odd} {,activation=silu}",
    "linear" HALVES " M=163 N=16000 K=328 bias {,d0}",
    "linear" HALVES " M=4400 N={840,928,1016} K=328 bias {,d0,d0:shift}",
    "linear" HALVES " M=330 N={11312,11664,12720} K=328 bias {,d0:pad}",
    "linear" HALVES " M=1409 N={872,1401} K=200 bias activation=gelu preactivation{,:odd}",
    "linear bf16 {M=2800 K=1096 d0:f32,M=5600 K=904 activation=gelu_tanh preactivation} N=3064 "
    "bias",
    "linear bf16 {M=2048 N=2040 K=4104,A=5 M=300 N=264 K=72 x[AMK] weight[ANK]} d0",
    "linear" HALVES " M=100 N={1104,1632,2160,3216,6384} K=1096 bias {,activation=relu,d0}",
    "linear bf16 A=37 M=300 N={264,263} K=72 x[AMK] weight{[ANK],[NK]} bias[A1N]",
    "linear_backward" HALVES " M=2950 N={776,777} K=264" GRADIENTS,
    "linear_backward" BOTH " M=40000 N=130 K=72 dx dweight:f32:add dbias",
    "linear_backward bf16 M=300 N=20001 K=72" GRADIENTS,
    /* A GPU makes dt and dlora_b in one pass */
    "linear_backward" HALVES " {M=7001 N=1208 R=16,M=130 N=70008 R=8} K=16 lora_scale=2 dx dlora_a "
    "{dlora_b,lora_b:f32:t dlora_b:f32:add}",
    "linear_backward bf16 M=2950 N=1000 K=136 activation=gelu {preactivation,} "
    "x_activation=silu" GRADIENTS,
    "linear_backward bf16 A=37 M=300 N=136 K=72 x[AMK] weight{[ANK],[NK]}" GRADIENTS,
    "linear_softmax bf16 M=40000 N={128,130,63} K=40 bias y lse",
    "linear_softmax f16 M=20000 N=256 K=40 bias y log",
    "linear_softmax bf16 M=9000 N={1000,257} K=72 bias {y lse,y log,lse}",
    "linear_softmax" HALVES " M=1900 N={4096,3001} K=40 bias y lse lse_remainder",
    "linear_softmax bf16 M=650 N={2048,2049,8192,8200} K=24 bias:mask y lse",
    "linear_softmax bf16 M=260 N=30522 K=72 bias {y lse,y log,lse}",
    "linear_softmax" HALVES " M={163,190} N={16000,30522} K=328 bias {y lse,y log}",
    "linear_softmax" HALVES " M=17 N={262145,262144} K=16 bias y lse",
    "linear_softmax bf16 A=19 M=300 N={200,1000} K=40 x[AMK] weight[ANK] bias[A1N] y lse",
    "linear_softmax f32 M=1900 N=3001 K=40 bias y lse",
    "linear_softmax_backward bf16 M=1100 N=3001 K=40 {y dy,lse dy dlse,lse dlse}" GRADIENTS,
    "linear_exp bf16 A=5 M=1100 N={1160,1161} K=64 x[AMK] weight[ANK] {,lse_per_column bias[MN]}",
    "linear_exp" HALVES " M=1400 N={2104,2101} K=64 {,lse_per_column bias}",
    "linear_exp_backward bf16 A=3 M=1100 N=776 K=64 x[AMK] weight[ANK] {y,} dgiven_lse" GRADIENTS,
    ADAPTED " bf16 M=1100 N={1160,1001} K=136 R={16,64} lora_a:f32 lora_b:f32 {,lora_dropout=0.1}",
    NULL,
};

static const char *const gradients[] = {
    "linear_backward" DIFFERENCE_SIZE GRADIENTS " {activation,final_activation}="
    "{identity,sigmoid,tanh,relu,silu,hardswish,relu_squared,gelu,gelu_tanh}",
    "linear_backward" DIFFERENCE_SIZE GRADIENTS
    " activation=silu final_activation=tanh d0[M1] dd0 dd1"
    " d0_combine={add,multiply} d1_combine={add,multiply} {,preactivation x[A1MK] weight[BNK]}",
    "linear_softmax_backward" DIFFERENCE_SIZE GRADIENTS
    " {,log} {y dy,y dy dlse,lse dy,lse dlse,lse dy dlse} x[AMK]",
    "linear_exp_backward" DIFFERENCE_SIZE GRADIENTS
    " dgiven_lse {,y} {,lse_per_column} {,weight[ANK] lse[1]}",
    "linear_backward" DIFFERENCE_SIZE GRADIENTS ADAPTER_GRADIENTS
    " R=2 {,activation=gelu x[AMK] lora_scale=0.3 lora_dropout=0.4}",
    NULL,
};

static const char *const full_calls[] = {
    "linear bias d0 d1 product preactivation" REFUSED_SIZE,
    "linear_backward preactivation activation=silu x_activation=relu dx dweight dbias dd0 "
    "dd1" REFUSED_SIZE,
    "linear_softmax bias y lse lse_remainder" REFUSED_SIZE,
    "linear_softmax_backward y lse lse_remainder dy dlse dx dweight dbias" REFUSED_SIZE,
    "linear_exp bias lse_remainder" REFUSED_SIZE,
    "linear_exp_backward y lse_remainder dx dweight dbias dgiven_lse" REFUSED_SIZE,
    ADAPTED " R=3 lora_dropout=0.5" REFUSED_SIZE,
    NULL,
};

static const char *const enumerated[] = {
    "{linear d0 d1,linear_backward d0 d1 x_preactivation dx}" REFUSED_SIZE,
    NULL,
};

static const bad_call bad_calls[] = {
    {"x", "{linear,linear_softmax y,linear_exp,linear_backward dweight,"
          "linear_backward activation=gelu dx,linear_softmax_backward lse dy dx,"
          "linear_softmax_backward y lse dlse dx,linear_exp_backward dx} x:omit" REFUSED_SIZE},
    {"weight", "{linear,linear_softmax y,linear_exp,linear_backward dx} weight:omit" REFUSED_SIZE},
    {"y",
     "{linear y:omit,linear_exp y:omit,linear_softmax,linear_softmax_backward dy dx}" REFUSED_SIZE},
    {"dy", "{linear_backward,linear_exp_backward,linear_softmax_backward y}"
           " dy:omit dx" REFUSED_SIZE},
    {"lse", "{linear_exp lse:omit,linear_exp_backward lse:omit dx,linear_softmax y lse_remainder,"
            "linear_softmax_backward bf16 log y dy dx,"
            "linear_softmax_backward y dlse dx}" REFUSED_SIZE},
    {"x_preactivation", "linear_backward x_activation=gelu x_preactivation:omit dx" REFUSED_SIZE},
    {"d0", "linear_backward d0:omit d0_combine=multiply dd0" REFUSED_SIZE},
    {"scale", "{linear,linear_backward dx,linear_softmax y,linear_softmax_backward y dy dx,"
              "linear_exp,linear_exp_backward dx} scale={nan,inf,-1e19}" REFUSED_SIZE},
    {"weight", "linear {weight:f64,f64 weight:f32,A=2 B=3 x[AMK] weight[BNK]}" REFUSED_SIZE},
    {"bias", "linear A=2 {bias[M],bias[AMN],bias:f64}" REFUSED_SIZE},
    {"y", "linear A=2 {y[NM],y[N],y[1N],y[AMN],x[AMK] y[MN]}" REFUSED_SIZE},
    {"y", "{linear y:@x,linear y:@weight,linear bias[MN] y:@bias,linear_softmax y:@x,"
          "linear_exp y:@x} M=8 N=8 K=8"},
    {"preactivation", "linear {preactivation:@y,d0 preactivation:@d0}" REFUSED_SIZE},
    {"dx", "{linear_backward dx:@dy,linear_backward dweight dx:@x}"
           " M=8 N=8 K=8"},
    {"threads", "linear threads=-1" REFUSED_SIZE},
    {"lora_a", ADAPTED " R=3 lora_a{ R=0,:omit,[K],[RN],[ARK],:f64}" REFUSED_SIZE},
    {"lora_b", ADAPTED " R=3 lora_b{:omit,[RN],[NM],[MR]}" REFUSED_SIZE},
    {"weight", ADAPTED " R=3 A=2 weight[ANK]" REFUSED_SIZE},
    {"x_activation", "linear_backward dx lora_a R=3 x_activation=relu" REFUSED_SIZE},
    {"lora_scale", ADAPTED " R=3 lora_scale={nan,inf}" REFUSED_SIZE},
    {"lora_dropout", ADAPTED " R=3 lora_dropout={-0.1,1.1,nan}" REFUSED_SIZE},
    {"dropout_state", ADAPTED " R=3 lora_dropout=0.5 dropout_state:omit" REFUSED_SIZE},
    {0},
};

const case_lists linear_cases = {.table = table,
                                 .large = large,
                                 .gradients = gradients,
                                 .full_calls = full_calls,
                                 .enumerated = enumerated,
                                 .bad_calls = bad_calls};

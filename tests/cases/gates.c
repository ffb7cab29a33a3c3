#include "cases.h"

#define BROADCASTS " {gate[N],gate[M1],gate[],gate[mn],value[N] gate[MN],value[M1] gate[A1N]}"
#define HALVED "{glu,glu_backward dgate:^dvalue} gate:^value activation=silu"
#define LAYER "{linear_glu,gated_mlp}"
#define LAYER_BACKWARD "{linear_glu_backward,gated_mlp_backward}"
#define LAYER_GRADIENTS " dx dgate_weight dvalue_weight dgate_bias dvalue_bias"
/* Apart, as halves of one tensor, transposed, and laid out differently from each other. */
#define WEIGHTS                                                                                    \
    " {,gate_weight:^0value_weight,value_weight:t gate_weight:t,value_weight:t "                   \
    "gate_weight:^0value_weight,gate_weight:t,gate_weight:pad}"

const char *const gate_cases[] = {
    "glu" EVERY
    " {M=9 N=136,M=37 N=51} activation={identity,gelu,sigmoid,tanh,relu,silu,hardswish,gelu_tanh}",
    "glu M=9 N={136,51} activation=silu {bf16,f16,f32,f64} y:{bf16,f16,f32,f64} "
    "{,gate:^value,gate:f32}",
    "glu" BOTH " M={9,1,700} N={1152,1,3,8,4099} activation=sigmoid {,gate:^value}",
    "glu" BOTH
    " A=2 B=3 M=4 N={16,5} value[ABMN]{,:last,:t} gate:^{0,1,2,3}value y{,:last} activation=gelu",
    "glu" BOTH " A=2 B=3 value[ABA1A1BA1AB1A1AB] gate:^{0,6,}value activation=sigmoid",
    "glu" BOTH " M=9 N=136 {value,gate,y}" OUTPUT_LAYOUT " activation=silu",
    "glu" BOTH " A=2 M=9 N=136" BROADCASTS " activation=silu",
    "glu" EVERY " M=9 N={136,51} {,gate:^value} y:{@value,@gate} activation=silu",
    "glu" EVERY " {M=0 N=5,M=5 N=0,value[]} activation=silu",

    /* Rows that are not whole vectors, in tiles that are full or not and that span rows or not. */
    HALVED TUNED " M=1100 N={1,2,3,4,6}",
    HALVED BOTH " M={150,15,16} N={17,9,12,13,24,25,33}",
    "{glu y:@value,glu y:pad,glu_backward dvalue:@dy dgate:add}" BOTH
    " M=300 N={5,3,17} gate{,:pad,:t,[N]}",
    HALVED TUNED " M=3 N={2047,2049,2050,4100}",
    HALVED TUNED " A=2 M={9,50} N={50,51} value[AMN]:gap",
    "{glu y:@value,glu_backward dvalue:@gate dgate:@dy}" TUNED
    " M=90 N={50,51} value{:odd,:flip,:shift} activation=gelu",

    "glu_backward" EVERY " M=9 N={136,51} activation=" ACTIVATION " dvalue dgate",
    "glu_backward" BOTH
    " M=9 N=136 activation={silu,identity} {,dy[mn]} {dvalue,dvalue:add,} {dgate,dgate:add,}",
    "glu_backward M=9 N=136 activation=silu {bf16,f16,f32,f64} dy:{bf16,f16,f32,f64} gate:^value "
    "dgate:^dvalue",
    "glu_backward" BOTH
    " M={9,1,700} N={1152,1,3,4099} activation=sigmoid gate:^value dgate:^dvalue",
    "glu_backward" BOTH " A=2 M=4 N={16,5} value[AMN] {gate:^0value dgate:^0dvalue,gate:^1value "
    "dgate:^1dvalue} activation=gelu",
    "glu_backward" BOTH " M=9 N=136 {value,dy,dgate}" OUTPUT_LAYOUT " dvalue dgate activation=silu",
    "glu_backward" BOTH " A=2 M=9 N=136" BROADCASTS
    " activation=silu dvalue dgate{,:f32:add} {,shrink}",
    "glu_backward" BOTH " M=9 N={136,51} {,gate:^value} activation=silu {dvalue:@value "
    "dgate:@gate,dvalue:@gate dgate:@value,dvalue:@dy dgate,dvalue dgate:@dy}",
    "glu_backward" BOTH " {M=0 N=5,M=5 N=0} gate[N] activation=silu dvalue dgate",

    LAYER EVERY SIZES
    " P=40 activation=silu {gate_bias value_bias,gate_bias,value_bias,} {gate value,}",
    LAYER BOTH EVEN_SIZE " P=40 activation={identity,gelu,sigmoid,tanh,relu,hardswish,gelu_tanh}",
    LAYER BOTH
    " M={130,1,5} N={264,1,33,64,129} K={72,1} P=24 activation=silu gate_bias value_bias",
    LAYER TUNED SIZES " P=40 activation=silu x{,:t}" WEIGHTS,
    LAYER BOTH EVEN_SIZE " P=40 activation=silu {x,value_weight,y,gate}" OUTPUT_LAYOUT
                         " gate value",
    LAYER BOTH SIZES
    " P=40 activation=gelu gate:^value {,gate_bias:^value_bias,gate_bias:f32:step}",
    LAYER " M=20 N=51 K=19 P=9 activation=silu {bf16,f32} "
          "{x:f16,gate_weight:f16,y:f16,y:f32,gate:f32 value:f32}",
    LAYER BOTH " A=2 B=3" ODD_SIZE
               " P=9 activation=silu x{[AMK],[ABMK]:gap,[AMK]:outer} gate value",
    LAYER BOTH " M={20,1} N=24 K=5000 P=8 activation=silu",
    LAYER BOTH TINY_SIZE " P=3 {M=0,N=0,K=0,P=0} activation=silu gate_bias value_bias gate value",
    LAYER BOTH " M=300 N=200 K=40 P=40 activation=silu {shrink,own_workspace}",
    "gated_mlp" BOTH SIZES " P={136,1,51} activation=silu down_weight{,:t,:odd} {down_bias,}",

    LAYER_BACKWARD EVERY SIZES " P=40 activation=silu {gate value,}" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH ODD_SIZE " P=9 activation=" ACTIVATION " gate value" LAYER_GRADIENTS,
    LAYER_BACKWARD " bf16" EVEN_SIZE
                   " P=40 activation=silu gate value {dx,dx:add,} {dgate_weight,} "
                   "{dvalue_weight:f32:add,} {dgate_bias dvalue_bias:add,}",
    LAYER_BACKWARD BOTH " M={130,1} N={264,1,33} K={72,1} P=24 activation=silu" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH SIZES
    " P=40 activation=silu" WEIGHTS
    " {dgate_weight:^0dvalue_weight gate:^value,dgate_weight:t}" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH EVEN_SIZE " P=40 activation=silu {dy,dx}" OUTPUT_LAYOUT
                                  " gate value" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH
    " A=2 B=3" TINY_SIZE
    " P=9 activation=silu {x[AMK],x[ABMK]:gap,dy[mN] P=11} {gate value,}" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH TINY_SIZE
    " P=3 {M=0,N=0,K=0,P=0} activation=silu {gate value,}" LAYER_GRADIENTS,
    LAYER_BACKWARD BOTH
    " M=300 N=200 K=24 P=24 activation=silu {gate value,} {shrink,own_workspace}" LAYER_GRADIENTS,
    "gated_mlp_backward" BOTH SIZES
    " P={72,51} activation=silu {gate value,} down_weight{,:t} {ddown_weight,ddown_weight:f32:add "
    "dx,ddown_bias,ddown_weight ddown_bias:add dx dgate_weight shrink}",
    "gated_mlp_backward" BOTH TINY_SIZE
    " P=3 {M=0,N=0,K=0,A=2 x[AMK]:gap,f64} activation=silu ddown_weight ddown_bias",
    NULL,
};

const char *const large_gate_cases[] = {
    "glu" BOTH " M=600 N={7168,7001} activation=silu gate:^value",
    "glu_backward bf16 M=600 N={7168,7001} activation=silu gate:^value dgate:^dvalue",
    "linear_glu bf16 M=1900 N={1544,1501} K=72 activation=silu {,gate_bias value_bias gate value}",
    "linear_glu f16 M=1100 N=1160 K=264 activation=gelu" WEIGHTS,
    "gated_mlp bf16 M=1900 N=1160 K=136 P=136 activation=silu gate value",
    "gated_mlp_backward" HALVES
    " M={1900,40} N={64,1152} K={72,520} P=72 activation=silu gate value dx{,:add}",
    "linear_glu_backward bf16 M=300 N=192 K=136 activation=gelu dx{,:f32}" WEIGHTS,
    "gated_mlp_backward bf16 M=1900 N={1160,1001} K=72 P=72 activation=silu {gate value,} "
    "ddown_weight" LAYER_GRADIENTS,
    NULL,
};

/* Parts of patterns that several families use. See notation.h. */
#ifndef TESTS_PATTERNS_H
#define TESTS_PATTERNS_H

#define EVERY " {bf16,f16,f32,f64}"
#define TUNED " {bf16,f16,f32}"
#define BOTH " {bf16,f32}"
#define HALVES " {bf16,f16}"
#define ACTIVATION "{gelu,sigmoid,tanh,relu,silu,hardswish,relu_squared,gelu_tanh}"
#define ODD_SIZE " M=37 N=51 K=19"
#define EVEN_SIZE " M=72 N=136 K=80" /* rows of whole 16-byte units, and more than one tile */
#define TINY_SIZE " M=5 N=11 K=7"
#define REFUSED_SIZE " M=4 N=6 K=8"
#define DIFFERENCE_SIZE " f64 A=2 B=3 M=3 N=5 K=4 scale=0.7"
#define SIZES " {M=72 N=136 K=80,M=37 N=51 K=19}"
#define OUTPUT_LAYOUT "{:t,:pad,:odd,:step,:shift,:flip,:mirror,:t:pad,:t:odd:shift}"
/* Alternatives for `choose`: the factors and the bias of logits, as training leaves them. */
#define TRAINED_LOGITS                                                                             \
    " x:outliers| x:outliers weight:outliers| x:common weight:common| weight:common|"              \
    " bias:+100| bias:*3:peaked| x:*6"
#define PACKED " query_starts key_starts"
#define GRADIENTS " dx dweight dbias"
#define BIAS_AXES "{[N],[M1],[MN],[1N],[],[mn],[MN]:t,[N]:step,[N]:mirror,[N]:shift,[N]:f32}"

/* Leading axes: shared, on one side, crossed, and in layouts that fold into no single axis. */
#define BATCHES                                                                                    \
    " A=2 B=3 {x[AMK] weight[ANK],x[AMK],weight[ANK],x[ABMK],x[ABMK] weight[ABNK],"                \
    "x[A1MK] weight[BNK],x[ABMK] weight[A1NK],x[AMK]:gap,x[AMK]:outer,x[aMK] weight[ANK],"         \
    "x[ABMK]:gap weight[ABNK]:gap:t,x[AMK]:reverse weight[ANK],x[AMK] bias[A1N],"                  \
    "x[ABMK] bias[B1N],x[ABMK] weight[BNK] bias[A1MN],x[111MK]:junk weight[1NK]:junk}"

#endif

/* The table of cases that every target runs against the reference. See support/notation.h. */
#ifndef TESTS_CASES_H
#define TESTS_CASES_H

#include <stddef.h>

/* Lists of patterns that end in null. The large ones are sized for a GPU of 132 multiprocessors and
 * tiles of up to 128 by 256: several tiles for each block, ragged edges, odd counts of tiles, long
 * sums over few tiles, and rows of many tiles. */
extern const char *const linear_cases[], *const large_linear_cases[];
extern const char *const softmax_cases[], *const large_softmax_cases[];
extern const char *const gate_cases[], *const large_gate_cases[];
extern const char *const loss_cases[], *const large_loss_cases[];

#define EVERY " {bf16,f16,f32,f64}"
#define TUNED " {bf16,f16,f32}"
#define BOTH " {bf16,f32}"
#define HALVES " {bf16,f16}"
#define ACTIVATION "{gelu,sigmoid,tanh,relu,silu,hardswish,gelu_tanh}"
#define ODD_SIZE " M=37 N=51 K=19"
#define EVEN_SIZE " M=72 N=136 K=80" /* rows of whole 16-byte units, and more than one tile */
#define TINY_SIZE " M=5 N=11 K=7"
#define SIZES " {M=72 N=136 K=80,M=37 N=51 K=19}"
#define OUTPUT_LAYOUT "{:t,:pad,:odd,:step,:shift,:flip,:mirror,:t:pad,:t:odd:shift}"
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

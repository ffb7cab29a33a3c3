/* ef_softmax and its backward. */
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

static bool lse_is_given(const trial *t) { return option(t, "lse_is_given").given; }

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[X].present = true;
    operands[LSE].present |= lse_is_given(t);
    operands[Y].output = !is_backward(t);
    operands[LSE].output = operands[LSE_REMAINDER].output = !is_backward(t) && !lse_is_given(t);
    default_axes(t, X, "MN");
    default_amplitude(t, X, 4);
    widen_space(t, operands[X].axes, 0);
    choose_row_axis(t);
}

static void fill(const trial *t, arguments *args) {
    if (!is_backward(t))
        set_arguments(args,
                      EF_ARGS(ef_softmax_args, .x = view_of(t, X), .bias = view_of(t, BIAS),
                              .mask = view_of(t, MASK), .y = view_of(t, Y), .lse = view_of(t, LSE),
                              .lse_remainder = view_of(t, LSE_REMAINDER),
                              .axis = integer_option(t, "axis"), .scale = t->scale, .log = t->log,
                              .zero_masked_rows = t->zero_masked_rows,
                              .lse_is_given = lse_is_given(t)));
    else
        set_arguments(
            args, EF_ARGS(ef_softmax_backward_args, .x = view_of(t, X), .bias = view_of(t, BIAS),
                          .mask = view_of(t, MASK), .y = view_of(t, Y), .lse = view_of(t, LSE),
                          .lse_remainder = view_of(t, LSE_REMAINDER), .dy = view_of(t, DY),
                          .dlse = view_of(t, DLSE), .dx = gradient_of(t, DX),
                          .dbias = gradient_of(t, DBIAS), .dgiven_lse = gradient_of(t, DGIVEN_LSE),
                          .axis = integer_option(t, "axis"), .scale = t->scale, .log = t->log,
                          .lse_is_given = lse_is_given(t)));
}

static void scale_row(const row_view *row) {
    for (int64_t j = 0; row->t->scale.given && j < row->t->n; j++)
        row->z[j] = multiply(row->u, row->z[j], exact(row->t->scale.value));
}

static void replace_masked(const row_view *row, double value) {
    for (int64_t j = 0; has(row->t, MASK) && j < row->t->n; j++)
        if (get(row->lines[MASK], j).value == 0) row->z[j] = exact(value);
}

static void scores_row(const row_view *row) {
    scale_row(row);
    for (int64_t j = 0; has(row->t, BIAS) && j < row->t->n; j++)
        row->z[j] = add(row->u, row->z[j], get(row->lines[BIAS], j));
    replace_masked(row, -INFINITY);
}

static void forward_row(const row_view *row) {
    scores_row(row);
    if (lse_is_given(row->t))
        exp_row(row);
    else
        softmax_row(row);
}

static void backward_row(const row_view *row) {
    const bool reads_y = !is_passed(row->t, X) || !is_passed(row->t, LSE);
    scores_row(row);
    if (lse_is_given(row->t))
        exp_backward_row(row, reads_y);
    else
        softmax_backward_row(row, reads_y);
}

static void mask_gradient_row(const row_view *row) { replace_masked(row, 0); }

static void forward(trial *t) {
    const matrix z = read_matrix(t, X, t->m, t->n);
    for_each_row(t, z, forward_row, NULL);
    free(z.elements);
}

static void backward(const trial *t) {
    const matrix dz = read_matrix(t, X, t->m, t->n);
    for_each_row(t, dz, backward_row, NULL);
    /* The lse is subtracted after the mask, so a masked logarithm still passes it a gradient. */
    expect_negated_gradient(t, DGIVEN_LSE, dz);
    for_each_row(t, dz, mask_gradient_row, NULL);
    expect_gradient(t, DBIAS, dz);
    for_each_row(t, dz, scale_row, NULL);
    expect_gradient(t, DX, dz);
    free(dz.elements);
}

static void compute_expected(trial *t) {
    if (is_backward(t))
        backward(t);
    else
        forward(t);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

#define BOTH_WAYS "softmax{ y lse,_backward y dy dx}"
#define MIXED_WAYS "softmax{ y,_backward dy dx} lse"
#define AXES " A=2 {M=9 N=136,M=37 N=51} x[AMN] axis={-1,1}"

static const char *const table[] = {
    "softmax" EVERY " M=9 N={130,1,2,7,32,33,1000} {,log} {y,lse,y lse lse_remainder}",
    "softmax" BOTH " M=2 N={4096,1023,1025,2049,4097,8192,8193,16385,32769,65537,262145} y lse",
    "softmax" BOTH " M=70000 N=3 y lse",
    "softmax{ y,_backward dy dx}" BOTH " M=9 N={16,72,520,768} lse {,scale=2 bias mask}",
    "softmax M=9 N={136,51} x:{bf16,f16,f32,f64} y:{bf16,f16,f32,f64} lse {,log}",
    "softmax" BOTH " M=9 N={136,2100} {x,y}" OUTPUT_LAYOUT " y lse:step",
    "softmax" BOTH
    " A=2 B=3 M=5 N=40 x{[N],[mN],[Mn],[AMN]:outer,[ABMN]:gap,[aBMN],[1M1N]:junk} y lse",
    "softmax" EVERY " M=9 N={136,51,9000} x{,:odd,:t} y:@x {lse,log}",
    "softmax" TUNED " M=9 N={51,5000} x:{+1000,-1000,*200} y lse lse_remainder {,log}",
    "softmax" EVERY " M=40 N={2,100} x:mask y lse lse_remainder {,log} {,zero_masked_rows}",
    "softmax" EVERY " {M=0 N=5,M=5 N=0,M=0 N=0} y lse lse_remainder",

    "softmax_backward" EVERY " M=9 N={136,51} {,log} {x:omit y,y,lse,lse lse_remainder y}"
    " {dy,dlse,dy dlse} dx",
    "softmax_backward" BOTH " M=3 N={4096,1,2,33,1025,8193,70001} {y,lse} dy dx{,:add}",
    "softmax_backward M=9 N=51 x:{bf16,f64} dy:{bf16,f16,f32} dx:{bf16,f32,f64}{,:add} lse",
    "softmax_backward" BOTH " M=9 N=136 {x,dy,dx}" OUTPUT_LAYOUT " lse:step dy dlse:mirror dx",
    "softmax_backward" BOTH " A=2 B=3 M=5 N=40 x[ABMN]:gap lse dy{[abmn],:outer} dlse[abm] dx",
    "softmax_backward" BOTH " M=9 N={136,9000} {lse dx:@x,y dx:@y,y dx:@dy,lse dx:@dy} dy {,log}",
    "softmax_backward" BOTH " M=40 N={2,100} x:mask zero_masked_rows {y,lse} {dy,dlse} dx {,log}",
    "softmax_backward" BOTH " M=9 N=51 x:+1000 lse lse_remainder dy dx",
    "softmax_backward" BOTH " {M=0 N=5,M=5 N=0} {y,lse} dy dlse dx",

    /* Any axis: short, ordinary and long rows by narrow and wide inner extents. */
    "softmax" BOTH " A=3 N={21,1,2,16,260} M={64,2,3,4,8,17,520} x[ANM] axis=1 {y lse,y log}",
    "softmax" BOTH " N={5000,70001} M={3,8} x[NM] axis=0 y lse lse_remainder",
    "softmax" BOTH " N={1100,2049} M={136,67} x[NM] axis=0 {y lse,y log,lse}",
    "softmax" EVERY
    " A=2 B=3 M=5 N=40 x[ABMN] axis={0,1,2,3,-4,-2} {y,lse,y log lse lse_remainder}",
    "softmax" BOTH " M=3000 N={1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16} y lse",
    "softmax" BOTH " M={300,63,64} N={17,4,5,6,8,10,11,16,20,21} {y lse,y log bias mask}",
    "softmax" BOTH " N=1048577 {x[N],x[N1] axis=0,x[N]:shift} y lse",
    "softmax" BOTH " A=2 N=40 M=72 x[ANM] axis=1 {x,y}" OUTPUT_LAYOUT " y lse{,:t}",
    "softmax" BOTH " A=2 B=3 N=21 M=40 x[ANBM] axis=1 x{:last,:outer,:gap} y{:last,:outer,} lse",
    "softmax" BOTH " A=2 B=3 N=5 x[ABA1A1NA1AB1A1A1]{,:gap,:t} axis={6,0,15} y lse",
    "softmax N=40 M={72,3} x[NM]:{bf16,f16,f32,f64} y:{bf16,f16,f32,f64} axis=0 lse",
    "softmax" BOTH " A=2 N={40,3000} M={72,4} x[ANM]{,:odd} axis=1 y:@x {lse,log}",
    "softmax" BOTH " N={2,100} M=40 x[NM]:mask axis=0 y lse {,log} {,zero_masked_rows}",
    "softmax" BOTH " {M=0 N=5,M=5 N=0} x[NM] axis=0 y lse lse_remainder bias mask",

    /* Batches of small matrices, which the CPU gathers, on both sides of its limits. */
    "softmax{ y lse,_backward y dy dx}" BOTH
    " A=147 N={3,1,16,21,33} M={2,3,7,8,9,16,17,42,43} x[ANM] axis=1",
    "softmax" BOTH " A=70 N=5 M={3,9} x[ANM] axis=1 {x:odd,x:t,y:step,y:@x,bias[N1] mask,bias "
    "mask[AN1],lse_is_given,log} y lse lse_remainder",
    "softmax_backward" BOTH " A=70 N=5 M={3,9} x[ANM] axis=1 lse dy {dx:add dlse,dx:@dy,mask "
    "dx,bias dbias dx,lse_is_given dgiven_lse:add}",
    "softmax{ y lse,_backward y dy dx}" BOTH " A=40 M={2,5} N={3,19,48,49} x[AMN]:gap",
    /* Rows whose exponentials wait in cache. */
    "softmax" TUNED " M=4 N={4097,6144,10001} x{,:mask,:*200,:step} y{,:@x} lse",

    /* Scale, bias, mask and a given lse, along and across the rows of memory. */
    "softmax" EVERY AXES " {scale=0.125,scale=-2,scale=0,} {bias,} {mask,} y lse",
    "softmax" BOTH AXES " {bias,mask}{[N],[M1],[A1N],[A11],[],[amn],:t,:odd,:shift,:mirror} y lse",
    "softmax" BOTH AXES " bias:{f16,f32,f64,mask} scale=3 y lse lse_remainder {,log}",
    "softmax" BOTH AXES " mask{,:-0.95,:-2} {y,y log,y zero_masked_rows,} lse",
    "softmax" BOTH " {M=3 N=9000,M=700 N=5,M=9000 N=8 axis=0} scale=0.5 bias mask y{,:@x} lse",
    "softmax" EVERY AXES " lse_is_given y{,:@x} {,log} {,lse_remainder,scale=0.5 bias mask}",
    "softmax" BOTH AXES " lse_is_given y lse{:mask,:step,:t}",

    "softmax_backward" BOTH " A=3 N={21,1,2,260} M={64,2,3,8,17} x[ANM] axis=1 {y,lse} dy dx",
    "softmax_backward" BOTH
    " {N=5000 M=3,N=1100 M=136,N=70001 M=2} x[NM] axis=0 {y,lse} dy dlse dx",
    "softmax_backward" BOTH " M=3000 N={1,2,3,5,8,16} {y,lse} dy dx",
    "softmax_backward" BOTH " N=1048577 x[N] y dy dx",
    "softmax_backward" EVERY
    " A=2 B=3 M=5 N=40 x[ABMN] axis={0,1,-2} {,log} {y,lse lse_remainder} {dy,dlse} dx",
    "softmax_backward" BOTH " A=2 N=40 M=72 x[ANM] axis=1 {x,dy,dx}" OUTPUT_LAYOUT " lse dy dx",
    "softmax_backward" BOTH
    " A=2 B=3 N=21 M=40 x[ANBM]:last axis=1 lse dy{:last,[anbm],} dx{:last,:add}",
    "softmax_backward" BOTH " A=2 B=3 N=5 x[ABA1A1NA1AB1A1A1]:gap axis=6 y dy dx",
    "softmax_backward" BOTH AXES " {lse dx:@x,y dx:@y,y dx:@dy} dy {,bias[N] dbias scale=2}",
    "softmax_backward" BOTH AXES " {y,lse} {,log} {scale=-0.5,} {mask zero_masked_rows,} bias dy "
    "dlse {dx,dbias,dx:add dbias:add}",
    "softmax_backward" BOTH AXES " bias{[N],[M1],[A1N],[],:t} lse dy dx dbias{,:f32:add} {,shrink}",
    "softmax_backward" BOTH AXES " lse_is_given {,x:omit y} {,log} {,scale=0.5 mask dbias} dy "
    "{dx,dgiven_lse,dx:add dgiven_lse:add}",
    "softmax_backward" BOTH " {M=0 N=5,M=5 N=0} x[NM] axis=0 bias[N1] lse dy dx dbias",

    /* Dense rows that end within a vector: every size of a thread's share, and of a team. */
    BOTH_WAYS BOTH " M=67 N={17,18,19,25,26,27,34,35,49,51,65,67,129,257,515,1027,2049,2051}",
    BOTH_WAYS BOTH " M=5 N={4095,4097,4099,4104}",
    "softmax" EVERY " M=1031 N={2,3,4,5,6,16} {y,y log,x:shift y:shift,y:@x}",
    "softmax_backward" EVERY
    " M=1031 N={2,3,4,5,6,16} {y dx,y dx:@dy log,x:omit y:shift dy:shift dx:shift} dy",
    "softmax" BOTH " M=67 N={33,34,1025} {x:shift y:shift,x:mask y zero_masked_rows,} lse",

    /* Dense rows of mixed operands: teams within a warp, blocks and clusters. */
    MIXED_WAYS " bf16 M=5 N={63,65,120,127,128,259,768,769,1031,3073,6144,6145,40001} "
               "{scale=0.3 bias[N],mask,scale=-2 bias:f32 mask[N] log}",
    "softmax M=5 N={136,1031,40001} {x:bf16 y:f32,x:f32 y:f16,x:f16 y:bf16:shift} {y,y log lse}",
    "softmax_backward M=5 N={136,1031,40001} {f32 x:omit y dx:bf16,bf16 y mask dx,f16 lse dy:f32 "
    "dlse dx log} dy",
    MIXED_WAYS BOTH
    " A=2 B=3 M={6,16} N={136,515} x[ABMN] {bias[A1MN],bias[1BMN] mask[A11N],mask[MN]}",
    MIXED_WAYS BOTH
    " M=5 N={515,9000} bias mask {x:shift,x:odd,x:flip,bias:shift,bias:pad,mask:shift,mask:odd}",
    MIXED_WAYS " bf16 M=5 N={1031,40001} scale=0.125 mask",
    MIXED_WAYS " bf16 A=2 B=3 M=16 N={1000,9000} x[ABMN] bias[A1MN]",
    MIXED_WAYS " f32 M=5 N={515,9000} x:+1000 bias lse_remainder",
    "softmax bf16 M=3 N=515 x:far y:far mask",
    BOTH_WAYS BOTH " M=5 N={515,9001} x:pad",
    "softmax" BOTH
    " M=5 N={515,40001} {bias,mask{,:-2}} {y:@x,y zero_masked_rows lse,lse lse_remainder}",
    "softmax_backward" BOTH
    " M=5 N={515,40001} lse mask dy {dlse dx,dx:@dy,lse_is_given dgiven_lse{, dx}}",

    /* Lines that start anywhere in a sector: whole, in tiles that overlap, and in place. */
    BOTH_WAYS BOTH " A=2 N={33,65,130} M={5,33,127,255,257,258,260,264,391} x[ANM] axis=1",
    "softmax" BOTH
    " A=2 N={40,700} M={257,264} x[ANM]{ y:@x,:shift y:shift,:mask y,:flip y:flip} axis=1 lse",
    "softmax_backward" BOTH " A=2 N={40,700} M={257,264} x[ANM] axis=1 {y dx:@dy,lse dlse dx "
    "log,lse_is_given dx dgiven_lse:add} dy",
    NULL,
};

static const char *const large[] = {
    "softmax" BOTH " {M=1100 N=4096,M=150 N=30522,M=70000 N=64} y lse",
    "softmax_backward bf16 {M=1100 N=4096,M=150 N=30522} {y,lse} dy dx",
    "softmax" BOTH " {N=2100 M=2056 x[NM] axis=0,A=16 N=1024 M=264 x[ANM] axis=1} y lse",
    "softmax bf16 {A=3 N=21 M=65536,A=130 N=4096 M=8,A=4100 N=260 M=4,A=2 N=300001 M=5} x[ANM] "
    "axis=1 y lse",
    "softmax bf16 {M=1100000 N=4,M=3 N=1048576,M=1 N=5000001,M=33 N=131072} {y lse,y log bias[N] "
    "mask}",
    "softmax_backward bf16 {A=1 N=2100 M=2056,A=130 N=4096 M=8,A=3 N=21 M=65536,A=33 N=131072 M=1} "
    "x[ANM] axis=1 {y,lse} dy dx",
    BOTH_WAYS " bf16 {A=9 N=1100 M=1025,A=160 N=256 M=257,A=600 N=256 M=65} x[ANM] axis=1",
    BOTH_WAYS BOTH " N={2500,5200} M=1027 x[NM] axis=0",
    "softmax{ y:@x, y bias[M],_backward lse dy dlse dx:@dy} bf16 N=5200 M=1027 x[NM] axis=0 lse",
    BOTH_WAYS " f16 {M=5 N=40001,A=2 N=700 M=264 x[ANM] axis=1}",
    BOTH_WAYS " bf16 {M=13 N=1048577,M=2000 N=5001,M=600 N=4104}",
    /* Mixed operands: enough rows for two turns, the fullest cluster, and more than that holds. */
    MIXED_WAYS " bf16 {M=4300 N=1000,M=2200 N=2001,M=340 N=13001,M=2 N=262144,M=2 N=300001,M=2 "
               "N=530001} mask[N]",
    BOTH_WAYS " f32 N=7500001",
    BOTH_WAYS " f16 M=2 N=700001",
    NULL,
};

static const char *const gradients[] = {
    "softmax_backward f64 M=3 N=5 dx {,log} {y,lse} {dy,dlse,dy dlse}",
    "softmax_backward" DIFFERENCE_SIZE
    " x[AMN] axis={1,2} bias[N] {,mask zero_masked_rows} {y,lse} dy dx dbias",
    "softmax_backward" DIFFERENCE_SIZE " axis=0 lse_is_given {,log} dy dx dbias dgiven_lse",
    NULL,
};

static const char *const full_calls[] = {
    "softmax {y lse lse_remainder,bias mask y}" REFUSED_SIZE,
    "softmax_backward {y lse lse_remainder dy dlse dx,lse_is_given mask dy dx dbias "
    "dgiven_lse}" REFUSED_SIZE,
    NULL,
};

static const bad_call bad_calls[] = {
    {"x", "{softmax y,softmax_backward lse dy dx} x:omit" REFUSED_SIZE},
    {"y", "{softmax,softmax_backward dy dx}" REFUSED_SIZE},
    {"dy", "softmax_backward y dy:omit dx" REFUSED_SIZE},
    {"lse", "softmax y lse_remainder" REFUSED_SIZE},
    {"dx", "softmax_backward y dy dx:@dy:add M=8 N=8 K=8"},
    {"axis", "{softmax y,softmax_backward y dy dx} axis={2,-3}" REFUSED_SIZE},
    {"scale", "{softmax y,softmax_backward y dy dx} scale={nan,inf,-1e19}" REFUSED_SIZE},
    {"lse", "softmax lse_is_given lse:omit y" REFUSED_SIZE},
    {"dlse", "softmax_backward lse_is_given dy dlse dx" REFUSED_SIZE},
    {"dgiven_lse", "softmax_backward dy dgiven_lse" REFUSED_SIZE},
    {"y", "softmax {bias y:@bias,axis=0 lse_is_given}" REFUSED_SIZE},
    {0},
};

static const case_lists cases = {.table = table,
                                 .large = large,
                                 .gradients = gradients,
                                 .full_calls = full_calls,
                                 .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry;
    choose_rows(g, 0);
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
    if (backward) tensor(g, "dy");
}

static const char trained[] = " x:outliers| x:common| x:-100| x:peaked| x:peaked:+100";

const family softmax_family = {
    .entry_points =
        {
            {.name = "softmax",
             .reserved = offsetof(ef_softmax_args, reserved),
             .shaped_by = "x",
             .trained_values = trained},
            {.name = "softmax_backward", .shaped_by = "x", .trained_values = trained},
        },
    .options = {{"axis", ANY_INTEGER}, {"lse_is_given", NEVER_DAMAGED}},
    .takes_scale = true,
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .fill = fill,
    .compute_saved_inputs = forward,
    .compute_expected = compute_expected,
};

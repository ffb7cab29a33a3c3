/* ef_norm and its backward. A backward's sum is what the forward makes of x, x_bias and residual,
 * which only the reference sees. */
#include "support/dropout.h"
#include "support/layers.h"

enum { NORM = OWN_ROLES, X_BIAS = NORM + NORM_ROLES, RESIDUAL, SUM, DSUM, DX_BIAS, DRESIDUAL };

static bool adds_after(const trial *t) { return option(t, "residual_after").given; }

static void complete(trial *t) {
    operand *operands = t->operands;
    const bool backward = is_backward(t);
    operands[X].present = true;
    operands[SUM].present |= has(t, DY);
    operands[SUM].output = operands[Y].output = !backward;
    const role of_the_forward[] = {X, X_BIAS, RESIDUAL};
    for (int i = 0; backward && i < COUNT(of_the_forward); i++)
        operands[of_the_forward[i]].flags |= OMITTED;
    imply_dropout_state(t, option(t, "dropout").value != 0);
    default_axes(t, X, "MN");
    default_axes(t, X_BIAS, "N");
    default_norm(t, NORM, "N");
    widen_space(t, operands[X].axes, 0);
}

#define SHARED_FIELDS                                                                              \
    .sum = view_of(t, SUM), .dropout_state = view_of(t, DROPOUT_STATE), .norm = norm,              \
    .scale = t->scale, .dropout = option(t, "dropout").value, .residual_after = adds_after(t)

static void fill(const trial *t, arguments *args) {
    const bool is_default = !has_any(t, NORM, NORM_ROLES) && !option(t, "epsilon").given &&
                            !option(t, "centered").given;
    const ef_norm_layer *norm = is_default ? NULL : norm_argument(t, args, NORM);
    if (!is_backward(t))
        set_arguments(args, EF_ARGS(ef_norm_args, SHARED_FIELDS, .x = view_of(t, X),
                                    .x_bias = view_of(t, X_BIAS), .residual = view_of(t, RESIDUAL),
                                    .y = view_of(t, Y)));
    else
        set_arguments(args, EF_ARGS(ef_norm_backward_args, SHARED_FIELDS, .dy = view_of(t, DY),
                                    .dsum = view_of(t, DSUM), .dx = gradient_of(t, DX),
                                    .dx_bias = gradient_of(t, DX_BIAS),
                                    .dresidual = gradient_of(t, DRESIDUAL)));
}

/* ---- Reference ------------------------------------------------------------------------------- */

static grid onto_residual(reckoning *r, grid branch) {
    return add_grids(r, scale_grid(r, branch, number_or(r->t->scale, 1)), read_tokens(r, RESIDUAL));
}

static grid expect_sum(reckoning *r) {
    const grid biased = add_grids(r, read_tokens(r, X), read_parameter(r, X_BIAS));
    const grid dropped = drop_out(r, biased, option(r->t, "dropout").value, 0);
    const grid sum = adds_after(r->t) ? dropped : onto_residual(r, dropped);
    expect_tokens(r, SUM, sum);
    return sum;
}

static void forward(reckoning *r) {
    const trial *t = r->t;
    const grid sum = expect_sum(r);
    for (int64_t i = 0; has(t, SUM) && i < sum.rows * sum.columns; i++)
        sum.elements[i] = certain(result_element(t, SUM, i)); /* as the library rounded it */
    const grid y = normalize(r, NORM, sum, t->n);
    expect_tokens(r, Y, adds_after(t) ? onto_residual(r, y) : y);
}

static void backward(reckoning *r) {
    const trial *t = r->t;
    const double scale = number_or(t->scale, 1);
    const grid dy = read_tokens(r, DY);
    grid dsum = zeros(r, r->tokens, t->n);
    if (has(t, DY))
        dsum = normalize_gradient(r, NORM, read_tokens(r, SUM), t->n,
                                  scale_grid(r, dy, adds_after(t) ? scale : 1));
    dsum = add_grids(r, dsum, read_tokens(r, DSUM));
    expect_tokens(r, DRESIDUAL, adds_after(t) ? dy : dsum);

    const grid dx =
        drop_out(r, scale_grid(r, dsum, adds_after(t) ? 1 : scale), option(t, "dropout").value, 0);
    expect_tokens(r, DX, dx);
    expect_parameter(r, DX_BIAS, column_sums(r, dx));
}

static void compute_saved_inputs(trial *t) {
    reckoning r = start_reckoning(t);
    expect_sum(&r);
    end_reckoning(&r);
}

static void compute_expected(trial *t) {
    reckoning r = start_reckoning(t);
    (is_backward(t) ? backward : forward)(&r);
    end_reckoning(&r);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

#define KINDS " {,centered norm.bias} norm.weight"
#define BOTH_WAYS "{norm y,norm_backward dy dx norm.dweight}"
#define WITH_RESIDUAL "{norm residual sum y,norm_backward dy dsum dx dresidual norm.dweight}"
#define FULL_FORWARD "norm x_bias residual sum y norm.weight norm.bias"
#define FULL_BACKWARD "norm_backward dy dsum dx dx_bias dresidual norm.dweight norm.dbias"
#define IN_FULL "{" FULL_FORWARD "," FULL_BACKWARD "}"

static const char *const table[] = {
    BOTH_WAYS EVERY " M=9 N={136,51,1,2,3,8,17}" KINDS,
    /* Both sides of each width at which a row moves to more threads, or out of their registers */
    BOTH_WAYS BOTH
    " M=5 N={127,64,120,128,129,256,512,768,1016,1023,1024,1025,1032,2048,2304}" KINDS,
    WITH_RESIDUAL BOTH
    " M=3 N={4096,4088,4095,4097,4104,8192,8191,8200,16384,16383,16392,70001}" KINDS,
    "norm" BOTH " M=9 N={136,51} {y,sum,y sum} {,x_bias} {,residual} {,dropout=0.3} {,scale=-0.5} "
    "{,residual_after}",
    "norm_backward" BOTH " M=9 N={136,51} {dy,dsum,dy dsum} dx dx_bias dresidual norm.dweight"
    " {,dropout=0.3} {,scale=-0.5} {,residual_after}",
    "norm_backward" BOTH
    " M=40 N=72 dy dsum {,centered} {dx,dx:add,dresidual:add,dx_bias,dx_bias:f32:add,"
    "norm.dweight:f32,norm.dweight:add,norm.dbias:add,dx:add dresidual norm.dbias}",
    IN_FULL EVERY " M=9 N=136 {,centered} {,unit_offset} {,epsilon=0,epsilon=0.5}",
    "{norm y,norm_backward dy dx}" BOTH " M=9 N=136 {,centered,unit_offset,norm.bias}",
    IN_FULL BOTH " M=33 N={1024,1030,5} dropout={0.1,1} {,centered}",

    /* An f32 stream beside 16-bit activations, and other mixes */
    "norm" HALVES " M=9 N={1024,51,4104} residual:f32 sum:f32 y{,:f32} norm.weight{,:f32}",
    "norm_backward" HALVES " M=9 N={1024,51,4104} sum:f32 dy dsum:f32 dx dresidual:f32 "
    "norm.weight{,:f32} norm.dweight:f32",
    FULL_FORWARD " M=9 N=136 {bf16,f32} {x,x_bias,residual,sum,y,norm.weight,norm.bias}:f16",

    /* Layouts */
    FULL_FORWARD BOTH " M=9 N={136,1024} {x,residual,sum,y}" OUTPUT_LAYOUT,
    FULL_BACKWARD BOTH " M=9 N={136,1024} {sum,dy,dsum,dx,dresidual}" OUTPUT_LAYOUT,
    IN_FULL BOTH " M=9 N=136 {x_bias,norm.weight,norm.bias}{:step,:shift,:mirror,[n]}",
    FULL_BACKWARD BOTH " M=9 N=136 {dx_bias,norm.dweight,norm.dbias}{:step,:shift,:mirror}",
    FULL_FORWARD BOTH
    " A=2 B=3 M=5 N=40 dropout=0.3 x{[N],[mN],[Mn],[AMN]:outer,[ABMN]:gap,[1M1N]:junk}",
    FULL_BACKWARD BOTH " A=2 M=5 N=40 dropout=0.3 x[AMN] {dy[amn],dy:outer,dx:gap,sum:reverse}",
    "norm bf16 M=3 N=136 x:far y:far",
    "norm" BOTH
    " M=9 N={136,51,9000} {,centered} {y:@x,sum:@x y,sum:@residual y:@x,y residual:@y sum:@x,"
    "residual_after y:@x,residual_after y residual:@y} residual",
    "norm_backward" BOTH " M=9 N={136,51,9000} dy dsum norm.dweight {,residual_after}"
    " {dx:@dy dresidual:@dsum,dx dsum:@dx dresidual:@dy}",

    /* Values: far from zero, tiny, zeros, and a gain of zero */
    BOTH_WAYS " f32 M=9 N={136,4100} centered x:{+1000,-1e5:*100}",
    /* Means on both sides of half a deviation, beyond which the CPU sums a row again */
    BOTH_WAYS " f32 M=40 N={136,1030} centered x:{+0.28,-0.3,+2}",
    BOTH_WAYS EVERY " M=9 N=136 {,centered} {x:*0,x:*1e-4,x:*1e4,norm.weight:*0:+0}",

    IN_FULL EVERY " {M=0 N=5,M=5 N=0}",
    IN_FULL BOTH " M=700 N={40,300} {shrink,own_workspace} {,sum:t}",
    IN_FULL BOTH " M=20000 N=3",
    NULL,
};

/* Enough rows for each block of a persistent kernel to take several. */
static const char *const large[] = {
    BOTH_WAYS " bf16 {M=36000 N=128,M=4500 N=1024,M=1100 N=4096,M=550 N=8192,M=290 N=16384}" KINDS,
    IN_FULL " bf16 {M=30001 N=72,M=4001 N=768,M=2500 N=1021,M=601 N=5120} centered dropout=0.1",
    WITH_RESIDUAL " bf16 {M=3000 N=1024,M=700 N=4096} norm.weight:f32 residual:f32 sum:f32",
    WITH_RESIDUAL " {f32,f16} {M=3000 N=1024,M=150 N=20001} norm.weight",
    /* The CPU stores this much past its caches */
    BOTH_WAYS " f32 {M=8200 N=1024,M=2049 N=4112} norm.weight",
    "{norm residual sum y,norm_backward dy dsum dx} f32 M=2049 N=4112 centered",
    NULL,
};

static const char *const gradients[] = {
    "norm_backward f64 M=3 N=5 {dy,dsum,dy dsum} dx dx_bias dresidual norm.dweight norm.dbias"
    " {,centered} {,residual_after} {,unit_offset scale=0.7 dropout=0.3 epsilon=0.1}",
    NULL,
};

static const char *const full_calls[] = {IN_FULL " dropout=0.5" REFUSED_SIZE, NULL};

static const bad_call bad_calls[] = {
    {"x", "norm y {x:omit,x[]}" REFUSED_SIZE},
    {"y", "norm {,y[N],y[NM],residual_after residual:omit y:f64}" REFUSED_SIZE},
    {"residual", "norm y residual{[N],[M1],:f64}" REFUSED_SIZE},
    {"x_bias", "norm y x_bias{[MN],[M],[1]}" REFUSED_SIZE},
    {"norm.weight", BOTH_WAYS " norm.weight{[MN],[M],[1]}" REFUSED_SIZE},
    {"norm.weight", "norm_backward dy norm.dweight norm.weight:omit" REFUSED_SIZE},
    {"sum",
     "norm y {sum:@y,residual_after sum:@x,residual_after residual sum:@residual}" REFUSED_SIZE},
    {"sum", "norm_backward dy dx sum:omit" REFUSED_SIZE},
    {"dy", "norm_backward sum dx" REFUSED_SIZE},
    {"dx", "norm_backward dy dx:@dy:add" REFUSED_SIZE},
    {"epsilon", BOTH_WAYS " epsilon={nan,inf}" REFUSED_SIZE},
    {"scale", BOTH_WAYS " scale={nan,inf}" REFUSED_SIZE},
    {"dropout", BOTH_WAYS " dropout={-0.1,1.1,nan}" REFUSED_SIZE},
    {"dropout_state", BOTH_WAYS " dropout=0.5 dropout_state{:omit,:i32,[M]}" REFUSED_SIZE},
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
    tensor(g, "x|x|x[AMN]|x[ABMN]");
    describe_norm(g, "norm", backward);
    describe_norm_options(g);
    choose(g, "|| scale=0.25| scale=-1");
    choose(g, "|| dropout=0.2");
    choose(g, "|| residual_after");
    maybe_tensor(g, "x_bias");
    maybe_tensor(g, "residual");
    tensor(g, backward ? "dy|dy|dsum" : "y|y|sum");
    maybe_tensor(g, backward ? "dsum" : "sum");
    if (backward) maybe_gradients(g, "dx dx_bias dresidual");
}

static const char trained[] = " x:outliers| x:common| x:+100| x:peaked| residual:outliers";

const family norm_family = {
    .entry_points =
        {
            {.name = "norm",
             .reserved = offsetof(ef_norm_args, reserved),
             .shaped_by = "x",
             .trained_values = trained},
            {.name = "norm_backward",
             .reserved = offsetof(ef_norm_backward_args, reserved),
             .shaped_by = "dy",
             .trained_values = trained},
        },
    .roles =
        {
            NORM_FACTS(NORM, "norm"),
            {.name = "x_bias", .any_values = true},
            {.name = "residual", .any_values = true},
            {.name = "sum"},
            {.name = "dsum", .kind = UPSTREAM, .of = SUM, .any_values = true},
            {.name = "dx_bias", .kind = GRADIENT, .of = X_BIAS},
            {.name = "dresidual", .kind = GRADIENT, .of = RESIDUAL},
        },
    .options = {NORM_OPTIONS, {"dropout", ANY_REAL}, {"residual_after", NEVER_DAMAGED}},
    .takes_scale = true,
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .fill = fill,
    .compute_saved_inputs = compute_saved_inputs,
    .compute_expected = compute_expected,
};

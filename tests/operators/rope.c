/* ef_rope and its backward. In their notation x is [BHMD], and the tables are [MR] and hold any
 * values. R is D unless the case gives it.
 *
 *     norm        a norm, even if the case names none of its tensors
 *     positions   [BP], where P is M; y is then a cache [BHND] */
#include "support/layers.h"

enum { NORM = OWN_ROLES, COS = NORM + NORM_ROLES, SIN, POSITIONS };

static bool has_norm(const trial *t) {
    return option(t, "norm").given || has_any(t, NORM, NORM_ROLES);
}

static void complete(trial *t) {
    operand *operands = t->operands;
    operands[X].present = operands[is_backward(t) ? DY : Y].present = true;
    operands[Y].output = true;
    operands[SIN].present |= has(t, COS);
    if (is_backward(t) && !has_norm(t)) operands[X].flags |= OMITTED;
    if (extent(t, 'R') == 1) t->extents['R' - 'A'] = extent(t, 'D');
    t->extents['P' - 'A'] = extent(t, 'M');
    default_axes(t, X, "BHMD");
    default_axes(t, COS, "MR");
    default_axes(t, SIN, operands[COS].axes);
    default_axes(t, POSITIONS, "BP");
    default_norm(t, NORM, "D");
    widen_space(t, operands[X].axes, 0);
    if (!has(t, POSITIONS)) return;
    default_axes(t, Y, "BHND");
    operands[Y].flags |= ADDED_TO; /* so that it has contents */
}

static void populate(trial *t) { choose_positions(t, POSITIONS, extent(t, 'N')); }

#define SHARED_FIELDS                                                                              \
    .x = view_of(t, X), .cos = view_of(t, COS), .sin = view_of(t, SIN), .norm = norm,              \
    .interleaved = (int32_t)option(t, "interleaved").given

static void fill(const trial *t, arguments *args) {
    const ef_norm_layer *norm = has_norm(t) ? norm_argument(t, args, NORM) : NULL;
    if (!is_backward(t))
        set_arguments(args, EF_ARGS(ef_rope_args, SHARED_FIELDS, .positions = view_of(t, POSITIONS),
                                    .y = view_of(t, Y)));
    else
        set_arguments(args, EF_ARGS(ef_rope_backward_args, SHARED_FIELDS, .dy = view_of(t, DY),
                                    .dx = gradient_of(t, DX)));
}

/* ---- Reference ------------------------------------------------------------------------------- */

static void expect_cache(const reckoning *r, grid y) {
    const trial *t = r->t;
    expect_unchanged(t, Y);
    for (int64_t i = 0; i < y.rows; i++) {
        const int64_t head = i / t->m; /* over all batches */
        const line row =
            line_of(t, Y, head, position_of(t, POSITIONS, head / extent(t, 'H'), i % t->m));
        for (int64_t j = 0; j < y.columns; j++)
            expect_at(r, Y, row.start + j * row.stride, *at(y, i, j));
    }
}

static void compute_expected(trial *t) {
    reckoning r = start_reckoning(t);
    const rotation how = {read_tokens(&r, COS), read_tokens(&r, SIN), t->n,
                          option(t, "interleaved").given};
    const grid x = read_tokens(&r, X);
    if (is_backward(t)) {
        const grid dn = rotate_gradient(&r, how, read_tokens(&r, DY));
        expect_tokens(&r, DX, has_norm(t) ? normalize_gradient(&r, NORM, x, t->n, dn) : dn);
    } else {
        const grid y = rotate(&r, how, has_norm(t) ? normalize(&r, NORM, x, t->n) : x);
        if (has(t, POSITIONS))
            expect_cache(&r, y);
        else
            expect_tokens(&r, Y, y);
    }
    end_reckoning(&r);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

#define BOTH_WAYS "{rope,rope_backward dx}"
#define FULL_BACKWARD "rope_backward dx norm.dweight norm.dbias"
/* Without a norm, and with one. */
#define FORMS "{rope,rope_backward dx,rope norm.weight,rope_backward dx norm.dweight}"
#define HEADS " B=2 H=3 M=5"

static const char *const table[] = {
    FORMS EVERY HEADS " cos D={128,64,2,6,80} {,interleaved}",
    FORMS BOTH HEADS " cos D={96,16,32,120,136,256,264,512,1026,4100} {,interleaved}",
    FORMS BOTH HEADS
    " cos {D=128 R=64,D=128 R=32,D=80 R=20,D=64 R=2,D=37 R=18,D=256 R=64,D=16 R=0} {,interleaved}",
    "{rope norm.weight norm.bias," FULL_BACKWARD "}" EVERY HEADS
    " D={128,38} {cos,} {,centered} {,unit_offset epsilon=0.5}",
    BOTH_WAYS BOTH HEADS " D={64,7} {,norm,norm centered}",
    FULL_BACKWARD BOTH HEADS " D=64 cos {dx:add,norm.dweight:f32:add,norm.dbias:add,dy[bhmd]}",
    "rope_backward" BOTH HEADS " D=64 cos {norm.dweight,norm.dbias}",

    /* Dtypes and layouts */
    FORMS HALVES HEADS " D={128,40} {cos:f32 sin:f32,cos:f32,cos x:f32}",
    "rope" BOTH HEADS " D=128 cos norm.weight{:f32,:f16,:step,:shift} y{,:f32,:f16}",
    FORMS BOTH HEADS
    " D=64 cos{[R],[B1MR],[BHMR],[H1R],[bhMR],[Mr],[MR]:t,[MR]:odd,[MR]:shift,[MR]:flip}",
    "rope" BOTH HEADS
    " D=64 cos {,norm.weight} {x,y}{:tokens,:tokens:gap,:t,:pad,:odd,:step,:shift,:flip,:mirror}",
    "rope_backward dx" BOTH HEADS
    " D=64 cos norm.dweight {x,dy,dx}{:tokens,:t,:odd,:shift,:reverse}",
    FORMS BOTH " A=2" HEADS " D=16 {x[D] cos[R],x[MD] cos,x[BMHD] cos[M1R],x[ABHMD]:gap "
               "cos[A11MR],x[ABHMD]:outer cos[B1MR]}",
    "{rope y:@x,rope y:@x x:tokens:gap,rope_backward dx:@dy,rope_backward dx:@dy "
    "dy:tokens:gap}" BOTH HEADS " {D=128,D=128 R=32,D=38} cos {,norm.weight} {,interleaved}",
    FORMS BOTH " B=2 H={1,40} M={1,70} D=64 cos x:tokens",
    /* Bands of several tokens or heads, the last of them short, with tables to widen */
    FORMS BOTH " B=2 {H=3 M=45 x:tokens,H=20 M=5} D=64 cos{,[BHMR]}",
    FORMS EVERY " cos {M=0 D=8,H=0 D=8,M=3 D=0}",
    FULL_BACKWARD BOTH " H=8 M=300 D=32 cos {shrink,own_workspace} {,dy:t}",

    /* Into a cache */
    "rope" EVERY HEADS " D={128,38} N={9,5} {cos,} {,norm.weight} positions{,:i32,[1P],:step}",
    "rope" BOTH " B=3 H=2 M=1 D=64 N=70 cos[B1MR] positions x{,:tokens,:t} y{,:tokens,:odd,:f16}",
    NULL,
};

/* Enough tokens for each block of a persistent kernel to take several. */
static const char *const large[] = {
    FORMS " bf16 {H=16 M=1100 D=128,H=3 M=6001 D=64,H=4 M=1500 D=256,H=5 M=2000 D=80 R=20} B=2 cos "
          "x:tokens:gap",
    FORMS " {f32,f16 interleaved} B=2 H=8 M=1100 D=128 cos[B1MR]",
    FORMS " f32 B=2 H=16 M=2050 D=128 R=96 cos x:tokens", /* stored past the CPU's caches */
    NULL,
};

static const char *const gradients[] = {
    "rope_backward f64 B=2 H=2 M=3 D=7 R={6,4} cos dx {,interleaved}"
    " {,norm,norm.dweight norm.dbias,norm.dweight centered unit_offset}",
    NULL,
};

static const char *const full_calls[] = {
    "{rope norm.weight norm.bias,rope norm.weight N=7 positions," FULL_BACKWARD "}" HEADS
    " D=8 cos",
    NULL,
};

static const bad_call bad_calls[] = {
    {"x", "{rope,rope_backward dx norm} x:omit D=8 cos" HEADS},
    {"y", "rope D=8 cos {y:omit,y[HMD],y:@x N=5 positions,N=9 positions y:step,N=9 positions "
          "y[BND]}" HEADS},
    {"dy", "rope_backward dx dy:omit D=8 cos" HEADS},
    {"dx", "rope_backward D=8 cos dx:@dy:add" HEADS},
    {"cos", BOTH_WAYS " D=8 {cos R=3,cos R=10,cos[BR],cos[],sin}" HEADS},
    {"sin", BOTH_WAYS " D=8 cos sin{:omit,[R],:f64}" HEADS},
    {"norm.weight", BOTH_WAYS " D=8 R=4 cos norm.weight{[R],[HD]}" HEADS},
    {"epsilon", BOTH_WAYS " D=8 norm epsilon={nan,inf}" HEADS},
    {"positions", "rope D=8 N=9 positions{:f32,[HP],[BHP]}" HEADS},
    {0},
};

static const case_lists cases = {.table = table,
                                 .large = large,
                                 .gradients = gradients,
                                 .full_calls = full_calls,
                                 .bad_calls = bad_calls};

static void describe(generator *g, int entry, bool backward) {
    (void)entry;
    const int tokens = random_extent(g) % 300;
    const int head_dim = 2 + random_extent(g) % 600;
    append(g->text, " M=%d D=%d", tokens, head_dim);
    append(g->text, " H=%d", 1 + below(g, 4));
    append(g->text, " R=%d", 2 * (one_in(g, 2) ? head_dim / 2 : 1 + below(g, head_dim / 2)));
    choose(g, "| interleaved");
    tensor(g, "x|x:tokens");
    if (!one_in(g, 8)) {
        tensor(g, "cos|cos|cos[B1MR]|cos[HMR]");
        tensor(g, "sin");
    }
    if (one_in(g, 2)) {
        append(g->text, " norm");
        describe_norm(g, "norm", backward);
        describe_norm_options(g);
    }
    if (backward) {
        tensor(g, "dy");
        maybe_gradients(g, "dx");
    } else if (one_in(g, 4)) {
        append(g->text, " N=%d", tokens + 1 + below(g, 9));
        choose(g, " positions| positions:i32| positions[1P]:mirror");
        choose(g, "| y:tokens| y:odd");
    } else {
        tensor(g, "y");
    }
}

static const char trained[] = " x:outliers| x:common| x:+100| x:peaked";

const family rope_family = {
    .entry_points =
        {
            {.name = "rope",
             .reserved = offsetof(ef_rope_args, reserved),
             .shaped_by = "x",
             .trained_values = trained},
            {.name = "rope_backward",
             .reserved = offsetof(ef_rope_backward_args, reserved),
             .shaped_by = "dy",
             .trained_values = trained},
        },
    .roles =
        {
            NORM_FACTS(NORM, "norm"),
            {.name = "cos", .any_values = true},
            {.name = "sin", .any_values = true},
            {.name = "positions", .dtype = EF_I64},
        },
    .options = {NORM_OPTIONS, {"norm", NEVER_DAMAGED}, {"interleaved", NEVER_DAMAGED}},
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .populate = populate,
    .fill = fill,
    .compute_expected = compute_expected,
};

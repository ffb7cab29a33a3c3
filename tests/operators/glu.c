/* ef_glu, the layers that end in one or have one inside, and their backwards. */
#include <stdlib.h>

#include "support/family.h"
#include "support/reference.h"

enum { GLU, GLU_BACKWARD, LINEAR_GLU, LINEAR_GLU_BACKWARD, GATED_MLP, GATED_MLP_BACKWARD };

static bool has_products(const trial *t) { return t->entry >= LINEAR_GLU; }
static bool has_down(const trial *t) { return t->entry >= GATED_MLP; }

static void complete_glu(trial *t) {
    t->operands[VALUE].present = t->operands[GATE].present = true;
    default_axes(t, VALUE, "MN");
    default_axes(t, GATE, t->operands[VALUE].axes);
    widen_space(t, t->operands[VALUE].axes, 0);
    widen_space(t, t->operands[GATE].axes, 0);
}

static void complete_layer(trial *t) {
    operand *operands = t->operands;
    operands[X].present = operands[GATE_WEIGHT].present = operands[VALUE_WEIGHT].present = true;
    operands[GATE].output = operands[VALUE].output = !is_backward(t);
    default_projection(t, GATE_WEIGHT, GATE_BIAS);
    default_projection(t, VALUE_WEIGHT, VALUE_BIAS);
    if (!has_down(t)) return;

    char outputs[EF_MAX_RANK + 1];
    memcpy(outputs, t->space, sizeof outputs);
    outputs[strlen(outputs) - 1] = 'P';
    operands[DOWN_WEIGHT].present = true;
    default_axes(t, DOWN_WEIGHT, "PN");
    default_amplitude(t, DOWN_WEIGHT, 1 / sqrt((double)extent(t, 'N')));
    default_axes(t, DOWN_BIAS, "P");
    if (is_backward(t)) operands[DOWN_BIAS].flags |= OMITTED; /* it only gives ddown_bias a shape */
    default_axes(t, is_backward(t) ? DY : Y, outputs);
}

static void complete(trial *t) {
    t->operands[is_backward(t) ? DY : Y].present = true;
    t->operands[Y].output = true;
    if (has_products(t))
        complete_layer(t);
    else
        complete_glu(t);
}

#define LAYER_FIELDS                                                                               \
    .x = view_of(t, X), .gate_weight = view_of(t, GATE_WEIGHT),                                    \
    .value_weight = view_of(t, VALUE_WEIGHT), .gate_bias = view_of(t, GATE_BIAS),                  \
    .value_bias = view_of(t, VALUE_BIAS)
#define GLU_FIELDS .value = view_of(t, VALUE), .gate = view_of(t, GATE), .activation = t->activation
#define LAYER_GRADIENTS                                                                            \
    .dy = view_of(t, DY), .dx = gradient_of(t, DX), .dgate_weight = gradient_of(t, DGATE_WEIGHT),  \
    .dvalue_weight = gradient_of(t, DVALUE_WEIGHT), .dgate_bias = gradient_of(t, DGATE_BIAS),      \
    .dvalue_bias = gradient_of(t, DVALUE_BIAS)

static void fill(const trial *t, arguments *args) {
    switch (t->entry) {
    case GLU: set_arguments(args, EF_ARGS(ef_glu_args, GLU_FIELDS, .y = view_of(t, Y))); break;
    case GLU_BACKWARD:
        set_arguments(args,
                      EF_ARGS(ef_glu_backward_args, GLU_FIELDS, .dy = view_of(t, DY),
                              .dvalue = gradient_of(t, DVALUE), .dgate = gradient_of(t, DGATE)));
        break;
    case LINEAR_GLU:
        set_arguments(args,
                      EF_ARGS(ef_linear_glu_args, LAYER_FIELDS, GLU_FIELDS, .y = view_of(t, Y)));
        break;
    case LINEAR_GLU_BACKWARD:
        set_arguments(
            args, EF_ARGS(ef_linear_glu_backward_args, LAYER_FIELDS, GLU_FIELDS, LAYER_GRADIENTS));
        break;
    case GATED_MLP:
        set_arguments(args, EF_ARGS(ef_gated_mlp_args, LAYER_FIELDS, GLU_FIELDS, .y = view_of(t, Y),
                                    .down_weight = view_of(t, DOWN_WEIGHT),
                                    .down_bias = view_of(t, DOWN_BIAS)));
        break;
    default:
        set_arguments(args, EF_ARGS(ef_gated_mlp_backward_args, LAYER_FIELDS, GLU_FIELDS,
                                    LAYER_GRADIENTS, .down_weight = view_of(t, DOWN_WEIGHT),
                                    .ddown_weight = gradient_of(t, DDOWN_WEIGHT),
                                    .ddown_bias = gradient_of(t, DDOWN_BIAS)));
    }
}

static ef_path promised_path(const trial *t) {
    if (!has_products(t) || (has_down(t) && extent(t, 'P') == 0)) return 0;
    if (is_backward(t) && !has(t, DX) && !has(t, DGATE_WEIGHT) && !has(t, DVALUE_WEIGHT)) return 0;
    return product_path(t, (role[]){X, GATE_WEIGHT, VALUE_WEIGHT, DOWN_WEIGHT, DY, ROLES});
}

/* ---- Reference ------------------------------------------------------------------------------- */

/* A forward leaves activation(gate) * value in `hidden`. A backward does too, and replaces gate and
 * value with their gradients. */
typedef struct halves {
    matrix gate, value, hidden;
} halves;

static void add_biases(const row_view *row) {
    const halves *both = row->context;
    estimate *gate = row_of(both->gate, row->index);
    estimate *value = row_of(both->value, row->index);
    for (int64_t j = 0; j < row->t->n; j++) {
        gate[j] = add(row->u, gate[j], get(row->lines[GATE_BIAS], j));
        value[j] = add(row->u, value[j], get(row->lines[VALUE_BIAS], j));
        put(row->lines[GATE], j, gate[j]);
        put(row->lines[VALUE], j, value[j]);
    }
}

static halves start_halves(const trial *t, bool projects) {
    halves both = {projects ? project(t, GATE_WEIGHT) : read_matrix(t, GATE, t->m, t->n),
                   projects ? project(t, VALUE_WEIGHT) : read_matrix(t, VALUE, t->m, t->n),
                   new_matrix(t, t->m, t->n)};
    if (projects) for_each_row(t, both.hidden, add_biases, &both);
    return both;
}

static void free_halves(halves both) {
    free(both.gate.elements);
    free(both.value.elements);
    free(both.hidden.elements);
}

/* In a backward, the row is that of the gradient of `hidden`. */
static void gate_row(const row_view *row) {
    const trial *t = row->t;
    const double u = row->u;
    const halves *both = row->context;
    const bool backward = is_backward(t);
    estimate *gates = row_of(both->gate, row->index);
    estimate *values = row_of(both->value, row->index);
    for (int64_t j = 0; j < t->n; j++) {
        const estimate gate = staged(t, gates[j]);
        const estimate value = staged(t, values[j]);
        const estimate activated = activate(u, t->activation, gate);
        const estimate hidden = multiply(u, activated, value);
        row_of(both->hidden, row->index)[j] = has_down(t) ? staged(t, hidden) : hidden;
        if (!backward) continue;
        const estimate upstream = staged(t, row->z[j]);
        gates[j] =
            staged(t, multiply(u, multiply(u, upstream, value), slope(u, t->activation, gate)));
        values[j] = staged(t, multiply(u, upstream, activated));
    }
}

static void put_output(const row_view *row) {
    const bool has_bias = has(row->t, DOWN_BIAS);
    for (int64_t j = 0; j < (has_down(row->t) ? extent(row->t, 'P') : row->t->n); j++)
        put(row->lines[Y], j,
            has_bias ? add(row->u, row->z[j], get(row->lines[DOWN_BIAS], j)) : row->z[j]);
}

static void forward(const trial *t) {
    const halves both = start_halves(t, has_products(t));
    for_each_row(t, both.hidden, gate_row, &both);
    if (has_down(t)) {
        const matrix y = times_transposed(t, both.hidden, DOWN_WEIGHT, extent(t, 'P'));
        for_each_row(t, y, put_output, NULL);
        free(y.elements);
    } else {
        for_each_row(t, both.hidden, put_output, NULL);
    }
    free_halves(both);
}

/* dy^T * hidden, as the transpose of hidden^T * dy, since only the left factor may be inexact. */
static void expect_down_weight_gradient(const trial *t, matrix hidden) {
    const matrix by_column = transposed(t, hidden);
    const matrix product = times(t, by_column, DY, extent(t, 'P'), t->batch);
    const matrix terms = transposed(t, product);
    expect_gradient(t, DDOWN_WEIGHT, terms);
    free(by_column.elements);
    free(product.elements);
    free(terms.elements);
}

static void backward(const trial *t) {
    const halves both = start_halves(t, !has(t, GATE));
    matrix upstream = read_matrix(t, DY, t->m, has_down(t) ? extent(t, 'P') : t->n);
    if (has_down(t)) {
        const matrix dy = upstream;
        expect_gradient(t, DDOWN_BIAS, dy);
        upstream = times(t, dy, DOWN_WEIGHT, t->n, 1);
        free(dy.elements);
    }
    for_each_row(t, upstream, gate_row, &both);
    expect_gradient(t, DGATE, both.gate);
    expect_gradient(t, DVALUE, both.value);
    if (has(t, DDOWN_WEIGHT)) expect_down_weight_gradient(t, both.hidden);

    const matrix dx[] = {expect_projection_gradients(t, both.gate, DGATE_WEIGHT, DGATE_BIAS),
                         expect_projection_gradients(t, both.value, DVALUE_WEIGHT, DVALUE_BIAS)};
    for (int i = 0; i < COUNT(dx); i++) {
        expect_gradient(t, DX, dx[i]);
        free(dx[i].elements);
    }
    free(upstream.elements);
    free_halves(both);
}

static void compute_saved_inputs(trial *t) {
    if (has_products(t) && has(t, GATE)) free_halves(start_halves(t, true));
}

static void compute_expected(trial *t) {
    if (is_backward(t))
        backward(t);
    else
        forward(t);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

#define BROADCASTS " {gate[N],gate[M1],gate[],gate[mn],value[N] gate[MN],value[M1] gate[A1N]}"
#define HALVED "{glu,glu_backward dgate:^dvalue} gate:^value activation=silu"
#define LAYER "{linear_glu,gated_mlp}"
#define LAYER_BACKWARD "{linear_glu_backward,gated_mlp_backward}"
#define EVERY_GRADIENT " dx dgate_weight dvalue_weight dgate_bias dvalue_bias"
/* Apart, as halves of one tensor, transposed, and laid out differently from each other. */
#define WEIGHTS                                                                                    \
    " {,gate_weight:^0value_weight,value_weight:t gate_weight:t,value_weight:t "                   \
    "gate_weight:^0value_weight,gate_weight:t,gate_weight:pad}"

static const char *const table[] = {
    "glu" EVERY " {M=9 N=136,M=37 N=51} "
    "activation={identity,gelu,sigmoid,tanh,relu,silu,hardswish,relu_squared,gelu_tanh}",
    "glu M=9 N={136,51} activation=silu {bf16,f16,f32,f64} y:{bf16,f16,f32,f64} "
    "{,gate:^value,gate:f32}",
    "glu" BOTH " M={9,1,700} N={1152,1,3,8,4099} activation=sigmoid {,gate:^value}",
    "glu" BOTH
    " A=2 B=3 M=4 N={16,5} value[ABMN]{,:last,:t} gate:^{0,1,2,3}value y{,:last} activation=gelu",
    "glu" BOTH " A=2 B=3 value[ABA1A1BA1AB1A1AB] gate:^{0,6,}value activation=sigmoid",
    "glu" BOTH " M=9 N=136 {value,gate,y}" OUTPUT_LAYOUT " activation=silu",
    "glu{,_backward dvalue dgate} {f32,bf16} A=2 M=40 N={1100,70,4} value[AMN] "
    "gate{[AMn],[AmN],[amn]} activation=gelu",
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
    LAYER BOTH EVEN_SIZE
    " P=40 activation={identity,gelu,sigmoid,tanh,relu,hardswish,relu_squared,gelu_tanh}",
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

    LAYER_BACKWARD EVERY SIZES " P=40 activation=silu {gate value,}" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH ODD_SIZE " P=9 activation=" ACTIVATION " gate value" EVERY_GRADIENT,
    LAYER_BACKWARD " bf16" EVEN_SIZE
                   " P=40 activation=silu gate value {dx,dx:add,} {dgate_weight,} "
                   "{dvalue_weight:f32:add,} {dgate_bias dvalue_bias:add,}",
    LAYER_BACKWARD BOTH " M={130,1} N={264,1,33} K={72,1} P=24 activation=silu" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH SIZES
    " P=40 activation=silu" WEIGHTS
    " {dgate_weight:^0dvalue_weight gate:^value,dgate_weight:t}" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH EVEN_SIZE " P=40 activation=silu {dy,dx}" OUTPUT_LAYOUT
                                  " gate value" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH
    " A=2 B=3" TINY_SIZE
    " P=9 activation=silu {x[AMK],x[ABMK]:gap,dy[mN] P=11} {gate value,}" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH TINY_SIZE
    " P=3 {M=0,N=0,K=0,P=0} activation=silu {gate value,}" EVERY_GRADIENT,
    LAYER_BACKWARD BOTH
    " M=300 N=200 K=24 P=24 activation=silu {gate value,} {shrink,own_workspace}" EVERY_GRADIENT,
    "gated_mlp_backward" BOTH SIZES
    " P={72,51} activation=silu {gate value,} down_weight{,:t} {ddown_weight,ddown_weight:f32:add "
    "dx,ddown_bias,ddown_weight ddown_bias:add dx dgate_weight shrink}",
    "gated_mlp_backward" BOTH TINY_SIZE
    " P=3 {M=0,N=0,K=0,A=2 x[AMK]:gap,f64} activation=silu ddown_weight ddown_bias",
    NULL,
};

static const char *const large[] = {
    "glu" BOTH " M=600 N={7168,7001} activation=silu gate:^value",
    "glu_backward bf16 M=600 N={7168,7001} activation=silu gate:^value dgate:^dvalue",
    "linear_glu bf16 M=1900 N={1544,1501} K=72 activation=silu {,gate_bias value_bias gate value}",
    "linear_glu f16 M=1100 N=1160 K=264 activation=gelu" WEIGHTS,
    "gated_mlp bf16 M=1900 N=1160 K=136 P=136 activation=silu gate value",
    "gated_mlp_backward" HALVES
    " M={1900,40} N={64,1152} K={72,520} P=72 activation=silu gate value dx{,:add}",
    "linear_glu_backward bf16 M=300 N=192 K=136 activation=gelu dx{,:f32}" WEIGHTS,
    "gated_mlp_backward bf16 M=1900 N={1160,1001} K=72 P=72 activation=silu {gate value,} "
    "ddown_weight" EVERY_GRADIENT,
    "gated_mlp_backward" HALVES " M=3300 N=1160 K=8 P=72 activation={silu,gelu} gate value dx",
    NULL,
};

static const char *const gradients[] = {
    "glu_backward f64 M=3 N=5 {,gate[N]} dvalue dgate "
    "activation={sigmoid,silu,gelu,gelu_tanh,relu}",
    "{linear_glu_backward,gated_mlp_backward ddown_weight ddown_bias} f64 M=3 N=5 K=4 P=2"
    " {,gate value} activation=silu" EVERY_GRADIENT,
    NULL,
};

static const char *const full_calls[] = {
    "{glu,glu_backward dvalue dgate}" REFUSED_SIZE,
    "linear_glu gate_bias value_bias gate value" REFUSED_SIZE,
    "gated_mlp P=3 gate_bias value_bias down_bias gate value" REFUSED_SIZE,
    "linear_glu_backward gate value dx dgate_weight dvalue_weight dgate_bias "
    "dvalue_bias" REFUSED_SIZE,
    "gated_mlp_backward P=3 gate value dx dgate_weight dvalue_weight ddown_weight "
    "ddown_bias" REFUSED_SIZE,
    NULL,
};

static const char *const enumerated[] = {
    "{glu,glu_backward dgate,linear_glu,linear_glu_backward dx,gated_mlp,gated_mlp_backward "
    "dx}" REFUSED_SIZE,
    NULL,
};

static const bad_call bad_calls[] = {
    {"gate", "{glu,glu_backward dgate} gate:omit" REFUSED_SIZE},
    {"value", "{glu value:omit,linear_glu gate,gated_mlp gate,linear_glu_backward gate value:omit "
              "dx}" REFUSED_SIZE},
    {"y", "{glu y[N],linear_glu y:@x,gated_mlp y:@x} M=8 N=8 K=8 P=8"},
    {"dgate", "glu_backward {dgate:@gate:add,dvalue dgate:@dvalue}" REFUSED_SIZE},
    {"value_weight",
     "{linear_glu,gated_mlp} {value_weight:omit,value_weight[MK],value_weight:f64}" REFUSED_SIZE},
    {"down_weight",
     "{gated_mlp,gated_mlp_backward dx} P=3 {down_weight:omit,down_weight[PK]}" REFUSED_SIZE},
    {0},
};

static const case_lists cases = {.table = table,
                                 .large = large,
                                 .gradients = gradients,
                                 .full_calls = full_calls,
                                 .enumerated = enumerated,
                                 .bad_calls = bad_calls};

static void describe_tensors(generator *g, int entry, bool backward) {
    append(g->text, " activation=%s", activation_names[below(g, LAST_ACTIVATION + 1)]);
    if (!backward) tensor(g, "y");
    if (entry <= GLU_BACKWARD) {
        tensor(g, "value|value[AMN]|value[ABMN]|value[M1]");
        if (one_in(g, 2))
            choose(g, " gate:^value| gate:^0value| gate:^1value");
        else
            tensor(g, "gate|gate|gate[N]|gate[mN]");
        if (backward) maybe_gradients(g, "dvalue dgate");
        return;
    }
    append(g->text, " P=%d", random_extent(g));
    tensor(g, "x|x|x[AMK]");
    tensor(g, "value_weight");
    if (one_in(g, 2))
        choose(g, " gate_weight:^0value_weight");
    else
        tensor(g, "gate_weight");
    maybe_tensor(g, "gate_bias");
    maybe_tensor(g, "value_bias");
    choose(g, "| gate value| gate:^value| gate:t value:odd");
    if (backward) maybe_gradients(g, "dx dgate_weight dvalue_weight dgate_bias dvalue_bias");
    if (entry < GATED_MLP) return;
    tensor(g, "down_weight");
    if (backward)
        maybe_gradients(g, "ddown_weight ddown_bias");
    else
        maybe_tensor(g, "down_bias");
}

static void describe(generator *g, int entry, bool backward) {
    choose_rows(g, 0);
    describe_tensors(g, entry, backward);
    if (backward) tensor(g, "dy");
}

static const char trained[] = " gate:outliers value:outliers| gate:common value:peaked";
static const char trained_layer[] =
    " x:outliers| x:common| x:outliers gate_weight:outliers| gate_bias:-3:peaked";

const family glu_family = {
    .entry_points =
        {
            {.name = "glu",
             .reserved = offsetof(ef_glu_args, reserved),
             .shaped_by = "value",
             .trained_values = trained},
            {.name = "glu_backward",
             .reserved = offsetof(ef_glu_backward_args, reserved),
             .shaped_by = "value",
             .trained_values = trained},
            {.name = "linear_glu",
             .reserved = offsetof(ef_linear_glu_args, reserved),
             .shaped_by = "x",
             .trained_values = trained_layer},
            {.name = "linear_glu_backward",
             .reserved = offsetof(ef_linear_glu_backward_args, reserved),
             .shaped_by = "x",
             .trained_values = trained_layer},
            {.name = "gated_mlp",
             .reserved = offsetof(ef_gated_mlp_args, reserved),
             .shaped_by = "x down_weight",
             .trained_values = trained_layer},
            {.name = "gated_mlp_backward",
             .reserved = offsetof(ef_gated_mlp_backward_args, reserved),
             .shaped_by = "x down_weight",
             .trained_values = trained_layer},
        },
    .cases = &cases,
    .describe = describe,
    .complete = complete,
    .fill = fill,
    .promised_path = promised_path,
    .compute_saved_inputs = compute_saved_inputs,
    .compute_expected = compute_expected,
};

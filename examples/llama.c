#include "llama.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK = 256 }; /* tokens of a prompt that go through the layers together */

typedef struct layer {
    ef_norm_layer attention_norm, mlp_norm, q_norm, k_norm;
    ef_projection q, k, v, output, gate, up, down;
    ef_tensor keys, values; /* [1, key heads, capacity, head_dim] */
} layer;

struct llama {
    const ef_tensor *embedding, *head; /* [words, width] */
    ef_norm_layer last_norm;
    layer *layers;
    int64_t layer_count, head_dim;
    double weight_bytes;

    ef_tensor cos, sin;  /* f32 [capacity, head_dim] */
    ef_tensor positions; /* i32 [capacity]: 0, 1, 2 and so on */
    ef_tensor embedded;  /* [1, CHUNK, width], in the weights' dtype */
    ef_tensor stream;    /* the same in f32 */
    int32_t length;      /* of the text so far */
};

static void check(ef_status status) {
    if (status != EF_OK) fail("%s", ef_last_error());
}

/* ---- Settings -------------------------------------------------------------------------------- */

/* A `fallback` of NaN means that the setting is required. */
static double number(const cJSON *settings, const char *name, double fallback) {
    const cJSON *item = cJSON_GetObjectItem(settings, name);
    const double value = !item || cJSON_IsNull(item) ? fallback : cJSON_GetNumberValue(item);
    if (!(value > 0 && value <= INT32_MAX)) fail("config.json needs a positive %s", name);
    return value;
}

static const char *text(const cJSON *settings, const char *name, const char *fallback) {
    const char *value = cJSON_GetStringValue(cJSON_GetObjectItem(settings, name));
    return value ? value : fallback;
}

static bool is(const char *word, const char *other) { return strcmp(word, other) == 0; }

/* Other types have the same names for their tensors, and compute something else. */
static void check_type(const cJSON *config, int64_t capacity) {
    const char *type = text(config, "model_type", "missing");
    if (!is(type, "llama") && !is(type, "mistral") && !is(type, "qwen2") && !is(type, "qwen3"))
        fail("model_type is %s, and not llama, mistral, qwen2 or qwen3", type);
    if (!is(text(config, "hidden_act", "silu"), "silu")) fail("hidden_act is not silu");
    if (cJSON_IsObject(cJSON_GetObjectItem(config, "quantization_config")))
        fail("the model is quantised");
    const bool has_window =
        is(type, "mistral") || cJSON_IsTrue(cJSON_GetObjectItem(config, "use_sliding_window"));
    const bool has_own = cJSON_HasObjectItem(config, "sliding_window");
    if (has_window &&
        (double)capacity > number(config, "sliding_window", has_own ? INT32_MAX : 4096))
        fail("%" PRId64 " tokens do not fit the model's sliding window", capacity);
}

/* Llama 3 turns its slow pairs more slowly still, and blends those in between. */
static double stretched(const cJSON *rope, double frequency) {
    const double low = number(rope, "low_freq_factor", NAN);
    const double high = number(rope, "high_freq_factor", NAN);
    const double turns =
        number(rope, "original_max_position_embeddings", NAN) * frequency / (2 * M_PI);
    const double kept = fmin(fmax((turns - low) / (high - low), 0), 1);
    return frequency * (kept + (1 - kept) / number(rope, "factor", NAN));
}

static void fill_tables(const llama *model, const cJSON *config) {
    const cJSON *rope = cJSON_GetObjectItem(config, "rope_scaling");
    if (!cJSON_IsObject(rope)) rope = cJSON_GetObjectItem(config, "rope_parameters");
    const char *kind = text(rope, "rope_type", text(rope, "type", "default"));
    if (!is(kind, "default") && !is(kind, "llama3"))
        fail("rope_type is %s, and not default or llama3", kind);
    const double theta = number(rope, "rope_theta", number(config, "rope_theta", 10000));

    const int64_t size = model->head_dim;
    float *cosines = model->cos.data, *sines = model->sin.data;
    for (int64_t j = 0; j < size; j++) {
        double frequency = pow(theta, -(double)(2 * j % size) / (double)size);
        if (is(kind, "llama3")) frequency = stretched(rope, frequency);
        for (int64_t position = 0; position < model->cos.shape[0]; position++) {
            cosines[position * size + j] = (float)cos((double)position * frequency);
            sines[position * size + j] = (float)sin((double)position * frequency);
        }
    }
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static size_t bytes_of(const ef_tensor *tensor) {
    size_t bytes = ef_dtype_size(tensor->dtype);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(bytes, (size_t)tensor->shape[axis], &bytes))
            fail("out of memory");
    return bytes;
}

static ef_tensor with_memory(ef_tensor tensor) {
    tensor.data = allocate(bytes_of(&tensor), 1);
    return tensor;
}

#define NEW_TENSOR(dtype, ...) with_memory(EF_TENSOR(NULL, dtype, EF_CPU, __VA_ARGS__))

static const ef_tensor *find_matrix(const checkpoint *files, const char *prefix) {
    const ef_tensor *weight = find_tensor(files, prefix, ".weight", true);
    if (weight->rank != 2 || bytes_of(weight) == 0) fail("%s.weight is not a matrix", prefix);
    return weight;
}

typedef struct name {
    char text[96];
} name;

static name name_in_layer(int64_t index, const char *module) {
    name whole;
    (void)snprintf(whole.text, sizeof whole.text, "model.layers.%" PRId64 ".%s", index, module);
    return whole;
}

static ef_projection find_projection(llama *model, const checkpoint *files, name module) {
    const ef_tensor *weight = find_matrix(files, module.text);
    model->weight_bytes += (double)bytes_of(weight);
    return (ef_projection){sizeof(ef_projection), weight,
                           .bias = find_tensor(files, module.text, ".bias", false)};
}

static ef_norm_layer find_norm(const checkpoint *files, name module, bool required) {
    return (ef_norm_layer){sizeof(ef_norm_layer),
                           find_tensor(files, module.text, ".weight", required),
                           .epsilon = EF_NUMBER(number(files->config, "rms_norm_eps", 1e-6))};
}

static layer find_layer(llama *model, const checkpoint *files, int64_t i, int64_t capacity) {
    const bool has_head_norms = is(text(files->config, "model_type", ""), "qwen3");
    layer own = {
        .attention_norm = find_norm(files, name_in_layer(i, "input_layernorm"), true),
        .mlp_norm = find_norm(files, name_in_layer(i, "post_attention_layernorm"), true),
        .q_norm = find_norm(files, name_in_layer(i, "self_attn.q_norm"), has_head_norms),
        .k_norm = find_norm(files, name_in_layer(i, "self_attn.k_norm"), has_head_norms),
        .q = find_projection(model, files, name_in_layer(i, "self_attn.q_proj")),
        .k = find_projection(model, files, name_in_layer(i, "self_attn.k_proj")),
        .v = find_projection(model, files, name_in_layer(i, "self_attn.v_proj")),
        .output = find_projection(model, files, name_in_layer(i, "self_attn.o_proj")),
        .gate = find_projection(model, files, name_in_layer(i, "mlp.gate_proj")),
        .up = find_projection(model, files, name_in_layer(i, "mlp.up_proj")),
        .down = find_projection(model, files, name_in_layer(i, "mlp.down_proj")),
    };
    const int64_t key_heads = own.k.weight->shape[0] / model->head_dim;
    own.keys = NEW_TENSOR(model->embedding->dtype, 1, key_heads, capacity, model->head_dim);
    own.values = with_memory(own.keys);
    return own;
}

llama *open_llama(const checkpoint *files, int64_t capacity) {
    const cJSON *config = files->config;
    check_type(config, capacity);
    llama *model = allocate(1, sizeof *model);
    const bool is_tied = cJSON_IsTrue(cJSON_GetObjectItem(config, "tie_word_embeddings"));
    model->embedding = find_matrix(files, "model.embed_tokens");
    model->head = is_tied ? model->embedding : find_matrix(files, "lm_head");
    model->last_norm = find_norm(files, (name){"model.norm"}, true);
    model->weight_bytes = (double)bytes_of(model->head);

    const int64_t rows = find_matrix(files, "model.layers.0.self_attn.q_proj")->shape[0];
    model->head_dim = (int64_t)ceil((double)rows / number(config, "num_attention_heads", NAN));
    model->layer_count = (int64_t)number(config, "num_hidden_layers", NAN);
    find_matrix(files, name_in_layer(model->layer_count - 1, "mlp.down_proj").text);
    model->layers = allocate((size_t)model->layer_count, sizeof *model->layers);
    for (int64_t i = 0; i < model->layer_count; i++)
        model->layers[i] = find_layer(model, files, i, capacity);

    model->cos = NEW_TENSOR(EF_F32, capacity, model->head_dim);
    model->sin = with_memory(model->cos);
    fill_tables(model, config);
    model->positions = NEW_TENSOR(EF_I32, capacity);
    for (int32_t i = 0; i < capacity; i++) ((int32_t *)model->positions.data)[i] = i;
    model->embedded = NEW_TENSOR(model->embedding->dtype, 1, CHUNK, model->embedding->shape[1]);
    model->stream = NEW_TENSOR(EF_F32, 1, CHUNK, model->embedding->shape[1]);
    return model;
}

double weight_bytes(const llama *model) { return model->weight_bytes; }

/* ---- Running --------------------------------------------------------------------------------- */

static ef_tensor slice(const ef_tensor *tensor, int64_t axis, int64_t start, int64_t count) {
    ef_tensor view;
    check(ef_slice(tensor, axis, start, count, 1, &view));
    return view;
}

static ef_tensor embed(const llama *model, const int32_t *tokens, int64_t count) {
    const int64_t words = model->embedding->shape[0];
    for (int64_t i = 0; i < count; i++) {
        if (tokens[i] >= words)
            fail("token %d is not among the model's %" PRId64, tokens[i], words);
        const ef_tensor row = slice(model->embedding, 0, tokens[i], 1);
        memcpy(slice(&model->embedded, 1, i, 1).data, row.data, bytes_of(&row));
    }
    return slice(&model->embedded, 1, 0, count);
}

/* Leaves the tokens' features in the stream, and their keys and values in the caches. */
static void run_layers(llama *model, const int32_t *tokens, int64_t count) {
    const ef_tensor embedded = embed(model, tokens, count),
                    stream = slice(&model->stream, 1, 0, count);
    const ef_tensor cos = slice(&model->cos, 0, model->length, count);
    const ef_tensor sin = slice(&model->sin, 0, model->length, count);
    const ef_tensor positions = slice(&model->positions, 0, model->length, count);
    const ef_tensor length = EF_TENSOR(&model->length, EF_I32, EF_CPU, 1);
    model->length += (int32_t)count;
    for (const layer *own = model->layers; own < model->layers + model->layer_count; own++) {
        const bool has_head_norms = own->q_norm.weight;
        check(ef_attention_block(
            EF_ARGS(ef_attention_block_args, .x = own == model->layers ? &embedded : &stream,
                    .y = &stream, .dtype = embedded.dtype, .norm_before = &own->attention_norm,
                    .q = &own->q, .k = &own->k, .v = &own->v, .output = &own->output,
                    .head_dim = model->head_dim, .q_norm = has_head_norms ? &own->q_norm : NULL,
                    .k_norm = has_head_norms ? &own->k_norm : NULL, .cos = &cos, .sin = &sin,
                    .key_cache = &own->keys, .value_cache = &own->values, .positions = &positions,
                    .key_lengths = &length, .bottom_right = 1),
            NULL));
        check(ef_mlp_block(EF_ARGS(ef_mlp_block_args, .x = &stream, .y = &stream,
                                   .dtype = embedded.dtype, .norm_before = &own->mlp_norm,
                                   .gate = &own->gate, .up = &own->up, .down = &own->down,
                                   .activation = EF_SILU),
                           NULL));
    }
}

/* The fused head finds the likeliest word without storing the logits. */
static int32_t predict(const llama *model, int64_t row) {
    int32_t word = 0;
    const ef_tensor prediction = EF_TENSOR(&word, EF_I32, EF_CPU, 1);
    ef_tensor features;
    check(ef_select(&model->stream, 1, row, &features));
    check(ef_norm(EF_ARGS(ef_norm_args, .x = &features, .norm = &model->last_norm, .y = &features),
                  NULL));
    check(ef_linear_cross_entropy(EF_ARGS(ef_linear_cross_entropy_args, .x = &features,
                                          .weight = model->head, .prediction = &prediction),
                                  NULL));
    return word;
}

int32_t read_tokens(llama *model, const int32_t *tokens, int64_t count) {
    for (; count > CHUNK; tokens += CHUNK, count -= CHUNK) run_layers(model, tokens, CHUNK);
    run_layers(model, tokens, count);
    return predict(model, count - 1);
}

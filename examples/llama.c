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

/* All that changes from step to step. It is read on the device, so one graph serves every token. */
typedef struct step {
    int32_t tokens[CHUNK], positions[CHUNK];
    int32_t length; /* of the text, with these */
} step;

struct llama {
    device on;
    void *graph;                       /* of `decode`, if the device has graphs */
    const ef_tensor *embedding, *head; /* [words, width] */
    ef_norm_layer last_norm;
    layer *layers;
    int64_t layer_count, head_dim;
    double weight_bytes;

    ef_number temperature;
    int32_t length; /* of the text so far */

    /* On the device. */
    step *step;
    ef_tensor all_turns;  /* f32 [capacity, 2 head_dim]: each position's cosines, and its sines */
    ef_tensor turns;      /* [CHUNK, 2 head_dim]: those of the step */
    ef_tensor stream;     /* f32 [1, CHUNK, width] */
    ef_tensor features;   /* [1, width], in the head's dtype */
    ef_tensor state;      /* i64 [2]: the seed, and the number of draws so far */
    ef_tensor prediction; /* i32 [1] */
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

static ef_tensor find_turns(const cJSON *config, int64_t capacity, int64_t size) {
    const cJSON *rope = cJSON_GetObjectItem(config, "rope_scaling");
    if (!cJSON_IsObject(rope)) rope = cJSON_GetObjectItem(config, "rope_parameters");
    const char *kind = text(rope, "rope_type", text(rope, "type", "default"));
    if (!is(kind, "default") && !is(kind, "llama3"))
        fail("rope_type is %s, and not default or llama3", kind);
    const double theta = number(rope, "rope_theta", number(config, "rope_theta", 10000));

    float *cosines = allocate((size_t)capacity, 2 * (size_t)size * sizeof *cosines);
    float *sines = cosines + size;
    for (int64_t j = 0; j < size; j++) {
        double frequency = pow(theta, -(double)(2 * j % size) / (double)size);
        if (is(kind, "llama3")) frequency = stretched(rope, frequency);
        for (int64_t position = 0; position < capacity; position++) {
            cosines[2 * position * size + j] = (float)cos((double)position * frequency);
            sines[2 * position * size + j] = (float)sin((double)position * frequency);
        }
    }
    return EF_TENSOR(cosines, EF_F32, EF_CPU, capacity, 2 * size);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static size_t bytes_of(const ef_tensor *tensor) {
    size_t bytes = ef_dtype_size(tensor->dtype);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(bytes, (size_t)tensor->shape[axis], &bytes))
            fail("out of memory");
    return bytes;
}

static ef_tensor with_memory(const device *on, ef_tensor tensor) {
    tensor.device = on->id;
    tensor.data = on->allocate(bytes_of(&tensor));
    return tensor;
}

#define NEW_TENSOR(on, dtype, ...) with_memory(on, EF_TENSOR(NULL, dtype, EF_CPU, __VA_ARGS__))

static ef_tensor copied_to(const device *on, ef_tensor tensor) {
    const ef_tensor copy = with_memory(on, tensor);
    on->upload(on, copy.data, tensor.data, bytes_of(&tensor));
    return copy;
}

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
    own.keys =
        NEW_TENSOR(&model->on, model->embedding->dtype, 1, key_heads, capacity, model->head_dim);
    own.values = with_memory(&model->on, own.keys);
    return own;
}

/* ---- Running --------------------------------------------------------------------------------- */

static ef_tensor slice(const ef_tensor *tensor, int64_t axis, int64_t start, int64_t count) {
    ef_tensor view;
    check(ef_slice(tensor, axis, start, count, 1, &view));
    return view;
}

/* Leaves the tokens' features in the stream, and their keys and values in the caches. */
static void run_layers(const llama *model, int64_t count) {
    const ef_exec *exec = &model->on.exec;
    const ef_tensor tokens = EF_TENSOR(model->step->tokens, EF_I32, model->on.id, 1, count);
    const ef_tensor positions = EF_TENSOR(model->step->positions, EF_I32, model->on.id, count);
    const ef_tensor length = EF_TENSOR(&model->step->length, EF_I32, model->on.id, 1);
    const ef_tensor stream = slice(&model->stream, 1, 0, count);
    const ef_tensor turns = slice(&model->turns, 0, 0, count);
    const ef_tensor cos = slice(&turns, 1, 0, model->head_dim);
    const ef_tensor sin = slice(&turns, 1, model->head_dim, model->head_dim);
    check(ef_embedding(
        EF_ARGS(ef_embedding_args, .indices = &tokens, .weight = model->embedding, .y = &stream),
        exec));
    check(ef_embedding(
        EF_ARGS(ef_embedding_args, .indices = &positions, .weight = &model->all_turns, .y = &turns),
        exec));

    const ef_dtype dtype = model->embedding->dtype;
    for (const layer *own = model->layers; own < model->layers + model->layer_count; own++) {
        const bool has_head_norms = own->q_norm.weight;
        check(ef_attention_block(
            EF_ARGS(ef_attention_block_args, .x = &stream, .y = &stream, .dtype = dtype,
                    .norm_before = &own->attention_norm, .q = &own->q, .k = &own->k, .v = &own->v,
                    .output = &own->output, .head_dim = model->head_dim,
                    .q_norm = has_head_norms ? &own->q_norm : NULL,
                    .k_norm = has_head_norms ? &own->k_norm : NULL, .cos = &cos, .sin = &sin,
                    .key_cache = &own->keys, .value_cache = &own->values, .positions = &positions,
                    .key_lengths = &length, .bottom_right = 1),
            exec));
        check(ef_mlp_block(EF_ARGS(ef_mlp_block_args, .x = &stream, .y = &stream, .dtype = dtype,
                                   .norm_before = &own->mlp_norm, .gate = &own->gate,
                                   .up = &own->up, .down = &own->down, .activation = EF_SILU),
                           exec));
    }
}

/* The head chooses the token without storing the logits, and advances the state itself. */
static void predict(const llama *model, int64_t row) {
    const ef_tensor *state = model->temperature.given ? &model->state : NULL;
    ef_tensor last;
    check(ef_select(&model->stream, 1, row, &last));
    check(
        ef_norm(EF_ARGS(ef_norm_args, .x = &last, .norm = &model->last_norm, .y = &model->features),
                &model->on.exec));
    check(ef_linear_sample(EF_ARGS(ef_linear_sample_args, .x = &model->features,
                                   .weight = model->head, .state = state, .next_state = state,
                                   .temperature = model->temperature,
                                   .prediction = &model->prediction),
                           &model->on.exec));
}

static void decode(const void *model) {
    run_layers(model, 1);
    predict(model, 0);
}

static void start_step(llama *model, const int32_t *tokens, int64_t count) {
    const int64_t words = model->embedding->shape[0];
    step next = {.length = model->length};
    for (int64_t i = 0; i < count; i++) {
        if (tokens[i] >= words)
            fail("token %d is not among the model's %" PRId64, tokens[i], words);
        next.tokens[i] = tokens[i];
        next.positions[i] = next.length++;
    }
    model->length = next.length;
    model->on.upload(&model->on, model->step, &next, sizeof next);
}

int32_t read_tokens(llama *model, const int32_t *tokens, int64_t count) {
    for (; count > CHUNK; tokens += CHUNK, count -= CHUNK) {
        start_step(model, tokens, CHUNK);
        run_layers(model, CHUNK);
    }
    start_step(model, tokens, count);
    if (count == 1 && model->graph) {
        model->on.replay(&model->on, model->graph);
    } else {
        run_layers(model, count);
        predict(model, count - 1);
    }
    int32_t token = 0;
    model->on.download(&model->on, &token, model->prediction.data, sizeof token);
    if (token < 0) fail("the model's logits are not finite");
    return token;
}

/* ---- Opening --------------------------------------------------------------------------------- */

static void find_weights(llama *model, const checkpoint *files, int64_t capacity) {
    const cJSON *config = files->config;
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
}

llama *open_llama(checkpoint *files, device on, int64_t capacity, sampling choice) {
    check_type(files->config, capacity);
    for (size_t i = 0; on.id != EF_CPU && i < files->count; i++)
        files->tensors[i].tensor = copied_to(&on, files->tensors[i].tensor);
    llama *model = allocate(1, sizeof *model);
    model->on = on;
    model->temperature = (ef_number){choice.temperature, choice.temperature > 0};
    find_weights(model, files, capacity);

    const int64_t width = model->embedding->shape[1];
    const ef_tensor turns = find_turns(files->config, capacity, model->head_dim);
    model->all_turns = copied_to(&on, turns);
    free(turns.data);
    model->step = on.allocate(sizeof *model->step);
    model->turns = NEW_TENSOR(&on, EF_F32, CHUNK, 2 * model->head_dim);
    model->stream = NEW_TENSOR(&on, EF_F32, 1, CHUNK, width);
    model->features = NEW_TENSOR(&on, model->head->dtype, 1, width);
    int64_t state[] = {choice.seed, 0};
    model->state = copied_to(&on, EF_TENSOR(state, EF_I64, EF_CPU, 2));
    model->prediction = NEW_TENSOR(&on, EF_I32, 1);
    if (on.capture) model->graph = on.capture(&on, decode, model);
    return model;
}

double weight_bytes(const llama *model) { return model->weight_bytes; }

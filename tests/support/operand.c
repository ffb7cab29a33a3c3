#include "operand.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "check.h"
#include "parallel.h"
#include "target.h"

enum { GUARD_BYTES = 256, JUNK_STRIDE = 1000003, FAR_STRIDE = (1 << 30) + 8 };

int64_t element_count(const operand *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->layout.rank; axis++) count *= tensor->layout.shape[axis];
    return count;
}

int64_t place_of(const operand *tensor, int64_t index) {
    int64_t place = tensor->origin;
    for (int64_t axis = tensor->layout.rank - 1; axis >= 0; axis--) {
        place += index % tensor->layout.shape[axis] * tensor->layout.strides[axis];
        index /= tensor->layout.shape[axis];
    }
    return place;
}

/* The elements as lines along the last axis. */
static int64_t line_length(const operand *tensor) {
    return tensor->layout.rank ? tensor->layout.shape[tensor->layout.rank - 1] : 1;
}

static int64_t line_stride(const operand *tensor) {
    return tensor->layout.rank ? tensor->layout.strides[tensor->layout.rank - 1] : 0;
}

static void for_each_line(const operand *tensor, ef_task task, void *argument) {
    const int64_t length = line_length(tensor);
    if (length) parallel(element_count(tensor) / length, 20 + 5 * length, task, argument);
}

/* ---- Layout ---------------------------------------------------------------------------------- */

static int64_t buffer_extent(const operand *tensor, int64_t axis) {
    return tensor->layout.shape[axis] * (axis + 1 == tensor->halved_axis ? 2 : 1);
}

/* The axis that comes `level` steps out from the innermost one in memory. */
static int64_t axis_at_level(const operand *tensor, int64_t level) {
    const int64_t last = tensor->layout.rank - 1;
    if (last < 1) return 0;
    if ((tensor->flags & CHANNELS_LAST) && level < last) return level ? last + 1 - level : 1;
    if (tensor->flags & TRANSPOSED) return level < 2 ? last - 1 + level : last - level;
    if ((tensor->flags & TOKENS_OUTSIDE) && (level == 1 || level == 2)) return last - 3 + level;
    if ((tensor->flags & ROWS_OUTERMOST) && level > 0)
        return level == last ? last - 1 : last - 1 - level;
    return last - level;
}

static void draw_strides(operand *tensor) {
    ef_tensor *layout = &tensor->layout;
    uint64_t counter = scramble(tensor->layout_seed);
    int64_t order[EF_MAX_RANK] = {0};
    for (int64_t axis = 0; axis < layout->rank; axis++) {
        const uint64_t place = scramble(counter++) % (uint64_t)(axis + 1);
        order[axis] = order[place];
        order[place] = axis;
    }
    const int64_t gaps[] = {0, 0, 0, 0, 1, 2, 3, 8};
    int64_t stride = 1;
    for (int64_t level = 0; level < layout->rank; level++) {
        const int64_t axis = order[level];
        const uint64_t bits = scramble(counter++);
        if (islower((unsigned char)tensor->axes[axis])) continue;
        if (buffer_extent(tensor, axis) > 1)
            stride += gaps[bits / 4 % COUNT(gaps)] / (level ? 1 : 2);
        if (tensor->tangled) stride = (int64_t)(bits / 32 % (uint64_t)(stride + 1));
        layout->strides[axis] = bits % 4 ? stride : -stride;
        stride *= buffer_extent(tensor, axis) ? buffer_extent(tensor, axis) : 1;
    }
}

static void follow_flags(operand *tensor) {
    ef_tensor *layout = &tensor->layout;
    const unsigned flags = tensor->flags;
    int64_t stride = flags & STEPPED ? 2 : 1;
    for (int64_t level = 0; level < layout->rank; level++) {
        const int64_t axis = axis_at_level(tensor, level);
        if (islower((unsigned char)tensor->axes[axis])) continue;
        layout->strides[axis] = stride;
        if (buffer_extent(tensor, axis) > 1) stride *= buffer_extent(tensor, axis);
        if (level == 0 && (flags & (PADDED | FAR_ROWS))) stride = (stride + 15) / 8 * 8;
        if (level == 0 && (flags & ODD)) stride += 1 + stride % 2;
        if (level > 0 && (flags & GAPPED)) stride += 8;
    }
    for (int64_t axis = 0; axis < layout->rank; axis++) {
        if (((flags & MIRRORED) && axis == layout->rank - 1) ||
            ((flags & FLIPPED) && axis == layout->rank - 2) || ((flags & REVERSED) && axis == 0))
            layout->strides[axis] *= -1;
        if ((flags & JUNK_STRIDES) && buffer_extent(tensor, axis) == 1)
            layout->strides[axis] = -JUNK_STRIDE;
    }
}

/* Far rows are close together in the images. This many more elements part them on the target. */
static int64_t hidden_gap(const operand *tensor) {
    return tensor->flags & FAR_ROWS ? FAR_STRIDE - tensor->layout.strides[0] : 0;
}

static int64_t memory_bytes(const operand *tensor) {
    return (tensor->length + hidden_gap(tensor) * (tensor->layout.shape[0] - 1)) * size_of(tensor);
}

static void share_buffer(operand *tensor, const operand *twin) {
    const int64_t axis = twin->halved_axis - 1;
    const bool moves = tensor->other_half && twin->view.data;
    const int64_t offset = moves ? twin->layout.shape[axis] * twin->layout.strides[axis] : 0;
    tensor->layout = twin->layout;
    tensor->origin = twin->origin + offset;
    tensor->length = twin->length;
    tensor->before = twin->before;
    tensor->after = twin->after;
    tensor->view = twin->view;
    if (moves) tensor->view.data = (char *)twin->view.data + offset * size_of(twin);
}

static void allocate_buffer(operand *tensor) {
    const int64_t size = size_of(tensor);
    tensor->before = allocate((size_t)tensor->length, (size_t)size);
    tensor->after = allocate((size_t)tensor->length, (size_t)size);
    memset(tensor->before, POISON, (size_t)(tensor->length * size));
    tensor->memory = target_allocate(memory_bytes(tensor));
    tensor->view = tensor->layout;
    tensor->view.device = target.device;
    tensor->view.data = element_count(tensor) ? tensor->memory + tensor->origin * size : NULL;
    tensor->view.strides[0] += hidden_gap(tensor);
}

void create_operand(operand *tensor, bool tight) {
    if (tensor->twin) {
        share_buffer(tensor, tensor->twin);
        return;
    }
    const int64_t size = size_of(tensor);
    if (tensor->layout_seed)
        draw_strides(tensor);
    else
        follow_flags(tensor);
    const bool empty = element_count(tensor) == 0;
    int64_t below = 0;
    int64_t above = 0;
    for (int axis = 0; axis < tensor->layout.rank && !empty; axis++) {
        const int64_t reach = (buffer_extent(tensor, axis) - 1) * tensor->layout.strides[axis];
        if (reach < 0)
            below -= reach;
        else
            above += reach;
    }
    const int64_t guard = tight ? 0 : GUARD_BYTES / size;
    tensor->origin = guard + ((tensor->flags & SHIFTED) != 0) + below;
    tensor->length = tensor->origin + above + 1;
    /* A whole number of guard bands, which keeps the start of a CPU allocation aligned. */
    if (!tight) tensor->length = (tensor->length / guard + 2) * guard;

    allocate_buffer(tensor);
}

void move_into(operand *host, operand *guest, int64_t distance) {
    destroy_operand(host);
    destroy_operand(guest);
    const int64_t size = size_of(guest);
    int64_t shift = (host->origin * size_of(host) + distance) / size - guest->origin;
    if (shift < 0) shift = 0;
    int64_t bytes = (guest->length + shift) * size;
    if (bytes < host->length * size_of(host)) bytes = host->length * size_of(host);
    bytes = (bytes + 7) / 8 * 8;

    host->length = bytes / size_of(host);
    allocate_buffer(host);
    guest->twin = host;
    guest->origin += shift;
    guest->length = bytes / size;
    guest->before = host->before;
    guest->after = host->after;
    if (guest->view.data) guest->view.data = host->memory + guest->origin * size;
}

void destroy_operand(operand *tensor) {
    free(tensor->expected);
    if (tensor->twin) return;
    target_release(tensor->memory, memory_bytes(tensor));
    free(tensor->before);
    free(tensor->after);
}

/* ---- Contents -------------------------------------------------------------------------------- */

typedef struct filling {
    const operand *tensor;
    uint64_t seed;
} filling;

/* In units of the amplitude. A channel is a place on the last axis, and is the same in every
 * tensor.
 */
static double random_value(unsigned flags, uint64_t counter, uint64_t channel) {
    double value = uniform(counter);
    if (flags & OUTLIERS) value *= channel % 16 == 3 ? 4 : 0.125;
    if (flags & COMMON) value += 2 * uniform(channel);
    if ((flags & PEAKED) && scramble(~counter) % 32 == 0) value += 6;
    return value;
}

static void randomize_line(void *argument, int64_t line) {
    const filling *job = argument;
    const operand *tensor = job->tensor;
    int64_t place = place_of(tensor, line * line_length(tensor));
    for (int64_t i = 0; i < line_length(tensor); i++, place += line_stride(tensor)) {
        const uint64_t counter = job->seed + (uint64_t)(place - tensor->origin);
        const bool masked = (tensor->flags & MASKED) && scramble(counter) % 4 == 0;
        const double value = random_value(tensor->flags, counter, (uint64_t)i);
        store_number(tensor->layout.dtype, tensor->before, place,
                     masked ? -INFINITY : tensor->center + tensor->amplitude * value);
    }
}

void randomize(operand *tensor, uint64_t seed) {
    for_each_line(tensor, randomize_line, &(filling){tensor, scramble(seed)});
}

static void transfer(const operand *tensor, bool to_target) {
    if (tensor->twin) return;
    const int64_t size = size_of(tensor);
    const int64_t pieces = tensor->flags & FAR_ROWS ? tensor->layout.shape[0] : 1;
    for (int64_t piece = 0, start = 0; piece < pieces; piece++) {
        const int64_t end = piece + 1 < pieces
                                ? tensor->origin + (piece + 1) * tensor->layout.strides[0]
                                : tensor->length;
        char *memory = tensor->memory + (start + piece * hidden_gap(tensor)) * size;
        if (to_target)
            target_copy(memory, tensor->before + start * size, (end - start) * size);
        else
            target_copy(tensor->after + start * size, memory, (end - start) * size);
        start = end;
    }
}

void upload(const operand *tensor) { transfer(tensor, true); }
void download(const operand *tensor) { transfer(tensor, false); }

void adopt_contents(const operand *tensor) {
    download(tensor);
    memcpy(tensor->before, tensor->after, (size_t)(tensor->length * size_of(tensor)));
}

/* ---- Checks ---------------------------------------------------------------------------------- */

/* A zero without error is exact by rule. Anything else may also be rounded for output, and flushed
 * to zero below the normal range of the arithmetic. */
static double bound_of(ef_dtype dtype, estimate want) {
    if (!isfinite(want.value) || (want.value == 0 && want.error == 0)) return 0;
    return want.error + spacing(dtype, want.value) + (dtype == EF_F64 ? DBL_MIN : FLT_MIN);
}

static bool agrees(ef_dtype dtype, double got, estimate want) {
    if (isnan(got) || isnan(want.value)) return isnan(got) && isnan(want.value);
    if (isinf(got) || isinf(want.value)) return got == round_to(dtype, want.value);
    return fabs(got - want.value) <= bound_of(dtype, want);
}

typedef struct comparison {
    const operand *tensor;
    _Atomic int64_t bad, not_numbers;
} comparison;

static void compare_line(void *argument, int64_t line) {
    comparison *job = argument;
    const operand *tensor = job->tensor;
    int64_t bad = 0;
    int64_t not_numbers = 0;
    int64_t place = place_of(tensor, line * line_length(tensor));
    for (int64_t i = line_length(tensor); i > 0; i--, place += line_stride(tensor)) {
        const double got = load_number(tensor->layout.dtype, tensor->after, place);
        if (agrees(tensor->layout.dtype, got, tensor->expected[place])) continue;
        bad++;
        not_numbers += isnan(got) != 0;
    }
    if (bad == 0) return;
    job->bad += bad;
    job->not_numbers += not_numbers;
}

/* The row-major index of the first wrong element met from one end. There must be one. */
static int64_t find_wrong(const operand *tensor, int64_t index, int64_t step) {
    for (;; index += step) {
        const int64_t place = place_of(tensor, index);
        const double got = load_number(tensor->layout.dtype, tensor->after, place);
        if (!agrees(tensor->layout.dtype, got, tensor->expected[place])) return index;
    }
}

static void append_index(char *text, const operand *tensor, int64_t index) {
    int64_t inner = element_count(tensor);
    for (int axis = 0; axis < tensor->layout.rank; axis++) {
        inner /= tensor->layout.shape[axis];
        append(text, "%s%" PRId64, axis ? "," : "", index / inner);
        index %= inner;
    }
}

bool check_elements(const operand *tensor, const char *context) {
    comparison job = {tensor, 0, 0};
    for_each_line(tensor, compare_line, &job);
    if (job.bad == 0) return true;

    const int64_t first = find_wrong(tensor, 0, 1);
    char range[TEXT_SIZE] = "[";
    append_index(range, tensor, first);
    append(range, "] to [");
    append_index(range, tensor, find_wrong(tensor, element_count(tensor) - 1, -1));
    const int64_t place = place_of(tensor, first);
    const estimate want = tensor->expected[place];
    return check(false,
                 "%s | %s: %" PRId64 " of %" PRId64 " bad (%" PRId64
                 " NaN), %s]; first got %.9g want %.9g bound %.2g",
                 context, tensor->name, (int64_t)job.bad, element_count(tensor),
                 (int64_t)job.not_numbers, range,
                 load_number(tensor->layout.dtype, tensor->after, place), want.value,
                 bound_of(tensor->layout.dtype, want));
}

double worst_error(const operand *tensor) {
    const ef_dtype dtype = tensor->layout.dtype;
    double worst = 0;
    for (int64_t i = 0, count = element_count(tensor); i < count; i++) {
        const int64_t place = place_of(tensor, i);
        const double got = load_number(dtype, tensor->after, place);
        const estimate want = tensor->expected[place];
        if (isfinite(got) && bound_of(dtype, want) > 0)
            worst = fmax(worst, fabs(got - want.value) / bound_of(dtype, want));
        else if (!agrees(dtype, got, want))
            return INFINITY;
    }
    return worst;
}

typedef struct restoration {
    const operand *tensor;
    char *image;
} restoration;

static void restore_line(void *argument, int64_t line) {
    const restoration *job = argument;
    const operand *tensor = job->tensor;
    const int64_t size = size_of(tensor);
    const int64_t run = line_stride(tensor) == 1 ? line_length(tensor) : 1;
    int64_t place = place_of(tensor, line * line_length(tensor));
    for (int64_t i = line_length(tensor); i > 0; i -= run, place += line_stride(tensor))
        memcpy(job->image + place * size, tensor->before + place * size, (size_t)(run * size));
}

bool check_untouched(const operand *tensor, const operand *const *writers, const char *context) {
    const int64_t size = size_of(tensor);
    const size_t bytes = (size_t)(tensor->length * size);
    char *image = tensor->after;
    const bool is_written = writers && *writers;
    if (is_written) image = memcpy(allocate(bytes, 1), tensor->after, bytes);
    for (; writers && *writers; writers++)
        for_each_line(*writers, restore_line, &(restoration){*writers, image});
    const bool same = memcmp(image, tensor->before, bytes) == 0;
    int64_t byte = 0;
    while (!same && image[byte] == tensor->before[byte]) byte++;
    if (is_written) free(image);
    return check(same, "%s | %s: stray write at element offset %" PRId64, context, tensor->name,
                 byte / size - tensor->origin);
}

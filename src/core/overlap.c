/* Whether two strided views share a byte.
 *
 * Count a's bytes up from its first and b's down from its last. They meet if and only if
 *     sum(stride[i] * index[i]) + byte = b.last - a.first
 * has a solution with every index within its extent, the sum running over the axes of both. That is
 * hard in general, but views of one dense buffer leave a depth-first search, largest stride first,
 * only a few choices per axis. */
#include "core/matrix.h"
#include "core/tensor.h"

enum { SEARCH_TRIES = 1 << 16 };

typedef struct term {
    int64_t stride, last_index;
    int64_t reach;   /* the largest sum of this term and all smaller ones */
    int64_t divisor; /* of this stride and all smaller ones */
} term;

typedef struct equation {
    term terms[2 * EF_MAX_RANK]; /* by increasing stride, in bytes */
    int count;
    int64_t last_byte;
    int tries_left;
} equation;

static void add_term(equation *sum, int64_t stride, int64_t last_index) {
    int place = sum->count++;
    for (; place > 0 && sum->terms[place - 1].stride > stride; place--)
        sum->terms[place] = sum->terms[place - 1];
    sum->terms[place] = (term){.stride = stride, .last_index = last_index};
}

static void add_axes(equation *sum, const ef_tensor *tensor) {
    const int64_t size = ef_element_size(tensor->dtype);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1)
            add_term(sum, ef_magnitude(tensor->strides[axis]) * size, tensor->shape[axis] - 1);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Drops strides of 0, joins equal ones, and fills in `reach` and `divisor`. */
static void prepare(equation *sum) {
    int count = 0;
    int64_t reach = sum->last_byte, divisor = 0;
    for (int i = 0; i < sum->count; i++) {
        term next = sum->terms[i];
        if (next.stride == 0) continue;
        next.reach = reach += next.stride * next.last_index;
        next.divisor = divisor = common_divisor(next.stride, divisor);
        if (count > 0 && sum->terms[count - 1].stride == next.stride)
            next.last_index += sum->terms[--count].last_index;
        sum->terms[count++] = next;
    }
    sum->count = count;
}

/* Whether the smallest `count` terms may add up to `target`, which is within their reach. */
static bool may_reach(equation *sum, int count, int64_t target) { // NOLINT(misc-no-recursion)
    if (count == 0) return true;
    const term *top = &sum->terms[count - 1];
    if (target % top->divisor > sum->last_byte) return false;

    const int64_t rest = count > 1 ? top[-1].reach : sum->last_byte;
    const int64_t last = ef_min(top->last_index, target / top->stride);
    for (int64_t index = ef_divide_up(ef_max(target - rest, 0), top->stride); index <= last;
         index++)
        if (--sum->tries_left < 0 || may_reach(sum, count - 1, target - index * top->stride))
            return true;
    return false;
}

bool ef_may_overlap(const ef_tensor *a, const ef_tensor *b) {
    const ef_span first = ef_span_of(a), second = ef_span_of(b);
    if (first.last < second.first || second.last < first.first) return false;

    equation sum = {.last_byte = ef_element_size(a->dtype) + ef_element_size(b->dtype) - 2,
                    .tries_left = SEARCH_TRIES};
    add_axes(&sum, a);
    add_axes(&sum, b);
    prepare(&sum);
    return may_reach(&sum, sum.count, (int64_t)(second.last - first.first));
}

/* Elements are distinct if every stride steps over all that the smaller ones reach. */
bool ef_may_overlap_itself(const ef_tensor *tensor) {
    equation sum;
    sum.count = 0;
    add_axes(&sum, tensor);
    int64_t reach = 0;
    for (int i = 0; i < sum.count; i++) {
        if (sum.terms[i].stride <= reach) return true;
        reach += sum.terms[i].stride * sum.terms[i].last_index;
    }
    return false;
}

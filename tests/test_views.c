/* The view functions, and which views of one buffer may be used together. */
#include "suites.h"
#include "support/trial.h"

#define LIST(...) ((const int64_t[]){__VA_ARGS__})

static float data[2 * 3 * 4];

static ef_tensor cube(void) { return EF_TENSOR(data, EF_F32, EF_CPU, 2, 3, 4); }

static bool is_view(const ef_tensor *view, int64_t offset, int64_t rank, const int64_t *shape,
                    const int64_t *strides) {
    bool same = view->data == data + offset && view->rank == rank && view->dtype == EF_F32 &&
                view->device == EF_CPU;
    for (int axis = 0; same && axis < rank; axis++)
        same = view->shape[axis] == shape[axis] &&
               (shape[axis] == 1 || view->strides[axis] == strides[axis]);
    return same;
}

static bool refused(ef_status status, const char *word) {
    return status == EF_INVALID_ARGUMENT && strstr(ef_last_error(), word);
}

static void dense_views(void) {
    ef_tensor view = cube();
    CHECK(is_view(&view, 0, 3, LIST(2, 3, 4), LIST(12, 4, 1)));
    view = ef_dense(data, EF_F32, EF_CPU, 0, NULL);
    CHECK(view.rank == 0 && view.data == data);

    const int64_t ones[EF_MAX_RANK + 1] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const ef_tensor bad[] = {
        ef_dense(data, EF_F32, EF_CPU, EF_MAX_RANK + 1, ones),
        ef_dense(data, EF_F32, EF_CPU, -1, ones),
        ef_dense(data, EF_F32, EF_CPU, 2, NULL),
        EF_TENSOR(data, EF_F32, EF_CPU, 2, -3),
        EF_TENSOR(data, EF_F32, EF_CPU, INT64_MAX, INT64_MAX, 4),
        EF_TENSOR(data, 0, EF_CPU, 2, 3),
    };
    for (int i = 0; i < COUNT(bad); i++)
        CHECK(refused(ef_transpose(&bad[i], 0, 0, &view), "tensor"));
}

static void slices(void) {
    const ef_tensor whole = cube();
    ef_tensor view;
    CHECK(!ef_slice(&whole, -1, 1, 2, 2, &view) &&
          is_view(&view, 1, 3, LIST(2, 3, 2), LIST(12, 4, 2)));
    CHECK(!ef_slice(&view, 1, 2, 3, -1, &view) &&
          is_view(&view, 9, 3, LIST(2, 3, 2), LIST(12, -4, 2)));
    CHECK(!ef_slice(&whole, 0, 2, 0, 1, &view) && view.shape[0] == 0);
    CHECK(!ef_select(&whole, 1, 2, &view) && is_view(&view, 8, 2, LIST(2, 4), LIST(12, 1)));

    CHECK(refused(ef_slice(&whole, 3, 0, 1, 1, &view), "axis"));
    CHECK(refused(ef_slice(&whole, -4, 0, 1, 1, &view), "axis"));
    CHECK(refused(ef_slice(&whole, 2, 1, 4, 1, &view), "ef_slice"));
    CHECK(refused(ef_slice(&whole, 2, 1, 3, -1, &view), "ef_slice"));
    CHECK(refused(ef_slice(&whole, 2, 0, -1, 1, &view), "ef_slice"));
    CHECK(refused(ef_slice(&whole, 2, 0, 3, INT64_MAX, &view), "ef_slice"));
    CHECK(refused(ef_select(&whole, 1, 3, &view), "index"));
    CHECK(refused(ef_select(NULL, 0, 0, &view), "tensor"));
    CHECK(refused(ef_select(&whole, 0, 0, NULL), "view"));
    CHECK(is_view(&view, 8, 2, LIST(2, 4), LIST(12, 1))); /* refusals wrote nothing */
}

static void chunks(void) {
    ef_tensor views[2] = {cube()};
    CHECK(refused(ef_chunk(&views[0], 1, 2, views), "ef_chunk"));
    CHECK(refused(ef_chunk(&views[0], 1, 0, views), "ef_chunk"));
    CHECK(ef_chunk(&views[0], -1, 2, views) == EF_OK);
    for (int64_t i = 0; i < 2; i++)
        CHECK(is_view(&views[i], 2 * i, 3, LIST(2, 3, 2), LIST(12, 4, 1)));
}

static void permutations(void) {
    ef_tensor view = cube();
    CHECK(!ef_transpose(&view, 0, -1, &view) &&
          is_view(&view, 0, 3, LIST(4, 3, 2), LIST(1, 4, 12)));
    CHECK(!ef_permute(&view, LIST(1, -1, 0), &view) &&
          is_view(&view, 0, 3, LIST(3, 2, 4), LIST(4, 12, 1)));
    CHECK(refused(ef_transpose(&view, 0, 3, &view), "axis"));
    CHECK(refused(ef_permute(&view, LIST(0, 1, 1), &view), "ef_permute"));
    CHECK(refused(ef_permute(&view, NULL, &view), "axes"));
}

static void broadcasts(void) {
    ef_tensor view = EF_TENSOR(data, EF_F32, EF_CPU, 3, 1);
    CHECK(refused(ef_broadcast(&view, 2, LIST(4, 5), &view), "ef_broadcast"));
    CHECK(refused(ef_broadcast(&view, 1, LIST(3), &view), "ef_broadcast"));
    CHECK(!ef_broadcast(&view, 3, LIST(2, 3, 5), &view) &&
          is_view(&view, 0, 3, LIST(2, 3, 5), LIST(0, 1, 0)));
}

static void reshapes(void) {
    const ef_tensor whole = cube();
    ef_tensor part;
    ef_tensor view;
    CHECK(!ef_reshape(&whole, 2, LIST(-1, 2), &view) &&
          is_view(&view, 0, 2, LIST(12, 2), LIST(2, 1)));
    CHECK(refused(ef_reshape(&whole, 2, LIST(5, 5), &view), "ef_reshape"));
    CHECK(refused(ef_reshape(&whole, 2, LIST(-1, -1), &view), "ef_reshape"));
    CHECK(refused(ef_reshape(&whole, 2, LIST(-1, 0), &view), "ef_reshape"));

    CHECK(ef_slice(&whole, 2, 0, 2, 1, &part) == EF_OK);
    CHECK(!ef_reshape(&part, 3, LIST(6, 1, 2), &view) &&
          is_view(&view, 0, 3, LIST(6, 1, 2), LIST(4, 0, 1)));
    CHECK(refused(ef_reshape(&part, 1, LIST(12), &view), "copy"));
    CHECK(ef_transpose(&whole, 1, 2, &part) == EF_OK);
    CHECK(!ef_reshape(&part, 4, LIST(2, 2, 2, 3), &view) &&
          is_view(&view, 0, 4, LIST(2, 2, 2, 3), LIST(12, 2, 1, 4)));
    CHECK(refused(ef_reshape(&part, 2, LIST(2, 12), &view), "copy"));

    const ef_tensor empty = EF_TENSOR(NULL, EF_F32, EF_CPU, 0, 4);
    CHECK(!ef_reshape(&empty, 3, LIST(2, 0, 7), &view) && view.rank == 3 && !view.data);
}

/* The bias of a fused projection is kept as [3, H, D], and its gradient is summed into that. */
static void bias_of_three_axes(void) {
    trial *t = open_trial("linear_backward M=9 N=24 K=8 dbias");
    ef_tensor *dbias = &t->operands[DBIAS].view;
    const ef_tensor stored = EF_TENSOR(dbias->data, EF_F32, target.device, 3, 2, 4);
    if (CHECK(ef_reshape(&stored, 1, LIST(-1), dbias) == EF_OK)) run_trial(t);
    close_trial(t);
}

/* ---- Overlap --------------------------------------------------------------------------------- */

static ef_status plan_softmax(const ef_tensor *x, const ef_tensor *y) {
    ef_query query = {.size = sizeof query};
    return ef_softmax(EF_ARGS(ef_softmax_args, .x = x, .y = y), EF_ARGS(ef_exec, .query = &query));
}

static void disjoint_views_are_accepted(void) {
    const ef_tensor whole = cube();
    ef_tensor parts[3];
    for (int axis = 0; axis < 3; axis++) {
        CHECK(ef_chunk(&whole, axis, axis == 1 ? 3 : 2, parts) == EF_OK);
        CHECK(plan_softmax(&parts[0], &parts[1]) == EF_OK);
        for (int i = 0; i < 2; i++) CHECK(ef_permute(&parts[i], LIST(2, 0, 1), &parts[i]) == EF_OK);
        CHECK(plan_softmax(&parts[1], &parts[0]) == EF_OK);
    }
    CHECK(!ef_slice(&whole, 2, 0, 2, 2, &parts[0]) && !ef_slice(&whole, 2, 3, 2, -2, &parts[1]));
    CHECK(plan_softmax(&parts[0], &parts[1]) == EF_OK);
    CHECK(plan_softmax(&whole, &whole) == EF_OK);
}

static int64_t random_below(uint64_t *counter, int64_t limit) {
    return (int64_t)(scramble((*counter)++) % (uint64_t)limit);
}

/* A [3, 4] view of the middle of `buffer`, whose elements it counts in `uses`. */
static ef_tensor random_view(uint64_t *counter, float *buffer, int *uses) {
    const int64_t start = 45 + random_below(counter, 30);
    ef_tensor view = EF_TENSOR(buffer + start, EF_F32, EF_CPU, 3, 4);
    for (int axis = 0; axis < 2; axis++) view.strides[axis] = random_below(counter, 19) - 9;
    for (int64_t i = 0; i < 12; i++)
        uses[start + i / 4 * view.strides[0] + i % 4 * view.strides[1]]++;
    return view;
}

static void overlapping_views_are_refused(void) {
    static float buffer[128];
    uint64_t counter = 0;
    int accepted = 0;
    for (int round = 0; round < 20000; round++) {
        int reads[COUNT(buffer)] = {0};
        int writes[COUNT(buffer)] = {0};
        const ef_tensor x = random_view(&counter, buffer, reads);
        const ef_tensor y = random_view(&counter, buffer, writes);
        const bool in_place =
            x.data == y.data && x.strides[0] == y.strides[0] && x.strides[1] == y.strides[1];
        bool overlaps = false;
        for (int i = 0; i < COUNT(buffer); i++)
            overlaps |= writes[i] > 1 || (writes[i] && reads[i] && !in_place);
        const ef_status status = plan_softmax(&x, &y);
        check(!overlaps || status == EF_INVALID_ARGUMENT, "round %d was accepted", round);
        accepted += status == EF_OK;
    }
    CHECK(accepted > 1000);

    /* The same address and strides, but elements of another size. */
    const ef_tensor wide = EF_TENSOR(buffer, EF_F32, EF_CPU, 3, 4);
    const ef_tensor narrow = EF_TENSOR(buffer, EF_BF16, EF_CPU, 3, 4);
    CHECK(plan_softmax(&narrow, &wide) == EF_INVALID_ARGUMENT);
}

void test_views(void) {
    if (start_test("views: dense")) dense_views();
    if (start_test("views: slice and select")) slices();
    if (start_test("views: chunk")) chunks();
    if (start_test("views: transpose and permute")) permutations();
    if (start_test("views: broadcast")) broadcasts();
    if (start_test("views: reshape")) reshapes();
    if (start_test("views: a bias of three axes")) bias_of_three_axes();
    if (start_test("overlap: disjoint views")) disjoint_views_are_accepted();
    if (start_test("overlap: random views")) overlapping_views_are_refused();
}

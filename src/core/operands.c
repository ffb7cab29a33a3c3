#include "core/operands.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "core/tensor.h"

/* The operands that are present. */
typedef struct operand_list {
    const ef_operand *items[EF_TABLE_SIZE];
    int count;
} operand_list;

/* Null if the operand's dtype is among them. */
static const char *wanted_dtypes(const ef_operand *operand) {
    const ef_dtype dtype = operand->tensor->dtype;
    if (operand->flags & EF_BOOLEAN) return dtype == EF_BOOL ? NULL : "bool";
    if (operand->flags & EF_INDICES) return ef_is_integer(dtype) ? NULL : "i32 or i64";
    if (operand->flags & EF_NUMERIC) return dtype != EF_BOOL ? NULL : "a floating or integer one";
    return ef_is_float(dtype) ? NULL : "a floating one";
}

static int64_t count_repeats(const ef_tensor *tensor) {
    int64_t repeats = 1;
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->strides[axis] == 0) repeats *= tensor->shape[axis];
    return repeats;
}

static bool check_tensor(ef_call *call, const ef_operand *operand, const ef_operand *first) {
    const ef_tensor *tensor = operand->tensor;
    const char *fault = ef_tensor_fault(tensor);
    if (fault) return ef_refuse(call, "%s %s", operand->name, fault);
    const char *dtypes = wanted_dtypes(operand);
    if (dtypes)
        return ef_refuse(call, "%s has dtype %s; it must be %s", operand->name,
                         ef_dtype_name(tensor->dtype), dtypes);
    call->device = first->tensor->device;
    if (tensor->device != call->device)
        return ef_refuse(call, "%s is on another device (%s) than %s (%s)", operand->name,
                         ef_device_text(tensor->device).text, first->name,
                         ef_device_text(call->device).text);
    if (!tensor->data && !call->exec.query && !ef_is_empty(tensor))
        return ef_refuse(call, "%s has shape %s, but null data", operand->name,
                         ef_shape_of(operand->tensor).text);
    if ((uintptr_t)tensor->data & (uintptr_t)(ef_element_size(tensor->dtype) - 1))
        return ef_refuse(call, "%s has data that is not aligned for %s", operand->name,
                         ef_dtype_name(tensor->dtype));
    if (count_repeats(tensor) > EF_MAX_REPEATS && !ef_is_empty(tensor))
        return ef_refuse(
            call, "%s has shape %s, and strides of 0 that repeat each element over 2^38 times",
            operand->name, ef_shape_of(operand->tensor).text);
    if (operand->flags & EF_BATCH_BROADCASTS && tensor->rank < 2)
        return ef_refuse(call, "%s has shape %s, but needs a rank of 2 or more", operand->name,
                         ef_shape_of(operand->tensor).text);
    return true;
}

/* Lists the operands that are present and checks each. Gives the arithmetic's dtype, or 0. */
static ef_dtype check_tensors(ef_call *call, const ef_operand *operands, int count,
                              operand_list *list) {
    ef_dtype arithmetic = EF_F32;
    list->count = 0;
    if (call->status != EF_OK) return 0;
    for (const ef_operand *operand = operands; operand < operands + count; operand++) {
        if (!operand->tensor) {
            if (operand->flags & EF_REQUIRED) return ef_refuse(call, "%s is null", operand->name);
            continue;
        }
        list->items[list->count++] = operand;
        if (!check_tensor(call, operand, list->items[0])) return 0;
        if (!(operand->flags & (EF_STATISTIC | EF_NUMERIC)) && operand->tensor->dtype == EF_F64)
            arithmetic = EF_F64;
    }
    for (int i = 0; i < list->count; i++) {
        const ef_operand *operand = list->items[i];
        if (operand->flags & EF_STATISTIC && operand->tensor->dtype != arithmetic &&
            !(operand->flags & EF_MAY_NARROW && arithmetic == EF_F32 &&
              operand->tensor->dtype != EF_F64))
            return ef_refuse(call, "%s has dtype %s, but must be %s here", operand->name,
                             ef_dtype_name(operand->tensor->dtype), ef_dtype_name(arithmetic));
    }
    call->has_f64 |= arithmetic == EF_F64;
    return arithmetic;
}

static inline ef_form form_of(const ef_operand *operand) {
    static const uint8_t bits[] = {['K'] = 1 << EF_AXIS_K, ['M'] = EF_FORM_M, ['N'] = EF_FORM_N};
    const unsigned char *letters = (const void *)operand->axes;
    return letters[0] ? bits[letters[0]] | bits[letters[1]] : 0;
}

static bool may_stretch(const ef_operand *operand, int axis) {
    return operand->flags & EF_BROADCASTS ||
           (operand->flags & EF_BATCH_BROADCASTS && axis >= EF_AXIS_BATCH);
}

/* Which operand gave each axis its extent, and how many axes they have between them. */
typedef struct extent_sources {
    const ef_operand *of[EF_MAX_AXES];
    int axis_count;
    int along; /* where the columns lie until the views are made, in ef_bind_along; otherwise 0 */
} extent_sources;

static bool has_axis(const extent_sources *sources, ef_form form, int axis) {
    if (!sources->along) return axis >= EF_AXIS_BATCH || form >> axis & 1;
    return axis != EF_AXIS_K && form & (axis == sources->along ? EF_FORM_N : EF_FORM_M);
}

/* The next axis of the space that a form has. A tensor's axes, last first, lie along these. */
static int next_axis(const extent_sources *sources, ef_form form, int axis) {
    do axis++;
    while (axis < EF_MAX_AXES && !has_axis(sources, form, axis));
    return axis;
}

static void define_extents(const operand_list *list, ef_space *space, extent_sources *sources) {
    for (int axis = 0; axis < EF_MAX_AXES; axis++) space->extents[axis] = 1;
    for (int i = 0; i < list->count; i++) {
        const ef_operand *operand = list->items[i];
        if (!(operand->flags & EF_DEFINES)) continue;
        const ef_form form = form_of(operand);
        int axis = -1;
        for (int64_t own = operand->tensor->rank - 1; own >= 0; own--) {
            axis = next_axis(sources, form, axis);
            const ef_operand *source = sources->of[axis];
            if (source && !(space->extents[axis] == 1 && may_stretch(source, axis))) continue;
            space->extents[axis] = operand->tensor->shape[own];
            sources->of[axis] = operand;
        }
        sources->axis_count = (int)ef_max(sources->axis_count, axis + 1);
    }
    space->rank = (int)ef_max(sources->axis_count, EF_AXIS_BATCH + 1);
}

__attribute__((cold)) static bool refuse_shape(ef_call *call, const ef_operand *operand,
                                               const ef_space *space, const extent_sources *sources,
                                               const ef_operand *source) {
    if (source && operand->flags & EF_BATCH_BROADCASTS)
        return ef_refuse(call, "%s has shape %s, which does not fit %s's %s", operand->name,
                         ef_shape_of(operand->tensor).text, source->name,
                         ef_shape_of(source->tensor).text);

    int64_t wanted[EF_MAX_AXES], *first = wanted + EF_MAX_AXES;
    for (int axis = -1; (axis = next_axis(sources, form_of(operand), axis)) < sources->axis_count;)
        *--first = space->extents[axis];
    const bool stretches = operand->flags & (EF_BROADCASTS | EF_BATCH_BROADCASTS);
    return ef_refuse(call, "%s has shape %s, but must %s %s", operand->name,
                     ef_shape_of(operand->tensor).text, stretches ? "broadcast to" : "be",
                     ef_shape_text(wanted + EF_MAX_AXES - first, first).text);
}

static bool make_view(ef_call *call, const ef_operand *operand, const ef_space *space,
                      const extent_sources *sources, ef_view *view) {
    const ef_tensor *tensor = operand->tensor;
    view->data = ef_data_of(tensor);
    view->dtype = tensor->dtype;
    view->form = form_of(operand);
    view->output = operand->flags & EF_OUTPUT;
    for (int axis = 0; axis < space->rank; axis++) view->strides[axis] = 0;

    int axis = next_axis(sources, view->form, -1);
    for (int64_t own = tensor->rank - 1; own >= 0;
         own--, axis = next_axis(sources, view->form, axis)) {
        if (axis >= sources->axis_count) return refuse_shape(call, operand, space, sources, NULL);
        const int64_t extent = tensor->shape[own];
        if (extent != space->extents[axis] && !(extent == 1 && may_stretch(operand, axis)))
            return refuse_shape(call, operand, space, sources, sources->of[axis]);
        if (extent > 1) view->strides[axis] = tensor->strides[own];
    }
    return axis >= sources->axis_count || may_stretch(operand, axis) ||
           refuse_shape(call, operand, space, sources, NULL);
}

/* Broadcasting can make the space far larger than any one tensor. */
static bool check_size(ef_call *call, const ef_space *space) {
    int64_t bytes = sizeof(double);
    for (int axis = EF_AXIS_COLUMNS; axis < space->rank; axis++)
        bytes = ef_times(bytes, ef_max(space->extents[axis], 1));
    return ef_require(call, bytes <= EF_MAX_BYTES,
                      "the operands broadcast to a shape whose byte count overflows");
}

static bool check_pair(ef_call *call, const ef_operand *output, const ef_operand *other) {
    const bool in_place = output->flags & other->flags & EF_IN_PLACE && !(other->flags & EF_OUTPUT);
    if (in_place && ef_same_view(output->tensor, other->tensor)) return true;
    if (!ef_may_overlap(output->tensor, other->tensor)) return true;
    return ef_refuse(call, "%s overlaps %s%s", output->name, other->name,
                     in_place ? " without being the very same view" : "");
}

static bool check_overlaps(ef_call *call, const operand_list *list) {
    const ef_operand *held[EF_TABLE_SIZE + 1];
    ef_span spans[EF_TABLE_SIZE + 1];
    int count = 0;
    for (int i = 0; i < list->count; i++) {
        const ef_operand *operand = list->items[i];
        if (ef_is_empty(operand->tensor)) continue;
        if (operand->flags & EF_OUTPUT && ef_may_overlap_itself(operand->tensor))
            return ef_refuse(call,
                             "%s is an output, but its elements overlap: shape %s, strides %s",
                             operand->name, ef_shape_of(operand->tensor).text,
                             ef_shape_text(operand->tensor->rank, operand->tensor->strides).text);
        if (operand->tensor->data) held[count++] = operand;
    }

    ef_tensor bytes;
    const ef_operand workspace = {"exec.workspace", &bytes, "N", EF_OUTPUT};
    if (call->exec.workspace_size > 0) {
        bytes = EF_TENSOR(call->exec.workspace, EF_BOOL, call->device,
                          (int64_t)call->exec.workspace_size);
        held[count++] = &workspace;
    }

    for (int i = 0; i < count; i++) spans[i] = ef_span_of(held[i]->tensor);
    for (int i = 0; i < count; i++) {
        if (!(held[i]->flags & EF_OUTPUT)) continue;
        for (int j = 0; j < count; j++)
            if (j != i && spans[i].first <= spans[j].last && spans[j].first <= spans[i].last &&
                !check_pair(call, held[i], held[j]))
                return false;
    }
    return true;
}

static bool make_space(ef_call *call, const ef_operand *operands, int count,
                       const operand_list *list, int along, ef_space *space) {
    space->view_count = count;
    for (int slot = 0; slot < count; slot++) space->views[slot].dtype = 0;

    extent_sources sources = {.along = along};
    define_extents(list, space, &sources);
    for (int i = 0; i < list->count; i++)
        if (!make_view(call, list->items[i], space, &sources,
                       &space->views[list->items[i] - operands]))
            return false;
    return check_size(call, space) && check_overlaps(call, list);
}

bool ef_bind(ef_call *call, const ef_operand *operands, int count, ef_space *space) {
    operand_list list;
    space->arithmetic = check_tensors(call, operands, count, &list);
    return space->arithmetic && make_space(call, operands, count, &list, 0, space);
}

bool ef_bind_along(ef_call *call, const ef_operand *operands, int count, ef_integer axis,
                   ef_space *space) {
    operand_list list;
    space->arithmetic = check_tensors(call, operands, count, &list);
    if (!space->arithmetic) return false;

    const ef_operand *shaper = operands;
    while (!shaper->tensor || !(shaper->flags & EF_DEFINES)) shaper++;
    const int64_t rank = shaper->tensor->rank, index = ef_read_integer(call, "axis", axis, -1);
    if (index < -rank || index >= rank)
        return ef_refuse(call, "axis %" PRId64 " is out of range: %s has rank %" PRId64, index,
                         shaper->name, rank);
    const int along = (int)(index < 0 ? -index : rank - index);
    if (!make_space(call, operands, count, &list, along, space)) return false;
    for (int place = along; place > EF_AXIS_COLUMNS; place--) ef_swap_axes(space, place, place - 1);
    return true;
}

/* ---- Named axes ------------------------------------------------------------------------------ */

/* Lets the operand define M, if it is the first to have that. Gives the rank that its axes add up
 * to. */
static int64_t find_rank(const ef_operand *operand, ef_named_axes *named) {
    const char *rows = strchr(operand->axes, 'M');
    const int64_t letters = (int64_t)strlen(operand->axes);
    if (!rows) return letters;
    if (!named->sources['M']) {
        named->sources['M'] = operand;
        named->extents['M'] = ef_max(operand->tensor->rank - (letters - 1), 0);
        named->rows = operand->tensor->shape + (rows - operand->axes);
    }
    return letters - 1 + named->extents['M'];
}

static bool match_axes(ef_call *call, const ef_operand *operand, ef_named_axes *named) {
    const ef_tensor *tensor = operand->tensor;
    const bool stretches = operand->flags & EF_BROADCASTS;
    const int64_t rank = find_rank(operand, named), missing = rank - tensor->rank;
    if (stretches ? missing < 0 : missing != 0)
        return ef_refuse(call, "%s has shape %s, but needs a rank of %" PRId64, operand->name,
                         ef_shape_of(tensor).text, rank);

    int64_t wanted[EF_MAX_AXES], axis = 0;
    const ef_operand *misfit = NULL;
    for (const unsigned char *letter = (const void *)operand->axes; *letter; letter++) {
        if (!named->sources[*letter]) {
            named->sources[*letter] = operand;
            named->extents[*letter] = axis < missing ? 1 : tensor->shape[axis - missing];
        }
        for (int64_t i = 0; i < (*letter == 'M' ? named->extents['M'] : 1); i++, axis++) {
            wanted[axis] = *letter == 'M' ? named->rows[i] : named->extents[*letter];
            const int64_t extent = axis < missing ? 1 : tensor->shape[axis - missing];
            if (extent != wanted[axis] && !(stretches && extent == 1))
                misfit = named->sources[*letter];
        }
    }
    return !misfit || ef_refuse(call, "%s has shape %s, but must %s %s to fit %s", operand->name,
                                ef_shape_of(tensor).text, stretches ? "broadcast to" : "be",
                                ef_shape_text(rank, wanted).text, misfit->name);
}

bool ef_name_axes(ef_call *call, const ef_operand *operands, int count, ef_named_axes *named) {
    for (int letter = 'A'; letter <= 'Z'; letter++) named->sources[letter] = NULL;
    for (int defines = 1; defines >= 0; defines--)
        for (const ef_operand *operand = operands; operand < operands + count; operand++)
            if (operand->tensor && operand->axes &&
                ((operand->flags & EF_DEFINES) != 0) == defines &&
                !match_axes(call, operand, named))
                return false;
    return true;
}

bool ef_bind_named(ef_call *call, const ef_operand *operands, int count, ef_named_axes *named) {
    operand_list list;
    named->arithmetic = check_tensors(call, operands, count, &list);
    return named->arithmetic && ef_name_axes(call, operands, count, named) &&
           check_overlaps(call, &list);
}

bool ef_lay_out(ef_call *call, const ef_operand *operands, int count, const ef_named_axes *named,
                int64_t columns, ef_space *space) {
    const int64_t last_row = EF_AXIS_ROWS + named->extents['M'] - 1;
    space->rank = (int)ef_max(last_row, EF_AXIS_BATCH) + 1;
    for (int axis = 0; axis < EF_MAX_AXES; axis++)
        space->extents[axis] =
            axis >= EF_AXIS_ROWS && axis <= last_row ? named->rows[last_row - axis] : 1;
    space->extents[EF_AXIS_COLUMNS] = columns;
    space->arithmetic = named->arithmetic;
    space->view_count = count;
    for (int slot = 0; slot < count; slot++) {
        const ef_tensor *tensor = operands[slot].tensor;
        ef_view *view = &space->views[slot];
        view->dtype = 0;
        if (!tensor) continue;
        *view = (ef_view){ef_data_of(tensor), tensor->dtype, .form = EF_FORM_MN};
        const char *rows = strchr(operands[slot].axes, 'M');
        int64_t axis = rows && !rows[1] ? EF_AXIS_ROWS : EF_AXIS_COLUMNS;
        for (int64_t own = tensor->rank - 1; own >= 0 && axis <= last_row; own--, axis++)
            if (tensor->shape[own] > 1) view->strides[axis] = tensor->strides[own];
    }
    return check_size(call, space);
}

ef_matrix ef_matrix_of(const ef_tensor *tensor) {
    if (!tensor) return (ef_matrix){0};
    const int64_t last = tensor->rank - 1;
    return (ef_matrix){.data = ef_data_of(tensor),
                       .row_stride = last > 0 && tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                       .column_stride = tensor->shape[last] > 1 ? tensor->strides[last] : 1,
                       .dtype = tensor->dtype};
}

/* ---- Further checks -------------------------------------------------------------------------- */

bool ef_check_unmixed_f64(ef_call *call, const ef_operand *operands, int count) {
    const ef_operand *wide = NULL, *narrow = NULL;
    for (int slot = count - 1; slot >= 0; slot--) {
        const ef_tensor *tensor = operands[slot].tensor;
        if (tensor && ef_is_float(tensor->dtype) && !(operands[slot].flags & EF_NUMERIC))
            *(tensor->dtype == EF_F64 ? &wide : &narrow) = &operands[slot];
    }
    if (!wide || !narrow) return true;
    return ef_refuse(call, "%s has dtype %s and %s has dtype f64, which mixes with no other",
                     narrow->name, ef_dtype_name(narrow->tensor->dtype), wide->name);
}

void ef_check_shape(ef_call *call, const char *name, const ef_tensor *tensor, int64_t rank,
                    const int64_t *shape) {
    if (tensor &&
        (tensor->rank != rank || memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) != 0))
        ef_refuse(call, "%s has shape %s, but must be %s", name, ef_shape_of(tensor).text,
                  ef_shape_text(rank, shape).text);
}

void ef_check_same_shape(ef_call *call, const ef_operand *first, const ef_operand *second) {
    if (first->tensor && second->tensor && !ef_same_shape(first->tensor, second->tensor))
        ef_refuse(call, "%s has shape %s, but must have %s's, %s", second->name,
                  ef_shape_of(second->tensor).text, first->name, ef_shape_of(first->tensor).text);
}

int64_t ef_read_integer(ef_call *call, const char *name, ef_integer integer, int64_t fallback) {
    if (!integer.given && integer.value != 0)
        ef_refuse(call, "%s has a value but is not marked as given; use EF_NUMBER or EF_INTEGER",
                  name);
    return integer.given ? integer.value : fallback;
}

/* Products and quotients of two options then stay within the normal range of f32. */
static const double option_limit = 0x1p60;

double ef_read_number(ef_call *call, const char *name, ef_number number, double fallback) {
    ef_read_integer(call, name, (ef_integer){number.value != 0, number.given}, 0);
    if (isnan(number.value)) ef_refuse(call, "%s is NaN", name);
    if (fabs(number.value) > option_limit)
        ef_refuse(call, "%s is %g; its magnitude must be at most 2^60", name, number.value);
    return number.given ? number.value : fallback;
}

double ef_read_positive(ef_call *call, const char *name, ef_number number, double fallback) {
    const double value = ef_read_number(call, name, number, fallback);
    if (!number.given || value >= 1 / option_limit) return value;
    ef_refuse(call, "%s is %g; it must be positive, and at least 2^-60", name, value);
    return fallback;
}

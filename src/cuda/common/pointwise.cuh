// The interpreter that applies an ef_epilogue to the few elements that one thread holds.
// `Real` is float or double.
#ifndef EF_CUDA_COMMON_POINTWISE_CUH
#define EF_CUDA_COMMON_POINTWISE_CUH

#include "cuda/common/pointwise_math.cuh"

// Rows x Columns elements. Columns is 4 or 8, so that a row is one or two vector accesses.
template <typename Real, int Rows, int Columns> struct Fragment { Real at[Rows][Columns]; };

// Where a fragment lies in a problem: its element [i][j] is (batch, row + i * row_step, column +
// j). Only those with i < rows and j < columns exist; the counts may exceed the fragment's, or be
// <= 0.
struct Place {
    int64_t batch, row, column;
    int row_step;
    int rows, columns;
};

// A place within one matrix, in bytes.
struct Cursor {
    char *first;
    int64_t row_bytes, column_bytes;
    bool vectors; // whole rows of the fragment are contiguous and aligned
};

template <int Columns>
__device__ __forceinline__ Cursor cursor_at(const ef_matrix &matrix, const Place &place, int size) {
    Cursor cursor;
    cursor.first =
        matrix.data + (place.batch * matrix.batch_stride + place.row * matrix.row_stride +
                       place.column * matrix.column_stride) *
                          size;
    cursor.row_bytes = matrix.row_stride * (place.row_step * size);
    cursor.column_bytes = matrix.column_stride * size;
    const unsigned alignment = min(Columns * size, 16);
    cursor.vectors = matrix.column_stride == 1 && place.columns >= Columns && place.rows > 0 &&
                     ((uintptr_t(cursor.first) | cursor.row_bytes) & (alignment - 1)) == 0;
    return cursor;
}

template <int Columns>
__device__ __forceinline__ Cursor cursor_at(const ef_matrix &matrix, const Place &place) {
    return cursor_at<Columns>(matrix, place, element_size(matrix.dtype));
}

template <typename Element, int Count>
struct alignas(Count * sizeof(Element) < 16 ? Count * sizeof(Element) : 16) Packed {
    Element at[Count];
};

// The same count, but opaque. Otherwise the tests for a ragged edge, which few fragments need, are
// all hoisted out of the loop over the ops and cost every fragment more than its arithmetic.
__device__ __forceinline__ int only_here(int count) {
    asm volatile("" : "+r"(count));
    return count;
}

template <typename Element, typename Real, int Rows, int Columns>
__device__ __forceinline__ void load_as(const Cursor &cursor, const Place &place,
                                        Fragment<Real, Rows, Columns> &values) {
    const char *row = cursor.first;
    if (cursor.vectors) {
        // A missing row loads the last one again. A conditional load would be unpacked, and so
        // waited for, before the next had started.
        Packed<Element, Columns> rows[Rows];
#pragma unroll
        for (int i = 0; i < Rows; i++) {
            rows[i] = *reinterpret_cast<const Packed<Element, Columns> *>(row);
            if (i + 1 < place.rows) row += cursor.row_bytes;
        }
#pragma unroll
        for (int i = 0; i < Rows; i++)
#pragma unroll
            for (int j = 0; j < Columns; j++) values.at[i][j] = widen<Real>(rows[i].at[j]);
        return;
    }
    const int rows = only_here(place.rows), columns = only_here(place.columns);
#pragma unroll
    for (int i = 0; i < Rows; i++, row += cursor.row_bytes) {
        const char *element = row;
#pragma unroll
        for (int j = 0; j < Columns; j++, element += cursor.column_bytes) {
            Element value = {};
            if (i < rows && j < columns) value = *reinterpret_cast<const Element *>(element);
            values.at[i][j] = widen<Real>(value);
        }
    }
}

template <typename Element, typename Real, int Rows, int Columns>
__device__ __forceinline__ void store_as(const Cursor &cursor, const Place &place,
                                         const Fragment<Real, Rows, Columns> &values) {
    Packed<Element, Columns> rounded[Rows];
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j++) rounded[i].at[j] = narrow<Element>(values.at[i][j]);

    char *row = cursor.first;
    if (cursor.vectors) {
#pragma unroll
        for (int i = 0; i < Rows; i++, row += cursor.row_bytes)
            if (i < place.rows) *reinterpret_cast<Packed<Element, Columns> *>(row) = rounded[i];
        return;
    }
    const int rows = only_here(place.rows), columns = only_here(place.columns);
#pragma unroll
    for (int i = 0; i < Rows; i++, row += cursor.row_bytes) {
        char *element = row;
#pragma unroll
        for (int j = 0; j < Columns; j++, element += cursor.column_bytes)
            if (i < rows && j < columns) *reinterpret_cast<Element *>(element) = rounded[i].at[j];
    }
}

// What does not exist reads as anything. A matrix is f64 only where Real is double.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void load_fragment(const ef_matrix &matrix, const Place &place,
                                              Fragment<Real, Rows, Columns> &values) {
    const Cursor cursor = cursor_at<Columns>(matrix, place);
    if (matrix.dtype == EF_BF16)
        load_as<__nv_bfloat16>(cursor, place, values);
    else if (matrix.dtype == EF_F16)
        load_as<__half>(cursor, place, values);
    else if (sizeof(Real) == 4 || matrix.dtype == EF_F32)
        load_as<float>(cursor, place, values);
    else
        load_as<Real>(cursor, place, values);
}

template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void store_fragment(const ef_matrix &matrix, const Place &place,
                                               const Fragment<Real, Rows, Columns> &values) {
    const Cursor cursor = cursor_at<Columns>(matrix, place);
    if (matrix.dtype == EF_BF16)
        store_as<__nv_bfloat16>(cursor, place, values);
    else if (matrix.dtype == EF_F16)
        store_as<__half>(cursor, place, values);
    else if (sizeof(Real) == 4 || matrix.dtype == EF_F32)
        store_as<float>(cursor, place, values);
    else
        store_as<Real>(cursor, place, values);
}

template <typename Real, int Rows, int Columns, typename Function>
__device__ __forceinline__ void update(Fragment<Real, Rows, Columns> &values, Function function) {
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j++) values.at[i][j] = function(values.at[i][j]);
}

template <typename Real, int Rows, int Columns, typename Function>
__device__ __forceinline__ void update(Fragment<Real, Rows, Columns> &values,
                                       const Fragment<Real, Rows, Columns> &operand,
                                       Function function) {
#pragma unroll
    for (int i = 0; i < Rows; i++)
#pragma unroll
        for (int j = 0; j < Columns; j++)
            values.at[i][j] = function(values.at[i][j], operand.at[i][j]);
}

// The activation is known and is not the identity: every operator passes it through
// ef_check_activation, and ef_add_activation makes no op of the identity. So the last case needs
// no test of its own, here or in the derivative.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void activate(Fragment<Real, Rows, Columns> &values,
                                         ef_activation activation) {
    switch (activation) {
    case EF_SIGMOID: return update(values, [](Real z) { return sigmoid(z); });
    case EF_TANH: return update(values, [](Real z) { return tanh(z); });
    case EF_RELU: return update(values, [](Real z) { return z < 0 ? 0 : z; });
    case EF_RELU_SQUARED: return update(values, [](Real z) { return z < 0 ? 0 : z * z; });
    case EF_SILU: return update(values, [](Real z) { return z * sigmoid(z); });
    case EF_HARDSWISH: return update(values, [](Real z) { return hardswish(z); });
    case EF_GELU: return update(values, [](Real z) { return z * normal_distribution(z); });
    case EF_GELU_TANH:
    default: return update(values, [](Real z) { return gelu_tanh(z); });
    }
}

// Replaces each value by the activation's derivative there.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void differentiate(Fragment<Real, Rows, Columns> &values,
                                              ef_activation activation) {
    switch (activation) {
    case EF_SIGMOID: return update(values, [](Real z) { return logistic(z).slope; });
    case EF_TANH: return update(values, [](Real z) { return 4 * logistic(2 * z).slope; });
    case EF_RELU: return update(values, [](Real z) { return Real(z <= 0 ? 0 : 1); });
    case EF_RELU_SQUARED: return update(values, [](Real z) { return z < 0 ? 0 : 2 * z; });
    case EF_SILU: return update(values, [](Real z) { return silu_slope(z); });
    case EF_HARDSWISH: return update(values, [](Real z) { return hardswish_slope(z); });
    case EF_GELU: return update(values, [](Real z) { return gelu_slope(z); });
    case EF_GELU_TANH:
    default: return update(values, [](Real z) { return gelu_tanh_slope(z); });
    }
}

// Both at once. The activation may be the identity; SiLU, the usual gate, needs only one
// exponential.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void activate_with_slope(Fragment<Real, Rows, Columns> &values,
                                                    Fragment<Real, Rows, Columns> &slopes,
                                                    ef_activation activation) {
    slopes = values;
    if (activation == EF_SILU) {
        update(values, [](Real z) { return z * logistic(z).value; });
        differentiate(slopes, EF_SILU);
    } else if (activation == EF_IDENTITY) {
        update(slopes, [](Real) { return Real(1); });
    } else {
        activate(values, activation);
        differentiate(slopes, activation);
    }
}

// Runs the epilogue's ops on `values`, which have been scaled, and stores them to its y. The loop
// is rolled, and the last store is one more turn of it, so each kind of op is compiled once.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void run_ops(const ef_epilogue &epilogue, const Place &place,
                                        Fragment<Real, Rows, Columns> &values) {
#pragma unroll 1
    for (int index = 0; index <= epilogue.op_count; index++) {
        const bool last = index == epilogue.op_count;
        const ef_epilogue_op &op = epilogue.ops[last ? 0 : index];
        const ef_epilogue_op_kind kind = last ? EF_OP_STORE : op.kind;
        if (kind == EF_OP_STORE) {
            store_fragment(last ? epilogue.y : op.operand, place, values);
        } else if (kind == EF_OP_ACTIVATE) {
            activate(values, op.activation);
        } else if (kind == EF_OP_EXP) {
            update(values, [](Real v) { return exponential(v); });
        } else {
            Fragment<Real, Rows, Columns> operand;
            load_fragment(op.operand, place, operand);
            if (kind == EF_OP_SLOPE) differentiate(operand, op.activation);
            if (kind == EF_OP_ADD)
                update(values, operand, [](Real v, Real d) { return v + d; });
            else if (kind == EF_OP_SUBTRACT)
                update(values, operand, [](Real v, Real d) { return v - d; });
            else if (kind == EF_OP_SUBTRACT_LSE)
                update(values, operand, [](Real v, Real d) { return subtract_lse(v, d); });
            else // EF_OP_MULTIPLY or EF_OP_SLOPE; no kind comes from a caller
                update(values, operand, [](Real v, Real d) { return v * d; });
        }
    }
}

// The whole epilogue, from the unscaled source.
template <typename Real, int Rows, int Columns>
__device__ __forceinline__ void run_epilogue(const ef_epilogue &epilogue, const Place &place,
                                             Fragment<Real, Rows, Columns> &values) {
    const Real scale = Real(epilogue.scale);
    update(values, [scale](Real v) { return v * scale; });
    run_ops(epilogue, place, values);
}

#endif

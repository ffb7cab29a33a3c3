// Finding the elements of an ef_operand_table, and moving aligned vectors of them.
#ifndef EF_CUDA_COMMON_OPERANDS_CUH
#define EF_CUDA_COMMON_OPERANDS_CUH

#include "cuda/common/tiling.cuh"

// In elements.
__device__ __forceinline__ int64_t batch_offset(const ef_operand_table &table, int slot,
                                                int64_t batch) {
    int64_t offset = 0, stride = table.at[slot].batch_stride;
#pragma unroll 1
    for (int axis = 0; axis < table.outer_axes; axis++) {
        offset += take_remainder(batch, table.outer[axis].inner_extent) * stride;
        stride = table.outer[axis].strides[slot];
    }
    return offset + batch * stride;
}

// One row of the first batch entry, as a matrix.
__device__ __forceinline__ ef_matrix row_of(const ef_matrix &matrix, int64_t row) {
    return {matrix.data + row * matrix.row_stride * element_size(matrix.dtype), 0, 0,
            matrix.column_stride, matrix.dtype};
}

// Calls visit(element) with any value of the dtype's type, which is not f64.
template <typename Visit>
__device__ __forceinline__ void with_element(ef_dtype dtype, Visit visit) {
    if (dtype == EF_BF16)
        visit(__nv_bfloat16());
    else if (dtype == EF_F16)
        visit(__half());
    else
        visit(float());
}

// The type of the arithmetic on such elements.
template <typename Element>
using RealOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

template <typename Real> __device__ __forceinline__ Real value_of(ef_factor factor) {
    return sizeof(Real) == 4 ? Real(factor.f32) : Real(factor.f64);
}

template <typename Element> constexpr int vector_width = 16 / sizeof(Element);

// Neighbouring elements that move in one access. Those of 16 bits are converted in pairs.
template <typename Element, int Width> struct Vector {
    using Real = RealOf<Element>;
    static constexpr bool paired = sizeof(Element) == 2 && Width > 1;
    using Words = Packed<std::conditional_t<paired, uint32_t, Element>, paired ? Width / 2 : Width>;
    Words words;

    static __device__ __forceinline__ Vector load(const Element *address) {
        return {*reinterpret_cast<const Words *>(address)};
    }

    __device__ __forceinline__ void store(Element *address) const {
        *reinterpret_cast<Words *>(address) = words;
    }

    // Of `Width` values.
    static __device__ __forceinline__ Vector rounding(const Real *values) {
        Vector vector;
#pragma unroll
        for (int j = 0; j < Width; j += 1 + paired) {
            if constexpr (paired)
                vector.words.at[j / 2] = pack<Element>(values[j], values[j + 1]);
            else
                vector.words.at[j] = narrow<Element>(values[j]);
        }
        return vector;
    }

    static __device__ __forceinline__ Vector repeating(Real value) {
        Real values[Width];
#pragma unroll
        for (Real &each : values) each = value;
        return rounding(values);
    }

    __device__ __forceinline__ Real operator[](int j) const {
        if constexpr (paired)
            return unpack<Element>(words.at[j / 2], j % 2);
        else
            return widen<Real>(words.at[j]);
    }
};

template <typename Element, int Width>
__device__ __forceinline__ Vector<Element, Width> maximum_or_nan(Vector<Element, Width> a,
                                                                 Vector<Element, Width> b) {
    using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;
#pragma unroll
    for (int j = 0; j < Width / (1 + a.paired); j++) {
        if constexpr (Vector<Element, Width>::paired) {
            const Pair greater = __hmax2_nan(reinterpret_cast<const Pair &>(a.words.at[j]),
                                             reinterpret_cast<const Pair &>(b.words.at[j]));
            a.words.at[j] = reinterpret_cast<const uint32_t &>(greater);
        } else if constexpr (sizeof(Element) == 2) {
            a.words.at[j] = __hmax_nan(a.words.at[j], b.words.at[j]);
        } else {
            a.words.at[j] = maximum_or_nan(a.words.at[j], b.words.at[j]);
        }
    }
    return a;
}

#endif

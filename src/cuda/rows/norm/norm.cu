// Norms with their bias, dropout and residual, forward and backward.
#include "cuda/rows/norm/normalize.cuh"

// A row group takes one run of chunks, and then the next.
struct Runs {
    const ef_row_walk &p;

    template <typename Index>
    __device__ __forceinline__ Piece<Index> piece(Index turn, int rank) const {
        Piece<Index> piece;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            piece.first[i] = (((2 * turn + i) << p.group_bits) + rank) * EF_CHUNK;
            piece.count[i] = chunk_columns(Index(p.columns) - piece.first[i]);
        }
        return piece;
    }
};

// scale * dropout(values).
template <typename Walk, typename Real = typename Walk::Real>
__device__ __forceinline__ void drop(const Walk &walk, const ef_dropout &dropout, uint64_t stream,
                                     Real scale, typename Walk::Values &values) {
    constexpr int drawn = 4; // columns
    if (!dropout.state.dtype) {
        if (scale != 1) update(values, [=](Real value) { return value * scale; });
        return;
    }
    scale *= Real(dropout.scale);
    uint64_t draw;
    for_piece([&](int i, int j) {
        if (j % drawn == 0)
            draw = ef_matrix_draw(stream, walk.p.columns, walk.row, walk.piece.first[i] + j);
        values.at[i][j] = ef_matrix_keeps(draw, j, dropout.threshold) ? values.at[i][j] * scale : 0;
    });
}

__device__ __forceinline__ uint64_t stream_of(const ef_dropout &dropout) {
    return dropout.state.dtype ? ef_matrix_stream(&dropout) : 0;
}

template <typename Access, Centering Kind = either_norm>
__device__ __forceinline__ void forward(const ef_row_walk &p, const ef_norm_problem &norm) {
    using Real = typename Access::Real;
    using Index = typename Access::Index;
    RowWalk<Access, Runs, false> walk(p, {p});
    constexpr bool full = !Access::is_typed; // with every option
    const bool adds_last = full && norm.residual_after,
               adds_first = norm.residual.dtype && !adds_last;
    walk.for_each_row([&] {
        typename Access::Values s;
        const auto form_sum = [&] {
            const auto x = walk.fetch(walk.line(norm.x));
            const auto residual = walk.fetch(adds_first ? walk.line(norm.residual) : Line{});
            if (walk.row >= Index(p.ahead)) {
                walk.prefetch(walk.line(norm.x, p.ahead));
                if (norm.residual.dtype) walk.prefetch(walk.line(norm.residual, p.ahead));
            }
            const uint64_t stream = stream_of(norm.dropout);
            s = Access::decode(x, norm.x.dtype);
            if (full && norm.x_bias.dtype) add_to(s, walk.load_vector(norm.x_bias));
            drop(walk, norm.dropout, stream, adds_last ? Real(1) : Real(norm.scale), s);
            if (adds_first) add_to(s, Access::decode(residual, norm.residual.dtype));
        };
        walk.for_each_turn([&] {
            form_sum();
            if (!norm.sum.dtype) return;
            Access::with_type(norm.sum.dtype, [&](auto element) {
                using Chunk = Vector<decltype(element), EF_CHUNK>;
                const Chunk rounded[] = {Chunk::rounding(s.at[0]), Chunk::rounding(s.at[1])};
                for_piece([&](int i, int j) { s.at[i][j] = rounded[i][j]; });
            });
            walk.store(walk.line(norm.sum), s);
        });
        if (!norm.y.dtype) return;

        // The sum may have replaced x or the residual.
        const auto reload = [&] {
            if (norm.sum.dtype)
                s = walk.load(walk.line(norm.sum));
            else
                form_sum();
        };
        Normalizer<decltype(walk), Kind>(walk, norm.rule).forward(s, reload, [&] {
            if (adds_last)
                update(s, walk.load(walk.line(norm.residual)),
                       [&](Real y, Real residual) { return fma(y, Real(norm.scale), residual); });
            walk.store(walk.line(norm.y), s);
        });
    });
}

template <typename Access, Centering Kind = either_norm>
__device__ __forceinline__ void backward(const ef_row_walk &p, const ef_norm_gradient &norm) {
    using Real = typename Access::Real;
    using Values = typename Access::Values;
    using Index = typename Access::Index;
    constexpr bool full = !Access::is_typed;
    enum { sum, dy, dsum, input_count };
    const ef_matrix *const inputs[] = {&norm.sum, &norm.dy, &norm.dsum};
    RowWalk<Access, Runs, true> walk(p, {p});
    InputQueue<Access, input_count> queue;
    const auto request = [&](int input, int steps) {
        const Index later = steps * Index(p.step);
        queue.request(input, walk.line(*inputs[input], later), walk.piece, walk.row >= later);
    };
    const auto take = [&](int input) {
        const auto fetched = queue.take(input, walk.line(*inputs[input]), walk.piece);
        request(input, queue.depth);
        return Access::decode(fetched, inputs[input]->dtype);
    };
#pragma unroll 1
    for (int step = 0; step < queue.depth; step++) {
        request(sum, step), request(dy, step), request(dsum, step);
        if (step + 1 < queue.depth) queue.advance();
    }

    Normalizer<decltype(walk), Kind> normalizer(walk, norm.rule);
    normalizer.keep_gain();
    const uint64_t stream = stream_of(norm.dropout);
    const bool adds_last = full && norm.residual_after;
    Values dweight = {}, dbias = {}, dx_bias = {};
    walk.for_each_row([&] {
        queue.advance();
        Values s, e = {};
        const auto load = [&] {
            s = take(sum), e = take(dy);
            if (adds_last) update(e, [&](Real value) { return value * Real(norm.scale); });
        };
        const auto write = [&](const ef_matrix &gradient, bool adds, Values values) {
            if (!gradient.dtype) return;
            if (full && adds) add_to(values, walk.load(walk.line(gradient)));
            walk.store(walk.line(gradient), values);
        };
        // Any output may be dy or dsum, so those are read first.
        const auto finish = [&] {
            if (norm.dsum.dtype) add_to(e, take(dsum));
            if (norm.dresidual.dtype)
                write(norm.dresidual, norm.add_dresidual,
                      adds_last ? walk.load(walk.line(norm.dy)) : e);
            if (norm.y.dtype) {
                normalizer.scale_and_shift(s);
                walk.store(walk.line(norm.y), s);
            }
            drop(walk, norm.dropout, stream, adds_last ? Real(1) : Real(norm.scale), e);
            if (full && walk.wants_sums(dx_bias_sums)) add_to(dx_bias, e);
            if (full) walk.keep_sums(dx_bias_sums, dx_bias);
            write(norm.dx, norm.add_dx, e);
        };
        if (full && !norm.dy.dtype) return walk.for_each_turn([&] { s = e = {}, finish(); });
        if (!walk.is_long()) load();
        normalizer.backward(s, e, dweight, dbias, load, finish);
    });
    walk.store_sums(dweight_sums, dweight);
    if (Kind != rms_norm) walk.store_sums(dbias_sums, dbias);
    if (full) walk.store_sums(dx_bias_sums, dx_bias);
}

TYPED_WALK_KERNELS(ef_rms_norm, 2, forward, ef_norm_problem, rms_norm)
TYPED_WALK_KERNELS(ef_layer_norm, 2, forward, ef_norm_problem, layer_norm)
GENERAL_WALK_KERNELS(ef_norm, 2, forward, ef_norm_problem)
WALK_KERNEL(ef_norm_long, 2, ef_norm_problem, forward<LongAccess>)
TYPED_WALK_KERNELS(ef_rms_norm_gradient, 1, backward, ef_norm_gradient, rms_norm)
TYPED_WALK_KERNELS(ef_layer_norm_gradient, 1, backward, ef_norm_gradient, layer_norm)
GENERAL_WALK_KERNELS(ef_norm_gradient, 1, backward, ef_norm_gradient)
WALK_KERNEL(ef_norm_gradient_long, 1, ef_norm_gradient, backward<LongAccess>)

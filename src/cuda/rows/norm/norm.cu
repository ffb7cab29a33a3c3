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
    if (Walk::Access::is_typed) return;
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
    if (!dropout.state.dtype) return 0;
    griddepcontrol_launch_and_wait();
    return ef_matrix_stream(&dropout);
}

template <typename Access>
__device__ __forceinline__ void forward(const ef_row_walk &p, const ef_norm_problem &norm) {
    using Real = typename Access::Real;
    RowWalk<Access, Runs> walk(p, {p});
    constexpr bool full = !Access::is_typed; // with every option
    const uint64_t stream = full ? stream_of(norm.dropout) : 0;
    const bool adds_last = full && norm.residual_after,
               adds_first = norm.residual.dtype && !adds_last;
    walk.template for_each_row<false>([&] {
        typename Access::Values s;
        const auto form_sum = [&] {
            const auto x = walk.fetch(walk.line(norm.x));
            const auto residual = walk.fetch(adds_first ? walk.line(norm.residual) : Line{});
            if (walk.prefetches()) {
                walk.prefetch(walk.line(norm.x, true));
                if (norm.residual.dtype) walk.prefetch(walk.line(norm.residual, true));
            }
            s = Access::decode(x, norm.x.dtype);
            if (full && norm.x_bias.dtype) add_to(s, walk.load_vector(norm.x_bias));
            drop(walk, norm.dropout, stream, norm.residual_after ? Real(1) : Real(norm.scale), s);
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
        Normalizer<decltype(walk)>{walk, norm.rule}.forward(s, reload, [&] {
            if (adds_last)
                update(s, walk.load(walk.line(norm.residual)),
                       [&](Real y, Real residual) { return fma(y, Real(norm.scale), residual); });
            walk.store(walk.line(norm.y), s);
        });
    });
}

template <typename Access>
__device__ __forceinline__ void backward(const ef_row_walk &p, const ef_norm_gradient &norm) {
    using Real = typename Access::Real;
    using Values = typename Access::Values;
    RowWalk<Access, Runs> walk(p, {p});
    constexpr bool full = !Access::is_typed;
    const uint64_t stream = full ? stream_of(norm.dropout) : 0;
    Values dweight = {}, dbias = {}, dx_bias = {};
    walk.template for_each_row<true>([&] {
        Normalizer<decltype(walk)> normalizer = {walk, norm.rule};
        Values s, e = {};
        typename Access::Fetched dsum; // early, if there are registers for it
        const auto load = [&] {
            const auto sum = walk.fetch(walk.line(norm.sum)), dy = walk.fetch(walk.line(norm.dy));
            if (!full) dsum = walk.fetch(walk.line(norm.dsum));
            if (walk.prefetches()) {
                walk.prefetch(walk.line(norm.sum, true));
                walk.prefetch(walk.line(norm.dy, true));
                walk.prefetch(walk.line(norm.dsum, true));
            }
            s = Access::decode(sum, norm.sum.dtype), e = Access::decode(dy, norm.dy.dtype);
            if (full && norm.residual_after)
                update(e, [&](Real value) { return value * Real(norm.scale); });
        };
        const auto write = [&](const ef_matrix &gradient, bool adds, Values values) {
            if (!gradient.dtype) return;
            if (full && adds) add_to(values, walk.load(walk.line(gradient)));
            walk.store(walk.line(gradient), values);
        };
        // Any output may be dy or dsum, so those are read first.
        const auto finish = [&](Real rate) {
            if (norm.dsum.dtype)
                add_to(e, full ? walk.load(walk.line(norm.dsum)) : Access::decode(dsum, 0));
            if (norm.dresidual.dtype)
                write(norm.dresidual, norm.add_dresidual,
                      full && norm.residual_after ? walk.load(walk.line(norm.dy)) : e);
            if (norm.y.dtype) {
                update(s, [=](Real value) { return value * rate; });
                normalizer.scale_and_shift(s, normalizer.gain());
                walk.store(walk.line(norm.y), s);
            }
            drop(walk, norm.dropout, stream, norm.residual_after ? Real(1) : Real(norm.scale), e);
            if (full && walk.wants_sums(dx_bias_sums)) add_to(dx_bias, e);
            walk.keep_sums(dx_bias_sums, dx_bias);
            write(norm.dx, norm.add_dx, e);
        };
        if (full && !norm.dy.dtype) return walk.for_each_turn([&] { s = e = {}, finish(0); });
        if (!walk.is_long()) load();
        normalizer.backward(s, e, dweight, dbias, load, finish);
    });
    walk.store_sums(dweight_sums, dweight);
    walk.store_sums(dbias_sums, dbias);
    if (full) walk.store_sums(dx_bias_sums, dx_bias);
}

WALK_KERNELS(ef_norm, 2, forward, ef_norm_problem)
WALK_KERNELS(ef_norm_gradient, 1, backward, ef_norm_gradient)

// Rotary embeddings after an optional norm of each head, forward and backward. A thread holds both
// columns of each of its pairs, so no value changes lanes.
#include "cuda/common/alarm.cuh"
#include "cuda/rows/norm/normalize.cuh"
#include "cuda/rows/norm/rope_parameters.h"

// With half-split pairs, a piece is the same chunk of both halves. Others are two neighbouring
// chunks.
struct Pairs {
    const ef_row_walk &p;
    const ef_rope_options &options;

    template <typename Index>
    __device__ __forceinline__ Piece<Index> piece(Index turn, int rank) const {
        const ef_rotation &rotation = options.problem.rotation;
        const Index index = (turn << p.group_bits) + rank, rotated = rotation.rotated,
                    passed = index - Index(options.rotated_pieces);
        if (passed < 0 && !rotation.interleaved) {
            const int count = chunk_columns(rotated / 2 - index * EF_CHUNK);
            return {{index * EF_CHUNK, index * EF_CHUNK + rotated / 2}, {count, count}};
        }
        const Index first = passed < 0 ? index * EF_WALK_PIECE : rotated + passed * EF_WALK_PIECE;
        const Index left = (passed < 0 ? rotated : Index(p.columns)) - first;
        return {{first, first + EF_CHUNK}, {chunk_columns(left), chunk_columns(left - EF_CHUNK)}};
    }
};

// One head of one token.
template <typename Walk> struct Head {
    using Real = typename Walk::Real;
    using Values = typename Walk::Values;
    const Walk &walk;
    const ef_rotation &rotation;
    using Index = typename Walk::Index;
    Index batch, head, token;

    __device__ __forceinline__ Head(const Walk &walk, const ef_rope_options &options,
                                    bool is_next = false)
        : walk(walk), rotation(options.problem.rotation) {
        std::conditional_t<sizeof(Index) == 4, uint32_t, int64_t> index =
            walk.row + is_next * Index(walk.p.step);
        head = take_remainder(index, options.heads);
        token = take_remainder(index, options.tokens);
        batch = index;
    }

    __device__ __forceinline__ Line in(const ef_heads &heads) const {
        const Line sequence =
            Walk::Access::advance({heads.data, heads.dtype}, batch, heads.batch_stride);
        return Walk::Access::advance(Walk::Access::advance(sequence, head, heads.head_stride),
                                     token, heads.row_stride);
    }

    // Or with `Back` its transpose, which takes gradients back.
    template <bool Back> __device__ __forceinline__ void rotate(Values &values) const {
        if (walk.piece.first[0] >= Index(rotation.rotated)) return;
        const auto fetched = walk.fetch(in(rotation.sin));
        const Values cos = walk.load(in(rotation.cos)),
                     sin = Walk::Access::decode(fetched, rotation.sin.dtype);
        const auto turn = [&](auto at, int j, int k) {
            const Real low = at(values, j), high = at(values, k);
            at(values, j) = fma(low, at(cos, j), high * (Back ? at(sin, k) : -at(sin, j)));
            at(values, k) = fma(high, at(cos, k), low * (Back ? -at(sin, j) : at(sin, k)));
        };
        const auto at = [](auto &piece, int i) -> auto & {
            return piece.at[i / EF_CHUNK][i % EF_CHUNK];
        };
        if (rotation.interleaved) {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) turn(at, 2 * j, 2 * j + 1);
        } else {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) turn(at, j, j + EF_CHUNK);
        }
    }
};

template <typename Access>
__device__ __forceinline__ void forward(const ef_row_walk &p, const ef_rope_options &options) {
    using Walk = RowWalk<Access, Pairs>;
    const ef_rope_problem &rope = options.problem;
    Walk walk(p, {p, options});
    walk.template for_each_row<false>([&] {
        const Head<Walk> head(walk, options);
        typename Access::Values s;
        const auto load = [&] { s = walk.load(head.in(rope.x)); };
        if (!walk.is_long()) load();

        Head<Walk> target = head;
        bool is_bad = false;
        if (rope.positions.dtype && walk.has_row()) {
            const ef_heads &all = rope.positions;
            const int64_t position =
                ef_integer_at({all.data, 1, all.dtype},
                              head.batch * all.batch_stride + head.token * all.row_stride);
            is_bad = position < 0 || position >= rope.capacity;
            if (rope.scatters) target.token = position;
        }
        const auto finish = [&] {
            head.template rotate<false>(s);
            if (is_bad) update(s, [](auto) { return NAN; });
            if (!is_bad || !rope.scatters) walk.store(target.in(rope.y), s);
        };
        if (rope.rotation.normalizes)
            Normalizer<Walk>{walk, rope.rotation.rule}.forward(s, load, finish);
        else
            walk.pass(load, finish);
        if (is_bad && walk.rank == 0 && head.head == 0) report_bad_position(rope.alarm);
    });
}

template <typename Access>
__device__ __forceinline__ void backward(const ef_row_walk &p, const ef_rope_options &options) {
    using Walk = RowWalk<Access, Pairs>;
    using Values = typename Access::Values;
    const ef_rope_problem &rope = options.problem;
    Walk walk(p, {p, options});
    Values dweight = {}, dbias = {};
    walk.template for_each_row<true>([&] {
        const Head<Walk> head(walk, options);
        Values s, e;
        const auto load = [&] {
            const auto x = walk.fetch(head.in(rope.x)), dy = walk.fetch(head.in(options.dy));
            if (walk.prefetches()) {
                const Head<Walk> later(walk, options, true);
                walk.prefetch(later.in(rope.x));
                walk.prefetch(later.in(options.dy));
            }
            e = Access::decode(dy, options.dy.dtype);
            head.template rotate<true>(e);
            s = Access::decode(x, rope.x.dtype);
        };
        const auto finish = [&] { walk.store(head.in(rope.y), e); };
        if (!walk.is_long()) load();
        if (rope.rotation.normalizes)
            Normalizer<Walk>{walk, rope.rotation.rule}.backward(s, e, dweight, dbias, load, finish);
        else
            walk.pass(load, finish);
    });
    walk.store_sums(dweight_sums, dweight);
    walk.store_sums(dbias_sums, dbias);
}

WALK_KERNELS(ef_rope, 2, forward, ef_rope_options)
WALK_KERNELS(ef_rope_gradient, 1, backward, ef_rope_options)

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

// A run of one token's heads. Typed kernels leave out interleaved pairs, positions and LayerNorm.
template <typename Walk> struct Run {
    using Access = typename Walk::Access;
    using Real = typename Walk::Real;
    using Index = typename Walk::Index;
    using Values = typename Walk::Values;
    static constexpr bool full = !Access::is_typed;
    const Walk &walk;
    const ef_rotation &rotation;
    Index batch, head, token;
    typename Access::Fetched fetched_cos, fetched_sin;

    __device__ __forceinline__ Run(const Walk &walk, const ef_rope_options &options, Index row)
        : walk(walk), rotation(options.problem.rotation) {
        std::conditional_t<sizeof(Index) == 4, uint32_t, int64_t> index = row;
        head = take_remainder(index, options.runs) * options.run;
        token = take_remainder(index, options.tokens);
        batch = index;
    }

    // Its first head.
    __device__ __forceinline__ Line in(const ef_heads &heads) const {
        const Line sequence = Access::advance({heads.data, heads.dtype}, batch, heads.batch_stride);
        return Access::advance(Access::advance(sequence, head, heads.head_stride), token,
                               heads.row_stride);
    }

    __device__ __forceinline__ bool rotates() const {
        return walk.piece.first[0] < Index(rotation.rotated);
    }

    __device__ __forceinline__ void fetch_tables() {
        fetched_cos = walk.fetch(rotates() ? in(rotation.cos) : Line{});
        fetched_sin = walk.fetch(rotates() ? in(rotation.sin) : Line{});
    }

    // Or with `Back` its transpose, which takes gradients back.
    template <bool Back> __device__ __forceinline__ void rotate(Values &values) {
        if (walk.is_long()) fetch_tables();
        if (!rotates()) return;
        const Values cos = Access::decode(fetched_cos, rotation.cos.dtype),
                     sin = Access::decode(fetched_sin, rotation.sin.dtype);
        const auto at = [](auto &piece, int i) -> auto & {
            return piece.at[i / EF_CHUNK][i % EF_CHUNK];
        };
        const auto turn = [&](int j, int k) {
            const Real low = at(values, j), high = at(values, k);
            at(values, j) = fma(low, at(cos, j), high * (Back ? at(sin, k) : -at(sin, j)));
            at(values, k) = fma(high, at(cos, k), low * (Back ? -at(sin, j) : at(sin, k)));
        };
        if (full && rotation.interleaved) {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) turn(2 * j, 2 * j + 1);
        } else {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) turn(j, j + EF_CHUNK);
        }
    }
};

// The inputs of one head after another, through all the runs of a row group.
template <typename Walk, int Inputs> struct HeadQueue {
    using Access = typename Walk::Access;
    const Walk &walk;
    const ef_rope_options &options;
    InputQueue<Access, Inputs> queue;
    // Of the next head to request: its run, the heads that are left in that, and its lines.
    typename Walk::Index row;
    int left = 0;
    char *next[Inputs];

    __device__ __forceinline__ HeadQueue(const Walk &walk, const ef_rope_options &options)
        : walk(walk), options(options), row(walk.row + walk.p.step) {
#pragma unroll 1
        for (int step = 0; step < queue.depth; step++) {
            request();
            if (step + 1 < queue.depth) queue.advance();
        }
    }

    __device__ __forceinline__ const ef_heads &heads(int input) const {
        return input == 0 ? options.input : options.problem.x;
    }

    __device__ __forceinline__ void request() {
        if (left-- == 0) {
            left = options.run - 1;
            if (row >= 0) row -= walk.p.step;
            const Run<Walk> run(walk, options, row);
#pragma unroll
            for (int i = 0; i < Inputs; i++) next[i] = run.in(heads(i)).data;
        }
#pragma unroll
        for (int i = 0; i < Inputs; i++) {
            const Line line = {next[i], heads(i).dtype};
            queue.request(i, line, walk.piece, row >= 0);
            next[i] = Access::advance(line, 1, heads(i).head_stride).data;
        }
    }

    // Of head `index` of the run.
    __device__ __forceinline__ auto take(int input, const Run<Walk> &run, int index) const {
        const Line line = Access::advance(run.in(heads(input)), index, heads(input).head_stride);
        return Access::decode(queue.take(input, line, walk.piece), line.dtype);
    }
};

template <typename Access, Centering Kind = either_norm>
__device__ __forceinline__ void forward(const ef_row_walk &p, const ef_rope_options &options) {
    using Walk = RowWalk<Access, Pairs, true>;
    const ef_rope_problem &rope = options.problem;
    Walk walk(p, {p, options});
    HeadQueue<Walk, 1> inputs(walk, options);
    Normalizer<Walk, Kind> normalizer(walk, rope.rotation.rule);
    normalizer.keep_gain();
    walk.for_each_row([&] {
        Run<Walk> run(walk, options, walk.row), target = run;
        run.fetch_tables();

        bool is_bad = false;
        if (run.full && rope.positions.dtype && walk.has_row()) {
            const ef_heads &all = rope.positions;
            const int64_t position =
                ef_integer_at({all.data, 1, all.dtype},
                              run.batch * all.batch_stride + run.token * all.row_stride);
            is_bad = position < 0 || position >= rope.capacity;
            if (rope.scatters) target.token = position;
        }
        Line y = target.in(rope.y);
#pragma unroll 1
        for (int i = 0; i < options.run; i++, y = Access::advance(y, 1, rope.y.head_stride)) {
            typename Access::Values s;
            const auto load = [&] { s = inputs.take(0, run, i); };
            const auto finish = [&] {
                run.template rotate<false>(s);
                if (is_bad) update(s, [](auto) { return NAN; });
                if (!is_bad || !rope.scatters) walk.store(y, s);
            };
            inputs.queue.advance();
            if (!walk.is_long()) load();
            inputs.request();
            if (rope.rotation.normalizes)
                normalizer.forward(s, load, finish);
            else
                walk.pass(load, finish);
        }
        if (is_bad && walk.rank == 0 && run.head == 0) report_bad_position(rope.alarm);
    });
}

template <typename Access, Centering Kind = either_norm>
__device__ __forceinline__ void backward(const ef_row_walk &p, const ef_rope_options &options) {
    using Walk = RowWalk<Access, Pairs, true>;
    using Values = typename Access::Values;
    const ef_rope_problem &rope = options.problem;
    Walk walk(p, {p, options});
    HeadQueue<Walk, 2> inputs(walk, options);
    Normalizer<Walk, Kind> normalizer(walk, rope.rotation.rule);
    normalizer.keep_gain();
    Values dweight = {}, dbias = {};
    walk.for_each_row([&] {
        Run<Walk> run(walk, options, walk.row);
        run.fetch_tables();
        Line dx = run.in(rope.y);
#pragma unroll 1
        for (int i = 0; i < options.run; i++, dx = Access::advance(dx, 1, rope.y.head_stride)) {
            Values s, e;
            const auto load = [&] {
                e = inputs.take(0, run, i);
                if (rope.rotation.normalizes) s = inputs.take(1, run, i);
                run.template rotate<true>(e);
            };
            const auto finish = [&] { walk.store(dx, e); };
            inputs.queue.advance();
            if (!walk.is_long()) load();
            inputs.request();
            if (rope.rotation.normalizes)
                normalizer.backward(s, e, dweight, dbias, load, finish);
            else
                walk.pass(load, finish);
        }
    });
    walk.store_sums(dweight_sums, dweight);
    if (Kind != rms_norm) walk.store_sums(dbias_sums, dbias);
}

TYPED_WALK_KERNELS(ef_rope, 1, forward, ef_rope_options, rms_norm)
GENERAL_WALK_KERNELS(ef_rope, 1, forward, ef_rope_options)
TYPED_WALK_KERNELS(ef_rope_gradient, 1, backward, ef_rope_options, rms_norm)
GENERAL_WALK_KERNELS(ef_rope_gradient, 1, backward, ef_rope_options)

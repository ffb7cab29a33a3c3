// The cross-entropy of plain rows that are short, or that lie across the dense axis.
//
// A block copies a tile of logits into shared memory, where it is as misaligned as in its own, so
// global memory sees aligned vectors whatever the extents. There a thread, or a few lanes, sweep
// each row and put its gradient in its place.
#include "cuda/rows/loss/plain.cuh"

// Offsets in shared memory are in elements from the start of the tile.
template <typename Element> struct Tile {
    static constexpr int width = vector_width<Element>;
    const ef_loss_tiles &tiles;
    uint32_t batch, row; // of its first token
    int tokens;
    int shift; // the offset of its first element
    uint32_t base;

    __device__ __forceinline__ Tile(const ef_loss_tiles &tiles) : tiles(tiles) {
        extern __shared__ uint4 storage[];
        const ef_loss_rows &rows = tiles.plain.rows;
        batch = blockIdx.x;
        row = take_remainder(batch, tiles.row_tiles) * tiles.rows.value;
        batch *= tiles.batch;
        tokens = min(int(rows.extents.batch - batch), tiles.batch) *
                 min(int(rows.extents.rows - row), tiles.rows.value);
        shift = misalignment(row_of<Element>(rows.logits, batch, row));
        base = only_here(shared_address(storage));
    }

    __device__ __forceinline__ uint32_t address_of(int offset) const {
        return base + offset * sizeof(Element);
    }

    __device__ __forceinline__ int offset_of(int token) const {
        return shift + token * tiles.row_pitch + uint32_t(token) / tiles.rows * tiles.batch_gap;
    }

    // Covers the tile with aligned vectors, and calls whole(in the matrix, in shared memory) on
    // them, or part(the same, begin, end) if only those of their elements may belong to it.
    template <typename Whole, typename Part>
    __device__ __forceinline__ void cover(Element *first, Whole whole, Part part) const {
        const int columns = tiles.plain.rows.extents.columns, thread = threadIdx.x;
        const auto run = [&](Element *element, int64_t stride, int offset, int pitch, int end) {
            const uint32_t last = address_of(end);
#pragma unroll 1
            for (uint32_t address = address_of(offset); int(address - last) < 0;
                 address += pitch * sizeof(Element), element += stride)
                whole(element, address);
        };
        if (tiles.lines == EF_ONE_LINE) {
            const int end = shift + tokens * columns, whole_end = end & -width;
            const int start = ((shift > 0) + thread) * width, step = blockDim.x * width;
            run(first + (start - shift), step, start, step, whole_end);
            const int edge = thread == 0 ? 0 : whole_end;
            if (thread == 0 ? shift > 0 : thread == 1 && edge < end && edge >= shift)
                part(first + (edge - shift), address_of(edge), shift - edge, end - edge);
            return;
        }
        const bool of_rows = tiles.lines == EF_LINE_PER_ROW;
        const int length = of_rows ? columns : tokens, pitch = tiles.line_pitch;
        const int end = (of_rows ? tokens : columns) * pitch;
        const int bits = tiles.line_bits, first_line = thread >> bits, step = blockDim.x >> bits;
        const int64_t stride = step * tiles.line_stride;
        first += first_line * tiles.line_stride;
#pragma unroll 1
        for (int i = (thread & ((1 << bits) - 1)) * width; i < length + tiles.slack;
             i += width << bits) {
            if (tiles.slack == 0 && i + width <= length) {
                run(first + i, stride, first_line * pitch + i, step * pitch, end);
                continue;
            }
            Element *line = first;
#pragma unroll 1
            for (int start = shift + first_line * pitch; start < end;
                 start += step * pitch, line += stride) {
                const int position = i - (start & (width - 1));
                if (position < length)
                    part(line + position, address_of(start + position), -position,
                         length - position);
            }
        }
    }

    // What lies beside a line in its vectors is read too, unless it is beyond the logits' ends.
    __device__ __forceinline__ void fetch(const ef_matrix &logits) const {
        const auto whole = [](const Element *source, uint32_t target) { cp_async(target, source); };
        const auto part = [&](const Element *source, uint32_t target, int begin, int end) {
            if (uintptr_t(source) >= tiles.lowest && uintptr_t(source) < tiles.highest)
                return whole(source, target);
#pragma unroll 1
            for (int j = max(begin, 0); j < min(end, width); j++)
                shared_pointer<Element>(target)[j] = source[j];
        };
        cover(row_of<Element>(logits, batch, row), whole, part);
    }

    // Fills the aligned vectors of rows that follow each other, wherever their elements lie here.
    __device__ __forceinline__ void gather(Element *first) const {
        const int columns = tiles.plain.rows.extents.columns, count = tokens * columns;
        const auto element = [&](int i) {
            const int token = uint32_t(i) / ef_small_divisor{columns, tiles.columns_reciprocal};
            return *shared_pointer<Element>(
                address_of(shift + i + token * (tiles.row_pitch - columns)));
        };
#pragma unroll 1
        for (int i = threadIdx.x * width - misalignment(first); i < count;
             i += blockDim.x * width) {
            if (i < 0 || i + width > count) {
#pragma unroll 1
                for (int j = max(i, 0); j < min(i + width, count); j++) first[j] = element(j);
                continue;
            }
            Packed<Element, width> vector;
#pragma unroll
            for (int j = 0; j < width; j++) vector.at[j] = element(i + j);
            store_whole(reinterpret_cast<const Vector<Element, width> &>(vector), first + i);
        }
    }

    __device__ __forceinline__ void store(const ef_matrix &dlogits) const {
        Element *first = row_of<Element>(dlogits, batch, row);
        if (tiles.columns_reciprocal) return gather(first);
        const bool alike = misalignment(first) == shift;
        const auto part = [alike](Element *target, uint32_t address, int begin, int end) {
            const Element *source = shared_pointer<Element>(address);
            if (alike && begin <= 0 && end >= width)
                return store_whole(Vector<Element, width>::load(source), target);
#pragma unroll 1
            for (int j = max(begin, 0); j < min(end, width); j++) target[j] = source[j];
        };
        cover(
            first, [&](Element *target, uint32_t address) { part(target, address, 0, width); },
            part);
    }
};

// The formulas cost as much as a short row does. So each token is shown to them as the only one of
// a problem that has few vectors and no divisor, and the compiler drops the rest.
template <bool Given> struct Tokens {
    const ef_tokens &all;
    int batch, row;

    template <typename Visit> static __device__ __forceinline__ void each(Visit visit) {
        visit(EF_TOKEN_TARGET);
        visit(EF_TOKEN_LSE);
        visit(EF_TOKEN_LSE_REMAINDER);
        visit(Given ? EF_TOKEN_DLOSS : EF_TOKEN_LOSS);
    }

    __device__ __forceinline__ ef_tokens only(int index) const {
        ef_tokens own = {all.rule};
        own.rule.divisor.dtype = 0;
        each([&](int which) {
            const ef_matrix &vector = all.vectors[which];
            const int offset =
                batch * int(vector.batch_stride) + (row + index) * int(vector.row_stride);
            const bool is_long = which == EF_TOKEN_TARGET && vector.dtype == EF_I64;
            own.vectors[which].data = advanced(vector.data, offset << is_long, sizeof(float));
            own.vectors[which].dtype =
                which == EF_TOKEN_TARGET || !vector.dtype ? vector.dtype : EF_F32;
        });
        return own;
    }

    // Asks for what they will read, so that it comes with the logits.
    __device__ __forceinline__ void prefetch(int count) const {
        constexpr int sector_tokens = 8;
#pragma unroll 1
        for (int i = threadIdx.x * sector_tokens; i < count; i += blockDim.x * sector_tokens) {
            const ef_tokens own = only(i);
            each([&](int which) {
                if (which == EF_TOKEN_TARGET || (Given && own.vectors[which].dtype))
                    prefetch_l2(own.vectors[which].data);
            });
        }
    }
};

// Likewise compiles a formula a second time for the usual rule, which has no further terms.
template <typename Formula>
__device__ __forceinline__ auto evaluate(const ef_loss_tiles &tiles, ef_tokens tokens,
                                         Formula formula) {
    if (tiles.has_terms) return formula(tokens);
    tokens.rule.smoothing = tokens.rule.z_loss = 0;
    tokens.rule.class_weights.dtype = 0;
    return formula(tokens);
}

// A lane's slice of `Width` neighbouring rows in shared memory.
template <typename Element, int Width> struct TileSlice {
    using Stored = Vector<Element, Width>;
    uint32_t first, step;
    int count;  // that every lane of the row has
    bool extra; // this lane has one more
    float scale;

    template <int Count, bool Writes, bool Scaled = false, typename Visit>
    __device__ __forceinline__ void group(uint32_t &address, Visit visit) const {
        Stored stored[Count];
#pragma unroll
        for (int j = 0; j < Count; j++)
            stored[j] = Stored::load(shared_pointer<Element>(address + j * step));
        float results[Count][Width];
#pragma unroll
        for (int i = 0; i < Width; i++) {
            float values[Count];
#pragma unroll
            for (int j = 0; j < Count; j++)
                values[j] = Scaled ? rounded_product(stored[j][i], scale) : stored[j][i];
            visit(i, values);
#pragma unroll
            for (int j = 0; j < Count; j++) results[j][i] = values[j];
        }
#pragma unroll
        for (int j = 0; j < Count; j++)
            if (Writes)
                Stored::rounding(results[j]).store(shared_pointer<Element>(address + j * step));
        address += Count * step;
    }

    // Calls visit(row, scores) on groups of the elements, and with `Writes` puts the values back.
    template <bool Writes, typename Visit> __device__ __forceinline__ void run(Visit visit) const {
        constexpr int most = Writes && Width > 2 ? 4 : 8;
        uint32_t address = first;
        int left = count + extra;
        if (scale == 1) {
#pragma unroll 1
            for (int i = count; i >= most; i -= most) group<most, Writes>(address, visit);
            if (count & (most - 1) & 4) group<4, Writes>(address, visit);
            if (count & 2) group<2, Writes>(address, visit);
            left = count % 2u + extra;
        }
#pragma unroll 1
        for (; left > 0; left--) group<1, Writes, true>(address, visit);
    }

    __device__ __forceinline__ void reduce_slice(bool sums_scores,
                                                 ef_scores (&scores)[Width]) const {
#pragma unroll
        for (int i = 0; i < Width; i++) scores[i] = no_scores();
        run<false>([&](int i, const auto &values) { absorb(values, scores[i]); });
        uint32_t address = first;
#pragma unroll 1
        for (int left = sums_scores ? count + extra : 0; left > 0; left--)
            group<1, false, true>(
                address, [&](int i, const auto &values) { scores[i].score_sum += values[0]; });
    }
};

// Writes the token's outputs, and adds it to the partial sum.
__device__ __forceinline__ void report(const ef_loss_tiles &tiles, const ef_tokens &own,
                                       const ef_token &token, const ef_scores &scores,
                                       ef_normalizer normalizer, float target_score,
                                       float token_scale, ef_partial_loss &partial) {
    const float loss =
        token_scale * evaluate(tiles, own, [&](const ef_tokens &known) {
            partial.weight += counted_weight(known.rule, token);
            return ef_loss_of(&known.rule, &token, &scores, normalizer, target_score);
        });
    const auto write = [&](int which, float value) {
        ef_write_token(&own.vectors[which], &token, token.counted ? value : 0);
    };
    write(EF_TOKEN_LOSS, loss);
    write(EF_TOKEN_LSE, normalizer.lse);
    write(EF_TOKEN_LSE_REMAINDER, normalizer.remainder);
    if (token.counted) partial.loss += loss;
}

// Calls visit(i) for each i under `Count`. Asked to unroll loops over this much, nvcc never ends.
template <int Count, typename Visit> __device__ __forceinline__ void repeat(Visit visit) {
    if constexpr (Count > 1) repeat<Count - 1>(visit);
    visit(Count - 1);
}

// A row group takes `Width` neighbouring tokens at a time.
template <typename Element, int Width, bool Given>
__device__ __forceinline__ void cross_entropy(const ef_loss_tiles &tiles) {
    const ef_loss_rows &rows = tiles.plain.rows;
    const Tile<Element> tile(tiles);
    const Tokens<Given> vectors = {rows.tokens, int(tile.batch), int(tile.row)};
    const int bits = tiles.group_bits, rank = threadIdx.x & ((1 << bits) - 1);
    const int columns = rows.extents.columns;
    const float scale = tiles.scale;
    const bool differentiates = Given || rows.dlogits.dtype;
    griddepcontrol_launch_and_wait();
    tile.fetch(rows.logits);
    vectors.prefetch(tile.tokens);
    const float token_scale = ef_divided(&rows.tokens.rule, 1);
    const ef_matrix &dloss = rows.tokens.vectors[EF_TOKEN_DLOSS];
    const float upstream =
        !Given && dloss.dtype ? token_scale * ef_real_at(&dloss, 0) : token_scale;
    cp_async_wait_all();
    __syncthreads();

    constexpr uint32_t none = UINT32_MAX;
    ef_partial_loss partial = {};
    bool has_bad_label = false;
#pragma unroll 1
    for (int first = 0; first < tile.tokens; first += (blockDim.x >> bits) * Width) {
        // Groups past the last token go through the motions, in places of their own.
        const int index = first + (threadIdx.x >> bits) * Width, offset = tile.offset_of(index);
        const bool leads = index < tile.tokens && rank == 0;
        const auto own = [&](int i) { return vectors.only(min(index, tile.tokens - Width) + i); };
        const TileSlice<Element, Width> slice = {
            tile.address_of(offset + rank * tiles.column_pitch),
            unsigned(tiles.column_pitch * sizeof(Element) << bits), columns >> bits,
            rank < (columns & ((1 << bits) - 1)), scale};
        ef_token tokens[Width];
        repeat<Width>([&](int i) {
            const ef_tokens only = own(i);
            tokens[i] = ef_token_at(&only, 0, 0);
        });
        ef_scores scores[Width];
        if constexpr (!Given) {
            slice.reduce_slice(tiles.plain.sums_scores, scores);
            repeat<Width>([&](int i) {
                if (bits) scores[i] = merge_lanes(scores[i], bits, tiles.plain.sums_scores);
            });
        }

        ef_normalizer normalizers[Width];
        uint32_t targets[Width]; // their addresses, or `none` unless this lane sees to them
        float target_scores[Width];
        repeat<Width>([&](int i) {
            const ef_tokens only = own(i);
            const uint32_t target =
                tile.address_of(offset + i + int(tokens[i].label) * tiles.column_pitch);
            const bool has_target = leads && ef_has_class(&only.rule, &tokens[i]);
            has_bad_label |= leads && tokens[i].counted && !has_target;
            targets[i] = has_target ? target : none;
            target_scores[i] = has_target ? score_of(*shared_pointer<Element>(target), scale) : 0;
            if constexpr (Given)
                normalizers[i] = {ef_real_at(&only.vectors[EF_TOKEN_LSE], 0),
                                  ef_read_token(&only.vectors[EF_TOKEN_LSE_REMAINDER], &tokens[i])};
            else
                normalizers[i] = ef_normalizer_of(&scores[i]);
        });
        repeat<Width>([&](int i) {
            if (!Given && leads)
                report(tiles, own(i), tokens[i], scores[i], normalizers[i], target_scores[i],
                       token_scale, partial);
        });
        if (!differentiates) continue;

        ef_coefficients terms[Width];
        repeat<Width>([&](int i) {
            terms[i] = evaluate(tiles, own(i), [&](const ef_tokens &known) {
                return ef_coefficients_of(&known, &tokens[i], normalizers[i]);
            });
            ef_scale_coefficients(&terms[i], upstream);
        });
        __syncwarp(); // the targets' logits have been read
        slice.template run<true>([&](int i, auto &values) {
#pragma unroll
            for (int j = 0; j < sizeof values / sizeof *values; j++)
                values[j] = tokens[i].counted ? plain_gradient(terms[i], values[j]) : 0;
        });
        __syncwarp(); // and their entries written, by whichever lane has them
        repeat<Width>([&](int i) {
            if (targets[i] != none)
                *shared_pointer<Element>(targets[i]) =
                    narrow<Element>(plain_gradient(terms[i], target_scores[i]) - terms[i].target);
        });
    }
    if (differentiates) {
        __syncthreads();
        tile.store(rows.dlogits);
    }
    if (!Given && tiles.plain.result.dtype) record_partial(tiles.plain, add_over_block(partial));
    if (has_bad_label) report_bad_label(rows.tokens.rule.alarm);
}

#define TILE_KERNEL(suffix, Element, Width, blocks)                                                \
    extern "C" __global__ void __launch_bounds__(1 << EF_LOSS_TILE_BITS, blocks)                   \
        ef_cross_entropy_tiles_##suffix(const __grid_constant__ ef_loss_tiles tiles) {             \
        if (tiles.plain.rows.lse_is_given)                                                         \
            cross_entropy<Element, Width, true>(tiles);                                            \
        else                                                                                       \
            cross_entropy<Element, Width, false>(tiles);                                           \
    }

TILE_KERNEL(f32, float, 1, 4)
TILE_KERNEL(bf16, __nv_bfloat16, 1, 4)
TILE_KERNEL(f16, __half, 1, 4)
TILE_KERNEL(wide_f32, float, EF_LOSS_WIDE_BYTES / 4, 4)
TILE_KERNEL(wide_bf16, __nv_bfloat16, EF_LOSS_WIDE_BYTES / 2, 3)
TILE_KERNEL(wide_f16, __half, EF_LOSS_WIDE_BYTES / 2, 3)

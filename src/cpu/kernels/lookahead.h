/* Prefetching for a loop that is busy with arithmetic. What will be needed next is listed before
 * the loop, which then asks for a few lines at each of its beats. The memory thus works all the
 * time, and never has more requests than it can hold. */
#ifndef EF_CPU_KERNELS_LOOKAHEAD_H
#define EF_CPU_KERNELS_LOOKAHEAD_H

#include "cpu/kernels/block.h"

/* For data that is wanted within a microsecond or so. Any address is harmless. */
EF_INLINE void ef_prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address); // NOLINT(performance-no-int-to-ptr)
}

/* For data that can wait in the second-level cache. */
EF_INLINE void ef_prefetch_far(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

/* For loops that prefetch in step with their own columns: where each element of a region lies. */
typedef struct ef_stream {
    uintptr_t start;
    int64_t row_bytes, column_bytes;
} ef_stream;

/* Stays on one address, which should be in cache. That is cheaper than a branch. */
static inline ef_stream ef_idle_stream(const void *cached) {
    return (ef_stream){.start = (uintptr_t)cached};
}

/* Idle unless the matrix has dense rows, or the region is all one run. */
static inline ef_stream ef_stream_of(const ef_matrix *matrix, const ef_region *region) {
    if (!ef_present(*matrix)) return ef_idle_stream(region);
    const int64_t size = ef_element_size(matrix->dtype);
    const uintptr_t start = (uintptr_t)ef_corner(matrix, region);
    if (matrix->column_stride == 1) return (ef_stream){start, matrix->row_stride * size, size};
    if (matrix->row_stride == 1 && matrix->column_stride == region->rows)
        return (ef_stream){start, region->columns * size, size};
    return ef_idle_stream(region);
}

/* Whether vector k of a bundle should prefetch. Once for each line of f32 is enough. */
EF_INLINE bool ef_starts_line(int64_t k) { return k * sizeof(ef_vector) % EF_CACHE_LINE == 0; }

/* `count` runs of `bytes`, `stride` apart. Addresses are integers as they may stray off the end. */
typedef struct ef_span {
    uintptr_t start;
    int64_t bytes, stride, count;
} ef_span;

enum { EF_MAX_SPANS = EF_MAX_EPILOGUE_OPS + 4 };

typedef struct ef_lookahead {
    uintptr_t next, end; /* within the current run */
    int64_t lines, lines_per_beat;
    int first, count;
    ef_span spans[EF_MAX_SPANS];
} ef_lookahead;

static inline void ef_clear_lookahead(ef_lookahead *ahead) {
    ahead->next = ahead->end = 0;
    ahead->lines = ahead->lines_per_beat = 0;
    ahead->first = ahead->count = 0;
}

/* Empty unless one of the matrix's axes is dense. */
static inline ef_span ef_span_of(const ef_matrix *matrix, const ef_region *region) {
    if (!ef_present(*matrix)) return (ef_span){0};
    const int64_t size = ef_element_size(matrix->dtype);
    const uintptr_t start = (uintptr_t)ef_corner(matrix, region);
    if (matrix->column_stride == 1)
        return (ef_span){start, region->columns * size, matrix->row_stride * size, region->rows};
    if (matrix->row_stride == 1)
        return (ef_span){start, region->rows * size, matrix->column_stride * size, region->columns};
    return (ef_span){0};
}

/* The runs [first, end) of a span. */
static inline ef_span ef_part_of_span(ef_span span, int64_t first, int64_t end) {
    return (ef_span){span.start + (uintptr_t)(first * span.stride), span.bytes, span.stride,
                     end - first};
}

static inline void ef_expect(ef_lookahead *ahead, ef_span span) {
    if (span.count <= 0 || span.stride == 0) return; /* what is broadcast stays in cache */
    if (span.stride == span.bytes) span = (ef_span){span.start, span.bytes * span.count, 0, 1};
    ahead->spans[ahead->count++] = span;
    ahead->lines += span.count * (span.bytes / EF_CACHE_LINE + 1);
}

/* Spreads what is expected over this many beats. */
static inline void ef_pace_lookahead(ef_lookahead *ahead, int64_t beats) {
    if (ahead->lines) ahead->lines_per_beat = ef_divide_up(ahead->lines, beats);
}

EF_INLINE void ef_beat(ef_lookahead *ahead) {
    uintptr_t next = ahead->next, end = ahead->end;
    for (int64_t left = ahead->lines_per_beat; left > 0; left--, next += EF_CACHE_LINE) {
        if (next >= end) {
            if (ahead->first == ahead->count) {
                ahead->lines_per_beat = 0;
                return;
            }
            ef_span *span = &ahead->spans[ahead->first];
            next = span->start & -(uintptr_t)EF_CACHE_LINE;
            ahead->end = end = span->start + (uintptr_t)span->bytes;
            span->start += (uintptr_t)span->stride;
            ahead->first += --span->count == 0;
        }
        ef_prefetch_far(next);
        if (left >= 4 && next + 3 * (uintptr_t)EF_CACHE_LINE < end) {
            EF_UNROLL for (int i = 0; i < 3; i++, left--) ef_prefetch_far(next += EF_CACHE_LINE);
        }
    }
    ahead->next = next;
}

#endif

/* ef_merge_attention and its backward, a row at a time. See math/row_view.h. */
#ifndef EF_MATH_MERGE_ROWS_H
#define EF_MATH_MERGE_ROWS_H

#include "math/row_view.h"

/* The columns that a lane sums at once, so that a part's weight is not computed for each. */
enum { MERGED_COLUMNS = 128 / LANES };

typedef struct merged_row {
    const ef_merge_problem *problem;
    row_place place;
    real maximum, total;
} merged_row;

EF_ROW_FUNCTION row_view part_row(const ef_parts *parts, row_place place, int64_t part) {
    row_view row = tensor_row(&parts->first, place);
    row.start += part * parts->stride;
    return row;
}

EF_ROW_FUNCTION real lse_of_part(const merged_row *row, int64_t part) {
    return read_at(part_row(&row->problem->part_lse, row->place, part), 0);
}

EF_ROW_FUNCTION bool is_skipped(const merged_row *row, int64_t part) {
    return lse_of_part(row, part) == -INFINITY;
}

/* Of a part that is not skipped. */
EF_ROW_FUNCTION real weight_of_part(const merged_row *row, int64_t part) {
    const real remainder =
        read_at(part_row(&row->problem->part_lse_remainder, row->place, part), 0);
    const real exponent = (lse_of_part(row, part) - row->maximum) + remainder;
    return exp_in(row->problem->part_lse.first.dtype, exponent) / row->total;
}

EF_ROW_FUNCTION merged_row weigh_parts(const ef_merge_problem *problem, int64_t index) {
    merged_row row = {problem, place_of_row(index, problem->heads, problem->height), -INFINITY, 1};
    for (int64_t part = lane(); part < problem->parts; part += LANES)
        row.maximum = maximum_or_nan(row.maximum, lse_of_part(&row, part));
    row.maximum = maximum_over_lanes(row.maximum);
    real total = 0;
    for (int64_t part = lane(); part < problem->parts; part += LANES)
        if (!is_skipped(&row, part)) total += weight_of_part(&row, part);
    row.total = sum_over_lanes(total);
    return row;
}

EF_ROW_FUNCTION void merge_values(const merged_row *row) {
    const ef_merge_problem *problem = row->problem;
    const int64_t columns = problem->columns;
    const row_view y = tensor_row(&problem->y, row->place);
    for (int64_t first = lane(); first < columns; first += (int64_t)MERGED_COLUMNS * LANES) {
        real sums[MERGED_COLUMNS] = {0};
        for (int64_t part = 0; part < problem->parts; part++) {
            if (is_skipped(row, part)) continue;
            const real weight = weight_of_part(row, part);
            const row_view values = part_row(&problem->part_y, row->place, part);
            for (int64_t i = 0; i < MERGED_COLUMNS && first + i * LANES < columns; i++)
                sums[i] += weight * read_at(values, first + i * LANES);
        }
        for (int64_t i = 0; i < MERGED_COLUMNS && first + i * LANES < columns; i++)
            write_at(y, first + i * LANES, sums[i]);
    }
    write_lse(problem->part_lse.first.dtype, tensor_row(&problem->lse, row->place),
              tensor_row(&problem->lse_remainder, row->place), row->maximum, row->total);
}

/* The gradient of a part's weight. */
EF_ROW_FUNCTION real dweight_of_part(const merged_row *row, int64_t part) {
    const ef_merge_problem *problem = row->problem;
    if (!problem->dy.dtype) return 0;
    return dot_rows(tensor_row(&problem->dy, row->place),
                    part_row(&problem->part_y, row->place, part), problem->columns);
}

EF_ROW_FUNCTION void differentiate_lses(const merged_row *row) {
    const ef_merge_problem *problem = row->problem;
    real shift = -read_at(tensor_row(&problem->dlse, row->place), 0);
    for (int64_t part = 0; part < problem->parts; part++)
        if (!is_skipped(row, part)) shift += weight_of_part(row, part) * dweight_of_part(row, part);
    for (int64_t part = 0; part < problem->parts; part++) {
        const real gradient = is_skipped(row, part) ? 0
                                                    : weight_of_part(row, part) *
                                                          (dweight_of_part(row, part) - shift);
        if (lane() == 0)
            update_at(part_row(&problem->dpart_lse, row->place, part), 0, problem->add_dpart_lse,
                      gradient);
    }
}

EF_ROW_FUNCTION void differentiate_values(const merged_row *row) {
    const ef_merge_problem *problem = row->problem;
    const row_view dy = tensor_row(&problem->dy, row->place);
    for (int64_t part = 0; part < problem->parts; part++) {
        const bool skipped = is_skipped(row, part);
        const real weight = skipped ? 0 : weight_of_part(row, part);
        const row_view gradient = part_row(&problem->dpart_y, row->place, part);
        for (int64_t j = lane(); j < problem->columns; j += LANES)
            update_at(gradient, j, problem->add_dpart_y, skipped ? 0 : weight * read_at(dy, j));
    }
}

EF_ROW_FUNCTION void merge_row(const ef_merge_problem *problem, int64_t index) {
    const merged_row row = weigh_parts(problem, index);
    if (problem->y.dtype) merge_values(&row);
    if (problem->dpart_lse.first.dtype) differentiate_lses(&row);
    if (problem->dpart_y.first.dtype) differentiate_values(&row);
}

#endif

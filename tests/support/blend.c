#include "blend.h"

#include <stdlib.h>

#include "check.h"

enum { QUADRATURE_MULTIPLE = 4, ARRAYS = 5 };

blend new_blend(int64_t size, double tolerance) {
    double *memory = allocate(ARRAYS * (size_t)size, sizeof *memory);
    return (blend){.size = size,
                   .tolerance = tolerance,
                   .values = memory,
                   .errors = memory + size,
                   .worst_cases = memory + 2 * size,
                   .squares = memory + 3 * size,
                   .drifts = memory + 4 * size};
}

void free_blend(const blend *sum) { free(sum->values); }

static void add_rounding(const blend *sum, estimate weight, const double *restrict vector) {
    const double deviation = copysign(weight.deviation, weight.value);
    double *restrict worst_cases = sum->worst_cases;
    double *restrict squares = sum->squares;
    double *restrict drifts = sum->drifts;
    for (int64_t i = 0; i < sum->size; i++) {
        const double r = deviation * vector[i];
        worst_cases[i] += weight.rounding * fabs(vector[i]);
        squares[i] += r * r;
        drifts[i] += r;
    }
}

void blend_in(blend *sum, estimate weight, const double *restrict vector) {
    const double slack = weight.error + sum->tolerance * fabs(weight.value);
    double *restrict values = sum->values;
    double *restrict errors = sum->errors;
    for (int64_t i = 0; i < sum->size; i++) {
        values[i] += weight.value * vector[i];
        errors[i] += slack * fabs(vector[i]);
    }
    if (weight.rounding == 0 || !isfinite(weight.rounding)) return;

    double *last = &sum->last_weights[weight.value < 0];
    if (fabs(weight.value - *last) > weight.deviation) add_rounding(sum, weight, vector);
    *last = weight.value;
}

estimate blended(const blend *sum, int64_t index) {
    const double likely =
        QUADRATURE_MULTIPLE * sqrt(sum->squares[index]) + fabs(sum->drifts[index]);
    return within(sum->values[index],
                  sum->errors[index] - fmax(0, sum->worst_cases[index] - likely));
}

scatter start_scatter(const operand *output, double u, int64_t terms) {
    scatter result = {.output = output, .tolerance = sum_tolerance(u, terms)};
    if (terms <= (int64_t)QUADRATURE_MULTIPLE * QUADRATURE_MULTIPLE) return result;
    result.sums = allocate((size_t)output->length, sizeof *result.sums);
    for (int64_t place = 0; place < output->length; place++)
        result.sums[place] = new_blend(1, result.tolerance);
    return result;
}

void scatter_term(const scatter *sums, int64_t place, estimate term) {
    if (sums->sums)
        blend_in(&sums->sums[place], term, &(double){1});
    else
        accumulate(&sums->output->expected[place], term, sums->tolerance);
}

void finish_scatter(const scatter *sums) {
    for (int64_t place = 0; sums->sums && place < sums->output->length; place++) {
        accumulate(&sums->output->expected[place], blended(&sums->sums[place], 0), 0);
        free_blend(&sums->sums[place]);
    }
    free(sums->sums);
}

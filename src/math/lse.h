/* The log-sum-exp (lse) of a row, as a rounded value and a remainder. */
#ifndef EF_MATH_LSE_H
#define EF_MATH_LSE_H

/* What rounding took from a finite lse = maximum + log_sum. A large maximum leaves the sum few bits
 * for log_sum, so probabilities are exp((z - lse) - remainder). The subtraction must come first.
 * This is a macro because it serves float, double and the CPU's vectors. */
#define EF_LSE_REMAINDER(maximum, log_sum, lse) (((maximum) - (lse)) + (log_sum))

#endif

/* Each runs its tests on the open target. */
#ifndef TESTS_SUITES_H
#define TESTS_SUITES_H

/* Must make the process's first CUDA call through the library. */
void test_cold_capture(void);
/* Takes all of the GPU's memory. Must come before the library has any to reuse. */
void test_full_device(void);

/* Gives each case of every family's tables to `test`. */
void test_table(void (*test)(const char *description));

void test_random_cases(void);
void test_bounds(void);
void test_gradients(void);
void test_semantics(void);
void test_loss_semantics(void);
void test_sampling(void);
void test_bad_data(void);
void test_refusals(void);
void test_interface(void);
void test_views(void);
void test_threads(void);
void test_cuda(void);
void test_attention_semantics(void);

#endif

// Tells the caller of bad device data.
#ifndef EF_CUDA_COMMON_ALARM_CUH
#define EF_CUDA_COMMON_ALARM_CUH

#include <assert.h>

#include "backend/bad_data.h"

// A plain store, since atomics need not reach the host's memory. The assertion is called by its own
// name, so that NDEBUG cannot take it away.
__device__ __forceinline__ void raise_alarm(const ef_alarm &alarm, ef_bad_data kind,
                                            const char *expectation) {
    if (alarm.word) *static_cast<volatile ef_bad_data *>(alarm.word) = kind;
    if (alarm.asserts) __assert_fail(expectation, "epifuse", 0, "bad device data");
}

__device__ __forceinline__ void report_bad_label(const ef_alarm &alarm) {
    raise_alarm(alarm, EF_BAD_LABEL, "every label is ignore_index, or from 0 to classes - 1");
}

__device__ __forceinline__ void report_bad_sequence(const ef_alarm &alarm) {
    raise_alarm(alarm, EF_BAD_SEQUENCE,
                "starts do not decrease, and they and key_lengths stay within the tensors, "
                "max_queries and max_keys");
}

__device__ __forceinline__ void report_bad_lse(const ef_alarm &alarm) {
    raise_alarm(alarm, EF_BAD_LSE,
                "an lse of magnitude 2^12 or more (2^26 for f64) comes with its remainder");
}

__device__ __forceinline__ void report_bad_position(const ef_alarm &alarm) {
    raise_alarm(alarm, EF_BAD_POSITION, "every position is from 0 to the cache's capacity - 1");
}

__device__ __forceinline__ void report_bad_expert(const ef_alarm &alarm) {
    raise_alarm(alarm, EF_BAD_EXPERT, "no index of an expert is negative");
}

#endif

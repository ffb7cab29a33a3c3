#include "cpu/isa.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef EF_WITH_AVX
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* The registers that the system saves on a context switch (XCR0). */
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xE6 };
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool is_limit(const ef_cpu_kernels *kernels) {
    const char *limit = getenv("EPIFUSE_ISA");
    return limit && strcmp(limit, kernels->name) == 0;
}

static const ef_cpu_kernels *choose_kernels(void) {
    unsigned eax, ebx, ecx, edx;
    if (is_limit(&ef_kernels_portable) || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
        !has_all(saved_registers(), SAVES_YMM) ||
        !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(ebx, bit_AVX2))
        return &ef_kernels_portable;
    if (is_limit(&ef_kernels_avx2) || !has_all(saved_registers(), SAVES_ZMM) ||
        !has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL))
        return &ef_kernels_avx2;
    return &ef_kernels_avx512;
}

static int64_t reported_cache(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(0x80000006, &eax, &ebx, &ecx, &edx) ? (int64_t)(ecx >> 16) << 10 : 0;
}

void ef_name_processor(char *name, size_t size) {
    unsigned words[13] = {0};
    for (size_t part = 0; part < 3; part++) {
        unsigned *word = words + 4 * part;
        __get_cpuid(0x80000002 + (unsigned)part, word, word + 1, word + 2, word + 3);
    }
    const char *brand = (const char *)words;
    brand += strspn(brand, " ");
    int length = (int)strlen(brand);
    while (length > 0 && brand[length - 1] == ' ') length--;
    if (length > 0)
        (void)snprintf(name, size, "%.*s", length, brand);
    else
        (void)snprintf(name, size, "CPU");
}
#else
static const ef_cpu_kernels *choose_kernels(void) { return &ef_kernels_portable; }

static int64_t reported_cache(void) { return 0; }

void ef_name_processor(char *name, size_t size) { (void)snprintf(name, size, "CPU"); }
#endif

/* Caches above the limit are often shared, or differ among the cores of one processor. */
int64_t ef_second_level_cache(void) {
    static _Atomic int64_t known;
    int64_t bytes = atomic_load_explicit(&known, memory_order_relaxed);
    if (bytes == 0) {
        bytes = reported_cache();
        bytes = bytes ? ef_max(256 << 10, ef_min(bytes, 1 << 20)) : 512 << 10;
        atomic_store_explicit(&known, bytes, memory_order_relaxed);
    }
    return bytes;
}

const ef_cpu_kernels *ef_best_kernels(void) {
    static const ef_cpu_kernels *_Atomic chosen;
    const ef_cpu_kernels *kernels = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (!kernels) {
        kernels = choose_kernels();
        atomic_store_explicit(&chosen, kernels, memory_order_relaxed);
    }
    return kernels;
}

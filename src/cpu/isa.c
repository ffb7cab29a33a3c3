#include "cpu/isa.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef EF_WITH_AVX
#include <cpuid.h>

static const ef_cpu_kernels *const ladder[] = {&ef_kernels_portable, &ef_kernels_avx2,
                                               &ef_kernels_avx512};

/* The compiler's tests also ask whether the system saves the registers. */
static const char *missing_for(const ef_cpu_kernels *kernels) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C))
        return "a processor with AVX2, FMA and F16C";
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return kernels == &ef_kernels_avx2 || has_avx512 ? NULL
                                                     : "a processor with AVX-512 F, BW, DQ and VL";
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
#elif defined(EF_WITH_NEON)
#include <sys/auxv.h>

static const ef_cpu_kernels *const ladder[] = {&ef_kernels_portable, &ef_kernels_neon};

static const char *missing_for(const ef_cpu_kernels *kernels) {
    (void)kernels;
    return getauxval(AT_HWCAP) & HWCAP_ASIMD ? NULL : "a processor with Advanced SIMD";
}

/* An Arm core has numbers for a name. Linux answers for this register if it sets HWCAP_CPUID. */
void ef_name_processor(char *name, size_t size) {
    if (!(getauxval(AT_HWCAP) & HWCAP_CPUID)) {
        (void)snprintf(name, size, "AArch64");
        return;
    }
    uint64_t identity;
    __asm__ volatile("mrs %0, midr_el1" : "=r"(identity));
    (void)snprintf(name, size, "AArch64 implementer 0x%02x part 0x%03x",
                   (unsigned)(identity >> 24 & 0xFF), (unsigned)(identity >> 4 & 0xFFF));
}
#else
static const ef_cpu_kernels *const ladder[] = {&ef_kernels_portable};

static const char *missing_for(const ef_cpu_kernels *kernels) {
    (void)kernels;
    return NULL;
}

void ef_name_processor(char *name, size_t size) { (void)snprintf(name, size, "CPU"); }
#endif

/* Each section above gives `ladder`, this build's kernels from the slowest up, and `missing_for`:
 * what a rung above the first needs and lacks, or null. */
enum { RUNGS = sizeof ladder / sizeof(const ef_cpu_kernels *) };

static bool is_limit(const ef_cpu_kernels *kernels) {
    const char *limit = getenv("EPIFUSE_ISA");
    return limit && strcmp(limit, kernels->name) == 0;
}

static const ef_cpu_kernels *choose_kernels(void) {
    int rung = 0;
    while (rung + 1 < RUNGS && !is_limit(ladder[rung]) && !missing_for(ladder[rung + 1])) rung++;
    return ladder[rung];
}

void ef_explain_kernels(char *text, size_t size) {
    const char *limit = getenv("EPIFUSE_ISA");
    const ef_cpu_kernels *better = NULL;
    bool limit_is_known = !limit || !*limit;
    for (int rung = 0; rung < RUNGS; rung++) {
        if (rung > 0 && ladder[rung - 1] == ef_best_kernels()) better = ladder[rung];
        limit_is_known |= is_limit(ladder[rung]);
    }
    if (!limit_is_known)
        (void)snprintf(text, size, "EPIFUSE_ISA is ignored: this build has no '%.32s'", limit);
    else if (better && missing_for(better))
        (void)snprintf(text, size, "%s needs %s", better->name, missing_for(better));
    else
        (void)snprintf(text, size, "%s", better ? "limited by EPIFUSE_ISA" : "");
}

/* Intel's processors have the instruction too, but it gains nothing there. */
bool ef_has_fast_pairs(ef_dtype dtype) {
#ifdef EF_WITH_AVX
    return dtype == EF_BF16 && ef_best_kernels() == &ef_kernels_avx512 &&
           __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
    (void)dtype;
    return false;
#endif
}

/* Caches above the limit are often shared, or differ among the cores of one processor. */
int64_t ef_second_level_cache(void) {
    static _Atomic int64_t known;
    int64_t bytes = atomic_load_explicit(&known, memory_order_relaxed);
    if (bytes == 0) {
        bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
        bytes = bytes > 0 ? ef_max(256 << 10, ef_min(bytes, 1 << 20)) : 512 << 10;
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

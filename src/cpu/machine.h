/* The few instructions outside the vector layer that C cannot spell. */
#ifndef EF_CPU_MACHINE_H
#define EF_CPU_MACHINE_H

/* Kernels run in the default floating-point mode, so that no result depends on which thread made
 * it, and no infinity or NaN of ours raises a trap that the caller has enabled. */
#ifdef __x86_64__
#include <xmmintrin.h>

typedef unsigned ef_float_mode;
enum { EF_MXCSR_DEFAULT = 0x1F80, EF_MXCSR_CONTROL = 0xFFC0 };

static inline ef_float_mode ef_enter_default_mode(void) {
    const ef_float_mode found = _mm_getcsr();
    if ((found & EF_MXCSR_CONTROL) != EF_MXCSR_DEFAULT) _mm_setcsr(EF_MXCSR_DEFAULT);
    return found;
}

static inline void ef_restore_mode(ef_float_mode found) {
    if ((found & EF_MXCSR_CONTROL) != EF_MXCSR_DEFAULT) _mm_setcsr(found);
}

static inline void ef_pause(void) { _mm_pause(); }
#elif defined(__aarch64__)
#include <stdint.h>

/* FPCR holds only controls: rounding, flushing, traps, and the forms of NaN and of f16. */
typedef uint64_t ef_float_mode;
enum { EF_FPCR_DEFAULT = 0 };

static inline void ef_set_mode(ef_float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

static inline ef_float_mode ef_enter_default_mode(void) {
    ef_float_mode found;
    __asm__ volatile("mrs %0, fpcr" : "=r"(found));
    if (found != EF_FPCR_DEFAULT) ef_set_mode(EF_FPCR_DEFAULT);
    return found;
}

static inline void ef_restore_mode(ef_float_mode found) {
    if (found != EF_FPCR_DEFAULT) ef_set_mode(found);
}

/* YIELD does nothing on a core with one thread; ISB waits about as long as x86's PAUSE. */
static inline void ef_pause(void) { __asm__ volatile("isb"); }
#else
#include <fenv.h>

typedef fenv_t ef_float_mode;

static inline ef_float_mode ef_enter_default_mode(void) {
    ef_float_mode found;
    (void)fegetenv(&found);
    (void)fesetenv(FE_DFL_ENV);
    return found;
}

static inline void ef_restore_mode(ef_float_mode found) { (void)fesetenv(&found); }

static inline void ef_pause(void) {}
#endif

#endif

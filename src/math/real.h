/* The arithmetic of code that is compiled in both precisions. It is f32, or f64 where EF_REAL_F64
 * is defined first. */
#ifndef EF_MATH_REAL_H
#define EF_MATH_REAL_H

#include <float.h>
#include <math.h>

#ifdef EF_REAL_F64
typedef double ef_real;
#define EF_REAL(function) function
#define EF_REAL_DTYPE EF_F64
#define EF_REAL_EPSILON DBL_EPSILON
#define EF_REAL_MIN DBL_MIN
#define EF_REAL_MAX DBL_MAX
#else
typedef float ef_real;
#define EF_REAL(function) function##f
#define EF_REAL_DTYPE EF_F32
#define EF_REAL_EPSILON FLT_EPSILON
#define EF_REAL_MIN FLT_MIN
#define EF_REAL_MAX FLT_MAX
#endif

#endif

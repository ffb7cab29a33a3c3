/* For small functions that host and device code both compile. */
#ifndef EF_CORE_SHARED_FUNCTION_H
#define EF_CORE_SHARED_FUNCTION_H

#ifdef __CUDACC__
#define EF_SHARED_FUNCTION static __host__ __device__ __forceinline__
#else
#define EF_SHARED_FUNCTION static inline
#endif

#endif

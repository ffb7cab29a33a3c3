/* The GPUs that this build has code for. */
#ifndef EF_CUDA_RUNTIME_ARCHITECTURES_H
#define EF_CUDA_RUNTIME_ARCHITECTURES_H

#include <stdbool.h>

enum { EF_MAX_ARCHITECTURES = 16 };

/* Capabilities are 10 * major + minor, and 0 fills the rest of a list. */
typedef struct ef_architectures {
    int machine_code[EF_MAX_ARCHITECTURES], ptx[EF_MAX_ARCHITECTURES];
    int toolkit_version; /* 1000 * major + 10 * minor */
    bool has_hopper_kernels;
    const char *names; /* for people */
    int imitated;      /* if not 0, the code is this capability's, but assembled for sm_90 */
} ef_architectures;

const ef_architectures *ef_built_architectures(void);

#endif

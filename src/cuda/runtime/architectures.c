#include "cuda/runtime/architectures.h"

#include <cuda.h>

const ef_architectures *ef_built_architectures(void) {
    static const ef_architectures built = {
        .machine_code = {EF_CUDA_MACHINE_CODE},
        .ptx = {EF_CUDA_PTX},
        .toolkit_version = CUDA_VERSION,
#ifdef EF_WITH_HOPPER
        .has_hopper_kernels = true,
#endif
        .names = EF_CUDA_ARCHITECTURES,
#ifdef EF_CUDA_IMITATED
        .imitated = EF_CUDA_IMITATED,
#endif
    };
    return &built;
}

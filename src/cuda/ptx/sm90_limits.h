/* What every Hopper GPU has. */
#ifndef EF_CUDA_PTX_SM90_LIMITS_H
#define EF_CUDA_PTX_SM90_LIMITS_H

enum { EF_HOPPER_SHARED_BYTES = 232448 }; /* all that a CTA can have */

#endif

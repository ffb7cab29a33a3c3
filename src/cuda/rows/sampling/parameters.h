/* What the kernels of sampling share with their launches. */
#ifndef EF_CUDA_ROWS_SAMPLING_PARAMETERS_H
#define EF_CUDA_ROWS_SAMPLING_PARAMETERS_H

enum {
    EF_LANE_CLASSES = 4,
    EF_SAMPLING_THREADS = 256,
    EF_CONTEST_SPAN = EF_LANE_CLASSES * EF_SAMPLING_THREADS, /* the classes of one CTA */
};

#endif

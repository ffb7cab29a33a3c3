/* A model's folder as the Hugging Face hub gives it: JSON settings, and tensors in safetensors
 * files. A fault in it ends the program with a message. */
#ifndef CHECKPOINT_H
#define CHECKPOINT_H

#include <cJSON.h>
#include <stdbool.h>

#include "epifuse.h"

typedef struct named_tensor {
    const char *name;
    ef_tensor tensor;
} named_tensor;

typedef struct checkpoint {
    const char *folder;
    cJSON *config;
    cJSON *generation_config; /* or null */
    named_tensor *tensors;
    size_t count;
} checkpoint;

__attribute__((format(printf, 1, 2))) _Noreturn void fail(const char *format, ...);

/* Zeroed. */
void *allocate(size_t count, size_t size);

checkpoint read_checkpoint(const char *folder);

/* The tensor PREFIXNAME. Null if there is none, unless it is required. */
const ef_tensor *find_tensor(const checkpoint *files, const char *prefix, const char *name,
                             bool required);

#endif

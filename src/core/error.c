#include "core/error.h"

#include <inttypes.h>
#include <stdio.h>

static _Thread_local char last_error[1024];

const char *ef_last_error(void) { return last_error; }

void ef_set_error(const char *function, const char *format, va_list arguments) {
    const size_t length = (size_t)snprintf(last_error, sizeof last_error, "%s: ", function);
    (void)vsnprintf(last_error + length, sizeof last_error - length, format, arguments);
}

ef_status ef_refuse(const char *function, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    ef_set_error(function, format, arguments);
    va_end(arguments);
    return EF_INVALID_ARGUMENT;
}

ef_text ef_shape_text(int64_t rank, const int64_t *shape) {
    ef_text result = {"["};
    size_t length = 1;
    for (int64_t axis = 0; axis < rank; axis++)
        length += (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64,
                                   axis ? ", " : "", shape[axis]);
    result.text[length] = ']';
    return result;
}

ef_text ef_shape_of(const ef_tensor *tensor) { return ef_shape_text(tensor->rank, tensor->shape); }

ef_text ef_device_text(ef_device device) {
    ef_text result = {"the CPU"};
    if (device != EF_CPU)
        (void)snprintf(result.text, sizeof result.text, "CUDA device %d", device - EF_CUDA(0));
    return result;
}

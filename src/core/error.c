/* The message behind ef_last_error, and the pieces that it is made of. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "core/call.h"
#include "core/tensor.h"

static _Thread_local char last_error[1024];

const char *ef_last_error(void) { return last_error; }

bool ef_fail(ef_call *call, ef_status status, const char *format, ...) {
    if (call->status != EF_OK) return false;
    call->status = status;
    const size_t length = (size_t)snprintf(last_error, sizeof last_error, "%s: ", call->name);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(last_error + length, sizeof last_error - length, format, arguments);
    va_end(arguments);
    if (call->exec.error) (void)snprintf(call->exec.error, call->exec.error_size, "%s", last_error);
    return false;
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

/* The message behind ef_last_error. */
#ifndef EF_CORE_ERROR_H
#define EF_CORE_ERROR_H

#include <stdarg.h>

#include "core/dtype.h"

/* Sets this thread's message to "function: ...". */
__attribute__((format(printf, 2, 0))) void ef_set_error(const char *function, const char *format,
                                                        va_list arguments);

/* Sets it likewise and returns EF_INVALID_ARGUMENT, for functions that have no ef_call. */
__attribute__((format(printf, 2, 3), cold)) ef_status ef_refuse(const char *function,
                                                                const char *format, ...);

/* "[2, 3]", by value so that it can be formatted in place: ef_shape_text(...).text. */
typedef struct ef_text {
    char text[EF_MAX_RANK * 22 + 4];
} ef_text;
ef_text ef_shape_text(int64_t rank, const int64_t *shape);
ef_text ef_shape_of(const ef_tensor *tensor);

ef_text ef_device_text(ef_device device);

#endif

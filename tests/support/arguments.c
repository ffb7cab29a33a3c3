/* From a trial to a call of the library. */
#include <dlfcn.h>

#include "family.h"

const ef_tensor *view_of(const trial *t, role which) {
    return is_passed(t, which) ? &t->operands[which].view : NULL;
}

ef_gradient gradient_of(const trial *t, role which) {
    return (ef_gradient){view_of(t, which), (t->operands[which].flags & ADDED_TO) != 0};
}

ef_integer integer_option(const trial *t, const char *name) {
    const ef_number number = option(t, name);
    return (ef_integer){(int64_t)number.value, number.given};
}

void set_arguments(arguments *args, const void *filled) {
    memset(args->bytes, 0, sizeof args->bytes);
    memcpy(args->bytes, filled, *(const size_t *)filled);
}

const void *nest(arguments *args, const void *filled) {
    const size_t size = *(const size_t *)filled;
    size_t *copy = args->nested + args->nested_words;
    args->nested_words += size / sizeof *copy;
    if (args->nested_words > COUNT(args->nested)) abandon("no room for a nested struct");
    return memcpy(copy, filled, size);
}

void fill_arguments(const trial *t, arguments *args) {
    args->nested_words = 0;
    t->family->fill(t, args);
}

/* By name, as a binding for another language would call it. */
ef_status call_entry_point(const trial *t, const void *args, const ef_exec *exec) {
    char name[TEXT_SIZE] = "";
    append(name, "ef_%s", name_of(t));
    void *address = dlsym(RTLD_DEFAULT, name);
    if (!address) abandon("the library does not export %s", name);
    ef_status (*function)(const void *, const ef_exec *) = NULL;
    memcpy(&function, &address, sizeof address);
    return function(args, exec);
}

ef_status invoke(const trial *t, const ef_exec *exec) {
    arguments args;
    fill_arguments(t, &args);
    return call_entry_point(t, &args, exec);
}

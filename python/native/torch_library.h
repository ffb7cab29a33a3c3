/* PyTorch's C functions, found at run time, so that nothing links to it. */
#ifndef EF_PYTHON_TORCH_LIBRARY_H
#define EF_PYTHON_TORCH_LIBRARY_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* Sets the function pointer at `function` if PyTorch is loaded, and it or a library that it needs
 * has this symbol. */
static inline bool ef_py_find_in_torch(const char *name, void *function) {
    void *library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    void *address = library ? dlsym(library, name) : NULL;
    /* ISO C has no cast from an object pointer to a function pointer. */
    if (address) memcpy(function, (const void *)&address, sizeof address);
    return address != NULL;
}

#endif

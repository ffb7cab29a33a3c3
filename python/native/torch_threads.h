/* PyTorch's intra-op threads as an ef_parallel_for. A pool of our own would compete with its
 * workers, which spin for a while after each of its operators. */
#ifndef EF_PYTHON_TORCH_THREADS_H
#define EF_PYTHON_TORCH_THREADS_H

#include <stdbool.h>

#include "epifuse.h"

/* Looks for PyTorch 2.10 or later among the libraries that are already loaded. */
bool ef_py_find_torch_threads(void);

/* Ends the OpenMP workers that wait for this thread's next parallel region, which starts new ones.
 * In a forked child, GNU's runtime would wait for ever for workers that were not copied. */
void ef_py_dismiss_torch_threads(void);

/* Makes `exec` run on those threads, if they were found. `exec` must not move afterwards. */
void ef_py_use_torch_threads(ef_exec *exec);

#endif

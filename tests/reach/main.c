/* Checks, without a GPU, that the suite reaches every kernel: each entry of the fatbins must be
 * named by the plan of some case in the tables. The plans are made for GPUs of faults/gpu.c. */
#include <stdio.h>
#include <stdlib.h>

#include "faults/faults.h"
#include "suites.h"
#include "support/driver.h"
#include "support/family.h"

enum { MAX_KERNELS = 1024, NAME_SIZE = 128, GPU_ALIGNMENT = 256 };

static struct kernel {
    char name[NAME_SIZE];
    bool is_built, is_reached;
} kernels[MAX_KERNELS];

static struct kernel *kernel_named(const char *name) {
    for (int i = 0; i < MAX_KERNELS; i++) {
        if (!kernels[i].name[0]) snprintf(kernels[i].name, NAME_SIZE, "%s", name);
        if (strcmp(kernels[i].name, name) == 0) return &kernels[i];
    }
    abandon("more than %d kernels", MAX_KERNELS);
}

/* KERNEL_REPORTS is a file that holds ptxas's reports of all fatbins. */
static void read_built_kernels(void) {
    FILE *reports = fopen(KERNEL_REPORTS, "r");
    if (!reports) abandon("cannot read %s", KERNEL_REPORTS);
    char line[TEXT_SIZE];
    char name[NAME_SIZE];
    while (fgets(line, sizeof line, reports))
        if (sscanf(line, "ptxas info : Compiling entry function '%127[^']", name) == 1)
            kernel_named(name)->is_built = true;
    fclose(reports);
}

/* ---- The host's memory, as the tests' GPU memory --------------------------------------------- */

static int allocate_on_host(void **memory, size_t bytes) {
    return posix_memalign(memory, GPU_ALIGNMENT, bytes);
}

static int release_on_host(void *memory) {
    free(memory);
    return 0;
}

/* No kernel runs, so the contents do not matter. */
static int skip_fill(void *memory, unsigned char byte, size_t bytes) {
    (void)memory, (void)byte, (void)bytes;
    return 0;
}

static int skip_copy(void *to, const void *from, size_t bytes) {
    (void)to, (void)from, (void)bytes;
    return 0;
}

static int skip_wait(void) { return 0; }

/* ---- Plans ----------------------------------------------------------------------------------- */

static void note_plan(const char *description) {
    trial *t = parse_trial(description);
    create_operands(t);
    if (t->family->populate) t->family->populate(t);
    if (t->family->after_load) t->family->after_load(t);
    if (plan_trial(t)) {
        if (options.verbose) printf("    sm_%d: %s\n", target.capability, t->query.kernels);
        for (char *rest = t->query.kernels; rest && *rest;)
            kernel_named(strsep(&rest, " "))->is_reached = true;
    }
    close_trial(t);
}

/* Each capability is another device, since the library asks about a device only once. */
static void note_plans(int capability, bool general) {
    static int ordinal;
    machine.gpu = (fake_gpu){.installed = true,
                             .driver_version = 99000,
                             .count = 32,
                             .major = capability / 10,
                             .minor = capability % 10};
    target = (test_target){.device = EF_CUDA(ordinal++),
                           .cuda = true,
                           .general = general,
                           .tuned = capability == 90,
                           .capability = capability};
    test_table(note_plan);
}

int main(int count, char **words) {
    start_harness(count, words);
    driver = (driver_functions){.allocate = allocate_on_host,
                                .release = release_on_host,
                                .fill = skip_fill,
                                .copy = skip_copy,
                                .synchronize = skip_wait};
    note_plans(90, false);
    note_plans(90, true);
    /* MACHINE_CODE lists the build's architectures in order. An RTX card launches all the kernels
     * that any other does but Hopper. */
    const int built[] = {MACHINE_CODE};
    const int other = built[0] < 90 ? 86 : built[COUNT(built) - 1];
    if (other != 90) note_plans(other, false);

    /* A plan that names a kernel of no fatbin would fail on a GPU. */
    read_built_kernels();
    for (const struct kernel *kernel = kernels; kernel->name[0]; kernel++) {
        if (!start_test(kernel->name)) continue;
        check(kernel->is_reached, "no case in the tables reaches this kernel");
        check(kernel->is_built, "a plan names this kernel, but no fatbin has it");
    }
    return finish_harness();
}

#include "target.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "driver.h"

test_target target;

static const char *open_cpu(void) {
    ef_device_info info = {.size = sizeof info};
    if (ef_describe_device(EF_CPU, &info) != EF_OK) abandon("%s", ef_last_error());
    const char *wanted = getenv("EPIFUSE_ISA");
    target.tuned = true;
    return wanted && *wanted && strcmp(wanted, info.isa) != 0 ? "this CPU lacks EPIFUSE_ISA" : NULL;
}

static const char *open_cuda(void) {
    if (!LIBRARY_HAS_CUDA) return "the library was built without CUDA";
    const char *missing = open_driver(&target.capability);
    if (missing) return missing;
#ifdef IMITATED_CAPABILITY
    target.capability = IMITATED_CAPABILITY;
#endif
    target.tuned = target.capability == 90;
    require(driver.create_stream(&target.stream, DRIVER_STREAM_NON_BLOCKING), "creating a stream");
    return NULL;
}

const char *open_target(const char *name) {
    target.cuda = strstr(name, "cuda") != NULL;
    target.general = strstr(name, "general") != NULL;
    target.device = target.cuda ? EF_CUDA(0) : EF_CPU;
    if (target.cuda) return open_cuda();
    return open_cpu();
}

static size_t whole_pages(int64_t bytes) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    return (size_t)((bytes + page - 1) / page * page);
}

/* A small case can take less time than the driver's allocations for it, so freed ones are kept by
 * size, rounded up to a power of two. --quick, which is for the sanitizer, keeps none. */
enum { SIZE_CLASSES = 28, SPARES_PER_CLASS = 32 };
static void *spares[SIZE_CLASSES][SPARES_PER_CLASS];
static int spare_counts[SIZE_CLASSES];

/* SIZE_CLASSES for an allocation that is not kept. */
static int size_class(int64_t bytes) {
    int power = options.quick ? SIZE_CLASSES : 0;
    while (power < SIZE_CLASSES && (int64_t)1 << power < bytes) power++;
    return power;
}

static char *cuda_allocate(int64_t bytes) {
    const int power = size_class(bytes);
    if (power < SIZE_CLASSES && spare_counts[power] > 0)
        return spares[power][--spare_counts[power]];
    void *memory = NULL;
    const size_t size = power < SIZE_CLASSES ? (size_t)1 << power : (size_t)bytes;
    require(driver.allocate(&memory, size ? size : 1), "allocating");
    return memory;
}

static void cuda_release(char *memory, int64_t bytes) {
    const int power = size_class(bytes);
    if (power < SIZE_CLASSES && spare_counts[power] < SPARES_PER_CLASS)
        spares[power][spare_counts[power]++] = memory;
    else
        require(driver.release(memory), "freeing");
}

char *target_allocate(int64_t bytes) {
    if (target.cuda) return cuda_allocate(bytes);
    const size_t usable = whole_pages(bytes);
    char *pages = mmap(NULL, usable + whole_pages(1), PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages, usable, PROT_READ | PROT_WRITE) != 0)
        abandon("cannot map %zu bytes", usable);
    return pages + usable - bytes;
}

void target_release(char *memory, int64_t bytes) {
    if (!memory) return;
    if (target.cuda)
        cuda_release(memory, bytes);
    else
        munmap(memory + bytes - whole_pages(bytes), whole_pages(bytes) + whole_pages(1));
}

void target_fill(char *memory, int byte, int64_t bytes) {
    if (bytes == 0) return;
    if (target.cuda)
        require(driver.fill(memory, (unsigned char)byte, (size_t)bytes), "filling");
    else
        memset(memory, byte, (size_t)bytes);
}

void target_copy(void *to, const void *from, int64_t bytes) {
    if (bytes == 0) return;
    if (target.cuda)
        require(driver.copy(to, from, (size_t)bytes), "copying");
    else
        memcpy(to, from, (size_t)bytes);
}

void target_wait(const char *activity) {
    if (target.cuda) require(driver.synchronize(), activity);
}

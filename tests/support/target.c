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
    int capability_major = 0;
    const char *missing = open_driver(&capability_major);
    if (missing) return missing;
    target.tuned = capability_major == 9;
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

char *target_allocate(int64_t bytes) {
    if (target.cuda) {
        void *memory = NULL;
        require(driver.allocate(&memory, bytes ? (size_t)bytes : 1), "allocating");
        return memory;
    }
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
        require(driver.release(memory), "freeing");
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

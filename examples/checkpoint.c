#include "checkpoint.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    (void)fputs("generate: ", stderr);
    (void)vfprintf(stderr, format, values);
    (void)fputs("\n", stderr);
    va_end(values);
    exit(EXIT_FAILURE);
}

static void *checked(void *memory) {
    if (!memory) fail("out of memory");
    return memory;
}

void *allocate(size_t count, size_t size) { return checked(calloc(count ? count : 1, size)); }

static char *joined(const char *first, const char *between, const char *last) {
    char *text = NULL;
    return checked(asprintf(&text, "%s%s%s", first, between, last) < 0 ? NULL : text);
}

typedef struct contents {
    char *bytes;
    size_t size;
} contents;

/* Each token reads all the weights, which is faster from huge pages than from a file's mapping. */
static contents read_file(const char *path) {
    enum { HUGE_PAGE = 2 << 20 };
    struct stat facts;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &facts) != 0) fail("%s: %s", path, strerror(errno));
    const size_t size = (size_t)facts.st_size, room = (size / HUGE_PAGE + 1) * HUGE_PAGE;
    char *bytes = checked(aligned_alloc(HUGE_PAGE, room));
    (void)madvise(bytes, room, MADV_HUGEPAGE);
    if (fread(bytes, 1, size, file) != size || fclose(file) != 0)
        fail("%s: %s", path, strerror(errno));
    return (contents){bytes, size};
}

static cJSON *read_settings(const char *folder, const char *name, bool required) {
    char *path = joined(folder, "/", name);
    cJSON *settings = NULL;
    if (required || access(path, F_OK) == 0) {
        const contents text = read_file(path);
        settings = cJSON_ParseWithLength(text.bytes, text.size);
        if (!cJSON_IsObject(settings)) fail("%s is not a JSON object in UTF-8", path);
        free(text.bytes);
    }
    free(path);
    return settings;
}

/* ---- safetensors: a header's length, the header in JSON, and the tensors' bytes -------------- */

/* -1 unless it is a whole number that a file could hold. */
static int64_t count_in(const cJSON *item) {
    const double value = cJSON_GetNumberValue(item);
    return value >= 0 && value < 0x1p53 && value == (double)(int64_t)value ? (int64_t)value : -1;
}

static ef_dtype dtype_named(const char *name) {
    const char *const names[] = {[EF_F32] = "F32", [EF_BF16] = "BF16", [EF_F16] = "F16"};
    for (ef_dtype dtype = EF_F32; name && dtype <= EF_F16; dtype++)
        if (strcmp(name, names[dtype]) == 0) return dtype;
    return 0;
}

static ef_tensor read_tensor(const char *path, const cJSON *entry, contents data) {
    const ef_dtype dtype = dtype_named(cJSON_GetStringValue(cJSON_GetObjectItem(entry, "dtype")));
    if (!dtype) return (ef_tensor){0}; /* which matters only if the model needs it */
    const cJSON *extents = cJSON_GetObjectItem(entry, "shape");
    const cJSON *offsets = cJSON_GetObjectItem(entry, "data_offsets");
    const int64_t first = count_in(cJSON_GetArrayItem(offsets, 0));
    const int64_t end = count_in(cJSON_GetArrayItem(offsets, 1));

    const int rank = cJSON_GetArraySize(extents);
    int64_t shape[EF_MAX_RANK];
    double bytes = (double)ef_dtype_size(dtype);
    bool is_valid = rank <= EF_MAX_RANK && first >= 0;
    for (int axis = 0; is_valid && axis < rank; axis++) {
        shape[axis] = count_in(cJSON_GetArrayItem(extents, axis));
        is_valid = shape[axis] >= 0;
        bytes *= (double)shape[axis];
    }
    if (!is_valid || bytes != (double)(end - first))
        fail("%s: the shape of %s does not fit its offsets", path, entry->string);
    if ((size_t)end > data.size) fail("%s is cut short, within %s", path, entry->string);
    return ef_dense(data.bytes + first, dtype, EF_CPU, rank, shape);
}

static void read_tensors(checkpoint *files, const char *path) {
    const contents file = read_file(path);
    uint64_t length = 0;
    if (file.size <= sizeof length || file.bytes[sizeof length] != '{')
        fail("%s is not a safetensors file", path);
    memcpy(&length, file.bytes, sizeof length);
    const char *text = file.bytes + sizeof length;
    if (length > file.size - sizeof length) fail("%s is cut short, within its header", path);
    const cJSON *header = cJSON_ParseWithLength(text, length), *entry = NULL;
    if (!header) fail("%s has a damaged header", path);

    /* The tensors move down over the header, so that its length does not decide their alignment. */
    const contents data = {file.bytes, file.size - sizeof length - length};
    memmove(data.bytes, text + length, data.size);
    const size_t room = files->count + (size_t)cJSON_GetArraySize(header) + 1;
    files->tensors = checked(realloc(files->tensors, room * sizeof *files->tensors));
    cJSON_ArrayForEach(entry, header) {
        if (strcmp(entry->string, "__metadata__") != 0)
            files->tensors[files->count++] =
                (named_tensor){entry->string, read_tensor(path, entry, data)};
    }
}

static void read_shard(checkpoint *files, const char *name) {
    char *path = joined(files->folder, "/", name);
    read_tensors(files, path);
    free(path);
}

/* A large model has an index, which names each tensor's shard. */
checkpoint read_checkpoint(const char *folder) {
    checkpoint files = {folder, read_settings(folder, "config.json", true),
                        .generation_config =
                            read_settings(folder, "generation_config.json", false)};
    cJSON *index = read_settings(folder, "model.safetensors.index.json", false);
    const cJSON *entry = NULL;
    if (!index) read_shard(&files, "model.safetensors");
    cJSON_ArrayForEach(entry, cJSON_GetObjectItem(index, "weight_map")) {
        if (!entry->string || !cJSON_IsString(entry)) fail("%s has a damaged index", folder);
        if (!find_tensor(&files, "", entry->string, false)) read_shard(&files, entry->valuestring);
        if (!find_tensor(&files, "", entry->string, false))
            fail("%s lacks %s, against the index", entry->valuestring, entry->string);
    }
    cJSON_Delete(index);
    return files;
}

const ef_tensor *find_tensor(const checkpoint *files, const char *prefix, const char *name,
                             bool required) {
    const size_t length = strlen(prefix);
    for (const named_tensor *each = files->tensors; each < files->tensors + files->count; each++) {
        if (strncmp(each->name, prefix, length) != 0 || strcmp(each->name + length, name) != 0)
            continue;
        if (required && !each->tensor.dtype) fail("%s is not f32, bf16 or f16", each->name);
        return &each->tensor;
    }
    if (required) fail("%s has no tensor %s%s", files->folder, prefix, name);
    return NULL;
}

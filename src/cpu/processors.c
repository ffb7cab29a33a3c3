/* How many CPUs the process may use. More threads than a cgroup's quota get all of them stopped
 * for the rest of each period, which is far worse than having too few. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/matrix.h"
#include "cpu/pool.h"

enum { PATH_SIZE = 1024 };

static int64_t allowed_processors(void) {
    cpu_set_t sets[8]; /* room for the kernel's limit of 8,192 CPUs */
    if (sched_getaffinity(0, sizeof sets, sets) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT_S(sizeof sets, sets);
}

/* The number in the given space-separated field of a file, or 0. */
static int64_t read_number(const char *mount, const char *group, const char *name, int field) {
    char path[2 * PATH_SIZE], line[64];
    (void)snprintf(path, sizeof path, "%s%s/%s", mount, group, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    const char *text = fgets(line, sizeof line, file);
    (void)fclose(file);
    for (; text && field > 0; field--) text = strchr(text + 1, ' ');
    return text ? strtoll(text, NULL, 10) : 0;
}

/* The tightest quota of a group and its ancestors, in whole CPUs. Consumes `group`. */
static int64_t group_quota(char *group, bool unified) {
    const char *mount = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    int64_t tightest = INT_MAX;
    for (;;) {
        const int64_t quota =
            read_number(mount, group, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
        const int64_t period = unified ? read_number(mount, group, "cpu.max", 1)
                                       : read_number(mount, group, "cpu.cfs_period_us", 0);
        if (quota > 0 && period > 0) tightest = ef_min(tightest, quota / period);
        char *slash = strrchr(group, '/');
        if (!slash) return tightest;
        *slash = '\0';
    }
}

static bool lists_cpu(char *controllers) {
    char *rest = NULL;
    for (char *name = strtok_r(controllers, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
        if (strcmp(name, "cpu") == 0) return true;
    return false;
}

static int64_t process_quota(void) {
    int64_t tightest = INT_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return tightest;
    char line[PATH_SIZE]; /* "id:controllers:group", with no controllers in version 2 */
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        const bool unified = *controllers == '\0';
        if (unified || lists_cpu(controllers))
            tightest = ef_min(tightest, group_quota(group, unified));
    }
    (void)fclose(file);
    return tightest;
}

int ef_count_processors(void) {
    return (int)ef_max(1, ef_min(allowed_processors(), process_quota()));
}

#include "family.h"

/* CMake defines FAMILIES as FAMILY(attention) FAMILY(glu) and so on. */
#define FAMILY(name) extern const family name##_family;
FAMILIES
#undef FAMILY

#define FAMILY(name) &name##_family,
const family *const families[] = {FAMILIES NULL};

/* Null past the last. Turns the number into a place in that family's list. */
static const family *locate(int *number) {
    for (const family *const *next = families; *next; next++) {
        int count = 0;
        while (count < MAX_ENTRY_POINTS && (*next)->entry_points[count].name) count++;
        if (*number < count) return *next;
        *number -= count;
    }
    return NULL;
}

static const entry_point *numbered(int number) {
    const family *owner = locate(&number);
    return owner ? &owner->entry_points[number] : NULL;
}

int count_entry_points(void) {
    int count = 0;
    while (numbered(count)) count++;
    return count;
}

const char *entry_point_name(int number) { return numbered(number)->name; }

void choose_entry_point(trial *t, const char *name) {
    int number = 0;
    while (numbered(number) && strcmp(name, entry_point_name(number)) != 0) number++;
    t->family = locate(&number);
    t->entry = number;
    if (!t->family) abandon("unknown entry point \"%s\"", name);
}

const char *name_of(const trial *t) { return t->family->entry_points[t->entry].name; }

void describe_random_case(generator *g, int number) {
    const char *name = entry_point_name(number);
    const bool wide = one_in(g, 8);
    g->mixes_dtypes = !wide && one_in(g, 4);
    append(g->text, "%s ", name);
    choose(g, wide ? "f64" : "bf16|f16|f32");
    choose(g, " B=2| B=2| B=2| B=2 shrink| B=2 own_workspace");
    const family *owner = locate(&number);
    owner->describe(g, number, strstr(name, "_backward") != NULL);
}

void describe_trained_values(generator *g, int number) {
    choose(g, numbered(number)->trained_values);
    if (strstr(g->text, " dy")) choose(g, "| dy:outliers| dy:common");
}

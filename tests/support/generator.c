#include "generator.h"

#include <stdlib.h>

enum { CASES = 100, QUICK_CASES = 8 };

int below(generator *g, int limit) { return (int)(scramble(g->counter++) % (unsigned)limit); }
bool one_in(generator *g, int count) { return below(g, count) == 0; }

void choose(generator *g, const char *alternatives) {
    int count = 1;
    for (const char *next = alternatives; *next; next++) count += *next == '|';
    for (int skipped = below(g, count); skipped > 0; skipped--)
        alternatives = strchr(alternatives, '|') + 1;
    append(g->text, "%.*s", (int)strcspn(alternatives, "|"), alternatives);
}

int random_extent(generator *g) {
    if (one_in(g, 60)) return 0;
    if (one_in(g, 3)) return 16 * (1 + below(g, 9)) + below(g, 3) - 1;
    return 1 + below(g, one_in(g, 8) ? 300 : 24);
}

void layout(generator *g) {
    if (one_in(g, 2)) return;
    choose(g, "|||:t|:outer|:last");
    choose(g, "||:pad|:odd|:gap|:step");
    choose(g, "|||:shift|:flip|:mirror|:reverse|:junk");
}

void tensor(generator *g, const char *names) {
    append(g->text, " ");
    choose(g, names);
    layout(g);
    if (g->mixes_dtypes) choose(g, ":bf16|:f16|:f32");
}

void maybe_tensor(generator *g, const char *names) {
    if (one_in(g, 2)) tensor(g, names);
}

void maybe_gradients(generator *g, const char *names) {
    char words[TEXT_SIZE] = "";
    append(words, "%s", names);
    for (char *rest = words; rest;) {
        const char *name = strsep(&rest, " ");
        if (one_in(g, 3)) continue;
        tensor(g, name);
        choose(g, "|:add");
    }
}

void run_random_cases(entry_point entry, void (*describe)(generator *g, entry_point entry)) {
    const char *seed = getenv("EPIFUSE_TESTS_SEED");
    generator g = {.counter = scramble(hash_text(seed ? seed : "") + entry)};
    start_group();
    for (int i = 0; i < (options.quick ? QUICK_CASES : CASES); i++) {
        const bool wide = one_in(&g, 8);
        g.mixes_dtypes = !wide && one_in(&g, 4);
        g.text[0] = '\0';
        append(g.text, "%s ", entry_points[entry].name);
        choose(&g, wide ? "f64" : "bf16|f16|f32");
        describe(&g, entry);
        if (start_variant("random: %s", g.text)) run_case(g.text);
    }
}

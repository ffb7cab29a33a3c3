#include "generator.h"

#include <ctype.h>

int below(generator *g, int limit) {
    uint64_t bits = g->bytes == g->end ? scramble(g->counter++) : 0;
    for (int rest = limit - 1; rest > 0 && g->bytes != g->end; rest /= 256)
        bits = bits * 256 + *g->bytes++;
    return (int)(bits % (unsigned)limit);
}

bool one_in(generator *g, int count) { return below(g, count) == 0; }

void choose(generator *g, const char *alternatives) {
    int count = 1;
    for (const char *next = alternatives; *next; next++) count += *next == '|';
    for (int skipped = below(g, count); skipped > 0; skipped--)
        alternatives = strchr(alternatives, '|') + 1;
    append(g->text, "%.*s", (int)strcspn(alternatives, "|"), alternatives);
}

static int any_extent(generator *g) {
    /* Over long sums, the reference would be less exact than the f64 kernels. */
    if (g->room && !strstr(g->text, "f64") && one_in(g, 16)) return below(g, 20000);
    if (one_in(g, 60)) return 0;
    if (one_in(g, 3)) return 16 * (1 + below(g, 9)) + below(g, 3) - 1;
    return 1 + below(g, one_in(g, 8) ? 300 : 24);
}

int random_extent(generator *g) {
    const int extent = any_extent(g);
    if (!g->room) return extent;
    const int fitting = (int)(extent % (g->room + 1));
    g->room = g->room / (fitting + 1) + 1;
    return fitting;
}

void choose_leading_axes(generator *g) {
    const bool many = one_in(g, 6);
    const int count = many ? 2 + below(g, EF_MAX_RANK - 4) : 1;
    append(g->text, " A=%d", many ? 2 : 1 + below(g, 3));
    memset(g->leading_axes, '1', (size_t)count);
    for (int i = 0; i < 3; i++) g->leading_axes[below(g, count)] = 'A';
}

void layout(generator *g) {
    if (one_in(g, 2)) return;
    if (one_in(g, 5)) {
        append(g->text, ":~%d", 1 + below(g, 65535));
        return;
    }
    choose(g, "|||:t|:outer|:last");
    choose(g, "||:pad|:odd|:gap|:step");
    choose(g, "|||:shift|:flip|:mirror|:reverse|:junk");
}

/* In the tensor that the text ends in. A small a gives axes of stride 0. */
static void spell_leading_axes(generator *g) {
    char *first = strchr(strrchr(g->text, ' '), '[');
    if (!first || toupper(*++first) != 'A') return;
    char axes[TEXT_SIZE] = "";
    for (const char *axis = g->leading_axes; *axis; axis++)
        append(axes, "%c", *axis == 'A' ? *first : *axis);
    append(axes, "%s", first + 1);
    *first = '\0';
    append(g->text, "%s", axes);
}

void tensor(generator *g, const char *names) {
    append(g->text, " ");
    choose(g, names);
    spell_leading_axes(g);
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

void choose_rows(generator *g, int least) {
    for (const char *letter = "MNK"; *letter; letter++)
        append(g->text, " %c=%d", *letter, random_extent(g) + least);
    choose_leading_axes(g);
}

void softmax_options(generator *g, bool backward) {
    choose(g, "| log");
    choose(g, " lse| lse:step| lse lse_remainder");
    if (!one_in(g, 4)) tensor(g, "y");
    if (backward) choose(g, "| dlse| dlse:mirror");
}

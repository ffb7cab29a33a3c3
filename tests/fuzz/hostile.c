#include "hostile.h"

#include <stdlib.h>

#include "damage.h"

/* The stages at which a case is damaged. Most cases get one. */
enum { TEXT = 1, OPERANDS = 2, ADDRESSES = 4, VIEWS = 8, STRUCT = 16, WORKSPACE = 32, STAGES = 6 };

static unsigned choose_stages(generator *g) {
    unsigned stages = one_in(g, 4) ? OPERANDS : 0;
    do stages |= 1U << (unsigned)below(g, STAGES);
    while (one_in(g, 4) && stages != (1U << STAGES) - 1);
    return stages;
}

static ef_status ask(const trial *t, const arguments *args) {
    ef_query query = {.size = sizeof query};
    ef_exec exec = t->exec;
    exec.query = &query;
    return call_entry_point(t, args, &exec);
}

static void check_refusal(trial *t, ef_status status) {
    const bool explained = strstr(ef_last_error(), name_of(t)) != NULL;
    check(status != EF_OK, "the call was not refused");
    check(status != EF_DEVICE_FAILURE && explained, "status %d: %s", status, ef_last_error());
    check_unwritten(t);
}

/* Returns whether a query accepts the call. If not, the call itself must be refused too. */
static bool is_accepted(trial *t, bool with_data) {
    trial asked = *t;
    for (role which = X; which < ROLES && !with_data; which++)
        asked.operands[which].view.data = NULL;
    arguments args;
    fill_arguments(&asked, &args);
    const ef_status status = ask(t, &args);
    if (status == EF_OK) return true;
    /* Without data, the limit has to hold for the worst alignment, which the call may not have. */
    if (status == EF_WORKSPACE_TOO_SMALL && !with_data) return false;
    upload_trial(t);
    check_refusal(t, invoke(t, &t->exec));
    return false;
}

static void call_and_judge(generator *g, trial *t, unsigned stages) {
    load_trial(t);
    if (!plan_trial(t)) return;
    const bool starved = (stages & WORKSPACE) && t->query.workspace_size > 0;
    if (starved) give_workspace(t, t->query.workspace_size * (size_t)below(g, 256) / 256);
    if (starved) annotate(" + a workspace of %zu", t->exec.workspace_size);

    arguments args;
    fill_arguments(t, &args);
    const bool intact = !(stages & STRUCT) || damage_struct(g, &args);
    /* Cut short, it may be a valid call with fewer options, of which the reference knows nothing.
     */
    if (!intact && ask(t, &args) == EF_OK) return;

    const ef_status status = call_entry_point(t, &args, &t->exec);
    if (status == EF_OK && intact) {
        check_trial(t);
        return;
    }
    /* A query cannot see that an lse is too large for the loss of its remainder. */
    const bool bare_lse = (stages & OPERANDS) && strstr(ef_last_error(), "without its remainder");
    if (check(starved || (stages & STRUCT) || bare_lse, "refused after its query: %s",
              ef_last_error()))
        check_refusal(t, status);
}

static void judge(generator *g, trial *t, unsigned stages) {
    const bool overlaps = (stages & ADDRESSES) && damage_addresses(g, t);
    /* Views that leave their buffers cannot be run, so only their planning is tried. */
    const bool real = !(stages & VIEWS) || damage_views(g, t);
    if (!is_accepted(t, false) || !real) return;
    populate_trial(t);
    upload_trial(t);
    if (is_accepted(t, true) && check(!overlaps, "an overlap was accepted"))
        call_and_judge(g, t, stages);
}

void run_hostile_case(generator *g) {
    const unsigned stages = choose_stages(g);
    /* The tests work a promise out from the starts, which may be about to lose their meaning. */
    char *promise = strstr(g->text, "promise");
    if (promise && (stages & (TEXT | OPERANDS | VIEWS))) memset(promise, ' ', strlen("promise"));
    if (stages & TEXT) damage_text(g);
    trial *t = parse_trial(g->text);
    if (stages & OPERANDS) damage_operands(g, t);
    create_operands(t);
    judge(g, t, stages);
    close_trial(t);
}

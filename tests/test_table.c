#include "suites.h"
#include "support/family.h"

void test_table(void (*test)(const char *description)) {
    for (int i = 0; families[i]; i++) {
        const case_lists *cases = families[i]->cases;
        for_each_listed("table", cases->table, test);
        if (target.cuda || options.large) for_each_listed("large", cases->large, test);
        if (cases->more) cases->more(test);
    }
}

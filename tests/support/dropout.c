#include "dropout.h"

#include "notation.h"

void imply_dropout_state(trial *t, bool is_needed) {
    t->operands[DROPOUT_STATE].present |= is_needed;
    t->extents['T' - 'A'] = 2;
    default_axes(t, DROPOUT_STATE, "T");
}

void seed_dropout_state(const trial *t) {
    const operand *state = &t->operands[DROPOUT_STATE];
    if (!state->present || state->layout.dtype != EF_I64) return;
    for (int64_t i = 0; i < element_count(state); i++)
        ((uint64_t *)state->before)[place_of(state, i)] = scramble((uint64_t)i);
}

uint64_t philox(uint64_t counter, uint64_t key) {
    const uint64_t word = 0xFFFFFFFFU;
    for (uint64_t round = 0; round < 10; round++) {
        const uint64_t product = (counter & word) * 0xD256D193U;
        counter =
            product << 32U | (((product ^ counter) >> 32U ^ (key + round * 0x9E3779B9U)) & word);
    }
    return counter;
}

static uint64_t state_word(const trial *t, int64_t index) {
    const operand *state = &t->operands[DROPOUT_STATE];
    return ((const uint64_t *)state->before)[place_of(state, index)];
}

uint64_t stream_of_state(const trial *t, uint64_t first, uint64_t second) {
    return philox(philox(state_word(t, 0), first) ^ state_word(t, 1), second);
}

double kept_factor(double rate, uint64_t bits) {
    return (double)(bits & 0xFFFFU) >= round(rate * 65536) ? 1 / (1 - rate) : 0;
}

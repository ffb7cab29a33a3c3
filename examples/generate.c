/* Continues a text with a pretrained model, from C alone. generate.py turns words into tokens and
 * back. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llama.h"

static const char usage[] =
    "usage: generate FOLDER COUNT TOKEN...\n"
    "Continues the tokens by at most COUNT of the likeliest, and prints one on each line.\n"
    "FOLDER holds a Llama, Mistral, Qwen 2 or Qwen 3 model, as the Hugging Face hub gives it.\n";

static double seconds(void) {
    struct timespec now;
    (void)timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int32_t read_number(const char *word, long least) {
    enum { MOST = 1 << 30 };
    char *end = NULL;
    const long number = strtol(word, &end, 10);
    if (end == word || *end || number < least || number > MOST)
        fail("%s is not a whole number from %ld to %d", word, least, MOST);
    return (int32_t)number;
}

/* The setting is one token or a list of them. */
static bool ends_text(const checkpoint *files, int32_t token) {
    const cJSON *settings = files->generation_config ? files->generation_config : files->config;
    const cJSON *ends = cJSON_GetObjectItem(settings, "eos_token_id"), *each = NULL;
    cJSON_ArrayForEach(each, ends) {
        if (cJSON_GetNumberValue(each) == token) return true;
    }
    return cJSON_GetNumberValue(ends) == token;
}

int main(int count, char **words) {
    const bool asks = count == 2 && strcmp(words[1], "--help") == 0;
    if (count < 4) {
        (void)fputs(usage, asks ? stdout : stderr);
        return asks ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    const int32_t most = read_number(words[2], 1), given = count - 3;
    int32_t *prompt = allocate((size_t)given, sizeof *prompt);
    for (int32_t i = 0; i < given; i++) prompt[i] = read_number(words[3 + i], 0);
    const checkpoint files = read_checkpoint(words[1]);
    llama *model = open_llama(&files, (int64_t)given + most);

    const double start = seconds();
    int32_t token = read_tokens(model, prompt, given), decoded = 0;
    const double first = seconds();
    free(prompt);
    while (printf("%d\n", token) > 0 && fflush(stdout) == 0 && decoded + 1 < most &&
           !ends_text(&files, token)) {
        token = read_tokens(model, &token, 1);
        decoded++;
    }

    const double rate = decoded / (seconds() - first);
    (void)fprintf(stderr, "prompt: %.0f tokens/s", given / (first - start));
    if (decoded > 0)
        (void)fprintf(stderr, "; answer: %.0f tokens/s, which is %.1f GB/s of weights", rate,
                      rate * weight_bytes(model) / 1e9);
    (void)fputs("\n", stderr);
    return EXIT_SUCCESS;
}

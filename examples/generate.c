/* Continues a text with a pretrained model, from C alone. generate.py turns words into tokens and
 * back. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "llama.h"

static const char usage[] =
    "usage: generate [--device cpu|cuda] [--temperature T] [--seed S] FOLDER COUNT TOKEN...\n"
    "Continues the tokens by at most COUNT more, and prints one on each line. They are the\n"
    "likeliest, or with a temperature above 0 they are drawn, by default from a seed of 0.\n"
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

static double read_temperature(const char *word) {
    char *end = NULL;
    const double number = strtod(word, &end);
    if (end == word || *end || !(number >= 0)) fail("%s is not a temperature of 0 or more", word);
    return number;
}

static _Noreturn void explain(int status) {
    (void)fputs(usage, status == EXIT_SUCCESS ? stdout : stderr);
    exit(status);
}

typedef struct request {
    const char *device;
    sampling choice;
} request;

/* Leaves optind at the first word after them. */
static request read_options(int count, char **words) {
    const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                     {"temperature", required_argument, NULL, 't'},
                                     {"seed", required_argument, NULL, 's'},
                                     {"help", no_argument, NULL, 'h'},
                                     {0}};
    request given = {.device = "cpu"};
    for (;;) switch (getopt_long(count, words, "+h", options, NULL)) {
        case 'd': given.device = optarg; break;
        case 't': given.choice.temperature = read_temperature(optarg); break;
        case 's': given.choice.seed = read_number(optarg, 0); break;
        case 'h': explain(EXIT_SUCCESS);
        case -1: return given;
        default: explain(EXIT_FAILURE);
        }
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
    const request options = read_options(count, words);
    count -= optind;
    words += optind;
    if (count < 3) explain(EXIT_FAILURE);
    const int32_t most = read_number(words[1], 1), given = count - 2;
    int32_t *prompt = allocate((size_t)given, sizeof *prompt);
    for (int32_t i = 0; i < given; i++) prompt[i] = read_number(words[2 + i], 0);
    const device on = open_device(options.device);
    checkpoint files = read_checkpoint(words[0]);
    llama *model = open_llama(&files, on, (int64_t)given + most, options.choice);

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

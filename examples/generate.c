/* Greedy generation with a decoder from onnxruntime-genai's builder. Tokens come in and go out as
 * numbers, so any tokenizer will do.
 *
 *   benday export smollm2 --output build/smollm2
 *   cc examples/generate.c -Ibuild/smollm2 build/smollm2/libmodel.a -lm -lpthread -o generate
 *   ./generate build/smollm2/model.weights COUNT TOKEN...
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int fail(model_session *session) {
    fprintf(stderr, "%s\n", model_error(session));
    return 1;
}

int main(int argc, char **argv) {
    if (argc < 4) return fprintf(stderr, "usage: %s WEIGHTS COUNT TOKEN...\n", argv[0]), 2;
    int64_t prompt = argc - 3, total = prompt + labs(atol(argv[2]));
    int64_t *tokens = calloc(total, sizeof *tokens), *mask = calloc(total, sizeof *mask);
    for (int64_t n = 0; n < total; n++) mask[n] = 1;
    for (int64_t n = 0; n < prompt; n++) tokens[n] = atol(argv[n + 3]);

    model_session *session = model_open(argv[1], 0);
    if (!session) return fail(NULL);
    model_state *state = model_state_new(session, total);
    if (!state) return fail(session);

    benday_tensor logits = {0};
    double start = 0;
    for (int64_t done = 0, known = prompt; known < total; done = known++) {
        benday_tensor inputs[] = {{tokens + done, 2, {1, known - done}}, {mask, 2, {1, known}}};
        if (!logits.data) { /* The prompt needs the most room. */
            if (model_state_shapes(session, state, inputs, &logits)) return fail(session);
            logits.data = calloc(logits.shape[1] * logits.shape[2], sizeof(float));
        }
        if (model_run_state(session, state, inputs, &logits)) return fail(session);
        float *scores = (float *)logits.data + (logits.shape[1] - 1) * logits.shape[2];
        float best = scores[0];
        for (int64_t n = 1; n < logits.shape[2]; n++)
            if (scores[n] > best) best = scores[n], tokens[known] = n;
        printf("%lld ", (long long)tokens[known]);
        if (!done) start = seconds();
    }
    printf("\n");
    if (total > prompt + 1)
        fprintf(stderr, "%.3f ms a token\n", 1e3 * (seconds() - start) / (total - prompt - 1));

    free(logits.data), free(tokens), free(mask);
    model_state_free(state);
    model_close(session);
    return 0;
}

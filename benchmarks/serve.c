/* An exported library behind a pipe, for `c_program.py`. All numbers are int64. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "model.h"

enum { RUN, RUN_STATE, STEP, SAVE, NEW_STATE, TRUNCATE, MOST = 256 };

/* The linker sends the library's requests for memory through these. */
static int64_t allocations;
void *__real_mmap(void *, size_t, int, int, int, off_t), *__real_calloc(size_t, size_t);
void *__wrap_mmap(void *a, size_t b, int c, int d, int e, off_t f) {
    return allocations++, __real_mmap(a, b, c, d, e, f);
}
void *__wrap_calloc(size_t a, size_t b) { return allocations++, __real_calloc(a, b); }

static int64_t get(void) {
    int64_t number;
    return fread(&number, 8, 1, stdin) ? number : -1;
}

static void *get_bytes(void) {
    int64_t size = get();
    char *data = malloc(size + 1);
    data[fread(data, 1, size, stdin)] = 0;
    return data;
}

static void put(int64_t number) { fwrite(&number, 8, 1, stdout); }
static void put_bytes(const void *data, int64_t size) { put(size), fwrite(data, 1, size, stdout); }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static model_session *session;
static void *state;
static benday_tensor inputs[MOST], outputs[MOST];
static float loss;

static int perform(int64_t command, int64_t number, const char *text, int only_shapes) {
    (void)number, (void)text;
    if (command == RUN) return (only_shapes ? model_shapes : model_run)(session, inputs, outputs);
#ifdef STATE
    if (command == RUN_STATE)
        return (only_shapes ? model_state_shapes : model_run_state)(session, state, inputs, outputs);
    if (only_shapes) return 0;
    if (command == TRUNCATE) return model_state_truncate(state, number);
    if (command == NEW_STATE) return model_state_free(state), !(state = model_state_new(session, number));
#endif
#ifdef TRAINING
    if (only_shapes) return 0;
    if (command == STEP) return model_step(session, inputs, strtof(text, NULL), &loss);
    if (command == SAVE) return model_save(session, text);
#endif
    return 1;
}

int main(int argc, char **argv) {
    session = argc > 2 ? model_open(argv[1], atoi(argv[2])) : NULL;
    const char *error = session ? "" : model_error(NULL);
    put_bytes(error, strlen(error)), fflush(stdout);
    for (int64_t command; session && (command = get()) >= 0; fflush(stdout)) {
        int64_t number = get(), repeats = get(), given = get(), wanted = get(), sizes[MOST];
        char *text = get_bytes();
        for (int n = 0; n < given; n++) {
            inputs[n].rank = get();
            for (int axis = 0; axis < inputs[n].rank; axis++) inputs[n].shape[axis] = get();
            inputs[n].data = get_bytes();
        }
        int status = perform(command, number, text, 1);
        for (int n = 0; n < wanted; n++) {
            sizes[n] = get();
            for (int axis = 0; axis < outputs[n].rank; axis++) sizes[n] *= outputs[n].shape[axis];
            outputs[n].data = malloc(status ? 1 : sizes[n] + 1);
        }
        allocations = 0;
        int64_t *times = malloc(8 * repeats);
        for (int turn = 0; turn < repeats && !status; turn++) {
            int64_t start = nanoseconds();
            status = perform(command, number, text, 0);
            times[turn] = nanoseconds() - start;
        }
        error = status ? model_error(session) : "";
        put_bytes(error, strlen(error));
        if (!status) put(allocations), put_bytes(times, 8 * repeats), put_bytes(&loss, sizeof loss);
        for (int n = 0; n < wanted && !status; n++)
            put_bytes(outputs[n].shape, 8 * outputs[n].rank), put_bytes(outputs[n].data, sizes[n]);
        for (int n = 0; n < given; n++) free(inputs[n].data);
        for (int n = 0; n < wanted; n++) free(outputs[n].data);
        free(times), free(text);
    }
#ifdef STATE
    model_state_free(state);
#endif
    (void)state;
    model_close(session);
    return 0;
}

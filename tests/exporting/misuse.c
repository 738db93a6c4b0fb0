/* Two libraries in one program, on several threads, and each mistake that a caller can make.
 * `first` is y = 2 x for float[n, 4], and `second` is y = x x. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "first.h"
#include "second.h"

enum { ROWS = 20000, THREADS = 4 };
static first_session *shared;

static void *work(void *number) {
    float *x = malloc(16 * ROWS), *y = malloc(16 * ROWS);
    for (int n = 0; n < 4 * ROWS; n++) x[n] = (float)(n % 99 + (long)number);
    second_session *own = second_open("second.weights", 2);
    for (int turn = 0; turn < 40; turn++) {
        int rows = turn % 2 ? ROWS : 1 + turn;
        benday_tensor input = {x, 2, {rows, 4}}, output = {y, 2, {ROWS, 4}};
        assert(!first_run(shared, &input, &output) && output.shape[0] == rows);
        for (int n = 0; n < 4 * rows; n++) assert(y[n] == 2 * x[n]);
        assert(!second_run(own, &input, &output));
        for (int n = 0; n < 4 * rows; n++) assert(y[n] == x[n] * x[n]);
    }
    second_close(own), free(x), free(y);
    return NULL;
}

static void refused(benday_tensor input, benday_tensor output, const char *message) {
    assert(first_run(shared, &input, &output) && strstr(first_error(shared), message));
}

int main(void) {
    assert(!first_open("second.weights", 1) && strstr(first_error(NULL), "another model"));
    assert(!first_open(NULL, 1) && strstr(first_error(NULL), "NULL"));
    assert((shared = first_open("first.weights", 2)));
    pthread_t threads[THREADS];
    for (long n = 0; n < THREADS; n++) pthread_create(threads + n, NULL, work, (void *)n);
    for (int n = 0; n < THREADS; n++) pthread_join(threads[n], NULL);

    float x[13] = {1}, y[12];
    benday_tensor input = {x, 2, {3, 4}}, output = {y, 2, {3, 4}};
    refused((benday_tensor){x, 2, {4, 3}}, output, "must have the shape ['n', 4], not [4, 3]");
    refused((benday_tensor){x, 2, {-3, 4}}, output, "not [-3, 4]");
    refused((benday_tensor){x, 999, {3, 4}}, output, "not one of rank 999");
    refused((benday_tensor){x, 2, {INT64_MAX, 4}}, output, "no program for these sizes");
    refused((benday_tensor){NULL, 2, {3, 4}}, output, "the data of input 'x'");
    refused((benday_tensor){(char *)x + 1, 2, {3, 4}}, output, "a multiple of 4");
    refused(input, (benday_tensor){y, 2, {2, 4}}, "needs room for the shape [3, 4], but has");
    refused(input, (benday_tensor){y, -1, {0}}, "needs room");
    refused(input, (benday_tensor){NULL, 2, {3, 4}}, "the data of output 'y'");
    refused(input, (benday_tensor){x + 1, 2, {3, 4}}, "output 'y' overlaps 'x'");
    assert(first_run(shared, NULL, &output) && first_shapes(shared, &input, NULL));
    assert(first_run(NULL, &input, &output) && strstr(first_error(NULL), "NULL"));
    output = (benday_tensor){y, 0, {0}};
    assert(!first_run(shared, &input, &output) && output.rank == 2 && y[0] == 2);

    usleep(50000); /* The workers fall asleep, and a child has none of them. */
    int status;
    if (!fork()) return work(NULL), first_close(shared), 0;
    assert(wait(&status) > 0 && status == 0);
    first_close(shared), first_close(NULL);
    return 0;
}

/* MiniLM on the tokens that follow the weights and the threads, as `probes.first_result` runs it. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

int main(int argc, char **argv) {
    static int64_t tokens[512], ones[512], zeros[512];
    static float states[512 * 384];
    int length = argc - 3;
    for (int n = 0; n < length; n++) tokens[n] = atol(argv[n + 3]), ones[n] = 1;
    benday_tensor inputs[] = {{tokens, 2, {1, length}}, {ones, 2, {1, length}}, {zeros, 2, {1, length}}};
    benday_tensor output = {states, 3, {1, 512, 384}};
    model_session *session = model_open(argv[1], atoi(argv[2]));
    if (!session || model_run(session, inputs, &output)) return fputs(model_error(session), stderr), 1;

    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    FILE *status = fopen("/proc/self/status", "r");
    long peak = 0;
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmHWM: %ld", &peak);
    printf("%.6f %ld", now.tv_sec + now.tv_nsec / 1e9, peak);
    for (int n = 0; n < 384; n++) printf(" %.9g", states[n]);
    return 0;
}

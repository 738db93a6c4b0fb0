/* Random places for 12 inputs and 12 outputs, against a comparison of every two. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { COUNT = 12, LENGTH = 3, PLACES = 900, TURNS = 3000 };

int main(void) {
    static float memory[PLACES + LENGTH];
    model_session *session = model_open("model.weights", 1);
    int refusals = 0;
    for (int turn = 0; turn < TURNS; turn++) {
        benday_tensor tensors[2 * COUNT];
        int places[2 * COUNT], overlaps = 0;
        for (int n = 0; n < 2 * COUNT; n++) {
            places[n] = rand() % PLACES;
            tensors[n] = (benday_tensor){memory + places[n], 1, {LENGTH}};
            for (int other = 0; n >= COUNT && other < n; other++)
                overlaps |= abs(places[n] - places[other]) < LENGTH;
        }
        assert(model_run(session, tensors, tensors + COUNT) == overlaps);
        assert(!overlaps || !strncmp(model_error(session), "output 'y", 9));
        refusals += overlaps;
    }
    assert(refusals > TURNS / 9 && refusals < TURNS - TURNS / 9);
    model_close(session);
    return 0;
}

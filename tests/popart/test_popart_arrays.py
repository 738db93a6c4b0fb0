"""Nothing in the arrays that a session is given is dropped, repeated or moved in silence."""

import numpy as np
import pytest
from popart_runs import prepared

import popart

TABLE = np.float32([10, 20, 30, 40])


def lookups(**options):
    builder = popart.Builder()
    x = builder.addInputTensor("INT32", [1], "x")
    y = builder.aiOnnx.gather([builder.addInitializedInputTensor(TABLE), x])
    return prepared(builder, [y], batches=3, **options), y


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 3), (4, 3), (3, 2), (3, 4)])
def test_an_array_of_the_wrong_length_is_refused_on_every_run(inputs, outputs):
    session, y = lookups()
    session.run(popart.PyStepIO({"x": np.int32([0, 1, 2])}, session.initAnchorArrays()))
    results = np.zeros(outputs, np.float32)
    with pytest.raises(popart.popart_runtime_error, match="elements, but 3 are expected"):
        session.run(popart.PyStepIO({"x": np.zeros(inputs, np.int32)}, {y: results}))
    assert not results.any()


def test_a_callback_that_gives_too_much_is_refused():
    session, _ = lookups()
    result = np.zeros(1, np.float32)
    stepio = popart.PyStepIOCallback(lambda *_: np.int32([1, 2]), id, lambda _: result, id)
    with pytest.raises(popart.popart_runtime_error, match="2 elements, but 1 are expected"):
        session.run(stepio)
    stepio.enableRuntimeAsserts(False)
    session.run(stepio)
    assert result == TABLE[1]


def test_rows_stay_with_their_results_after_a_failed_run():
    (session, y), indices = lookups(), np.int32([0, 9, 2])
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO({"x": indices}, anchors)
    with pytest.raises(popart.popart_runtime_error, match="index 9"):
        session.run(stepio)
    indices[1] = 3
    session.run(stepio)
    assert anchors[y].ravel().tolist() == TABLE[indices].tolist()


@pytest.mark.parametrize("method", ["readWeights", "writeWeights"])
def test_a_misspelt_weight_is_refused(method):
    session, _ = lookups(constantWeights=False)
    with pytest.raises(popart.popart_runtime_error, match="'tabel' is no weight"):
        getattr(session, method)(popart.PyWeightsIO({"tabel": TABLE.copy()}))

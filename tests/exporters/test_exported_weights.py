"""By default, exactly the constants that derive from the source model's parameters are trained."""

import pytest
from exports import EXPORTS
from provenance import derived

import benday


@pytest.mark.parametrize("export", EXPORTS, ids=str)
def test_the_trained_weights_are_those_that_derive_from_parameters(export):
    loss = benday.CrossEntropy("logits", "labels")
    session = benday.TrainingSession(export.path(), loss, benday.SGD())
    trained, expected = set(session.weights()), set(derived(export))
    assert expected
    assert (sorted(trained - expected), sorted(expected - trained)) == ([], [])

"""Draws against probabilities worked out by hand. tests/exporters compares with transformers."""

import numpy as np
import pytest

from benday.generation.sampling import Sampler

SHARES = np.array([0.1, 0.4, 0, 0.3, 0.15, 0.05], np.float32)
TOKENS = [0, 255, 256, 257, 590, 599]
LOGITS = np.full(600, -np.inf, np.float32)
with np.errstate(divide="ignore"):
    LOGITS[TOKENS] = np.log(SHARES)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e300}, SHARES > 0),
        ({"top_k": 3}, [0, 40, 0, 30, 15, 0]),
        ({"top_k": 999, "top_p": 1}, SHARES),
        ({"top_p": 0.75}, [0, 40, 0, 30, 15, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, weights):
    sampler = Sampler([0], **{"temperature": 1, "seed": 0} | settings)
    counts = np.bincount([sampler.choose(LOGITS.copy()) for _ in range(3000)], minlength=600)
    drawn = counts[TOKENS] / 3000
    assert counts[TOKENS].sum() == 3000
    np.testing.assert_allclose(drawn, np.divide(weights, np.sum(weights)), atol=0.03)
    np.testing.assert_array_equal(drawn > 0, np.greater(weights, 0))


def test_the_prompt_s_tokens_and_the_new_ones_are_penalized_once():
    sampler = Sampler([0, 0], repetition_penalty=2)
    assert [sampler.choose(np.array([9, 6, 5, 4], np.float32)) for _ in range(4)] == [1, 2, 0, 0]
    assert sampler.choose(np.array([-2, -9, -9, -3], np.float32)) == 3

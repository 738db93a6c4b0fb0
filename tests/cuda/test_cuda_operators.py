"""Single operators against the CPU, at sizes that change."""

import numpy as np
import pytest

import benday
import operator_cases
import specialist_cases
from gpus import DEVICE, TARGETS, compiled, sources_of
from sampling import sampled

SIZES = [{"N": 2, "H": 7, "W": 9}, {"N": 3, "H": 6, "W": 20}]


@pytest.mark.parametrize(
    "case",
    sampled(operator_cases.CASES, every=9) + sampled(specialist_cases.CASES, every=31),
    ids=str,
)
def test_one_program_agrees_with_the_cpu_at_every_size(case):
    options = benday.Options(poison=True)
    gpu, cpu = (
        benday.InferenceSession(case.model(), options=options, device=x) for x in (DEVICE, "cpu")
    )
    for sizes in SIZES:
        feeds = case.feeds(sizes)
        for found, expected in zip(gpu.run(None, feeds), cpu.run(None, feeds), strict=True):
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            tolerance = 2e-5 * scale if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(found, expected, 0, tolerance, strict=True)
    assert gpu.compilations == cpu.compilations


@pytest.mark.whole
@pytest.mark.parametrize("case", (operator_cases.CASES + specialist_cases.CASES)[::25], ids=str)
def test_their_kernels_compile(case):
    session = benday.InferenceSession(case.model(), device=DEVICE)
    session.run(None, case.feeds(SIZES[0]))
    for target in TARGETS:
        assert compiled(sources_of(session.program), target)

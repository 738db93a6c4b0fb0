"""Single operators against ONNX Runtime, and their gradients against finite differences."""

import numpy as np
import pytest

import benday
from differences import compare, project
from operator_cases import CASES
from single_nodes import peer_session, poisoned_session

SIZES = [{"N": 2, "H": 7, "W": 9}, {"N": 3, "H": 6, "W": 20}, {"N": 5, "H": 12, "W": 7}]
HAS_FLOAT_INPUT = [case for case in CASES if any(x.dtype is None for x in case.fed.values())]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_program_serves_every_size(case):
    model, programs = case.model(), []
    session, peer = poisoned_session(model), peer_session(model)
    for sizes in SIZES:
        feeds = case.feeds(sizes)
        assert_close(session.run(None, feeds), peer.run(None, feeds))
        programs.append(session.program)
    assert all(program is programs[0] for program in programs)


@pytest.mark.parametrize("case", HAS_FLOAT_INPUT, ids=str)
def test_gradient(case):
    feeds = case.feeds({"N": 2, "H": 6, "W": 7}, "float64")
    ir = benday.load(case.model("float64"), examples=feeds)
    wrt = [tensor for tensor in ir.main.inputs if tensor.dtype == np.float64]
    loss = project(ir.main.outputs, np.random.default_rng(0))
    compare(ir, loss, wrt, benday.grad(loss, wrt), feeds)

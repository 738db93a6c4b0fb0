"""Element-wise primitives and reductions in every type, at the values where they are delicate."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.ops.apply import apply
from benday.ops.elementwise import COPY
from element_cases import (
    FLOATS,
    INTEGERS,
    TYPES,
    assert_meaning,
    awkward,
    every_code,
    operands_of,
    ops_on,
)
from gpus import DEVICE, TARGETS, compiled, sources_of
from lanes import assert_same
from reference import interpret
from sampling import sampled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def session_of(function, arrays):
    ir, feeds = benday.Ir(), {f"x{n}": x for n, x in enumerate(arrays)}
    ir.main.outputs = function(
        *(ir.main.input(name, x.dtype, x.shape) for name, x in feeds.items())
    )
    options = benday.Options(poison=True, rewrites=[])
    return benday.InferenceSession(ir, options=options, device=DEVICE), ir, feeds


def results_of(function, *arrays):
    session, _, feeds = session_of(function, arrays)
    return session.run(None, feeds)


def every_op(dtype):
    def function(*inputs):
        # Ops fuse with the producers of their operands, so these make a few kernels of them all.
        copies = [apply(COPY, x) for x in inputs]
        return [
            apply(op.primitive, *(copies[n] for n in at), **op.attributes)
            for op, at in ops_on(dtype)
        ]

    return function


def along_rows(x):
    results = [
        ops.reduce_max(x, 1),
        ops.reduce_min(x, 0),
        *(ops.top_indices(x, 5, largest=n) for n in (True, False)),
    ]
    if x.dtype.kind in "iu":
        results += [
            ops.reduce_sum(x, 1),
            ops.reduce_prod(x, 1),
            ops.cumsum(x, 1),
            ops.cumprod(x, 0),
        ]
    places = ops.iota(x.graph, x.shape[0]) % 3
    hows = ["none", "max", "min", *["add", "mul"] * (x.dtype.kind in "biu")]
    return results + [ops.put(x, places, x, reduction=how) for how in hows]


def awkward_rows(dtype):
    return np.random.default_rng(0).choice(awkward(np.dtype(dtype)), (9, 19))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_primitive_matches_its_meaning(dtype):
    arrays = operands_of(dtype)
    for (op, positions), found in zip(
        ops_on(dtype), results_of(every_op(dtype), *arrays), strict=True
    ):
        assert_meaning(op, [arrays[at] for at in positions], found)


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_sorts_and_scatters_keep_nans_and_wrap(dtype):
    session, ir, feeds = session_of(along_rows, [awkward_rows(dtype)])
    for n, pair in enumerate(zip(session.run(None, feeds), interpret(ir, feeds), strict=True)):
        assert_same(*(x.ravel() for x in pair), f"output {n}", signed_zeros=False)


@pytest.mark.parametrize("dtype", sampled(TYPES, every=16, start=14))
def test_every_type_compiles(dtype):
    for function, arrays in (
        (every_op(dtype), operands_of(dtype)),
        (along_rows, [awkward_rows(dtype)]),
    ):
        session, _, feeds = session_of(function, arrays)
        session.run(None, feeds)
        assert compiled(sources_of(session.program), TARGETS[TYPES.index(dtype) % 2])


@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_small_types_convert_as_ml_dtypes_does(name):
    codes = every_code(name)
    (decoded,) = results_of(lambda x: [ops.cast(x, "float32")], codes)
    assert_same(decoded, codes.astype(np.float32))
    if name in FLOATS:
        ordered = np.unique(decoded)
        ties = (ordered[1:] / 2 + ordered[:-1] / 2)[:: 1 + len(codes) // 4000]
        numbers = np.concatenate(
            [ties, *(np.nextafter(ties, np.float32(n)) for n in ("inf", "-inf"))]
        )
        assert_same(results_of(lambda x: [ops.cast(x, name)], numbers)[0], numbers.astype(name))


def test_numbers_in_the_source_have_the_type_of_their_operand():
    def function(x, whole):
        padded = [ops.pad(x, [1], [1], value) for value in (0.1, -0.0, 1e-310, np.nan)]
        return [*padded, ops.scale(x, 0.1), ops.maximum(x, 2.0**40), x * -0.0, whole + 2**62]

    session, ir, feeds = session_of(function, [np.float64([3, -7]), np.uint64([1, 2**63])])
    for found, expected in zip(session.run(None, feeds), interpret(ir, feeds), strict=True):
        assert_same(found, expected)

"""Corners of single operators that other runtimes have got wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import benday
from onnx_text import session_of
from single_nodes import Case, Fed, floats, ints, poisoned_session, run_node


@pytest.mark.parametrize("constant", [(), (1, 2, 3, 4), (0, 1, 2, 3, 4)])
@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (0, 6, -1, []),
        (4, 1, -1, [4, 3, 2]),
        (-1, -(2**63), -2, [5, 3, 1]),
        (1, 2**63 - 1, 2**63 - 1, [1]),
    ],
)
def test_slice_bounds(start, end, step, expected, constant):
    bounds = map(ints, (start, end, 0, step))
    assert run_node("Slice", 13, floats(*range(6)), *bounds, constant=constant).tolist() == expected


def test_same_padding_counts_the_dilation():
    x, filters = floats(1, 2, 3, 4, 5)[None, None], floats(1, 1, 1)[None, None]
    result = run_node("Conv", 11, x, filters, dilations=[2], auto_pad="SAME_UPPER")
    assert result.ravel().tolist() == [4, 6, 9, 6, 8]


@pytest.mark.parametrize(
    ("side", "expected"), [("SAME_UPPER", [1, 10, 102, 20]), ("SAME_LOWER", [10, 102, 20, 200])]
)
def test_transposed_convolution_crops_the_right_side(side, expected):
    x, filters = floats(1, 2)[None, None], floats(1, 10, 100)[None, None]
    result = run_node("ConvTranspose", 11, x, filters, strides=[2], auto_pad=side)
    assert result.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("mode", "transform", "expected"),
    [
        ("cubic", "pytorch_half_pixel", 1),
        ("linear", "half_pixel", 3),
        ("linear", "align_corners", 1),
    ],
)
def test_resize_to_one_element(mode, transform, expected):
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    assert run_node("Resize", 19, floats(1, 2, 4, 8), None, None, ints(1), **settings) == [expected]


@pytest.mark.parametrize("constant", [(), (1,), (0, 1)])
@pytest.mark.parametrize(
    ("operator", "settings", "expected"),
    [
        ("Div", {}, [2, -2, -2, 2, -(2**63)]),
        ("Mod", {}, [1, 3, -3, -1, 0]),
        ("Mod", {"fmod": 1}, [1, -1, 1, -1, 0]),
    ],
)
def test_integer_division(operator, settings, expected, constant):
    left, right = ints(9, -9, 9, -9, -(2**63)), ints(4, 4, -4, -4, -1)
    assert run_node(operator, 13, left, right, constant=constant, **settings).tolist() == expected


def test_a_wholly_masked_row_is_zero_in_attention_and_nan_in_softmax():
    x, mask = np.ones((1, 1, 2, 4), np.float32), np.array([[True, False], [False, False]])
    assert run_node("Attention", 23, x, x, x, mask)[0, 0].tolist() == [[1] * 4, [0] * 4]
    scores = np.where(mask, np.float32(0), -np.inf)
    model = Case("Softmax", 13, [(2, 2)]).model()
    for fuse in (True, False):
        session = benday.InferenceSession(model, options=benday.Options(fuse=fuse, poison=True))
        assert_array_equal(session.run(None, {"x0": scores})[0], [[1, 0], [np.nan, np.nan]])


@pytest.mark.parametrize("fuse", [True, False])
def test_a_wholly_masked_row_stays_nan_in_a_softmax_between_two_products(fuse):
    session = session_of(
        """g (float[2, N, 16] x, float[N, N] mask) => (float[2, N, 16] y) {
          k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, k)  m = Add(s, mask)
          p = Softmax(m)  y = MatMul(p, x)
        }""",
        options=benday.Options(fuse=fuse, poison=True),
    )
    mask, expected = np.zeros((32, 32), np.float32), np.ones((2, 32, 16), np.float32)
    mask[5], expected[:, 5] = -np.inf, np.nan
    assert_allclose(session.run(None, {"x": np.ones_like(expected), "mask": mask})[0], expected)
    assert ("attention" in [kernel.kind for kernel in session.program.kernels]) == fuse


def test_the_variance_does_not_cancel():
    flat = np.full((1, 256), 1234, np.float32)
    assert not run_node("LayerNormalization", 17, flat, np.ones(256, np.float32)).any()
    ramp, expected = floats(30000, 30001, 30002, 30003), [-1.341635, -0.447212, 0.447212, 1.341635]
    one, zero = floats(1), floats(0)
    for result in [
        run_node("LayerNormalization", 17, ramp, floats(1, 1, 1, 1)),
        run_node("InstanceNormalization", 22, ramp[None, None], one, zero),
        run_node("GroupNormalization", 21, ramp[None, None], one, zero, num_groups=1),
        run_node("BatchNormalization", 15, ramp[:, None], one, zero, zero, one, training_mode=1),
    ]:
        assert_allclose(result.ravel(), expected, rtol=1e-6)


def test_empty_sums_and_products():
    def ones(*shape):
        return np.ones(shape, np.float32)

    assert run_node("ReduceSum", 13, ones(0), keepdims=0) == 0
    assert run_node("MatMul", 13, ones(0, 2), ones(2)).shape == (0,)
    assert run_node("MatMul", 13, ones(3, 0), ones(0, 2)).tolist() == [[0, 0]] * 3
    assert run_node("Gemm", 13, ones(1, 0), ones(0, 2), floats(4, 5)).tolist() == [[4, 5]]


def test_a_bad_index_is_reported_and_the_next_call_works():
    table = np.arange(8, dtype=np.float32).reshape(4, 2)
    session = poisoned_session(Case("Gather", 13, [table, Fed(("N",), dtype="int64")]).model())
    for wrong, index in [([1, 4], "4"), ([-5], "-5")]:
        assert_array_equal(session.run(None, {"x1": ints(-4, -1)})[0], table[[0, 3]])
        with pytest.raises(benday.InputError, match=rf"the_node.*index {index} .*\[-4, 3\]"):
            session.run(None, {"x1": ints(*wrong)})
    assert_array_equal(session.run(None, {"x1": ints(2)})[0], table[[2]])


@pytest.mark.parametrize(("pool", "share"), [("MaxPool", 0), ("AveragePool", 0.25)])
def test_a_pad_node_is_not_the_pools_own_padding(pool, share):
    builder, x = benday.Builder(opset=19), -floats(1, 2, 3, 4).reshape(1, 1, 2, 2)
    padded = builder.op.Pad(
        builder.input("x", "float32", x.shape), builder.weight("pads", ints(0, 0, 1, 1, 0, 0, 1, 1))
    )
    builder.output(getattr(builder.op, pool)(padded, kernel_shape=[2, 2], strides=[2, 2]), "y")
    assert_array_equal(poisoned_session(builder.model).run(None, {"x": x})[0], x * share)
    own = run_node(pool, 19, x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4)
    assert_array_equal(own, x)


@pytest.mark.parametrize(
    ("stride", "seed", "expected"),
    [(2, [10, 20], [[0, 10, 0, 0], [0, 0, 20, 0]]), (1, [1, 2, 4], [[0, 1, 0, 0], [0, 0, 6, 0]])],
)
def test_the_gradient_of_a_pool_assumes_no_cleared_arena(stride, seed, expected):
    settings = {"kernel_shape": [2, 2], "strides": [stride] * 2}
    ir = benday.load(Case("MaxPool", 12, [(1, 1, 2, 4)], settings).model())
    weights = ir.main.constant(floats(*seed)[None, None, None])
    ir.main.outputs = benday.grad(ir.main["y0"], [ir.main["x0"]], seed=weights)
    session, x = poisoned_session(ir), floats(1, 5, 2, 0, 3, 4, 8, 7).reshape(1, 1, 2, 4)
    for _ in range(3):
        assert session.run(None, {"x0": x})[0][0, 0].tolist() == expected


def test_the_indices_of_a_pool_never_point_into_its_padding():
    x = floats(-np.inf, -np.inf, 3, np.nan)[None, None]
    values, indices = run_node("MaxPool", 12, x, kernel_shape=[2], pads=[1, 0], outputs=2)
    assert_array_equal(values.ravel(), [-np.inf, -np.inf, 3, np.nan])
    assert indices.ravel().tolist() == [0, 0, 2, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_scattered_sums_lose_no_update(threads):
    rows = 200_000
    inputs = [np.zeros((4, 3), np.float32), Fed((rows, 1), dtype="int64"), (rows, 3)]
    model = Case("ScatterND", 18, inputs, {"reduction": "add"}).model()
    session = benday.InferenceSession(model, threads=threads, options=benday.Options(poison=True))
    feeds = {"x1": np.arange(rows)[:, None] % 4, "x2": np.ones((rows, 3), np.float32)}
    for _ in range(2):
        assert (session.run(None, feeds)[0] == 50_000).all()


@pytest.mark.parametrize(
    ("dtype", "step"), [("int64", 2**63 - 1), ("int64", 2**40), ("float32", 1e30)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_range_with_a_huge_step_has_one_element_or_none(dtype, step, sign):
    session = poisoned_session(Case("Range", 11, [Fed((), dtype=dtype)] * 3).model())
    for start, limit in [(1, 5), (5, 1), (3, 3), (3, 4), (4, 3)]:
        feeds = {f"x{n}": np.array(x, dtype) for n, x in enumerate((start, limit, sign * step))}
        assert session.run(None, feeds)[0].tolist() == [start] * ((limit - start) * sign > 0)

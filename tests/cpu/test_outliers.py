"""A pixel that marks missing data spoils only the outputs whose windows hold it."""

import dataclasses

import numpy as np
import pytest

import benday
from benday import ops
from benday.compiler import prepare
from benday.cpu import jit
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from onnx_text import POISONED
from reference import interpret
from single_nodes import Case, peer_session, poisoned_session

MARKS = [20, 80, -9999, 1e8, -3.4e38, np.inf, np.nan]
SHAPES = {"tiles of 4": ((2, 50, 21, 22), 70), "tiles of 2": ((1, 128, 7, 6), 130)}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def windows(x, pad):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))


def convolved(x, filters, pad=1):
    with np.errstate(all="ignore"):
        return np.tensordot(windows(x, pad), filters, [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2)


def compiled(ir, lanes=None):
    host = jit.host_target()
    target = dataclasses.replace(host, lanes=lanes or host.lanes)
    assert prepare(ir, POISONED, target).ir.ops_of_type("WinogradInput")
    program = compile_program(ir, POISONED, memory_for(target, 2))
    return lambda *arrays: program.run(program.bind(arrays), arrays)


def assert_close(actual, exact, spoiled):
    np.testing.assert_allclose(actual[~spoiled], exact[~spoiled], rtol=0, atol=1e-3)
    if np.abs(exact[spoiled]).max() < 1e30:
        assert np.abs(actual - exact).max() <= 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("name", SHAPES)
def test_outputs_outside_the_window_keep_their_values(name, lanes):
    (shape, outputs), ir = SHAPES[name], benday.Ir()
    filters = normal(outputs, shape[1], 3, 3)
    image = ir.main.input("x", "float32", shape)
    ir.main.outputs = [ops.conv(image, ir.main.constant(filters), pads=[(1, 1)] * 2)]
    run, random = compiled(ir, lanes), np.random.default_rng(0)
    for mark in MARKS:
        for channels in (slice(None), 0, -1):
            x, marked = normal(*shape), np.zeros((shape[0], 1, *shape[2:]))
            place = tuple(random.integers(shape[2:]))
            x[(-1, channels, *place)], marked[(-1, 0, *place)] = mark, 1
            spoiled = convolved(marked, np.ones((outputs, 1, 3, 3))) > 0
            (y,), exact = run(x), convolved(x, filters)
            assert_close(y, exact, spoiled)
            if not np.isfinite(mark):
                np.testing.assert_array_equal(y[spoiled], exact[spoiled])


@pytest.mark.parametrize("pad", [0, 1, 2])
def test_a_region_without_data_in_an_image_of_any_size(pad):
    ir, filters = benday.Ir(), normal(64, 64, 3, 3)
    image = ir.main.input("x", "float32", [1, 64, "height", "width"])
    y = ops.conv(image, ir.main.input("w", "float32", filters.shape), pads=[(pad, pad)] * 2)
    ir.main.outputs = [ops.relu(y + image if pad == 1 else y)]
    run = compiled(ir)
    for size in (9, 18, 23):
        x = normal(1, 64, size, size + 1)
        x[..., size // 2 :, 5:] = -9999
        spoiled = convolved(x == -9999, np.ones_like(filters), pad) > 0
        exact = np.maximum(convolved(x, filters, pad) + (x if pad == 1 else 0), 0)
        assert_close(run(x, filters)[0], exact, spoiled)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_a_residual_block_does_not_overwrite_the_image_that_direct_tiles_read(lanes):
    ir, x, filters = benday.Ir(), normal(1, 32, 24, 24), normal(32, 32, 3, 3) / 16
    image, exact = -ir.main.input("x", "float32", x.shape), -x.astype(float)
    x[..., 9, 9], exact[..., 9, 9] = 1e8, -1e8
    for _ in range(3):
        image = image + ops.conv(image, ir.main.constant(filters), pads=[(1, 1)] * 2)
        exact = exact + convolved(exact, filters)
    ir.main.outputs = [image]
    spoiled = np.zeros(x.shape, bool)
    spoiled[..., 6:13, 6:13] = True
    assert_close(compiled(ir, lanes)(x)[0], exact, spoiled)


@pytest.mark.parametrize(
    ("sizes", "strides", "dilations", "group"),
    [
        ([3, 3], [2, 2], [1, 1], 1),
        ([3, 3], [2, 2], [1, 1], 4),
        ([1, 5], [2, 3], [1, 1], 2),
        ([3, 7], [2, 4], [2, 6], 1),
        ([5, 2], [3, 1], [2, 3], 1),
        ([2], [5], [1], 1),
    ],
)
def test_a_transposed_convolution_keeps_a_nan_in_its_window(sizes, strides, dilations, group):
    pads = [size // 2 for size in sizes] + [0] * len(sizes)
    settings = {"strides": strides, "dilations": dilations, "group": group, "pads": pads}
    shapes = [(1, 4, *"HW"[: len(sizes)]), normal(4, 4 // group, *sizes)]
    model = Case("ConvTranspose", 11, shapes, settings).model()
    for extent in (1, 2, 7):
        x = normal(1, 4, *[extent] * len(sizes))
        x[(0, 0, *[extent // 2] * len(sizes))] = np.nan
        (y,), (expected,) = (
            f(model).run(None, {"x0": x}) for f in (poisoned_session, peer_session)
        )
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-4)


def gradients(shape, outputs):
    ir = benday.Ir()
    shapes = {"x": shape, "w": (outputs, shape[1], 3, 3), "g": (shape[0], outputs, *shape[2:])}
    x, w, g = (ir.main.input(name, "float32", each) for name, each in shapes.items())
    ir.main.outputs = benday.grad(ops.reduce_sum(ops.conv(x, w, pads=[(1, 1)] * 2) * g), [x, w])
    return ir, [normal(*each) for each in shapes.values()]


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize("name", SHAPES)
def test_a_masked_outlier_leaves_the_filters_gradient_alone(name, lanes):
    ir, (x, w, g) = gradients(*SHAPES[name])
    run = compiled(ir, lanes)
    g[-1, :, 3:6, 3:] = 0
    exact = np.tensordot(g, windows(x, 1), [(0, 2, 3)] * 2)
    for mark in (-9999, 1e8, -3.4e38):
        x[-1, :, 4, 4:] = mark
        np.testing.assert_allclose(run(x, w, g)[1], exact, rtol=0, atol=1e-3)


@pytest.mark.parametrize("mark", [1e8, np.nan])
def test_an_outlier_in_a_gradient_stays_in_its_window(mark):
    ir, (x, w, g) = gradients(*SHAPES["tiles of 4"])
    g[0, :, 9, 9] = mark
    exact = convolved(g, w[..., ::-1, ::-1].swapaxes(0, 1))
    spoiled = np.zeros(x.shape, bool)
    spoiled[0, :, 8:11, 8:11] = True
    assert_close(compiled(ir)(x, w, g)[0], exact, spoiled)


@pytest.mark.parametrize("constant", ["x", "g"])
def test_the_transforms_of_a_constant_image_are_folded_rightly(constant):
    ir, shape = benday.Ir(), (1, 64, 18, 19)
    arrays = {"x": normal(*shape), "g": normal(*shape)[:, ::-1].copy(), "w": normal(64, 64, 3, 3)}
    arrays["x"][..., 8, 8], arrays["g"][..., 7:10, 7:10] = 1e8, 0
    fixed = ir.main.constant(arrays.pop(constant))
    given = {name: ir.main.input(name, "float32", each.shape) for name, each in arrays.items()}
    x, g, w = (given.get(name, fixed) for name in "xgw")
    weighted = ops.conv(x, w, pads=[(1, 1)] * 2) * g
    ir.main.outputs = [weighted, *benday.grad(ops.reduce_sum(weighted), [w])]
    for actual, exact in zip(compiled(ir)(*arrays.values()), interpret(ir, arrays), strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-3)

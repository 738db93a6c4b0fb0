"""Sessions, their variables, and float8."""

import gc

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats, load, store

import popart
import popxl
from popxl import dtypes, fp8_utils, ops

X = floats(2, 3)


class Counter:
    """Each run adds its input to a variable, and returns the sum."""

    def __init__(self, data=X, **settings):
        self.ir = popxl.Ir()
        with self.ir.main_graph:
            self.source, self.w = popxl.h2d_stream(X.shape, popxl.float32), popxl.variable(data)
            self.total = ops.add_(self.w, ops.host_load(self.source))
            self.sink, self.constant = store(self.total), popxl.constant(7)
        self.session = popxl.Session(self.ir, **settings)

    def run(self, data=None, **settings):
        data = np.ones_like(X) if data is None else data
        return self.session.run({self.source: data}, **settings)[self.sink]

    @property
    def value(self):
        return self.session.get_tensor_data(self.w)


def test_the_host_copy_changes_only_when_it_is_asked_to():
    counter = Counter()
    session = counter.session
    for detached in (counter.run, session.weights_from_host, session.weights_to_host):
        with pytest.raises(ValueError, match="attached"):
            detached()
    with session:
        with session:
            counter.run()
        assert session.is_attached
        assert_close(counter.value, X + 1)
        session.weights_from_host()
        assert_close(counter.run(), X + 1)
    with pytest.raises(KeyError), session:
        assert_close(counter.run(), X + 2)
        raise KeyError
    assert not session.is_attached
    assert_close(counter.value, X + 1)
    assert session.get_tensor_data(counter.constant) == 7


@pytest.mark.parametrize("device", ["ipu_hw", popart.DeviceManager().createIpuModelDevice()])
def test_sessions_of_one_ir_are_independent(device):
    counter = Counter(device_desc=device, weights_to_host_on_exit=False)
    with counter.session, popxl.Session(counter.ir, "ipu_model") as other:
        counter.run()
        counter.session.weights_to_host()
        counter.run()
        assert_close(other.run({counter.source: X})[counter.sink], 2 * X)
    assert_close(counter.value, X + 1)
    with pytest.raises(ValueError, match="device_desc"):
        popxl.Session(counter.ir, "gpu")


def test_inputs_and_outputs():
    counter = Counter()
    with counter.session as session:
        assert session.expected_inputs() == [counter.source]
        assert_close(counter.run(X.astype(np.float64)), 2 * X)
        outputs = session.create_host_outputs()
        session.run_with_outputs({counter.source: X.tolist()}, outputs)
        assert_close(outputs[counter.sink], 3 * X)
        for inputs, arrays in [
            ({}, outputs),
            ({counter.source: X, counter.sink: X}, outputs),
            ({counter.source: X.T}, outputs),
            ({counter.source: X}, {}),
            ({counter.source: X}, {counter.sink: X.T.copy()}),
        ]:
            with pytest.raises(ValueError, match="Stream"):
                session.run_with_outputs(inputs, arrays)
        with pytest.raises(popart.popart_exception, match="float64 data does not fit"):
            counter.run(X.astype(np.float64), downcast_inputs=False)
    assert_close(counter.value, 3 * X)


def test_a_refused_ir_leaves_the_collector_on(ir):
    popxl.graph_input((), popxl.float32)
    with pytest.raises(popart.popart_exception, match="nothing feeds"):
        popxl.Session(ir)
    assert gc.isenabled()


def test_fractions_are_no_integers(ir):
    feeds = {}
    store(load(np.int32(0), feeds))
    with popxl.Session(ir) as session, pytest.raises(popart.popart_exception, match="not fit"):
        session.run(dict.fromkeys(feeds, 0.5))


def test_writing_variables():
    counter = Counter()
    session, w = counter.session, counter.w
    session.write_variable_data(w, 2 * X)
    with session:
        assert_close(counter.run(), 2 * X + 1)
        session.write_variables_data({w: [[1, 2, 3]] * 2})
        assert_close(counter.run(), [[2, 3, 4]] * 2)
    for kind, action in [
        (TypeError, lambda: session.write_variable_data(counter.constant, 1)),
        (TypeError, lambda: session.write_variable_data(w, X.astype(np.float16))),
        (ValueError, lambda: session.write_variable_data(w, X.T)),
        (ValueError, lambda: session.get_tensor_data(Counter().w)),
    ]:
        with pytest.raises(kind):
            action()
    with pytest.raises(TypeError, match=r"alias that `\+=`.*pass Variable\[t "):
        session.get_tensor_data(counter.total)


def test_a_memmap_is_the_host_copy(tmp_path):
    X.tofile(path := tmp_path / "w")
    flushes = []

    class Mapped(np.memmap):
        def flush(self):
            flushes.append(super().flush())

    counter = Counter(mapped := Mapped(path, np.float32, "r+", shape=X.shape))
    mapped += 1
    with counter.session:
        counter.run()
    assert counter.value is mapped and flushes
    assert_close(np.fromfile(path, np.float32), X.ravel() + 2)

    counter = Counter(mapped := np.memmap(path, np.float32, "r", shape=X.shape))
    with counter.session:
        assert counter.value is mapped
        counter.run()
        assert_close(counter.value, X + 3)
        with pytest.raises(popart.popart_exception, match="read-only"):
            counter.session.weights_to_host()
    assert_close(counter.value, X + 2)
    with popxl.Ir().main_graph:
        for data, dtype in [(mapped, popxl.half), (mapped.T, None), (np.memmap(path, "f8"), None)]:
            with pytest.raises(ValueError, match="memmap"):
                popxl.variable(data, dtype)


def decoded(bits, dtype):
    """From the formats' definition."""
    mantissa_bits, bias = (3, 8) if dtype is popxl.float8_143 else (2, 16)
    bits = bits.view(np.uint8).astype(int)
    exponent, fraction = (bits & 127) >> mantissa_bits, bits % 2**mantissa_bits / 2**mantissa_bits
    size = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    return np.where(bits == 128, np.nan, np.where(bits > 128, -size, size))


@pytest.mark.parametrize("dtype", [popxl.float8_143, popxl.float8_152])
def test_float8_casts(dtype):
    every = np.arange(256, dtype=np.uint8).view(getattr(dtypes, f"np_dtype_{dtype.name}"))
    assert every.dtype == dtype.as_numpy() and every.dtype.names == (dtype.name,)
    values = decoded(every, dtype)
    ties, even = (values[:127] + values[1:128]) / 2, (np.arange(127) + 1) // 2 * 2
    source = np.float32([*values, *ties, 1e6, -np.inf]) / 4
    expected = [*range(256), *even, 128, 128]
    assert fp8_utils.host_pow2scale_cast_to_fp8(source, dtype, 2).view("u1").tolist() == expected
    saturated = fp8_utils.host_pow2scale_cast_to_fp8(source[-2:], dtype, nan_on_overflow=False)
    assert saturated.view("u1").tolist() == [127, 128]
    assert_close(fp8_utils.host_pow2scale_cast_from_fp8(every, popxl.float32, 3), values * 8, 0)

    def function(x, small, scale):
        return [
            ops.pow2scale_cast_to_fp8(x, scale, dtype),
            ops.gather(small[::-1].reshape_((16, 16)).T_, popxl.constant([1, 99]), zero_OOR=True),
            popxl.variable(source, dtype, log2_scale=2),
            popxl.constant([1e9], dtype, nan_on_overflow=False),
            ops.pow2scale_cast_from_fp8(small, -scale, popxl.float32),
        ]

    *narrow, wide = evaluate(function, source, every, np.int32(2))
    gathered = [[*range(254, 0, -16)], [0] * 16]
    assert [x.view("u1").tolist() for x in narrow] == [expected, gathered, expected, [127]]
    assert {x.dtype for x in narrow} == {every.dtype}
    assert_close(wide, values / 4, 0)


def test_the_scale_of_least_error():
    # 1 is exact from the least subnormal, 2 ** -10, up to 2 ** 7.
    assert fp8_utils.host_fp8_mse_scale(np.float32([1, 2]), popxl.float8_143) == (0, -2)
    assert fp8_utils.host_fp8_mse_scale_pb(np.float32([2**-10, 240]), popxl.float8_143) == 0


def test_scaled_products(capfd):
    image, filters = (
        fp8_utils.host_pow2scale_cast_to_fp8(floats(*shape), popxl.float8_143)
        for shape in [(1, 3, 2, 3), (3, 3, 1, 1)]
    )

    def function(x, w, scale):
        ops.print_tensor(popxl.constant([0.5], popxl.float8_152), "small")
        return [
            ops.matmul_pow2scaled(x, w.reshape((3, 3)), scale),
            ops.conv_pow2scaled(x, w, scale),
            ops.conv_transpose_pow2scaled(x, w, scale, groups=1),
        ]

    x, w = decoded(image, popxl.float8_143), decoded(filters, popxl.float8_143)[..., 0, 0] / 4
    expected = [x @ w, np.einsum("nchw,oc->nohw", x, w), np.einsum("nchw,co->nohw", x, w)]
    found = evaluate(function, image, filters, np.int32(-2))
    assert_close(found, expected, 1e-3)
    assert found[0].dtype == np.float16 and capfd.readouterr().err == "small: [0.5]\n"


def test_checks_of_scaled_products(ir):
    small, wide, c = (
        popxl.constant([[2**-10]], popxl.float8_143),
        popxl.constant([[1.0]]),
        popxl.constant,
    )
    for op in (ops.matmul_pow2scaled, ops.conv_pow2scaled, ops.conv_transpose_pow2scaled):
        for kind, operands in [
            (TypeError, (small, wide, c([1.0]))),
            (ValueError, (small, small, c([1.0]))),
            (TypeError, (small, small, c(1.0))),
        ]:
            with pytest.raises(kind):
                op(*operands)
    feeds = {}
    result = store(ops.matmul_pow2scaled(small, small, load(np.int32(32), feeds)))
    with popxl.Session(ir) as session, pytest.raises(popart.poplar_application_runtime_error):
        session.run(feeds)
    ir._pb_ir.getSessionOptions().throwIfLog2ScaleTensorNotInRange = False
    with popxl.Session(ir) as session:
        assert session.run(feeds)[result] == 2**12


def test_a_number_that_a_variable_cannot_hold_is_refused():
    ir = popxl.Ir()
    with ir.main_graph:
        count = popxl.variable(1, popxl.int32)
    session = popxl.Session(ir)
    session.write_variable_data(count, 2**31 - 1)
    with pytest.raises(ValueError, match="range of int32"):
        session.write_variable_data(count, 2**31)
    assert session.get_tensor_data(count) == 2**31 - 1

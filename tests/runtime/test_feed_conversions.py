"""What feeding may change in a value, and what it must refuse to."""

import numpy as np
import pytest

import benday
import popart
from commands import benday_command, save_model
from onnx_text import session_of


def widening(type):
    return f"g ({type}[2] x) => (float[2] y) {{ y = Cast<to = 1>(x) }}"


def test_a_lone_element_serves_as_a_scalar():
    session = session_of("g (int64 rate, int64[2] x) => (int64[2] y) { y = Mul(x, rate) }")
    session.compile({"rate": [1]})
    for rate in (np.array([16000]), np.array(16000), [[16000]], np.array([16000])):
        assert session.run(None, {"rate": rate, "x": [1, 2]})[0].tolist() == [16000, 32000]
    assert session.compilations == 1
    with pytest.raises(benday.InputError, match=r"shape \[\], not \[2\]"):
        session.run(None, {"rate": [1, 2], "x": [1, 2]})


def test_what_cannot_be_shared_may_convert_itself():
    class Packed:
        def __dlpack__(self, **request):
            raise TypeError("these bits are packed")

        def __array__(self, dtype=None, copy=None):
            return np.array([True, False])

    assert session_of(widening("bool")).run(None, {"x": Packed()})[0].tolist() == [1, 0]


def test_a_number_in_a_list_does_not_become_nan():
    session = session_of(widening("float8e4m3fn"))
    np.testing.assert_array_equal(session.run(None, {"x": [1.01, np.nan]})[0], [1, np.nan])
    with pytest.raises(benday.InputError, match="would change 1000"):
        session.run(None, {"x": [1.0, 1000.0]})


@pytest.mark.parametrize(
    ("type", "stored", "good", "read", "bad"),
    [
        ("int4", "int8", [7, -8], [7, -8], [100, 9]),
        ("uint4", "int8", [15, 0], [15, 0], [-1, 0]),
        ("float8e4m3fn", "float32", [449, np.nan], [448, np.nan], [1000, 0]),
        ("float8e4m3fn", "float32", [1.01, 0], [1, 0], [np.inf, 0]),
        ("float4e2m1", "float32", [6.1, 0.4], [6, 0.5], [100, 0]),
    ],
)
def test_the_command_line_wraps_no_value(tmp_path, type, stored, good, read, bad):
    model, x, y = (
        save_model(tmp_path / "m.onnx", widening(type)),
        tmp_path / "x.npy",
        tmp_path / "y.npy",
    )
    np.save(x, np.array(good, stored))
    assert benday_command("run", model, "--input", x, "-o", y).status == 0
    np.testing.assert_array_equal(np.load(y), read)
    np.save(x, np.array(bad, stored))
    outcome = benday_command("run", model, "--input", x)
    assert outcome.status != 0
    assert f"cannot hold {bad[0]}" in outcome.err


@pytest.mark.parametrize("method", ["readWeights", "writeWeights"])
def test_popart_does_not_read_integers_as_the_bits_of_floats(method):
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.ones(3, np.float32))
    y = builder.aiOnnx.mul([weight, builder.addInputTensor("FLOAT", [3])])
    options = popart.SessionOptions()
    options.constantWeights = False
    device = popart.DeviceManager().createCpuDevice()
    flow = popart.DataFlow(1, [y])
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    with pytest.raises(popart.popart_runtime_error, match=r"int32.*float32"):
        getattr(session, method)(popart.PyWeightsIO({weight: np.arange(3, dtype=np.int32)}))

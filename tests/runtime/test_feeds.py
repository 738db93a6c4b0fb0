import numpy as np
import onnxruntime
import pytest

import benday
import benday.backend
from onnx_text import floats, parse, run, session_of

NEGATE = "g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"
VALUES = np.arange(6, dtype=np.float32).reshape(3, 2)


class OnlyDlpack:
    def __dlpack__(self, **arguments):
        return VALUES.__dlpack__(**arguments)

    def __dlpack_device__(self):
        return VALUES.__dlpack_device__()


def misaligned():
    return np.frombuffer(b"\0" + VALUES.tobytes(), np.float32, offset=1).reshape(3, 2)


@pytest.fixture(scope="module")
def negate():
    return session_of(NEGATE)


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(VALUES),
        VALUES[::-1].copy()[::-1],
        np.repeat(VALUES, 2, axis=1)[:, ::2],
        VALUES.astype(">f4"),
        misaligned(),
        VALUES.tolist(),
        VALUES.astype(np.uint8),
        VALUES.astype(">i8"),
        OnlyDlpack(),
    ],
)
def test_every_form_of_an_array_is_read_and_left_alone(negate, x):
    assert run(negate, x=VALUES) == run(negate, x=x) == [(-VALUES).tolist()]
    assert VALUES.ravel().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": VALUES.astype(np.float64)}, r"(?s)'x' must be float32, not float64.*astype"),
        ({"x": VALUES > 0}, "not bool"),
        ({"x": [[2**24 + 1, 0]]}, "would change 16777217"),
        ({"x": [[2**24 + 1, 0.5]]}, "would change 16777217"),
        ({"x": [[1, 2], [3]]}, "'x' cannot be read as an array"),
        ({"x": [["a", "b"]]}, "'x' must hold numbers"),
        ({"x": None}, "'x' must hold numbers"),
        ({"x": VALUES.T}, r"\['N', 2\], not \[2, 3\]"),
        ({"x": VALUES[0]}, r"not \[2\]"),
        ({"x": np.broadcast_to(np.float32(0), (2**50, 2))}, "memory"),
        ({}, r"\['x'\] are not fed"),
        ({"x": VALUES, "z": VALUES}, "no input named 'z'"),
        ([VALUES], "must be a dict"),
    ],
)
def test_a_bad_feed_is_named(negate, feeds, message):
    with pytest.raises(benday.InputError, match=message):
        negate.run(None, feeds)


@pytest.mark.parametrize(
    ("type", "good", "bad"),
    [("uint8", [255], [256]), ("uint64", [1], [-1]), ("int64", [2.0], [2.5]), ("bool", [1], [2])],
)
def test_no_integer_is_changed_by_feeding_it(type, good, bad):
    session = session_of(f"g ({type}[1] x) => ({type}[1] y) {{ y = Identity(x) }}")
    assert run(session, x=good) == [good]
    with pytest.raises(benday.InputError, match=f"would change {bad[0]}"):
        session.run(None, {"x": bad})


def test_equal_names_of_sizes_bind_nothing_but_a_clash_names_the_inputs():
    session = session_of("g (float[N] a, float[N] b) => (float[N] y) { [sum] y = Add(a, b) }")
    assert run(session, a=[1, 2], b=[3, 4]) == [[4, 6]]
    assert run(session, a=[1, 2], b=[3]) == [[4, 5]]
    assert run(session, a=[], b=[]) == [[]]
    with pytest.raises(benday.InputError, match=r"(?s)'sum'.*'a' \[2\], 'b' \[3\]"):
        session.run(None, {"a": [1, 2], "b": [1, 2, 3]})


def test_an_initializer_that_is_an_input_may_be_fed():
    session = session_of("""
    g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {10}> { t = Neg(w) y = Add(x, t) }""")
    assert [each.name for each in session.get_inputs()] == ["x"]
    for _ in range(2):
        assert run(session, x=[1]) == [[-9]]
        assert run(session, x=[1], w=[3]) == [[-2]]


def test_any_tensor_can_be_fetched_and_only_its_nodes_run():
    session = session_of("""
    g (float[2] x, int64[1] i) => (float[1] y) { t = Neg(x) y = Gather(t, i) u = local.Odd(t) }""")
    assert [each.tolist() for each in session.run(["t", "x"], {"x": [1, 2]})] == [[-1, -2], [1, 2]]
    with pytest.raises(benday.InputError, match="'i' is not fed"):
        session.run(["y"], {"x": [1, 2]})
    with pytest.raises(benday.UnsupportedError, match="Odd"):
        session.run(["u"], {"x": [1, 2]})
    for names, message in [(["z"], "no tensor named 'z'"), ("y", "list of names"), ([1], "names")]:
        with pytest.raises(benday.InputError, match=message):
            session.run(names, {"x": [1, 2], "i": [0]})


def test_inputs_and_outputs_are_spelled_as_the_peer_spells_them():
    model = parse("""
    g (float16[N, ?, 3] a, double b, seq(int64[2]) c, optional(bool[1]) d)
      => (float16[N, ?, 3] y) { y = Neg(a) }""")
    ours, peer = (
        benday.InferenceSession(model),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    described = [
        [(x.name, x.shape, x.type) for x in each.get_inputs() + each.get_outputs()]
        for each in (ours, peer)
    ]
    assert described[0] == described[1]


def test_compile_needs_only_the_open_shapes_and_serves_the_run():
    session = session_of("g (float[N] a, float[1] b) => (float[N] y) { y = Add(a, b) }")
    with pytest.raises(benday.InputError, match="'a'"):
        session.compile({})
    program = session.compile({"a": (5,)})
    assert run(session, a=[1, 2], b=[1]) == [[2, 3]]
    assert session.program is program


def test_arguments_are_checked():
    model = parse(NEGATE)
    benday.InferenceSession(
        model, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"]
    )
    for wrong in [{"providers": ["CUDAExecutionProvider"]}, {"threads": 0}, {"options": {}}]:
        with pytest.raises(benday.Error):
            benday.InferenceSession(model, **wrong)


def test_the_backend_runs_models_and_nodes():
    model = parse(NEGATE)
    assert benday.backend.prepare(model).run([VALUES])["y"].tolist() == (-VALUES).tolist()
    assert benday.backend.run_node(model.graph.node[0], [floats(3)])[0].tolist() == [-3]
    assert benday.backend.is_compatible(model)
    assert not benday.backend.is_compatible(model, "CUDA")

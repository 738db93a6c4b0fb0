"""Sessions of `benday.onnxruntime` do what the real package's do."""

import builtins
import json
import pickle
import queue
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as real
import pytest

import benday
import benday.onnxruntime as ours
from onnx_text import parse

both = pytest.mark.parametrize("ort", [real, ours], ids=["real", "ours"])
CPU = "CPUExecutionProvider"
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
PAIR = "(float[n, 3] x) => (float[n, 3] y, float[n, 3] z) { y = Relu(x)  z = Neg(x) }"
ENDLESS = """(float x) => (float y) {
    go = Constant<value = bool {1}>()
    y = Loop("", go, x) <body = trip (int64 i, bool c, float a) => (bool d, float b) {
        d = Identity(c)  b = Sin(a)
    }>
}"""


def model(text):
    return parse(f"graph {text}")


def opened(ort, text=PAIR, *arguments, **keywords):
    return ort.InferenceSession(model(text).SerializeToString(), *arguments, **keywords)


def error_class(ort, name):
    return getattr(ort.capi.onnxruntime_pybind11_state, name, None) or getattr(builtins, name)


def described(session):
    listed = *session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()
    return [(each.name, each.type, each.shape) for each in listed]


@pytest.mark.parametrize(
    "text",
    [
        PAIR,
        "(float[n, 3] x) => (float[] y) { y = Relu(x) }",
        "(float[n, 3] x) => (float[?, ?] y) { y = Concat<axis = 0>(x, x) }",
        "(float[n, 3] x) => (int64[a, b] y) { y = NonZero(x) }",
        "(float[n, 3] x) => (float[p, q] y) { y = Neg(x) }",
        "(float[-1, 3] x) => (float[-1, -1] y) { y = Concat<axis = 0>(x, x) }",
        "(float[] x) => (float[] y) { y = Neg(x) }",
        "(float[?, 3] x) => (float[?, 5] y) { h = Neg(x)  y = Identity(h) }",
        "(float[?, 3] x) => (float[?] y) { h = Neg(x)  y = Identity(h) }",
        "(float[2] x, float[2] w) => (float[] y) <float[2] w = {1, 2}> { y = Add(x, w) }",
        "(float[n] x) => (seq(float[n]) s, float[] y) { s = SequenceConstruct(x)  y = Neg(x) }",
    ],
)
def test_inputs_and_outputs_are_described_alike(text):
    assert described(opened(ours, text)) == described(opened(real, text))


@pytest.mark.parametrize("is_filled", [False, True])
def test_metadata_is_alike_from_the_file_and_from_the_cache(is_filled, tmp_path):
    proto, path = model(PAIR), tmp_path / "model.onnx"
    if is_filled:
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 7
        proto.doc_string, proto.graph.doc_string = "outer", "inner"
        onnx.helper.set_model_props(proto, {"labels": "a\nß"})
    onnx.save(proto, path)
    expected = real.InferenceSession(path).get_modelmeta()
    for _ in range(2):
        session = ours.InferenceSession(path)
        assert (session._model_path, session._model_bytes) == (str(path), None)
        for name, value in vars(session.get_modelmeta()).items():
            assert value == getattr(expected, name)


@both
def test_the_feeds_that_are_taken(ort):
    session = opened(ort)
    for feeds in [
        {"x": X},
        {"x": np.asfortranarray(X)},
        {"x": X.tolist()},
        {"x": ort.OrtValue.ortvalue_from_numpy(X)},
        {"x": X, "unused": None},
    ]:
        for names in (None, [], ["y", "z"], ("y", "z")):
            np.testing.assert_array_equal(session.run(names, feeds), [X.clip(0), -X], strict=True)
        np.testing.assert_array_equal(session.run(output_names=["z"], input_feed=feeds), [-X])


@both
@pytest.mark.parametrize(
    ("names", "feeds", "error"),
    [
        (None, {"x": X.astype("float64")}, "InvalidArgument"),
        (None, {"x": X.astype("int64")}, "InvalidArgument"),
        (None, {"x": X.T}, "InvalidArgument"),
        (None, {"x": X, "w": X}, "InvalidArgument"),
        (["x"], {"x": X}, "InvalidArgument"),
        (None, {}, "ValueError"),
        (None, {"w": X}, "ValueError"),
        ("y", {"x": X}, "TypeError"),
    ],
)
def test_the_runs_that_are_refused(ort, names, feeds, error):
    with pytest.raises(error_class(ort, error)):
        opened(ort).run(names, feeds)


@both
def test_an_input_without_axes_takes_any_shape(ort):
    session = opened(ort, "(float x) => (float y) { y = Neg(x) }")
    for x in (X, X[0, :1], X[0, 0, ...], X):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x, strict=True)


@both
@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_element_serves_where_a_node_wants_a_scalar(ort, shape):
    text = """(int64 n) => (int64[m] y) <int64 one = {1}> {
        large = Greater(n, one)
        y = If(large) <
            then_branch = a () => (int64[m] r) { r = Range(one, n, one) },
            else_branch = b () => (int64[m] s) { s = Range(one, one, one) }
        >
    }"""
    assert opened(ort, text).run(None, {"n": np.full(shape, 4)})[0].tolist() == [1, 2, 3]


@both
def test_the_errors_of_models_and_nodes(ort, tmp_path):
    with pytest.raises(error_class(ort, "NoSuchFile")):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(error_class(ort, "InvalidProtobuf")):
        ort.InferenceSession(b"no model at all")
    with pytest.raises(error_class(ort, "InvalidGraph"), match="Unheard"):
        opened(ort, "(float[n] x) => (float[n] y) { y = Unheard(x) }")
    with pytest.raises(TypeError):
        ort.InferenceSession(model(PAIR))
    session = opened(ort, "(float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(error_class(ort, "Fail"), match="Add"):
        session.run(None, {"a": X[0], "b": X[:, 0]})


@both
@pytest.mark.filterwarnings("error")
def test_providers_fall_back_with_a_warning(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = opened(ort, providers=[("CUDAExecutionProvider", {"device_id": 99})])
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    for arguments in [([3],), (["CPUExecutionProvider"], [{}, {}])]:
        with pytest.raises(ValueError, match="provider"):
            opened(ort, PAIR, None, *arguments, enable_fallback=0, disabled_optimizers=["Any"])


@both
@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_is_fixed_for_that_session_only(ort, way, tmp_path):
    proto = model("(float[n, 3] x) => (float[m, 3] y) { y = Concat<axis = 0>(x, x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.save(proto, path := tmp_path / "model.onnx")
    options = ort.SessionOptions()
    key = "n" if way == "name" else "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{way}")(key, 2)
    fixed, free = ort.InferenceSession(path, options), ort.InferenceSession(path)
    assert [shape for _, _, shape in described(fixed)] == [[2, 3], [4, 3]]
    np.testing.assert_array_equal(fixed.run(None, {"x": X})[0], [*X, *X])
    with pytest.raises(error_class(ort, "InvalidArgument")):
        fixed.run(None, {"x": X[:1]})
    assert free.run(None, {"x": X[:1]})[0].shape == (2, 3)


def test_sizes_that_cannot_be_are_refused():
    proto = model(PAIR)
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    for sizes, words in [({"n": -1}, "cannot be -1"), ({"DATA_FEATURE": 4}, "fixes it at 3")]:
        with pytest.raises(benday.InputError, match=words):
            benday.InferenceSession(proto, sizes=sizes)


def test_threads_and_the_seed_take_effect(monkeypatch):
    options = ours.SessionOptions()
    options.intra_op_num_threads = 3
    assert opened(ours, PAIR, options)._sess.session.threads == 3
    options.intra_op_num_threads = "many"
    with pytest.raises(error_class(ours, "InvalidArgument"), match="many"):
        opened(ours, PAIR, options)
    monkeypatch.setattr(ours.process.defaults, "seed", None)
    ours.set_seed(5)
    text = "() => (float[4] y) { y = RandomNormal<shape = [4]>() }"
    np.testing.assert_array_equal(*(opened(ours, text).run(None, {}) for _ in range(2)))


def test_settings_that_would_change_results_raise():
    options, value = ours.SessionOptions(), ours.OrtValue.ortvalue_from_numpy(X)
    for attempt in [
        lambda: options.register_custom_ops_library("operators.so"),
        lambda: options.add_initializer("w", value),
        lambda: options.add_external_initializers(["w"], [value]),
        lambda: ours.RunOptions().add_active_adapter(None),
        lambda: ours.OrtValue.ortvalue_from_numpy(X, "cuda"),
    ]:
        with pytest.raises(error_class(ours, "NotImplemented"), match="hint"):
            attempt()


@both
def test_the_files_that_options_ask_for_are_written(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = opened(ort, PAIR, options)
    for _ in range(2):
        expected = session.run(None, {"x": X})
    with open(session.end_profiling()) as trace:
        assert [event["name"] for event in json.load(trace)].count("model_run") == 2
    copied = real.InferenceSession(options.optimized_model_filepath)
    np.testing.assert_array_equal(copied.run(None, {"x": X}), expected)


@both
def test_terminate_stops_an_endless_run_and_later_ones(ort):
    endless, options = opened(ort, ENDLESS), ort.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(error_class(ort, "Fail"), match="terminate"):
        endless.run(None, {"x": np.ones((), "float32")}, options)
    session = opened(ort)
    with pytest.raises(error_class(ort, "Fail"), match="terminate"):
        session.run(None, {"x": X}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(["z"], {"x": X}, options), [-X])


@pytest.mark.parametrize(
    "step", ["b = Sin(a)", "u = Unique(a)  b = ReduceSum<keepdims = 0>(u)"], ids=["native", "cut"]
)
def test_a_stop_is_asked_for_again_and_again_and_ends_with_its_run(step):
    answers = iter([False, False, False, True])
    session = benday.InferenceSession(model(ENDLESS.replace("b = Sin(a)", step)))
    with pytest.raises(benday.StoppedError):
        session.run(None, {"x": 1.0}, stop=lambda: next(answers))
    assert list(answers) == [] and benday.stopping.condition.get() is None


@both
def test_run_async_reports_results_and_errors(ort):
    options, replies = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = opened(ort, PAIR, options)
    session.run_async(["z"], {"x": X}, lambda *reply: replies.put(reply), "mine")
    (z,), *rest = replies.get()
    assert (z.tolist(), rest) == ((-X).tolist(), ["mine", ""])
    session.run_async(["z"], {"x": X.T}, lambda *reply: replies.put(reply), None)
    results, _, error = replies.get()
    assert results == [] and "x" in error


def test_a_session_can_be_pickled():
    session = pickle.loads(pickle.dumps(opened(ours)))
    assert described(session) == described(opened(real))
    np.testing.assert_array_equal(session.run(["z"], {"x": X}), [-X])


@both
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64", "bool"])
def test_an_ortvalue_shares_its_array(ort, dtype):
    array = np.zeros((2, 3), dtype)
    value = ort.OrtValue.ortvalue_from_numpy(array)
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    assert (value.shape(), value.element_type(), value.device_name()) == ([2, 3], code, "cpu")
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, array.nbytes)
    assert value.data_type() == real.OrtValue.ortvalue_from_numpy(array).data_type()
    value.update_inplace(np.ones((2, 3), dtype))
    assert array.all() and np.shares_memory(np.from_dlpack(value), array)
    with pytest.raises(RuntimeError):
        value.update_inplace(array[:1])
    for element_type in (array.dtype.type, code):
        fresh = ort.OrtValue.ortvalue_from_shape_and_type([4], element_type).numpy()
        assert (fresh.shape, fresh.dtype) == ((4,), dtype)


@both
def test_ortvalues_go_in_and_come_out(ort):
    text = "(float[n, 3] x) => (seq(float[n, 3]) s, float[n, 3] z) { s = SequenceConstruct(x) "
    session = opened(ort, text + "z = Neg(x) }")
    for source in (X, X.__dlpack__()):
        s, z = session.run_with_ort_values(None, {"x": ort.OrtValue.from_dlpack(source)})
        assert (s.is_tensor(), s.is_tensor_sequence()) == (False, True)
        assert s.data_type() == "seq(tensor(float))"
        np.testing.assert_array_equal(z.numpy(), -X)
    bits = np.array([0x3F80], np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)


@both
@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_pointers_are_read_and_written_at_each_run(ort, element_type):
    session, x, room = opened(ort), X.copy(), np.full(8, 9, np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, element_type, x.shape, room[1:].ctypes.data)
    binding.bind_output("y")
    for _ in range(2):
        x += 1
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert room.tolist() == [9, *-x.ravel(), 9]
        assert binding.get_outputs()[0].data_ptr() == room[1:].ctypes.data
        copies = binding.copy_outputs_to_cpu()
        np.testing.assert_array_equal(copies, [-x, x.clip(0)])
        assert not np.shares_memory(copies[0], room)


def test_an_output_may_be_bound_over_an_input():
    text = "(float[n, n] x) => (float[n, n] y) { y = Transpose(x) }"
    session, x = opened(ours, text), np.arange(900, dtype=np.float32).reshape(30, 30)
    expected, binding = x.T.copy(), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", ours.OrtValue.from_dlpack(x.__dlpack__()))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(x, expected)


@both
def test_the_bindings_that_are_refused(ort):
    session = opened(ort)
    binding = ort.IOBinding(session)
    with pytest.raises(RuntimeError, match="absent"):
        binding.bind_cpu_input("absent", X)
    binding.bind_cpu_input("x", X)
    for buffer in (np.zeros((3, 3), np.float32), np.zeros((2, 3), np.float64)):
        binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(buffer))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
        assert not buffer.any()
    with pytest.raises(ValueError, match="element_type"):
        binding.bind_output("z", buffer_ptr=X.ctypes.data)
    with pytest.raises(ValueError, match="session"):
        opened(ort).run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_output("z")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("element_type", "shape", "pointer", "words"),
    [
        (np.float32, [2, 3], 0, "null"),
        (np.float32, [-1], 64, "negative"),
        (np.float32, ["n", 3], 64, "whole sizes"),
        (np.float32, [2, 3], None, "integer address"),
        (object, [2, 3], 64, "no element type"),
        (onnx.TensorProto.INT4, [2, 3], 64, "no element type"),
    ],
)
def test_a_pointer_that_cannot_be_read_is_refused(element_type, shape, pointer, words):
    with pytest.raises(benday.InputError, match=words):
        opened(ours).io_binding().bind_input("x", "cpu", 0, element_type, shape, pointer)


@both
def test_a_subclass_may_use_any_name_that_the_real_class_leaves_free(ort):
    taken = set(dir(opened(real)))
    assert not {name for name in dir(opened(ort)) if not name.startswith("__")} - taken

    class Wrapper(ort.InferenceSession):
        def __init__(self, source):
            super().__init__(source)
            self._output_names, self._session = ["z"], None

        def _run(self, x):
            return self.run(self._output_names, {"x": x})

    (z,) = Wrapper(model(PAIR).SerializeToString())._run(X)
    assert z.tolist() == (-X).tolist()


@both
@pytest.mark.filterwarnings("ignore:.*the CPU is used")
@pytest.mark.parametrize(
    "arguments",
    [([CPU], []), ([CPU], [None]), ([CPU], [{}, {}]), ([(CPU, {})], {}), ({CPU},)],
)
def test_malformed_providers_fall_back_too(ort, arguments):
    session = opened(ort, PAIR, None, *arguments)
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})


@both
def test_outputs_may_be_named_by_any_iterable(ort):
    session = opened(ort)
    (z,) = session.run((name for name in "z"), {"x": X})
    (value,) = session.run_with_ort_values(["z"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert z.tolist() == value.numpy().tolist() == (-X).tolist()


@both
def test_editing_the_metadata_changes_no_later_answer(ort):
    session = opened(ort)
    session.get_modelmeta().custom_metadata_map["stride"] = 32
    assert session.get_modelmeta().custom_metadata_map == {}
    assert session._model_meta.graph_name == "graph"


@both
def test_the_errors_for_no_bytes_and_for_a_folder(ort, tmp_path):
    with pytest.raises(error_class(ort, "InvalidArgument")):
        ort.InferenceSession(b"")
    with pytest.raises(error_class(ort, "InvalidProtobuf")):
        ort.InferenceSession(tmp_path)


@both
def test_enumerations_print_as_their_names(ort):
    mode = ort.ExecutionMode.ORT_PARALLEL
    assert str(mode) == f"{mode}" == "ExecutionMode.ORT_PARALLEL"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_small_floats_leave_by_dlpack_as_pytorch_asks_for_them(name):
    array = X.astype(getattr(ml_dtypes, name))
    shared = ours.OrtValue.from_dlpack(ours.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    assert (shared.numpy().dtype, shared.data_ptr()) == (array.dtype, array.ctypes.data)


LABELS = """
    <ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
    graph (float[n, 3] x) => (string[] label, seq(map(int64, float)) chances) {
        label, scores = ai.onnx.ml.LinearClassifier <
            coefficients = [0.0, 1.0, 0.0, 1.0, 0.0, 1.0], intercepts = [0.0, 0.0],
            classlabels_strings = ["cold", "warm"]> (x)
        chances = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 3]> (scores)
    }"""


@both
def test_strings_and_maps_come_out_of_every_kind_of_run(ort, tmp_path):
    onnx.save(onnx.parser.parse_model(LABELS), path := tmp_path / "model.onnx")
    for source in (path, path, path.read_bytes()):
        session = ort.InferenceSession(source)
        assert described(session)[1:] == [
            ("label", "tensor(string)", ["n"]),
            ("chances", "seq(map(int64,tensor(float)))", []),
        ]
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("label")
        binding.bind_output("chances")
        session.run_with_iobinding(binding)
        # The real package can crash when it copies these outputs.
        copies = [binding.copy_outputs_to_cpu()] if ort is ours else []
        for label, chances in (session.run(None, {"x": X}), *copies):
            assert label.tolist() == ["cold", "warm"]
            assert chances == [{3: -4.0, 5: -2.0}, {3: 2.0, 5: 1.0}]
    label, chances = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert (label.element_type(), label.shape()) == (onnx.TensorProto.STRING, [2])
    assert not chances.is_tensor()
    assert not chances.is_tensor_sequence()
    with pytest.raises(RuntimeError):
        chances.element_type()

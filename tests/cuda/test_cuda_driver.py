"""The layer over the driver, against a stand-in for it."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest

import benday
import benday.onnxruntime as ort
from benday.cuda import driver, extra
from benday.cuda.devices import Dispatch
from benday.cuda.kernel import Source
from onnx_text import parse
from stand_in_driver import Fault, has_real_driver, install

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((300, 8), np.float32)
LOOKUP = """g (int64[n] ids) => (float[n, 8] y, float[8] z) {
    [lookup] e = Gather(table, ids) y = Tanh(e)
    axes = Constant<value = int64[1] {0}>() z = ReduceSum<keepdims = 0>(y, axes) }"""
NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
ONLY_CONTEXT = "cuCtxPushCurrent", "cuCtxPopCurrent"


@pytest.fixture
def gpu(monkeypatch):
    return install(monkeypatch)


def lookup():
    model = parse(LOOKUP)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return model


def calls_of(gpu, work):
    gc.collect()
    gpu.calls.clear()
    gpu.copied.clear()
    work()
    return [name for name in gpu.calls if name not in ONLY_CONTEXT]


def assert_looks_up(session, ids):
    y, z = session.run(None, {"ids": np.array(ids)})
    np.testing.assert_allclose(y, np.tanh(TABLE[ids]), atol=1e-6)
    np.testing.assert_allclose(z, np.tanh(TABLE[ids]).sum(0), atol=1e-4)


class Foreign:
    """A tensor of another library, which shows nothing but DLPack."""

    def __init__(self, array, device=None):
        self.array, self.device, self.streams = array, device, []

    def __dlpack_device__(self):
        return self.device or self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **request):
        self.streams.append(stream)
        return self.array.__dlpack__(**request)


def test_a_warm_run_is_two_copies_and_one_graph_launch(gpu):
    session = benday.InferenceSession(lookup(), device="cuda")
    first = calls_of(gpu, lambda: assert_looks_up(session, [3, 1, 4]))
    assert first.count("cuLaunchKernel") > 1 and "cuGraphCreate" not in first
    assert_looks_up(session, [1, 5, 9])
    assert calls_of(gpu, lambda: assert_looks_up(session, [2, 6, 5])) == [
        "cuMemcpyHtoDAsync",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync",
        "cuStreamSynchronize",
    ]
    assert all(is_pinned and size < 1024 for _, size, is_pinned in gpu.copied)
    with pytest.raises(benday.InputError, match="node 'lookup': index 300 is out of the range"):
        session.run(None, {"ids": np.array([0, 300, 1])})
    for ids in [7, 7, 0], [8] * 70, [8, 2] * 35, [1, 2, 3]:
        assert_looks_up(session, ids)
    timings = session.profile({"ids": np.array([1, 2])}, runs=1)
    assert {(x.launches, x.seconds >= 1e-3) for x in timings} == {(1, True)}
    assert gpu.contexts == []

    session = timings = None
    gc.collect()
    assert not gpu.allocations and not gpu.pinned
    assert [kind for kind, alive in gpu.objects.items() if alive] == ["CUcontext"]


def test_a_training_step_is_one_graph_and_copies_no_weight(gpu):
    loss = benday.CrossEntropy("y", "labels")
    sessions = [
        benday.TrainingSession(lookup(), loss, benday.SGD(0.5, momentum=0.9), device=device)
        for device in ("cuda", "cpu")
    ]
    batch = {"ids": np.array([3, 1, 3]), "labels": np.array([0, 7, 2])}
    for _ in range(2):
        sessions[0].step(batch)
    calls = calls_of(gpu, lambda: sessions[0].step(batch))
    assert calls.count("cuGraphLaunch") == 1 and "cuLaunchKernel" not in calls
    assert sum(size for _, size, _ in gpu.copied) < TABLE.nbytes / 2
    with pytest.raises(benday.InputError, match="8"):
        sessions[0].step({**batch, "labels": np.array([0, 8, 2])})
    for _ in range(3):
        sessions[1].step(batch)
    assert sessions[0].steps == 3
    np.testing.assert_allclose(*(x.weights()["table"] for x in sessions), atol=1e-6)


def test_a_state_is_appended_to_on_the_device_by_one_graph(gpu):
    text = """g (float[2, n, 256] x, float[2, p, 256] past) => (float[2, 1, 1] y,
        float[2, t, 256] present) { present = Concat<axis = 1>(past, x)
        axes = Constant<value = int64[2] {1, 2}>() y = ReduceMax(present, axes) }"""
    session = benday.InferenceSession(parse(text), device="cuda")
    state = session.new_state(16, {"past": "present"})
    rows = RANDOM.standard_normal((2, 8, 256), np.float32)

    def append(n):
        (y,) = session.run(None, {"x": rows[:, n : n + 1].copy()}, state=state)
        np.testing.assert_array_equal(y.ravel(), rows[:, : n + 1].max((1, 2)))

    for n in range(6):
        append(n)
        # As when the arena has to grow.
        state._rerun = None
    calls = calls_of(gpu, lambda: [append(6), append(7)])
    assert calls.count("cuGraphLaunch") == 2 and "cuGraphExecKernelNodeSetParams" in calls
    assert not {"cuGraphCreate", "cuLaunchKernel", "cuMemAlloc"} & set(calls)
    assert max(size for _, size, _ in gpu.copied) < rows.nbytes / 2
    np.testing.assert_array_equal(state.arrays()["past"], rows)


def test_tensors_of_other_libraries_stay_on_the_device(gpu):
    session = benday.InferenceSession(parse(NEGATE), device="cuda")
    x = np.arange(4096, dtype=np.float32)
    (y,), (room,) = (session.run(None, {"x": x}, on_device=True) for _ in range(2))
    assert (y.shape, y.dtype, y.__dlpack_device__()) == ((4096,), np.float32, (2, 0))
    fed, target, results = Foreign(y), Foreign(room), []
    calls_of(gpu, lambda: results.extend(session.run(None, {"x": fed}, into={"y": target})))
    assert results[0] is target
    assert {kind for kind, size, _ in gpu.copied if size > 64} == {"DtoD"}
    assert fed.streams[0] in gpu.objects["CUstream"]
    np.testing.assert_array_equal(room, x)
    np.testing.assert_array_equal(np.from_dlpack(room, device="cpu"), x)
    np.testing.assert_array_equal(benday.InferenceSession(parse(NEGATE)).run(None, {"x": y})[0], x)

    capsule, address = y.__dlpack__(), y._block.address
    y = fed = None
    gc.collect()
    assert address in gpu.allocations
    del capsule
    gc.collect()
    assert address not in gpu.allocations


def test_a_tensor_that_cannot_stay_on_the_device_is_refused(gpu):
    session = benday.InferenceSession(parse(NEGATE), device="cuda")
    arrays = np.ones(8, np.float32), np.ones(8, np.float32)[::2], np.ones(8, ml_dtypes.bfloat16)
    with pytest.raises(benday.InputError, match=r"'x' is on cuda:1"):
        session.run(None, {"x": Foreign(arrays[0], (2, 1))})
    with pytest.raises(benday.InputError, match=r"'x' cannot be used.*not contiguous"):
        session.run(None, {"x": Foreign(arrays[1], (2, 0))})
    halves = benday.runtime.device_arrays.uploaded(session._program_cache.memory.backend, arrays[2])
    with pytest.raises(benday.InputError, match="'x' must be float32, not bfloat16"):
        session.run(None, {"x": Foreign(halves)})


def test_threads_have_workspaces_and_contexts_of_their_own(gpu):
    session, results = benday.InferenceSession(parse(NEGATE), device="cuda"), {}

    def work(n):
        results[n] = [session.run(None, {"x": np.full(9, n, np.float32)})[0][8] for _ in range(4)]

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: [-n] * 4 for n in range(4)}


def test_running_out_of_memory_gives_the_sizes_and_leaves_the_session_usable(monkeypatch):
    gpu = install(monkeypatch, memory=1 << 26)
    session = benday.InferenceSession(parse(NEGATE), device="cuda")
    session.run(None, {"x": np.ones(9, np.float32)})
    with pytest.raises(benday.InputError, match="take 80 MiB, but cuda:0 has only 64 MiB free, of"):
        session.run(None, {"x": np.ones(10 << 20, np.float32)})
    with pytest.raises(benday.InputError, match="take 80 MiB, but the device has 64 MiB"):
        session.run(None, {"x": np.ones(20 << 20, np.float32)})
    assert session.run(None, {"x": np.ones(9, np.float32)})[0].tolist() == [-1] * 9
    assert gpu.contexts == []


def test_what_is_missing_is_named(monkeypatch):
    def refusal(device="cuda"):
        with pytest.raises(benday.Error) as caught:
            benday.InferenceSession(parse(NEGATE), device=device)
        assert caught.value.hint
        return str(caught.value)

    if not has_real_driver():
        assert "driver is not installed" in refusal()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "_gpus", {})
        patch.setattr(extra, "installed_versions", lambda names: [])
        assert "package triton" in refusal() and "benday[cuda]" in refusal()
        patch.setitem(sys.modules, "cuda.bindings", None)
        assert "package cuda-bindings" in refusal()
    install(monkeypatch, count=0)
    assert "finds no GPU" in refusal()
    install(monkeypatch, capability=(7, 5))
    assert "7.5, and Benday needs 8.0" in refusal()
    install(monkeypatch, count=2)
    assert "no cuda:2: the driver finds 2 GPUs" in refusal("cuda:2")
    assert "no device named" in refusal("cuda:-1")
    assert benday.InferenceSession(parse(NEGATE), device="cuda:1").device == "cuda:1"


def test_a_forked_child_is_told_to_spawn_and_frees_nothing(gpu):
    session = benday.InferenceSession(parse(NEGATE), device="cuda")
    feeds = {"x": np.ones(9, np.float32)}
    session.run(None, feeds)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        status = 1
        try:
            gpu.calls.clear()
            with pytest.raises(benday.UnsupportedError, match="spawn"):
                session.run(None, feeds)
            del session
            gc.collect()
            status = len(gpu.calls)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert pickle.loads(pickle.dumps(session)).run(None, feeds)[0][0] == -1


def test_onnx_runtimes_provider_chooses_the_gpu(monkeypatch):
    gpu, model = install(monkeypatch, count=2), parse(NEGATE).SerializeToString()
    both, feeds = ["CUDAExecutionProvider", "CPUExecutionProvider"], {"x": np.ones(9, np.float32)}
    assert (ort.get_available_providers(), ort.get_device()) == (both, "GPU")
    session = ort.InferenceSession(model, providers=[(both[0], {"device_id": 1}), both[1]])
    assert session.get_providers() == both
    assert session.get_provider_options()[both[0]] == {"device_id": "1"}
    assert "cuLaunchKernel" in calls_of(gpu, lambda: session.run(None, feeds))
    session.set_providers(both[::-1])
    assert session.get_providers() == both[1:]
    assert calls_of(gpu, lambda: session.run(None, feeds)) == []
    with pytest.warns(UserWarning, match="so the CPU is used: there is no cuda:5"):
        ort.InferenceSession(model, providers=[(both[0], {"device_id": 5})])


FROM_THE_CACHE = """
import sys, types, numpy, benday
from benday.cuda import driver, emulator
class Cached(emulator.Emulator):
    "It loads cubins, as a GPU does, and launches nothing."
    load = lambda self, sources, on_disk: driver.compile_sources(sources, 90, on_disk)
    launch = lambda self, dispatch: None
emulator.the_emulator = Cached
benday.InferenceSession(sys.argv[1], device="cuda-emulator").run(None, {"x": numpy.ones(9, "f")})
print([name for name in ("triton", "llvmlite", "benday.compiler") if name in sys.modules])
"""


def test_a_cached_program_imports_no_compiler_and_none_imports_llvm(tmp_path):
    onnx.save(parse(NEGATE), path := tmp_path / "model.onnx")
    command = [sys.executable, "-c", FROM_THE_CACHE, path]
    environment = {**os.environ, "BENDAY_CACHE_DIR": str(tmp_path / "cache")}
    printed = [subprocess.check_output(command, text=True, env=environment) for _ in range(2)]
    assert printed == ["['triton', 'benday.compiler']\n", "[]\n"]


LARGE_PRODUCT = """import triton
import triton.language as tl
@triton.jit
def product(x, count):
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    sums = tl.zeros([128, 128], tl.float32)
    for turn in range(count):
        sums = tl.dot(tl.load(x + at + turn * 16384), tl.load(x + 65536 + at), sums)
    tl.store(x + at, sums.to(tl.float16))
"""


def test_planted_faults_are_caught(monkeypatch):
    stand_in = install(monkeypatch)
    source, gpu = Source("product", LARGE_PRODUCT, ("*fp16", "i32"), (0,), 4, 3), driver.open_gpu(0)

    def launch(*arguments):
        stream.launch(Dispatch(function, 1, np.array(arguments)))
        stream.wait()

    with gpu.active():
        (function,), stream, block = gpu.load([source], True), gpu.stream(), gpu.allocate(1 << 18)
        assert function.shared_memory > 48 << 10
        launch(block.address, 1)
        with pytest.raises(Fault, match=r"\d arguments are given for \d"):
            launch(block.address)
        with pytest.raises(Fault, match="argument 1 is too wide"):
            launch(block.address, 1 << 32)
        with pytest.raises(Fault, match="cuMemsetD8Async"):
            gpu.call("cuMemsetD8Async", block.address, 0, 8)
        if not has_real_driver():
            with pytest.raises(Fault, match="cuModuleGetFunction"):
                gpu.call("cuModuleGetFunction", 0, "not bytes")
        for field, value, fault in [
            ("shared_memory", 228 << 10, "too much shared memory"),
            ("shared_memory", 0, "too little shared memory"),
            ("threads", 64, "the block is"),
        ]:
            with monkeypatch.context() as patch, pytest.raises(Fault, match=fault):
                patch.setattr(function, field, value)
                launch(block.address, 1)
        address, block = block.address, None
        with pytest.raises(Fault, match="in no live allocation"):
            launch(address, 1)
    with pytest.raises(Fault, match="has no context"):
        gpu.available()
    assert stand_in.contexts == []

    install(monkeypatch, shared_memory=48 << 10)
    small = driver.open_gpu(0)
    with small.active(), pytest.raises(benday.UnsupportedError, match="but cuda:0 has 49,152"):
        small.load([source], True)


def test_a_kernel_gives_up_stages_to_fit_in_shared_memory(monkeypatch):
    """With two stages this takes 100 KiB, and sm_86 and sm_89 have 99."""
    install(monkeypatch, capability=(8, 6), shared_memory=99 << 10)
    shapes = [(16, 128), (128, 192), (192, 128), *[(16, 192)] * 3]
    feeds = {f"x{n}": RANDOM.standard_normal(x, np.float32) / 4 for n, x in enumerate(shapes)}

    def attend(softmax, query, key, value, scale, bias, mask):
        return softmax(query @ key * scale + bias + mask) @ value

    ir = benday.Ir()
    inputs = (ir.main.input(name, "float32", x.shape) for name, x in feeds.items())
    ir.main.outputs = [attend(benday.ops.softmax, *inputs)]
    session = benday.InferenceSession(ir, device="cuda")
    expected = attend(lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), *feeds.values())
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-6)
    assert [kernel.kind for kernel in session.program.kernels] == ["attention"]

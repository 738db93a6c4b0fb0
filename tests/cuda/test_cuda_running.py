"""What the host does in a run on a GPU, against NumPy and the CPU's back end."""

import os
import signal

import numpy as np
import onnx
import pytest

import benday
from benday import ops
from benday.cuda import execution, kernels
from benday.runtime.session_memory import SessionMemory
from commands import benday_command, save_model, save_network
from gpus import DEVICE
from onnx_text import POISONED, floats, parse
from text_folders import greedy, write_folder

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((9, 4), np.float32)
BATCH = {"ids": np.array([3, 0, 8, 3, 5]), "labels": np.array([1, 0, 3, 1, 2])}
GROWING = """g (int64 n, float[k] x) => (float[k] y, float[m, k] all) {
  yes = Constant <value = bool {1}> ()
  [repeat] y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[k] p)
                                   => (bool d, float[k] q, float[k] row) {
    top = ReduceMax <keepdims = 0> (p)  limit = Constant <value = float {20}> ()
    two = Constant <value = int64 {2}> ()  early = Less(i, two)  d = Less(top, limit)
    [choose] q = If(early) <then_branch = t () => (float[k] s) { s = Add(p, x) },
                            else_branch = e () => (float[k] u) { u = Mul(p, x) }>
    row = Neg(p)
  }>
}"""
CUT = """g (float[n] x) => (float[m] y, float[m] z) {
  a = Abs(x)  [distinct] u = Unique(a)  y = Neg(u)  z = Exp(u) }"""

# Poison goes between the launches, so only a program without it has graphs of several.
both_ways = pytest.mark.parametrize(
    "options", [POISONED, benday.Options()], ids=["poison", "graphs"]
)


def opened(text, options=POISONED, **arguments):
    return benday.InferenceSession(parse(text), device=DEVICE, options=options, **arguments)


def trainer(device, **arguments):
    model = parse("g (int64[n] ids) => (float[n, 4] y) { e = Gather(table, ids) y = Tanh(e) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    loss = benday.CrossEntropy("y", "labels")
    return benday.TrainingSession(model, loss, benday.Adam(lr=0.1), device=device, **arguments)


@both_ways
def test_a_loop_with_a_branch_that_stops_early(options):
    session = opened(GROWING, options)
    for _ in range(2):
        y, rows = session.run(None, {"n": 100, "x": floats(1, 2, 0)})
        assert y.tolist() == [3, 48, 0]
        assert (-rows[:, :2]).tolist() == [[1, 2], [2, 4], [3, 6], [3, 12], [3, 24]]
    assert session.run(None, {"n": 0, "x": floats(1, 2, 0)})[0].tolist() == [1, 2, 0]


@both_ways
def test_gradients_go_back_through_nested_scans(options):
    text = """g (float[3, 2, 3] x) => (float[3, 2, 3] y) {
      last, y = Scan(w, x) <num_scan_inputs = 1, body = outer (float[3] a, float[2, 3] rows)
        => (float[3] b, float[2, 3] found) {
        b, found = Scan(a, rows) <num_scan_inputs = 1, body = inner (float[3] h, float[3] row)
          => (float[3] next, float[3] shown) {
          sum = Mul(h, row)  next = Cos(sum)  shown = Mul(next, h) }> }> }"""
    model, feeds = parse(text), {"x": RANDOM.standard_normal((3, 2, 3), np.float32)}
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(1, 2, -1), "w"))
    ours, expected = (
        benday.TrainingSession(model, "y", device=device, options=options).gradients(
            feeds, ["w", "x"]
        )
        for device in (DEVICE, "cpu")
    )
    for name, gradient in expected.items():
        np.testing.assert_allclose(ours[name], gradient, atol=1e-5)


def test_a_failed_check_ends_a_loop_and_stop_ends_an_endless_one():
    session = opened("""g (int64 n, int64 step, float[4] x) => (float y) {
      zero = Constant <value = float {0}> ()
      y = Loop(n, "", zero) <body = b (int64 i, bool c, float p) => (bool d, float q) {
        d = Identity(c)  at = Mul(i, step)  [pick] one = Gather(x, at)  q = Add(p, one) }> }""")
    feeds = {"n": 2**62, "step": 1, "x": floats(1, 2, 3, 4)}
    with pytest.raises(benday.InputError, match="node 'pick': index 4 is out of the range"):
        session.run(None, feeds)
    answers = iter([False] * 40 + [True])
    with pytest.raises(benday.StoppedError):
        session.run(None, feeds | {"step": 0}, stop=answers.__next__)
    assert session.run(None, feeds | {"n": 4})[0] == 10


def test_a_numpy_operator_reads_through_views_and_reports_its_failure():
    def logarithm(x):
        if (x <= 0).any():
            raise ValueError("not positive")
        return np.log(x)

    ir = benday.Ir()
    x = ir.main.input("x", "float32", [2, 3])
    operator = benday.NumpyOperator(logarithm, lambda x: (x.dtype, x.shape))
    views = ops.flip(ops.transpose(x + 1, (1, 0)), [0]), ops.reshape(ops.transpose(x, (1, 0)), [6])
    ir.main.outputs = [operator(view) * 2 for view in views]
    session = benday.InferenceSession(ir, device=DEVICE, options=POISONED)
    value = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    expected = (value + 1).T[::-1], value.T.ravel()
    for result, each in zip(session.run(None, {"x": value}), expected, strict=True):
        np.testing.assert_array_equal(result, np.log(each) * 2)
    assert [x.launches for x in session.profile({"x": value}) if x.kernel.kind == "host"] == [1, 1]
    with pytest.raises(benday.ModelError, match="not positive"):
        session.run(None, {"x": -value})


def test_outputs_stay_on_the_device_and_are_fed_again_across_segments():
    session = opened(CUT)
    y, z = session.run(None, {"x": floats(2, -1, 1, 0)}, on_device=True)
    assert isinstance(y, benday.DeviceArray) and np.asarray(y).tolist() == [0, -1, -2]
    results = session.run(None, {"x": y}, into={"y": z})
    assert results[0] is z and np.asarray(z).tolist() == [0, -1, -2]
    np.testing.assert_allclose(results[1], np.exp([0, 1, 2]), 1e-6)
    with pytest.raises(benday.InputError, match=r"but its buffer is float32\[3\]"):
        session.run(None, {"x": floats(1)}, into={"y": z})


def test_sizes_are_read_from_a_feed_on_the_device():
    sizes = opened("g (int64[2] a) => (int64[2] b) { b = Abs(a) }")
    session = opened("g (float[1] x, int64[2] s) => (float[a, b] y) { y = Expand(x, s) }")
    for shape in (2, 3), (4, 5), (0, 2):
        (given,) = sizes.run(None, {"a": shape}, on_device=True)
        (y,) = session.run(None, {"x": floats(7), "s": given}, on_device=True)
        np.testing.assert_array_equal(y, np.full(shape, 7, np.float32), strict=True)


@both_ways
def test_a_state_is_appended_to_copied_truncated_and_rolled_back(options):
    text = """g (float[2, n, 3] x, int64 i, float[2, p, 3] past, float[3] before)
        => (float[1, 1, 1] y, float[2, t, 3] present, float[3] after) {
        present = Concat <axis = 1> (past, x)  y = ReduceSum(present)
        one = Gather(x, i)  top = ReduceMax <keepdims = 0> (one)  after = Add(before, top) }"""
    session, rows = opened(text, options), RANDOM.integers(0, 99, (2, 8, 3)).astype(np.float32)
    state = session.new_state(7, {"past": "present", "before": "after"})

    def append(state, start, stop, i=0):
        feeds = {"x": rows[:, start:stop].copy(), "i": np.array(i)}
        assert session.run(None, feeds, state=state)[0] == rows[:, :stop].sum()

    for start, stop in (0, 2), (2, 3), (3, 4), (4, 5):
        append(state, start, stop)
    assert state._rerun and {type(x) for x in state._values.values()} == {benday.DeviceArray}
    twin = state.copy()
    with pytest.raises(benday.InputError, match="index 2"):
        append(state, 0, 1, i=2)
    with pytest.raises(benday.InputError, match="capacity"):
        append(state, 5, 8)
    append(state, 5, 7)
    np.testing.assert_array_equal(state.arrays()["past"], rows[:, :7])
    np.testing.assert_array_equal(twin.arrays()["past"], rows[:, :5])
    assert twin.arrays()["before"][0] == rows[0, :2].max() + rows[0, 2:5].max(1).sum()

    state = session.new_state(7, {"past": "present"})
    for start, stop in (0, 4), (2, 3):
        state.truncate(start)
        feeds = {"x": rows[:, start:stop], "i": 0, "before": floats(0, 0, 0)}
        assert session.run(["y"], feeds, state=state)[0] == rows[:, :stop].sum()


def test_a_generator_gives_the_models_tokens(tmp_path):
    write_folder(tmp_path)
    generator = benday.TextGenerator(tmp_path, device=DEVICE)
    assert list(generator.tokens([5, 6, 7], 4, stop_tokens=[])) == greedy([5, 6, 7], 4)


def test_a_checkpoint_moves_between_devices_in_the_middle_of_an_accumulation(tmp_path):
    path, devices = tmp_path / "run.safetensors", ["cpu", DEVICE, "cpu"]
    expected = trainer("cpu", accumulate=2)
    for position, session in enumerate(trainer(x, accumulate=2) for x in devices):
        if position:
            session.load_checkpoint(path)
        for _ in range(3):
            assert session.step(BATCH) == pytest.approx(expected.step(BATCH), rel=1e-5)
        session.save_checkpoint(path)
    np.testing.assert_allclose(session.weights()["table"], expected.weights()["table"], atol=1e-5)


def test_a_training_step_takes_feeds_that_are_on_the_device():
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE[0], "w"))
    batch = {"x": TABLE[:5], "labels": BATCH["labels"]}
    copies = opened("""g (float[5, 4] x, int64[5] labels) => (float[5, 4] a, int64[5] b) {
        a = Identity(x)  b = Identity(labels) }""").run(None, batch, on_device=True)
    ours, expected = (
        benday.TrainingSession(model, benday.CrossEntropy("y", "labels"), benday.SGD(1), device=x)
        for x in (DEVICE, "cpu")
    )
    for _ in range(2):
        assert ours.step(dict(zip(batch, copies))) == pytest.approx(expected.step(batch), rel=1e-5)


def test_ctrl_c_at_any_launch_leaves_a_whole_step_or_none(monkeypatch):
    """A first run goes launch by launch, and here all do."""
    session, launch, countdown = trainer(DEVICE), execution.Execution._launch, []

    def interrupted(self, run):
        if countdown and countdown.pop():
            os.kill(os.getpid(), signal.SIGINT)
        launch(self, run)

    expected, outcomes = trainer("cpu"), set()
    session.step(BATCH)
    monkeypatch.setattr(execution.Execution, "_launch", interrupted)
    monkeypatch.setattr("benday.cuda.linking.LinkedCode.graph", lambda *_: None)
    monkeypatch.setattr("benday.cuda.linking.LinkedCode.has_reached", lambda *_: False)
    for launches in range(len(session.program._executable.code.instructions)):
        countdown[:], before = [True, *[False] * launches], session.steps
        with pytest.raises(KeyboardInterrupt):
            session.step(BATCH)
        outcomes.add(session.steps - before)
        while expected.steps < session.steps:
            expected.step(BATCH)
        np.testing.assert_allclose(*(x.weights()["table"] for x in (session, expected)), atol=1e-5)
    assert outcomes == {0, 1}


def test_poison_shows_a_kernel_that_writes_past_its_buffer(monkeypatch):
    generate = kernels.generate

    def shifted(*arguments, **named):
        kernel = generate(*arguments, **named)
        (launch,) = kernel.launches
        pointers = [(root, offset + 16) for root, offset in launch.pointers]
        return kernel._replace(launches=[launch._replace(pointers=pointers)])

    monkeypatch.setattr(kernels, "generate", shifted)
    with pytest.raises(AssertionError, match="guard zone after output 0"):
        opened("g (float[8] x) => (float[8] y) { y = Abs(x) }").run(None, {"x": [0.0] * 8})


def test_only_a_gpus_kernels_have_ptx():
    text = "g (float[8] x) => (float[8] y) { y = Abs(x) }"
    (kernel,) = opened(text).compile().kernels
    assert ".target sm_80" in kernel.ptx("sm_80")
    with pytest.raises(benday.InputError, match="no architecture 'sm_70'"):
        kernel.ptx("sm_70")
    with pytest.raises(benday.InputError, match="cuda-emulator"):
        benday.InferenceSession(parse(text)).compile().kernels[0].ptx("sm_80")


def test_check_lists_what_runs_on_the_host(tmp_path):
    def on_host(text, *arguments):
        onnx.save(parse(text), path := tmp_path / "model.onnx")
        found = benday_command("check", path, "--device", DEVICE, "--json", *arguments).json
        return [(x["name"], x["operator"]) for x in found["on_host"]]

    assert ("distinct", "Unique") in on_host(CUT, "--shape", "n=4")
    assert {("repeat", "Loop"), ("choose", "If")} <= set(on_host(GROWING, "--shape", "k=2"))
    save_network(path := tmp_path / "network.onnx")
    assert "Nothing runs on the host" in benday_command("check", path, "--device", DEVICE).out


def test_the_commands_take_a_device(tmp_path):
    path = save_model(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    np.save(tmp_path / "x.npy", floats(1, 2))
    given = path, "--input", f"x={tmp_path / 'x.npy'}", "--device"
    assert benday_command("run", *given, DEVICE, "--output", tmp_path / "y.npy").status == 0
    assert np.load(tmp_path / "y.npy").tolist() == [-1, -2]
    assert benday_command("bench", *given, DEVICE, "--seconds", 0, "--no-peer").status == 0
    write_folder(folder := tmp_path / "text")
    for command in ("run", *given), ("generate", folder, "Hi", "--device"):
        assert "no device named 'gpu'" in benday_command(*command, "gpu").err


def test_a_variable_that_is_not_aligned_like_a_replicas_share(monkeypatch):
    plain = trainer("cpu")
    for _ in range(3):
        plain.step(BATCH)
    expected = plain.weights()["table"]
    storage = SessionMemory.storage

    def askew(memory, name):
        found = storage(memory, name)
        if name == "table" and found.block.address % 16 == 0:
            block = memory.backend.allocate(found.block.size + 4).part(4, found.block.size)
            memory.backend.copy([(block, found.block)])
            memory.adopt(name, found._replace(block=block))
        return storage(memory, name)

    monkeypatch.setattr(SessionMemory, "storage", askew)
    session = trainer(DEVICE)
    for _ in range(3):
        session.step(BATCH)
    np.testing.assert_allclose(session.weights()["table"], expected, atol=1e-5)

"""What holds for every session: threads, fork, pickling, Ctrl-C and bounded memory."""

import gc
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import benday
from benday import ops
from benday.machine import machine_memory, usable_cpus
from benday.runtime.program_cache import KEPT_KEYS, KEPT_SPECIALIZATIONS
from onnx_text import floats, parse, run, session_of

X = np.random.default_rng(0).standard_normal((200, 256), np.float32)


def layer(cut=False):
    last = "at = NonZero(s) rows = Transpose(at) y = GatherND(s, rows)" if cut else "y = Neg(s)"
    model = parse(f"g (float[N, 256] x) => (float y) {{ t = MatMul(x, w) s = Softmax(t) {last} }}")
    weight = np.random.default_rng(1).standard_normal((256, 256), np.float32) / 16
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def bits(session, rows=200):
    return session.run(None, {"x": X[:rows]})[0].tobytes()


def counter(depth=1):
    ir = benday.Ir()
    total, x = ir.main.variable("total", np.float32(0)), ir.main.input("x", "float32", ["n"])
    x = ops.slice(x, [0], [(x.shape[0] + 1) // 2])
    for _ in range(depth):
        x = x + 1
    ir.main.outputs = [ops.add(total, ops.reduce_sum(x), inplace=True).named("y")]
    return ir


def test_results_do_not_depend_on_threads_or_on_which_shape_came_first():
    sessions = [
        benday.InferenceSession(layer(), threads=n, options=benday.Options(cache=False))
        for n in (1, 2, 5)
    ]
    bits(sessions[1], rows=1)
    assert len({bits(session) for session in sessions for _ in range(3)}) == 1


@pytest.mark.parametrize("cut", [False, True])
def test_many_threads_share_a_session_and_compile_once(cut):
    session, peer = (benday.InferenceSession(layer(cut), threads=2) for _ in range(2))
    lengths = [*range(2, 200, 9)] * 3
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda rows: bits(session, rows), lengths))
    assert results == [bits(peer, rows) for rows in lengths]
    assert session.compilations == peer.compilations


def test_each_thread_has_its_own_latest_program():
    session = benday.InferenceSession(layer())
    mine = session.compile({"x": (2, 256)})
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(session.compile, {"x": (2, 256)}, ["t"]).result()
    assert session.program is mine is not other


def test_writes_to_variables_from_many_threads_all_count():
    session = benday.InferenceSession(counter())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run(session, x=[0, 9]), range(200)))
    assert session.variables()["total"] == 200


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles_while_its_parent_held_the_lock():
    session = benday.InferenceSession(layer(), threads=2)
    expected, held, done = bits(session), threading.Event(), threading.Event()

    def hold():
        with session._program_cache.lock:
            held.set()
            done.wait()

    def child():
        sys.exit(bits(session) != expected or session.run(["t"], {"x": X})[0].shape != X.shape)

    threading.Thread(target=hold).start()
    held.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    done.set()
    process.join(60)
    assert process.exitcode == 0


def test_pickled_sessions_work_in_another_process(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(layer(cut=True).SerializeToString())
    of_file, of_ir = benday.InferenceSession(path), benday.InferenceSession(counter(depth=400))
    expected = bits(of_file)
    of_ir.set_variables({"total": 5})
    path.unlink()
    script = (
        "import pickle, sys; a, b, x = pickle.load(sys.stdin.buffer);"
        "pickle.dump((a.run(None, {'x': x}), b.run(None, {'x': [1, 2, 3]})), sys.stdout.buffer)"
    )
    given = pickle.dumps((of_file, of_ir, X))
    child = subprocess.run([sys.executable, "-c", script], input=given, stdout=subprocess.PIPE)
    (y,), (total,) = pickle.loads(child.stdout)
    assert (y.tobytes(), total) == (expected, 5 + 401 + 402)


@pytest.mark.parametrize("extra", ["t = Identity(p)", "at = NonZero(p) t = Cast <to = 1> (at)"])
def test_ctrl_c_stops_an_endless_loop_and_the_session_goes_on(extra):
    session = session_of(f"""
    g (int64 n, float[1] x) => (float[1] y) {{
      y = Loop(n, , x) <body = b (int64 i, bool c, float[1] p) => (bool c, float[1] q) {{
        {extra} s = ReduceMin <keepdims = 0> (t) q = Max(p, s)
      }}>
    }}""")
    assert run(session, n=2, x=[3]) == [[3]]
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        session.run(None, {"n": 2**62, "x": [3]})
    assert run(session, n=2, x=[4]) == [[4]]


def one_long_kernel(x):
    return ops.reduce_sum(ops.sin(ops.unsqueeze(x, 1) * x), 1)


def one_long_product(x):
    return ops.broadcast(x, (2048, x.size)) @ ops.broadcast(ops.unsqueeze(x, 1), (x.size, 2048))


@pytest.mark.parametrize(
    ("work", "size"), [(one_long_kernel, 1 << 20), (one_long_product, 1 << 17)]
)
def test_ctrl_c_stops_a_long_kernel_within_two_seconds_of_processor_time(work, size):
    ir = benday.Ir()
    ir.main.outputs = [work(ir.main.input("x", "float32", ["n"]))]
    session = benday.InferenceSession(ir, threads=2)
    before = run(session, x=X[0])
    handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    start = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.2)
            session.run(None, {"x": np.ones(size, np.float32)})
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    assert time.process_time() - start < 0.2 + 2
    assert run(session, x=X[0]) == before


def test_the_workers_of_an_idle_session_sleep():
    session = benday.InferenceSession(layer(), threads=3)
    expected = bits(session)
    workers = [each for each in threading.enumerate() if each.name.startswith("benday-")]
    assert len(workers) >= 2
    clocks = [time.pthread_getcpuclockid(worker.ident) for worker in workers]

    def asleep():
        before = list(map(time.clock_gettime_ns, clocks))
        time.sleep(0.2)
        return list(map(time.clock_gettime_ns, clocks)) == before

    assert any(asleep() for _ in range(50))
    assert bits(session) == expected


def test_a_run_makes_all_writes_whatever_it_fetches():
    session = benday.InferenceSession(counter())
    session.run(["x"], {"x": [4, 9]})
    assert session.variables()["total"] == 5


def test_a_bad_index_is_named_and_the_next_call_works():
    session = session_of("""
    g (int64[N] i) => (float[N] y) <float[4] w = {0, 1, 2, 3}> { [pick] y = Gather(w, i) }""")
    for indices, culprit in [([1, 4], 4), ([-5], -5)]:
        assert run(session, i=[-4, -1]) == [[0, 3]]
        with pytest.raises(benday.InputError, match=rf"'pick'.*index {culprit} .*\[-4, 3\]"):
            session.run(None, {"i": indices})


def test_a_tensor_larger_than_the_machine_is_refused():
    session = session_of("g (int64[2] s) => (float[A, B] y) { y = ConstantOfShape(s) }")
    for side in (2**22, 2**40):
        with pytest.raises(benday.Error, match=r"memory|large"):
            session.run(None, {"s": [side, side]})
    assert run(session, s=[1, 2]) == [[[0, 0]]]


@pytest.mark.filterwarnings("ignore:the model has been compiled")
def test_a_session_keeps_a_bounded_number_of_programs():
    session = session_of("g (float[1] x, float[1] s) => (float[M] y) { y = Resize(x, , s) }")
    programs = weakref.WeakSet()
    for count in range(1, KEPT_SPECIALIZATIONS + 5):
        assert run(session, x=[1], s=[count]) == [[1] * count]
        programs.add(session.program)
    gc.collect()
    assert len(programs) == KEPT_SPECIALIZATIONS
    for count in range(1, KEPT_KEYS + 5):
        session.run(["x"] * count, {"x": [1]})
        programs.add(session.program)
    gc.collect()
    assert len(programs) == KEPT_KEYS


@pytest.mark.parametrize("cut", [False, True])
def test_a_dropped_session_frees_its_weights_without_the_collector(cut):
    gc.disable()
    try:
        session = benday.InferenceSession(layer(cut))
        bits(session)
        store = weakref.ref(session._program_cache.memory)
        del session
        assert store() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_default_threads_follow_a_container_s_quota(tmp_path, files, limited):
    unlimited = usable_cpus(tmp_path)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path) == (1 if limited else unlimited)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/slurm/job:1/task", {"slurm/job:1/cpu.max": "1 2", "slurm/memory.max": "4096"}),
        (
            "4:memory:/a/b\n2:cpu,cpuacct:/c\n0::/",
            {
                "memory/a/b/memory.limit_in_bytes": "8192",
                "memory/a/memory.limit_in_bytes": "4096",
                "memory/other/memory.limit_in_bytes": "1",
                "cpu/c/cpu.cfs_quota_us": "1",
                "cpu/c/cpu.cfs_period_us": "2",
            },
        ),
    ],
)
def test_the_limits_of_a_nested_control_group_and_its_ancestors_count(tmp_path, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(tmp_path, tmp_path / "membership") == 1
    assert machine_memory(tmp_path, tmp_path / "membership") == 4096


def test_compiling_leaves_the_collector_as_it_was(monkeypatch):
    # Other threads would see a change even if it were undone afterwards.
    for name in ("set_threshold", "disable", "freeze"):
        monkeypatch.delattr(gc, name)
    before = gc.get_threshold()
    session = session_of("g (float[n] x, float[m] y) => (float[n] z) { z = Add(x, y) }")
    with pytest.raises(benday.InputError):
        session.run(None, {"x": floats(1, 2), "y": floats(1, 2, 3)})
    assert gc.get_threshold() == before
    session.run(None, {"x": floats(1, 2), "y": floats(1, 2)})
    assert gc.get_threshold() == before


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_frees_dead_graphs_unless_the_collector_is_off(is_enabled):
    def compiled(size):
        ir = benday.Ir()
        constant = ir.main.constant(np.arange(size, dtype=np.float32))
        ir.main.outputs = [ir.main.input("x", "float32", [size]) + constant]
        benday.InferenceSession(ir).compile()
        return weakref.ref(constant.data.read())

    before = gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        weight = compiled(1 << 20)
        gc.enable() if is_enabled else gc.disable()
        compiled(1)
        assert (weight() is None) == is_enabled
    finally:
        gc.enable()
        gc.set_threshold(*before)


def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
import threading, numpy as np, benday
def work():
    threading.main_thread().join()
    ir = benday.Ir()
    ir.main.outputs = [ir.main.input("x", "float32", [1, 2048]) @ np.ones((2048, 2048), "float32")]
    print(benday.InferenceSession(ir, threads=2).run(None, {"x": np.ones((1, 2048), "f")})[0].max())
threading.Thread(target=work).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2048.0\n"

"""What a runtime costs beside its kernels: start-up, calls, compilation, threads and leaks."""

import compileall
import functools
import gc
import itertools
import statistics
import tempfile
import time

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

import benday
from benchmarks import engines, models
from benchmarks.engines import ORACLE, bind, check_outputs, open_engines
from benchmarks.probes import first_result, first_step, in_new_process
from benchmarks.rows import amount, cost, row
from benchmarks.timing import seconds_of, take_turns

UNCACHED = benday.Options(cache=False)


@row("start-up-training", first_step, "train-bert", "PyTorch", full=1)
@row("start-up-piper", first_result, "piper", ORACLE, empty=4, full=0.8)
@row("start-up", first_result, "minilm", ORACLE, empty=3, full=1.5, memory=1.5)
def start_up(name, settings, job, model, peer, *, empty=None, full=None, memory=None):
    """From a new process to the job's end. The keywords are the targets, as ratios to the peer."""
    models.path(model)
    # An installed package has its bytecode, as the peer has. A checkout may not.
    compileall.compile_dir(benday.__path__[0], quiet=1)
    runs = {"empty": [], "full": [], peer: []}
    for _ in range(1 if settings.quick else 3):
        with tempfile.TemporaryDirectory() as cache:
            for case, samples in runs.items():
                arguments = peer if case == peer else "Benday", settings.threads, model
                samples.append(in_new_process(job, *arguments, BENDAY_CACHE_DIR=cache))
    for _, _, result in runs["empty"] + runs["full"]:
        np.testing.assert_allclose(result, runs[peer][0][2], rtol=1e-3, atol=1e-4)

    def medians(case, field):
        samples = {"Benday": runs[case], peer: runs[peer]}
        return {key: statistics.median(run[field] for run in samples[key]) for key in samples}

    yield cost(f"{name} time, empty cache", "s", medians("empty", 0), at_most=empty)
    yield cost(f"{name} time, full cache", "s", medians("full", 0), at_most=full)
    yield cost(f"{name} peak memory, empty cache", "MiB", medians("empty", 1))
    yield cost(f"{name} peak memory, full cache", "MiB", medians("full", 1), at_most=memory)


@row("one-op-call")
def one_op_call(name, settings, repeats=200):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> relu (float[4] x) => (float[4] y) { y = Relu(x) }'
    )
    feeds = {"x": np.array([1, -2, 3, -4], np.float32)}
    _, runners = open_engines(model.SerializeToString(), settings.threads, openvino=False)
    check_outputs(runners, feeds)

    def repeat(call):
        for _ in range(repeats):
            call()

    calls = {key: functools.partial(repeat, call) for key, call in bind(runners, feeds).items()}
    seconds = take_turns(calls, settings)
    times = {engine: 1e6 * total / repeats for engine, total in seconds.items()}
    yield cost(name, "us", times, at_most=1.5)


def deep_network(nodes, width=16, seed=0):
    """A residual network of so many nodes, its feeds, and NumPy's result."""
    random = np.random.default_rng(seed)
    state = start = random.standard_normal((4, width), np.float32)
    steps, weights = [], []
    for layer in range(nodes // 4):
        matrix = 0.01 * random.standard_normal((width, width), np.float32)
        bias = 0.01 * random.standard_normal(width, np.float32)
        state = state + np.tanh(state @ matrix + bias)
        weights += [
            numpy_helper.from_array(matrix, f"matrix{layer}"),
            numpy_helper.from_array(bias, f"bias{layer}"),
        ]
        steps += [
            helper.make_node("MatMul", [f"state{layer}", f"matrix{layer}"], [f"product{layer}"]),
            helper.make_node("Add", [f"product{layer}", f"bias{layer}"], [f"sum{layer}"]),
            helper.make_node("Tanh", [f"sum{layer}"], [f"change{layer}"]),
            helper.make_node("Add", [f"state{layer}", f"change{layer}"], [f"state{layer + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"state{layer}", onnx.TensorProto.FLOAT, ["batch", width])
        for layer in (0, nodes // 4)
    )
    graph = helper.make_graph(steps, "deep", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    return model.SerializeToString(), {"state0": start}, state


def compile_and_check(model, feeds, expected, threads):
    session = benday.InferenceSession(model, threads=threads, options=UNCACHED)
    (actual,) = session.run(None, feeds)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * abs(expected).max())


@row("compile-scaling")
def compile_scaling(name, settings):
    seconds = {}
    # The smallest pays for imports, which would flatter the ratio.
    for nodes in (20, 2_000, 20_000):
        job = functools.partial(compile_and_check, *deep_network(nodes), settings.threads)
        seconds[nodes] = seconds_of(job)
    times = {f"{nodes:,} nodes": seconds[nodes] for nodes in (20_000, 2_000)}
    yield cost(name, "s", times, at_most=15)


@row("oversubscribed")
def oversubscribed(name, settings):
    feeds = models.feeds("minilm", length=128)
    runners = {
        f"{threads} threads": functools.partial(
            engines.benday_session(models.path("minilm"), threads).run, None
        )
        for threads in (4 * settings.threads, settings.threads)
    }
    np.testing.assert_array_equal(*(run(feeds) for run in runners.values()))
    seconds = take_turns(bind(runners, feeds), settings)
    yield cost(name, "ms", {label: 1e3 * time for label, time in seconds.items()}, at_most=2)


@row("idle")
def idle(name, settings, seconds=2):
    session = engines.benday_session(models.path("minilm"), settings.threads)
    for _ in range(3):
        session.run(None, models.feeds("minilm", length=128))
    start = time.process_time()
    time.sleep(seconds)
    yield amount(f"{name} session", "% of a core", 100 * (time.process_time() - start) / seconds, 2)


def resident_growth(name, warm_up, jobs):
    """Resident memory after all the jobs, against that after the warm-up."""
    resident = []
    for stage in (warm_up, jobs):
        for job in stage:
            job()
        gc.collect()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    return cost(name, "MiB", {"after": resident[1], "before": resident[0]}, at_most=1.05)


@row("resident-300-shapes")
def many_shapes(name, settings):
    session = engines.benday_session(models.path("minilm"), settings.threads)

    def job(batch, length):
        return lambda: session.run(None, models.feeds("minilm", batch, length))

    shapes = np.random.default_rng(0).permutation(
        list(itertools.product(range(1, 5), range(2, 77)))
    )
    warm_up = [job(1, 9), job(2, 30), job(4, 77)]
    yield resident_growth(name, warm_up, [job(*shape) for shape in shapes])


@row("resident-200-sessions")
def many_sessions(name, settings):
    # Widths differ, so that each session has machine code of its own to give back.
    def job(index):
        return lambda: compile_and_check(*deep_network(8, 100 + index), settings.threads)

    warm_up = [job(index) for index in range(200, 220)]
    yield resident_growth(name, warm_up, [job(index) for index in range(200)])

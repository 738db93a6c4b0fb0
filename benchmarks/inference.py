"""Real models beside ONNX Runtime and OpenVINO."""

import collections
import functools
import math
import time

import numpy as np
import onnx

from benchmarks import engines, models
from benchmarks.engines import ORACLE, bind, check_outputs, open_engines
from benchmarks.rows import amount, cost, row, speedup
from benchmarks.timing import PAUSE, take_turns

MIB = 2**20


@row("nhwc", "nhwc")
@row("ocr-detector", "ocr-detector")
@row("silero-vad", "silero-vad")
@row("whisper-encoder", "whisper-encoder")
@row("dinov2-small", "dinov2")
@row("vit-base", "vit")
@row("mobilenet-v2", "mobilenet")
@row("resnet18", "resnet18")
@row("distilgpt2-1x64", "distilgpt2", length=64)
@row("resnet50", "resnet50", arena_limit=12)
@row("minilm-8x256", "minilm", batch=8, length=256)
@row("minilm-1x128", "minilm", length=128, arena_limit=3)
@row("minilm-1x16", "minilm", length=16)
def float_model(name, settings, model, arena_limit=None, **shape):
    feeds = models.feeds(model, **shape)
    session, runners = open_engines(models.path(model), settings.threads)
    check_outputs(runners, feeds)
    seconds = take_turns(bind(runners, feeds), settings)
    flops = sum(kernel.flops for kernel in session.program.kernels)
    yield speedup(name, seconds, at_least=1.0, flops=flops)

    if arena_limit is not None:
        memory = session.program.memory
        sizes = {"Benday": memory.arena_bytes / MIB, "lower bound": memory.lower_bound_bytes / MIB}
        yield amount(f"{name} arena", "MiB", sizes["Benday"], at_most=arena_limit)
        yield cost(f"{name} arena over its bound", "MiB", sizes, at_most=1.05)


@row("minilm-unseen-shapes")
def unseen_shapes(name, settings):
    warm_up = [(1, 12), (2, 40), (3, 101)]
    shapes = [(batch, length) for batch in (1, 2, 3, 4) for length in range(4, 129)]
    shapes = np.random.default_rng(0).permutation([s for s in shapes if s not in warm_up])[:60]
    session, runners = open_engines(models.path("minilm"), settings.threads, openvino=False)
    for shape in warm_up:
        check_outputs(runners, models.feeds("minilm", *shape))
    compiled = session.compilations

    # Each shape runs once, so outputs are kept and checked afterwards.
    totals, outputs = dict.fromkeys(runners, 0.0), {engine: [] for engine in runners}
    for group in np.split(shapes, 6):
        feeds = [models.feeds("minilm", *shape) for shape in group]
        for engine, run in runners.items():
            time.sleep(PAUSE)
            start = time.perf_counter()
            outputs[engine] += [run(feed)[0] for feed in feeds]
            totals[engine] += (time.perf_counter() - start) * 1e3
    for actual, expected in zip(*outputs.values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    yield cost(f"{name} total of 60", "ms", totals, at_most=1.1)
    yield amount(f"{name} compilations", "", session.compilations - compiled, at_most=0)


@row("minilm-quantized-1x128")
def quantized(name, settings):
    feeds = models.feeds("minilm-quantized", length=128)
    _, runners = open_engines(models.path("minilm-quantized"), settings.threads, openvino=False)
    # A last-bit difference can move an activation to the next integer, so engines cannot agree
    # closely. They must be nearer to each other than quantization leaves them to the float model.
    (exact,) = engines.onnxruntime_session(models.path("minilm"), 1).run(None, feeds)
    ours, theirs = (run(feeds)[0] for run in runners.values())
    np.testing.assert_array_less(np.linalg.norm(ours - theirs), np.linalg.norm(theirs - exact))
    yield speedup(name, take_turns(bind(runners, feeds), settings), at_least=1.0)


def rounding_error(name, settings, runners, model, at_most, **shape):
    """The distance from the float32 model's outputs: Benday's, over the less accurate peer's."""
    floats = engines.onnxruntime_session(models.path(model), settings.threads)
    squares, whole = dict.fromkeys(runners, 0.0), 0.0
    for seed in range(8 if settings.quick else 48):
        feeds = models.feeds(model, seed=seed, **shape)
        exact = floats.run(None, feeds)[0].astype(np.float64)
        whole += np.square(exact).sum()
        for engine, run in runners.items():
            squares[engine] += np.square(run(feeds)[0] - exact).sum()
    worst = max(squares.keys() - {"Benday"}, key=squares.get)
    errors = {engine: math.sqrt(squares[engine] / whole) for engine in ("Benday", worst)}
    return cost(f"{name} error", "of the norm", errors, at_most)


@row("qdq-vit-base", "vit")
@row("qdq-mobilenet-v2", "mobilenet")
@row("qdq-resnet50", "resnet50")
def qdq(name, settings, model):
    _, runners = open_engines(models.path(f"{model}-qdq"), settings.threads)
    yield rounding_error(name, settings, runners, model, at_most=1.25)
    seconds = take_turns(bind(runners, models.feeds(model)), settings)
    yield speedup(name, seconds, at_least=1.0 if engines.has_vnni() else 0.9)


@row("bfloat16-distilgpt2-1x64", "distilgpt2", length=64)
@row("bfloat16-vit-base", "vit")
@row("bfloat16-resnet50", "resnet50")
@row("bfloat16-minilm-1x128", "minilm", length=128)
def bfloat16(name, settings, model, **shape):
    file = models.path(model)
    session = engines.benday_session(file, settings.threads, precision="bfloat16")
    runners = {
        "Benday": functools.partial(session.run, None),
        "OpenVINO": engines.openvino_runner(file, settings.threads, float32=False),
    }
    at_most, at_least = (1.25, 1.0) if engines.bfloat16_has_targets() else (None, None)
    yield rounding_error(name, settings, runners, model, at_most, **shape)
    yield speedup(name, take_turns(bind(runners, models.feeds(model, **shape)), settings), at_least)


@row("piper")
def piper(name, settings):
    session, runners = open_engines(models.path("piper"), settings.threads, openvino=False)
    for length in (21, 35, 50):
        check_outputs(runners, models.feeds("piper", length=length))
    compiled = session.compilations
    for length in (28, 43, 77, 64):
        feeds = models.feeds("piper", length=length)
        check_outputs(runners, feeds)
    yield speedup(name, take_turns(bind(runners, feeds), settings), at_least=1.0)
    yield amount(f"{name} compilations, new lengths", "", session.compilations - compiled, 0)
    yield host_share(name, session, feeds)


@row("kokoro")
def kokoro(name, settings):
    file, feeds = models.path("kokoro"), models.feeds("kokoro", length=16)
    session, runners = open_engines(file, settings.threads, openvino=False)
    model, names = onnx.load(file), [*models.KOKORO_STABLE, models.KOKORO_SOURCE]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    oracle = engines.onnxruntime_session(model.SerializeToString(), settings.threads)
    *theirs, source = oracle.run(["waveform", *names], feeds)
    for node in model.graph.node:
        node.input[:] = ["source" if x == models.KOKORO_SOURCE else x for x in node.input]
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("source", onnx.TensorProto.FLOAT, source.shape)
    )
    fed = engines.benday_session(model, settings.threads)
    ours = fed.run(["waveform"], {**feeds, "source": source})
    ours += session.run(models.KOKORO_STABLE, feeds)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * abs(expected).max())
    np.testing.assert_equal(session.run(None, feeds)[0].shape, theirs[0].shape)
    yield speedup(name, take_turns(bind(runners, feeds), settings, rounds=3), at_least=0.8)
    yield host_share(name, session, feeds)


def host_share(name, session, feeds):
    timings = session.profile(feeds, runs=1)
    seconds = collections.Counter()
    for timing in timings:
        if timing.kernel.kind == "host":
            seconds[timing.kernel.ops] += timing.seconds
    share = max(seconds.values(), default=0) / sum(timing.seconds for timing in timings)
    return amount(f"{name} costliest host operator", "% of the time", 100 * share, at_most=2)


@row("distilgpt2-decoding")
def decoding(name, settings, count=64):
    prompt = models.feeds("distilgpt2-cache", length=8)
    session, runners = open_engines(
        models.path("distilgpt2-cache"), settings.threads, openvino=False
    )

    def generate(run):
        return list(models.decode(run, prompt, count))

    steps = [
        (token, session.compilations) for token in models.decode(runners["Benday"], prompt, count)
    ]
    tokens, compilations = zip(*steps)
    np.testing.assert_equal(list(tokens), generate(runners[ORACLE]))
    calls = {engine: functools.partial(generate, run) for engine, run in runners.items()}
    seconds = take_turns(calls, settings, rounds=3)
    per_token = {engine: total / count for engine, total in seconds.items()}
    yield speedup(f"{name} per token", per_token, at_least=1.0)
    yield amount(f"{name} compilations after 3", "", compilations[-1] - compilations[2], at_most=0)

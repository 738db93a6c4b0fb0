"""Training steps beside PyTorch, eager and compiled, with fused AdamW or plain SGD."""

import functools
import itertools

import numpy as np

from benchmarks import models, trainers
from benchmarks.engines import bfloat16_has_targets
from benchmarks.probes import in_new_process, three_steps
from benchmarks.rows import Figure, amount, cost, row, speedup
from benchmarks.timing import take_turns


def step_seconds(model, settings, shape, bfloat16=False):
    feeds = models.feeds(model, **shape)
    engines = ["Benday", "PyTorch"] + ([] if settings.quick else ["torch.compile"])
    steps = {x: trainers.open_trainer(x, model, feeds, settings.threads, bfloat16) for x in engines}
    losses = {engine: [step() for _ in range(3)] for engine, step in steps.items()}
    # bfloat16 keeps eight bits, and the engines round in different places.
    trainers.check_losses(losses, tolerance=1e-2 if bfloat16 else 1e-3)
    return take_turns(steps, settings)


@row("train-vit", batch=16)
@row("train-bert", batch=8, length=64)
@row("train-cnn", batch=32)
@row("train-mlp", batch=128)
def step(name, settings, **shape):
    yield speedup(name, step_seconds(name, settings, shape), at_least=1.1)


@row("bfloat16-train-bert", "train-bert", batch=8, length=64)
def bfloat16_step(name, settings, model, **shape):
    seconds = step_seconds(model, settings, shape, bfloat16=True)
    yield speedup(name, seconds, at_least=1.5 if bfloat16_has_targets() else None)


@row("train-cell", "train-cell", 200)
@row("train-bidirectional", "train-bidirectional", 200)
@row("train-gru", "train-gru", 200)
@row("train-lstm-1000", "train-lstm", 1000)
@row("train-lstm-200", "train-lstm", 200)
def recurrent_step(name, settings, model, length):
    """`torch.compile` leaves recurrent layers as they are, and would unroll the cell."""
    feeds = models.feeds(model, batch=32, length=length)
    steps = {
        x: trainers.open_trainer(x, model, feeds, settings.threads) for x in ("Benday", "PyTorch")
    }
    trainers.check_losses({engine: [step() for _ in range(3)] for engine, step in steps.items()})
    yield speedup(name, take_turns(steps, settings), at_least=1.0)


@row("train-table")
def table_step(name, settings):
    """PyTorch has sparse gradients. Each step reads other rows, which no cache holds."""
    batches = [models.feeds(name, batch=256, length=20, seed=seed) for seed in range(200)]
    session = trainers.benday_session(name, settings.threads)
    engines = {"Benday": session.step, "PyTorch": trainers.torch_trainer(name, settings.threads)}
    trainers.check_losses({x: [step(batches[0]) for _ in range(3)] for x, step in engines.items()})
    steps = {x: map(step, itertools.cycle(batches)).__next__ for x, step in engines.items()}
    yield speedup(name, take_turns(steps, settings), at_least=1.5)
    yield amount(f"{name} arena", "MB", session.program.memory.arena_bytes / 1e6, at_most=4)


@row("train-peak-memory")
def peak_memory(name, settings):
    for model, shape, limit in [
        ("train-mlp", {"batch": 128}, None),
        ("train-cnn", {"batch": 32}, None),
        ("train-bert", {"batch": 8, "length": 64}, 600),
    ]:
        models.path(model)
        peaks, losses = {}, {}
        for engine in ("Benday", "PyTorch"):
            _, peaks[engine], losses[engine] = in_new_process(
                three_steps, engine, settings.threads, model, shape
            )
        trainers.check_losses(losses)
        yield Figure(f"{model} peak memory", "MiB", peaks, peaks["Benday"], at_most=limit)


@row("train-memory-limit")
def memory_limit(name, settings):
    feeds = models.feeds("train-bert", batch=8, length=256)
    free = trainers.benday_session("train-bert", settings.threads)
    arena = free.compile({key: feed.shape for key, feed in feeds.items()}).memory.arena_bytes
    limited = trainers.benday_session("train-bert", settings.threads, memory_limit=arena // 2)
    expected = free.gradients(feeds)
    for weight, gradient in limited.gradients(feeds).items():
        np.testing.assert_allclose(gradient, expected[weight], rtol=1e-4, atol=1e-7, err_msg=weight)

    sessions = {"limited": limited, "default": free}
    np.testing.assert_allclose(*([s.step(feeds), s.step(feeds)] for s in sessions.values()), 1e-4)
    sizes = {key: session.program.memory.arena_bytes / 2**20 for key, session in sessions.items()}
    yield cost(f"{name} arena", "MiB", sizes, at_most=0.5)
    steps = {key: functools.partial(session.step, feeds) for key, session in sessions.items()}
    seconds = take_turns(steps, settings, rounds=3)
    yield cost(f"{name} step", "s", seconds, at_most=1.4)

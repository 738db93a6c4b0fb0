"""Exported libraries in C programs, beside the Python sessions that they came from."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import c_program, engines, language_models, models
from benchmarks.c_program import CProgram, link
from benchmarks.probes import first_result, in_new_process
from benchmarks.rows import amount, cost, row
from benchmarks.timing import PAUSE, TURN, one_turn


@contextlib.contextmanager
def exported(session):
    import benday

    # Where the models are, which is on a disk, as a user's weights would be.
    with tempfile.TemporaryDirectory(dir=models.FOLDER) as folder:
        benday.export(session, folder)
        yield Path(folder)


def in_turns(name, turns, settings):
    """Each of `turns` gives some times in seconds."""
    samples = {engine: [] for engine in turns}
    for _ in range(2 if settings.quick else 7):
        for engine, turn in turns.items():
            time.sleep(PAUSE)
            samples[engine] += list(turn())
    medians = {engine: 1e3 * statistics.median(times) for engine, times in samples.items()}
    return cost(name, "ms", medians, at_most=1.1)


def require_same_bits(found, expected):
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]


@row("export-minilm", "minilm", [(1, 16), (1, 128), (8, 256)])
@row("export-resnet50", "resnet50", [(1, 0)])
def inference(name, settings, model, sizes):
    session = engines.benday_session(models.path(model), settings.threads)
    with exported(session) as folder, CProgram(folder, settings.threads) as program:
        size = (folder / "libmodel.a").stat().st_size / 1e6
        yield amount(f"{name} library", "MB", size, at_most=1)
        for batch, length in sizes:
            feeds = models.feeds(model, batch, length)
            require_same_bits(program.run(feeds), session.run(None, feeds))

            def in_python(feeds=feeds):
                return session.run(None, feeds)

            def in_c(feeds=feeds):
                program.call(c_program.RUN, feeds, repeats=2 + int(TURN / program.seconds[-1]))
                return program.seconds[1:]

            turns = {"C": in_c, "Python": lambda run=in_python: one_turn(run)}
            yield in_turns(f"{name} {batch}x{length}" if length else name, turns, settings)


@row("export-smollm2")
def generation(name, settings, prompt=tuple(range(1000, 1032)), count=129):
    session = engines.benday_session(
        language_models.folder("smollm2") / "model.onnx", settings.threads
    )

    def feeds_of(tokens, state):
        mask = np.ones((1, state.length + len(tokens)), np.int64)
        return {"input_ids": np.array([tokens]), "attention_mask": mask}

    def in_python():
        state, tokens, times = session.new_state(len(prompt) + count), [], []
        for _ in range(count):
            (logits,) = session.run(None, feeds_of(tokens[-1:] or prompt, state), state=state)
            tokens.append(int(logits[0, -1].argmax()))
            times.append(time.perf_counter())
        return tokens, (times[-1] - times[0]) / (count - 1)

    with exported(session) as folder:
        with CProgram(folder, settings.threads) as program:
            program.call(c_program.NEW_STATE, number=64)
            state = session.new_state(64)
            for tokens in (prompt, [7], [900]):
                feeds = feeds_of(tokens, state)
                found = program.call(c_program.RUN_STATE, feeds)
                require_same_bits(found, session.run(None, feeds, state=state))
        example = link(folder, models.REPOSITORY / "examples/generate.c")

        def in_c():
            arguments = [example, folder / "model.weights", *map(str, (count, *prompt))]
            said = subprocess.run(arguments, capture_output=True, check=True)
            return list(map(int, said.stdout.split())), float(said.stderr.split()[0]) / 1e3

        assert in_c()[0] == in_python()[0]
        turns = {"C": lambda: in_c()[1:], "Python": lambda: in_python()[1:]}
        yield in_turns(f"{name} token", turns, settings)


@row("export-start")
def start(name, settings):
    session = engines.benday_session(models.path("minilm"), settings.threads)
    session.run(None, feeds := models.feeds("minilm", length=16))
    needed = (session.program.memory.weight_bytes + session.program.memory.arena_bytes) / 2**20
    seconds, peaks = {"C": [], "ONNX Runtime": []}, []
    with exported(session) as folder:
        program = link(folder, Path(__file__).with_name("first_result.c"))
        arguments = [program, folder / "model.weights", settings.threads, *feeds["input_ids"][0]]
        for _ in range(2 if settings.quick else 7):
            began = time.monotonic()
            ended, peak, *found = map(float, subprocess.check_output(map(str, arguments)).split())
            theirs, _, expected = in_new_process(
                first_result, "ONNX Runtime", settings.threads, "minilm"
            )
            np.testing.assert_allclose(found, expected, 1e-3, 1e-4)
            seconds["C"].append(ended - began)
            seconds["ONNX Runtime"].append(theirs)
            peaks.append(peak / 1024)
    medians = {engine: 1e3 * statistics.median(times) for engine, times in seconds.items()}
    yield cost(name, "ms", medians, at_most=0.2)
    yield cost(f"{name} peak memory", "MiB", {"C": max(peaks), "weights and arena": needed}, 1.1)

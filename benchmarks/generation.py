"""Generating text with int4 models, beside onnxruntime-genai and, where installed, llama.cpp."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

import benday
from benchmarks import engines, language_models, models
from benchmarks.generators import ENGINES, GENAI
from benchmarks.rows import Figure, cost, row
from benchmarks.timing import PAUSE

PROMPTS = (16, 512, 2000)
DECODED = 64
LLAMA = "llama.cpp"


class Rates(NamedTuple):
    """In tokens a second."""

    prompt: float
    decoding: float


class Start(NamedTuple):
    seconds: float
    mebibytes: float
    tokens: list[int]


def prose(length):
    """The tokens of Python's own reference, by SmolLM2's tokenizer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(language_models.folder("smollm2") / "tokenizer.json"))
    text = " ".join(topics[name] for name in ("objects", "execmodel", "types"))
    return tokenizer.encode(" ".join(text.split())).ids[:length]


def prompt_for(model, length):
    if model in language_models.BUILT:
        return prose(length)
    vocabulary = language_models.SIZES[model].vocabulary
    return np.random.default_rng(0).integers(3, vocabulary, length).tolist()


def rates_of(engine, prompt):
    start = time.perf_counter()
    times = [time.perf_counter() for _ in engine.tokens(prompt, DECODED + 1)]
    return Rates(len(prompt) / (times[0] - start), DECODED / (times[-1] - times[0]))


def llama_rates(file, threads, length):
    def rate(prompt, decoded, depth):
        command = ["llama-bench", "-m", file, "-t", threads, "-r", 1, "-o", "json"]
        command += ["-p", prompt, "-n", decoded, "-d", depth]
        printed = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
        return json.loads(printed)[0]["avg_ts"]

    return Rates(rate(length, 0, 0), rate(0, DECODED, length))


def rates_in_turns(model, opened, length, settings):
    """The median rates of each engine, once Benday's tokens have proved right."""
    prompt = prompt_for(model, length)
    opened[GENAI].check(prompt, list(opened["Benday"].tokens(prompt, 16)))
    samples = {}
    for _ in range(1 if settings.quick else 5):
        for name, engine in opened.items():
            time.sleep(PAUSE)
            samples.setdefault(name, []).append(rates_of(engine, prompt))
        if shutil.which("llama-bench"):
            rates = llama_rates(language_models.gguf_file(model), settings.threads, length)
            samples.setdefault(LLAMA, []).append(rates)
    return {name: Rates(*map(statistics.median, zip(*each))) for name, each in samples.items()}


def has_vnni():
    return "vnni" in Path("/proc/cpuinfo").read_text()


@row("generate-wide", "wide", decoding=1.4, prompts=2)
@row("generate-smollm2", "smollm2", decoding=1.8, prompts=2.5 if has_vnni() else 2)
def speed(name, settings, model, **targets):
    folder, sizes = language_models.folder(model), language_models.SIZES[model]
    limit = benday.measure_limits(settings.threads).bandwidth
    opened = {label: engine(folder, settings.threads) for label, engine in ENGINES.items()}
    weights = opened["Benday"].weight_bytes()
    scores = {"decoding": [], "prompts": []}

    def over_genai(kind, title, values):
        scores[kind].append(values["Benday"] / values[GENAI])
        return Figure(f"{name}, {title}", "tokens/s", values, scores[kind][-1])

    for length in PROMPTS:
        rates = rates_in_turns(model, opened, length, settings)
        decoding = {label: each.decoding for label, each in rates.items()}
        yield over_genai("decoding", f"decoding after {length}", decoding)
        read = decoding["Benday"] * (weights + sizes.cache_bytes(length + DECODED / 2))
        bandwidths = {"Benday": read / 1e9, "the limit": limit / 1e9}
        yield cost(f"{name}, reading after {length}", "GB/s", bandwidths)
        if length > PROMPTS[0]:
            reading = {label: each.prompt for label, each in rates.items()}
            yield over_genai("prompts", f"prompt of {length}", reading)
    for kind, target in targets.items():
        mean = statistics.geometric_mean(scores[kind])
        yield Figure(f"{name}, mean of {kind}", "", {}, mean, at_least=target)


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def peer_logits(model, ids, threads):
    session = engines.onnxruntime_session(language_models.folder(model) / "model.onnx", threads)
    sizes = language_models.SIZES["smollm2"]
    empty = np.zeros((1, sizes.key_heads, 0, sizes.head_size), np.float32)
    feeds = {each.name: empty for each in session.get_inputs()}
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return session.run(["logits"], feeds)[0][0]


@row("generate-divergence")
def divergence(name, settings, prompt=384, decoded=128):
    """Kullback and Leibler's, over a prompt and then token by token, with the generator's cache."""
    ids = np.array([prose(prompt + decoded)])
    exact = log_probabilities(peer_logits("smollm2-float", ids, settings.threads))
    file = language_models.folder("smollm2") / "model.onnx"
    session = engines.benday_session(file, settings.threads)
    state, ours = session.new_state(ids.size, dtype="float16"), []
    for stop in range(prompt, ids.size + 1):
        feeds = {
            "input_ids": ids[:, state.length : stop],
            "attention_mask": np.ones((1, stop), int),
        }
        ours.append(session.run(["logits"], feeds, state=state)[0][0])
    logits = {
        "Benday": np.concatenate(ours),
        engines.ORACLE: peer_logits("smollm2", ids, settings.threads),
    }
    nats = {
        engine: float((np.exp(exact) * (exact - log_probabilities(each))).sum(-1).mean())
        for engine, each in logits.items()
    }
    yield cost(name, "nats", nats, at_most=1.1)


def eight_tokens(engine, folder, prompt, threads, cache):
    job = json.dumps([engine, str(folder), threads, prompt, 8])
    start = time.monotonic()
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.generators", job],
        cwd=models.REPOSITORY,
        env=os.environ | {"BENDAY_CACHE_DIR": cache},
    )
    end, peak, tokens = json.loads(printed.splitlines()[-1])
    return Start(end - start, peak, tokens)


def starts_in_turns(model, settings, rounds):
    """The median time and memory with an empty cache, with a full one, and of the peer."""
    folder, prompt = language_models.folder(model), prompt_for(model, PROMPTS[0])
    # An installed package has its bytecode, as the peer has. A checkout may not.
    compileall.compile_dir(benday.__path__[0], quiet=1)
    runs = {"empty": [], "full": [], GENAI: []}
    for _ in range(1 if settings.quick else rounds):
        # Beside the models, because the temporary folder may be memory.
        with tempfile.TemporaryDirectory(dir=models.FOLDER) as cache:
            for case, samples in runs.items():
                engine = GENAI if case == GENAI else "Benday"
                samples.append(eight_tokens(engine, folder, prompt, settings.threads, cache))
    peer = ENGINES[GENAI](folder, settings.threads)
    for tokens in {tuple(start.tokens) for start in runs["empty"] + runs["full"]}:
        peer.check(prompt, tokens)
    return [
        {case: statistics.median(getattr(each, field) for each in runs[case]) for case in runs}
        for field in ("seconds", "mebibytes")
    ]


@row("generate-start-up")
def start_up(name, settings):
    seconds, peaks = starts_in_turns("smollm2", settings, rounds=5)
    for title, unit, values, most in [("time", "s", seconds, 6), ("peak memory", "MiB", peaks, 2)]:
        for case in ("empty", "full"):
            pair = {"Benday": values[case], GENAI: values[GENAI]}
            yield cost(f"{name} {title}, {case} cache", unit, pair, most if case == "empty" else 1)


@row("generate-large")
def large(name, settings):
    seconds, peaks = starts_in_turns("large", settings, rounds=1)
    size = sum(file.stat().st_size for file in language_models.folder("large").iterdir()) / 2**20
    for case in ("empty", "full"):
        values = {"Benday": peaks[case], "the file": size, GENAI: peaks[GENAI]}
        yield Figure(
            f"{name} peak memory, {case} cache", "MiB", values, peaks[case] / size, at_most=1.3
        )
        yield cost(
            f"{name} time, {case} cache", "s", {"Benday": seconds[case], GENAI: seconds[GENAI]}
        )

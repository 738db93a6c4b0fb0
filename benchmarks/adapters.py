"""LoRA on SmolLM2's int4 file, beside PyTorch on the same weights as floats."""

import functools
import math
import tempfile

import numpy as np

from benchmarks import language_models
from benchmarks.engines import processor_has
from benchmarks.probes import adapter_steps, in_new_process
from benchmarks.rows import Figure, row, speedup
from benchmarks.timing import take_turns

RANK, ALPHA, RATE = 8, 16, 1e-4


def tokens(length):
    return np.random.default_rng(0).integers(0, 49_152, (1, length))


def benday_session(threads, precision):
    import benday

    return benday.TrainingSession(
        language_models.folder("smollm2") / "model.onnx",
        benday.CrossEntropy("logits", "labels", shift=1),
        benday.AdamW(RATE),
        adapters=benday.LoRA(["*attn*proj*"], RANK, ALPHA),
        threads=threads,
        options=benday.Options(precision=precision),
    )


def torch_trainer(threads, precision, first_values):
    """As PEFT trains: the frozen weights have the precision's type, and the adapters float32."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    folder = language_models.expanded_folder("smollm2", precision)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=precision)
    network.requires_grad_(False).train()
    adapters = []

    def adapt(linear, down):
        up = torch.zeros(RANK, linear.out_features, requires_grad=True)
        adapters.append(up)
        linear.register_forward_hook(
            lambda _, x, y: y + (x[0].float() @ down @ up * (ALPHA / RANK)).to(y.dtype)
        )

    for number, layer in enumerate(network.model.layers):
        # The file has one product for queries, keys and values, so they share their first matrix.
        for joint, parts in {"qkv_proj": "qkv", "o_proj": "o"}.items():
            down = torch.tensor(first_values[f"model.layers.{number}.attn.{joint}.lora_A"])
            adapters.append(down.requires_grad_())
            for part in parts:
                adapt(getattr(layer.self_attn, f"{part}_proj"), down)
    optimizer = torch.optim.AdamW(adapters, RATE, fused=True)

    def step(ids):
        optimizer.zero_grad()
        ids = torch.from_numpy(ids)
        loss = network(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def open_trainer(engine, precision, threads, length, first_values=None):
    ids = tokens(length)
    if engine == "Benday":
        feeds = {"input_ids": ids, "labels": ids}
        return functools.partial(benday_session(threads, precision).step, feeds)
    return functools.partial(torch_trainer(threads, precision, np.load(first_values)), ids)


def _engines(precision, threads):
    """By their titles, the arguments of `open_trainer` that come before the threads."""
    first_values = language_models.FOLDER / "smollm2-adapters.npz"
    np.savez(first_values, **benday_session(threads, "float32").weights())
    peers = {f"PyTorch {x}": ("PyTorch", x) for x in dict.fromkeys(["float32", precision])}
    return {"Benday": ("Benday", precision), **peers}, str(first_values)


def _check(losses, precision):
    for engine, values in losses.items():
        tolerance = 1e-4 if precision == "float32" else 1e-2
        np.testing.assert_allclose(values, losses["PyTorch float32"], tolerance, err_msg=engine)


@row("lora-smollm2-float32", "float32")
@row("lora-smollm2-bfloat16", "bfloat16")
def step(name, settings, precision):
    if precision == "bfloat16" and not processor_has("avx512_bf16"):
        return
    engines, first_values = _engines(precision, settings.threads)
    common = settings.threads, 512, first_values
    peaks, losses = {}, {}
    for title, engine in engines.items():
        # Compiling counts towards the peak.
        with tempfile.TemporaryDirectory() as empty:
            _, peaks[title], losses[title] = in_new_process(
                adapter_steps, *engine, *common, BENDAY_CACHE_DIR=empty
            )
    _check(losses, precision)
    steps = {title: open_trainer(*engine, *common) for title, engine in engines.items()}
    _check({title: [step() for _ in range(2)] for title, step in steps.items()}, precision)
    yield speedup(name, take_turns(steps, settings), at_least=2 if precision == "bfloat16" else 1.3)
    least = min(peak for title, peak in peaks.items() if title != "Benday")
    yield Figure(f"{name} peak memory", "MiB", peaks, peaks["Benday"] / least, at_most=0.5)


@row("lora-smollm2-long")
def long_sequences(name, settings):
    """The score is the exponent of the growth from 1,024 tokens to 4,096, over that at 256."""
    peaks = {
        length: in_new_process(adapter_steps, "Benday", "bfloat16", settings.threads, length)[1]
        for length in (256, 1024, 4096)
    }
    growth = (peaks[4096] - peaks[256]) / (peaks[1024] - peaks[256])
    exponent = math.log(growth) / math.log((4096 - 256) / (1024 - 256))
    values = {f"{length} tokens": peak for length, peak in peaks.items()}
    yield Figure(f"{name} peak memory", "MiB", values, exponent, at_most=1.1)

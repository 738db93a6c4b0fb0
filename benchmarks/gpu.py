"""Benday against PyTorch on a GPU, eager and compiled with CUDA graphs: `python -m benchmarks.gpu`.

It builds its own models, and needs no network. All engines have one precision, and their results
are compared before any is timed. Feeds are on the GPU, and a call ends when its result is ready.
"""

import argparse
import contextlib
import copy
import functools
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

import benday
from benchmarks import gpu_networks as networks
from benchmarks.exports import export
from benchmarks.timing import take_turns

OURS, EAGER, COMPILED = "Benday", "PyTorch", "torch.compile"
TOLERANCES = {"float32": 1e-3, "tf32": 3e-2, "bfloat16": 2e-1}
"""Of the largest error, as a share of the largest result."""


class Bench:
    """Each problem gives a call for each engine, which returns the numbers to compare."""

    def __init__(self, settings, folder):
        self.tiny, self.folder, self.precision = settings.quick, folder, settings.precision
        self.place = settings.device.replace("cuda-emulator", "cpu")
        self.ours = {"device": settings.device, "options": benday.Options(precision=self.precision)}
        torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = self.precision == "tf32"
        torch.backends.cudnn.benchmark = True

    def exported(self, name, module, feeds, outputs=("y",), dynamic=None, **settings):
        path, arrays = self.folder / f"{name}.onnx", {k: x.numpy() for k, x in feeds.items()}
        with contextlib.redirect_stdout(io.StringIO()):
            export(module, arrays, list(outputs), path, dynamic, **settings)
        return path

    def peers(self, module):
        """A copy on the device for each of PyTorch's engines."""
        eager, other = (copy.deepcopy(module).to(self.place) for _ in range(2))
        how = {"backend": "eager"} if self.place == "cpu" else {"mode": "reduce-overhead"}
        return {EAGER: eager, COMPILED: torch.compile(other, dynamic=False, **how)}

    def call(self, module, *inputs):
        torch.compiler.cudagraph_mark_step_begin()
        kind = self.place.partition(":")[0]
        with torch.autocast(kind, torch.bfloat16, enabled=self.precision == "bfloat16"):
            return module(*inputs)

    def for_inference(self, module):
        """Autocast would round float32 weights again in every call."""
        return module.eval().to(torch.bfloat16 if self.precision == "bfloat16" else torch.float32)

    def wait(self):
        if self.place != "cpu":
            torch.cuda.synchronize(self.place)

    def inference(self, name, module, x):
        session = benday.InferenceSession(self.exported(name, module, {"x": x}), **self.ours)
        x = x.to(self.place)
        (y,) = session.run(None, {"x": x})
        room = torch.tensor(y, device=self.place)
        into = {"y": room.numpy() if self.place == "cpu" else room}
        if x.ndim == 4:
            module = module.to(memory_format=torch.channels_last)

        def ours():
            session.run(None, {"x": x}, into=into)
            return room

        @torch.no_grad()
        def theirs(peer):
            result = self.call(peer, x)
            self.wait()
            return result

        peers = self.peers(self.for_inference(module))
        return {OURS: ours} | {name: functools.partial(theirs, x) for name, x in peers.items()}

    def bert(self, batch):
        ids = torch.randint(50, (min(batch, 2), 4) if self.tiny else (batch, 128))
        return self.inference("bert", networks.bert(self.tiny), ids)

    def resnet(self, batch):
        images = torch.randn((2, 3, 8, 8) if self.tiny else (32, 3, 224, 224))
        return self.inference("resnet", networks.resnet(self.tiny, images[:8]), images[:batch])

    def decoding(self):
        """From an empty cache. All engines read the same tokens, and tell the host their choice."""
        decoder, count = networks.Decoder(self.tiny), 3 if self.tiny else 128
        pairs = {f"past_{n}": f"present_{n}" for n in range(2 * len(decoder.layers))}
        feeds = {name: torch.ones(1, 1, dtype=torch.int64) for name in ("token", "position")}
        feeds |= {name: torch.zeros(1, decoder.heads, 3, decoder.head_width) for name in pairs}
        dynamic = ((None, None, *[{2: "past"}] * len(pairs)),)
        path = self.exported("decoder", decoder, feeds, ["logits", *pairs.values()], dynamic)
        session = benday.InferenceSession(path, **self.ours)
        state = session.new_state(count, pairs)
        steps = torch.stack([torch.randint(50, [count]), torch.arange(count)], 1)[..., None, None]
        on_host, on_device = steps.numpy(), steps.to(self.place)

        def ours():
            state.reset()
            for token, position in on_host:
                (logits,) = session.run(None, {"token": token, "position": position}, state=state)
                logits.argmax()
            return logits

        @torch.no_grad()
        def theirs(peer):
            for token, position in on_device:
                logits = self.call(peer, token, position)
                logits.argmax().item()
            return logits

        dtype = self.for_inference(decoder).tokens.weight.dtype
        peers = self.peers(networks.StaticDecoder(decoder, count, dtype))
        return {OURS: ours} | {name: functools.partial(theirs, x) for name, x in peers.items()}

    def training(self, name, module, x):
        """A step of Adam, which gives the loss. The second and third show the updates."""
        # The exporter's optimizer would fold weights into constants, and so change what is trained.
        path, rate = self.exported(name, module, {"x": x}, optimize=False), 1e-4
        loss, labels = benday.CrossEntropy("y", "labels"), torch.randint(10, x.shape[:1])
        session = benday.TrainingSession(path, loss, benday.Adam(rate), **self.ours)
        x, labels = x.to(self.place), labels.to(self.place)

        def theirs(peer, optimizer):
            optimizer.zero_grad()
            found = torch.nn.functional.cross_entropy(self.call(peer, x).float(), labels)
            found.backward()
            optimizer.step()
            return found.item()

        calls = {OURS: lambda: session.step({"x": x, "labels": labels})}
        for engine, peer in self.peers(module.train()).items():
            optimizer = torch.optim.Adam(peer.parameters(), rate, fused=True)
            calls[engine] = functools.partial(theirs, peer, optimizer)
        return calls

    def train_bert(self):
        ids = torch.randint(50, (2, 4) if self.tiny else (32, 128))
        return self.training("train-bert", networks.bert(self.tiny, labels=10), ids)

    def train_convolutions(self):
        images = torch.randn((2, 3, 4, 4) if self.tiny else (128, 3, 64, 64))
        return self.training("train-cnn", networks.convolutions(self.tiny), images)


PROBLEMS = {
    "bert-1x128": lambda bench: bench.bert(1),
    "bert-32x128": lambda bench: bench.bert(32),
    "resnet50-1": lambda bench: bench.resnet(1),
    "resnet50-32": lambda bench: bench.resnet(32),
    "decoder-128-tokens": Bench.decoding,
    "train-bert": Bench.train_bert,
    "train-cnn": Bench.train_convolutions,
}


def as_numbers(result):
    return result.double().cpu().numpy() if torch.is_tensor(result) else np.float64(result)


def require_agreement(problem, calls, tolerance):
    """Three calls, since graphs are made for the second and replayed for the third."""
    results = {name: np.array([as_numbers(x()) for _ in range(3)]) for name, x in calls.items()}
    for name, result in results.items():
        error = np.abs(result - results[EAGER]).max() / np.abs(results[EAGER]).max()
        if not error <= tolerance:
            raise SystemExit(f"{problem}: {name} differs from {EAGER} by {error:.2g}")


def measure(problem, bench, settings):
    torch.manual_seed(0)
    torch.compiler.reset()
    calls = PROBLEMS[problem](bench)
    require_agreement(problem, calls, TOLERANCES[settings.precision])
    return take_turns(calls, settings)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(PROBLEMS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="float32", choices=list(TOLERANCES))
    parser.add_argument("--quick", action="store_true", help="tiny models, to try this program")
    settings = parser.parse_args(arguments)
    if unknown := set(settings.problems) - set(PROBLEMS):
        parser.error(f"there are no problems {sorted(unknown)}")
    if settings.device != "cuda-emulator" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --device cuda-emulator --quick needs none")

    gains = {"inference": [], "training": []}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(settings, Path(folder))
        name = "The emulator" if bench.place == "cpu" else torch.cuda.get_device_name(bench.place)
        print(f"{name}, {settings.precision}, PyTorch {torch.__version__}; medians in ms\n")
        print(f"| Problem | {OURS} | {EAGER} | {COMPILED} | Against the faster |\n{'|---' * 5}|")
        for problem in settings.problems or PROBLEMS:
            seconds = measure(problem, bench, settings)
            gain = min(seconds[EAGER], seconds[COMPILED]) / seconds[OURS]
            gains["training" if problem.startswith("train") else "inference"].append(gain)
            cells = " | ".join(f"{1e3 * seconds[x]:.3f}" for x in (OURS, EAGER, COMPILED))
            print(f"| {problem} | {cells} | {gain:.2f}x |", flush=True)
    for kind, found in gains.items():
        if found:
            print(f"\nThe geometric mean for {kind}: {statistics.geometric_mean(found):.2f}x")


if __name__ == "__main__":
    main()

"""An exported library in a C program of its own, which Python talks to through pipes."""

import json
import re
import struct
import subprocess
from pathlib import Path

import ml_dtypes  # noqa: F401  NumPy then knows the small types by their names.
import numpy as np

RUN, RUN_STATE, STEP, SAVE, NEW_STATE, TRUNCATE = range(6)
_PORT = re.compile(r'^ \* (in|out)puts\[\d+\]: (".*?(?<!\\)"), (\w+) ', re.MULTILINE)


class Refused(Exception):
    """With the library's own message."""


def link(folder, source, *flags, compiler="cc", names=("model",)):
    """A program, by the documented command."""
    program = Path(folder) / Path(source).stem
    libraries = [Path(folder) / f"lib{name}.a" for name in names]
    strict = "-O2", "-Wall", "-Wextra", "-Werror", f"-I{folder}", "-o", program
    subprocess.run([compiler, source, *libraries, "-lm", "-lpthread", *strict, *flags], check=True)
    return program


class CProgram:
    """`launcher` goes before the program, as an emulator does."""

    def __init__(self, folder, threads=2, weights=None, launcher=(), compiler="cc"):
        header = (Path(folder) / "model.h").read_text()
        parts = {RUN: "", RUN_STATE: "STATE", STEP: "TRAINING"}
        names = {RUN: "model_run(", RUN_STATE: "model_run_state(", STEP: "model_step("}
        commands = [command for command, name in names.items() if name in header]
        comments = re.findall(r"^/\*$.*?^ \*/$", header, re.MULTILINE | re.DOTALL)
        self._ports = {x: _PORT.findall(text) for x, text in zip(commands, comments, strict=True)}
        flags = [f"-D{parts[x]}" for x in commands[1:]] + ["-Wl,--wrap=mmap,--wrap=calloc"]
        program = link(folder, Path(__file__).with_name("serve.c"), *flags, compiler=compiler)
        arguments = *launcher, program, weights or Path(folder) / "model.weights", str(threads)
        self.process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            self._check()
        except Refused:
            self.close()
            raise

    def _receive(self):
        (size,) = struct.unpack("q", self.process.stdout.read(8))
        return self.process.stdout.read(size)

    def _check(self):
        if error := self._receive():
            raise Refused(error.decode())

    def call(self, command, feeds=None, *, number=0, text="", repeats=1):
        """The outputs. It leaves the call's `allocations`, `seconds` and `loss`."""
        ports = self._ports.get(command, ())
        inputs = [np.asarray(feeds[json.loads(x)], y) for kind, x, y in ports if kind == "in"]
        outputs = [np.dtype(dtype) for kind, _, dtype in ports if kind == "out"]

        def words(*numbers):
            return np.int64(numbers).tobytes()

        message = [words(command, number, repeats, len(inputs), len(outputs))]
        message += [words(len(text := str(text).encode())), text]
        for x in inputs:
            message += [words(x.ndim, *x.shape, x.nbytes), x.tobytes()]
        self.process.stdin.write(b"".join([*message, words(*(x.itemsize for x in outputs))]))
        self.process.stdin.flush()
        self._check()
        (self.allocations,) = struct.unpack("q", self.process.stdout.read(8))
        self.seconds = np.frombuffer(self._receive(), np.int64) / 1e9
        (self.loss,) = struct.unpack("f", self._receive())
        return [
            np.ndarray(np.frombuffer(self._receive(), np.int64), dtype, self._receive())
            for dtype in outputs
        ]

    def run(self, feeds):
        return self.call(RUN, feeds)

    def step(self, feeds, rate):
        self.call(STEP, feeds, text=rate)
        return self.loss

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

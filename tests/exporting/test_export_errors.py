"""What cannot be exported is refused, and a library answers misuse with a message."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from benchmarks.c_program import CProgram, Refused, link
from commands import benday_command, save_model
from training_models import perceptron, trainer

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")
VALGRIND = "valgrind", "-q", "--leak-check=full", "--show-leak-kinds=all", "--error-exitcode=9"


def session_of(text, **settings):
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1, "ai.onnx.ml": 3]>'
    return benday.InferenceSession(onnx.parser.parse_model(f"{header} {text}"), **settings)


def test_two_libraries_on_several_threads_and_each_mistake_of_a_caller(tmp_path):
    for name, operator in (("first", "Add"), ("second", "Mul")):
        text = f"g (float[n, 4] x) => (float[n, 4] y) {{ y = {operator}(x, x) }}"
        benday.export(session_of(text), tmp_path, name)
    program = link(tmp_path, Path(__file__).with_name("misuse.c"), names=["first", "second"])
    subprocess.run([program], cwd=tmp_path, check=True, timeout=120)


def test_a_weights_file_that_does_not_fit(tmp_path):
    benday.export(benday.InferenceSession(perceptron()), tmp_path)
    benday.export(benday.InferenceSession(perceptron(seed=1)), tmp_path, "retrained")
    whole = (tmp_path / "model.weights").read_bytes()
    os.mkfifo(tmp_path / "pipe")
    for name, contents, message in (
        ("short", whole[:-1], f"has {len(whole) - 1} bytes, not {len(whole)}: it is cut short"),
        ("header", whole[:20], "cut short"),
        ("empty", b"", "no weights file"),
        ("later", whole[:16] + b"\2" + whole[17:], "has version 2, but this library reads 1"),
        ("retrained.weights", None, "is for another model"),
        ("missing", None, "cannot open .*No such file"),
        ("pipe", None, "no weights file"),
        (".", None, "no weights file"),
    ):
        if contents is not None:
            (tmp_path / name).write_bytes(contents)
        with pytest.raises(Refused, match=message):
            CProgram(tmp_path, weights=tmp_path / name)


def test_failed_checks_and_too_much_memory(tmp_path):
    text = """g (int64[n] x, int64[2] shape) => (int64[n] y, float z) {
        [quotient] y = Div(x, x)
        wide = Expand(y, shape)
        numbers = Cast <to = 1> (wide)
        axis = Constant <value_int = 0> ()
        sums = CumSum(numbers, axis)
        z = ReduceMax <keepdims = 0> (sums)
    }"""
    session = session_of(text)
    session.run(None, good := {"x": [3, 4], "shape": [5, 2]})
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        with pytest.raises(Refused, match=r"node 'quotient': .*(zero|0)"):
            program.run(good | {"x": [3, 0]})
        with pytest.raises(Refused, match="the system refused"):
            program.run({"x": np.ones(1 << 16), "shape": [1 << 30, 1 << 16]})
        assert program.run(good)[1] == 5


HOSTED = benday.NumpyOperator(np.cbrt, lambda x: (x.dtype, x.shape))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[n] x) => (float[n] y) { [own] y = my.Root(x) }", "node 'own'.*NumPy"),
        (
            "(float[n] x) => (int64[1, m] y, float[k] z) { [a] y = NonZero(x) [b] z = Unique(x) }",
            r"'a' \(NonZero\).*\n.*'b' \(Unique\)",
        ),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", r"'x' is a tensor\(string\)"),
        ("(float[2, 3] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }", "'axes'"),
        ("(float[] x) => (float[] y) { y = Relu(x) }", "run or compile the session"),
    ],
)
def test_what_needs_python_is_refused_with_its_nodes(text, message, tmp_path):
    with pytest.raises(benday.Error, match=message):
        benday.export(session_of(f"g {text}", lowerings={"my.Root": HOSTED}), tmp_path / "new")
    assert not os.listdir(tmp_path)


def test_bad_arguments(tmp_path):
    session = benday.InferenceSession(perceptron())
    (tmp_path / "file").touch()
    for arguments, message in (
        ((perceptron(), tmp_path), "give a benday.InferenceSession"),
        ((session, tmp_path, "../up"), "cannot be named"),
        ((session, tmp_path, "model", "pentium"), "neoverse-n1"),
        ((session, tmp_path / "file"), "file"),
    ):
        with pytest.raises(benday.InputError, match=message):
            benday.export(*arguments)
    save_model(tmp_path / "m.onnx", "g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    outcome = benday_command("export", tmp_path / "m.onnx", "-o", tmp_path)
    assert outcome.status == 1 and "make_y" in outcome.err


@pytest.mark.parametrize("file", ["model.h", "libmodel.a", "model.weights", "example.c"])
def test_a_file_of_the_users_is_not_replaced(file, tmp_path):
    (tmp_path / file).write_text("my own")
    with pytest.raises(benday.InputError, match=f"{file}' exists, and no export wrote it"):
        benday.export(benday.InferenceSession(perceptron()), tmp_path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(file, "my own")]


def test_an_overlap_is_found_among_many_tensors(tmp_path):
    inputs, outputs = (", ".join(f"float[n] {x}{n}" for n in range(12)) for x in "xy")
    nodes = " ".join(f"y{n} = Relu(x{n})" for n in range(12))
    benday.export(session_of(f"g ({inputs}) => ({outputs}) {{ {nodes} }}"), tmp_path)
    program = link(tmp_path, Path(__file__).with_name("overlaps.c"))
    subprocess.run([program], cwd=tmp_path, check=True, timeout=120)


@on_x86
@pytest.mark.skipif(not shutil.which("valgrind"), reason="it needs valgrind")
def test_the_example_is_clean_under_valgrind_which_lacks_avx512(tmp_path):
    for session in (benday.InferenceSession(perceptron()), trainer()):
        benday.export(session, tmp_path, cpu="x86-64-v3")
        subprocess.run(
            [*VALGRIND, link(tmp_path, tmp_path / "example.c")], cwd=tmp_path, check=True
        )
    benday.export(session, tmp_path, cpu="x86-64-v4")
    with pytest.raises(Refused, match="lacks avx512f, and the library is for x86-64-v4"):
        CProgram(tmp_path, launcher=VALGRIND)

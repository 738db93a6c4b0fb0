"""`install()` and `python -m benday.onnxruntime`, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import benday

INSTALL = "import benday.onnxruntime; benday.onnxruntime.install()\n"


def python(*arguments, path=None):
    """With a `path`, nothing else can be imported but the standard library."""
    isolated = {} if path is None else {"PYTHONPATH": path}
    return subprocess.run(
        [sys.executable, *(["-S"] if isolated else []), *map(str, arguments)],
        env=os.environ | isolated,
        capture_output=True,
        text=True,
    )


def printed(*arguments, **keywords):
    outcome = python(*arguments, **keywords)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stdout.split()


@pytest.fixture
def without_the_real_one(tmp_path):
    folder = tmp_path / "packages"
    folder.mkdir()
    for package in Path(onnxruntime.__file__).parents[1].iterdir():
        if not package.name.startswith("onnxruntime"):
            (folder / package.name).symlink_to(package)
    return f"{Path(benday.__file__).parents[1]}{os.pathsep}{folder}"


@pytest.mark.parametrize("is_there", [True, False])
def test_libraries_find_it_in_all_their_ways(is_there, without_the_real_one):
    code = """
import importlib.metadata, importlib.util, sys
print(importlib.util.find_spec("onnxruntime") is not None)
import benday.onnxruntime
benday.onnxruntime.install(), benday.onnxruntime.install()
import onnxruntime.capi.onnxruntime_pybind11_state as state
from onnxruntime.capi._pybind_state import Fail, SessionOptions
import onnxruntime
assert onnxruntime is benday.onnxruntime and Fail is state.Fail
assert importlib.util.find_spec("onnxruntime").submodule_search_locations
assert importlib.util.find_spec("onnxruntime.training") is None
assert importlib.metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
assert all(part.isdigit() for part in importlib.metadata.version("onnxruntime").split("."))
assert not {"onnx", "llvmlite", "benday.inference"} & set(sys.modules)
print(importlib.util.find_spec("onnxruntime.quantization") is not None)
"""
    path = None if is_there else without_the_real_one
    assert printed("-c", code, path=path) == [str(is_there)] * 2


def test_the_real_quantizers_work_over_it(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n, 32] x) => (float[n, 8] y) '
        "{ y = MatMul(x, w) }"
    )
    weight = np.random.default_rng(0).random((32, 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "model.onnx")
    code = f"""
import os, numpy as np, onnxruntime
from onnxruntime import quantization
os.chdir({str(tmp_path)!r})
class Reader(quantization.CalibrationDataReader):
    rows = iter([{{"x": np.ones((1, 32), "float32")}}])
    def get_next(self): return next(self.rows, None)
quantization.quantize_static("model.onnx", "small.onnx", Reader())
from onnxruntime.capi._pybind_state import quantize_matmul_4bits, InferenceSession
session = InferenceSession("small.onnx")
print(type(session).__module__, *session.run(None, {{"x": np.ones((1, 32), "float32")}})[0][0])
"""
    module, *sums = printed("-c", INSTALL + code)
    assert module.startswith("benday")
    np.testing.assert_allclose(np.array(sums, float), weight.sum(axis=0), atol=0.2)


def test_installing_late_warns():
    code = f"import onnxruntime\n{INSTALL}import onnxruntime; print(onnxruntime.__name__)"
    outcome = python("-c", code)
    assert outcome.stdout.split() == ["benday.onnxruntime"]
    assert "call install() before" in outcome.stderr


def test_a_script_gets_its_arguments_its_folder_and_benday_in_its_children(tmp_path):
    (tmp_path / "beside.py").write_text(
        "import onnxruntime\ndef name(): return onnxruntime.__name__"
    )
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys, beside
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(beside.name(), pool.apply(beside.name), *sys.argv[1:])
    sys.exit(7)
""")
    outcome = python("-m", "benday.onnxruntime", tmp_path / "script.py", "--help", "two")
    assert outcome.stdout.split() == [*["benday.onnxruntime"] * 2, "--help", "two"], outcome.stderr
    assert outcome.returncode == 7


def test_a_module_runs_and_a_missing_script_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tool.py").write_text("import onnxruntime, sys; print(onnxruntime.__name__, sys.argv[1])")
    assert printed("-m", "benday.onnxruntime", "-m", "tool", "one") == ["benday.onnxruntime", "one"]
    outcome = python("-m", "benday.onnxruntime", "absent.py")
    assert outcome.returncode == 2 and "no script 'absent.py'" in outcome.stderr

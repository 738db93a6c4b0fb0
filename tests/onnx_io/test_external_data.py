"""External data in a hub's cache or with no length, and files that are no models."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import benday
from onnx_text import parse

WEIGHT = np.arange(6, dtype=np.float32)
READERS = [lambda path: path, lambda path: benday.Builder(path).model]


def model_bytes(weight=WEIGHT, **entries):
    """A model whose output is its weight, and the bytes that belong in the file `data`."""
    tensor = numpy_helper.from_array(weight, "w")
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "data", **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    node, y = helper.make_node("Identity", ["w"], ["y"]), helper.make_empty_tensor_value_info("y")
    return helper.make_model(
        helper.make_graph([node], "g", [], [y], [tensor])
    ).SerializeToString(), data


def weight_of(source):
    return benday.InferenceSession(source).run(None, {})[0]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def share(cache, digits, content):
    blob = cache / "blobs" / digits / (digits * 32)
    blob.parent.mkdir(parents=True, exist_ok=True)
    blob.write_bytes(content)
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    return blob


def download(cache, name, content, digits=None):
    """A file as huggingface_hub lays it out: in the shared store if it has `digits`."""
    blob = cache / "models--a--b" / "blobs" / name.encode().hex()
    if digits:
        link(blob, share(cache, digits, content))
    else:
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(content)
    return link(cache / "models--a--b" / "snapshots" / "main" / "onnx" / name, blob)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(("of_model", "of_data"), [("1a", "2b"), (None, "2b"), ("1a", None)])
def test_a_hub_s_shared_store_is_followed(tmp_path, read, of_model, of_data):
    model, data = model_bytes()
    download(tmp_path, "data", data, of_data)
    path = download(tmp_path, "model.onnx", model, of_model)
    assert weight_of(read(path)).tolist() == WEIGHT.tolist()


@pytest.mark.parametrize(
    "way", ["dots", "dots to a neighbour", "absolute", "link", "other cache", "no mark"]
)
def test_nothing_else_is_reached_from_a_hub_s_cache(tmp_path, way):
    cache, data = tmp_path / "hub", WEIGHT.tobytes()
    folder = cache / "models--a--b" / "snapshots" / "main" / "onnx"
    blob = share(cache, "2b", data)
    (neighbour := share(cache, "1a", b"").with_name("1a" + "0" * 62)).write_bytes(data)
    (cache / "token").write_bytes(data)
    location = {
        "dots": os.path.relpath(blob, folder),
        "dots to a neighbour": os.path.relpath(neighbour, folder),
        "absolute": blob,
    }.get(way, "data")
    targets = {"link": cache / "token", "other cache": share(tmp_path / "other", "2b", data)}
    link(folder / "data", targets.get(way, blob))
    path = download(cache, "model.onnx", model_bytes(location=location)[0], "1a")
    if way == "no mark":
        (cache / "blobs" / ".huggingface-shared-blobs").unlink()
    with pytest.raises(benday.ModelError, match="outside the model's folder"):
        benday.InferenceSession(path)


@pytest.mark.parametrize("entries", [{}, {"length": 0}], ids=str)
@pytest.mark.parametrize("code", sorted(set(helper.get_all_tensor_dtypes()) - {8}))
def test_the_length_of_external_data_follows_from_its_type(tmp_path, code, entries):
    weight = (np.arange(15).reshape(3, 5) % 2).astype(helper.tensor_dtype_to_np_dtype(code))
    model, data = model_bytes(weight, offset=3, **entries)
    (tmp_path / "m.onnx").write_bytes(model)
    (tmp_path / "data").write_bytes(b"abc" + data + b"the next tensor")
    assert benday.Builder(tmp_path / "m.onnx").graph.initializer[0].raw_data == data
    if code == onnx.TensorProto.FLOAT:
        assert weight_of(tmp_path / "m.onnx").tolist() == weight.tolist()


def test_external_data_with_no_length_may_still_be_too_short(tmp_path):
    model, data = model_bytes()
    (tmp_path / "m.onnx").write_bytes(model)
    (tmp_path / "data").write_bytes(data[:-1])
    with pytest.raises(benday.ModelError, match="has 23 bytes"):
        benday.InferenceSession(tmp_path / "m.onnx")


@pytest.mark.parametrize("read", [benday.InferenceSession, benday.Builder])
def test_a_file_in_the_peer_s_own_format_is_named(tmp_path, read):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(benday.ModelError, match=r"(?s)\.ort format.*the \.onnx file"):
        read(tmp_path / "m.ort")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b'\x80\0\0\0\0\0\0\0{"w":{"dtype"', "safetensors"),
        (b"\x1f\x8b\x08\0", "gzip"),
    ],
)
def test_other_formats_are_named(content, name):
    with pytest.raises(benday.ModelError, match=name):
        benday.InferenceSession(content)


@pytest.mark.parametrize("pretence", ["sys.platform = 'win32'", "del os.register_at_fork"])
def test_importing_on_windows_says_so(pretence):
    code = (
        f"import os, sys\n{pretence}\ntry: import benday\nexcept ImportError as error: print(error)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "does not run on Windows" in done.stdout

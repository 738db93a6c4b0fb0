"""Models in ONNX's text formats, and text where a model or its data should be."""

import numpy as np
import onnx
import pytest

import benday
from commands import benday_command
from onnx_text import parse, run

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16\n"
NAMES = ["m.onnxtxt", "m.json", "m.textproto"]

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format")


def shifted(size=4):
    model = parse(f"g (float[1] x) => (float[{size}] y) {{ y = Add(x, w) }}")
    weight = np.arange(size, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("external", [False, True])
def test_what_onnx_saves_opens(tmp_path, name, external):
    path = tmp_path / name
    onnx.save(shifted(), path, save_as_external_data=external, location="data", size_threshold=0)
    for model in (path, benday.load(path), benday.Builder(path).model):
        assert run(benday.InferenceSession(model), x=[1]) == [[1, 2, 3, 4]]
    assert benday_command("check", path, "--run").status == 0


@pytest.mark.parametrize("name", NAMES)
def test_a_binary_model_opens_under_any_name(tmp_path, name):
    onnx.save(shifted(), tmp_path / name, "protobuf")
    assert benday_command("check", tmp_path / name, "--run").status == 0


@pytest.mark.parametrize("name", NAMES)
def test_text_that_is_no_model_is_named(tmp_path, name):
    path = tmp_path / name
    path.write_text('{"hidden_size": 768}')
    with pytest.raises(benday.ModelError, match=f"{name}' is not an ONNX model in the .* format"):
        benday.InferenceSession(path)
    path.write_text(POINTER)
    with pytest.raises(benday.ModelError, match="git lfs pull"):
        benday.InferenceSession(path)


@pytest.mark.parametrize("name", NAMES)
def test_a_text_model_without_its_extension_is_named(tmp_path, name):
    onnx.save(shifted(), tmp_path / name)
    with pytest.raises(benday.ModelError, match=r"(?s)text formats.*\.onnxtxt"):
        benday.InferenceSession((tmp_path / name).read_bytes())


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(POINTER, "Git LFS pointer.*git lfs pull"), ("<!DOCTYPE html>\n<html>", "HTML page.*raw")],
    ids=["pointer", "page"],
)
def test_text_in_place_of_external_data_is_named(tmp_path, size, content, cause):
    path = tmp_path / "m.onnx"
    onnx.save(shifted(size), path, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "data").write_text(content)
    with pytest.raises(benday.ModelError, match=f"(?s)'data' of tensor 'w'.*{cause}"):
        benday.InferenceSession(path)

"""Folders of images by class, as cameras, editors and desktops leave them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import benday
from command_models import save_classifier, task_of
from commands import save_model

MODEL = "classifier/model.onnx"
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
GREY = PIXELS[..., :1].repeat(3, 2)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_classifier("classifier")
    for name in ("cats", "dogs"):
        Path("pets", name).mkdir(parents=True)
        Image.fromarray(PIXELS).save(f"pets/{name}/1.png")


def first_image(model=MODEL, **options):
    return task_of(model, "pets", **options)[0].datasets[0][0]["image"]


def turned():
    image = Image.fromarray(np.rot90(PIXELS))
    image.getexif()[0x0112] = 6
    return image


def with_palette():
    image = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    image.putpalette(PIXELS.tobytes())
    return image


LEFT = np.arange(8)[:, None] < 4


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (turned(), PIXELS),
        (with_palette(), PIXELS),
        (Image.fromarray(GREY[..., 0]), GREY),
        (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        (
            Image.fromarray(np.dstack([PIXELS, np.full((8, 8, 1), 255, np.uint8) * LEFT])),
            np.where(LEFT, PIXELS, 255),
        ),
    ],
    ids=["rotated", "palette", "grey", "16 bits", "transparent"],
)
def test_an_image_is_read_as_it_is_shown(image, expected):
    image.save("pets/cats/1.png", exif=image.getexif())
    found = first_image(mean="0", std="1")
    np.testing.assert_allclose(found, expected.transpose(2, 0, 1) / 255, atol=1e-6)


def test_normalization_comes_from_options_then_the_folder_then_imagenet():
    def check(mean, std, /, **options):
        expected = ((PIXELS / 255 - mean) / std).transpose(2, 0, 1)
        np.testing.assert_allclose(first_image(**options), expected, atol=1e-5)

    check([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert "--mean is 0.485,0.456,0.406" in task_of(MODEL, "pets")[1]
    settings = {"size": 8, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}
    Path("classifier/preprocessor_config.json").write_text(json.dumps(settings))
    check([0.1, 0.2, 0.3], 0.5)
    check([0.1, 0.2, 0.3], [1, 2, 4], std="1,2,4")


def test_a_model_of_bytes_with_channels_last_and_an_open_size():
    text = "g (uint8[n, h, w, 3] image) => (float[n, h, w, 3] y) { y = Cast <to = 1> (image) }"
    save_model("bytes.onnx", text)
    with pytest.raises(benday.InputError, match="--image-size"):
        first_image("bytes.onnx")
    np.testing.assert_array_equal(first_image("bytes.onnx", image_size="8"), PIXELS, strict=True)
    assert first_image("bytes.onnx", image_size="4x6").shape == (4, 6, 3)


def test_stray_files_are_left_out():
    for name in [".DS_Store", "cats/._1.png", "cats/Thumbs.db", "__MACOSX/1.png", "dogs/list.txt"]:
        Path("pets", name).parent.mkdir(exist_ok=True)
        Path("pets", name).write_text("no image")
    Path("pets/dogs/more").mkdir()
    Path("pets/dogs/more/loop").symlink_to("..")
    Image.fromarray(PIXELS).save("pets/dogs/more/2.JPG")
    task, notes = task_of(MODEL, "pets")
    assert [row["labels"] for row in task.datasets[0]] == [0, 1, 1]
    assert task.metadata["classes"] == ["cats", "dogs"]
    assert "left out 1 file(s) that are no images of a class: 'dogs/list.txt'" in notes


def test_a_damaged_image_is_named():
    path = Path("pets/dogs/1.png")
    path.write_bytes(path.read_bytes()[:100])
    rows = task_of(MODEL, "pets")[0].datasets[0]
    with pytest.raises(benday.InputError, match=r"dogs/1.png.*truncated"):
        rows[1]
    path.write_text("<html>")
    with pytest.raises(benday.InputError, match=r"dogs/1.png"):
        task_of(MODEL, "pets")


def test_splits_are_not_classes():
    Path("pets/cats").rename("pets/train")
    Path("pets/dogs").rename("pets/val")
    with pytest.raises(benday.InputError, match="which are not classes"):
        task_of(MODEL, "pets")


@pytest.mark.parametrize(
    "options", [{"image_size": "9"}, {"image_size": "big"}, {"std": "0"}, {"mean": "1,2"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(benday.InputError, match=next(iter(options)).replace("_", "-")):
        first_image(**options)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, "benday.tools.data.images", raising=False)
    monkeypatch.delattr("benday.tools.data.images", raising=False)
    with pytest.raises(benday.UnsupportedError, match=r"benday\[images\]"):
        first_image()

"""Exported steps give the bits of Python's, and what they save goes back to ONNX."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from sklearn.datasets import load_digits

import benday
from benchmarks.c_program import SAVE, CProgram, Refused
from benday.cpu import jit
from benday.exporting.training import training_contents
from examples.digits import untrained_network
from sampling import sampled
from text_folders import write_folder
from training_models import assert_same_bits, batch, perceptron, trainer


def test_the_digits_network_trains_saves_resumes_and_goes_back_to_onnx(tmp_path):
    digits = load_digits()
    images, labels = digits.images[:, None].astype(np.float32) / 16, digits.target
    batches = [
        {"images": images[n : n + 32], "labels": labels[n : n + 32]} for n in range(0, 1440, 32)
    ]
    python, returned = (
        benday.TrainingSession(
            untrained_network(np.random.default_rng(0)),
            benday.CrossEntropy("logits", "labels", label_smoothing=0.1),
            benday.AdamW(5e-3),
        )
        for _ in range(2)
    )
    benday.export(python, tmp_path)
    saved = None
    for _ in range(3):
        with CProgram(tmp_path, weights=saved) as program:
            assert [program.step(x, 5e-3) for x in batches] == [python.step(x) for x in batches]
            assert program.allocations == 0
            program.call(SAVE, text=(saved := tmp_path / "trained.weights"))
            (logits,) = program.run({"images": images[1440:]})
    assert logits.tobytes() == python.run(None, {"images": images[1440:]})[0].tobytes()

    returned.load_exported(saved)
    assert returned.steps == python.steps and returned.step(batches[0]) == python.step(batches[0])
    assert_same_bits(returned.weights(), python.weights())
    returned.save(tmp_path / "digits.onnx")
    peer = onnxruntime.InferenceSession(tmp_path / "digits.onnx")
    assert np.mean(peer.run(None, {"images": images[1440:]})[0].argmax(1) == labels[1440:]) > 0.85


GROUPS = {"*bias": {"weight_decay": 0, "lr_scale": 3}, "second*": {"lr": 0.002}}
SETTINGS = {
    "momentum": {"optimizer": benday.SGD(0.1, momentum=0.9, dampening=0.1), "accumulate": 3},
    "groups": {"optimizer": benday.AdamW(0.1, groups=GROUPS), "clip_norm": 0.1},
    "live": {"model": perceptron(dropout=0.3, batch_norm=True), "batch_norm": "live", "seed": 5},
    "Lamb": {"optimizer": benday.Lamb(), "loss_scale": 128},
    "RMSprop": {"optimizer": benday.RMSprop(momentum=0.5, centered=True)},
    "Adagrad": {"optimizer": benday.Adagrad(lr_decay=0.1), "memory_limit": 1 << 20},
    "float16": {"model": perceptron(np.float16), "stochastic_rounding": True},
    "float64": {"model": perceptron(np.float64), "frozen": ["first*"]},
    "adapters": {"adapters": benday.LoRA("*weight", rank=2)},
    "targets": {"loss": benday.MeanSquaredError("logits", "wanted")},
}


@pytest.mark.parametrize("name", sampled(list(SETTINGS), every=2))
def test_settings_from_the_middle_of_a_run_at_changing_rates(name, tmp_path):
    session = trainer(**SETTINGS[name])
    dtype = name if name.startswith("float") else "float32"

    def feeds(seed):
        own = batch(1 + 5 * (seed % 3), seed, dtype)
        return {"x": own["x"], "wanted": own["x"][:, :3]} if name == "targets" else own

    session.step(feeds(1))
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        for step in range(7):
            session.optimizer.lr = rate = (0.03, 0.001, float(np.float32(np.pi / 300)))[step % 3]
            assert program.step(feeds(step), rate) == np.float32(session.step(feeds(step)))
        program.call(SAVE, text=tmp_path / "saved")
        for found, expected in zip(program.run(feeds(2)), session.run(None, feeds(2))):
            np.testing.assert_allclose(found, expected, 1e-6, 1e-6)
    returned = trainer(**SETTINGS[name])
    returned.load_exported(tmp_path / "saved")
    returned.optimizer.lr = rate
    assert [returned.step(feeds(n)) for n in range(3)] == [session.step(feeds(n)) for n in range(3)]


def test_adapters_on_a_decoder(tmp_path):
    model = benday.TextFolder(write_folder(tmp_path, "builder")).model
    loss = benday.CrossEntropy("logits", "labels", shift=1)
    session = benday.TrainingSession(model, loss, benday.Adam(0.01), adapters=benday.LoRA("*", 2))
    benday.export(session, tmp_path)
    pasts = {x.name: np.zeros((1, 1, 0, x.shape[3]), "f") for x in session.get_inputs()[2:4]}
    with CProgram(tmp_path) as program:
        for length in (5, 40, 2):
            ids = np.arange(3, 3 + length)[None]
            feeds = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "labels": ids, **pasts}
            assert program.step(feeds, 0.01) == session.step(feeds)
        ids, pasts = np.full((2, 3), 7), {name: x.repeat(2, 0) for name, x in pasts.items()}
        feeds = {"input_ids": ids, "labels": ids, **pasts}
        with pytest.raises(Refused, match="row 1 of 'attention_mask' has padding before a token"):
            program.step(feeds | {"attention_mask": [[1, 1, 1], [0, 1, 1]]}, 0.01)
        feeds["attention_mask"] = [[1, 0, 0], [1, 1, 0]]
        assert program.step(feeds, 0.01) == session.step(feeds)


def test_all_programs_take_the_targets_in_the_headers_type(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n] x) => (float[m] y) <float w = {3}, int64[1] start = {-5}, int64[1] end = {999}>
        { last = Slice(x, start, end) y = Mul(last, w) }""")
    loss = benday.MeanSquaredError("y", "wanted")
    session = benday.TrainingSession(model, loss, benday.SGD(0.01), trainable=["w"])

    def feeds(rows):
        return {"x": np.ones(rows, "f"), "wanted": np.linspace(1, 2, min(rows, 5))}

    session.step(feeds(9))
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        for rows in (3, 9, 1):
            assert program.step(feeds(rows), 0.01) == np.float32(session.step(feeds(rows)))


def test_a_step_is_compiled_once_for_all_the_sizes_that_it_serves():
    entries = training_contents(trainer(), jit.host_target()).entries
    assert [len(entry.variants) for entry in entries.values()] == [1, 1, 1]


def test_a_call_that_fails_changes_nothing(tmp_path):
    session, good = trainer(), batch()
    benday.export(session, tmp_path)
    with CProgram(tmp_path) as program:
        for feeds, rate, message in (
            (good | {"labels": good["labels"] + 3}, 0.01, "'labels' holds a"),
            (good | {"labels": good["labels"][1:]}, 0.01, r"no program.*'labels' \[11\]"),
            (good | {"x": good["x"] * np.nan}, 0.01, "not finite"),
            (good, -1, "learning rate cannot be -1"),
            (good, "nan", "learning rate cannot be nan"),
        ):
            with pytest.raises(Refused, match=message):
                program.step(feeds, rate)
        assert [program.step(good, 0.01) for _ in "ab"] == [session.step(good) for _ in "ab"]
        (tmp_path / "folder").mkdir()
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "empty").touch()
        before = set(os.listdir(tmp_path))
        for path in ("empty", "empty", "model.weights"):
            program.call(SAVE, text=tmp_path / path)
        for path in ("missing/saved", "folder", "pipe", "model.h"):
            with pytest.raises(Refused, match=f"cannot write '.*{path}': "):
                program.call(SAVE, text=tmp_path / path)
        assert set(os.listdir(tmp_path)) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_scale": "dynamic"}, "dynamic loss_scale"),
        ({"accumulate_by": "targets"}, "accumulate_by"),
        ({"optimizer": benday.SGD(groups={"*bias": {"lr": benday.Cosine(1, 9)}})}, "lr_scale"),
    ],
)
def test_what_python_decides_between_steps_is_refused(settings, message, tmp_path):
    with pytest.raises(benday.UnsupportedError, match=message):
        benday.export(trainer(**settings), tmp_path / "new")
    assert not os.listdir(tmp_path)


def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    benday.export(trainer(frozen=["first.weight"]), tmp_path)
    benday.export(benday.InferenceSession(perceptron()), tmp_path, "plain")
    whole = (tmp_path / "model.weights").read_bytes()
    for name, contents in {
        "short": whole[:-1],
        "empty": b"",
        "later": whole[:16] + b"\2" + whole[17:],
        "text": b"hello" * 99,
    }.items():
        (tmp_path / name).write_bytes(contents)
    for file, settings, message in (
        ("short", {}, "cut short"),
        ("empty", {}, "cut short"),
        ("later", {}, "has version 2"),
        ("text", {}, "no weights file"),
        ("missing", {}, "cannot read"),
        ("plain.weights", {}, "does not train"),
        ("model.weights", {"optimizer": benday.SGD()}, "trained with Adam"),
        ("model.weights", {"frozen": None}, "first.weight"),
        ("model.weights", {"model": perceptron(seed=1)}, "other values"),
    ):
        session = trainer(**{"frozen": ["first.weight"], **settings})
        before = session.weights()
        with pytest.raises(benday.CheckpointError, match=message):
            session.load_exported(tmp_path / file)
        assert_same_bits(session.weights(), before)

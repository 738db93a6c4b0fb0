"""`benday train` from a user's files to a model that has learned them."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import benday
from benday.tools.checkpointing import Checkpoints
from command_models import metadata, save_classifier, save_encoder, save_linear
from commands import benday_command
from text_folders import write_folder

X = np.random.default_rng(0).standard_normal((50, 2)).astype(np.float32)
NUMBERS = "linear.onnx --data numbers.csv --loss mse -o tuned.onnx --batch-size 8"
WORDS = {"abba": "early", "cab": "early", "bad cad": "early", "xyz": "late", "zzy wx": "late"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_linear("linear.onnx", outputs=1)
    rows = [f"{a};{b};{2 * a - b}".replace(".", ",") for a, b in X.tolist()]
    Path("numbers.csv").write_text("\n".join(["a;b;target", *rows]))
    save_encoder("encoder")
    Path("words.csv").write_text(
        "word,label\n" + "".join(f"{x},{y}\n" for x, y in WORDS.items()) * 4
    )


def attempt(flags):
    return benday_command("train", "--threads", 1, *flags.split())


def train(flags):
    outcome = attempt(f"{flags} --json")
    assert outcome.status == 0, outcome.err
    return outcome.json


def run(path, **feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def test_an_encoder_gets_a_head_that_ignores_padding():
    result = train("encoder --data words.csv --new-head --lr 0.05 --epochs 10 -o tuned")
    classes = metadata("tuned/model.onnx")["classes"]
    assert classes == result["classes"] == ["early", "late"]
    for word, label in WORDS.items():
        ids = np.array([[*word.encode(), 120, 97]])
        mask = np.array([[1] * len(word) + [0, 0]])
        padded = run("tuned/model.onnx", input_ids=ids, attention_mask=mask)
        plain = run("tuned/model.onnx", input_ids=ids[:, :-2], attention_mask=mask[:, :-2])
        np.testing.assert_allclose(padded, plain, atol=1e-5)
        assert classes[plain.argmax()] == label

    Path("late.csv").write_text("text,label\nxyz,LATE\n")
    again = train("tuned --data late.csv --tokenizer encoder -o again.onnx")
    assert (again["classes"], again["history"][0]["loss"] < 0.1) == (classes, True)


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ("", {"table", "dense"}),
        ("--frozen table", {"dense"}),
        ("--trainable table", {"table"}),
        ("--lora dense --lora-rank 2", {"dense.lora_A", "dense.lora_B"}),
    ],
)
def test_a_new_head_is_trained_with_whatever_is_chosen(flags, trained):
    before = os.listdir()
    result = train(f"encoder --data words.csv --new-head -o new/tuned --dry-run {flags}")
    assert set(result["trainable"]) == {"head.weight", "head.bias", *trained}
    assert (result["rows"], os.listdir()) == (20, before)


def test_a_dry_run_lists_the_weights():
    lines = attempt("encoder --data words.csv --new-head --frozen table -o x --dry-run").out
    trained = {line.split()[0] for line in lines.splitlines() if line.endswith(" yes")}
    assert trained == {"dense", "head.weight", "head.bias"}


def test_arrays_may_have_any_file_name_and_a_target_named_as_the_output():
    with open("arrays.bin", "wb") as file:
        np.savez(file, x=X, y=X[:, :1])
    flags = "linear.onnx --data arrays.bin --validation arrays.bin --loss mse -o tuned.onnx"
    (epoch,) = train(flags)["history"]
    error = np.mean((run("tuned.onnx", x=X) - X[:, :1]) ** 2)
    assert epoch["validation_loss"] == pytest.approx(error, rel=1e-5)


def test_images_give_a_classifier_new_classes():
    save_classifier("classifier")
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path("colours", name).mkdir(parents=True)
        for number in range(6):
            pixels = random.integers(0, 60, (9 + number, 12, 3), np.uint8)
            pixels[..., channel] += 180
            Image.fromarray(pixels).save(f"colours/{name}/{number}.jpg")
    flags = (
        "classifier --data colours --new-head --batch-size 6 --lr 0.05 --epochs 12 -o tuned.onnx"
    )
    assert "--open-batch" in attempt(flags).err
    train(f"{flags} --open-batch --mean 0.5 --std 0.5")
    saved = metadata("tuned.onnx")
    pure = (np.eye(3, dtype=np.float32) * 1.4 - 0.75)[..., None, None] * np.ones((8, 8), "f")
    found = [saved["classes"][number] for number in run("tuned.onnx", image=pure).argmax(1)]
    assert (found, saved["preprocessor_config"]["image_mean"]) == (
        ["red", "green", "blue"],
        [0.5] * 3,
    )


def test_adapters_teach_a_decoder_an_answer():
    write_folder(Path("decoder"), "builder")
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    longer = [{"role": "system", "content": "be brief"}, *chat]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": x}) for x in (chat, longer)))
    train("decoder --data chats.jsonl --lora head --trainable keys --lr 0.1 --epochs 60 -o tuned")
    answer = benday_command("generate", "tuned", "hi", "--chat", "--max-new-tokens", 2)
    assert answer.out == "yo\n"


def rates():
    with open("log.csv") as file:
        return [float(row["rate"]) for row in csv.DictReader(file)]


def test_a_schedule_spans_the_run_that_it_is_in():
    flags = f"{NUMBERS} --log log.csv"
    train(f"{flags} --validation 0.2 --epochs 2 --lr 0.1 --schedule linear --warmup 0.2")
    np.testing.assert_allclose(rates(), [0, 0.05, *np.arange(8, 0, -1) / 80], atol=1e-6)
    train(f"{flags} --resume --epochs 3")
    np.testing.assert_allclose(rates()[10:], np.arange(5, 0, -1) / 130, atol=1e-6)

    os.rename("tuned.checkpoint.safetensors", "first")
    os.remove("log.csv")
    train(f"{flags} --start-from first --lr 0.7 --schedule linear")
    np.testing.assert_allclose(rates(), np.arange(7, 0, -1) / 10, atol=1e-6)
    assert "give --lr and --schedule" in attempt(f"{flags} --resume --epochs 2").err
    train(f"{flags} --resume --epochs 2 --lr 0.7 --schedule linear")
    np.testing.assert_allclose(rates()[7:], np.arange(7, 0, -1) / 20, atol=1e-6)


def test_a_schedule_counts_updates():
    train(f"{NUMBERS} --epochs 2 --accumulate 3 --schedule cosine")
    facts = benday.checkpoint_facts("tuned.checkpoint.safetensors")
    assert facts["settings"]["lr"]["steps"] == facts["updates"] == 6


def test_a_group_has_its_own_settings():
    flags = f"{NUMBERS} --optimizer sgd --batch-size 50 --lr 0.1 --weight-decay 9"
    train(f"{flags} --group w:lr_scale=2,weight-decay=0")
    before, after = (run(x, x=np.eye(2, dtype="f"))[:, 0] for x in ("linear.onnx", "tuned.onnx"))
    gradient = 2 * X.T @ (X @ before - X @ [2, -1]) / len(X)
    np.testing.assert_allclose(after, before - 0.2 * gradient, atol=1e-5)


def test_patience_saves_the_best_epoch():
    Path("opposite.csv").write_text("a,b,target\n1,0,-2\n0,1,1\n")
    flags = f"{NUMBERS} --validation opposite.csv --lr 0.05 --metric mae"
    history = train(f"{flags} --epochs 20 --patience 2")["history"]
    error = np.abs(run("tuned.onnx", x=np.eye(2, dtype="f"))[:, 0] - [-2, 1]).mean()
    assert (len(history), history[0]["validation_mae"]) == (3, pytest.approx(error))


@pytest.mark.parametrize("step", [4, 7])
def test_a_stopped_run_with_everything_resumes_to_the_same_bits(step, monkeypatch):
    needed = "encoder --data words.csv --new-head --checkpoint-every 0"
    flags = (
        f"{needed} --lora dense --lora-rank 2 --lr 0.1 --schedule cosine --warmup 2 --epochs 4 "
        "--group head.*:lr_scale=3 --frozen head.bias --validation 0.2 --patience 2 --seed 3 "
        "--batch-size 4 --accumulate 3 --accumulate-by targets"
    )
    train(f"{flags} -o unbroken.onnx")

    def dying(self, save=Checkpoints.after_step):
        save(self)
        if self._session.steps == step:
            raise benday.Error("killed")

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "after_step", dying)
        assert "killed" in attempt(f"{flags} -o tuned.onnx").err
    train(f"{needed} -o tuned.onnx --resume")
    assert Path("tuned.onnx").read_bytes() == Path("unbroken.onnx").read_bytes()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--warmup 2", "add --schedule"),
        ("--schedule cosine --warmup 99", "cannot warm up for 99 of the run's 7"),
        ("--group w", "cannot understand --group"),
        ("--group w:rate=1", "no setting 'rate'"),
        ("--lora-rank 4", "add --lora"),
        ("--log numbers.csv", "would be overwritten"),
        ("--patience 2", "validation"),
        ("--validation .", "same kind"),
        ("--features a,a", "listed twice"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(flags, cause):
    before, outcome = os.listdir(), attempt(f"{NUMBERS} {flags}")
    assert (outcome.status, os.listdir()) == (1, before)
    assert cause in outcome.err

"""`benday report`: its options and its facts. `test_report_page.py` has the page."""

import numpy as np
import pytest

import benday
from benday.cpu.limits import Limits
from commands import benday_command, save_model, save_network
from text_folders import write_folder

MODEL = """g (float[64, 32] x) => (float[64, 32] y, float[64, 32] same) {
    product = MatMul(x, w)
    hidden = Tanh(product)
    second = MatMul(hidden, w)
    y = Softmax(second)
    same = Identity(x)
}"""


@pytest.fixture
def report(tmp_path):
    def run(model, *options):
        page = tmp_path / "report.html"
        return benday_command("report", model, "-o", page, "--threads", 1, "--json", *options).json

    return run


@pytest.fixture
def busy_machine(monkeypatch):
    """Measuring takes a second, and one test of it is enough."""
    limits = iter([(4e10, 1e10), (1e10, 2e10)] * 2)
    monkeypatch.setattr(benday, "measure_limits", lambda *_: Limits(*next(limits)))


def test_the_facts_are_the_programs(report, tmp_path):
    facts = report(save_model(tmp_path / "m.onnx", MODEL, {"w": np.eye(32, dtype=np.float32)}))
    assert facts.keys() >= {"file", "model", "setting", "seconds", "segments"}
    fused = next(kernel for kernel in facts["kernels"] if "make_product" in kernel["nodes"])
    assert (fused["flops"], fused["nodes"][-1]) == (2 * 64 * 32 * 32, "make_hidden")
    assert fused["why"].startswith("Fused: ")
    (copy,) = (kernel for kernel in facts["kernels"] if kernel["copy"])
    assert "output" in copy["why"]
    top = max(buffer["offset"] + buffer["size"] for buffer in facts["buffers"])
    assert top == facts["memory"]["arena_bytes"] >= facts["memory"]["lower_bound_bytes"] > 0
    assert min(facts["limits"].values()) > 0


def test_segments_follow_each_other(report, tmp_path, busy_machine):
    text = """g (float[8, 8] x) => (float y) {
        square = MatMul(x, x)
        cube = MatMul(square, x)
        volume = Det(cube)
        scaled = Mul(x, volume)
        later = MatMul(scaled, x)
        y = ReduceSum<keepdims = 0>(later)
    }"""
    facts = report(save_model(tmp_path / "cut.onnx", text))
    host = [kernel["kind"] for kernel in facts["kernels"]].index("host")
    lives = {name: buffer for buffer in facts["buffers"] for name, _ in buffer["tensors"]}
    assert facts["segments"] == 2
    assert lives["square"]["last"] < host < lives["later"]["first"]
    (later,) = (tensor for tensor in facts["tensors"] if tensor["name"] == "later")
    assert facts["buffers"][later["buffer"]] == lives["later"]
    assert (facts["limits"], facts["limits_spread"]) == ({"flops": 4e10, "bandwidth": 2e10}, 0.75)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ("--loss cross-entropy --optimizer sgd --momentum 0.9", {"first", "second"}),
        ("--loss mse --frozen first", {"second"}),
        ("--loss logits --lora first --lora-rank 2", {"first.lora_A", "first.lora_B"}),
    ],
)
def test_a_training_step(report, tmp_path, busy_machine, options, trained):
    save_network(model := tmp_path / "m.onnx")
    facts = report(model, "--shape", "batch=16", *options.split())
    assert facts["subject"] == "step"
    assert {x["phases"][0] for x in facts["kernels"]} == {"forward", "backward", "update"}
    assert {x["name"] for x in facts["tensors"] if x["fate"] == "variable"} == trained


@pytest.mark.parametrize(
    ("layout", "options", "context"), [("halves", [], 128), ("with past", ["--context", 5], 5)]
)
def test_a_token(report, tmp_path, busy_machine, layout, options, context):
    facts = report(write_folder(tmp_path / "model", layout), *options)
    types = {tensor["name"]: tensor["type"] for tensor in facts["tensors"]}
    assert (facts["subject"], types["input_ids"]) == ("token", "int64[1, 1]")
    assert types["attention_mask"] == f"int64[1, {context + 1}]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer sgd", "a training step needs a loss"),
        ("--context 4 --loss mse", "--context asks for a generated token"),
        ("--loss nothing", "'nothing'"),
    ],
)
def test_options_that_do_not_fit(report, tmp_path, options, message):
    save_network(model := tmp_path / "m.onnx")
    assert message in report(model, *options.split())["error"]["message"]


@pytest.mark.parametrize(("options", "past"), [([], 0), (["--shape", "PAST=3"], 3)])
def test_a_decoder_without_its_configuration_is_run(report, tmp_path, busy_machine, options, past):
    folder = write_folder(tmp_path / "model", "with past")
    (folder / "config.json").unlink()
    ports = benday.InferenceSession(next(folder.rglob("*.onnx"))).get_inputs()
    rows = next(port.shape[2] for port in ports if port.name.startswith("past"))
    facts = report(folder, *(option.replace("PAST", rows) for option in options))
    assert facts["subject"] == "run" and f"attention_mask [1, {32 + past}]" in facts["setting"]
    assert facts["setting"].count(f", {past}, ") == 1


def test_the_longest_context_is_named(report, tmp_path, busy_machine):
    folder = write_folder(tmp_path / "model", "with past")
    most = int(report(folder, "--context", 10**12)["error"]["hint"].split()[-1])
    assert report(folder, "--context", most)["subject"] == "token"
    assert report(folder, "--context", most + 1)["error"]["hint"].endswith(f"at most {most}")


def test_inputs_that_were_made_up_get_the_blame(report, tmp_path):
    text = "g (float[1] x, int64 i) => (float y) { y = Gather(x, i) }"
    np.save(x := tmp_path / "x.npy", np.ones(1, np.float32))
    error = report(save_model(tmp_path / "m.onnx", text), "--input", f"x={x}")["error"]
    assert "make_y" in error["message"] and error["hint"].endswith("--input for them: i [] = 1")

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from benday.tools.comparing import compare_with_plain, differs
from benday.tools.feeds import make_feeds
from commands import HOSTILE, benday_command, save_model, save_network

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(autouse=True)
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.savez("feeds.npz", x=X)
    return save_network("net.onnx")


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy", "feeds.npz", "x=feeds.npz"])
def test_run_saves_the_outputs(network, given):
    outcome = benday_command("run", "net.onnx", "--input", given, "--output", "out.npz")
    assert (outcome.status, outcome.err) == (0, "")
    assert "logits  float32[4, 3]" in outcome.out
    np.testing.assert_allclose(np.load("out.npz")["logits"], network(X), atol=1e-5)


def test_run_saves_a_lone_output_as_npy(network):
    assert benday_command("run", "net.onnx", "-i", "x.npy", "-o", "out.npy").status == 0
    np.testing.assert_allclose(np.load("out.npy"), network(X), atol=1e-5)


def test_a_generated_length_is_shown_with_its_value():
    save_model("cut.onnx", "g (int64[1] length) => (int64[1] y) { y = Neg(length) }")
    assert benday_command("check", "cut.onnx", "--json").json["tried_with"] == "length [1] = 1"


def test_run_fetches_inner_tensors_as_json():
    outcome = benday_command(
        "run", "net.onnx", "-i", "x.npy", "--fetch", "product", "--fetch", "hidden", "--json"
    )
    product, hidden = outcome.json["outputs"]
    assert (hidden["name"], hidden["dtype"], hidden["shape"]) == ("hidden", "float32", [4, 32])
    np.testing.assert_allclose(hidden["values"], np.tanh(product["values"]), atol=1e-6)


@pytest.mark.parametrize("output", ["file", "/layer.0/out", HOSTILE + "!"])
def test_any_name_works_and_stays_text(network, output):
    save_network("odd.onnx", rename={"x": HOSTILE, "logits": output})
    ran = benday_command("run", "odd.onnx", "-i", f"{HOSTILE}=x.npy", "-o", "out.npz")
    np.testing.assert_allclose(np.load("out.npz")[output], network(X), atol=1e-5)
    checked = benday_command("check", "odd.onnx", "--shape", f"{HOSTILE}=2x8")
    assert "[bold]$x\\n\\x1b[2J" in checked.out
    assert "\x1b" not in ran.out + checked.out


def test_run_carries_small_floats_and_sequences_through_numpy_files():
    text = """g (bfloat16[2] x) => (bfloat16[2] y, seq(float[2]) parts) {
        y = Neg(x)
        wide = Cast<to = 1>(x)
        parts = SequenceConstruct(wide, wide)
    }"""
    np.save("x.npy", np.float32([1.5, np.inf]))
    benday_command("run", save_model("small.onnx", text), "-i", "x.npy", "-o", "out.npz")
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {
        "y": [-1.5, -np.inf],
        "parts/0": [1.5, np.inf],
        "parts/1": [1.5, np.inf],
    }
    printed = benday_command("run", "small.onnx", "-i", "x.npy", "--json").json
    assert printed["outputs"][0]["values"] == [-1.5, None]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("check text.npy", "text.npy"),
        ("run net.onnx", "--input x=FILE.npy"),
        ("run net.onnx -i x=absent.npy", "No such file"),
        ("run net.onnx -i x=text.npy", "no NumPy file"),
        ("run net.onnx -i x=cut.npy", "cannot read 'cut.npy'"),
        ("run net.onnx -i cut.npz", "cannot read 'cut.npz'"),
        ("run net.onnx -i x=objects.npy", "cannot read 'objects.npy'"),
        ("run net.onnx -i x=doubles.npy", "must be float32"),
        ("run net.onnx -i y=x.npy", "'y'"),
        ("run net.onnx -i x.npy -i feeds.npz", "twice"),
        ("run net.onnx -i x.npy -o absent/out.npz", "cannot write"),
        ("run net.onnx -i x.npy -o net.onnx", "would be overwritten"),
        ("run net.onnx -i x=x.npy -o ./x.npy", "would be overwritten"),
        ("report net.onnx -i feeds.npz -o feeds.npz", "would be overwritten"),
        (
            "train net.onnx --data feeds.npz --validation x.npy --loss l1 --output x.npy",
            "overwritten",
        ),
        ("run net.onnx -i x.npy --fetch hidden --fetch logits -o out.npy", "can hold one array"),
        ("report net.onnx -o .", "cannot write"),
        ("bench net.onnx -s x=2x9", "must have the shape"),
        ("bench net.onnx -s x=-2x8", "cannot understand"),
        ("bench net.onnx -s batch=2x8", "cannot understand"),
        ("bench net.onnx -s y=2", "'batch'"),
        ("bench net.onnx -s batch=100000000000000000", "does not fit in memory"),
    ],
)
def test_a_mistake_gets_a_few_lines(arguments, cause):
    Path("text.npy").write_text("<html>hello</html>")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("cut.npz").write_bytes(Path("feeds.npz").read_bytes()[:-30])
    np.save("objects.npy", np.array([{}]))
    np.save("doubles.npy", X.astype(np.float64))
    outcome = benday_command(*arguments.split())
    assert (outcome.status, outcome.out) == (1, "")
    assert cause in outcome.err
    assert len(outcome.err.splitlines()) <= 3
    assert cause in str(benday_command(*arguments.split(), "--json").json["error"].values())


def test_check_passes_a_sound_model():
    verdict = benday_command("check", "net.onnx", "--run", "--json").json
    assert verdict["inputs"] == [{"name": "x", "shape": ["batch", 8], "type": "tensor(float)"}]
    assert (verdict["ok"], verdict["trainable"], verdict["findings"]) == (True, True, [])


def test_check_sees_no_fault_in_random_numbers():
    text = "g (float[4] x) => (float[4] y) { noise = RandomNormalLike(x) y = Add(x, noise) }"
    assert benday_command("check", save_model("noisy.onnx", text), "--run").status == 0


def test_check_lists_all_unsupported_nodes_beside_the_interface():
    text = "g (float[n, 2] x) => (float[n, 2] z) { y = my.Twist(x) \n z = my.Shout(y) }"
    outcome = benday_command("check", save_model("odd.onnx", text))
    assert outcome.status == 1
    for expected in ["x  tensor(float)  [n, 2]", "make_y", "Twist", "make_z", "Shout"]:
        assert expected in outcome.out


def test_check_names_what_keeps_a_model_from_training():
    text = "g (float[2, 2] x) => (float y) { y = Det(x) }"
    outcome = benday_command("check", save_model("det.onnx", text), "--json")
    assert (outcome.status, outcome.json["trainable"]) == (0, False)
    assert "make_y" in outcome.json["why_untrainable"]


def test_check_does_not_blame_a_model_for_guessed_shapes():
    text = "g (float[n] x) => (float[2, 3] y) <int64[2] to = {2, 3}> { y = Reshape(x, to) }"
    guessed = benday_command("check", save_model("six.onnx", text))
    assert guessed.status == 0
    assert "Not compiled" in guessed.out
    assert "Compiles for x [6]" in benday_command("check", "six.onnx", "-s", "n=6").out
    assert benday_command("check", "six.onnx", "-s", "n=5").status == 1


def test_check_traces_a_nan_past_an_infinite_mask():
    text = """g (float[4, 8] x) => (float[4, 8] y) {
        mask = Identity(minus)
        root = Sqrt(x)
        masked = Add(mask, root)
        y = Softmax(masked)
    }"""
    save_model("nan.onnx", text, {"minus": np.float32([0] * 7 + [-np.inf])})
    outcome = benday_command("check", "nan.onnx", "--run", "-i", "x.npy")
    assert outcome.status == 1
    assert "tensor 'root' from node 'make_root' (Sqrt) is not finite: 16 NaN" in outcome.out
    harmless = benday_command("check", "nan.onnx", "--run")
    assert harmless.status == 0
    assert "but the outputs are finite" in harmless.out


def test_check_names_the_first_tensor_that_differs():
    text = "g (float[4, 8] x) => (float[4, 8] y) {{ a = Neg(x) \n b = {}(a) \n y = Exp(b) }}"
    right = save_model(Path("right.onnx"), text.format("Tanh"))
    miscompiled = benday.InferenceSession(save_model("wrong.onnx", text.format("Sin")))
    (finding,) = compare_with_plain(right, miscompiled, {"x": X})
    assert (finding.tensor, finding.node, finding.operator) == ("b", "make_b", "Tanh")


@pytest.mark.parametrize(("shift", "is_fault"), [(0.1, False), (0.3, True)])
def test_one_step_of_a_quantizer_is_no_fault(shift, is_fault):
    text = """g (float[4, 8] x) => (float[4, 8] y) <float scale = {{0.125}}, int8 zero = {{0}},
    float other = {{0.125}}, float shift = {{{}}}> {{
        moved = Add(x, shift)
        small = QuantizeLinear({}, scale, zero)
        y = DequantizeLinear(small, other, zero)
    }}"""
    right = save_model(Path("right.onnx"), text.format(shift, "x"))
    other = benday.InferenceSession(save_model("other.onnx", text.format(shift, "moved")))
    (finding,) = compare_with_plain(right, other, {"x": X})
    assert (finding.tensor, finding.is_fault) == ("small", is_fault)


def test_a_product_may_round_its_activations():
    text = """g (float[4, 64] x) => (float[4, 32] y) {
        y = com.microsoft.MatMulNBits<K = 64, N = 32, block_size = 32, accuracy_level = 4>(x, w, s)
    }"""
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(32, 2, 16), dtype=np.uint8)
    for name, scale in ("right.onnx", 1), ("wrong.onnx", 1.1):
        model = onnx.load(save_model(name, text, {"w": codes, "s": np.full(64, scale, np.float32)}))
        model.opset_import.add(domain="com.microsoft", version=1)
        onnx.save(model, name)
    outcome = benday_command("check", "right.onnx", "--run")
    assert outcome.status == 0 and "Note: tensor 'y'" in outcome.out and "agrees" not in outcome.out
    feeds = {"x": random.random((4, 64), np.float32)}
    (finding,) = compare_with_plain(
        Path("right.onnx"), benday.InferenceSession("wrong.onnx"), feeds
    )
    assert finding.is_fault


def test_differences_beyond_rounding_are_told():
    assert differs(X * np.float32(1.0001), X) is None
    assert differs([X, X], [X, X]) is differs(None, None) is None
    assert "32 of 32" in differs(X * np.float32(1.1), X)
    assert "1 of 2 elements, first at [1]" in differs(np.array([1, 2]), np.array([1, 3]))
    assert "shape" in differs(X[:1], X)
    assert "number of tensors" in differs([X], [X, X])
    assert "number of tensors" in differs(None, X)


def test_bench_times_both_engines_and_lists_kernels():
    arguments = ["bench", "net.onnx", "--shape", "batch=5", "--seconds", "0", "--threads", "1"]
    figures = benday_command(*arguments, "--json").json
    assert (figures["shapes"], figures["notes"]) == ({"x": [5, 8]}, [])
    assert list(figures["latency_seconds"]) == ["Benday", "ONNX Runtime"]
    assert sum(kernel["flops"] for kernel in figures["kernels"]) == 2 * 5 * (8 * 32 + 32 * 3)
    printed = benday_command(*arguments, "--no-peer").out
    assert "p99" in printed
    assert "make_product and 1 more" in printed
    assert "ONNX Runtime" not in printed


def test_one_shape_sizes_the_inputs_that_share_its_names():
    text = "g (float[a, b] x, int64[a, b] y, float[c, d] z) => (float[a, b] w) { w = Neg(x) }"
    outcome = benday_command("check", save_model("three.onnx", text), "-s", "y=2x5")
    assert "x [2, 5], y [2, 5], z [1, 32]" in outcome.out


def test_cache_is_shown_and_cleared(monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", "cache")
    benday_command("run", "net.onnx", "-i", "x.npy")
    Path("cache/notes.txt").write_text("mine")
    assert benday_command("cache", "--json").json["entries"] > 0
    assert "cache: 0 files" in benday_command("cache", "clear").out
    assert [path.name for path in Path("cache").rglob("*") if path.is_file()] == ["notes.txt"]


def test_a_terminal_sees_progress_and_a_pipe_only_the_result():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "benday", "run", "net.onnx", "-i", "x.npy"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as job:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                shown += chunk
        assert job.stdout.read().startswith(b"  logits")
    assert b"Compiling" in shown


def test_an_error_has_the_name_of_a_public_class():
    save_model("sum.onnx", "g (float[n, 8] x, float[m, 8] y) => (float[n, 8] z) { z = Add(x, y) }")
    np.save("y.npy", X[:3])
    outcome = benday_command("run", "sum.onnx", "-i", "x=x.npy", "-i", "y=y.npy", "--json")
    assert (outcome.status, outcome.json["error"]["type"]) == (1, "InputError")
    assert outcome.err.startswith("InputError: ")


@pytest.mark.parametrize(
    ("shapes", "past", "mask"),
    [([], 0, 32), (["input_ids=1x2", "old=5"], 5, 7), (["input_ids=1x2", "total=9"], 7, 9)],
)
def test_a_decoder_s_mask_covers_its_past_and_its_tokens(tmp_path, shapes, past, mask):
    text = """g (float[1, new] input_ids, float[1, total] attention_mask, float[1, 1, old, 1] past)
    => (float[1, total] y) {
        flat = Flatten(past)
        seen = Concat<axis = 1>(flat, input_ids)
        y = Mul(seen, attention_mask)
    }"""
    ports = benday.InferenceSession(save_model(tmp_path / "m.onnx", text)).get_inputs()
    feeds = make_feeds(ports, None, shapes)
    assert (feeds["past"].shape[2], feeds["attention_mask"].shape[1]) == (past, mask)
    options = [f"--shape={shape}" for shape in shapes]
    assert benday_command("check", tmp_path / "m.onnx", "--run", *options).status == 0

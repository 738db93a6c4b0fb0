"""The cache holds no weights but those of files, and only its owner can read or change it."""

import os
import pickle
import stat
import tempfile

import numpy as np
import onnx
import pytest

import benday
from benday import compiler
from benday.cpu import jit
from onnx_text import parse

SECRET, KEY, SCALE = np.float32(0.7312345), np.int64(0x1EC2E7C0DE5EED11), np.float32(7654321)
FEEDS = {"x": np.ones((2, 64), np.float32), "i": np.arange(4)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    jit._recent.clear()
    before = os.umask(0)
    yield tmp_path / "cache"
    os.umask(before)


def private_model(columns=64):
    model = parse("""g (float[2, 64] x, int64[4] i) => (float[2, n] confidential, int64[4] j) {
        product = MatMul(x, w)  bent = Tanh(product)  confidential = Mul(bent, scale)
        j = BitwiseXor(i, key)
    }""")
    weight = np.tile([SECRET, -SECRET], (64, columns // 2))
    for name, value in {"w": weight, "key": KEY, "scale": SCALE}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def leaked(folder):
    contents = b"".join(path.read_bytes() for path in folder.rglob("*.entry"))
    assert list(folder.glob("kernels/*.entry"))
    secrets = [SECRET.tobytes(), KEY.tobytes(), SCALE.tobytes(), b"confidential"]
    return [secret for secret in secrets if secret in contents]


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        lambda model: model.SerializeToString(),
        lambda model: benday.Builder(model).model,
        benday.load,
    ],
    ids=["proto", "bytes", "builder", "ir"],
)
def test_only_code_is_cached_of_a_model_in_memory(folder, given):
    session = pickle.loads(pickle.dumps(benday.InferenceSession(given(private_model()))))
    y, j = session.run(None, FEEDS)
    np.testing.assert_allclose(y[0, :2], [SCALE, -SCALE], rtol=1e-6)
    np.testing.assert_array_equal(j, FEEDS["i"] ^ KEY)
    assert leaked(folder) == []


def test_only_code_is_cached_of_training_a_model_in_memory(folder):
    loss = benday.L1("confidential", "t")
    trainer = benday.TrainingSession(private_model(), loss, benday.SGD(lr=0.1))
    trainer.step({**FEEDS, "t": FEEDS["x"]})
    assert leaked(folder) == []


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has it")
def test_a_path_that_leads_to_memory_is_no_file(folder):
    with open(os.memfd_create("decrypted"), "wb", buffering=0) as file:
        file.write(private_model().SerializeToString())
        benday.InferenceSession(f"/proc/self/fd/{file.fileno()}").run(None, FEEDS)
    assert leaked(folder) == []


def test_a_large_model_in_memory_goes_to_no_temporary_file(monkeypatch):
    opened, temporary = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **x: opened.append(1) or temporary(**x))
    session = benday.InferenceSession(private_model(columns=1 << 15))
    assert pickle.loads(pickle.dumps(session)).run(None, FEEDS)[0].shape == (2, 1 << 15)
    assert opened == []


def run_file(folder):
    onnx.save(private_model(), path := folder.parent / "model.onnx")
    benday.InferenceSession(path).run(None, FEEDS)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_is_private(folder, exists):
    if exists:
        (folder / "programs").mkdir(parents=True)
    run_file(folder)
    assert modes(folder, *folder.iterdir()) == {0o700}
    assert modes(*folder.glob("*/*")) == {0o600}


def test_a_folder_with_other_uses_keeps_its_mode(folder):
    folder.mkdir(0o755)
    (folder / "notes.txt").touch()
    run_file(folder)
    assert (modes(folder), modes(folder / "kernels", folder / "programs")) == ({0o755}, {0o700})


@pytest.mark.parametrize("mode", [0o620, 0o602], ids=oct)
def test_entries_that_others_can_write_are_ignored_and_replaced(folder, monkeypatch, mode):
    run_file(folder)
    for entry in folder.glob("programs/*"):
        entry.chmod(mode)
    planned, prepare = [], compiler.prepare
    monkeypatch.setattr(
        compiler, "prepare", lambda *given, **how: planned.append(1) or prepare(*given, **how)
    )
    run_file(folder)
    run_file(folder)
    assert (planned, modes(*folder.glob("programs/*"))) == ([1], {0o600})

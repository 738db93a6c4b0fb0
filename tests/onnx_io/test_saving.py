"""Saving destroys nothing that is in use, leaves nothing behind, and lets nobody new read."""

import io
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import benday
from benday import files
from benday.onnx_io.file import writer
from commands import benday_command
from onnx_text import parse

WEIGHT = np.random.default_rng(0).standard_normal((32, 256), np.float32)
IDENTITY = np.eye(32, dtype=np.float32)
ACCESS_LIST = "system.posix_acl_access"

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def in_a_folder_with_the_usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def large(monkeypatch):
    """Every model is saved with a second file."""
    monkeypatch.setattr(writer, "LARGEST_SINGLE_FILE", 1000)


def dense(weight=WEIGHT):
    model = parse("g (float[n, 32] x) => (float[n, 256] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def sparse():
    model = parse("g (float[n, 32] x) => (float[n, 256] y) { y = MatMul(x, w) }")
    values, indices = np.float32([1, 2]), np.int64([0, 17])
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(
            numpy_helper.from_array(values, "w"), numpy_helper.from_array(indices), [32, 256]
        )
    )
    return model


def assert_weight(path, expected):
    (y,) = benday.InferenceSession(path).run(None, {"x": IDENTITY})
    np.testing.assert_array_equal(y, expected)


def data_files():
    return sorted(Path().glob("*.data"))


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    ("name", "copy"), [("m.onnx", "best.onnx"), ("m.onnx", "m.onnx.bak"), ("m.json", "best.json")]
)
def test_data_goes_when_no_model_in_the_folder_names_it(large, name, copy):
    benday.save(dense(), name)
    (first,) = data_files()
    Path("log.txt").write_text(f"saved {first}")
    shutil.copy(name, copy)
    benday.save(dense(2 * WEIGHT), name)
    benday.save(dense(3 * WEIGHT), name)
    assert_weight(copy, WEIGHT)
    assert len(data_files()) == 2
    benday.save(dense(4 * WEIGHT), copy)
    assert not first.exists()
    assert_weight(name, 3 * WEIGHT)


@pytest.mark.parametrize("name", ["m.json", "m.onnxtxt", "m.textproto"])
def test_a_text_models_backup_keeps_its_data(large, name):
    benday.save(dense(), name)
    shutil.copy(name, f"{name}.bak")
    benday.save(dense(2 * WEIGHT), name)
    os.replace(f"{name}.bak", name)
    assert_weight(name, WEIGHT)


def test_a_model_is_not_saved_over_its_own_data():
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="weights")
    with pytest.raises(benday.InputError, match=r"'weights' holds the external data of 'm\.onnx'"):
        benday.save("m.onnx", "weights")
    assert_weight("m.onnx", WEIGHT)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o664], ids=oct)
@pytest.mark.parametrize("linked", [False, True])
def test_drafts_and_data_are_as_private_as_the_old_file(large, monkeypatch, wanted, linked):
    old = Path("old.onnx" if linked else "m.onnx")
    onnx.save(dense(), old)
    old.chmod(wanted)
    if linked:
        Path("m.onnx").symlink_to(old)
    seen = set()
    monkeypatch.setattr(os, "fsync", lambda _: seen.update(map(mode, os.listdir())))
    benday.save(dense(), "m.onnx")
    assert seen == {mode("m.onnx"), *map(mode, data_files())} == {wanted}


def test_weights_from_private_data_stay_private():
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="weights")
    os.chmod("weights", 0o600)
    benday.save("m.onnx", "m.onnx")
    assert mode("m.onnx") == 0o600


def test_a_link_into_a_private_folder_is_replaced_by_a_private_file():
    os.mkdir("private", 0o700)
    onnx.save(dense(), "private/m.onnx")
    Path("m.onnx").symlink_to("private/m.onnx")
    benday.save(dense(), "m.onnx")
    assert mode("m.onnx") == 0o600


@as_root
@pytest.mark.parametrize("may_give_away", [True, False])
def test_the_group_is_kept_or_gets_nothing(monkeypatch, may_give_away):
    def refuse(*_):
        raise PermissionError

    onnx.save(dense(), "m.onnx")
    os.chown("m.onnx", 1234, 5678)
    os.chmod("m.onnx", 0o640)
    if not may_give_away:
        monkeypatch.setattr(os, "fchown", refuse)
    benday.save(dense(), "m.onnx")
    status = os.stat("m.onnx")
    expected = (1234, 5678, 0o640) if may_give_away else (0, os.getegid(), 0o600)
    assert (status.st_uid, status.st_gid, mode("m.onnx")) == expected


def let_one_user_read(path, attribute):
    """As `setfacl -m u::rw,u:1234:r,g::-,o::-` does."""
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    value = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, value)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access lists")
    return value


def test_an_access_list_is_kept():
    onnx.save(dense(), "m.onnx")
    value = let_one_user_read("m.onnx", ACCESS_LIST)
    benday.save(dense(), "m.onnx")
    assert os.getxattr("m.onnx", ACCESS_LIST) == value


def test_the_folder_s_default_access_list_adds_no_reader():
    onnx.save(dense(), "m.onnx")
    os.chmod("m.onnx", 0o640)
    let_one_user_read(".", "system.posix_acl_default")
    benday.save(dense(), "m.onnx")
    assert ACCESS_LIST not in os.listxattr("m.onnx")


@pytest.mark.parametrize("way", ["snapshot", "blob", "new name", "linked folder"])
def test_a_hub_s_cache_is_not_written(way):
    repository = Path("hub/models--a--b").absolute()
    blob, snapshot = repository / "blobs" / "1a2b", repository / "snapshots" / "3c4d" / "onnx"
    blob.parent.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(dense(), blob)
    (snapshot / "m.onnx").symlink_to(blob)
    Path("mine").symlink_to(snapshot)
    path = {"blob": blob, "new name": snapshot / "t.onnx", "linked folder": "mine/m.onnx"}
    trainer = benday.TrainingSession(snapshot / "m.onnx", benday.MeanSquaredError("y", "t"))
    trainer.set_weights({"w": -WEIGHT})
    for save in (trainer.save, trainer.save_checkpoint):
        with pytest.raises(benday.InputError, match=r"(?s)hub's cache.*folder of your own"):
            save(path.get(way, snapshot / "m.onnx"))
    assert_weight(snapshot / "m.onnx", WEIGHT)


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(benday.InputError, match=r"'pipe'.*a pipe"):
        benday.save(dense(), "pipe")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("command", ["run m.onnx -i x.npy", "report m.onnx"])
@pytest.mark.parametrize("output", ["weights", "sub/../weights"])
def test_no_command_overwrites_external_data(command, output):
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="weights")
    np.save("x.npy", IDENTITY)
    os.mkdir("sub")
    outcome = benday_command(*command.split(), "--output", output)
    assert (outcome.status, "would be overwritten" in outcome.err) == (1, True)
    assert_weight("m.onnx", WEIGHT)


def test_results_are_not_saved_under_another_format_s_name():
    onnx.save(dense(), "m.onnx")
    np.save("x.npy", IDENTITY)
    outcome = benday_command("run", "m.onnx", "-i", "x.npy", "-o", "out.json")
    assert (outcome.status, ".npz" in outcome.err, Path("out.json").exists()) == (1, True, False)


def test_a_trained_sparse_initializer_is_saved():
    trainer = benday.TrainingSession(sparse(), benday.MeanSquaredError("y", "t"), benday.SGD(lr=9))
    trainer.step({"x": IDENTITY, "t": WEIGHT})
    trainer.save("t.onnx")
    onnx.checker.check_model("t.onnx", full_check=True)
    assert np.count_nonzero(trainer.weights()["w"]) == WEIGHT.size
    assert_weight("t.onnx", trainer.weights()["w"])


def test_the_builder_sees_a_sparse_initializer():
    builder = benday.Builder(sparse())
    assert (builder.shape("w"), builder.dtype("w")) == ((32, 256), np.float32)
    with pytest.raises(benday.ModelError, match="already named 'w'"):
        builder.weight("w", WEIGHT)
    total = builder.output(builder.op.ReduceSum("w", keepdims=0))
    assert benday.InferenceSession(builder.model).run([total], {"x": IDENTITY}) == [3]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("name", ["t.json", "t.textproto", "t.onnxtxt"])
@pytest.mark.parametrize("limit", [1000, 2**30])
def test_the_name_chooses_the_format(monkeypatch, name, limit):
    monkeypatch.setattr(writer, "LARGEST_SINGLE_FILE", limit)
    benday.save(dense(), name, {"w": -WEIGHT})
    (saved,) = onnx.load(name).graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(saved), -WEIGHT)
    assert_weight(name, -WEIGHT)


def test_a_format_that_would_lose_a_tensor_is_refused():
    with pytest.raises(benday.InputError, match=r"(?s)t\.onnxtxt.*cannot hold.*\.onnx"):
        benday.save(sparse(), "t.onnxtxt")
    assert os.listdir() == []


def test_a_destination_for_a_model_is_checked_before_the_work():
    from benday.destinations import check_destination

    onnx.save(sparse(), model := Path("m.onnx"))
    for name in ("m.onnx", "t.json"):
        check_destination(Path(name), model=model, saves_model=True)
    with pytest.raises(benday.InputError, match="cannot hold"):
        check_destination(Path("t.onnxtxt"), model=model, saves_model=True)
    with pytest.raises(benday.InputError, match="shorter name"):
        check_destination(Path("t" * 256), model=model, saves_model=True)


def kill_a_save(limit):
    """It dies when all is written, as the model is about to take its place."""
    script = f"""
import os, signal, benday
from benday.onnx_io.file import writer
writer.LARGEST_SINGLE_FILE = {limit}
def die(draft, target, replace=os.replace):
    os.kill(os.getpid(), signal.SIGKILL) if str(target) == "m.onnx" else replace(draft, target)
os.replace = die
benday.save("m.onnx", "m.onnx")
"""
    onnx.save(dense(), "m.onnx")
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (draft,) = Path().glob(".*.partial")
    return draft


@pytest.mark.parametrize("limit", [1000, 2**30])
def test_a_later_save_removes_what_a_killed_one_left(limit):
    kill_a_save(limit)
    assert_weight("m.onnx", WEIGHT)
    Path(".notes.partial").touch()
    benday.save(dense(), "other.onnx")
    assert sorted(os.listdir()) == [".notes.partial", "m.onnx", "other.onnx"]


def test_the_data_of_a_dead_draft_stays_if_a_model_names_it():
    draft = kill_a_save(1000)
    shutil.copy(draft, "rescued.onnx")
    benday.save(dense(), "other.onnx")
    assert not draft.exists()
    assert_weight("rescued.onnx", WEIGHT)


def test_a_save_leaves_the_draft_of_a_running_one_alone():
    with files.replaced("slow") as file:
        file.write(b"whole")
        benday.save(dense(), "m.onnx")
    assert Path("slow").read_bytes() == b"whole"


@pytest.mark.parametrize("stem", ["m" * 240, "名" * 83])
def test_the_longest_names_work(large, stem):
    for weight in (WEIGHT, -WEIGHT):
        benday.save(dense(weight), f"{stem}.onnx")
    assert_weight(f"{stem}.onnx", -WEIGHT)
    assert len(os.listdir()) == 2
    np.save("x.npy", IDENTITY)
    assert benday_command("run", f"{stem}.onnx", "-i", "x.npy", "-o", f"{stem}.npy").status == 0
    np.testing.assert_array_equal(np.load(f"{stem}.npy"), -WEIGHT)


@pytest.mark.parametrize("name", ["link.onnx", "m.onnx", "m.bin"])
def test_a_checkpoint_does_not_replace_the_model_that_it_needs(name):
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="m.bin")
    os.symlink("m.onnx", "link.onnx")
    session, before = benday.TrainingSession("link.onnx", "y"), Path(name).read_bytes()
    with pytest.raises(benday.InputError, match=f"'{name}' holds the"):
        session.save_checkpoint(name)
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("method", ["save", "save_checkpoint", "load_checkpoint"])
def test_a_file_object_is_no_path(method):
    with pytest.raises(benday.InputError, match="a BytesIO is no path"):
        getattr(benday.TrainingSession(dense(), "y"), method)(io.BytesIO())

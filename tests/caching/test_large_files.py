"""A cached start reads next to nothing of a large model, and yet sees every change to it."""

import errno
import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from benday.caching import entries, stamps
from onnx_text import parse

pytestmark = pytest.mark.usefixtures("folder")

TABLE = (np.arange(6000 * 256, dtype=np.float32) % 251).reshape(6000, 256)
ROW, TICK = 3001, 0.02


@pytest.fixture(autouse=True)
def short_tick(monkeypatch):
    monkeypatch.setattr(stamps, "_FINE_TICK", int(TICK * 1e9))


def write(path, table=TABLE, external=True):
    model = parse("g (int64[n] i) => (float[n, 256] y) { rows = Gather(table, i)  y = Neg(rows) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, path, save_as_external_data=external, location="data")
    time.sleep(TICK)
    return path


def first_element(path, name="y", **settings):
    return element_of(benday.InferenceSession(path, **settings), name)


def element_of(session, name):
    return abs(session.run([name], {"i": [ROW]})[0][0, 0])


def bytes_moved():
    counts = re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())
    return sum(map(int, counts))


def large_entries(folder):
    return [file for file in folder.glob("programs/*") if file.stat().st_size >= TABLE.nbytes]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="nothing counts bytes")
@pytest.mark.parametrize("external", [False, True])
def test_a_cached_start_neither_copies_nor_hashes_the_model(tmp_path, external):
    first_element(path := write(tmp_path / "model.onnx", external=external))
    before = bytes_moved()
    assert first_element(path) == TABLE[ROW, 0]
    assert bytes_moved() - before < TABLE.nbytes / 20


@pytest.mark.parametrize("external", [False, True])
def test_one_number_that_changes_under_the_same_date_is_noticed(tmp_path, external):
    first_element(path := write(tmp_path / "model.onnx", external=external))
    holder = tmp_path / "data" if external else path
    status, start = holder.stat(), holder.read_bytes().index(TABLE[:2].tobytes())
    with holder.open("r+b") as file:
        file.seek(start + TABLE[:ROW].nbytes)
        file.write(np.float32(777).tobytes())
    os.utime(holder, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert first_element(path) == 777


def test_a_write_through_a_memory_map_is_noticed(tmp_path):
    kind = subprocess.run(["stat", "-fc", "%T", tmp_path], capture_output=True, check=False).stdout
    if b"tmpfs" in kind:
        pytest.skip("a file in memory is never written back")
    path = write(tmp_path / "model.onnx")
    table = np.memmap(tmp_path / "data", np.float32, "r+", shape=TABLE.shape)
    for number in 777, 778:
        table[ROW, 0] = number
        time.sleep(TICK)
        assert first_element(path) == number


def test_a_file_that_has_just_been_written_is_not_known_by_its_stamp(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(stamps, "_FINE_TICK", 10**12)
    first_element(write(tmp_path / "model.onnx"))
    assert len(large_entries(folder)) == 1
    assert not list(folder.glob("*/*.partial"))


def test_a_link_that_leads_to_other_data_is_noticed(tmp_path):
    for name, table in {"first": TABLE, "second": TABLE + 1}.items():
        path = write(tmp_path / "model.onnx", table)
        (tmp_path / "data").rename(tmp_path / name)
    for name, added in ("first", 0), ("second", 1), ("first", 0):
        (tmp_path / "data").unlink(missing_ok=True)
        (tmp_path / "data").symlink_to(name)
        time.sleep(TICK)
        assert first_element(path) == TABLE[ROW, 0] + added
    (tmp_path / "data").unlink()
    with pytest.raises(benday.ModelError, match="cannot read the external data"):
        first_element(path)


def test_a_cached_session_outlives_its_files_and_the_cache(tmp_path):
    first_element(path := write(tmp_path / "model.onnx"))
    session = benday.InferenceSession(path)
    (tmp_path / "data").write_bytes(b"overwritten")
    path.unlink()
    benday.cache.clear()
    assert element_of(session, "rows") == TABLE[ROW, 0]


def test_programs_share_the_weights_on_disk(tmp_path, folder, planned):
    session = benday.InferenceSession(path := write(tmp_path / "model.onnx"))
    element_of(session, "y"), element_of(session, "rows")
    assert len(large_entries(folder)) == 2, "the model's copy, and one pack"
    assert first_element(path, "rows") == TABLE[ROW, 0]
    assert len(planned) == 2


def test_large_entries_are_checked_again_after_a_restart(tmp_path, folder, monkeypatch):
    first_element(path := write(tmp_path / "model.onnx"))
    for file in large_entries(folder):
        # A crash can lose contents and keep dates.
        status = file.stat()
        with file.open("r+b") as opened:
            opened.write(bytes(TABLE.nbytes))
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    monkeypatch.setattr(entries, "_boot", lambda: b"another")
    assert first_element(path) == TABLE[ROW, 0]


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_disk_that_fills_during_the_copy_costs_time_only(tmp_path, folder, monkeypatch, writes):
    path, write_fully, calls = write(tmp_path / "model.onnx"), entries.write_fully, []

    def until_full(file, piece):
        calls.append(None)
        if len(calls) > 2 * writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_fully(file, piece)

    monkeypatch.setattr(entries, "write_fully", until_full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert first_element(path) == TABLE[ROW, 0]
    assert not list(folder.glob("*/*.partial"))


@pytest.mark.parametrize(
    "settings", [{"options": benday.Options(cache=False)}, {"lowerings": {"Neg": lambda x: -x}}]
)
def test_a_session_without_cached_programs_leaves_no_copy(tmp_path, folder, settings):
    first_element(write(tmp_path / "model.onnx"), **settings)
    assert not list(folder.glob("programs/*"))

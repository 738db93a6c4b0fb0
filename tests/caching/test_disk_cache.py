"""The on-disk cache: it is used, it is never stale, and damage to it costs time only."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import benday
from benday.caching import entries, space

TEXT = """
<ir_version: 8, opset_import: ["": 17]>
lookup (int64[n] ids) => (float[n, 40] y) {
    [pick] rows = Gather(table, ids)
    [dense] y = MatMul(rows, w)
}
"""
TABLE = (np.arange(100 * 48, dtype=np.float32) % 11).reshape(100, 48)
WEIGHT = (np.arange(48 * 40, dtype=np.float32) % 7).reshape(48, 40)
IDS = np.array([5, 99, 0])


def write_model(path, weight=WEIGHT, table=TABLE, **how):
    model = onnx.parser.parse_model(TEXT)
    for name, value in {"table": table, "w": weight}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, path, **how)
    return path


def check(path, weight=WEIGHT, ids=IDS, table=TABLE, **settings):
    session = benday.InferenceSession(path, **settings)
    np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], table[ids] @ weight)
    return session


def test_a_second_process_imports_neither_onnx_nor_the_compiler(folder, tmp_path):
    path = write_model(tmp_path / "model.onnx")
    check(path)
    script = (
        "import sys, benday\n"
        "print(benday.InferenceSession(sys.argv[1]).run(None, {'ids': [7, 8]})[0].sum())\n"
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert float(output[0]) == (TABLE[[7, 8]] @ WEIGHT).sum()
    assert "benday.runtime.disk_cache" in output
    assert not {"onnx", "ml_dtypes", "benday.compiler", "benday.ops"} & set(output)


def test_a_loaded_program_is_like_a_compiled_one(folder, tmp_path, planned):
    path = write_model(tmp_path / "model.onnx")
    compiled, session = check(path).program, check(path)
    loaded = session.program
    assert (loaded.memory, loaded.kernels) == (compiled.memory, compiled.kernels)
    with pytest.raises(benday.InputError, match="'pick': index 100"):
        session.run(None, {"ids": [1, 100]})
    pickle.loads(pickle.dumps(session)).run(None, {"ids": IDS})
    assert len(planned) == 1
    assert str(loaded.ir) == str(compiled.ir)
    assert [x.layout for x in loaded.layout("w")] == [x.layout for x in compiled.layout("w")]
    assert len(planned) == 2


def test_other_outputs_shapes_and_options_get_programs_of_their_own(folder, tmp_path, planned):
    path = write_model(tmp_path / "model.onnx")
    for _ in range(2):
        np.testing.assert_array_equal(check(path).run(["rows"], {"ids": IDS})[0], TABLE[IDS])
        check(path, ids=IDS[:0])
        check(path, options=benday.Options(fuse=False))
        assert len(planned) == 4


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_changes_under_the_same_size_and_date_is_noticed(folder, tmp_path, external):
    how = {"save_as_external_data": external, "location": "data", "size_threshold": 0}
    check(write_model(tmp_path / "model.onnx", **how))
    (tmp_path / "data").unlink(missing_ok=True)
    for weight in (WEIGHT, -WEIGHT):
        write_model(tmp_path / "model.onnx", weight, **how)
        for file in tmp_path.iterdir():
            os.utime(file, (1, 1))
        check(tmp_path / "model.onnx", weight)
        (tmp_path / "data").unlink(missing_ok=True)


def test_other_code_or_another_processor_shares_nothing(folder, tmp_path, planned, monkeypatch):
    import dataclasses

    from benday.cpu import jit

    path = write_model(tmp_path / "model.onnx")
    check(path)
    narrow = dataclasses.replace(jit.host_target(), lanes=4, registers=12)
    monkeypatch.setattr(jit, "host_target", lambda: narrow)
    check(path)
    monkeypatch.setattr(entries, "code_identity", lambda: "another")
    check(path)
    assert len(planned) == 3


def flip(contents, position):
    return contents[:position] + bytes([contents[position] ^ 4]) + contents[position + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda contents: b"",
        lambda contents: contents[:-1],
        lambda contents: contents + b"\0",
        lambda contents: flip(contents, 3),
        lambda contents: flip(contents, len(contents) // 2),
    ],
)
def test_any_one_damaged_file_costs_time_only(folder, tmp_path, planned, damage):
    path = write_model(tmp_path / "model.onnx")
    check(path)
    files = list(folder.glob("programs/*"))
    assert len(files) == 3
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
        check(path)
    check(path)
    assert len(planned) == 3


def test_large_weights_are_mapped_checked_and_outlive_clearing(folder, tmp_path, planned):
    table = np.tile(TABLE, (900, 1))
    path = write_model(tmp_path / "model.onnx", table=table)
    check(path, table=table)
    for file in folder.glob("programs/*"):
        if file.stat().st_size > table.nbytes:
            file.write_bytes(flip(file.read_bytes(), 5_000_003))
    check(path, table=table)
    session = check(path, table=table)
    assert len(planned) == 2
    assert not any(weight.block.data.flags.writeable for weight in session.program._weights)
    (stranger := folder / "programs" / "notes.txt").write_text("not ours")
    benday.cache.clear()
    assert benday.cache.usage()[:2] == (0, 0)
    assert stranger.exists()
    np.testing.assert_array_equal(session.run(None, {"ids": [-1]})[0], TABLE[-1:] @ WEIGHT)


def test_an_unwritable_or_unwanted_cache_is_left_alone(folder, tmp_path):
    path = write_model(tmp_path / "model.onnx")
    check(path, options=benday.Options(cache=False))
    assert not folder.exists()
    folder.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="cannot write to the cache.*BENDAY_CACHE_DIR") as seen:
        check(path), check(path, ids=IDS[:0])
    assert len(seen) == 1


def test_the_cache_stays_within_its_limit_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_MIB", "1")
    files = [entries.Entry("programs", number) for number in range(30)]
    for age, entry in enumerate(files):
        assert entry.write(bytes(100_000))
        os.utime(entry.path, (age, age))
        assert files[0].read() is not None
        assert benday.cache.usage().bytes <= 1 << 20
    assert files[1].read() is None
    assert files[-1].read() is not None
    with pytest.warns(RuntimeWarning, match="raise BENDAY_CACHE_MIB"):
        assert not entries.Entry("programs", "too large").write(bytes(1 << 20))


def test_the_default_limit_grows_with_the_largest_entry(folder, monkeypatch):
    monkeypatch.setattr(space, "_DEFAULT_BYTES", 1 << 20)
    large = [entries.Entry("programs", number) for number in range(6)]
    for entry in large:
        assert entry.write(bytes(2 << 20))
        assert entries.Entry("programs", "small").write(bytes(10_000))
        assert benday.cache.usage().bytes <= benday.cache.usage().limit < 9 << 20
    assert [entry.exists() for entry in large] == [False] * 3 + [True] * 3


def identity_with(*paths):
    """The identity of the code in a process that looks for packages in `paths` first."""
    script = (
        "import sys; sys.path[:0] = sys.argv[1:]\n"
        "from benday.caching import identity; print(identity.code_identity())"
    )
    return subprocess.check_output([sys.executable, "-c", script, *paths], text=True)


def test_an_upgrade_inside_a_zip_changes_the_identity_of_the_code(tmp_path):
    package = shutil.copytree(Path(benday.__file__).parent, tmp_path / "source" / "benday")
    old = shutil.make_archive(tmp_path / "old", "zip", package.parent)
    with (package / "cpu" / "codegen" / "maths.py").open("a") as file:
        file.write("UPGRADED = True\n")
    new = shutil.make_archive(tmp_path / "new", "zip", package.parent)
    assert identity_with(old) == identity_with(old) != identity_with(new)


@pytest.mark.parametrize("library", ["onnx", "ml_dtypes"])
def test_another_version_of_a_library_changes_the_identity_of_the_code(library, tmp_path):
    (record := tmp_path / f"{library}-99.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {library}\nVersion: 99\n")
    assert identity_with(tmp_path) != identity_with()


def test_threads_that_start_together_compile_or_load_once(folder, tmp_path, planned):
    path = write_model(tmp_path / "model.onnx")

    def first_request(session, barrier):
        barrier.wait()
        return session.run(None, {"ids": IDS})[0]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for use_cache in (False, True, True):
            session = benday.InferenceSession(path, options=benday.Options(cache=use_cache))
            with ThreadPoolExecutor(8) as pool:
                results = list(pool.map(first_request, [session] * 8, [threading.Barrier(8)] * 8))
            np.testing.assert_array_equal(results, [TABLE[IDS] @ WEIGHT] * 8)
            assert session.compilations == 1
    finally:
        sys.setswitchinterval(interval)
    assert len(planned) == 2


def test_reordered_words_do_not_pass_the_checksum(folder):
    entry = entries.Entry("programs", "words")
    entry.write(np.arange(1 << 18).tobytes())
    data = entry.path.read_bytes()
    entry.path.write_bytes(data[8:16] + data[:8] + data[16:])
    assert entry.read() is None

"""Libraries for other processors, run under qemu."""

import platform
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import benday
from benchmarks.c_program import NEW_STATE, RUN_STATE, SAVE, CProgram, Refused
from examples.digits import untrained_network
from text_folders import write_folder
from training_models import assert_close

RANDOM = np.random.default_rng(0)
IMAGES = {"images": RANDOM.random((9, 1, 8, 8), np.float32), "labels": np.arange(9)}
QEMU, COMPILER = "qemu-aarch64-static", "aarch64-linux-gnu-gcc"
EMULATED = {"neoverse-n1": "neoverse-n1", "neoverse-v1": "max", "cortex-a72": "cortex-a72"}
CPUS = [
    "x86-64",
    "neoverse-n1",
    *(pytest.param(x, marks=pytest.mark.whole) for x in ("x86-64-v2", "cortex-a72", "neoverse-v1")),
]


def started(folder, cpu):
    if platform.machine() != "x86_64":
        pytest.skip("it runs x86 code")
    if cpu not in EMULATED:
        return CProgram(folder)
    if not (shutil.which(QEMU) and shutil.which(COMPILER)):
        pytest.skip("it needs the packages qemu-user-static and gcc-aarch64-linux-gnu")
    launcher = QEMU, "-cpu", EMULATED[cpu], "-L", "/usr/aarch64-linux-gnu"
    return CProgram(folder, launcher=launcher, compiler=COMPILER)


@pytest.mark.parametrize("cpu", CPUS)
def test_a_float_model_and_its_step(cpu, tmp_path):
    python, returned = (
        benday.TrainingSession(
            untrained_network(np.random.default_rng(0)),
            benday.CrossEntropy("logits", "labels"),
            benday.SGD(0.05, momentum=0.9),
        )
        for _ in range(2)
    )
    benday.export(python, tmp_path, cpu=cpu)
    with started(tmp_path, cpu) as program:
        np.testing.assert_allclose(program.run(IMAGES), python.run(None, IMAGES), 1e-4, 1e-5)
        for _ in range(3):
            assert program.step(IMAGES, 0.05) == pytest.approx(python.step(IMAGES), 1e-5)
        program.call(SAVE, text=tmp_path / "saved")
    returned.load_exported(tmp_path / "saved")
    assert_close(returned.weights(), python.weights())


@pytest.mark.parametrize("level", [0, 4], ids=["floats", "int8"])
@pytest.mark.parametrize("cpu", CPUS)
def test_int4_weights(cpu, level, tmp_path):
    codes, scales = RANDOM.integers(16, size=(75, 224)), RANDOM.standard_normal((75, 7), "f")
    weights = ((codes - 8) * scales.repeat(32, 1))[:, :200].T
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["com.microsoft": 1]>
        g (float[n, 200] x) => (float[n, 75] y) {{ y = com.microsoft.MatMulNBits
            <K = 200, N = 75, block_size = 32, accuracy_level = {level}> (x, codes, scales) }}""")
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8).reshape(75, 7, 16)
    model.graph.initializer.extend([from_array(packed, "codes"), from_array(scales, "scales")])
    benday.export(benday.InferenceSession(model), tmp_path, cpu=cpu)
    with started(tmp_path, cpu) as program:
        for rows in (1, 19):
            x = RANDOM.standard_normal((rows, 200), np.float32)
            room = (2e-2 if level else 1e-5) * abs(x @ weights).max()
            np.testing.assert_allclose(program.run({"x": x})[0], x @ weights, 0, room)


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v3", "neoverse-n1"])
def test_small_floats_need_no_helpers_of_a_compiler(cpu, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 23]>
        g (float16[n] a, bfloat16[n] b, double[n] c) => (bfloat16[n] x, float16[n] y, double[n] z)
        { x = Cast <to = 16> (c) d = Cast <to = 10> (c) y = Mul(a, d) z = Cast <to = 11> (b) }""")
    benday.export(benday.InferenceSession(model), tmp_path, cpu=cpu)
    needed = subprocess.check_output(["nm", "-u", tmp_path / "libmodel.a"], text=True).split()
    assert "mmap" in needed
    assert {x for x in needed if x.startswith("__")} <= {"__errno_location", "__tls_get_addr"}


def test_a_decoder_with_its_state_on_arm(tmp_path):
    session = benday.InferenceSession(benday.TextFolder(write_folder(tmp_path, "builder")).model)
    benday.export(session, tmp_path, cpu="neoverse-n1")
    state = session.new_state(9)
    with started(tmp_path, "neoverse-n1") as program:
        program.call(NEW_STATE, number=9)
        for tokens in ([5, 6, 7], [8], [9]):
            mask = np.ones((1, state.length + len(tokens)), np.int64)
            feeds = {"input_ids": np.array([tokens]), "attention_mask": mask}
            expected = session.run(None, feeds, state=state)
            np.testing.assert_allclose(program.call(RUN_STATE, feeds), expected, 1e-4, 1e-4)
    with pytest.raises(Refused, match=r"this processor lacks (dotprod|fullfp16)"):
        started(tmp_path, "cortex-a72")

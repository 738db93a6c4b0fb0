"""The code of `make gpu`'s benchmark, at tiny sizes, with the emulator and PyTorch's CPU."""

import numpy as np
import pytest

pytest.importorskip("triton")

from benchmarks import gpu


@pytest.mark.whole
@pytest.mark.parametrize(
    ("problem", "precision"),
    [*((name, "float32") for name in gpu.PROBLEMS), ("decoder-128-tokens", "bfloat16")],
)
def test_the_engines_agree_and_are_timed(problem, precision, capsys):
    gpu.main([problem, "--device", "cuda-emulator", "--quick", "--precision", precision])
    printed = capsys.readouterr().out
    assert f"| {problem} | " in printed and "geometric mean" in printed


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_wrong_engine_is_not_timed(wrong):
    calls = {gpu.OURS: iter([1.0, 1.0, wrong]).__next__, gpu.EAGER: lambda: 1.0}
    with pytest.raises(SystemExit, match="Benday differs"):
        gpu.require_agreement("problem", calls, 1e-3)

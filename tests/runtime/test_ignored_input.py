"""What a run could only ignore is refused."""

import numpy as np
import onnxruntime
import pytest

import benday
from benday import ops
from onnx_text import floats, run, session_of


@pytest.mark.parametrize("then", ["Identity(put)", "Concat<axis=0>(put, u)"])
@pytest.mark.parametrize("operator", ["ScatterElements(x, i, u)", "ScatterND(x, column, u)"])
def test_updates_for_an_empty_tensor(operator, then):
    session = session_of(f"""g (float[n] x, int64[k] i, float[k] u) => (float[m] y)
        <int64[1] one = {{1}}> {{
        column = Unsqueeze(i, one) [put] put = {operator} y = {then} }}""")
    assert run(session, x=floats(), i=np.zeros(0, int), u=floats()) == [[]]
    with pytest.raises(benday.InputError, match=r"node 'put'.*out of range"):
        run(session, x=floats(), i=[0], u=[5.0])


def test_put_into_an_empty_tensor():
    main = benday.Ir().main
    empty, index = main.input("x", "float32", [0, 2]), main.input("i", "int64", [1])
    with pytest.raises(benday.InputError, match="out of range"):
        ops.put(empty, index, main.constant(floats(1, 2)))


def test_run_options():
    session = session_of("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    assert session.run(None, {"x": [1.0]}, None)[0] == -1
    with pytest.raises(benday.InputError, match="run_options"):
        session.run(None, {"x": [1.0]}, onnxruntime.RunOptions())

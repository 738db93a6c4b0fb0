import pickle

import numpy as np
import pytest

import benday
from benday import ops
from onnx_text import POISONED, floats, parse, run, session_of

MODEL = """
g (float[N, 2] x) => (float[N, 2] y) { t = Transpose(x) [mine] y = local.Mine <power = 3> (t) }"""


def power(x, *, power):
    return x.T**power


def transposed_type(x, *, power):
    return x.dtype, x.shape[::-1]


def power_gradient(gradient, result, x, *, power):
    return (gradient.T * power * x ** (power - 1),)


POWER = benday.NumpyOperator(power, transposed_type, power_gradient)


@pytest.mark.parametrize("key", ["Mine", "local.Mine", ("local", "Mine")])
def test_a_function_of_ops_is_an_operator(key):
    session = session_of(MODEL, lowerings={key: lambda x, *, power: ops.transpose(x) * power})
    assert run(session, x=[[1, 2]]) == [[[3, 6]]]


def test_a_custom_operator_replaces_a_standard_one():
    text = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
    assert run(session_of(text, lowerings={"Relu": ops.abs}), x=[-1, 2]) == [[1, 2]]
    assert run(session_of(text), x=[-1, 2]) == [[0, 2]]


def test_a_numpy_operator_serves_every_size_from_one_program_and_pickles():
    session = session_of(MODEL, lowerings={"Mine": POWER})
    for rows in (1, 5, 37):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        assert run(session, x=x) == [(x**3).tolist()]
    assert session.compilations == 1
    assert run(pickle.loads(pickle.dumps(session)), x=[[2, 3]]) == [[[8, 27]]]


def test_a_numpy_operator_has_the_gradient_that_it_is_given():
    ir = benday.load(parse(MODEL), lowerings={"Mine": POWER})
    ir.main.outputs = benday.grad(ops.reduce_sum(ir.main["y"] * 2), [ir.main["x"]])
    session = benday.InferenceSession(ir, options=POISONED)
    assert run(session, x=[[1, 2], [3, 4]]) == [[[6, 24], [54, 96]]]


def test_a_numpy_operator_without_a_gradient_says_so():
    ir = benday.load(parse(MODEL), lowerings={"Mine": benday.NumpyOperator(power, transposed_type)})
    with pytest.raises(benday.UnsupportedError, match=r"'mine'.*no gradient"):
        benday.grad(ops.reduce_sum(ir.main["y"]), [ir.main["x"]])


def test_a_numpy_operator_runs_inside_a_native_loop():
    ir = benday.Ir()
    body = ir.create_graph("body")
    body.input("trip", "int64", ())
    going, state = body.input("going", "bool", ()), body.input("state", "float16", (3,))
    roll = benday.NumpyOperator(lambda x: np.roll(x, 1), lambda x: (x.dtype, x.shape))
    body.outputs = [going, roll(state) * 2]
    ir.main.outputs = ops.loop(body, [ir.main.input("x", "float16", (3,))], trips=2)
    assert run(benday.InferenceSession(ir, options=POISONED), x=[1, 2, 3]) == [[8, 12, 4]]


def test_without_a_type_rule_the_shape_may_depend_on_data():
    positive = benday.NumpyOperator(lambda x: (x[x > 0], np.array((x > 0).sum())))
    session = session_of(
        "g (float[N] x) => (float[M] y, int64 n) { t, n = local.Positive(x) y = Neg(t) }",
        lowerings={"Positive": positive},
    )
    assert run(session, x=floats(1, -2, 3)) == [[-1, -3], 2]
    assert run(session, x=floats(-1, 2)) == [[-2], 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, *, power: x.T if x.all() else 1 / 0, "ZeroDivisionError"),
        (lambda x, *, power: x.T if x.all() else x, r"shape \[2, 1\], not \[1, 2\]"),
    ],
)
def test_a_failing_numpy_operator_names_its_node_and_the_next_call_works(function, message):
    session = session_of(MODEL, lowerings={"Mine": benday.NumpyOperator(function, transposed_type)})
    with pytest.raises(benday.ModelError, match=f"'mine'.*{message}"):
        session.run(None, {"x": [[0, 1]]})
    assert run(session, x=[[1, 2]]) == [[[1, 2]]]

"""An integer divisor of 0 is an error that names the node, wherever the 0 comes from."""

import numpy as np
import pytest

import benday
from benday import ops
from onnx_text import POISONED, run, session_of
from single_nodes import run_node

OPERATORS = {"Div": lambda a, b: np.trunc(a / b), "Mod": np.mod, "Mod<fmod=1>": np.fmod}
REFUSED = "node 'share': integer division by zero"


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_one_zero_among_many_divisors(operator, dtype):
    text = f"g ({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y) {{ [share] y = {operator}(a, b) }}"
    session = session_of(text, threads=2)
    for size in (3, 50_001):
        a, b = np.random.default_rng(0).integers(1, 100, (2, size), dtype)
        assert run(session, a=a, b=b) == [OPERATORS[operator](a, b).tolist()]
        b[-1] = 0
        with pytest.raises(benday.InputError, match=REFUSED):
            run(session, a=a, b=b)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("dividend", ["Identity(x)", "Identity(one)", "Shape(x)", "Expand(one, n)"])
@pytest.mark.parametrize("divisor", ["Identity(zero)", "Sub(n, n)", "Sub(s, three)", "Sub(x, x)"])
def test_a_zero_that_is_known_while_compiling(operator, dividend, divisor):
    session = session_of(f"""g (int64[n] x) => (int64[m] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] n = {{3}}> {{
        s = Shape(x) a = {dividend} b = {divisor} [share] y = {operator}(a, b) }}""")
    with pytest.raises(benday.InputError, match=REFUSED):
        run(session, x=[1, 2, 3])


def test_large_constants_with_one_zero():
    ir, divisors = benday.Ir(), np.arange(5000)[::-1]
    ir.main.outputs = [ir.main.constant(divisors + 1) // ir.main.constant(divisors)]
    with pytest.raises(benday.InputError, match="integer division by zero"):
        benday.InferenceSession(ir, options=POISONED).run(None, {})


def test_a_quotient_of_sizes_is_a_size_until_its_divisor_is_zero():
    session = session_of("""g (float[n] x) => (float[m] y) <int64[1] two = {2}, int64[1] k = {12}> {
        n = Shape(x) less = Sub(n, two) [share] m = Div(k, less) y = ConstantOfShape(m) }""")
    assert [len(run(session, x=[0.0] * n)[0]) for n in (5, 6, 8)] == [4, 3, 2]
    assert session.compilations == 1
    with pytest.raises(benday.InputError, match=REFUSED):
        run(session, x=[0.0] * 2)


def test_a_division_that_never_happens_is_no_error():
    session = session_of("""g (int64[n] a, int64 b) => (int64[n] y) <int64 zero = {0}> {
        none = Equal(b, zero)
        y = If(none) <then_branch = t () => (int64[n] p) { p = Identity(a) },
                      else_branch = e () => (int64[n] q) { q = Div(a, b) }> }""")
    assert [run(session, a=[6], b=b) for b in (0, 2)] == [[[6]], [[3]]]
    assert run_node("Div", 14, np.zeros(0, int), np.array(0)).shape == (0,)


def test_a_failed_division_changes_no_variable():
    ir = benday.Ir()
    total = ir.main.variable("total", np.int32([8, 9]))
    ops.div(total, ir.main.input("by", "int32", [2]), inplace=True)
    session = benday.InferenceSession(ir, options=POISONED)
    with pytest.raises(benday.InputError, match="integer division by zero"):
        run(session, by=[2, 0])
    run(session, by=[2, 3])
    assert session.variables()["total"].tolist() == [4, 3]


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("bits", [8, 32, 64])
@pytest.mark.parametrize("divisor", ["Identity(b)", "Sub(size, four)", "Sub(three, four)"])
def test_the_least_integer_over_minus_one_wraps(operator, bits, divisor):
    kind, least = f"int{bits}", -(2 ** (bits - 1))
    session = session_of(f"""g ({kind}[n] b) => ({kind}[m] y)
        <{kind} a = {{{least}}}, {kind} three = {{3}}, {kind} four = {{4}}> {{
        s = Shape(b) size = CastLike(s, b) d = {divisor} y = {operator}(a, d) }}""")
    (y,) = session.run(None, {"b": [-1] * 3})
    assert set(y.flat) == {least if operator == "Div" else 0}


def test_operators_that_divide_inside_still_take_a_size_of_one_or_none():
    x = np.float32([[7], [8]])
    padded = run_node("Pad", 19, x, np.array([0, 2, 0, 3]), mode="reflect")
    assert padded.tolist() == np.pad(x, [(0, 0), (2, 3)], "reflect").tolist()
    for dtype in ("int32", "int64"):
        assert run_node("ReduceMean", 13, np.zeros((1, 0), dtype), axes=[1]).tolist() == [[0]]

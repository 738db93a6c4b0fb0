"""Random graphs in half precision, against NumPy in float64, which rounds only where a Cast does.

All values are whole numbers that float32 holds exactly and half precision mostly does not. So the
order of a sum cannot matter, and one rounding too many or too few shows. For more seeds:
`PYTHONPATH=tests/support python tests/fuzz/test_random_half_graphs.py 0 1000`.
"""

import sys

import ml_dtypes
import numpy as np
import pytest

import benday
from benday.ir.verifier import faults
from benday.passes.simplify import simplify
from every_option import EVERY_OPTION
from onnx_text import parse

TYPES = {
    "float16": (np.float16, 10),
    "bfloat16": (ml_dtypes.bfloat16, 16),
    "float": (np.float32, 1),
}
SHAPE = (4, 4)
LARGEST = 2**20
ORDER = [2, 0, 3, 3]

# Each is ONNX text and its meaning. `{y}` is the result, and starts the names on the way to it.
STEPS = [
    ("{y} = Add({a}, {b})", np.add),
    ("{y} = Sub({a}, {b})", np.subtract),
    ("{y} = Mul({a}, {b})", np.multiply),
    ("{y} = Mul({a}, {a})", lambda a, b: a * a),
    ("{y} = Pow({a}, two)", lambda a, b: a * a),
    ("{y} = Max({a}, {b})", np.maximum),
    ("{y} = Sum({a}, {b}, {a})", lambda a, b: 2 * a + b),
    ("{y} = LeakyRelu <alpha = 3.0> ({a})", lambda a, b: np.where(a > 0, a, 3 * a)),
    ("{y} = MatMul({a}, {b})", np.matmul),
    ("{y} = Gemm <transB = 1, alpha = 3.0> ({a}, {b}, {a})", lambda a, b: 3 * a @ b.T + a),
    ("{y} = CumSum({a}, one)", lambda a, b: a.cumsum(1)),
    ("{y}s = ReduceSum({a}, ones) {y} = Add({y}s, {b})", lambda a, b: a.sum(1)[:, None] + b),
    (
        "{y}m = ReduceMax({a}, ones) {y}c = GreaterOrEqual({a}, {y}m) {y} = Where({y}c, {a}, {b})",
        lambda a, b: np.where(a >= a.max(1)[:, None], a, b),
    ),
    ("{y} = Transpose({a})", lambda a, b: a.T),
    ("{y} = Identity({a})", lambda a, b: a),
    ("{y} = Gather({a}, order)", lambda a, b: a[ORDER]),
    (
        "{y}j = Concat <axis = 0> ({a}, {b}) {y} = Slice({y}j, ones, fives)",
        lambda a, b: np.concatenate([a, b])[1:5],
    ),
    (
        "{y}r = Slice({b}, zeros, ones) {y} = ScatterND({a}, third, {y}r)",
        lambda a, b: np.concatenate([a[:3], b[:1]]),
    ),
    ("{y} = local.Twice({a}, {b})", lambda a, b: a + a + b),
    (
        """{y} = If(yes) <then_branch = p () => ({t}[4, 4] {y}p) {{ {y}p = Add({a}, {b}) }},
                        else_branch = q () => ({t}[4, 4] {y}q) {{ {y}q = Identity({a}) }}>""",
        np.add,
    ),
    (
        """{y} = If(yes) <then_branch = p () => ({t}[4, 4] {y}p) {{ {y}p = Identity({a}) }},
                        else_branch = q () => ({t}[4, 4] {y}q) {{ {y}q = Mul({a}, {b}) }}>""",
        lambda a, b: a,
    ),
    (
        """{y}, {y}o = Loop(three, , {a}, {b}) <body = p (int64 i, bool c, {t}[4, 4] u, {t}[4, 4] v)
            => (bool d, {t}[4, 4] w, {t}[4, 4] z) {{
              d = Identity(c) w = Identity(v) z = Add(u, v) }}>""",
        lambda a, b: a + 2 * b,
    ),
    (
        """{y}l, {y} = Scan({b}, {a}) <num_scan_inputs = 1, body = p ({t}[4, 4] u, {t}[4] v)
            => ({t}[4, 4] w, {t}[4] z) {{ w = Add(u, v) z = Gather(w, one) }}>""",
        lambda a, b: b[1] + a.cumsum(0),
    ),
]
CUTS = [
    ("{y}k = Compress <axis = 0> ({a}, all) {y} = Reshape({y}k, square)", lambda a, b: a),
    ("{y}s = SequenceConstruct({b}, {a}) {y} = SequenceAt({y}s, fed_one)", lambda a, b: a),
    (
        """{y}l, {y}s = Loop(three, yes, {a}) <body = p (int64 i, bool c, {t}[4, 4] u)
            => (bool d, {t}[4, 4] w, {t}[4, 4] z) {{
              d = Less(i, one) w = Add(u, {b}) z = Identity(u) }}>
           {y}g = Gather({y}s, one) {y} = Add({y}g, {y}l)""",
        lambda a, b: 2 * a + 3 * b,
    ),
    (
        """{y}l, {y}s = Loop(three, , {a}) <body = p (int64 i, bool c, {t}[N, 4] u)
            => (bool d, {t}[M, 4] w, {t}[N, 4] z) {{
              d = Identity(c) k = Compress <axis = 0> (u, all) w = Add(k, {b}) z = Identity(u) }}>
           {y}g = Gather({y}s, one) {y} = Add({y}g, {y}l)""",
        lambda a, b: 2 * a + 4 * b,
    ),
]
ROUNDING = "{y}f = Cast <to = 1> ({a}) {y} = Cast <to = {code}> ({y}f)"
SETTINGS = """
    int64 one = {1}, int64 three = {3}, float two = {2}, int64[1] zeros = {0}, int64[1] ones = {1},
    int64[1] fives = {5}, int64[2] square = {4, 4}, int64[1, 1] third = {3},
    int64[4] order = {2, 0, 3, 3}"""


def rounded(array, dtype):
    with np.errstate(over="ignore"):
        return array.astype(np.float32).astype(dtype)


def drawn(seed, name, steps):
    """A model, its feeds, and the value of each of its tensors of the type `name`."""
    random = np.random.default_rng(seed)
    dtype, code = TYPES[name]
    values = {
        x: random.integers(-70, 70, SHAPE).astype(np.float64) for x in ("x0", "x1", "k0", "k1")
    }
    lines = [
        f"{x}f = Constant <value = float[4, 4] {{{str(values[x].ravel().tolist())[1:-1]}}}> () "
        f"{x} = Cast <to = {code}> ({x}f)"
        for x in ("k0", "k1")
    ]
    while len(values) < 18:
        text, meaning = steps[random.integers(len(steps))]
        a, b = random.choice(list(values)[-6:]), random.choice(list(values))
        with np.errstate(all="ignore"):
            result, bound = meaning(values[a], values[b]), meaning(abs(values[a]), abs(values[b]))
        if max(abs(result).max(), abs(bound).max()) < LARGEST:
            lines.append(text.format(y=f"y{len(values)}", a=a, b=b, t=name, code=code))
            values[f"y{len(values)}"] = result
    lines += [f"{x}_in_full = Cast <to = 1> ({x})" for x in values]
    model = parse(f"""
        g ({name}[4, 4] x0, {name}[4, 4] x1, bool yes, bool[4] all, int64 fed_one)
            => ({name}[4, 4] y17) <{SETTINGS}> {{ {" ".join(lines)} }}
        <function> Twice (a, b) => (y) {{ s = Add(a, a) y = Add(s, b) }}""")
    feeds = {x: values[x].astype(dtype) for x in ("x0", "x1")}
    return model, {**feeds, "yes": True, "all": [True] * 4, "fed_one": 1}, values


def check(seed):
    half = "bfloat16" if seed % 3 == 2 else "float16"
    random, dtype = np.random.default_rng(seed), TYPES[half][0]
    rounding = ROUNDING, lambda a, b: rounded(a, dtype).astype(np.float64)
    model, feeds, values = drawn(seed, half, [*STEPS, rounding, rounding, *CUTS * (seed % 2)])
    for options in (EVERY_OPTION[0], EVERY_OPTION[random.integers(1, len(EVERY_OPTION))]):
        stored, full = (["y17", *random.choice(list(values), 3)] for _ in range(2))
        session = benday.InferenceSession(model, options=options)
        results = session.run([*stored, *(f"{x}_in_full" for x in full)], feeds)
        expected = [rounded(values[x], dtype) for x in stored]
        expected += [values[x].astype(np.float32) for x in full]
        for name, result, wanted in zip(stored + full, results, expected, strict=True):
            assert (result.dtype, result.tolist()) == (wanted.dtype, wanted.tolist()), name


def check_gradients(seed):
    found = []
    for name in ("float16", "float"):
        model, feeds, _ = drawn(seed, name, STEPS)
        ir = benday.load(model, outputs=["y17", "y10"])
        nodes = [node for op in ir.main.ops[::2] for node in op.nodes if seed % 2]
        wrt = [ir.main["x0"], ir.main["x1"]]
        ir.main.outputs = benday.grad(ir.main.outputs, wrt, [2.0**-8] * 2, recompute=nodes)
        options = EVERY_OPTION[seed % len(EVERY_OPTION) * (seed % 3 > 0)]
        assert faults(simplify(ir, options), simplified=True) == []
        found.append(benday.InferenceSession(ir, options=options).run(None, feeds))
    for half, single in zip(*found, strict=True):
        np.testing.assert_allclose(half, rounded(single, np.float16), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_gradients_are_those_of_the_float32_graph(seed):
    check_gradients(seed)


@pytest.mark.parametrize("seed", range(30))
def test_only_casts_and_outputs_round(seed):
    check(seed)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        check(seed)
        check_gradients(seed)

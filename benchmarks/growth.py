"""How the costs of running and of compiling grow with the size of the job."""

import functools
import math

import numpy as np
import onnx

import benday
from benchmarks.engines import onnxruntime_session
from benchmarks.scaling import axis

UNCACHED = benday.Options(cache=False)
HEADER = '<ir_version: 8, opset_import: ["": 17]>'

APPENDING = """
appending (int64 trips, float[4] start) => (seq(float[4]) rows) <bool always = {1}> {
    empty = SequenceEmpty()
    last, rows = Loop(trips, always, start, empty) <body = step
        (int64 t, bool more, float[4] h, seq(float[4]) before)
        => (bool still, float[4] next, seq(float[4]) after) {
        still = Identity(more)
        next = Sin(h)
        after = SequenceInsert(before, next)
    }>
}
"""


def serialized(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


def listed(pattern, count, separator=", "):
    return separator.join(pattern.format(n=n, next=n + 1) for n in range(count))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close_to(expected):
    def check(results):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3)

    return check


def running(text, feeds, expected, settings):
    session = benday.InferenceSession(serialized(text), threads=settings.threads)
    session.run(None, feeds)
    return functools.partial(session.run, None, feeds), close_to(expected)


def compiling(text, feeds, settings):
    """From the model's bytes to its first result."""
    model = serialized(text)

    def job():
        session = benday.InferenceSession(model, threads=settings.threads, options=UNCACHED)
        return session.run(None, feeds)

    return job, lambda results: close_to(onnxruntime_session(model, 1).run(None, feeds))(results)


def refusing(model, feeds, words):
    def job():
        try:
            benday.InferenceSession(model, options=UNCACHED).run(None, feeds)
        except benday.Error as error:
            return str(error)
        return "it ran"

    def check(message):
        assert words in message, message

    return job, check


# Both sizes lie beyond the caches, or else the ratio would be that of two bandwidths.
@axis("einsum-elements", 12_000_000)
def einsum_elements(elements, settings):
    n = math.isqrt(elements)
    text = """chain (float[i, j] a, float[j, k] b, float[k] c) => (float[i] y) {
        y = Einsum <equation = "ij,jk,k->i"> (a, b, c)
    }"""
    (a, b), c = floats(2, n, n), floats(n) / n
    return running(text, {"a": a, "b": b, "c": c}, [a @ (b @ c)], settings)


@axis("einsum-operands", 30, repeatable=False)
def einsum_operands(count, settings):
    terms = ",".join(["ab", "bc", "cd", "da", "a"][n % 5] for n in range(count))
    text = f"""ring ({listed("float[4, 4] m{n}", 4)}, float[4] m4) => (float[4] y) {{
        y = Einsum <equation = "{terms}->a"> ({", ".join(f"m{n % 5}" for n in range(count))})
    }}"""
    feeds = {f"m{n}": 1 + floats(4, 4) / 100 for n in range(4)} | {"m4": 1 + floats(4) / 100}
    return compiling(text, feeds, settings)


@axis("appended-sequence", 4000)
def appended_sequence(trips, settings):
    rows = [floats(4)]
    for _ in range(trips):
        rows.append(np.sin(rows[-1]))
    return running(APPENDING, {"trips": np.array(trips), "start": rows[0]}, [rows[1:]], settings)


@axis("concat-inputs", 100, repeatable=False)
def concat_inputs(count, settings):
    text = f"""joined ({listed("float[n{n}] x{n}", count)}) => (float[total] y) {{
        y = Concat <axis = 0> ({listed("x{n}", count)})
    }}"""
    return compiling(text, {f"x{n}": floats(2 + n % 7) for n in range(count)}, settings)


@axis("sum-inputs", 100, repeatable=False)
def sum_inputs(count, settings):
    text = f"""added ({listed("float[n{n}] x{n}", count)}) => (float[n] y) {{
        y = Sum({listed("x{n}", count)})
    }}"""
    return compiling(text, {f"x{n}": floats(5) + n for n in range(count)}, settings)


@axis("split-pieces", 60, repeatable=False)
def split_pieces(count, settings):
    text = f"""cut (float[n] x, int64[{count}] sizes) => ({listed("float[n{n}] y{n}", count)}) {{
        {listed("y{n}", count)} = Split(x, sizes)
    }}"""
    sizes = 2 + np.arange(count) % 7
    return compiling(text, {"x": floats(sizes.sum()), "sizes": sizes}, settings)


@axis("pooling-depth", 8, repeatable=False)
def pooling_depth(depth, settings):
    level = """
        p{n} = MaxPool <kernel_shape = [2], strides = [2]> (h{n})
        c{n} = Concat <axis = 2> (p{n}, h{n})
        h{next} = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (c{n})"""
    text = f"""nested (float[1, 2, n] h0) => (float[1, 2, m] h{depth}) {{
        {listed(level, depth, "")}
    }}"""
    return compiling(text, {"h0": floats(1, 2, 1000)}, settings)


@axis("size-arithmetic-depth", 6, repeatable=False)
def size_arithmetic_depth(depth, settings):
    text = f"""squares (float[n] x) => (int64[1] h{depth}) <int64 one = {{1}}> {{
        h0 = Shape(x)
        {listed("g{n} = Add(h{n}, one) h{next} = Mul(g{n}, h{n})", depth, " ")}
    }}"""
    return compiling(text, {"x": floats(3)}, settings)


@axis("doubled-constant", 40, repeatable=False)
def doubled_constant(depth, settings):
    text = f"""doubled () => (int64[n] h{depth}) <int64[1] h0 = {{7}}> {{
        {listed("h{next} = Concat <axis = 0> (h{n}, h{n})", depth, " ")}
    }}"""
    return refusing(serialized(text), {}, "node 'h")


@axis("too-many-nodes", 1_000_001, repeatable=False)
def too_many_nodes(count, settings):
    model = onnx.parser.parse_model(HEADER + "long (float x) => (float y) { y = Neg(x) }")
    node = onnx.GraphProto(node=model.graph.node).SerializeToString()
    # The count is refused before any name is looked at.
    model.graph.MergeFromString(node * max(count - 1, 1_000_000))
    return refusing(model.SerializeToString(), {}, "1,000,000 nodes")

"""No expression grows with the graph, and abbreviations change no result."""

import pickle

import numpy as np
import onnxruntime
import pytest

import benday
from benday import compiler, ops
from benday.ir import dimensions
from benday.ir.dimensions import Symbols, abbreviated, canonical, guard, prove, substitute
from counting import calls
from onnx_text import parse, session_of


def listed(pattern, count, separator=", "):
    return separator.join(pattern.format(n=n, next=n + 1) for n in range(count))


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def joined(count, least=2):
    text = f"""g ({listed("float[n{n}] x{n}", count)}) => (float[n] y) {{
        y = Concat <axis = 0> ({listed("x{n}", count)})
    }}"""
    return text, {f"x{n}": floats(least + n % 5) for n in range(count)}


def split(count, least=2):
    text = f"""g (float[n] x, int64[{count}] sizes) => ({listed("float[n{n}] y{n}", count)}) {{
        {listed("y{n}", count)} = Split(x, sizes)
    }}"""
    sizes = least + np.arange(count) % 5
    return text, {"x": floats(sizes.sum()), "sizes": sizes}


def pooled(depth, least=2):
    level = """
        p{n} = MaxPool <kernel_shape = [2], strides = [2]> (h{n})
        c{n} = Concat <axis = 2> (p{n}, h{n})
        h{next} = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (c{n})"""
    text = f"g (float[1, 1, n] h0) => (float[1, 1, m] h{depth}) {{ {listed(level, depth, '')} }}"
    return text, {"h0": floats(1, 1, 51 * least)}


def squared(depth, least=2):
    text = f"""g (float[n] x) => (int64[1] h{depth}) <int64 one = {{1}}> {{
        h0 = Shape(x)
        {listed("g{n} = Add(h{n}, one) h{next} = Mul(g{n}, h{n})", depth, " ")}
    }}"""
    return text, {"x": floats(least)}


def check(session, text, feeds):
    expected = onnxruntime.InferenceSession(parse(text).SerializeToString()).run(None, feeds)
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("model", "size"), [(joined, 6), (split, 6), (pooled, 2), (squared, 3)])
def test_one_program_with_abbreviations_serves_all_sizes(model, size, monkeypatch):
    monkeypatch.setattr(dimensions.abbreviations, "_LONGEST", 3)
    session = session_of(model(size)[0])
    for least in (2, 3, 5):
        check(session, *model(size, least))
    assert session.program.ir.symbols.abbreviations
    assert session.compilations == 1


def test_arithmetic_on_sizes_wraps_around_as_integers_do():
    session = session_of(squared(60)[0])
    for least in (1, 3, 1000):
        check(session, *squared(60, least))


@pytest.mark.parametrize(("model", "size"), [(joined, 10), (split, 10), (pooled, 3), (squared, 4)])
def test_compiling_takes_calls_in_proportion_to_the_model(model, size, monkeypatch):
    def stop_before_llvm(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(dimensions.abbreviations, "_LONGEST", 6)
    monkeypatch.setattr(compiler, "observers", [])
    monkeypatch.setattr("benday.cpu.jit.compile_routines", stop_before_llvm)

    def compile(size):
        text, feeds = model(size)
        with pytest.raises(NotImplementedError):
            session_of(text).run(None, feeds)

    compile(2)
    assert calls(lambda: compile(4 * size)) < 6 * calls(lambda: compile(size))


def halved(size, depth, shorten=abbreviated):
    for _ in range(depth):
        size = shorten((size + size // 2 + 7) // 2)
    return size


def test_a_deep_chain_of_abbreviations_needs_no_recursion():
    size = halved(Symbols().new("n", 1000), 1500)
    assert len(repr(size)) < 400
    assert dimensions.example(size) == halved(1000, 1500, int)
    assert substitute(size, lambda _: 3) == halved(3, 1500, int)


def test_a_deep_chain_of_equalities_needs_no_recursion():
    owner = Symbols()
    sizes = [owner.new("n", 5) for _ in range(1500)]
    assert all(guard(sizes[n], "==", sizes[n - 1]) for n in reversed(range(1, len(sizes))))
    assert canonical(sizes[-1]) == sizes[0]


def test_an_abbreviation_is_known_to_equal_its_definition():
    owner = Symbols()
    total = sum(owner.new("n", 5) for _ in range(100))
    assert abbreviated(total) == abbreviated(total + 0) != total
    assert prove(2 * abbreviated(total), "==", 2 * total)
    assert not prove(abbreviated(total), "==", total + 1)


def test_a_graph_with_abbreviations_pickles():
    ir, (_, feeds) = benday.Ir(), joined(70)
    ir.main.outputs = [ops.concat([ir.main.input(name, "float32", [name]) for name in feeds])]
    assert ir.symbols.abbreviations
    (y,) = pickle.loads(pickle.dumps(benday.InferenceSession(ir))).run(None, feeds)
    np.testing.assert_array_equal(y, np.concatenate(list(feeds.values())))

"""Shapes that depend on data, sequences, optionals and host ops."""

import numpy as np
import onnxruntime
import pytest

import benday
from onnx_text import floats, listed, parse, run, session_of

SELECTING = """
g (float[N, 2] x) => (float[M, 3] y, int64[2] shape)
  <float[2, 3] w = {1, 2, 3, 4, 5, 6}, int64[1] axes = {1}> {
  doubled = Add(w, w)
  shape = Shape(x)
  sums = ReduceSum <keepdims = 0> (x, axes)
  [search] at = NonZero(sums)
  turned = Transpose(at)
  rows = GatherND(x, turned)
  y = MatMul(rows, doubled)
}"""


def test_new_lengths_on_either_side_of_a_cut_compile_nothing():
    session, generator = session_of(SELECTING), np.random.default_rng(0)
    w = 2 * np.arange(1, 7).reshape(2, 3)
    for length in range(6, 30):
        x = generator.integers(0, 2, (length, 2))
        x[0] = 1
        assert run(session, x=x) == [(x[x.any(1)] @ w).tolist(), [length, 2]]
    assert session.compilations == 2
    assert session.run(None, {"x": [[0, 0]]})[0].shape == (0, 3)


def test_compile_and_profile_see_the_segments():
    session = session_of(SELECTING)
    program = session.compile({"x": (3, 2)})
    assert "sums" in program.ir.main
    assert "y" not in program.ir.main
    timings = session.profile({"x": [[1, 2]]}, runs=1)
    assert session.program is program
    assert [x.kernel.nodes for x in timings if x.kernel.kind == "host"] == [("search",)]
    assert any("y" in x.kernel.nodes for x in timings)


def test_results_across_a_cut_share_memory_with_nothing():
    session = session_of(SELECTING)
    x, names = (
        floats([1, 2], [0, 0]),
        ["x", "sums", "sums", "w", "doubled", "at", "turned", "y", "y"],
    )
    first = session.run(names, {"x": x})
    expected = listed(first)
    for position, array in enumerate(first):
        assert not any(np.shares_memory(array, other) for other in [x, *first[:position]])
        array[...] = 9
    assert listed(session.run(names, {"x": x})) == expected


def test_a_fed_shape_needs_no_cut():
    session = session_of("g (float[N] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    session.compile({"x": (6,)})
    session.run(None, {"x": range(6), "s": [3, 2]})
    compiled = session.compilations
    for rows, columns in [(2, 3), (4, 5), (1, 7)]:
        (y,) = session.run(None, {"x": range(rows * columns), "s": [rows, columns]})
        assert y.tolist() == np.arange(y.size).reshape(rows, columns).tolist()
    assert session.compilations == compiled
    with pytest.raises(benday.InputError, match="cannot reshape"):
        session.run(None, {"x": range(6), "s": [4, 2]})


def test_a_computed_range_follows_its_limit_whole_or_not():
    session = session_of("""
    g (float[N] x) => (float[M] y) <float zero = {0}, float one = {1}> {
      limit = ReduceMax <keepdims = 0> (x)
      y = Range(zero, limit, one)
    }""")
    for limit in (3, 5, 3.5, 4, -1, 2.25):
        assert run(session, x=[-7, limit]) == [np.arange(limit).tolist()]


def test_a_value_that_is_compiled_in_is_checked_and_warned_of():
    session = session_of("""
    g (float[2] x, float[1] scales) => (float[M] y) { [grow] y = Resize(x, , scales) }""")
    with pytest.warns(RuntimeWarning, match=r"compiled 5 times.*'grow'.*'scales'"):
        for scale in (1, 2, 3, 2, 4, 5, 1):
            assert run(session, x=[1, 2], scales=[scale]) == [[1] * scale + [2] * scale]
    assert session.compilations == 5


def test_load_refuses_a_cut_by_name():
    with pytest.raises(benday.UnsupportedError, match=r"'search'.*single graph"):
        benday.load(parse(SELECTING))


def test_a_sequence_of_known_length_is_compiled_away():
    text = """
    g (float[3, N] x) => (float[N, 2] y) <int64 first = {0}> {
      rows = SplitToSequence <keepdims = 0> (x)
      head = SequenceAt(rows, first)
      fewer = SequenceErase(rows)
      shorter = SequenceErase(fewer, first)
      both = SequenceInsert(shorter, head)
      y = ConcatFromSequence <axis = 1, new_axis = 1> (both)
    }"""
    session = benday.InferenceSession(benday.load(parse(text)))
    assert run(session, x=[[1, 2], [3, 4], [5, 6]]) == [[[3, 1], [4, 2]]]


def test_a_sequence_is_fed_grown_and_returned_as_a_list():
    session = session_of("""
    g (seq(float[N]) s, int64 n, int64 at) => (seq(float[N]) out, float[N] picked) {
      out = Loop(n, , s) <body = b (int64 i, bool c, seq(float[N]) p) => (bool c, seq(float[N]) q) {
        last = SequenceAt(p, i)
        next = Add(last, last)
        q = SequenceInsert(p, next)
      }>
      [pick] picked = SequenceAt(out, at)
    }""")
    given = [floats(1, 2)]
    out, picked = session.run(None, {"s": given, "n": 2, "at": 0})
    assert listed(out) == [[1, 2], [2, 4], [4, 8]]
    assert len(given) == 1
    assert not np.shares_memory(out[0], given[0])
    assert not np.shares_memory(out[0], picked)
    assert session.get_inputs()[0].type == "seq(tensor(float))"
    with pytest.raises(benday.InputError, match=r"'pick'.*position 3.*\[-3, 2\]"):
        session.run(None, {"s": given, "n": 2, "at": 3})


def test_an_optional_may_be_none_or_left_out():
    session = session_of("""
    g (optional(float[1]) o) => (float[1] y, optional(float[1]) same) {
      has = OptionalHasElement(o)
      y = If(has) <then_branch = t () => (float[1] r) { e = OptionalGetElement(o) r = Neg(e) },
                   else_branch = e () => (float[1] r) { r = Constant <value = float[1] {7}> () }>
      same = Identity(o)
    }""")
    for _ in range(2):
        assert run(session, o=[2]) == [[-2], [2]]
        assert run(session, o=None) == run(session) == [[7], None]


def test_a_sequence_where_a_tensor_belongs_is_refused():
    session = session_of("g (seq(float[1]) s) => (float[1] y) { [wrong] y = Relu(s) }")
    with pytest.raises(benday.ModelError, match=r"'wrong'.*'s' is a sequence"):
        session.run(None, {"s": [[1]]})


@pytest.mark.parametrize(
    ("outputs", "nodes"),
    [
        ("int64[3, K] y", "y = NonZero(x)"),
        ("float[K] y, int64[K] a, int64[J] b, int64[K] c", "y, a, b, c = Unique <sorted = 0> (x)"),
        (
            "float[2, K, 4] y, int64[K] a, int64[J] b, int64[K] c",
            "y, a, b, c = Unique <axis = 1> (x)",
        ),
        ("float[2, K, 4] y", "y = Compress <axis = -2> (x, keep)"),
        ("float[K] y", "y = Compress(x, keep)"),
        ("int64[K, 3] y", "y = NonMaxSuppression(x, scores, most, half, half)"),
        ("int64[K, 3] y", "y = NonMaxSuppression <center_point_box = 1> (x, scores, most, half)"),
    ],
)
def test_host_ops_agree_with_onnx_runtime(outputs, nodes):
    model = parse(f"""
    g (float[2, 40, 4] x, bool[30] keep, float[2, 3, 40] scores) => ({outputs})
      <int64[1] most = {{12}}, float[1] half = {{0.45}}> {{ {nodes} }}""")
    generator = np.random.default_rng(1)
    feeds = {
        "x": generator.integers(0, 4, (2, 40, 4)).astype("f"),
        "keep": generator.random(30) < 0.5,
        "scores": generator.random((2, 3, 40), "f"),
    }
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert run(benday.InferenceSession(model), **feeds) == listed(expected)


def test_a_range_compiles_once_for_all_steps_of_one_sign():
    session = session_of(
        "g (int64 a, int64 b, int64 step) => (int64[N] y) { y = Range(a, b, step) }"
    )
    for step in range(2, 12):
        assert run(session, a=3, b=40, step=step) == [list(range(3, 40, step))]
    assert session.compilations == 1
    for a, b, step in [(40, 3, -7), (40, -9, -2), (3, 40, -2), (9, 9, 4), (0, 5, 2**62), (1, 4, 1)]:
        assert run(session, a=a, b=b, step=step) == [list(range(a, b, step))]
    with pytest.raises(benday.Error, match="a step that is not 0"):
        run(session, a=3, b=40, step=0)


def test_a_range_may_step_by_a_dimension():
    """The offsets that PyTorch gives an EmbeddingBag."""
    session = session_of("""g (float[N, L] x) => (int64[M] y) <int64 zero = {0}, int64 one = {1}> {
      size = Size(x)
      shape = Shape(x)
      length = Gather(shape, one)
      y = Range(zero, size, length)
    }""")
    for rows, length in zip(range(2, 9), range(3, 30, 4)):
        assert run(session, x=np.ones((rows, length), np.float32)) == [
            list(range(0, rows * length, length))
        ]
    assert session.compilations == 1


def test_any_number_of_listed_pieces_compiles_once():
    """PyTorch's repeat_interleave splits a tensor into its rows in this way."""
    session = session_of("""g (float[N] x, int64[M] lengths) => (seq(float[K]) pieces) {
      negated = Neg(x)
      pieces = SplitToSequence(negated, lengths)
    }""")
    for count in range(2, 9):
        lengths = np.arange(count)
        x = np.arange(lengths.sum(), dtype=np.float32)
        expected = np.split(-x, lengths.cumsum())[:-1]
        assert run(session, x=x, lengths=lengths) == [listed(expected)]
    assert session.compilations == 1

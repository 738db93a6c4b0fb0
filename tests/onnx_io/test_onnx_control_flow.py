import numpy as np
import pytest

import benday
from onnx_text import POISONED, floats, parse, run, session_of


def is_native(session, primitive):
    return len(session.program.ir.ops_of_type(primitive)) >= 1 and session.compilations == 1


STACKING = """
g (int64 trips, bool go, float[N] s) => (float[N] last, float[T, N] all) {
  last, all = Loop(trips, go, s) <body = b (int64 i, bool c, float[N] x)
      => (bool c2, float[N] y, float[N] row) {
    one = Constant <value = float {1}> ()
    c2 = Identity(c)
    y = Add(x, one)
    row = Identity(x)
  }>
}"""


def test_a_loop_stacks_its_incoming_value_for_any_trip_count():
    session = session_of(STACKING)
    assert run(session, trips=4, go=True, s=[10]) == [[14], [[10], [11], [12], [13]]]
    assert run(session, trips=2, go=True, s=[1, 5]) == [[3, 7], [[1, 5], [2, 6]]]
    assert is_native(session, "Loop")


@pytest.mark.parametrize(("trips", "go"), [(0, True), (-3, True), (5, False)])
def test_a_loop_of_no_trips_stacks_nothing(trips, go):
    last, stacked = session_of(STACKING).run(None, {"trips": trips, "go": go, "s": [1, 2, 3]})
    assert last.tolist() == [1, 2, 3]
    assert stacked.shape == (0, 3)


@pytest.mark.parametrize(
    ("outputs", "nodes", "start", "trips", "expected"),
    [
        ("float q, float p", "", (1, 2), 3, [2, 1]),
        ("float u, float v", "u = Identity(q) v = Identity(p)", (1, 2), 3, [2, 1]),
        ("float u, float p", "f = Cast <to = 1> (i) u = Add(f, one)", (0, 0), 4, [4, 3]),
        (
            "float u, float v",
            "f = Cast <to = 1> (i) u = Add(f, one) v = Identity(p)",
            (0, 0),
            4,
            [4, 3],
        ),
    ],
)
def test_carried_values_are_assigned_in_parallel(outputs, nodes, start, trips, expected):
    session = session_of(f"""
    g (int64 n, float a, float b) => (float c, float d) <float one = {{1}}> {{
      c, d = Loop(n, , a, b) <body = b (int64 i, bool go, float p, float q)
          => (bool go, {outputs}) {{ {nodes} }}>
    }}""")
    assert run(session, n=trips, a=start[0], b=start[1]) == expected


def test_a_body_input_hides_an_outer_name():
    session = session_of("""
    g (float a, float b) => (float y) <int64 n = {3}> {
      y = Loop(n, , b)
        <body = body (int64 i, bool go, float b) => (bool go, float c) { c = Add(b, a) }>
    }""")
    assert run(session, a=3, b=6) == [15]


def counting(trips, condition):
    return session_of(f"""
    g (float limit, int64 n) => (float last, float[T] all)
        <float zero = {{0}}, float one = {{1}}, bool yes = {{1}}> {{
      last, all = Loop({trips}, {condition}, zero)
          <body = b (int64 i, bool c, float x) => (bool more, float y, float f) {{
        y = Add(x, one)
        more = Less(y, limit)
        f = Cast <to = 1> (i)
      }}>
    }}""")


@pytest.mark.parametrize("trips", ["n", '""'])
def test_a_loop_that_stops_early_stacks_only_the_trips_that_ran(trips):
    session = counting(trips, "yes")
    for limit in (1, 16, 17, 1000, 3):
        assert run(session, limit=limit, n=2**62) == [limit, list(range(limit))]
    assert session.compilations <= 3
    assert run(session, limit=50, n=20)[0] == (20 if trips == "n" else 50)


def test_a_loop_with_a_count_and_no_condition_obeys_its_body_s():
    assert run(counting("n", '""'), limit=2, n=4) == [2, [0, 1]]


def test_a_carried_value_may_grow():
    session = session_of("""
    g (int64 n, float[1] x) => (float[M] y, float[T] sums) {
      y, sums = Loop(n, , x)
          <body = b (int64 i, bool c, float[K] p) => (bool c, float[L] q, float s) {
        s = ReduceSum <keepdims = 0> (p)
        t = ReduceSum(p)
        q = Concat <axis = 0> (p, t)
      }>
    }""")
    assert run(session, n=4, x=[1]) == [[1, 1, 2, 4, 8], [1, 2, 4, 8]]
    compiled = session.compilations
    assert run(session, n=20, x=[1])[0][-1] == 2**19
    assert session.compilations == compiled
    assert run(session, n=0, x=[7]) == [[7], []]


def test_loops_and_conditions_nest_and_capture():
    session = session_of("""
    g (float x, float w) => (float y) <int64 n = {3}, float limit = {20}> {
      y = Loop(n, , x) <body = outer (int64 i, bool c, float a) => (bool c, float b) {
        b = Loop(i, , a) <body = inner (int64 j, bool d, float p) => (bool d, float q) {
          small = Less(p, limit)
          q = If(small) <
            then_branch = t () => (float r) { r = Mul(p, w) },
            else_branch = e () => (float r) { r = Sub(p, x) }>
        }>
      }>
    }""")
    assert run(session, x=2, w=5) == [48]
    assert is_native(session, "If")


def branching(then, otherwise, condition="c"):
    return session_of(f"""
    g (bool c, float[N] x) => (float[M] y) <bool no = {{0}}, int64[1] five = {{5}}> {{
      y = If({condition}) <then_branch = t () => (float[M] r) {{ {then} }},
                           else_branch = e () => (float[M] r) {{ {otherwise} }}>
    }}""")


def test_a_constant_condition_lowers_one_branch():
    session = branching("r = Reshape(x, five)", "r = Neg(x)", "no")
    assert run(session, c=True, x=[1, 2]) == [[-1, -2]]
    assert not session.program.ir.ops_of_type("If")


def test_branches_may_differ_in_shape():
    session = branching("r = Concat <axis = 0> (x, x)", "r = Neg(x)")
    assert run(session, c=True, x=[1, 2]) == [[1, 2, 1, 2]]
    assert run(session, c=False, x=[1, 2]) == [[-1, -2]]


def test_a_branch_is_at_fault_only_when_it_is_taken():
    session = branching("[bad] r = Reshape(x, five)", "r = Neg(x)")
    assert run(session, c=False, x=[1, 2]) == [[-1, -2]]
    with pytest.raises(benday.InputError, match=r"(?s)'bad'.*'x' \[2\]"):
        session.run(None, {"c": True, "x": [1, 2]})
    assert run(session, c=True, x=[1] * 5) == [[1] * 5]


# NonZero of a positive scalar vector is [[0]]: adding its sum changes nothing but forces a cut.
CUT = "nz = NonZero(one) f = Cast <to = 1> (nz) z = ReduceSum <keepdims = 0> (f) t = Add(sum, z)"


@pytest.mark.parametrize("nodes", ["t = Identity(sum)", CUT], ids=["native", "driven"])
def test_scan_follows_axes_and_directions(nodes):
    session = session_of(f"""
    g (float[2] s, float[2, T] x, float[1] one) => (float[2] last, float[2, T] all) {{
      last, all = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1],
        scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[2] p, float[2] row) => (float[2] sum, float[2] t) {{
          sum = Add(p, row) {nodes} }}>
    }}""")
    results = run(session, s=[0, 100], x=[[1, 2, 3], [4, 5, 6]], one=[1])
    assert results == [[6, 115], [[6, 5, 3], [115, 111, 106]]]
    assert run(session, s=[0, 100], x=np.zeros((2, 0), "f"), one=[1]) == [[0, 100], [[], []]]


def test_scan_of_opset_8_has_a_batch_with_lengths():
    session = session_of(
        """
    g (int64[2] n, float[2] s, float[2, 3] x) => (float[2] last, float[2, 3] all) {
      last, all = Scan(n, s, x) <num_scan_inputs = 1, directions = [1],
        body = b (float p, float row) => (float sum, float t) {
          sum = Add(p, row) t = Identity(sum) }>
    }""",
        opset=8,
    )
    feeds = {"s": [0, 10], "x": [[1, 2, 3], [4, 5, 6]]}
    assert run(session, n=[3, 2], **feeds) == [[6, 19], [[3, 5, 6], [15, 19, 0]]]
    with pytest.raises(benday.InputError, match="length"):
        session.run(None, {"n": [3, 4], **feeds})


FUNCTIONS = """
g (float[N] x) => (float[N] y) {
  a = local.Leaky <slope = 0.5> (x)
  b = local.Leaky <slope = 0.5> (a)
  y = local.Leaky(b)
}
<function> Leaky <slope: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }
"""


def test_a_function_is_a_call_whose_body_is_shared():
    ir = benday.load(parse(FUNCTIONS))
    assert len(ir.ops_of_type("Call")) == 3
    assert len(ir.graph_schedule()) == 3
    assert run(benday.InferenceSession(ir, options=POISONED), x=[-16, 2]) == [[-1, 2]]


def test_shapes_fold_through_a_function_and_data_cuts_it():
    session = session_of("""
    g (float[N, 2] x) => (float[2, N] y, int64[2, K] z) {
      s = local.Turned(x)
      y = Reshape(x, s)
      z = local.Where(y)
    }
    <function> Turned (x) => (s) {
      a = Shape <start = 1> (x)  b = Shape <end = 1> (x)  s = Concat <axis = 0> (a, b)
    }
    <function> Where (x, unused) => (z) { r = Clip(x, unused) z = NonZero(r) }
    """)
    assert run(session, x=[[0, 1]]) == [[[0], [1]], [[1], [0]]]


def test_random_operators_draw_anew_for_each_node_call_trip_and_run():
    text = """
    g (float[4] x) => (float[4] a, float[4] b, float[3, 4] rows) <int64 n = {3}> {
      a = local.Draw(x)
      b = local.Draw(x)
      rows = Loop(n, "")
        <body = b (int64 i, bool c) => (bool c, float[4] r) { r = local.Draw(x) }>
    }
    <function> Draw (x) => (y) { y = RandomUniformLike(x) }
    """
    session, feeds = session_of(text, seed=0), {"x": floats(0, 0, 0, 0)}
    first, second = (np.vstack(session.run(None, feeds)) for _ in range(2))
    assert np.unique([first, second]).size == 40
    assert session.variables() == {}
    assert (np.vstack(session_of(text, seed=0).run(None, feeds)) == first).all()

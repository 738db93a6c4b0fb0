"""Runs of a session with random operators overlap, and draw what runs in turn would."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import benday
from benday import ops

CALLERS = 3
X = np.zeros(8, np.float32)
FIRST = "a = RandomUniformLike(x)"
LOOP = """n = Constant<value=int64 {3}>()
    y = Loop<body=b (int64 i, bool c, float[8] a) => (bool d, float[8] s) {
        d = Identity(c) e = RandomUniformLike(a) f = my.MEET(e) s = Add(a, f) }>(n, "", x)"""
BRANCH = """y = If<
    then_branch=t () => (float[8] p) { e = RandomUniformLike(x) f = my.MEET(e)
        g = RandomUniformLike(f) p = Add(f, g) },
    else_branch=e () => (float[8] q) { q = RandomNormalLike(x) }>(on)"""
NODES = {
    "one program": f"{FIRST} y = my.Inside(a)",
    "loop": LOOP.replace("MEET", "Inside"),
    "branch": BRANCH.replace("MEET", "Inside"),
    "segments": f"{FIRST} b = my.Between(a) c = RandomUniformLike(b) d = my.Inside(c) y = Add(b,d)",
    "cut loop": LOOP.replace("MEET", "Between"),
    "cut branch": BRANCH.replace("MEET", "Between"),
}


class Meeting:
    """Host operators which, once there is a barrier, return only if all callers are in them."""

    def __init__(self):
        self.barrier = None
        self.lowerings = {
            "my.Inside": benday.NumpyOperator(self, lambda x: (x.dtype, x.shape)),
            "my.Between": benday.NumpyOperator(self),
        }

    def __call__(self, x):
        if self.barrier:
            self.barrier.wait(60)
        return x.copy()


def model_of(nodes):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[8] x, bool on) => (float[8] y) {{ {nodes} }}""")


def session_of(name, meeting=None, seed=7):
    lowerings = (meeting or Meeting()).lowerings
    if name == "loaded":
        ir = benday.load(model_of(NODES["one program"]), lowerings=lowerings)
        return benday.InferenceSession(ir, seed=seed)
    return benday.InferenceSession(model_of(NODES[name]), lowerings=lowerings, seed=seed)


def draw(session, on=True):
    return session.run(None, {"x": X, "on": np.array(on)})[0].tobytes()


def at_once(function):
    with ThreadPoolExecutor(CALLERS) as pool:
        return [each.result() for each in [pool.submit(function) for _ in range(CALLERS)]]


@pytest.mark.parametrize("name", [*NODES, "loaded"])
def test_runs_overlap_and_draw_what_runs_in_turn_do(name):
    meeting = Meeting()
    session, twin = session_of(name, meeting), session_of(name)
    assert draw(session) == draw(twin)
    meeting.barrier = threading.Barrier(CALLERS)
    found = set(at_once(lambda: draw(session)))
    assert len(found) == CALLERS
    assert found == {draw(twin) for _ in range(CALLERS)}
    meeting.barrier = None
    assert draw(session) == draw(twin)


@pytest.mark.parametrize(("name", "seed"), [("one program", 7), ("segments", None)])
def test_first_runs_overlap(name, seed):
    meeting = Meeting()
    session = session_of(name, meeting, seed)
    meeting.barrier = threading.Barrier(CALLERS)
    assert len(set(at_once(lambda: draw(session)))) == CALLERS


@pytest.mark.parametrize("name", ["segments", "cut loop"])
def test_first_runs_of_a_cut_model_draw_what_runs_in_turn_do(name):
    session, twin = session_of(name), session_of(name)
    assert set(at_once(lambda: draw(session))) == {draw(twin) for _ in range(CALLERS)}


def test_a_count_that_depends_on_data_skips_no_number():
    def last(*branches):
        session = session_of("cut branch")
        return [draw(session, on) for on in branches][-1]

    assert last(True, False, True) == last(False, True, True) != last(True, True, True)


def test_runs_that_take_more_numbers_than_they_reserved_share_none():
    meeting = Meeting()
    session = session_of("cut branch", meeting)
    draw(session, False)
    meeting.barrier = threading.Barrier(CALLERS)
    assert len({*at_once(lambda: draw(session)), *at_once(lambda: draw(session))}) == 2 * CALLERS


def test_a_failure_or_a_profile_leaves_the_sequence_alone():
    meeting = Meeting()
    session, twin = session_of("one program", meeting), session_of("one program")
    session.profile({"x": X, "on": np.array(True)})
    meeting.barrier = threading.Barrier(2)
    meeting.barrier.abort()
    with pytest.raises(benday.ModelError):
        draw(session)
    meeting.barrier = None
    assert draw(session) == draw(twin)


def test_a_graph_with_variables_takes_its_numbers_in_the_order_of_its_updates():
    ir = benday.load(model_of("y = RandomUniformLike(x)"))
    total = ir.main.variable("total", X)
    ops.assign(total, total * 2 + ir.main["y"])
    session, twin = (benday.InferenceSession(ir, seed=7) for _ in range(2))
    assert set(at_once(lambda: draw(session))) == {draw(twin) for _ in range(CALLERS)}
    np.testing.assert_equal(session.variables(), twin.variables())

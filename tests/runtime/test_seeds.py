"""Random operators draw fresh numbers, unless the node or the session has a seed."""

import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import benday
import benday.backend
import popart
from onnx_text import parse

DRAWS = {
    "RandomUniform": "y = RandomUniform<shape=[4, 32] SEED>()",
    "RandomNormalLike": "y = RandomNormalLike<mean=0.0 SEED>(x)",
    "Bernoulli": "y = Bernoulli<dtype=1 SEED>(x)",
    "Multinomial": "n = Multinomial<sample_size=32 SEED>(x) y = Cast<to=1>(n)",
    "Dropout": """r = Constant<value=float {0.5}>() on = Constant<value=bool {1}>()
        y = Dropout<SEED>(x, r, on)""",
    "in a loop": """n = Constant<value=int64 {2}>()
        y = Loop<body=b (int64 i, bool c, float[4, 32] a) => (bool d, float[4, 32] s) {
            d = Identity(c) e = RandomUniformLike<low=0.0 SEED>(a) s = Add(a, e) }>(n, "", x)""",
    "after a cut": "n = NonZero(x) y = RandomUniformLike<dtype=1 SEED>(n)",
}
FEEDS = {"x": np.full((4, 32), 0.5, np.float32)}


def model_of(name="RandomUniform", seed=None):
    number = seed if name == "Dropout" or seed is None else float(seed)
    given = "" if seed is None else f"seed={number}"
    nodes = DRAWS[name].replace("<SEED>", given and f"<{given}>")
    nodes = nodes.replace(" SEED", given and f", {given}")
    return parse(f"g (float[4, 32] x) => (float[rows, columns] y) {{ {nodes} }}")


def draws(session):
    return [session.run(None, FEEDS)[0].tobytes() for _ in range(2)]


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(function()))
    child.start()
    result = results.get(timeout=120)
    child.join()
    return result


@pytest.mark.parametrize("name", DRAWS)
def test_only_a_seed_makes_two_sessions_draw_alike(name):
    def drawn(node=None, **arguments):
        return draws(benday.InferenceSession(model_of(name, node), **arguments))

    fresh, by_session, by_node = drawn() + drawn(), drawn(seed=0), drawn(node=5)
    others = drawn(seed=1) + drawn(node=6)
    assert len({*fresh, *by_session, *by_node, *others}) == 12
    assert drawn(seed=np.int64(0), threads=1) == by_session
    assert drawn(node=5) == drawn(node=5, seed=1) == by_node


def test_a_seeded_node_repeats_beside_one_that_does_not():
    model = parse("""g (float[4, 32] x) => (float[4, 32] a, float[4, 32] b) {
        a = RandomUniformLike<seed=1.0>(x) b = RandomUniformLike(x) }""")
    first, second = (benday.InferenceSession(model).run(None, FEEDS) for _ in range(2))
    assert (first[0] == second[0]).all()
    assert (first[1] != second[1]).mean() > 0.9


def test_two_processes_draw_other_numbers(tmp_path):
    onnx.save(parse("g () => (float[8] y) { y = RandomNormal<shape=[8]>() }"), tmp_path / "m.onnx")
    script = "import benday; print(benday.InferenceSession('m.onnx').run(None, {}))"
    printed = {subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) for _ in "ab"}
    assert len(printed) == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(("arguments", "distinct"), [({}, 10), ({"seed": -3}, 2)])
def test_forks_and_copies_share_only_a_seeded_sequence(has_run, arguments, distinct):
    session = benday.InferenceSession(model_of(), **arguments)
    if has_run:
        draws(session)
    pickled = pickle.dumps(session)
    forks = [x for _ in range(2) for x in in_a_fork(lambda: draws(session))]
    copies = [x for _ in range(2) for x in draws(pickle.loads(pickled))]
    assert len({*forks, *copies, *draws(session)}) == distinct


def test_a_loaded_graph_follows_the_seed_of_its_session():
    ir = benday.load(model_of())
    assert draws(benday.InferenceSession(ir)) != draws(benday.InferenceSession(ir))
    seeded = benday.InferenceSession(ir, seed=2**70)
    assert seeded.variables() == {}
    assert draws(seeded) == draws(benday.backend.prepare(model_of(), seed=2**70).session)


@pytest.mark.parametrize("seed", [1.5, "7", True])
def test_a_seed_is_an_integer(seed):
    with pytest.raises(benday.InputError, match="seed cannot be"):
        benday.InferenceSession(model_of(), seed=seed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("source", ["model", "ir"])
def test_forks_of_a_popart_session_draw_other_numbers(source):
    device, model = popart.DeviceManager().createCpuDevice(), model_of("Bernoulli")
    if source == "ir":
        session = popart.InferenceSession.fromIr(benday.load(model), device)
    else:
        flow = popart.DataFlow(1, ["y"])
        session = popart.InferenceSession(model.SerializeToString(), flow, device)
    session.prepareDevice()
    session.weightsFromHost()

    def draw():
        anchors = session.initAnchorArrays()
        session.run(popart.PyStepIO(FEEDS, anchors))
        return anchors["y"].tobytes()

    assert len({draw(), in_a_fork(draw), in_a_fork(draw), draw()}) == 4
    if source == "model":
        session.setRandomSeed(3)
        assert in_a_fork(draw) == draw()

import _thread
import multiprocessing
import pickle
import threading

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import benday
from benday import ops
from training_models import assert_close, assert_same_bits, batch, by_hand, perceptron, trainer

ALL = ["first.weight", "first.bias", "second.weight"]


@pytest.fixture(scope="module")
def shared():
    """For tests that must leave it as it is."""
    return trainer(options=benday.Options(poison=True))


def test_gradients_are_right_for_any_batch_size_and_change_nothing(shared):
    before = shared.weights()
    for rows in (12, 5, 1):
        assert_close(shared.gradients(batch(rows)), by_hand(before, batch(rows))[1])
    assert_same_bits(shared.weights(), before)
    assert shared.steps == 0


def test_names_may_come_from_a_generator():
    session, names = trainer(), ["loss", "logits"]
    expected = session.run(names, batch())
    for found in session.run(iter(names), batch()), session.step(batch(), iter(names)):
        assert_close(dict(zip(names, found, strict=True)), dict(zip(names, expected)))
    with pytest.raises(benday.InputError, match="no tensor named 'loss'"):
        session.gradients(batch(), iter(names))


def test_shapes_need_the_names_of_their_inputs(shared):
    with pytest.raises(benday.InputError, match="shapes cannot be"):
        shared.compile([12, 4])


def test_gradients_of_inputs_frozen_weights_and_results():
    loss = benday.CrossEntropy("logits", "labels")
    session = benday.TrainingSession(perceptron(), loss, trainable=["second.*"])
    found = session.gradients(batch(), ["x", "first.bias", "logits"])
    weights = trainer().weights()
    assert_close({"b": found["first.bias"]}, {"b": by_hand(weights, batch())[1]["first.bias"]})
    inner = found["x"].sum(0)
    np.testing.assert_allclose(inner, found["first.bias"] @ weights["first.weight"], atol=1e-6)
    np.testing.assert_allclose(found["logits"].sum(1), 0, atol=1e-7)
    with pytest.raises(benday.InputError, match="no optimizer"):
        session.step(batch())


@pytest.mark.parametrize(
    "options", [{"inplace": False}, {"fuse": False}, {"rewrites": []}, {"poison": True}]
)
def test_a_step_means_the_same_under_every_option(options):
    session = trainer(benday.SGD(0.5), options=benday.Options(**options))
    before = session.weights()
    loss, gradients = by_hand(before, batch())
    assert session.step(batch()) == pytest.approx(loss, rel=1e-6)
    assert_close(session.weights(), {name: before[name] - 0.5 * gradients[name] for name in ALL})


def test_fetched_tensors_are_from_before_the_update():
    session = trainer()
    weights, (logits,) = session.weights(), session.run(["logits"], batch())
    fetched = session.step(batch(), ["logits", "second.weight"])
    np.testing.assert_allclose(fetched[0], logits, 1e-5)
    np.testing.assert_array_equal(fetched[1], weights["second.weight"])
    assert not np.allclose(session.run(["logits"], batch())[0], logits)


def test_accumulation_equals_one_large_batch():
    whole, parts = trainer(), trainer(accumulate=3)
    for seed in range(3):
        feeds, before = batch(12, seed), parts.weights()
        whole.step(feeds)
        for start in (0, 4, 8):
            assert_same_bits(parts.weights(), before)
            parts.step({name: value[start : start + 4] for name, value in feeds.items()})
    assert_close(parts.weights(), whole.weights())


@pytest.mark.parametrize("limit", [0.1, 100])
def test_clipping_by_global_norm(limit):
    session = trainer(benday.SGD(1), clip_norm=limit)
    before = session.weights()
    gradients = by_hand(before, batch())[1]
    factor = min(1, limit / np.sqrt(sum((x * x).sum() for x in gradients.values())))
    session.step(batch())
    assert_close(session.weights(), {name: before[name] - factor * gradients[name] for name in ALL})


def test_dropout_drops_in_steps_only_and_the_gradient_sees_the_same_mask():
    model, feeds = perceptron(dropout=0.5), batch(200)
    session = trainer(benday.SGD(0), model)
    (plain,) = session.run(["hidden"], feeds)
    gradient = session.gradients(feeds)["second.weight"]
    hidden, logits = session.step(feeds, ["hidden", "logits"])
    assert 0.45 < (hidden == 0).mean() < 0.55
    np.testing.assert_allclose(hidden, np.where(hidden == 0, 0, 2 * plain), atol=1e-6)
    outer = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(3)[feeds["labels"]]
    np.testing.assert_allclose(gradient, hidden.T @ outer / 200, atol=1e-6)
    inner = outer / 200 @ session.weights()["second.weight"].T * (hidden != 0) * 2 * (1 - plain**2)
    again = trainer(benday.SGD(0), model)
    np.testing.assert_allclose(again.gradients(feeds)["first.bias"], inner.sum(0), atol=1e-6)

    assert (session.step(feeds, ["hidden", "logits"])[0] != hidden).any()
    assert (trainer(model=model, seed=1).step(feeds, ["hidden"])[0] != hidden).any()
    assert trainer(model=model, dropout=False).step(feeds, ["hidden"])[0].all()


@pytest.mark.parametrize("mode", ["frozen", "live"])
def test_batch_normalization(mode, tmp_path):
    session = trainer(benday.SGD(0), perceptron(batch_norm=True), batch_norm=mode)
    weights, feeds = session.weights(), batch()
    assert sorted(weights) == sorted([*ALL, "norm.scale", "norm.shift"])
    raw = feeds["x"] @ weights["first.weight"].T + weights["first.bias"]

    def hidden(mean, variance):
        return np.tanh((raw - mean) / np.sqrt(variance + 1e-5) * 1.5 + 0.1)

    used = (raw.mean(0), raw.var(0)) if mode == "live" else (0.2, 2)
    kept = 0.9 * 0.2 + 0.1 * used[0], 0.9 * 2 + 0.1 * used[1]
    session.gradients(feeds)
    np.testing.assert_allclose(session.step(feeds, ["hidden"])[0], hidden(*used), atol=1e-5)
    np.testing.assert_allclose(session.run(["hidden"], feeds)[0], hidden(*kept), atol=1e-5)
    session.save(tmp_path / "saved.onnx")
    peer = onnxruntime.InferenceSession(tmp_path / "saved.onnx")
    np.testing.assert_allclose(peer.run(["hidden"], {"x": feeds["x"]})[0], hidden(*kept), atol=1e-5)


def test_frozen_layers_stay_packed_and_cost_no_gradient_work():
    session = trainer(trainable=["second.*"])
    before = session.weights()
    session.step(batch())
    assert list(before) == ["second.weight"]
    assert sum(op.startswith("MatMul") for x in session.program.kernels for op in x.ops) == 3
    assert len(session.program.ir.ops_of_type("Pack")) == 1


def test_patterns_match_weights_and_nodes():
    model = perceptron()
    model.graph.node[0].name = "/first/Gemm"
    assert list(trainer(model=model, trainable=["/first/*"]).weights()) == ALL[:2]
    assert list(trainer(trainable="*.weight").weights()) == ALL[::2]
    with pytest.raises(benday.InputError, match=r"'frist\.\*'(.|\n)*first\.bias"):
        trainer(trainable=["second.*", "frist.*"])


def test_settings_of_operators_are_no_weights():
    builder = benday.Builder(opset=17)
    op, x = builder.op, builder.input("x", np.float32, [1, 1, 2, 2])
    scaled = op.Pow(
        op.Mul(x, builder.weight("gain", np.ones(2, "f"))), builder.weight("n", np.float32(2))
    )
    builder.weight("unused", np.ones(3, "f"))
    builder.output(op.Resize(scaled, None, builder.weight("scales", np.float32([1, 1, 2, 2]))), "y")
    found = benday.TrainingSession(builder.model, "y").gradients({"x": np.ones((1, 1, 2, 2), "f")})
    assert {name: value.tolist() for name, value in found.items()} == {"gain": [16, 16]}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_keeps_updates_that_are_too_small_for_it(dtype):
    builder = benday.Builder(opset=17)
    x, gain = builder.input("x", dtype, [2]), builder.weight("gain", np.ones(2, dtype))
    builder.output(builder.op.Mul(x, gain), "y")
    session = benday.TrainingSession(builder.model, "y", benday.SGD(2.0**-13), threads=1)
    for _ in range(256):
        session.step({"x": np.array([1, -1], dtype)})
    assert session.weights()["gain"].dtype == dtype
    assert session.weights()["gain"].tolist() == [1 - 2**-5, 1 + 2**-5]
    session.set_weights({"gain": np.full(2, 2, dtype)})
    session.step({"x": np.zeros(2, dtype)})
    assert session.weights()["gain"].tolist() == [2, 2]


def test_half_precision_gradients_do_not_underflow():
    ir = benday.Ir()
    gain = ir.main.variable("gain", np.ones(1, np.float16))
    ir.main.outputs = [(gain * 4096 * 2.0**-14 * 2.0**-14).named("y")]
    assert benday.TrainingSession(ir, "y").gradients({})["gain"] == 2.0**-16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.full((12, 6), np.nan, np.float32)}, "loss is not finite"),
        ({"labels": np.full(12, 3)}, "'labels' holds a label"),
        ({"labels": np.full(12, -1)}, "'labels' holds a label"),
        ({"labels": np.zeros(11, int)}, r"shape \[11\], which does not fit"),
        ({"labels": np.zeros(12, np.float32)}, "must be integers"),
        ({"label": 0}, "no input named 'label'"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "batch_norm": "live"}])
def test_a_failed_step_changes_nothing(change, message, settings, tmp_path):
    session = trainer(model=perceptron(batch_norm=True), **settings)
    session.step(batch())
    session.save_checkpoint(tmp_path / "before")
    with pytest.raises(benday.InputError, match=message):
        session.step({**batch(), **change})
    session.save_checkpoint(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_an_index_out_of_range_changes_no_weight_and_the_next_step_works():
    builder = benday.Builder(opset=17)
    table = builder.weight("table", np.zeros((400, 2), np.float32))
    builder.output(builder.op.Gather(table, builder.input("ids", np.int64, ["n"])), "rows")
    session = benday.TrainingSession(builder.model, "rows", benday.SGD(1), threads=1)
    with pytest.raises(benday.InputError, match=r"index 400 is out of the range \[-400, 399\]"):
        session.step({"ids": [1, 400]})
    session.step({"ids": [-400, -1, 399, 7]})
    expected = np.zeros((400, 2))
    expected[[0, 7, 399]] = [[-1], [-1], [-2]]
    np.testing.assert_array_equal(session.weights()["table"], expected)


def test_the_saved_model_differs_only_in_its_weights(tmp_path):
    model = perceptron()
    given, session = model.SerializeToString(), trainer(model=model)
    session.step(batch())
    session.save(tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert_same_bits(
        {x.name: onnx.numpy_helper.to_array(x) for x in saved.graph.initializer}, session.weights()
    )
    assert model.SerializeToString() == given
    for each in (saved, model):
        each.graph.ClearField("initializer")
    assert saved == model


def test_set_weights_reaches_every_program_or_changes_nothing():
    session = trainer()
    session.run(None, batch())
    before = session.weights()
    with pytest.raises(benday.InputError, match=r"second\.weight"):
        session.set_weights({"first.bias": np.zeros(8, "f"), "second.weight": np.zeros(3, "f")})
    assert_same_bits(session.weights(), before)
    session.set_weights({"second.weight": np.zeros((8, 3), "f")})
    assert not session.run(["logits"], batch())[0].any()
    assert session.step(batch()) == pytest.approx(np.log(3))


def test_run_reaches_outputs_whose_shape_depends_on_data():
    builder = benday.Builder(perceptron())
    builder.output(builder.op.NonZero(builder.op.Relu("logits")), "positive")
    session = trainer(benday.SGD(5), builder.model)
    for _ in range(2):
        logits, positive = session.run(["logits", "positive"], batch())
        np.testing.assert_array_equal(positive, np.nonzero(logits > 0))
        np.testing.assert_allclose(logits, session.step(batch(), ["logits"])[0], atol=1e-5)


def test_a_pickled_session_goes_on_with_the_same_bits():
    session = trainer(model=perceptron(dropout=0.3), accumulate=2)
    session.step(batch())
    twin = pickle.loads(pickle.dumps(session))
    assert [twin.step(batch()) for _ in range(3)] == [session.step(batch()) for _ in range(3)]
    assert_same_bits(twin.weights(), session.weights())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_trains_its_own_copy():
    session, context = trainer(threads=2), multiprocessing.get_context("fork")
    session.step(batch(5000))
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send([session.step(batch(5000)) for _ in "ab"]))
    child.start()
    sender.close()
    losses = receiver.recv()
    child.join()
    assert [session.step(batch(5000)) for _ in "ab"] == losses


def test_ctrl_c_in_a_step_changes_nothing():
    ir = benday.Ir()
    trips, gain = ir.main.input("trips", "int64", ()), ir.main.variable("gain", np.ones(1, "f"))
    with ir.create_graph("body") as body:
        _, going = body.input("trip", "int64", ()), body.input("going", "bool", ())
        body.outputs = [going, ops.cos(body.input("value", "float32", [1]))]
    (factor,) = ops.loop(body, [ir.main.zeros("float32", [1])], trips)
    ir.main.outputs = [(gain * factor).named("y")]
    session = benday.TrainingSession(ir, "y", benday.SGD(0.25))
    session.step({"trips": 1})
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        session.step({"trips": 2**60})
    assert [session.step({"trips": 1}), session.steps] == [0.75, 2]


def test_steps_from_several_threads_take_turns():
    together, alone = trainer(accumulate=2), trainer(accumulate=2)

    def work(session, steps):
        for _ in range(steps):
            session.step(batch())
            session.run(None, batch())

    threads = [threading.Thread(target=work, args=(together, 10)) for _ in range(3)]
    for thread in threads:
        thread.start()
    work(alone, 30)
    for thread in threads:
        thread.join()
    assert_same_bits(together.weights(), alone.weights())


def test_a_hand_written_graph_with_a_loop_trains():
    ir = benday.Ir()
    x, rate = ir.main.input("x", "float32", ["n"]), ir.main.variable("rate", np.ones(1, "f"))
    with ir.create_graph("body") as body:
        _, going = body.input("trip", "int64", ()), body.input("going", "bool", ())
        body.outputs = [going, body.input("value", "float32", ["n"]) * rate]
    ir.main.outputs = [ops.loop(body, [x], 3)[0].named("y")]
    session = benday.TrainingSession(ir, benday.MeanSquaredError("y", "goal"), benday.Adam(0.05))
    for step in range(200):
        values = np.ones(1 + step % 3, "f")
        session.step({"x": values, "goal": 8 * values})
    np.testing.assert_allclose(pickle.loads(pickle.dumps(session)).weights()["rate"], 2, 1e-3)
    assert len(ir.graphs) == 2


def test_compile_gives_the_program_that_steps_use():
    session = trainer()
    program = session.compile({"x": (12, 6)})
    session.step(batch())
    assert session.program is program
    assert [timing.kernel for timing in session.profile(batch(), 1)] == program.kernels
    assert session.steps == 1


def test_every_gradient_is_checked_in_its_product_before_any_weight_is_updated_in_place():
    kernels = trainer().compile({"x": (12, 6)}).kernels
    checks = [at for at, x in enumerate(kernels) if any("Require" in op for op in x.ops)]
    assert sum("MatMul" in kernels[at].ops for at in checks) == 2
    for name in ALL:
        (at,) = [at for at, x in enumerate(kernels) if f"update of {name}" in x.nodes]
        assert at > max(checks)
    assert not any("Copy" in op for x in kernels for op in x.ops)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "logit"}, "no tensor named 'logit'"),
        ({"loss": benday.CrossEntropy}, "loss cannot be"),
        ({"optimizer": "adam"}, "optimizer cannot be"),
        ({"accumulate": 0}, "accumulate cannot be"),
        ({"batch_norm": "train"}, "batch_norm cannot be"),
        ({"clip_norm": -1}, "clip_norm cannot be"),
        ({"memory_limit": "1G"}, "memory_limit cannot be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(benday.InputError, match=message):
        trainer(**settings)

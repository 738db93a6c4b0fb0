"""Schedules, groups and the session's settings: their edges, their errors and their checkpoints."""

import numpy as np
import onnx
import onnxruntime
import pytest

import benday
from benday import ops
from training_models import assert_close, assert_same_bits, batch, by_hand, perceptron, trainer


def uneven(step, dtype=np.float32):
    feeds = batch(5 + step % 3, step, dtype)
    feeds["labels"][: step % 4] = -100
    return feeds


def test_the_schedules_at_their_corners():
    counts = [0, 1, 2, 4, 6, 10, 11]
    assert list(map(benday.Linear(8, 10, 2), counts)) == [0, 4, 8, 6, 4, 0, 0]
    halfway = [0, 4, 8, 4 + 8**0.5, 4, 0, 0]
    assert list(map(benday.Cosine(8, 10, 2), counts)) == pytest.approx(halfway)
    assert (benday.Cosine(8, 10)(0), benday.Linear(8, 2, 2)(2)) == (8, 0)


def grouped(**settings):
    return benday.SGD(groups={"first.*": settings})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: benday.Cosine(-1, 10), "peak of Cosine"),
        (lambda: benday.Linear(1, 0), "steps of Linear"),
        (lambda: benday.Linear(1, 10, 0.1), "warmup of Linear cannot be 0.1"),
        (lambda: benday.Cosine(1, 10, 11), "longer than its 10 steps"),
        (lambda: trainer(benday.SGD(lambda n: -1)).step(batch()), r"lr\(0\) must be"),
        (lambda: trainer(benday.SGD(lambda n: None)).step(batch()), r"lr\(0\) must be"),
        (lambda: benday.SGD(groups=[{"params": "*"}]), "groups cannot be"),
        (lambda: grouped(betas=(0, 0)), r"group 'first\.\*': SGD has no setting 'betas'"),
        (lambda: grouped(lr_scale=-1), "lr_scale must be"),
        (lambda: grouped(groups={}), "groups of its own"),
        (lambda: trainer(benday.SGD(groups={"*.bais": {}})), r"in groups(.|\n)*first\.bias"),
        (lambda: trainer(frozen=["frist.*"]), r"'frist\.\*' in frozen matches no"),
        (lambda: trainer(frozen=[1]), "frozen holds 1"),
        (lambda: trainer(frozen="*").fit(batch()), "frozen leaves no weight"),
        (lambda: trainer(stop_gradient=["hiden"]), "no tensor named 'hiden'(.|\n)*hidden"),
        (lambda: trainer(stop_gradient="hidden", trainable="first.*"), "in stop_gradient"),
        (lambda: trainer(stop_gradient="logits").fit(batch()), "in stop_gradient"),
        (lambda: trainer(accumulate_by="tokens"), '"batches" or "targets"'),
        (lambda: trainer(loss_scale=0), "loss_scale cannot be 0"),
        (lambda: trainer(loss_scale=True), "loss_scale cannot be True"),
        (lambda: trainer(loss=lambda tensors: 0), r"benday\.Loss\(function\)"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(benday.InputError, match=message):
        make()


def test_a_refused_step_does_not_move_the_schedule():
    session, twin = (trainer(benday.SGD(benday.Linear(0.5, 4))) for _ in range(2))
    with pytest.raises(benday.InputError):
        session.step({**batch(), "labels": np.full(12, 7)})
    for each in (session, twin):
        each.step(batch())
    assert_same_bits(session.weights(), twin.weights())


def test_a_group_of_lamb_moves_as_under_an_optimizer_with_its_settings():
    own = {"weight_decay": 0.3, "eps": 0.1}
    groups = {"first.*": {**own, "lr_scale": 2}}
    optimizers = benday.Lamb(0.1, groups=groups), benday.Lamb(0.2, **own), benday.Lamb(0.1)
    both, first, second = sessions = list(map(trainer, optimizers))
    for step in range(20):
        for session in sessions:
            session.set_weights(both.weights())
        for session in sessions:
            session.step(batch(seed=step))
        expected = first.weights() | {"second.weight": second.weights()["second.weight"]}
        assert_close(both.weights(), expected)


def test_groups_change_between_steps():
    session = trainer(benday.SGD(0.5, groups={"first.*": {"lr_scale": 0}}))

    def assert_rates(first, second):
        before = session.weights()
        _, gradients = by_hand(before, batch())
        session.step(batch())
        rates = {name: first if "first" in name else second for name in before}
        assert_close(session.weights(), {x: before[x] - rates[x] * gradients[x] for x in before})

    assert_rates(0, 0.5)
    session.optimizer.groups["first.*"]["lr_scale"] = 0.5
    assert_rates(0.25, 0.5)
    assert session.compilations == 1
    session.optimizer.groups = {"second.*": {"lr": 2, "momentum": 0.9}}
    assert_rates(0.5, 2)


def test_frozen_is_taken_out_of_trainable():
    assert list(trainer(trainable="first.*", frozen="*bias").weights()) == ["first.weight"]


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: benday.load(x, training=True)])
def test_a_stopped_tensor_passes_its_value_and_no_gradient(convert):
    """The output "hidden" is an Identity beside the way to the loss."""
    session = trainer(model=convert(perceptron()), stop_gradient="hidden")
    loss, gradients = by_hand(trainer().weights(), batch())
    assert_close(session.gradients(batch()), {"second.weight": gradients["second.weight"]})
    assert not session.gradients(batch(), ["x"])["x"].any()
    assert session.step(batch()) == pytest.approx(loss, 1e-5)


def test_a_stop_beside_the_loss_is_pointed_out():
    with pytest.warns(UserWarning, match="'logits' in stop_gradient has no effect") as caught:
        trainer(loss="hidden", stop_gradient="logits")
    assert caught[0].filename.endswith("training_models.py")


def test_the_loss_is_fetched_by_name():
    session = trainer()
    loss, _ = by_hand(session.weights(), batch())
    for call in (lambda names: session.run(names, batch()), lambda x: session.step(batch(), x)):
        logits, found, hidden = call(["logits", "loss", "hidden"])
        assert (logits.shape, hidden.shape) == ((12, 3), (12, 8))
        assert found == pytest.approx(loss, 1e-5)
    with pytest.raises(benday.InputError, match="labels"):
        session.run(["loss"], {"x": batch()["x"]})


def test_a_tensor_that_is_named_loss_comes_first():
    builder = benday.Builder(perceptron())
    builder.output("hidden", "loss")
    assert trainer(model=builder.model).step(batch(), ["loss"])[0].shape == (12, 8)


def chain(*exponents, **settings):
    """The gradient of `w` is a product of three powers of 2, which starts with the last."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[2] a, float[2] b, float[2] c) => (float[2] y) <float[2] w = {0, 0}> {
            once = Mul(w, a)
            twice = Mul(once, b)
            y = Mul(twice, c)
        }""")
    feeds = {name: np.full(2, 2.0**n, np.float32) for name, n in zip("abc", exponents)}
    return benday.TrainingSession(model, "y", benday.SGD(2**-120), **settings), feeds


@pytest.mark.parametrize(("scale", "gradient"), [(None, 0), (2**40, 2**-60)])
def test_a_scale_keeps_a_gradient_that_would_underflow(scale, gradient):
    session, feeds = chain(100, -80, -80, loss_scale=scale)
    assert session.gradients(feeds)["w"].tolist() == [gradient] * 2
    session.optimizer.lr = 1
    session.step(feeds)
    assert session.weights()["w"].tolist() == [-gradient] * 2


def test_a_dynamic_scale_falls_until_the_gradient_fits(tmp_path):
    def last_scale():
        session.save_checkpoint(tmp_path / "state")
        return benday.checkpoint_facts(tmp_path / "state")["last_scale"]

    session, feeds = chain(0, 0, 118, loss_scale="auto")
    assert session.gradients(feeds)["w"].tolist() == [2**118] * 2
    session.step(feeds)
    assert (session.steps, session.weights()["w"].tolist(), last_scale()) == (1, [-0.25] * 2, 512)
    session, ones = chain(0, 0, 0)
    session.load_checkpoint(tmp_path / "state")
    for _ in range(1999):
        session.step(ones)
    assert last_scale() == 512
    session.step(ones)
    assert last_scale() == 1024


@pytest.mark.parametrize(("scale", "exponent"), [(1024, 0), ("dynamic", 20)])
def test_an_overflow_that_the_scale_cannot_avoid_is_refused(scale, exponent):
    session, feeds = chain(0, exponent, 118, loss_scale=scale)
    with pytest.raises(benday.InputError, match="gradient of 'w' is not finite"):
        session.step(feeds)
    assert session.steps == 0


@pytest.mark.parametrize(("type", "spacing"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_stochastic_rounding_is_right_on_average(type, spacing):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, type.upper()))

    def weights(steps, **settings):
        builder = benday.Builder(opset=21)
        x, w = builder.input("x", dtype, [1]), builder.weight("weight", np.ones(4000, dtype))
        builder.output(builder.op.Mul(x, w), "y")
        optimizer = benday.SGD(spacing / 4)
        session = trainer(optimizer, builder.model, loss="y", stochastic_rounding=True, **settings)
        for _ in range(steps):
            session.step({"x": np.full(1, -1, dtype)})
        return (session.weights()["weight"].astype(np.float64) - 1) / spacing

    once, often = weights(1), weights(20)
    assert set(once) == {0, 1}
    # Twenty independent draws with odds of a quarter.
    assert (often.mean(), often.var()) == pytest.approx((5, 3.75), rel=0.08)
    assert (weights(1, threads=2) == once).all()
    assert (weights(1, seed=1) != once).any()


def everything(dtype, rate):
    groups = {"second.*": {"lr": benday.Linear(0.1, 9), "amsgrad": True}, "*": {"lr_scale": 0.5}}
    return trainer(
        benday.AdamW(rate, groups=groups),
        perceptron(dtype, dropout=0.2),
        frozen="first.bias",
        accumulate=3,
        accumulate_by="targets",
        loss_scale="dynamic",
        stochastic_rounding=True,
        seed=5,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_checkpoint_carries_every_setting_and_all_state(dtype, tmp_path):
    """The second session knows only which weights are frozen. It stops between two updates."""
    first = everything(dtype, benday.Cosine(0.05, 8, 2))
    first.set_weights({"first.bias": np.arange(8, dtype=dtype) / 8})
    for step in range(8):
        first.step(uneven(step, dtype))
    first.save_checkpoint(tmp_path / "state")
    second = trainer(benday.AdamW(), perceptron(dtype, dropout=0.2), frozen="first.bias")
    second.step(uneven(0, dtype))
    second.load_checkpoint(tmp_path / "state")
    assert second.optimizer == first.optimizer
    for name, session in {"first": first, "second": second}.items():
        for step in range(8, 16):
            session.step(uneven(step, dtype))
        session.save_checkpoint(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_rounding_is_switched_off_when_a_checkpoint_is_loaded(tmp_path):
    first, plain = (trainer(model=perceptron(np.float16), stochastic_rounding=x) for x in (1, 0))
    first.step(batch(dtype=np.float16))
    first.save_checkpoint(tmp_path / "state")
    for session in (first, plain):
        session.load_checkpoint(tmp_path / "state", stochastic_rounding=False, lr=1e-4)
        for _ in range(20):
            session.step(batch(dtype=np.float16))
    assert_same_bits(first.weights(), plain.weights())


def test_a_function_for_the_rate_must_be_given_again(tmp_path):
    def rate(n):
        return 0.1 / (1 + n)

    first, second, other = (everything(np.float32, x) for x in (rate, rate, 0.1))
    for step in range(4):
        first.step(uneven(step))
    first.save_checkpoint(tmp_path / "state")
    with pytest.raises(benday.CheckpointError, match="is a function"):
        other.load_checkpoint(tmp_path / "state")
    assert (other.steps, other.optimizer.lr) == (0, 0.1)
    other.load_checkpoint(tmp_path / "state", lr=rate)
    second.load_checkpoint(tmp_path / "state")
    for session in (first, second, other):
        for step in range(4, 9):
            session.step(uneven(step))
        assert_same_bits(session.weights(), first.weights())


def test_a_checkpoint_with_other_adapters_is_refused(tmp_path):
    trainer(adapters=benday.LoRA("*weight", 2, 4)).save_checkpoint(tmp_path / "state")
    for adapters in (None, benday.LoRA("*weight", 2, 8)):
        with pytest.raises(benday.CheckpointError, match="adapters of rank 2 and alpha 4"):
            trainer(adapters=adapters).load_checkpoint(tmp_path / "state")


@pytest.mark.whole
def test_each_setting_has_its_own_program_on_disk(tmp_path):
    """A session from the same file must not take the step of one with other settings."""
    model, feeds = perceptron(np.float16), [uneven(step, np.float16) for step in range(4)]
    onnx.save(model, tmp_path / "model.onnx")
    for settings in [
        {},
        {"accumulate_by": "targets"},
        {"stochastic_rounding": True},
        {"loss_scale": 8},
        {"stop_gradient": "hidden"},
        {"optimizer": benday.Adam(0.01, groups={"first.*": {"lr_scale": 3}})},
        {"optimizer": benday.Adam(0.01, groups={"second.*": {"lr_scale": 3}})},
    ]:
        pair = [
            trainer(model=x, accumulate=2, **settings) for x in (model, tmp_path / "model.onnx")
        ]
        for session in pair:
            for each in feeds:
                session.step(each)
        assert_same_bits(*(session.weights() for session in pair))


def test_the_file_of_a_loss_function_needs_no_targets(tmp_path):
    def loss(tensors):
        return ops.reduce_mean((tensors["logits"] - tensors["goal"]) ** 2)

    session = trainer(loss=benday.Loss(loss, {"goal": ("float32", ["rows", 3])}))
    feeds = {"x": (x := batch()["x"]), "goal": x[:, :3]}
    history = session.fit(feeds, epochs=20, progress=False)
    session.save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.node == perceptron().graph.node
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"x": x})
    error = np.mean((logits - feeds["goal"]) ** 2)
    assert session.evaluate(feeds)["loss"] == pytest.approx(error, 1e-4)
    assert error < history[0]["loss"] / 2


def test_a_decoder_s_past_positions_and_mask_may_be_left_out():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[b, t] input_ids, int64[b, t] position_ids, float[b, all] attention_mask,
           float[b, p, 1] past_key) => (float y) <float[3, 1] table = {1, 10, 100}> {
            tokens = Gather(table, input_ids)
            places = Gather(table, position_ids)
            new = Mul(tokens, places)
            keys = Concat<axis = 1>(past_key, new)
            y = Einsum<equation = "bt,btc->">(attention_mask, keys)
        }""")
    session, feeds = benday.TrainingSession(model, "y", benday.SGD(0)), {"input_ids": [[2, 1]] * 3}
    assert session.step(feeds) == 3 * (100 * 1 + 10 * 10)
    # After a past, nothing tells where the positions start.
    with pytest.raises(benday.InputError, match="position_ids"):
        session.step({**feeds, "past_key": np.ones((3, 1, 1), np.float32)})


def test_a_hybrid_decoder_s_fixed_state_starts_as_zeros():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[b, t] input_ids, float[b, 2, 1] past_conv) => (float y)
        <float[3, 1] table = {1, 10, 100}> {
            tokens = Gather(table, input_ids)
            window = Concat<axis = 1>(past_conv, tokens)
            y = ReduceMean<keepdims = 0>(window)
        }""")
    session = benday.TrainingSession(model, "y", benday.SGD(0))
    assert session.step({"input_ids": [[2, 1]] * 3}) == (0 + 0 + 100 + 10) / 4


def test_an_encoder_s_positions_must_be_fed():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[b, t] input_ids, int64[b, t] position_ids) => (float[b, t, 2] logits)
            <float[3, 2] table = {1, 2, 3, 4, 5, 6}> { logits = Gather(table, position_ids) }""")
    feeds = {"input_ids": [[2, 1]], "labels": [[0, 1]]}
    tagger, decoder = (
        benday.TrainingSession(
            model, benday.CrossEntropy("logits", "labels", shift=n), benday.SGD()
        )
        for n in (0, 1)
    )
    assert decoder.step(feeds) == pytest.approx(np.log1p(np.exp(-1)))
    with pytest.raises(benday.InputError, match="position_ids"):
        tagger.step(feeds)


@pytest.mark.parametrize("name", ["past_key_values.0.encoder.key", "past_key_cross_0"])
def test_an_encoder_s_keys_are_not_taken_for_an_empty_past(name):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        g (int64[b, t] input_ids, float[b, e, 1] "{name}") => (float y)
        <float[3, 1] table = {{1, 10, 100}}> {{
            tokens = Gather(table, input_ids)
            y = Einsum<equation = "btc,bec->">(tokens, "{name}")
        }}""")
    with pytest.raises(benday.InputError, match=f"{name}.* not fed"):
        benday.TrainingSession(model, "y", benday.SGD(0)).step({"input_ids": [[2, 1]]})

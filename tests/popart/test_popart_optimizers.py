"""The optimisers against their formulas in NumPy, over several steps."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from popart_runs import (
    GRADIENT,
    assert_close,
    builder_of,
    constructed,
    normal,
    on_device,
    prepared,
    step,
)

import popart
from popart import AdamMode, AdaptiveMode, ClipNormSettings, ReductionType, WeightDecayMode

WEIGHTS = {"a": normal(5), "b": normal(5, seed=1) * 3}
SEPARATE = popart.SGDAccumulatorAndMomentum.Separate
L2 = WeightDecayMode.L2Regularization
DEFAULTS = {
    popart.SGD: {"learningRate": 0.1, "dampening": 0, "velocityScaling": 1, "nesterov": 0},
    popart.Adam: {"learningRate": 0.1, "beta1": 0.9, "beta2": 0.999, "maxWeightNorm": 10},
    popart.Adaptive: {"learningRate": 0.01, "alpha": 0.99},
}


def model(dtype=np.float32):
    """The gradient of each weight w is 2 w x x."""
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo(dtype, [5]), "x")
    names = [builder.addInitializedInputTensor(w.astype(dtype), n) for n, w in WEIGHTS.items()]
    products = builder.aiOnnx.concat([builder.aiOnnx.mul([name, x]) for name in names], 0)
    return builder, builder.aiOnnx.reducesumsquare([products], keepdims=0)


@dataclass
class Case:
    kind: type
    values: dict
    form: dict = field(default_factory=dict)
    of_b: dict = field(default_factory=dict)
    clip: tuple = ()
    """The names of a group, or None for all, and its norm."""

    def optimizer(self, constant=True):
        def key(name):
            bare = name in ("lossScaling", "nesterov")
            return name if bare else f"default{name[0].upper()}{name[1:]}"

        groups = {"clip_norm_settings": [ClipNormSettings(*self.clip)]} if self.clip else {}
        values = {key(name): (value, constant) for name, value in self.values.items()}
        optimizer = self.kind(values, **self.form, **groups)
        if self.of_b:
            optimizer.insertSpecific("b", {name: (x, constant) for name, x in self.of_b.items()})
        return optimizer


class Reference:
    """One weight. `measure` gives what clipping acts on, and `update` takes its clipped form."""

    def __init__(self, case, name):
        shared = {"weightDecay": 0, "momentum": 0, "eps": 1e-6, "lossScaling": 1}
        vars(self).update(shared | DEFAULTS[case.kind] | case.values)
        vars(self).update(case.of_b if name == "b" else {})
        self.kind, self.mode = case.kind, case.form.get("mode")
        self.regularizes = case.form.get("weight_decay_mode") == L2
        self.variant = case.form.get("rmsprop_tf_variant", False)
        self.w = WEIGHTS[name].astype(np.float64)
        self.v1, self.v2, self.v3, self.t = float(self.variant), 0, 0, 0

    def measure(self, total, count):
        g = total / count
        if self.kind is not popart.SGD:
            return g + self.regularizes * self.weightDecay * self.w
        if not self.momentum:
            return total * self.lossScaling
        u = g + self.weightDecay * self.w
        self.v1 = self.momentum * self.v1 + (1 - self.dampening) * u
        return u + self.momentum * self.v1 if self.nesterov else self.v1

    def update(self, measured, count):
        decay = (not self.regularizes) * self.weightDecay * self.w
        if self.kind is popart.Adam:
            change = self.learningRate * self.adam(measured, decay)
        elif self.kind is popart.Adaptive:
            change = self.adaptive(measured, decay)
        elif self.momentum:
            change = self.learningRate * measured
        else:
            u = measured / (self.lossScaling * count) + decay
            change = self.learningRate * (1 - self.dampening) * u
        self.w = self.w - change

    def adam(self, g, decay):
        mode, self.t = (self.mode or AdamMode.Adam).name, self.t + 1
        first, second = (1 if "NoBias" in mode else 1 - b**self.t for b in (self.beta1, self.beta2))
        self.v1 = self.beta1 * self.v1 + (1 - self.beta1) * g
        if mode == "AdaMax":
            self.v2 = np.maximum(self.beta2 * self.v2, abs(g))
            return self.v1 / first / (self.v2 + self.eps) + decay
        self.v2 = self.beta2 * self.v2 + (1 - self.beta2) * g * g
        x = self.v1 / first / (np.sqrt(self.v2 / second) + self.eps) + decay
        if "Lamb" in mode and self.maxWeightNorm:
            return x * min(np.linalg.norm(self.w), self.maxWeightNorm) / np.linalg.norm(x)
        return x

    def adaptive(self, g, decay):
        def averaged(old, new):
            return self.alpha * old + (1 - self.alpha) * new

        self.v1 = self.v1 + g * g if self.mode is AdaptiveMode.AdaGrad else averaged(self.v1, g * g)
        square = self.v1
        if self.mode is AdaptiveMode.CenteredRMSProp:
            self.v2 = averaged(self.v2, g)
            square = square - self.v2**2
        x = g / (np.sqrt(square + self.eps) if self.variant else np.sqrt(square) + self.eps)
        if self.mode is AdaptiveMode.AdaDelta:
            x = g * np.sqrt(self.v2 + self.eps) / np.sqrt(self.v1 + self.eps)
            self.v2 = averaged(self.v2, x * x)
        if self.variant and self.momentum:
            self.v3 = self.momentum * self.v3 + self.learningRate * x
            return self.v3 + decay
        self.v3 = self.momentum * self.v3 + x
        return self.learningRate * (self.v3 + decay)


def train(references, batch, clip=(), mean=False):
    rows = batch.reshape(-1, 5).astype(np.float64)
    count = len(rows) if mean else 1
    measured = {
        name: each.measure(2 * each.w * (rows * rows).sum(0), count)
        for name, each in references.items()
    }
    if clip:
        names = clip[0] or list(measured)
        norm = np.linalg.norm([measured[name] for name in names])
        assert norm > clip[1]
        measured |= {name: measured[name] * clip[1] / norm for name in names}
    for name, each in references.items():
        each.update(measured[name], count)


PLAIN = {"learningRate": 0.02, "weightDecay": 0.1, "dampening": 0.2, "lossScaling": 8}
MOMENTUM = PLAIN | {"momentum": 0.7, "velocityScaling": 4}
NESTEROV = MOMENTUM | {"dampening": 0, "nesterov": True}
ADAM = {"weightDecay": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "lossScaling": 8}
ADAPTIVE = {"weightDecay": 0.1, "alpha": 0.8, "momentum": 0.5, "eps": 0.01, "lossScaling": 8}
VARIANT = {"rmsprop_tf_variant": True}

CASES = {
    "SGD defaults": Case(popart.SGD, {}),
    "SGD": Case(popart.SGD, PLAIN, of_b={"learningRate": 0.01, "momentum": 0.5}),
    "SGD clipped": Case(popart.SGD, PLAIN, clip=(["a", "b"], 2.0)),
    "SGD combined": Case(popart.SGD, MOMENTUM),
    "SGD separate": Case(popart.SGD, MOMENTUM, {"accumulatorAndMomentum": SEPARATE}),
    "SGD velocity clipped": Case(popart.SGD, MOMENTUM, clip=(["b"], 0.2)),
    "SGD Nesterov": Case(popart.SGD, NESTEROV),
    "SGD Nesterov separate": Case(popart.SGD, NESTEROV, {"accumulatorAndMomentum": SEPARATE}),
    "Adam defaults": Case(popart.Adam, {}),
    **{
        mode.name: Case(popart.Adam, ADAM | {"maxWeightNorm": 4}, {"mode": mode})
        for mode in AdamMode
    },
    "Lamb unscaled": Case(popart.Adam, ADAM, {"mode": AdamMode.Lamb}, {"maxWeightNorm": 0}),
    "Adam L2 clipped": Case(popart.Adam, ADAM, {"weight_decay_mode": L2}, clip=(None, 0.1)),
    "Adam scaled state": Case(popart.Adam, ADAM, {"scaled_optimizer_state": True}),
    "Adaptive defaults": Case(popart.Adaptive, {}),
    **{mode.name: Case(popart.Adaptive, ADAPTIVE, {"mode": mode}) for mode in AdaptiveMode},
    "RMSProp L2": Case(popart.Adaptive, ADAPTIVE, {"weight_decay_mode": L2}),
    "RMSProp of TensorFlow": Case(popart.Adaptive, ADAPTIVE, VARIANT, {"momentum": 0}),
    "CenteredRMSProp of TensorFlow": Case(
        popart.Adaptive, ADAPTIVE, VARIANT | {"mode": AdaptiveMode.CenteredRMSProp}
    ),
}


def check(case, accumulation, replicas, mean=False, constant=True, **options):
    builder, loss = model()
    session = prepared(
        builder,
        [loss],
        loss,
        case.optimizer(constant),
        batches=2,
        accumulation=accumulation,
        replicas=replicas,
        accumulationAndReplicationReductionType=ReductionType.Mean if mean else ReductionType.Sum,
        **options,
    )
    references = {name: Reference(case, name) for name in WEIGHTS}
    for seed in range(2):
        data = normal(2, accumulation, replicas, 5, seed=seed) / 2
        step(session, {"x": data})
        for batch in data:
            train(references, batch, case.clip, mean)
        for name, reference in references.items():
            assert_close(on_device(session, name), reference.w)
    return session, references


@pytest.mark.parametrize("name", CASES)
def test_one_micro_batch(name):
    check(CASES[name], 1, 1)


@pytest.mark.parametrize("name", CASES)
def test_accumulation_replicas_and_variable_settings(name):
    check(CASES[name], 3, 2, constant=name == "RMSProp of TensorFlow")


@pytest.mark.parametrize("name", ["SGD", "SGD Nesterov", "Adam L2 clipped"])
@pytest.mark.parametrize(
    ("accumulation", "replicas", "strategy"), [(3, 1, "Post"), (1, 2, "Post"), (3, 2, "Running")]
)
def test_the_mean_of_gradients(name, accumulation, replicas, strategy):
    how = {
        "meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy[strategy]
    }
    check(CASES[name], accumulation, replicas, mean=True, **how)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SGD combined", lambda a: {"Accl___a": 4 * (0.7 * a.v1 + 0.8 * 0.1 * a.w)}),
        ("SGD separate", lambda a: {"Accl1___a": 4 * a.v1, "Accum___a": np.zeros(5)}),
        ("Adam", lambda a: {"Accl1___a": a.v1, "Accl2___a": a.v2, "Step___a": 4}),
        ("Adam scaled state", lambda a: {"Accl1___a": 8 * a.v1, "Accl2___a": 64 * a.v2}),
        ("AdaDelta", lambda a: {"Accl1___a": a.v1, "Accl2___a": a.v2, "Accl3___a": a.v3}),
    ],
)
def test_the_stored_state(name, expected):
    session, references = check(CASES[name], 2, 1)
    for state, value in expected(references["a"]).items():
        assert_close(on_device(session, state), value)


def test_the_types_of_the_state():
    builder, loss = model(np.float16)
    optimizer = popart.Adam({}, AdamMode.AdamNoBias, accl1_type=popart.DataType.FLOAT16)
    session = constructed(builder, [loss], loss, optimizer, accumulation=2)
    types = [session.getInfo(f"{state}___a").data_type() for state in ("Accum", "Accl1", "Accl2")]
    assert types == ["FLOAT16", "FLOAT16", "FLOAT"]
    assert not session.hasInfo("Step___a")


def test_gradient_anchors_are_times_the_loss_scale():
    builder, loss = model()
    session = prepared(builder, [GRADIENT + "a"], loss, popart.ConstSGD(0.1, 0.5, 16))
    gradient = 2 * WEIGHTS["a"]
    assert_close(step(session, {"x": np.ones(5, np.float32)})[GRADIENT + "a"], 16 * gradient)
    assert_close(on_device(session, "a"), WEIGHTS["a"] - 0.1 * (gradient + 0.5 * WEIGHTS["a"]))


def test_a_new_optimizer_keeps_the_state():
    before = Case(popart.Adam, ADAM | {"learningRate": 0.1}, of_b={"beta1": 0.5})
    changes = {"learningRate": 0.03, "lossScaling": 2, "beta2": 0.7}
    after = Case(popart.Adam, before.values | changes, of_b={"beta1": 0.6})
    session, references = check(before, 1, 1, constant=False)
    session.updateOptimizerFromHost(after.optimizer(constant=False))
    for name, reference in references.items():
        vars(reference).update(changes | (after.of_b if name == "b" else {}))
    step(session, {"x": normal(2, 5)})
    for batch in normal(2, 5):
        train(references, batch)
    for name, reference in references.items():
        assert_close(on_device(session, name), reference.w)


def test_a_new_momentum_reaches_the_combined_velocity_one_step_late():
    before = Case(popart.SGD, {"learningRate": 0.02, "momentum": 0.9})
    session, references = check(before, 1, 1, constant=False)
    after = Case(popart.SGD, before.values | {"momentum": 0.1})
    session.updateOptimizerFromHost(after.optimizer(constant=False))
    step(session, {"x": normal(2, 5)})
    for batch in normal(2, 5):
        train(references, batch)
        references["a"].momentum = 0.1
    assert_close(on_device(session, "a"), references["a"].w)


def test_only_values_that_are_not_constant_can_be_replaced():
    values = {"defaultLearningRate": (0.1, False), "defaultBeta1": (0.5, True)}
    builder, loss = model()
    session = constructed(builder, [loss], loss, popart.Adam(values))
    specific = popart.Adam(values)
    specific.insertSpecific("a", {})
    for other in [
        popart.SGD({"defaultLearningRate": (0.1, False)}),
        popart.Adam(values, AdamMode.Lamb),
        popart.Adam(values, weight_decay_mode=L2),
        popart.Adam(values, clip_norm_settings=[ClipNormSettings.clipAllWeights(1)]),
        popart.Adam(values | {"defaultBeta1": (0.6, True)}),
        popart.Adam(values | {"defaultBeta1": (0.5, False)}),
        specific,
    ]:
        with pytest.raises(popart.popart_exception, match="cannot replace"):
            session.updateOptimizerFromHost(other)


def insert_twice():
    optimizer = popart.SGD({})
    for _ in range(2):
        optimizer.insertSpecific("a", {"momentum": (0.5, True)})


@pytest.mark.parametrize(
    "make",
    [
        lambda: popart.SGD({"learningRate": (0.1, True)}),
        lambda: popart.SGD({"defaultLearningRate": 0.1}),
        lambda: popart.SGD({"defaultLearningRate": [0.1, True]}),
        lambda: popart.SGD({"defaultLearningRate": (None, True)}),
        lambda: popart.SGD({"defaultMomentum": (-0.1, True)}),
        lambda: popart.SGD({"defaultVelocityScaling": (0, False)}),
        lambda: popart.SGD({"nesterov": (True, True), "defaultDampening": (0.1, True)}),
        lambda: popart.ConstSGD(0),
        lambda: popart.ConstSGD(0.1, loss_scaling=0),
        lambda: popart.Adam({"defaultEps": (0, True)}),
        lambda: popart.Adam({"defaultBeta1": (1, True)}),
        lambda: popart.Adam({}).insertSpecific("a", {"beta2": (1, False)}),
        lambda: popart.Adam({}).insertSpecific("a", {"lossScaling": (2, True)}),
        lambda: popart.Adaptive({}, AdaptiveMode.AdaGrad, rmsprop_tf_variant=True),
        lambda: popart.SGD(
            {}, [ClipNormSettings.clipAllWeights(1), ClipNormSettings.clipWeights(["a"], 1)]
        ),
        insert_twice,
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(popart.popart_exception):
        make()


def test_stochastic_rounding_keeps_steps_too_small_for_float16():
    builder = popart.Builder()
    weight = builder.addInitializedInputTensor(np.full(4000, 1.5, np.float16))
    loss = builder.aiGraphcore.identityloss([weight], ReductionType.Sum)
    means = []
    for enabled in (False, True):
        optimizer = popart.ConstSGD(2.0**-13)
        session = prepared(builder, [], loss, optimizer, 8, enableStochasticRounding=enabled)
        session.setRandomSeed(0)
        step(session, {})
        means.append(on_device(session, weight).mean(dtype=np.float64))
    assert means == [1.5, pytest.approx(1.5 - 2.0**-10, abs=2.0**-14)]


def test_automatic_loss_scaling_grows_until_gradients_reach_the_edge():
    builder, loss = model(np.float16)
    settings = popart.AutomaticLossScalingSettings(enabled=True, toTrackTensors=["b"])
    optimizer = popart.SGD({"defaultLearningRate": (0, False), "lossScaling": (64, False)})
    session = prepared(
        builder, [GRADIENT + "b"], loss, optimizer, 10, automaticLossScalingSettings=settings
    )
    gradients = step(session, {"x": np.ones((10, 5), np.float16)})[GRADIENT + "b"]
    peak, scale = 2 * abs(WEIGHTS["b"]).max(), 64
    for gradient in gradients:
        assert abs(gradient).max() == pytest.approx(peak * scale, rel=2e-3)
        scale *= 2 if peak * scale < 0.125 * 65504 else 0.5
    assert scale < 64 * 2**10


def scaled_by_input(dtype, weight):
    """The loss is the sum of tanh(w * x)."""
    builder = builder_of(11)
    x = builder.addInputTensor(popart.TensorInfo(np.ones(2, dtype)), "x")
    w = builder.addInitializedInputTensor(np.array(weight, dtype), "w")
    y = builder.aiOnnx.tanh([builder.aiOnnx.mul([w, x])])
    return builder, builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum)


def test_a_gradient_that_is_not_finite_is_refused_and_changes_nothing():
    builder, loss = scaled_by_input(np.float32, [1, 1])
    session = prepared(builder, [loss], loss, popart.Adam())
    with pytest.raises(popart.popart_exception, match="gradient is not finite"):
        step(session, {"x": np.float32([np.inf, 1])})
    assert on_device(session, "w").tolist() == [1, 1]
    step(session, {"x": np.float32([1, 1])})
    assert (on_device(session, "w") < 1).all()


def test_automatic_loss_scaling_drops_gradients_that_overflow_and_steps_back():
    builder, loss = scaled_by_input(np.float16, [0, 0])
    settings = popart.AutomaticLossScalingSettings(enabled=True, toTrackTensors=["w"])
    optimizer = popart.SGD({"defaultLearningRate": (2**-10, False), "lossScaling": (1024, False)})
    session = prepared(builder, [loss], loss, optimizer, automaticLossScalingSettings=settings)
    for expected in ([0, 0], [-100 / 1024, -1 / 1024]):
        step(session, {"x": np.float16([100, 1])})
        assert on_device(session, "w").tolist() == expected


def test_an_infinite_weight_has_no_decay():
    builder, loss = scaled_by_input(np.float32, [-np.inf, 0])
    optimizer = popart.SGD({"defaultLearningRate": (1, True), "defaultWeightDecay": (0, False)})
    session = prepared(builder, [loss], loss, optimizer)
    step(session, {"x": np.float32([1, 1])})
    assert on_device(session, "w").tolist() == [-np.inf, -1]


def test_scalars_that_may_change_are_anchors_and_follow_the_optimizer():
    def optimizer(rate, decay, scale, constant=False):
        values = {"learningRate": rate, "weightDecay": decay, "lossScaling": scale}
        return Case(popart.SGD, values).optimizer(constant)

    prefixes = [
        popart.reservedLossScalingPrefix(),
        popart.reservedDefaultScaledLearningRate0Prefix(),
        popart.reservedDefaultWeightDecayScaleFactor0Prefix(),
    ]
    stems = ["scaledLearningRate0", "weightDecayScaleFactor0"]
    assert prefixes == ["lossScaling_", *(stem + "___default___" for stem in stems)]
    (builder, loss), names = model(), [prefix + "FLOAT" for prefix in prefixes]
    session = prepared(builder, names, loss, optimizer(0.1, 0.2, 3))
    for rate, decay, scale in np.float32([(0.1, 0.2, 3), (0.01, 0.5, 7)]):
        session.updateOptimizerFromHost(optimizer(rate, decay, scale))
        anchors = step(session, {"x": normal(5)})
        for name, expected in zip(names, [scale, rate / scale, 1 - rate * decay]):
            np.testing.assert_array_equal(anchors[name], expected, strict=True)
    with pytest.raises(popart.popart_exception, match="'lossScaling_FLOAT' is not a tensor"):
        prepared(builder, names, loss, optimizer(0.1, 0.2, 3, constant=True))

"""Subgraphs, and what patterns, preferences and recomputation do to the serialised IR."""

import numpy as np
import pytest
from popart_runs import (
    GRADIENT,
    assert_close,
    builder_of,
    constructed,
    graphs_of,
    inputs_like,
    normal,
    on_device,
    only_patterns,
    op_types,
    prepared,
    run,
    step,
    total,
)

import popart
from popart import RecomputationType

X, Y = normal(3), normal(3, seed=1)
ZERO_COPY = {"aliasZeroCopy": True, "explicitRecomputation": True}


def chain(ops, source, target):
    """The in-place views from `source` to `target` among serialised ops, or None."""
    makers, types = {op["outputs"][0]["name"]: op for op in ops}, []
    while target != source:
        op = makers.get(target, {"type": ""})
        if op["type"] not in ("IdentityInplace", "ReshapeInplace", "TransposeInplace"):
            return None
        types.insert(0, op["type"].removesuffix("Inplace"))
        target = op["inputs"][0]["name"]
    return types


@pytest.mark.parametrize("trains", [False, True])
def test_view_chains_in_one_graph(trains):
    builder, values = builder_of(9), abs(normal(2, 5, 3, 4))
    (x,), op = inputs_like(builder, values), builder.aiOnnx
    t0 = op.identity([op.transpose([builder.reshape_const(op, [op.identity([x])], [10, 12])])])
    t1 = op.transpose([op.identity([builder.reshape_const(op, [op.sqrt([x])], [10, 12])])])
    loss = builder.aiGraphcore.l1loss([op.add([t0, t1])], 0.1) if trains else None
    patterns = only_patterns("InPlace", "PostNRepl")
    session = prepared(builder, [t0, t1], loss, popart.ConstSGD(0.01), patterns=patterns)
    anchors, ops = step(session, {x: values}), graphs_of(session)["maingraph"]
    assert_close(anchors[t0], values.reshape(10, 12).T)
    assert_close(anchors[t1], np.sqrt(values).reshape(10, 12).T)
    assert chain(ops, x, t0) == ["Reshape", "Transpose", "Identity"]
    assert chain(ops, x, t1) is None
    assert "Sqrt" in op_types(session)


def test_view_chains_in_a_called_graph():
    builder, values = builder_of(9), normal(2, 4)
    (x,), body = inputs_like(builder, values), builder.createSubgraphBuilder()
    body.setGraphName("body")
    inner, op = body.addInputTensor(popart.TensorInfo(values)), body.aiOnnxOpset9
    row = body.reshape_const(op, [op.transpose([inner])], [1, 8])
    body.reshape_const(op, [inner], [8])
    results = [op.identity([op.transpose([row])]), op.cos([op.transpose([row])])]
    for result in results:
        body.addOutputTensor(result)
    outputs = builder.aiGraphcore.call([x], 2, body)
    session = prepared(builder, outputs, patterns=only_patterns("InPlace"))
    anchors, graphs = step(session, {x: values}), graphs_of(session)
    assert_close(anchors[outputs[0]], values.T.reshape(8, 1))
    assert_close(anchors[outputs[1]], np.cos(values.T.reshape(8, 1)))
    assert list(graphs) == ["maingraph", "body"]
    assert [chain(graphs["maingraph"], x, output) for output in outputs] == [None, None]
    chains = [chain(graphs["body"], inner, result) for result in results]
    assert chains == [["Transpose", "Reshape", "Transpose", "Identity"], None]


def test_the_bias_of_a_convolution_is_added_in_place():
    builder = builder_of(9)
    shapes = (1, 1, 8, 8), (2, 1, 2, 2), (2,)
    counted = [np.arange(1, np.prod(shape) + 1, dtype="f").reshape(shape) for shape in shapes]
    feeds = inputs_like(builder, *counted)
    y = builder.aiOnnx.identity([builder.aiOnnx.conv(list(feeds), strides=[2, 2], pads=[0] * 4)])
    sums = np.einsum("yixj,oij->oyx", counted[0].reshape(4, 2, 4, 2), counted[1][:, 0])
    results = []
    for inplace in (False, True):
        session = prepared(
            builder, [y], patterns=popart.Patterns().enablePattern("InPlace", inplace)
        )
        assert_close(step(session, feeds)[y], [sums + counted[2][:, None, None]], 0, 0)
        assert step(session, feeds)[y][0, :, 0, 0].tolist() == [73, 162]
        found = [name for name in op_types(session) if name.startswith("AddBias")]
        assert found == ["AddBiasInplace" if inplace else "AddBias"]
        results.append(step(session, {name: normal(*x.shape) for name, x in feeds.items()})[y])
    assert results[0].tobytes() == results[1].tobytes()


def test_the_form_of_the_json():
    builder = popart.Builder()
    builder.setGraphName("mine")
    y = builder.aiOnnx.add(list(inputs_like(builder, normal(2, 4), normal(4))), "sum")
    assert graphs_of(constructed(builder, [y])) == {
        "mine": [
            {
                "type": "Add",
                "name": "sum",
                "inputs": [
                    {"name": "input", "shape": "[2 4]", "type": "FLOAT", "index": "0"},
                    {"name": "input/1", "shape": "[4]", "type": "FLOAT", "index": "1"},
                ],
                "outputs": [{"name": "Add:0", "index": "0"}],
                "attributes": {"recompute": "NO", "scope": ""},
            }
        ]
    }


@pytest.mark.parametrize(
    ("annotate", "expected"),
    [
        (lambda builder, y: builder.setInplacePreferences(y, {"ReluInplace": 100}), "ReluInplace"),
        (lambda builder, y: builder.setInplacePreferences(y, {"ReluInplace": -1}), "Relu"),
        (lambda builder, y: builder.excludePatterns(y, ["InPlace"]), "Relu"),
    ],
)
def test_a_node_can_stay_out_of_place(annotate, expected):
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, normal(3, 3))
    y = builder.aiOnnx.relu([builder.aiOnnx.matmul([x, x])])
    annotate(builder, y)
    z = builder.aiOnnx.matmul([y, x])
    session = prepared(builder, [z])
    assert op_types(session) == ["MatMul", expected, "MatMul"]
    assert_close(step(session, feeds)[z], (feeds[x] @ feeds[x]).clip(0) @ feeds[x])


def test_patterns_remove_identities():
    builder = popart.Builder()
    y = builder.aiOnnx.exp([builder.aiOnnx.identity(list(inputs_like(builder, X)))])
    assert op_types(constructed(builder, [y], patterns=only_patterns())) == ["Identity", "Exp"]
    assert op_types(constructed(builder, [y], patterns=only_patterns("PostNRepl"))) == ["Exp"]


def layers(marked=False):
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, normal(4, 4))
    ones = builder.aiOnnx.constant(np.ones(4, np.float32))
    for seed in range(3):
        weight = builder.addInitializedInputTensor(normal(4, 4, seed=seed))
        product = builder.aiOnnx.matmul([x, weight])
        normalized = builder.aiGraphcore.groupnormalization([product, ones, ones], 1)[0]
        x = builder.aiOnnx.tanh(builder.aiOnnx.dropout([normalized], 1, 0.25))
        if marked:
            builder.recomputeOutputInBackwardPass(x)
    return builder, feeds, builder.aiGraphcore.l1loss([x], 1)


@pytest.mark.parametrize(
    ("mode", "repeated"),
    [("NoRecompute", "Tanh"), ("Standard", "Tanh"), ("NormOnly", "Sqrt"), ("RecomputeAll", "Tanh")],
)
def test_recomputation_repeats_ops_and_changes_no_weight(mode, repeated):
    counts, weights = [], []
    for recomputes in (False, True):
        builder, feeds, loss = layers(marked=recomputes and mode == "NoRecompute")
        chosen = RecomputationType[mode if recomputes else "NoRecompute"]
        session = prepared(builder, [loss], loss, autoRecomputation=chosen)
        session.setRandomSeed(3)
        step(session, feeds)
        counts.append(sum(name.startswith(repeated) for name in op_types(session)))
        weights.append(on_device(session, "init_input"))
    assert counts[0] == 3 < counts[1]
    assert_close(*weights)


def test_marks_and_a_mode_of_recomputation_exclude_each_other():
    builder, _, loss = layers(marked=True)
    with pytest.raises(popart.popart_exception, match="Recompute"):
        constructed(builder, [loss], loss, autoRecomputation=RecomputationType.Standard)


@pytest.mark.parametrize("options", [{}, ZERO_COPY, {"replicas": 2}], ids=str)
def test_nested_calls_capture_and_train_a_weight(options):
    builder, replicas = popart.Builder(), options.get("replicas", 1)
    x, weight = builder.addInputTensor("FLOAT", [3]), builder.addInitializedInputTensor(Y)
    outer = builder.createSubgraphBuilder()
    inner = outer.createSubgraphBuilder()
    inner.addOutputTensor(inner.aiOnnx.mul([inner.addUntypedInputTensor(), weight]))
    assert outer.addInputTensorFromParentGraph(x) is None
    outer.addOutputTensor(*outer.aiGraphcore.call([x], 1, inner))
    (y,) = builder.aiGraphcore.call(builder.aiGraphcore.call([x], 1, outer), 1, outer)
    assert builder.getTensorShape(y) == [3]
    session = prepared(builder, [y, GRADIENT + x], total(builder, y), **options)
    rows = np.tile(X, (replicas, 1)).squeeze()
    anchors = step(session, {x: rows})
    assert_close(anchors[y], rows * Y * Y)
    assert_close(anchors[GRADIENT + x], np.broadcast_to(Y * Y, rows.shape))
    assert_close(on_device(session, weight), Y - 0.1 * replicas * 2 * X * Y)


def test_alias_zero_copy_saves_the_copies_of_a_call():
    builder = popart.Builder()
    (x,), body = inputs_like(builder, normal(64, 64)), builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.matmul([body.addUntypedInputTensor()] * 2))
    outputs = builder.aiGraphcore.call([x], 1, body)
    reports = [prepared(builder, outputs, **each).getSummaryReport() for each in ({}, ZERO_COPY)]
    copying, sharing = (int(report.split()[0]) for report in reports)
    assert sharing < copying


def test_if_and_its_gradient():
    builder = popart.Builder()
    flag, x, y = inputs_like(builder, np.array(True), X, Y)
    otherwise, then = builder.createSubgraphBuilder(), builder.createSubgraphBuilder()
    otherwise.addOutputTensor(otherwise.aiOnnx.mul([x, y]))
    then.addInputTensorFromParentGraph(x)
    then.addOutputTensor(x)
    (z,) = builder.aiOnnx.logical_if([flag], 1, otherwise, then)
    assert builder.getTensorShape(z) == [3]
    feeds = {flag: np.array([True, False]), x: np.stack([X, X]), y: np.stack([Y, Y])}
    anchors = run(builder, feeds, [z, GRADIENT + y], total(builder, z), batches=2)
    assert_close(anchors[z], [X, X * Y])
    assert_close(anchors[GRADIENT + y], [0 * X, X])


@pytest.mark.parametrize("trips", [2, 4])
@pytest.mark.parametrize("options", [{}, ZERO_COPY], ids=str)
def test_a_loop_stacks_zeros_after_it_stops(trips, options):
    builder = popart.Builder()
    x, y = feeds = inputs_like(builder, X, Y)
    body = builder.createSubgraphBuilder()
    trip = body.addInputTensor("INT64", [])
    body.addInputTensor("BOOL", [])
    added = body.aiOnnx.add([body.addUntypedInputTensor(x), y])
    going = body.aiOnnx.less([trip, body.aiOnnx.constant(np.int32(trips - 1))])
    for output in (going, added, added):
        body.addOutputTensor(output)
    limits = [builder.aiOnnx.constant(np.array(each)) for each in (4, True)]
    last, stacked = builder.aiOnnx.loop([*limits, x], 2, body)
    anchors = run(builder, feeds, [last, stacked, GRADIENT + y], total(builder, last), **options)
    assert_close(anchors[last], X + trips * Y)
    assert_close(anchors[stacked], [(X + n * Y) * (n <= trips) for n in range(1, 5)])
    assert_close(anchors[GRADIENT + y], [trips] * 3)


def test_a_loop_input_without_an_output_is_the_same_in_every_trip():
    builder = popart.Builder()
    x, y = feeds = inputs_like(builder, X, Y)
    body = builder.createSubgraphBuilder()
    _, going, carried, invariant = (body.addUntypedInputTensor() for _ in range(4))
    body.addOutputTensor(going)
    body.addOutputTensor(body.aiOnnx.add([carried, invariant]))
    limits = [builder.aiOnnx.constant(np.array(each)) for each in (3, True)]
    (last,) = builder.aiOnnx.loop([*limits, x, y], 1, body)
    assert_close(run(builder, feeds, [last])[last], X + 3 * Y)


@pytest.mark.parametrize("scans", [False, True])
def test_a_carried_int64_may_meet_an_int32(scans):
    builder = popart.Builder()
    count, step_size, rows = feeds = inputs_like(builder, np.int64(5), np.int32(2), X)
    body = builder.createSubgraphBuilder()
    inputs = [body.addUntypedInputTensor() for _ in range(2 if scans else 3)]
    if not scans:
        body.addOutputTensor(inputs[1])
    body.addOutputTensor(body.aiOnnx.add([inputs[0 if scans else 2], step_size]))
    limits = [builder.aiOnnx.constant(np.array(each)) for each in (3, True)]
    if scans:
        (last,) = builder.aiOnnx.scan([count, rows], 1, body, 1)
    else:
        (last,) = builder.aiOnnx.loop([*limits, count], 1, body)
    assert run(builder, feeds, [last])[last] == 11


def test_scan():
    builder = popart.Builder()
    first, rows = feeds = inputs_like(builder, X, normal(4, 3))
    body = builder.createSubgraphBuilder()
    added = body.aiOnnx.add([body.addUntypedInputTensor() for _ in range(2)])
    for _ in range(2):
        body.addOutputTensor(added)
    _, running = builder.aiOnnx.scan([first, rows], 2, body, 1)
    assert_close(run(builder, feeds, [running])[running], (X + feeds[rows].cumsum(0)).ravel())

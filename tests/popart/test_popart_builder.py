"""`popart.Builder`: ids, opsets, signatures, annotations and the model that it writes."""

import inspect
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from popart_runs import assert_close, builder_of, constructed, inputs_like, normal, run

import popart
import popart_core
from popart import DataType, TensorInfo

refused = pytest.raises(popart.popart_exception)


def model_of(builder):
    return onnx.load_from_string(builder.getModelProto())


def attributes_of_last(builder):
    return {
        x.name: helper.get_attribute_value(x) for x in model_of(builder).graph.node[-1].attribute
    }


def with_input(*shape, opset=10):
    builder = builder_of(opset)
    return builder, builder.addInputTensor("FLOAT", list(shape))


def test_popart_core_has_the_same_names():
    assert len(popart.__all__) > 50
    assert all(getattr(popart_core, name) is getattr(popart, name) for name in popart.__all__)


def test_tensor_info():
    info = TensorInfo("FLOAT16", [2, 3])
    assert (info.shape(), info.rank(), info.nelms(), info.nbytes()) == ([2, 3], 2, 6, 12)
    assert (info.dim(1), info.data_type(), info.data_type_lcase()) == (3, "FLOAT16", "float16")
    assert info == TensorInfo(np.float16, (2, 3)) == TensorInfo(DataType.FLOAT16, [2, 3])
    assert info == TensorInfo(np.zeros((2, 3), np.float16)) != TensorInfo("FLOAT", [2, 3])
    assert [int(info.dataType()), int(DataType.INT32), int(DataType.UNDEFINED)] == [12, 6, 18]
    with refused:
        TensorInfo("REAL", [])


def test_ids():
    builder = popart.Builder()
    info = TensorInfo("FLOAT", [2])
    made = [
        builder.addInputTensor(info),
        builder.addInputTensor("FLOAT", [2], popart.InputSettings()),
    ]
    made.append(builder.addInputTensor(info, popart.InputSettings(), "x"))
    made.append(builder.addInitializedInputTensor(normal(2)))
    made.append(builder.addInitializedInputTensor(normal(2), popart.VariableSettings(), "x"))
    made.append(builder.aiOnnx.add(made[:2], "ignored"))
    child = builder.createSubgraphBuilder()
    with builder.nameScope("a"), builder.nameScope("b"):
        assert builder.getNameScope("c") == "a/b/c"
        made += [builder.aiOnnx.add(made[:2]), child.aiOnnx.add(made[:2])]
    made += [builder.aiOnnx.add(made[:2]), *builder.aiOnnx.split(["x"], 2)]
    assert " ".join(made) == (
        "input input/1 x init_input x/1 Add:0 a/b/Add:0 Add:0/1 Add:0/2 Split:0 Split:1"
    )
    assert model_of(builder).graph.node[0].name == "ignored"
    assert builder.getInputTensorIds() == made[:5]
    assert [builder.isInitializer(name) for name in made[:5]] == [False] * 3 + [True] * 2


def test_every_builder_advances_the_graph_number():
    first = popart.Builder()
    first.createSubgraphBuilder()
    names = [model_of(each).graph.name for each in (first, popart.Builder())]
    before, after = (int(re.fullmatch(r"BuilderGraph_(\d+)", name)[1]) for name in names)
    assert after == before + 2


def test_the_first_use_fixes_the_opset():
    builder = popart.Builder()
    x = builder.aiOnnxOpset9.relu([builder.addInputTensor("FLOAT", [1])])
    assert builder.aiOnnx.version == 9
    with pytest.raises(RuntimeError):
        builder.aiOnnxOpset10.relu([x])
    assert [(each.domain, each.version) for each in model_of(builder).opset_import] == [("", 9)]
    assert builder.aiGraphcoreOpset1 == builder.aiGraphcore
    builder.aiGraphcore.nop([x])
    assert model_of(builder).opset_import[-1].domain == "ai.graphcore"
    assert popart.Builder().aiOnnx.version == popart.defaultAiOnnxOpset == 10
    for opsets in ({"ai.onnx": 9}, {"ai.onnx": 12, "ai.graphcore": 1}):
        with refused:
            popart.Builder(opsets=opsets)


@pytest.mark.parametrize(
    ("opset", "name", "expected"),
    [
        (10, "conv", "args, dilations=[], group=1, kernel_shape=[], pads=[], strides=[]"),
        (
            10,
            "maxpool",
            "args, num_outputs, kernel_shape, ceil_mode=0, dilations=[], pads=[], "
            "storage_order=0, strides=[]",
        ),
        (10, "split", "args, num_outputs, axis=0, split=[]"),
        (10, "reducesum", "args, axes=None, keepdims=1"),
        (10, "constant", "value"),
        (10, "upsample", "args, mode='nearest'"),
        (11, "constant", "value, is_value_sparse=False"),
        (9, "slice", "args, ends, starts, axes=[]"),
        (6, "add", "args, axis=None, broadcast=0"),
    ],
)
def test_signatures(opset, name, expected):
    function = getattr(builder_of(opset).aiOnnx, name)
    assert str(inspect.signature(function)) == f"({expected}, debugContext='')"


@pytest.mark.parametrize("opset", range(6, 12))
def test_every_operator_of_an_opset_has_a_method(opset):
    operators = builder_of(opset).aiOnnx
    schemas = onnx.defs.get_all_schemas_with_history()
    expected = {x.name.lower() for x in schemas if not x.domain and x.since_version <= opset}
    assert {name.removeprefix("logical_") for name in dir(operators)} == expected
    for name in dir(operators):
        assert "auto_pad" not in inspect.signature(getattr(operators, name)).parameters


def test_if_ends_with_a_name():
    signature = inspect.signature(popart.Builder().aiOnnx.logical_if)
    assert str(signature) == "(args, num_outputs, else_branch, then_branch, name='')"


def test_which_attributes_are_written():
    builder, x = with_input(1, 1, 4)
    onnx_ops, graphcore = builder.aiOnnx, builder.aiGraphcore
    for add, expected in [
        (lambda: onnx_ops.conv([x, x]), {"group": 1}),
        (lambda: onnx_ops.elu([x], 1.0), {}),
        (lambda: onnx_ops.elu([x], 2), {"alpha": 2.0}),
        (lambda: onnx_ops.reducemax([x]), {"keepdims": 1}),
        (lambda: onnx_ops.reducemax([x], []), {"axes": [], "keepdims": 1}),
        (lambda: onnx_ops.cast([x], "INT32"), {"to": onnx.TensorProto.INT32}),
        (lambda: graphcore.l1loss([x], 2), {"lambda": 2.0, "reduction": b"Mean"}),
        (
            lambda: graphcore.init([2], DataType.INT32, popart.InitType.Zero),
            {"shape": [2], "data_type": 6, "tensor_type": 0, "init_type": 1, "batch_axis": -1},
        ),
    ]:
        add()
        assert attributes_of_last(builder) == expected


def test_shapes_and_types_are_inferred():
    builder, x = with_input(2, 6)
    y = builder.reshape_const(builder.aiOnnx, [builder.aiGraphcore.gelu([x])], [3, -1])
    z = builder.aiOnnx.cast([y], "FLOAT16")
    assert (builder.getTensorShape(z), builder.getTensorDtypeString(z)) == ([3, 4], "float16")
    assert builder.getTensorDataType(z) is DataType.FLOAT16
    (unknown,) = builder.customOp("Mine", 1, "my.domain", [x], {"size": 3})
    assert builder.getTensorShape(unknown) == []
    with pytest.raises(popart.popart_exception, match="Mine"):
        constructed(builder, [unknown])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda builder, x: builder.aiOnnx.relu(["absent"]),
        lambda builder, x: builder.aiOnnx.add([x]),
        lambda builder, x: builder.aiOnnx.dropout([x], 3),
        lambda builder, x: builder.aiOnnx.conv([x, x], strides=[1, 1]),
        lambda builder, x: builder.aiOnnx.averagepool([x], [2], pads=[1]),
        lambda builder, x: builder.aiOnnx.maxpool([x], 1, [9]),
        lambda builder, x: builder.aiOnnx.pad([x], [1, 1]),
        lambda builder, x: builder.getTensorShape("absent"),
        lambda builder, x: builder.getTensorDtypeString("absent"),
        lambda builder, x: builder.addInitializedInputTensor(np.zeros(2)),
        lambda builder, x: builder.addUntypedInputTensor(),
        lambda builder, x: builder.addInputTensorFromParentGraph(x),
        lambda builder, x: builder.createSubgraphBuilder().addInputTensorFromParentGraph("absent"),
        lambda builder, x: builder.aiGraphcore.call([x], 1, builder.createSubgraphBuilder()),
        lambda builder, x: builder.getVirtualGraph(),
        lambda builder, x: popart.Builder(b"no model"),
        lambda builder, x: popart.Builder("absent.onnx"),
    ],
)
def test_mistakes(mistake):
    builder, x = with_input(1, 1, 4)
    with refused:
        mistake(builder, x)


def test_a_saved_model_is_valid_and_can_be_extended(tmp_path):
    builder, x = with_input(2)
    weight = normal(2)
    y = builder.aiOnnx.add([x, builder.addInitializedInputTensor(weight)])
    builder.addOutputTensor(y)
    expected, weight[:] = 2 * weight, 0
    builder.saveModelProto(str(tmp_path / "model.onnx"))
    onnx.checker.check_model(tmp_path / "model.onnx")
    for source in (str(tmp_path / "model.onnx"), builder.getModelProto()):
        extended = popart.Builder(source)
        assert extended.getOutputTensorIds() == [y]
        z = extended.aiOnnx.add([y, y])
        assert z == "Add:0/1"
        assert_close(run(extended, {x: weight}, [z])[z], expected)


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_weights_are_written_as_float_data(size):
    builder = popart.Builder()
    builder.addInitializedInputTensor(normal(2, size).T)
    (tensor,) = model_of(builder).graph.initializer
    assert list(tensor.float_data) == normal(2, size).T.ravel().tolist()


def test_narrow_values_packed_into_int32_data_are_read():
    values, builder = np.float16([1, 2, 3]), popart.Builder()
    y = builder.aiOnnx.neg([builder.addInitializedInputTensor(values)])
    model = model_of(builder)
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].int32_data.extend(np.pad(values, (0, 1)).view(np.int32))
    assert_close(run(model.SerializeToString(), {}, [y])[y], -values)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("Int64", 3),
        ("Int64Vector", [1, 2]),
        ("Float", 0.5),
        ("FloatVector", [0.5, 2.0]),
        ("String", "text"),
        ("StringVector", ["a", "b"]),
    ],
)
def test_node_attributes(kind, value):
    builder, x = with_input(2)
    node = set(builder.aiOnnx.split([x], 2))
    builder.addNodeAttribute("mine", value, node)
    get = getattr(builder, f"get{kind}NodeAttribute")
    assert get("mine", node) == value
    assert builder.getAllNodeAttributeNames(node) == ["axis", "mine"]
    other = builder.getFloatNodeAttribute if kind == "Int64" else builder.getInt64NodeAttribute
    for mistake in (
        lambda: other("mine", node),
        lambda: get("mine", {min(node)}),
        lambda: builder.addNodeAttribute("mine", value, node),
    ):
        with refused:
            mistake()
    builder.removeNodeAttribute("mine", node)
    assert not builder.nodeHasAttribute("mine", node)
    for action in (get, builder.removeNodeAttribute):
        with refused:
            action("mine", node)


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("VirtualGraph", "__ipu_number"),
        ("PipelineStage", "__pipeline_stage"),
        ("ExecutionPhase", "__execution_phase"),
    ],
)
def test_placements(name, attribute):
    builder, x = with_input(2)
    place, has, get = (
        getattr(builder, each) for each in (name[0].lower() + name[1:], f"has{name}", f"get{name}")
    )
    with place(1):
        with place(2):
            inner = builder.aiOnnx.relu([x])
            assert not getattr(builder.createSubgraphBuilder(), f"has{name}")()
        outer = builder.aiOnnx.relu([x])
        assert has() and get() == 1
    plain = builder.aiOnnx.relu([x])
    assert not has()
    place(plain, 3)
    found = [builder.getInt64NodeAttribute(attribute, {each}) for each in (inner, outer, plain)]
    assert found == [2, 1, 3]


def test_annotations_and_hints_are_written_and_change_no_result():
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, normal(2, 2))
    with builder.recomputeOutput(popart.RecomputeType.Recompute), builder.virtualGraph(1):
        y = builder.aiOnnx.matmul([x, x])
    builder.setInplacePreferences(y, {"B": 1, "A": 2.0})
    builder.excludePatterns(y, ["InPlace"])
    builder.setSerializeMatMul({y}, "reducing_dim", 2)
    builder.setPartialsType(y, "HALF")
    builder.setAvailableMemoryProportion(y, 0.5)
    builder.addNodeAttribute("mine", 1, {y})
    expected = {
        "__recompute_output_in_backward_pass": 2,
        "__inplace_op_names": [b"A", b"B"],
        "__inplace_op_priorities": [2, 1],
        "__exclude_patterns": [b"InPlace"],
    }
    assert expected.items() <= attributes_of_last(builder).items()
    (z,) = builder.checkpointOutput([y])
    assert attributes_of_last(builder) == {
        "__recompute_output_in_backward_pass": 1,
        "__exclude_patterns": [b"PreUniRepl", b"PostNRepl"],
    }
    hints = {"virtualGraphMode": popart.VirtualGraphMode.Manual, "enablePipelining": True}
    assert_close(run(builder, feeds, [z], **hints)[z], feeds[x] @ feeds[x])


def test_an_attribute_of_another_opset_is_not_lost():
    builder, x = with_input(2, opset=11)
    callee = builder.createSubgraphBuilder()
    callee.addOutputTensor(callee.aiOnnx.clip([x], max=1.0))
    with pytest.raises(popart.popart_exception, match="max"):
        constructed(builder, builder.aiGraphcore.call([], 1, callee))


def test_graph_transformer():
    builder, x = with_input(2, 3)
    shape = builder.addInitializedInputTensor(np.int64([3, 2]))
    y = builder.aiOnnx.add([builder.aiOnnx.reshape([x, shape]), builder.aiOnnx.constant(normal(2))])
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    transformer.convertINT64ToINT32()
    (stored,) = onnx.load_from_string(transformer.getModelProto()).graph.initializer
    assert numpy_helper.to_array(stored).dtype == np.int32
    transformer.convertAllFixedPointInitializersToConstants()
    extended = popart.Builder(transformer.getModelProto())
    loss, values = extended.aiGraphcore.identityloss([y]), normal(2, 3).astype(np.float16)
    expected = values.reshape(3, 2) + normal(2).astype(np.float16)
    np.testing.assert_array_equal(run(extended, {x: values}, [y], loss)[y], expected, strict=True)


def test_a_model_without_standard_operators_leaves_the_opset_open():
    builder = popart.Builder()
    assert not model_of(builder).opset_import
    feeds = inputs_like(builder, normal(2))
    scaled = builder.aiGraphcore.scale([*feeds], 2)
    again = popart.Builder(builder.getModelProto())
    doubled = again.aiOnnxOpset11.add([scaled, scaled])
    imports = {each.domain: each.version for each in model_of(again).opset_import}
    assert imports == {"": 11, "ai.graphcore": 1}
    assert_close(run(again, feeds, [doubled])[doubled], normal(2) * 4)


def test_inferred_shapes_are_those_of_the_anchors():
    builder = popart.Builder()
    (x,) = feeds = inputs_like(builder, normal(1, 1, 5))
    onnx = builder.aiOnnx
    sizes = onnx.add([onnx.constant(np.int32(each)) for each in ([4, 0], [1, 1])])
    scales = onnx.concat([onnx.constant(np.float32(each)) for each in ([1, 1], [2])], 0)
    expected = {
        onnx.reshape([x, sizes]): [5, 1],
        onnx.reshape([x, builder.addInitializedInputTensor(np.int32([1, 5]))]): [1, 5],
        onnx.resize([x, scales]): [1, 1, 10],
        onnx.maxpool([x], 1, [2], ceil_mode=1, pads=[1, 1], strides=[2])[0]: [1, 1, 3],
    }
    assert {name: builder.getTensorShape(name) for name in expected} == expected
    assert {name: list(x.shape) for name, x in run(builder, feeds, [*expected]).items()} == expected


def test_other_spellings_of_settings():
    assert TensorInfo(dtype="FLOAT", shape=[2]) == TensorInfo(dataType=np.float32, shape=[2])
    assert popart.CommGroup(size=2) == popart.CommGroup(replicaGroupSize=2) != popart.CommGroup()
    assert repr(popart.Patterns(patterns=["InPlace"])) == "InPlace"
    on, group = popart.ReplicatedTensorSharding.On, popart.CommGroup(size=2)
    spelled = popart.TensorLocation(replicatedTensorSharding=on, shardingDomain=group)
    assert popart.TensorLocation(popart.TensorStorage.OnChip, on, group) == spelled
    assert popart.TensorLocation(on, group) == spelled


def test_a_member_numbered_0_is_true_and_prints_its_name():
    member = popart.ReductionType.Sum
    assert (int(member), bool(member), str(member)) == (0, True, "ReductionType.Sum")


def test_an_input_refuses_the_settings_of_the_other_kind():
    builder = popart.Builder()
    with pytest.raises(TypeError, match="InputSettings"):
        builder.addInputTensor("FLOAT", [2], popart.VariableSettings())
    with pytest.raises(TypeError, match="VariableSettings"):
        builder.addInitializedInputTensor(normal(2), popart.InputSettings())
    assert builder.addInputTensor("FLOAT", [2]) == "input"
    assert builder.addInitializedInputTensor(normal(2)) == "init_input"

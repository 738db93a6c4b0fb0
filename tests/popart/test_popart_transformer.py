"""Changing whole models, external data, and the lists of operators."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from popart_runs import assert_close, builder_of, constructed, inputs_like, normal, run

import popart
from popart import DataType, GraphTransformer, popart_exception


def parsed(owner):
    return onnx.load_from_string(owner.getModelProto())


@pytest.mark.parametrize(
    ("method", "old", "new"),
    [
        ("convertUINT8ToINT32", np.uint8, np.int32),
        ("convertUINT16ToINT32", np.uint16, np.int32),
        ("convertINT8ToINT32", np.int8, np.int32),
        ("convertINT16ToINT32", np.int16, np.int32),
        ("convertDoublesToHalfs", np.float64, np.float16),
        ("convertBFloats16ToFloat32", ml_dtypes.bfloat16, np.float32),
    ],
)
def test_a_conversion(method, old, new):
    builder, values = popart.Builder(), np.array([-100, 3, 120]).astype(old)
    x, weight = inputs_like(builder, values, values)
    y = builder.aiOnnx.concat([x, weight, builder.aiOnnx.constant(values)], 0)
    builder.addOutputTensor(y)
    model = parsed(builder)
    model.graph.initializer.append(numpy_helper.from_array(values, weight))
    transformer = GraphTransformer(model.SerializeToString())
    getattr(transformer, method)()
    graph = parsed(transformer).graph
    declared = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    assert declared == {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(new))}
    found = run(transformer.getModelProto(), {x: values.astype(new)}, [y])[y]
    assert found.tobytes() == np.tile(values.astype(new), 3).tobytes()


def test_unused_inputs_go_and_captured_ones_stay():
    builder = popart.Builder()
    flag, captured, _ = inputs_like(builder, np.array(True), normal(2), normal(2))
    builder.addInitializedInputTensor(normal(2))
    branch = builder.createSubgraphBuilder()
    branch.addOutputTensor(branch.aiOnnx.neg([captured]))
    builder.aiOnnx.logical_if([flag], 1, branch, branch)
    transformer = GraphTransformer(builder.getModelProto())
    transformer.removeUnusedInputs()
    graph = parsed(transformer).graph
    assert [each.name for each in (*graph.input, *graph.initializer)] == [flag, captured]


def test_a_prepared_normalization_uses_the_batch():
    builder, values = popart.Builder(), normal(5, 2)
    feeds, ones = inputs_like(builder, values), builder.aiOnnx.constant(np.ones(2, "f"))
    (y,) = builder.aiOnnx.batchnormalization([*feeds, *[ones] * 4], 1)
    transformer = GraphTransformer(builder.getModelProto())
    transformer.prepareNodesForTraining()
    assert len(set(parsed(transformer).graph.node[-1].output)) == 5
    found = run(transformer.getModelProto(), feeds, [y])[y]
    assert_close(found, (values - values.mean(0)) / np.sqrt(values.var(0) + 1e-5) + 1)


def three_weights():
    builder, arrays = popart.Builder(), [normal(3, seed=seed) for seed in range(3)]
    names = [builder.addInitializedInputTensor(array) for array in arrays]
    return builder, names, arrays, builder.aiOnnx.sum(names)


@pytest.mark.parametrize("transforms", [False, True])
def test_initializers_move_to_a_file(transforms, tmp_path):
    builder, names, arrays, y = three_weights()
    owner, data = (
        GraphTransformer(builder.getModelProto()) if transforms else builder,
        tmp_path / "w",
    )
    for name in names[:2]:
        owner.saveInitializersExternally([name], str(data))
    assert data.read_bytes() == arrays[0].tobytes() + arrays[1].tobytes()
    assert [len(x.float_data) for x in parsed(owner).graph.initializer] == [0, 0, 3]
    assert_close(run(owner.getModelProto(), {}, [y])[y], sum(arrays))
    for ids, path, cause in [
        ([y], data, "no initializers"),
        (names[:1], data, "only once"),
        (names[2:], tmp_path / "absent" / "w", "absent"),
    ]:
        with pytest.raises(popart_exception, match=cause):
            owner.saveInitializersExternally(ids, path)
    data.write_bytes(arrays[0].tobytes())
    with pytest.raises(popart_exception, match="ends before"):
        constructed(owner.getModelProto(), [y])
    data.unlink()
    with pytest.raises(popart_exception, match="cannot read"):
        constructed(owner.getModelProto(), [y])


def test_external_initializers_are_not_converted(tmp_path):
    builder, names, _, _ = three_weights()
    transformer = GraphTransformer(builder.getModelProto())
    transformer.saveInitializersExternally(names, tmp_path / "w")
    with pytest.raises(popart_exception, match="before they are saved"):
        transformer.convertFloatsToHalfs()


@pytest.mark.parametrize("beside", [False, True])
def test_a_saved_model_with_external_data_can_move(beside, tmp_path):
    builder, names, arrays, y = three_weights()
    (folder := tmp_path / "old").mkdir()
    builder.saveInitializersExternally(names, (folder if beside else tmp_path) / "w")
    builder.saveModelProto(folder / "model.onnx")
    path = folder.rename(tmp_path / "new") / "model.onnx"
    stored = onnx.load(path, load_external_data=False).graph.initializer
    assert [bool(each.external_data) for each in stored] == [beside] * 3
    assert_close(numpy_helper.to_array(onnx.load(path).graph.initializer[2]), arrays[2])
    assert_close(run(str(path), {}, [y])[y], sum(arrays))


def test_a_model_in_bytes_reads_no_file_that_another_wrote(tmp_path):
    builder, _, arrays, y = three_weights()
    model = parsed(builder)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(arrays[0], "init_input"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(popart_exception, match="give the path"):
        constructed((tmp_path / "m.onnx").read_bytes(), [y])


def test_the_supported_operations():
    public, everything = map(popart.getSupportedOperations, (False, True))
    definitions = popart.getSupportedOperationsDefinition(False)
    assert list(definitions) == public
    assert set(public) < set(everything) == set(popart.getSupportedOperationsDefinition(True))
    assert [each.version for each in public if each.type == "Clip"] == [6, 11]
    conv = definitions[popart.OperatorIdentifier("ai.onnx", "Conv", 11)]
    assert [each.name for each in (*conv.inputs, *conv.outputs)] == ["X", "W", "B", "Y"]
    assert conv.inputs[0].supportedTensors == [DataType.FLOAT, DataType.FLOAT16, DataType.DOUBLE]
    norm = definitions[popart.OperatorIdentifier("ai.graphcore", "GroupNormalization", 1)]
    assert (len(norm.inputs), len(norm.outputs)) == (3, 3)
    assert re.fullmatch(norm.attributes["num_groups"].supportedValuesRegex, "4")


def test_what_a_session_cannot_run_is_not_listed():
    builder = builder_of(11)
    y = builder.aiOnnx.nonzero([builder.addInputTensor("FLOAT", [3])])
    with pytest.raises(popart_exception):
        constructed(builder, [y])
    assert "NonZero" not in {each.type for each in popart.getSupportedOperations(True)}


def test_no_debug_information_is_written(tmp_path):
    popart.initializePoplarDebugInfo(str(tmp_path / "debug.cbor"), "cbor")
    popart.closePoplarDebugInfo()
    assert not list(tmp_path.iterdir())


def test_a_refused_conversion_clips_nothing(tmp_path):
    builder = popart.Builder()
    outside, _ = (builder.addInitializedInputTensor(np.array([2**40])) for _ in range(2))
    transformer = GraphTransformer(builder.getModelProto())
    transformer.saveInitializersExternally([outside], tmp_path / "w")
    with pytest.raises(popart_exception, match="before they are saved"):
        transformer.convertINT64ToINT32(clip=True)
    assert parsed(transformer).graph.initializer[1].int64_data == [2**40]


def test_a_conversion_leaves_the_attributes_of_other_operators_alone():
    builder, stated = popart.Builder(), {"data_type": 99, "dtype": 1, "to": 1}
    builder.customOp("Other", 1, "custom", [builder.addInputTensor("FLOAT", [2])], stated)
    zeros = builder.aiGraphcore.init([2], DataType.FLOAT, popart.InitType.Zero)
    one = builder.aiOnnx.cast([zeros], "FLOAT")
    builder.aiOnnx.randomnormallike([one], dtype=onnx.TensorProto.FLOAT)
    transformer = GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    other, init, cast, drawn = (
        {x.name: x.i for x in node.attribute} for node in parsed(transformer).graph.node
    )
    assert other == stated and init["data_type"] == DataType.FLOAT16
    assert cast["to"] == drawn["dtype"] == onnx.TensorProto.FLOAT16

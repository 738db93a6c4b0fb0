"""The steps of `open_batch`: which inputs hold rows, each node in turn, and the new types."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from benday.errors import Error, InputError, ShapeError, UnsupportedError
from benday.onnx_io.builder import editing, inlining
from benday.onnx_io.builder.batching import indexing, lifting
from benday.onnx_io.builder.batching.parallel_axes import RULES
from benday.onnx_io.builder.batching.propagation import propagate
from benday.onnx_io.builder.batching.rows import EXPORT_AGAIN, Batch, Rows
from benday.onnx_io.builder.batching.sizes import REWRITES
from benday.onnx_io.builder.editing import Emitter, attribute, describe, qualified
from benday.onnx_io.builder.lowered import Lowered
from benday.onnx_io.file.declarations import Declared
from benday.onnx_io.file.structure import opsets_of, read_graph, unused_name
from benday.onnx_io.file.tensors import declared_shape
from benday.onnx_io.importer.masked_writes import with_masked_writes

_RANDOM = {"RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "Bernoulli"}
_QUANTIZING = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_KEEPING_AXES = ("Slice", "Split", "Identity", "Cast")
_BROADCASTS_FREELY = 7
_TRIAL_SIZE = 7


def open_batch(
    model: onnx.ModelProto, types: Mapping[str, onnx.TypeProto], given: Mapping[str, int | None]
) -> None:
    """`types` are those that are known of the model's tensors. An error leaves it as it was."""
    shapes = _fed_shapes(model.graph)
    axes, size = _batch_axes(model, shapes, given)
    others = {name for name, type in types.items() if _is_no_tensor_of_numbers(type)}
    is_fixed = any(isinstance(shapes[name][axis], int) for name, axis in axes.items())
    if not is_fixed and _takes_any_batch(model, axes):
        return
    with editing.restored_on_error(model):
        try:
            _open(model, axes, size, others)
        except Error as error:
            raise type(error)(f"cannot open the batch: {error.message}", error.hint) from None


def _is_no_tensor_of_numbers(type: onnx.TypeProto) -> bool:
    is_text = type.tensor_type.elem_type == onnx.TensorProto.STRING
    return is_text or type.WhichOneof("value") not in (None, "tensor_type")


def _fed_shapes(graph: onnx.GraphProto) -> dict[str, Declared]:
    stored = {tensor.name for tensor in graph.initializer}
    fed = [info for info in graph.input if info.name not in stored]
    return {info.name: declared_shape(info.type.tensor_type) or () for info in fed}


def _batch_axes(
    model: onnx.ModelProto, shapes: Mapping[str, Declared], given: Mapping[str, int | None]
) -> tuple[dict[str, int], int]:
    """For each input that holds rows, their axis; and how many the file has."""
    for name, axis in given.items():
        if name not in shapes:
            raise InputError(f"the model has no input {name!r}", hint=f"it has {list(shapes)}")
        rank = len(shapes[name])
        if axis is not None and not (isinstance(axis, int | np.integer) and -rank <= axis < rank):
            raise InputError(f"input {name!r} of shape {list(shapes[name])} has no axis {axis!r}")
    stated = {**_recurrent_axes(model, shapes), **given}
    known = {
        name: int(axis) % len(shapes[name]) for name, axis in stated.items() if axis is not None
    }
    rest = {name: shape for name, shape in shapes.items() if shape and name not in stated}
    firsts = [*(shapes[name][axis] for name, axis in known.items()), *(x[0] for x in rest.values())]
    if not firsts:
        raise InputError(
            "no input has an axis for the batch", hint="declare the inputs with their shapes"
        )
    first = firsts[0]
    # A file that declares its batch as open, and fixes it inside, was traced with one row.
    size = first if isinstance(first, int) else 1
    for name, axis in known.items():
        if isinstance(stated_size := shapes[name][axis], int) and not 0 < stated_size == size:
            raise InputError(f"input {name!r} has a batch of {stated_size}, and another of {first}")
    for name, shape in rest.items():
        fitting = [
            axis for axis, n in enumerate(shape) if n == first and (n is not None or not axis)
        ]
        if 0 in fitting or len(fitting) == 1:
            known[name] = fitting[0]
    return known, size


def _recurrent_axes(
    model: onnx.ModelProto, shapes: Mapping[str, Declared]
) -> dict[str, int | None]:
    """The inputs that are a recurrence's sequence or state, where the batch is the second axis."""
    producers = {name: node for node in model.graph.node for name in node.output}
    found: dict[str, int | None] = {}
    for node in model.graph.node:
        if qualified(node) in ("RNN", "GRU", "LSTM") and not attribute(node, "layout", 0):
            for name in (*node.input[:1], *node.input[5:7]):
                for _ in producers:
                    if name not in producers or producers[name].op_type not in _KEEPING_AXES:
                        break
                    name = producers[name].input[0]
                if len(shapes.get(name, ())) == 3:
                    found[name] = 1
    return found


def _lowered(
    model: onnx.ModelProto, axes: Mapping[str, int], size: int, others: set[str]
) -> Lowered:
    graph = model.graph
    names = [name for name in editing.names_defined(graph) if name and name not in others]
    return Lowered(model, names, dict.fromkeys(axes.items(), size))


def _takes_any_batch(model: onnx.ModelProto, axes: Mapping[str, int]) -> bool:
    """For a file that declares so, unless its shapes show that it was traced with one row."""
    outputs = [info.name for info in model.graph.output]
    try:
        one = Lowered(model, outputs, dict.fromkeys(axes.items(), 1))
    except Error:
        return True
    try:
        several = Lowered(model, outputs, dict.fromkeys(axes.items(), _TRIAL_SIZE))
    except ShapeError:
        return False
    pairs = [(str(one.shape(name)), several.shape(name)) for name in outputs]
    return not any(
        shape[:1] == (1,) and _TRIAL_SIZE not in shape and str(shape) != first
        for first, shape in pairs
    )


def _open(model: onnx.ModelProto, axes: Mapping[str, int], size: int, others: set[str]) -> None:
    graph, ends = model.graph, editing.ends(model)
    inlining.inline_functions(model)
    _restate_masked_writes(model, ends, dict.fromkeys(axes.items(), size))
    lowered = _lowered(model, axes, size, others)
    while inlining.inline_decided_branches(model, lowered):
        lowered = _lowered(model, axes, size, others)
    emitter = Emitter.of(model, "open_batch")
    if emitter.opset < _BROADCASTS_FREELY:
        raise UnsupportedError(
            f"opset {emitter.opset} broadcasts by other rules",
            hint="convert the model first, with Builder(model, opset=21)",
        )
    batch = Batch(size, lowered, emitter)
    batch.rows.update({name: Rows(axis) for name, axis in axes.items()})
    for info in graph.input:
        batch.note_computed(info.name)
    for node in editing.in_order(model):
        description = describe(node)
        try:
            _open_node(node, batch)
        except Error as error:
            raise type(error)(f"{description}: {error.message}", error.hint) from None
    for info in graph.output:
        if info.name in batch.steps:
            raise batch.differing(info.name)
        _settle_output(info.name, batch)
    editing.replace(graph.node, emitter.nodes)
    editing.prune(model, ends)
    _declare(graph, batch)


def _restate_masked_writes(
    model: onnx.ModelProto, ends: set[str], sizes: Mapping[tuple[str, int], int]
) -> None:
    """`x[mask] = 0` as a Where, since the NonZero that PyTorch writes lists all rows' places."""
    graph = with_masked_writes(read_graph(model.graph, opsets_of(model.opset_import), {}))
    writes = {node.outputs: node.inputs for node in graph.nodes if node.lowered_by}
    if not writes:
        return
    lowered = Lowered(model, [name for inputs in writes.values() for name in inputs], sizes)
    emitter = Emitter.of(model, "masked_write")
    for node in editing.in_order(model):
        x, mask, number = writes.get(tuple(node.output), ("", "", ""))
        if x and lowered.shape(mask) == lowered.shape(x)[: (rank := len(lowered.shape(mask)))]:
            column = [0] * rank + [1] * (len(lowered.shape(x)) - rank)
            mask = emitter.add("Reshape", emitter.add("Cast", mask, to="bool"), column)
            editing.become(node, "Where", mask, emitter.add("Reshape", number, []), x)
        emitter.nodes.append(node)
    editing.replace(model.graph.node, emitter.nodes)
    needed = editing.needed(model, ends)
    editing.retain(model.graph.node, lambda node: not needed.isdisjoint(node.output))


def _open_node(node: onnx.NodeProto, batch: Batch) -> None:
    operator = qualified(node)
    if batch.rows.keys().isdisjoint(editing.names_read([node])):
        if operator in _RANDOM:
            _draw_for_each_row(node, batch)
    elif node.op_type in _QUANTIZING:
        raise UnsupportedError(
            "it finds one scale for the whole batch, so a row's result would depend on the others",
            hint="open the batch of the float model, and quantize that",
        )
    elif operator in REWRITES or operator in RULES:
        if not batch.lifted.isdisjoint(node.input):
            lifting.adapt(node, batch)
        indexing.note_steps(node, batch)
        REWRITES.get(qualified(node), propagate)(node, batch)
    else:
        raise UnsupportedError("it is not known to keep the rows of a batch apart", EXPORT_AGAIN)
    batch.emitter.nodes.append(node)
    for name in filter(None, node.output):
        batch.note_computed(name)


def _draw_for_each_row(node: onnx.NodeProto, batch: Batch) -> None:
    result = node.output[0]
    shape = batch.shape(result)
    if batch.size not in shape:
        raise UnsupportedError("all rows would get the same random numbers", EXPORT_AGAIN)
    rows = Rows(shape.index(batch.size), guessed=batch.size == 1 and shape.count(1) > 1)
    if not node.input:
        zero = np.zeros((), batch.lowered.dtype(result))
        sizes = batch.vector(batch.opened_shape(shape, rows))
        node.input.append(batch.emitter.add("Expand", zero, sizes))
        node.op_type += "Like"
        editing.set_attribute(node, "shape", None)
    else:
        node.input[0] = batch.spread_equal(node.input[0], rows)
    batch.rows[result] = rows


def _settle_output(name: str, batch: Batch) -> None:
    """An output has the rows first if their place was a guess, or if it is the same for all."""
    if not batch.has_shape(name) or batch.shape(name)[:1] != (batch.size,):
        return
    rows, nodes = batch.rows.get(name), batch.emitter.nodes
    if rows is None and len(batch.shape(name)) > 1 and any(name in x.output for x in nodes):
        try:
            settled = batch.spread_equal(name, Rows(0))
        except UnsupportedError:
            return
    elif rows is not None and rows.guessed and rows.axis:
        settled = lifting.rows_first(name, batch)
    else:
        return
    batch.emitter.add("Identity", settled, output=(final := batch.emitter.fresh(name)))
    editing.rename(nodes, {name: final, final: name})
    batch.rows[name] = Rows(0)


def _declare(graph: onnx.GraphProto, batch: Batch) -> None:
    infos = [*graph.input, *graph.output]
    taken = {
        dim.dim_param
        for info in infos
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
        if info.name not in batch.rows or axis != batch.rows[info.name].axis
    }
    label = unused_name("batch", taken)
    for info in infos:
        if info.name in batch.rows:
            _redeclare(info, batch, label)
    # The others' types still hold, and bear the exporter's notes on weights.
    editing.retain(graph.value_info, lambda info: info.name not in batch.rows)


def _redeclare(info: onnx.ValueInfoProto, batch: Batch, label: str) -> None:
    rows, type = batch.rows[info.name], info.type.tensor_type
    if not info.type.HasField("tensor_type") or not type.HasField("shape"):
        return
    if info.name in batch.lifted:
        type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
    if batch.has_shape(info.name) and len(batch.shape(info.name)) != len(type.shape.dim):
        type.ClearField("shape")
        return
    dim = type.shape.dim[rows.axis]
    extent = batch.shape(info.name)[rows.axis] if batch.has_shape(info.name) else batch.size
    dim.ClearField("value")
    if extent == batch.size:
        dim.dim_param = label

"""`Builder.fix_input`: an input as a constant."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from benday.errors import InputError
from benday.ir.types import STRING, Array, is_float
from benday.onnx_io.builder import editing
from benday.onnx_io.file.declarations import Declared
from benday.onnx_io.file.tensors import declared_shape, element_type


def fix(model: onnx.ModelProto, name: str, value: Any) -> None:
    graph = model.graph
    declared = {info.name: info.type for info in graph.input}
    if name not in declared:
        raise InputError(f"the model has no input {name!r}", hint=f"it has {list(declared)}")
    if not declared[name].HasField("tensor_type"):
        raise InputError(f"input {name!r} is no tensor, and only a tensor can be a constant")
    array, shape = _typed(name, declared[name], value), declared_shape(declared[name].tensor_type)
    fills = not array.ndim and bool(shape)
    if shape is not None and not fills:
        _check_shape(name, shape, array)
    emitter = editing.Emitter.of(model, name)
    # Training takes a tensor of such a name for a literal, and so for no weight.
    literal = emitter.fresh(f"{name}/Constant_output_0")
    emitter.add("Constant", output=literal, value=numpy_helper.from_array(array))
    if shape and fills:
        emitter.add("Expand", literal, _sizes(name, shape, declared, emitter), output=name)
    else:
        emitter.add("Identity", literal, output=name)
    editing.retain(graph.input, lambda info: info.name != name)
    editing.retain(graph.initializer, lambda tensor: tensor.name != name)
    editing.retain(graph.sparse_initializer, lambda sparse: sparse.values.name != name)
    graph.node.extend(emitter.nodes)
    # An input that was fixed before may measure this one.
    editing.replace(graph.node, editing.in_order(model))


def _typed(name: str, type: onnx.TypeProto, value: Any) -> Array:
    dtype = element_type(type.tensor_type.elem_type)
    refusal = InputError(f"input {name!r} holds {dtype}, which {value!r:.80} does not fit")
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
    except (TypeError, ValueError, OverflowError):
        raise refusal from None
    if dtype == STRING:
        fits = all(isinstance(text, str) for text in array.flat)
    elif given.dtype.kind in "OSUc":
        fits = False
    elif is_float(dtype):
        fits = np.array_equal(np.isfinite(array), np.isfinite(given))
    else:
        fits = np.array_equal(array, given)
    if not fits:
        raise refusal
    return array


def _check_shape(name: str, shape: Declared, array: Array) -> None:
    fixed = [(size, given) for size, given in zip(shape, array.shape) if isinstance(size, int)]
    if len(shape) != array.ndim or any(size != given for size, given in fixed):
        raise InputError(
            f"input {name!r} has the shape {list(shape)}, but the value has {list(array.shape)}"
        )


def _sizes(
    name: str, shape: Declared, declared: Mapping[str, onnx.TypeProto], emitter: editing.Emitter
) -> str:
    """The input's shape. An open size is that of another input's axis of the same name."""
    places = {
        size: (other, axis)
        for other, type in reversed(list(declared.items()))
        for axis, size in enumerate(declared_shape(type.tensor_type) or ())
        if other != name and isinstance(size, str)
    }
    pieces: list[str | list[int]] = []
    for size in shape:
        if isinstance(size, int):
            pieces.append([size])
        elif size in places:
            other, axis = places[size]
            pieces.append(emitter.add("Gather", emitter.add("Shape", other), [axis]))
        else:
            raise InputError(
                f"one number cannot fill input {name!r} of shape {list(shape)}, "
                "since no other input has its open sizes",
                hint="give an array of the shape that it should have",
            )
    return emitter.add("Concat", *pieces, axis=0)

"""Benday as an `onnx.backend` module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from benday.errors import InputError, UnsupportedError
from benday.inference import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_ARGUMENTS = ("lowerings", "options", "seed", "threads")


class _Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the order of the model's inputs, or one array."""
        session = self.session
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [x.name for x in session.get_inputs() + session.get_overridable_initializers()]
            if len(given) > len(names):
                raise InputError(f"{len(given)} values are fed, but the inputs are {names}")
            inputs = dict(zip(names, given))
        outputs = base.namedtupledict("Outputs", [each.name for each in session.get_outputs()])
        results: tuple[Any, ...] = outputs(*session.run(None, inputs))
        return results


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **arguments: Any) -> bool:
    """Whether Benday has the device, and all of the model's operators and types."""
    try:
        prepare(model, device, **arguments)
    except UnsupportedError:
        return False
    return True


def prepare(model: Any, device: str = "CPU", **arguments: Any) -> _Prepared:
    """Of the `arguments`, those that `InferenceSession` takes go to it."""
    if not supports_device(device):
        raise UnsupportedError(f"the device {device!r} is not supported", hint='use "CPU"')
    taken = {name: arguments[name] for name in _SESSION_ARGUMENTS if name in arguments}
    return _Prepared(InferenceSession(model, **taken))


def run_model(model: Any, inputs: Any, device: str = "CPU", **arguments: Any) -> tuple[Any, ...]:
    return prepare(model, device, **arguments).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: Any = None,
    *,
    opset_version: int | None = None,
    **arguments: Any,
) -> tuple[Any, ...]:
    pairs = inputs.items() if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs)
    feeds = {name: np.asarray(value) for name, value in pairs}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
    )
    return run_model(model, feeds, device, **arguments)

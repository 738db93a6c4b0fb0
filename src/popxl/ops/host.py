"""Ops that reach beyond the program: streams, remote buffers and prints."""

from __future__ import annotations

import operator
from typing import Any

import benday
from benday import ops
from popart import popart_exception
from popart.lowerings.host import show
from popart.tensors import Array
from popxl import dtypes
from popxl.context import gcg, gir
from popxl.effects import ORDER
from popxl.graph import Graph
from popxl.op import Native, operands
from popxl.remote_buffer import RemoteBuffer
from popxl.scope import Scope
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Constant, Tensor, TensorSpec, constant
from popxl.transfers import Cursor, Transfer, next_slot

_FLOAT_FORMATS = ("auto", "fixed", "scientific", "none")


def _check_own(given: Any, kind: type[Stream | RemoteBuffer]) -> None:
    if not isinstance(given, kind):
        raise TypeError(f"this needs a {kind.__name__}, not {given!r:.80}")
    if given._ir is not gir():
        raise ValueError(f"{given} belongs to another Ir")


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    _check_own(h2d_stream, HostToDeviceStream)

    def step(scope: Scope, replica: int) -> list[Native]:
        slot = next_slot(scope, h2d_stream, replica)
        return [ops.take(scope.state[h2d_stream, replica], slot, checked=False)]

    op = Transfer("host_load", step, [], (h2d_stream,), (Cursor(h2d_stream),))
    op.add_output(h2d_stream.spec, name)
    gir()._used_streams[h2d_stream] = None
    return op.finish()[0]


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    _check_own(d2h_stream, DeviceToHostStream)
    if not d2h_stream.spec._fits(operands([t])[0]):
        raise ValueError(f"{t} does not have the shape and type of {d2h_stream}")

    def step(scope: Scope, replica: int, x: Native) -> list[Native]:
        key, slot = (d2h_stream, replica), next_slot(scope, d2h_stream, replica)
        only = scope.transfers == 1
        scope.state[key] = (
            ops.unsqueeze(x, 0) if only else ops.put(scope.state[key], slot, x, checked=False)
        )
        return []

    gir()._used_streams[d2h_stream] = None
    Transfer("host_store", step, [t], (d2h_stream,), (d2h_stream, Cursor(d2h_stream))).finish()


def _offset(buffer: RemoteBuffer, offset: int | Tensor) -> Tensor:
    _check_own(buffer, RemoteBuffer)
    if not isinstance(offset, Tensor):
        return constant(operator.index(offset), dtypes.int64)
    if offset.nelms != 1 or not offset.dtype.is_int:
        raise ValueError(f"an offset is one integer, not {offset}")
    return offset


def _entry(buffer: RemoteBuffer, spec: TensorSpec, offset: Tensor, x: Native) -> Native:
    """The offset as an index. A buffer may have changed since its op was made."""
    if (spec.shape, spec.dtype) != (buffer.tensor_shape, buffer.tensor_dtype):
        raise popart_exception(f"{buffer} has changed since an op used it as {spec}")
    fault = f"the offset {offset.name!r} is none of the {buffer.entries} entries of {buffer}"
    if isinstance(offset, Constant) and not 0 <= offset._data.item() < buffer.entries:
        raise popart_exception(fault)
    index = ops.cast(ops.reshape(x, ()), "int64")
    return ops.require(index, (index >= 0) & (index < buffer.entries), fault)


def _load(type: str, buffer: RemoteBuffer, offset: int | Tensor, *target: Tensor) -> Transfer:
    position, spec = _offset(buffer, offset), buffer._spec

    def step(scope: Scope, replica: int, x: Native, *_: Native) -> list[Native]:
        index = _entry(buffer, spec, position, x)
        return [ops.take(scope.state[buffer, replica], index, checked=False)]

    return Transfer(type, step, [position, *target], (buffer,))


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    op = _load("remote_load", remote_buffer, offset)
    op.gradient = lambda _: []
    spec = remote_buffer._spec
    op.add_output(TensorSpec(spec.shape, spec.dtype, remote_buffer.meta_shape), name)
    return op.finish()[0]


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    op = _load("remote_load_", remote_buffer, offset, t)
    remote_buffer.validate_tensor_matches_buffer(t)
    op.overwrite(t, remote_buffer.meta_shape)
    return op.finish()[0]


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    position = _offset(remote_buffer, offset)
    remote_buffer.validate_tensor_matches_buffer(operands([t])[0])

    def step(scope: Scope, replica: int, x: Native, value: Native) -> list[Native]:
        key, index = (remote_buffer, replica), _entry(remote_buffer, t.spec, position, x)
        scope.state[key] = ops.put(scope.state[key], index, value, checked=False)
        return []

    Transfer("remote_store", step, [position, t], (remote_buffer,), (remote_buffer,)).finish()


def remote_code_load(graph: Graph, destination: str) -> None:
    """All code is always at hand."""
    if graph is gcg():
        raise ValueError(f"graph {graph.name!r} cannot load its own code")


def _printed(t: Tensor, title: str, shown: bool, gradient: bool, style: dict[str, Any]) -> Tensor:
    def emit(token: Array, x: Array) -> Array:
        show(x.astype("float32") if t.dtype._is_float8 else x, title, style)
        return token

    printer = benday.NumpyOperator(emit, lambda token, _: token.type)

    def step(scope: Scope, replica: int, x: Native) -> list[Native]:
        if shown:
            scope.state[ORDER, None] = printer(scope.state[ORDER, None], x)
        return [x]

    op = Transfer("print_tensor", step, [t], changes=(ORDER,) if shown else ())
    op.gradient = lambda x: [
        _printed(x, f"{title}_gradient", True, False, style) if gradient else x
    ]
    op.add_output(t.spec)
    return op.finish()[0]


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """A copy of `t`, which each replica prints to stderr."""
    if float_format not in _FLOAT_FORMATS:
        raise ValueError(f"float_format is one of {_FLOAT_FORMATS}, not {float_format!r}")
    style = {
        "summariseThreshold": summarise_threshold,
        "edgeItems": edge_items,
        "maxLineWidth": max_line_width,
        "digits": digits,
        "floatFormat": _FLOAT_FORMATS.index(float_format),
        "separator": separator,
        "openBracket": open_bracket,
        "closeBracket": close_bracket,
    }
    shown_as = f"print_{t.name}" if title is None else title
    return _printed(t, shown_as, print_self, print_gradient, style)

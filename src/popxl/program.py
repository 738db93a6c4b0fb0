"""A PopXL `Ir` as one of Benday's: streams become inputs and outputs, and buffers variables."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from benday import ops
from benday.training.parallel.replicas import Replicas
from popart import popart_exception
from popxl.ambiguity import check_order_of_writes
from popxl.effects import ORDER, Effects
from popxl.op import Native, native_ir
from popxl.remote_buffer import RemoteBuffer
from popxl.scope import Key, Scope
from popxl.streams import DeviceToHostStream, HostToDeviceStream, Stream
from popxl.tensor import Tensor
from popxl.transfers import Cursor

if TYPE_CHECKING:
    from popxl.ir import Ir


def variable_name(home: Tensor | RemoteBuffer, replica: int) -> str:
    kind = f"tensor {home.id}" if isinstance(home, Tensor) else f"buffer {home.remote_buffer_id}"
    return f"{kind} of replica {replica}"


class Program:
    """The arrays of streams have the shape [transfers, local replicas] and then the stream's."""

    def __init__(self, ir: Ir) -> None:
        main, effects = ir.main_graph, Effects()
        self.job, self.transfers = (
            Replicas(ir.replication_factor, ir._processes),
            ir.num_host_transfers,
        )
        self.native = native_ir()
        if main._inputs:
            raise popart_exception(
                f"nothing feeds {main._inputs[0]} of the main graph; use a stream"
            )
        summary = effects[main]
        if ir._options.enableInplaceAmbiguityChecking:
            for graph in list(effects):
                check_order_of_writes(graph, effects)
        self.inputs = [x for x in summary.touches if isinstance(x, HostToDeviceStream)]
        self.outputs = [x for x in summary.touches if isinstance(x, DeviceToHostStream)]
        homes = [*(x._home for x in main.variables), *summary.touches]
        self.homes = {x: None for x in homes if isinstance(x, Tensor | RemoteBuffer)}
        self._scope = Scope(self.native.main, self.job, self.job.local, effects, self.transfers)
        with self.native.main:
            self._open_streams()
            buffers = self._declare_homes()
            if ORDER in summary.changes:
                # It is a variable, so that the compiler can neither foresee it nor do without it.
                self._scope.state[ORDER, None] = buffers[ORDER, None] = self.native.main.variable(
                    ORDER, False
                )
            self._scope.replay(main)
            for key, variable in buffers.items():
                if self._scope.state[key] is not variable:
                    ops.assign(variable, self._scope.state[key])
            self.native.main.outputs = [self._stored(stream) for stream in self.outputs]

    def shape_of(self, stream: Stream) -> tuple[int, ...]:
        return (self.transfers, len(self.job.local), *stream.shape)

    def _open_streams(self) -> None:
        graph, state = self.native.main, self._scope.state
        for stream in (*self.inputs, *self.outputs):
            dtype, shape = stream.dtype._native, self.shape_of(stream)
            fed = isinstance(stream, HostToDeviceStream)
            slots = graph.input(f"stream {stream.tensor_id}", dtype, shape) if fed else None
            for at, replica in enumerate(self.job.local):
                state[Cursor(stream), replica] = graph.constant(0, "int64")
                state[stream, replica] = (
                    graph.zeros(dtype, (self.transfers, *stream.shape))
                    if slots is None
                    else ops.squeeze(ops.narrow(slots, 1, at, 1), 1)
                )

    def _declare_homes(self) -> dict[Key, Native]:
        """The result holds the buffers' variables. The session gives all their first values."""
        buffers: dict[Key, Native] = {}
        for home in self.homes:
            shape = home.shape if isinstance(home, Tensor) else (home.entries, *home.tensor_shape)
            dtype = home.dtype if isinstance(home, Tensor) else home.tensor_dtype
            zeros = np.broadcast_to(np.zeros((), dtype._native), shape)
            made = [
                self.native.main.variable(variable_name(home, x), zeros) for x in self.job.local
            ]
            if isinstance(home, Tensor):
                self._scope.values[home] = made
            else:
                buffers.update(((home, replica), x) for replica, x in zip(self.job.local, made))
        self._scope.state.update(buffers)
        return buffers

    def _stored(self, stream: Stream) -> Native:
        slots = [ops.unsqueeze(self._scope.state[stream, x], 1) for x in self.job.local]
        return ops.concat(slots, 1)

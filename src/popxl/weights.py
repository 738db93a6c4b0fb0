"""Variables between the host, which sees whole values by group, and the replicas' own storage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

import benday
from benday.training.parallel.replicas import Replicas
from popart import popart_exception
from popart.tensors import Array
from popxl.program import variable_name
from popxl.remote_buffer import RemoteBuffer
from popxl.tensor import Variable


class Layout:
    """Where one variable lies. Its host value has a row for each group, or for each replica."""

    def __init__(self, variable: Variable, replicas: int) -> None:
        self.variable, self.grouping = variable, variable.replica_grouping
        self.home, self.pieces = variable._home, variable._pieces or 1
        self.in_buffer = isinstance(self.home, RemoteBuffer)
        self.is_by_replica = variable.retrieval_mode == "all_replicas"
        self.shape = (replicas, *variable.shape) if self.is_by_replica else variable.shape_on_host
        if len(self.grouping.assignment) != replicas:
            raise popart_exception(
                f"{variable} has {self.grouping}, but there are {replicas} replicas"
            )
        spec = self.home._spec if isinstance(self.home, RemoteBuffer) else self.home.spec
        self.piece_shape, room = spec.shape, math.prod(spec.shape) * self.pieces
        fits = room >= variable.nelms if variable._pieces else room == variable.nelms
        if not fits or spec.dtype is not variable.dtype:
            raise popart_exception(f"{variable} does not fit an entry of {self.home}")
        if isinstance(self.home, RemoteBuffer) and not 0 <= variable._offset < self.home.entries:
            raise popart_exception(f"{self.home} has no entry {variable._offset}, for {variable}")

    def first_value(self) -> Array:
        data = self.variable._data
        if not self.is_by_replica or data.shape == self.shape:
            return data
        if isinstance(data, np.memmap):
            raise ValueError(f"the memmap of {self.variable} has no room for all replicas' values")
        return data.reshape(self.grouping.num_groups, *self.variable.shape)[
            self.grouping.assignment
        ]

    def piece(self, value: Array, replica: int) -> Array:
        row = replica if self.is_by_replica else self.grouping._assignment[replica]
        size, native = math.prod(self.piece_shape), value.view(self.variable.dtype._native)
        whole = native.reshape(-1)[row * self.variable.nelms : (row + 1) * self.variable.nelms]
        piece = whole[self.grouping._place(replica) % self.pieces * size :][:size]
        if piece.size < size:
            piece = np.concatenate([piece, np.zeros(size - piece.size, piece.dtype)])
        return piece.reshape(self.piece_shape)

    def holders(self) -> list[list[int]]:
        """For each row of the host's value, the replicas that have its pieces."""
        if not self.is_by_replica:
            return [group[: self.pieces] for group in self.grouping._groups]
        return [
            self.grouping._groups[group][self.grouping._place(x) // self.pieces * self.pieces :][
                : self.pieces
            ]
            for x, group in enumerate(self.grouping.assignment)
        ]

    def joined(self, pieces: Mapping[int, Array]) -> Array:
        rows = (np.concatenate([pieces[x].ravel() for x in each]) for each in self.holders())
        value = np.stack([row[: self.variable.nelms] for row in rows])
        return value.reshape(self.shape).view(self.variable.dtype._host)


def upload(session: benday.InferenceSession, job: Replicas, values: Mapping[Layout, Array]) -> None:
    tables = {
        variable_name(x.home, replica) for x in values if x.in_buffer for replica in job.local
    }
    new = session.variables(list(tables))
    for layout, value in values.items():
        for replica in job.local:
            name = variable_name(layout.home, replica)
            if layout.in_buffer:
                new[name][layout.variable._offset] = layout.piece(value, replica)
            else:
                new[name] = layout.piece(value, replica)
    session.set_variables(new)


def download(
    session: benday.InferenceSession, job: Replicas, layouts: Sequence[Layout]
) -> list[Array]:
    """All processes must ask together."""
    names = [
        {
            x: variable_name(layout.home, x)
            for row in layout.holders()
            for x in row
            if x in job.local
        }
        for layout in layouts
    ]
    held = session.variables(list({name for each in names for name in each.values()}))
    values = []
    for layout, own in zip(layouts, names):
        index = layout.variable._offset if layout.in_buffer else ...
        mine = {replica: held[name][index] for replica, name in own.items()}
        parts = job.processes.together(f"reading {layout.variable}", mine.copy)
        values.append(layout.joined({x: piece for part in parts for x, piece in part.items()}))
    return values

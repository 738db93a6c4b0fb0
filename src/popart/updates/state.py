"""The optimiser's hyper-parameters and state, as variables with PopART's names and types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from benday import Graph, Tensor, ops
from benday.training.parallel.replicas import Groups, Replicas
from benday.training.updates.rounding import rounded_at_random
from popart import ids
from popart.enums import DataType
from popart.errors import popart_exception
from popart.ids import HIDDEN
from popart.lowerings.table import sizes, wide
from popart.optimizers import Optimizer
from popart.tensors import Array, numpy_type


class Trained(NamedTuple):
    variables: Sequence[Tensor]
    """One that the local replicas share, or one for each."""
    gradients: Sequence[Tensor]
    """This micro-batch's, from each local replica."""
    groups: Groups = None
    """The replicas that sum their gradients."""


class Variables:
    """Makes each on first use, and collects what it holds after accumulating and after the update.

    `stored` has the state that an earlier session saved. With a `rounding_key`, float16 values are
    rounded at random.
    """

    def __init__(
        self,
        main: Graph,
        optimizer: Optimizer,
        stored: Mapping[str, TensorProto],
        replicas: Replicas,
        rounding_key: Tensor | None,
    ) -> None:
        self.main, self.optimizer = main, optimizer
        self._stored, self._replicas, self._rounding_key = stored, replicas, rounding_key
        self.state: dict[str, list[Tensor]] = {}
        """By id, the variable that the local replicas share, or one for each."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        """For each variable that holds a hyper-parameter: its weight, if any, and its key."""
        self.accumulated: dict[Tensor, Tensor] = {}
        self.updated: dict[Tensor, Tensor] = {}
        self._scalars: dict[tuple[str | None, str], Tensor] = {}
        self._streams: dict[Tensor, int] = {}
        """A variable's copies have one stream, so that those of a group keep the same bits."""

    def scalar(self, weight: str | None, key: str) -> Tensor:
        """In float64, so that 1 - beta loses nothing."""
        owner = weight if weight in self.optimizer._specifics else None
        if (owner, key) not in self._scalars:
            value, constant = self.optimizer._of(owner)[key]
            if constant:
                self._scalars[owner, key] = self.main.constant(float(value))
            else:
                name = f"{HIDDEN}{key}/{owner or ''}"
                self.settings[name] = owner, key
                self._scalars[owner, key] = self.main.variable(name, value)
        return self._scalars[owner, key]

    def copies(self, name: str, trained: Trained) -> list[Weight]:
        self._streams |= dict.fromkeys(trained.variables, len(self._streams))
        return [Weight(name, trained, copy, self) for copy in range(len(trained.variables))]

    def state_of(self, weight: Weight, prefix: str, first: Array, count: int = 0) -> Tensor:
        """The state for one of `count` copies, by default as many as the weight has."""
        name = prefix + weight.name
        copies = self.state.setdefault(name, [])
        if weight.copy == len(copies):
            value = self._saved(name, weight, first) if name in self._stored else first
            own = ids.of_replica(name, weight.copy, count or len(weight.trained.variables))
            copies.append(self.main.variable(own, value))
            self._streams[copies[-1]] = self._streams.get(copies[0], len(self._streams))
        return copies[weight.copy]

    def _saved(self, name: str, weight: Weight, like: Array) -> Array:
        """A saved state has one value, or one for each group or replica."""
        value, replicas = numpy_helper.to_array(self._stored[name]), self._replicas
        replica, groups = replicas.local[weight.copy], weight.trained.groups or [replicas.local]
        group = next(number for number, members in enumerate(groups) if replica in members)
        for count, row in (1, 0), (len(groups), group), (replicas.count, replica):
            if value.size == count * like.size:
                return np.array(value.reshape(count, *like.shape)[row], like.dtype)
        raise popart_exception(f"the model's {name!r} does not have the shape {like.shape}")

    def accumulate(self, variable: Tensor, value: Tensor) -> None:
        self.accumulated[variable] = self._rounded(variable, value, stream=1)

    def update(self, variable: Tensor, value: Tensor) -> Tensor:
        """The result is `value`, not yet rounded."""
        self.updated[variable] = self._rounded(variable, value, stream=0)
        return value

    def _rounded(self, variable: Tensor, value: Tensor, stream: int) -> Tensor:
        if self._rounding_key is not None and variable.dtype == np.float16:
            stream += 2 * self._streams[variable]
            value = rounded_at_random(wide(value), variable.dtype, self._rounding_key, stream)
        return ops.cast(value, variable.dtype)


class Weight(NamedTuple):
    """One of a weight's variables, with the hyper-parameters and the state that belong to it."""

    name: str
    trained: Trained
    copy: int
    held: Variables

    @property
    def variable(self) -> Tensor:
        return self.trained.variables[self.copy]

    @property
    def form(self) -> Mapping[str, Any]:
        return self.held.optimizer._form

    def is_off(self, key: str) -> bool:
        return bool(self.held.optimizer._of(self.name)[key] == (0, True))

    def scalar(self, key: str) -> Tensor:
        return self.held.scalar(self.name, key)

    def number(self, value: Tensor | str) -> Tensor:
        """A scalar, or the hyper-parameter of this key, in the type of the weight's arithmetic."""
        scalar = self.scalar(value) if isinstance(value, str) else value
        return ops.cast(scalar, np.promote_types(self.variable.dtype, np.float32))

    def complement(self, key: str) -> Tensor:
        return self.number(1 - self.scalar(key))

    def accl(self, number: int, first: Any = 0) -> Tensor:
        """The state Accl for 0, or else Accl1 to Accl3."""
        prefix = (ids.ACCL, ids.ACCL1, ids.ACCL2, ids.ACCL3)[number]
        return self.held.state_of(self, prefix, self._filled(f"accl{max(number, 1)}_type", first))

    def accumulators(self) -> list[Tensor]:
        """One for each local replica, even if they share the weight."""
        zeros, count = self._filled("accum_type", 0), len(self.trained.gradients)
        copies = (self._replace(copy=copy) for copy in range(count))
        return [self.held.state_of(each, ids.ACCUM, zeros, count) for each in copies]

    def counter(self) -> Tensor:
        return self.held.state_of(self, ids.STEP, np.zeros((), np.float32))

    def _filled(self, type_key: str, value: Any) -> Array:
        stated = self.form[type_key]
        dtype = self.variable.dtype if stated == DataType.UNDEFINED else numpy_type(stated)
        return np.broadcast_to(value, sizes(self.variable)).astype(dtype)

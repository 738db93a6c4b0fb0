"""A weight's values on the replicas, and the one array that the host has for them."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, numpy_helper

from benday.training.parallel.replicas import Replicas
from popart.enums import CommGroupType, VariableRetrievalMode
from popart.ids import of_replica
from popart.settings import CommGroup, VariableSettings
from popart.tensors import Array, is_float

GROUPED = "popart.variable_settings:"
"""Starts a key in the model's metadata. An initializer's id follows."""


def note_for(settings: VariableSettings) -> str:
    group = settings.sharedVariableDomain
    return json.dumps([group.type, group.replicaGroupSize, settings.retrievalMode])


def settings_in(notes: Mapping[str, str], weights: Collection[str]) -> dict[str, VariableSettings]:
    found = {}
    for key, text in notes.items():
        if key.startswith(GROUPED) and key.removeprefix(GROUPED) in weights:
            kind, size, retrieval = json.loads(text)
            group, mode = CommGroup(CommGroupType(kind), size), VariableRetrievalMode(retrieval)
            found[key.removeprefix(GROUPED)] = VariableSettings(group, mode)
    return found


@dataclass
class Variable:
    """A model's file has a value for each group, and the host one for each replica that it reads.

    They lie along a first axis, unless there is only one.
    """

    copies: Sequence[str]
    """The variable of the `Ir` that the local replicas share, or one for each."""
    replicas: Replicas
    settings: VariableSettings = field(default_factory=VariableSettings)

    def __post_init__(self) -> None:
        self._groups = self.settings.groups(self.replicas.count)
        numbers = {x: number for number, group in enumerate(self._groups) for x in group}
        self._numbers = [numbers[replica] for replica in range(self.replicas.count)]
        self._mode = self.settings.retrievalMode if self.replicas.count > 1 else None
        self.is_global = len(self._groups) > 1 or self._mode not in (
            None,
            VariableRetrievalMode.OnePerGroup,
        )
        """Whether the host's copy needs more than this process's first replica."""

    def retrieved(self, values: Sequence[Array]) -> Array:
        """The host's copy, from each replica's value. Unless it `is_global`, the first will do."""
        if self._mode is VariableRetrievalMode.AllReplicas:
            return np.stack(values)
        rows = [values[group[0]] for group in self._groups]
        if self._mode is VariableRetrievalMode.AllReduceReplicas and is_float(rows[0].dtype):
            wide = np.stack(values).astype(np.float64)
            rows = [wide[group].mean(0).astype(rows[0].dtype) for group in self._groups]
        return np.asarray(np.stack(rows) if len(rows) > 1 else rows[0])

    def on_replicas(self, host: Array) -> dict[str, Array]:
        if self._mode is VariableRetrievalMode.AllReplicas:
            return dict(zip(self.copies, host[self.replicas.local]))
        if len(self._groups) == 1:
            return dict.fromkeys(self.copies, host)
        return {copy: host[self._numbers[x]] for copy, x in zip(self.copies, self.replicas.local)}

    def stored(self, host: Array) -> Array:
        """The host's copy as a model's file has it."""
        if self._mode is not VariableRetrievalMode.AllReplicas:
            return host
        firsts = [group[0] for group in self._groups]
        return np.asarray(host[firsts if len(firsts) > 1 else 0])

    def restored(self, stored: Array) -> Array:
        """The inverse of `stored`."""
        if self._mode is not VariableRetrievalMode.AllReplicas:
            return stored
        return (stored if len(self._groups) > 1 else stored[None])[self._numbers]


@dataclass
class Layout:
    """How a model's tensors lie on the replicas."""

    replicas: Replicas
    settings: Mapping[str, VariableSettings] = field(default_factory=dict)
    """Of the weights that have their own, if there are several replicas."""

    def copies(self, name: str) -> list[str]:
        """They bear the replicas' global numbers, by which random operators tell them apart."""
        return [of_replica(name, each, self.replicas.count) for each in self.replicas.local]

    def variable(self, weight: str, copies: Sequence[str]) -> Variable:
        """The weight, or some of its optimizer's state."""
        return Variable(copies, self.replicas, self._settings_of(weight))

    def constant(self, weight: TensorProto) -> Array:
        """The host's copy of an initializer, as long as nothing has written to it."""
        return self.variable(weight.name, []).restored(numpy_helper.to_array(weight))

    def on_replicas(self, weight: TensorProto) -> list[TensorProto]:
        variable = self.variable(weight.name, self.copies(weight.name))
        values = variable.on_replicas(self.constant(weight))
        return [numpy_helper.from_array(np.asarray(value)) for value in values.values()]

    def shape_on_replica(self, weight: TensorProto) -> tuple[int, ...]:
        settings = self._settings_of(weight.name)
        return tuple(settings.shapeOnReplica(weight.dims, self.replicas.count, weight.name))

    def _settings_of(self, weight: str) -> VariableSettings:
        return self.settings.get(weight, VariableSettings())

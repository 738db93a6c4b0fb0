"""Pickling an `Ir`, or the part of one that computes a weight.

Plain pickling would recurse along the graph, and symbols are told apart by serial numbers that
belong to one process. So objects are first named by their positions, and then filled in.
"""

from __future__ import annotations

import functools
import io
import itertools
import pickle
from typing import Any

import numpy as np

import benday.ops.host  # noqa: F401  Defines the primitives.
from benday.ir.constants import Constant, Unrounded
from benday.ir.dimensions import Abbreviation, Compound, Symbol, Symbolic, Symbols, example
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.primitive import PRIMITIVES, Primitive
from benday.memory.weights import WeightInitializer
from benday.ops.views import sources

_BY_POSITION = (Ir, Graph, Op, Tensor, Symbols)


class PickledIr:
    """Pickles in place of an `Ir`, and comes back as one."""

    def __init__(self, ir: Ir) -> None:
        self.ir = ir

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        writer = _Writer(file, self.ir)
        # Oldest first, they keep their order, and each finds those before it already written.
        writer.dump(list(self.ir.symbols.abbreviations.values()))
        # The list grows while it is written.
        for each in writer.objects:
            state = dict(vars(each))
            if isinstance(each, Ir):
                state["_serials"] = next(each._serials)
            writer.dump(state)
        listed = [(x.name, x.low, x.high, x.example) for x in self.ir.symbols.symbols]
        return _restore, ([type(each) for each in writer.objects], listed, file.getvalue())


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, ir: Ir) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.objects: list[Any] = [ir, ir.symbols]
        self._positions = {id(each): position for position, each in enumerate(self.objects)}
        self._symbols = {symbol: position for position, symbol in enumerate(ir.symbols.symbols)}

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, Symbol) and not isinstance(value, Abbreviation):
            return "symbol", self._symbols[value]
        if isinstance(value, Primitive):
            return "primitive", value.name
        if not isinstance(value, _BY_POSITION):
            return None
        if self._positions.setdefault(id(value), len(self.objects)) == len(self.objects):
            self.objects.append(value)
        return "object", self._positions[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Unrounded):
            return Unrounded, (value.wide, value.dtype)
        if isinstance(value, Constant):
            return Constant, (value.key, functools.partial(np.asarray, value.read()))
        if isinstance(value, Abbreviation):
            return Abbreviation, (value.name, value.definition, value.owner)
        if isinstance(value, Compound):
            return Compound, (value.function, value.left, value.right)
        if isinstance(value, Symbolic):
            return Symbolic, (value.terms,)
        return NotImplemented


def _restore(types: list[type], listed: list[tuple[str, int, int, int]], states: bytes) -> Ir:
    objects: list[Any] = [object.__new__(each) for each in types]
    symbols = [Symbol(*fields, objects[1]) for fields in listed]
    tables: dict[str, Any] = {"object": objects, "symbol": symbols, "primitive": PRIMITIVES}

    class Reader(pickle.Unpickler):
        def persistent_load(self, name: tuple[str, Any]) -> Any:
            return tables[name[0]][name[1]]

    reader = Reader(io.BytesIO(states))
    reader.load()
    for each in objects:
        vars(each).update(reader.load())
    ir: Ir = objects[0]
    ir._serials = itertools.count(vars(ir)["_serials"])
    return ir


def pickled_initializer(initializer: WeightInitializer) -> bytes:
    """Of its tensors only the way back to the variables is kept, and not their graph."""
    file = io.BytesIO()
    _InitializerWriter(file).dump(initializer)
    return file.getvalue()


class _InitializerWriter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            state = {name: getattr(value, name) for name in ("role", "dtype", "shape", "name")}
            data = value.data if value.role == "constant" else None
            return _blank, (Tensor,), {**state, "producer": value.producer, "data": data}
        if isinstance(value, Op):
            return _blank, (Op,), {**vars(value), "inputs": list(sources(value))}
        if isinstance(value, Constant):
            return Constant, (value.key, functools.partial(np.asarray, value.read()))
        if isinstance(value, Primitive):
            return _primitive, (value.name,)
        if isinstance(value, Symbolic):
            # A weight's sizes are pinned.
            return int, (example(value),)
        return NotImplemented


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _primitive(name: str) -> Primitive:
    return PRIMITIVES[name]

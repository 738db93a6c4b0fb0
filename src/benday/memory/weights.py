"""How to compute a weight's dense value from constants and variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from benday.ir.constants import digest
from benday.ir.dimensions import map_dimensions, pin
from benday.ir.graph import Tensor
from benday.ir.types import Array
from benday.ops.folding import evaluate
from benday.ops.prepared import PACK
from benday.ops.prepared_blocks import PACK_BLOCKS, pack_into
from benday.ops.views import sources

_PACKED_AT_ONCE = 1 << 19
"""Bytes: few enough to be still in the cache when they are copied to their place."""


class WeightInitializer:
    """Equal keys mean equal values, given equal variables."""

    def __init__(self, tensor: Tensor, outer: Mapping[Tensor, Tensor]) -> None:
        self.tensor = tensor
        self.shape = tuple(map(pin, tensor.shape))
        self.size = pin(tensor.size) * tensor.dtype.itemsize
        self._operands: dict[Tensor, list[Tensor]] = {}
        keys: dict[Tensor, str] = {}
        pending = [tensor]
        while pending:
            each = pending[-1]
            op = each.producer
            operands = [outer[each]] if each in outer else list(sources(op)) if op else []
            if missing := [operand for operand in operands if operand not in keys]:
                pending += missing
                continue
            self._operands[pending.pop()] = operands
            if each in outer:
                keys[each] = keys[outer[each]]
            elif op is not None:
                attributes = map_dimensions(op.attributes, pin)
                keys[each] = digest(op.primitive.name, attributes, [keys[x] for x in operands])
            else:
                assert each.data is not None, f"{each} is no weight"
                origin = (each.role, each.name) if each.role == "variable" else each.data.key
                keys[each] = digest(origin, each.type)
        self.key = keys[tensor]
        self.variables = frozenset(each.name for each in keys if each.role == "variable")

    @property
    def is_plain(self) -> bool:
        """Whether the weight is a constant as it stands."""
        return self.tensor.role == "constant"

    def _value(self, wanted: Tensor, variable: Callable[[str], Array]) -> Array:
        values: dict[Tensor, Array] = {}
        for tensor, operands in self._operands.items():
            arrays = [values[operand] for operand in operands]
            if (op := tensor.producer) is not None:
                values[tensor] = evaluate(op.primitive, arrays, map_dimensions(op.attributes, pin))
            elif arrays or tensor.role == "variable":
                values[tensor] = arrays[0] if arrays else variable(tensor.name)
            else:
                assert tensor.data is not None
                values[tensor] = tensor.data.read()
            if tensor is wanted:
                break
        return values[wanted]

    def fill(self, room: Array, variable: Callable[[str], Array]) -> None:
        """Write the weight to `room`, which is its size in bytes."""
        result = room.view(self.tensor.dtype).reshape(self.shape)
        if op := self.tensor.produced_by(PACK_BLOCKS):
            fields = [field.data.read() for field in op.inputs if field.data]
            pack_into(result, fields, op.attributes["layout"], op.attributes["packed"])
            return
        op = self.tensor.produced_by(PACK)
        if op is None or not self.size:
            result[...] = self._value(self.tensor, variable)
            return
        matrix = self._value(op.inputs[0], variable)
        panel, panels = op.attributes["panel"], self.shape[-3]
        step = max(1, _PACKED_AT_ONCE * panels // self.size)
        for start in range(0, panels, step):
            columns = matrix[..., start * panel : (start + step) * panel]
            result[..., start : start + step, :, :] = evaluate(PACK, [columns], op.attributes)

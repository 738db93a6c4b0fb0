"""Everything that training changes, as variables in a session's memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import numpy as np

from benday.ir.constants import Constant
from benday.ir.graph import Ir
from benday.ir.types import FLOAT64, INT64, Array, TensorType, compute_dtype
from benday.memory.arena import aligned
from benday.runtime.session_memory import SessionMemory, Storage, parts

PREFIX = "benday."

STEPS = f"{PREFIX}steps"
UPDATES = f"{PREFIX}updates"
STATEFUL_UPDATES = f"{PREFIX}stateful_updates"
"""Those that went through the optimizer's state. SGD has none until it has a momentum."""
PHASE = f"{PREFIX}phase"
"""How many steps' gradients are pending."""
SEED = f"{PREFIX}seed"
COUNTERS = (STEPS, UPDATES, STATEFUL_UPDATES, PHASE, SEED)
PENDING_WEIGHT = f"{PREFIX}pending_weight"
"""The divisor of their mean: their number, or that of their targets. It too ends with PHASE."""
LAST_SCALE = f"{PREFIX}last_scale"
"""The factor on the last step's loss, if that is dynamic. It is 0 before the first."""
AMOUNTS = (PENDING_WEIGHT, LAST_SCALE)

MASTER = "master"
"""The float32 value of a weight that is stored in a smaller type."""
PENDING = "pending"
"""The sum of the gradients since the last update. It means nothing while PHASE is 0."""
STAGED = "staged"
"""A gradient or a statistic on its way to the other ranks."""
ROWS = "rows"
"""With a sharded optimizer: the memory of a weight or a gradient, as a row for each rank."""
SHARE = "share"
"""This rank's row of that."""

Slots: TypeAlias = Mapping[str, Mapping[str, float]]
"""For each weight, the kinds of the optimizer's state, with their first values."""


def slot(kind: str, weight: str) -> str:
    return f"{PREFIX}{kind}/{weight}"


def wide(type: TensorType) -> TensorType:
    return TensorType(compute_dtype(type.dtype), type.shape)


def sizes(type: TensorType) -> list[int]:
    return [int(extent) for extent in type.shape]


def filled(type: TensorType, value: float) -> Constant:
    """It takes no memory until a program needs the variable."""
    return Constant.of(np.broadcast_to(np.array(value, type.dtype), sizes(type)))


def declare(memory: SessionMemory, first_values: Mapping[str, tuple[TensorType, Constant]]) -> None:
    """Add those of these variables that the session does not have yet."""
    ir = Ir()
    for name, (type, data) in first_values.items():
        ir.main.stored(type, data, name)
    memory.declare(ir)


def declare_model(
    memory: SessionMemory, stored: Mapping[str, tuple[TensorType, Constant]], seed: int
) -> None:
    scalar = TensorType(INT64, ())
    counters = {name: (scalar, filled(scalar, seed * (name == SEED))) for name in COUNTERS}
    real = TensorType(FLOAT64, ())
    declare(memory, {**stored, **counters, **dict.fromkeys(AMOUNTS, (real, filled(real, 0)))})


def declare_slots(
    memory: SessionMemory,
    weights: Mapping[str, TensorType],
    slots: Slots,
    mastered: Collection[str],
    own: Callable[[Array], Array],
) -> None:
    """`weights` has the types of the parts that this rank updates, and `own` cuts those out."""
    values = {}
    for name, type in weights.items():
        # With replicas the pending gradients already have their storage, which is whole.
        for kind, first in {**slots[name], PENDING: 0}.items():
            values[slot(kind, name)] = wide(type), filled(wide(type), first)
        if name in mastered:
            master = own(memory.read(name)).astype(wide(type).dtype)
            values[slot(MASTER, name)] = wide(type), Constant.of(master)
    declare(memory, values)


def first_slots(weights: Mapping[str, TensorType], slots: Slots) -> dict[str, Array]:
    return {
        slot(kind, name): np.broadcast_to(np.array(first, wide(type).dtype), sizes(type))
        for name, type in weights.items()
        for kind, first in slots.get(name, {}).items()
    }


def flatten(memory: SessionMemory, types: Mapping[str, TensorType]) -> list[Storage]:
    """Add these variables, side by side in one flat storage for each type."""
    flats = []
    for dtype in sorted({type.dtype for type in types.values()}, key=str):
        shapes = {name: tuple(sizes(type)) for name, type in types.items() if type.dtype == dtype}
        lengths = [math.prod(shape) * dtype.itemsize for shape in shapes.values()]
        block = memory.backend.allocate(sum(map(aligned, lengths)))
        flats.append(Storage(block, dtype, (block.size // dtype.itemsize,)))
        for (name, shape), part in zip(shapes.items(), parts(block, lengths), strict=True):
            memory.adopt(name, Storage(part, dtype, shape))
    return flats

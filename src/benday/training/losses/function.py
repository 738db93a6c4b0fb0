"""`Loss`: a function of the model's tensors, written with `benday.ops`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benday import ops
from benday.errors import Error, InputError, suggestion
from benday.ir.graph import Graph, Tensor
from benday.ir.types import DType, as_dtype, is_float, is_whole
from benday.runtime.ports import Port


class MisuseError(InputError):
    """A fault of the function that no other feeds would mend."""


class NotLowered(Exception):
    """The function asks for a tensor of the model that the graph does not hold yet."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True)
class Loss:
    """`function(tensors)` gets the model's tensors and the targets by name, and returns the loss.

    `targets` gives the type and shape of each input that the loss adds. In a shape, a string or
    None is a size that may change. A result that is no scalar is summed.
    """

    function: Callable[[Mapping[str, Tensor]], Tensor]
    targets: Mapping[str, tuple[Any, Sequence[int | str | None]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"Loss takes a function, not {self.function!r:.60}",
                hint='for example lambda tensors: ops.reduce_mean(abs(tensors["y"]))',
            )
        if not isinstance(self.targets, Mapping | None):
            raise InputError(f"targets cannot be {self.targets!r:.60}", _TARGETS)
        declared = {name: _declared(name, type) for name, type in (self.targets or {}).items()}
        vars(self).update(targets=declared)

    @property
    def _ports(self) -> list[Port]:
        return [Port(name, dtype, tuple(shape)) for name, (dtype, shape) in self.targets.items()]

    def _describe(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Loss({name}, targets={list(self.targets)})"

    def _build(self, tensors: Tensors) -> Tensor:
        main, written = tensors.main, dict(tensors.main.updates)
        with main:
            result = self.function(tensors)
        if not (isinstance(result, Tensor) and result.graph is main and is_float(result.dtype)):
            found = result.describe() if isinstance(result, Tensor) else f"{result!r:.60}"
            raise MisuseError(
                f"the function of Loss returns {found}, which is no float tensor of this model",
                hint="compute the loss from its argument with benday.ops, and return that",
            )
        if main.updates != written or not main.variables.keys() <= tensors.variables:
            raise MisuseError(
                "the function of Loss makes or writes a variable",
                hint="add new weights to the model, with benday.Builder",
            )
        return result


_TARGETS = 'give a dict such as {"scores": ("float32", ["batch"])}'


def _declared(name: Any, type: Any) -> tuple[DType, tuple[int | str | None, ...]]:
    try:
        dtype, shape = type
        fits = isinstance(name, str) and not isinstance(shape, str)
        if fits and all(isinstance(n, str | None) or (is_whole(n) and n >= -1) for n in shape):
            sizes = (n if isinstance(n, str | None) else None if n < 0 else int(n) for n in shape)
            return as_dtype(dtype), tuple(sizes)
    except (TypeError, ValueError, Error):
        pass
    raise InputError(f"the target {name!r} cannot be {type!r:.60}", _TARGETS)


class Tensors(Mapping[str, Tensor]):
    """The function's argument. Of all `names`, the graph holds only those that are `present`."""

    def __init__(self, main: Graph, names: Collection[str], present: Mapping[str, Tensor]) -> None:
        self.main, self._names, self._present = main, names, present
        self.variables = set(main.variables)
        self.asked: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise MisuseError(
                f"the function of Loss asks for {name!r}, which is neither a tensor of the model's "
                "main graph nor one of its targets",
                hint=suggestion(name, list(self._names)),
            )
        if name not in self._present:
            raise NotLowered(name)
        if name not in self.asked:
            # A tensor of its own, so that a write in place does not reach the model.
            with self.main:
                self.asked[name] = ops.identity(self._present[name])
        return self.asked[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

"""What training asks of a model."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from benday import files
from benday.ir.constants import Constant
from benday.ir.graph import Ir
from benday.ir.types import Array, TensorType
from benday.runtime.feeds import Interface
from benday.training.checksums import checksum
from benday.training.weights.usage import WeightUsage

if TYPE_CHECKING:
    from benday.inference import InferenceSession

StoredTensor: TypeAlias = tuple[TensorType, Constant]


class Source(abc.ABC):
    """A model whose tensors and constants are known by name."""

    adapter_names: tuple[str, ...] = ()
    """The weights that LoRA has added to the given model."""
    identity: str | None = None
    """What stands for the model in the disk cache, if that may hold its programs."""

    def __init__(self, interface: Interface, names: Sequence[str]) -> None:
        self.interface, self.names = interface, dict.fromkeys(names)
        self._checksums: dict[str, int] = {}

    @abc.abstractmethod
    def stored_names(self) -> Collection[str]:
        """Those of the constants that may be weights."""

    @abc.abstractmethod
    def stored(self, name: str) -> StoredTensor: ...

    def types(self, names: Iterable[str]) -> dict[str, TensorType]:
        return {name: self.stored(name)[0] for name in names}

    def checksum(self, name: str) -> int:
        if name not in self._checksums:
            self._checksums[name] = checksum(self.stored(name)[1].read())
        return self._checksums[name]

    @abc.abstractmethod
    def usage(
        self,
        predictions: Sequence[str],
        live: bool,
        targets: Sequence[str] = (),
        stopped: Sequence[str] = (),
    ) -> WeightUsage:
        """Gradients flow back from `predictions`, but not through the `stopped` tensors."""

    @abc.abstractmethod
    def trained_by_first_release(
        self, results: Sequence[str], patterns: Sequence[str] | None
    ) -> list[str]:
        """The weights that a checkpoint of version 1 holds for this problem."""

    @abc.abstractmethod
    def on_the_way(self, names: Sequence[str], results: Sequence[str]) -> dict[str, str]:
        """Those that `results` depend on. A mere second name of such a tensor stands for it."""

    def inputs_for(self, results: Sequence[str]) -> list[str]:
        """The inputs that must be fed to compute them."""
        return [port.name for port in self.interface.inputs]

    def unquantized(self, name: str) -> str | None:
        """The tensor of which this one is the quantized and dequantized form."""
        return None

    @abc.abstractmethod
    def structure(self) -> str:
        """A digest of the model without its weights, for ranks to compare."""

    def wiring(self) -> str | None:
        """A checksum of the nodes, if there is one that saving and other releases leave alone."""
        return None

    @abc.abstractmethod
    def lower(
        self, results: Sequence[str], values: Mapping[str, Array], variables: set[str], **how: Any
    ) -> Ir:
        """`values` are the feeds and measured sizes. `how` holds the settings of the `Importer`."""

    @abc.abstractmethod
    def opened(
        self, session: Callable[..., InferenceSession], weights: Mapping[str, Array]
    ) -> InferenceSession:
        """A `session` on the model with these weights."""

    @abc.abstractmethod
    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Array]) -> None: ...

    def require_harmless(self, path: Path) -> None:
        """Refuse to write anything but a model over the files that this one came from."""
        files.require_writable(path)

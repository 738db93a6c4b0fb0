"""`NodeArg`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benday.inference import InferenceSession
    from benday.runtime.ports import ValueInfo


class NodeArg:
    """An input or an output. Its shape is found on demand, since most callers want only names."""

    def __init__(self, info: ValueInfo, infer: Callable[[str], ValueInfo] | None = None) -> None:
        self.name, self.type = info.name, info.type
        self._info, self._infer = info, infer

    @property
    def shape(self) -> list[int | str | None]:
        """A number, a name or None for each axis. It is empty too if the rank is unknown."""
        return list((self._info if self._infer is None else self._infer(self.name)).shape)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def outputs_of(session: InferenceSession) -> list[NodeArg]:
    infer = _Inference(session)
    return [NodeArg(info, infer) for info in session.get_outputs()]


class _Inference:
    """Infers all the outputs when the first is asked for."""

    def __init__(self, session: InferenceSession) -> None:
        self._source: InferenceSession | dict[str, ValueInfo] = session

    def __call__(self, name: str) -> ValueInfo:
        source = self._source
        if not isinstance(source, dict):
            source = self._source = {info.name: info for info in source.infer_outputs()}
        return source[name]

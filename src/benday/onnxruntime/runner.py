"""The runs of a stand-in session, with ONNX Runtime's checks and errors."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import benday
from benday.errors import suggestion
from benday.onnxruntime import errors
from benday.onnxruntime.options import RunOptions
from benday.onnxruntime.values import OrtValue

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.onnxruntime.profiling import Trace


class Runner:
    """Kept apart, since subclasses of the session take any name that ONNX Runtime leaves free."""

    def __init__(self, session: benday.InferenceSession, trace: Trace | None) -> None:
        self.session, self.trace = session, trace
        self.output_names = [x.name for x in session.get_outputs()]
        self.output_types = {x.name: x.type for x in session.get_outputs()}
        self._required = {x.name for x in session.get_inputs() if not x.type.startswith("optional")}
        self._dtypes = {name: port.dtype for name, port in session._interface.ports.items()}

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        into: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        if type(feeds) is not dict or len(feeds) < len(self._dtypes):
            self.require_fed(feeds)
        dtypes = self._dtypes
        for name, value in feeds.items():
            if type(value) is not np.ndarray or value.dtype != dtypes.get(name):
                feeds = self._unwrapped(feeds)
                break
        if names is not None:
            names = self.wanted(names)
        if options is not None and not isinstance(options, RunOptions):
            raise TypeError(f"run_options cannot be {options!r:.60}: give a RunOptions, or None")
        stop = None if options is None else options._is_terminated
        trace = self.trace
        start = 0 if trace is None else time.time_ns()
        try:
            results = self.session.run(names, feeds, stop=stop, into=into)
        except benday.Error as error:
            self.require_fed(feeds)
            raise errors.translated(error) from None
        if trace is not None:
            trace.add_run(start)
        return results

    def wanted(self, names: Sequence[str] | None) -> Sequence[str] | None:
        """None for all the outputs, so that both ways to ask for them share their programs."""
        if names is None or (type(names) is list and names == self.output_names):
            return None
        if isinstance(names, str) or not hasattr(names, "__iter__"):
            raise TypeError(f"the outputs cannot be {names!r:.60}: give a list of names, or None")
        listed = list(names)
        for name in listed:
            if name not in self.output_types:
                raise _unknown("output", name, self.output_names)
        return listed

    def _unwrapped(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Without OrtValues and Nones. It refuses the arrays that only Benday would convert."""
        values = {}
        for name, value in feeds.items():
            if isinstance(value, OrtValue):
                value = value._value
            if value is None:
                continue
            wanted = self._dtypes.get(name)
            is_integers = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
            if is_integers and wanted is not None and value.dtype.newbyteorder("=") != wanted:
                raise errors.InvalidArgument(
                    f"input {name!r} must be {wanted.name}, not {value.dtype.name}",
                    hint=f"cast it with .astype({wanted.name!r}) if that is meant",
                )
            values[name] = value
        self.require_fed(values)
        return values

    def require_fed(self, feeds: Mapping[str, Any]) -> None:
        if not hasattr(feeds, "keys"):
            raise TypeError(f"the feeds must be a dict, not a {type(feeds).__name__}")
        if missing := self._required.difference(feeds.keys()):
            raise errors.MissingInputs(
                f"the inputs {sorted(missing)} are not among the feeds {list(feeds)}", "add them"
            ) from None

    def require_input(self, name: str) -> None:
        if name not in self._dtypes:
            raise _unknown("input", name, list(self._dtypes))


def _unknown(kind: str, name: object, known: Sequence[str]) -> errors.InvalidArgument:
    return errors.InvalidArgument(
        f"the model has no {kind} named {name!r}", suggestion(name, known)
    )

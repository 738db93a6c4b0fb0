"""A node that NumPy computes, as plain data: running it needs no parsed model."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from benday.ir.types import Array
from benday.onnx_io.importer import unrounded
from benday.onnx_io.ropes import listed
from benday.runtime.inspection import KernelInfo, Timing


class HostCall(NamedTuple):
    name: str
    operator: str
    inputs: tuple[str, ...]
    function: Callable[..., Any]
    """With the node's attributes bound."""
    takes: Literal["declared types", "ropes", "any floats"]
    constants: Mapping[str, Array] = {}
    """Inputs that need not be read from the model."""

    def run(self, operands: Sequence[Any], timings: list[Timing] | None) -> Sequence[Any]:
        start = time.perf_counter()
        with np.errstate(all="ignore"):
            if self.takes == "declared types":
                results = self.function(*unrounded.rounded(list(map(listed, operands))))
            elif self.takes == "ropes":
                results = self.function(*operands)
            else:
                results = unrounded.call(self.function, list(map(listed, operands)))
        if timings is not None:
            kernel = KernelInfo("host", (self.name,), (self.operator,), 0, 0, None)
            timings.append(Timing(kernel, 1, time.perf_counter() - start))
        return results if type(results) is tuple else [results]

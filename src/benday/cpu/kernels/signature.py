"""A kernel's interface: its arguments and its identity."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from benday.codegen.operands import checks, first_byte, immediate, traffic
from benday.cpu.codegen.builder import Code, Routine
from benday.cpu.codegen.values import Value
from benday.cpu.kernel import PARAMETERS, NativeKernel
from benday.cpu.kernels.access import TensorAccess
from benday.ir.constants import digest
from benday.ir.dimensions import (
    Dim,
    Symbol,
    map_dimensions,
    source,
    symbols_of,
)
from benday.ir.graph import Op, Tensor
from benday.ir.primitive import Kind
from benday.ir.strides import placement
from benday.ir.types import DType
from benday.memory.placement import KernelSummary
from benday.ops import views
from benday.ops.groups import Group


@functools.cache
def _name_of(dtype: DType) -> str:
    """NumPy works it out anew each time."""
    return dtype.name


class KernelSignature:
    """Everything that a group's code depends on, so that equal kernels are compiled once.

    A generator may read ops, attributes, types, strides and the bounds of symbols, which are all in
    the name. Anything else must reach it through a field of this class that is in the name too.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.symbols: dict[Symbol, str] = {}
        self.stored: dict[Tensor, int] = {}
        self.variables: list[Tensor] = []
        """Those of `stored` that last from one run to the next."""
        self.checks = checks(group)
        self.indexes_freely = any(op.kind in (Kind.INDEXED, Kind.VIEW) for op in group.ops)
        """Whether some read needs true indices, not only their product with strides."""
        self._numbers: dict[Tensor, int] = {}
        self._spelled: dict[Dim, str] = {}
        self._key: list[Any] = [group.form.name, [len(link.ops) for link in group.links]]
        for op in group.ops:
            self._note_op(op)
        for tensor in group.results:
            self._note_storage(tensor)
        self._key.append(map_dimensions((group.shape, group.axes), self._spell))
        # Generators drop the checks that bounds make needless.
        self._key += [(symbol.low, symbol.high) for symbol in self.symbols]
        self.digest = digest(self._key)

    def _spell(self, dim: Dim) -> str:
        if dim not in self._spelled:
            for symbol in sorted(symbols_of(dim), key=lambda each: each.key):
                self.symbols.setdefault(symbol, f"s{len(self.symbols)}")
            self._spelled[dim] = source(dim, self.symbols.__getitem__)
        return self._spelled[dim]

    def _note(self, tensor: Tensor, *facts: Any) -> None:
        number = self._numbers.setdefault(tensor, len(self._numbers))
        self._key.append(
            map_dimensions((number, _name_of(tensor.dtype), tensor.shape, *facts), self._spell)
        )

    def _note_storage(self, tensor: Tensor) -> None:
        self.stored[tensor] = len(self.stored)
        lasts = tensor.role == "variable"
        self.variables += [tensor] * lasts
        self._note(tensor, "stored", placement(tensor).strides, lasts)

    def _note_op(self, op: Op) -> None:
        for tensor in views.sources(op):
            if tensor in self._numbers:
                continue
            if tensor.strided is None:
                assert tensor.producer is not None
                self.indexes_freely = True
                self._note_op(tensor.producer)
            else:
                self._note_storage(tensor)
                self._key.append(immediate(tensor))
        attributes = {name: value for name, value in op.attributes.items() if name != "message"}
        operands = [self._numbers[tensor] for tensor in views.sources(op)]
        self._note(op.result, op.primitive.name, operands, attributes)

    def kernel(
        self,
        kind: str,
        body: Callable[[TensorAccess, Value, Value], None],
        *,
        units: Dim,
        work: Dim,
        scratch: Dim = 0,
        operations: Dim = 0,
        needs: Sequence[Routine] = (),
    ) -> NativeKernel:
        """`body(memory, first, last)` writes the code for a range of units."""

        def emit(code: Code, arguments: Value, *rest: Value) -> None:
            first, last, room, failure = rest
            if units != 0:
                body(TensorAccess(self, code, arguments, room, failure), first, last)

        routine = Routine(f"{kind}_{self.digest}", PARAMETERS, emit, tuple(needs))
        summary = KernelSummary(kind, operations, traffic(self.group, self.stored), self.checks)
        symbols = list(self.symbols)
        return NativeKernel(routine, self._pointers(), symbols, units, work, scratch, summary)

    def _pointers(self) -> list[tuple[Tensor, Dim]]:
        return list(map(first_byte, self.stored))

    def describes(self, kernel: NativeKernel) -> bool:
        """Whether the kernel was made from this signature, and not from one of another group."""
        own = kernel.routine.name.endswith(self.digest) and kernel.pointers == self._pointers()
        return own and kernel.symbols == list(self.symbols)

    def like(self, kernel: NativeKernel) -> NativeKernel:
        """This group's kernel, given that of one with the same digest and symbols."""
        summary = kernel.summary._replace(checks=self.checks)
        return replace(kernel, pointers=self._pointers(), summary=summary)


def once_for_equal_groups(
    generate: Callable[[Group], NativeKernel],
) -> Callable[[Group], NativeKernel]:
    """Equal layers differ only in their pointers, so only the first is worked out."""
    known: dict[tuple[Any, ...], NativeKernel] = {}

    def kernel_of(group: Group) -> NativeKernel:
        signature = KernelSignature(group)
        key = signature.digest, *signature.symbols
        if key in known:
            return signature.like(known[key])
        kernel = generate(group)
        if signature.describes(kernel):
            known[key] = kernel
        return kernel

    return kernel_of

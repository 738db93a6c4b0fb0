"""The kernel generators. `generate` picks the one for a group."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from benday.cuda.codegen.builder import named
from benday.cuda.kernel import CudaKernel, Launch
from benday.cuda.kernels.elements import generate_concat, generate_elements
from benday.cuda.kernels.rows import Rows
from benday.cuda.target import CudaTarget
from benday.ir.graph import Tensor
from benday.ops.groups import Form, Group

_BY_PRIMITIVE: dict[str, Callable[[Group, CudaTarget], CudaKernel]] = {
    "Concat": generate_concat,
}

_GUARD = "    if tl.load(failure) != 0:\n        return\n"


def generate(
    group: Group, target: CudaTarget, *, guarded: bool = False, unaligned: Collection[Tensor] = ()
) -> CudaKernel:
    """If `guarded`, it does nothing after a failure. `unaligned` roots may start at any element."""
    kernel = _generator(group)(group, target)
    return kernel._replace(launches=[_adapted(x, guarded, unaligned) for x in kernel.launches])


def _generator(group: Group) -> Callable[[Group, CudaTarget], CudaKernel]:
    for op in group.ops:
        if op.primitive.name in _BY_PRIMITIVE:
            return _BY_PRIMITIVE[op.primitive.name]
    if group.form is Form.ROWS:
        return lambda group, target: Rows(group, target).kernel()
    return generate_elements


def _adapted(launch: Launch, guarded: bool, unaligned: Collection[Tensor]) -> Launch:
    source = launch.source
    unsure = {n for n, (root, _) in enumerate(launch.pointers) if root in unaligned}
    source = source._replace(divisible=tuple(n for n in source.divisible if n not in unsure))
    if guarded:
        header = rf"def {source.name}\(.*\):\n"
        source = source._replace(text=re.sub(header, lambda line: line[0] + _GUARD, source.text))
    return launch if source == launch.source else launch._replace(source=named(source))

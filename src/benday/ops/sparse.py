"""What a gradient rule gives for an operand of which its op read only a part.

Each stands for a tensor of the operand's shape that is zero but for `values`. `autodiff/sums.py`
adds them up without making those zeros.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from benday.ir.dimensions import Shape
    from benday.ir.graph import Tensor


class Sliced(NamedTuple):
    """`values` lie where a Slice with these attributes reads."""

    values: Tensor
    starts: Shape
    steps: tuple[int, ...]


class Gathered(NamedTuple):
    """`values` lie where a Gather with these indices reads, and add up where they meet."""

    values: Tensor
    indices: tuple[Tensor, ...]
    follows: tuple[int | None, ...]
    read: Tensor | None = None
    """Booleans that broadcast as the indices do: false for a branch or a trip that did not run.

    The values there are zero, and the indices mean nothing.
    """


Sparse: TypeAlias = Sliced | Gathered

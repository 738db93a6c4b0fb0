"""A sum over the rows of a model's logits."""

from __future__ import annotations

from collections.abc import Callable

from benday import ops
from benday.ir.graph import Tensor
from benday.ops.elementwise import to_compute_type


def summed(
    terms: Callable[[Tensor, Tensor, int], Tensor], logits: Tensor, labels: Tensor, axis: int
) -> Tensor:
    """The sum of `terms(logits, labels, axis)`, whose value for a row depends on no other row.

    The classes lie on `axis`, where `labels` has the extent 1.
    """
    return ops.reduce_sum(terms(to_compute_type(logits), labels, axis))

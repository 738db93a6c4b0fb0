"""Reductions, running totals and selection."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from benday import ops
from popxl.op import Native, compute, compute_all
from popxl.ops.meanings import as_in_popart, graphcore, onnx
from popxl.tensor import Tensor
from popxl.utils import integers


def _reduction(name: str, operator: str) -> Callable[..., Tensor]:
    meaning = graphcore if operator == "ReduceMedian" else as_in_popart

    def op(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        axes = None if axis is None else list(integers(axis))

        def function(x: Native) -> Native:
            return meaning(operator, x, axes=axes, keepdims=int(keepdims))

        return compute(name, function, t)

    op.__name__ = op.__qualname__ = name
    return op


sum = _reduction("sum", "ReduceSum")
mean = _reduction("mean", "ReduceMean")
prod = _reduction("prod", "ReduceProd")
max = _reduction("max", "ReduceMax")
min = _reduction("min", "ReduceMin")
median = _reduction("median", "ReduceMedian")
l1 = _reduction("l1", "ReduceL1")
l2 = _reduction("l2", "ReduceL2")
sumsquare = _reduction("sumsquare", "ReduceSumSquare")
logsum = _reduction("logsum", "ReduceLogSum")
logsumexp = _reduction("logsumexp", "ReduceLogSumExp")


def _position(operator: str, t: Tensor, dim: int, keepdim: bool) -> Tensor:
    def function(x: Native) -> Native:
        return ops.cast(onnx(operator, x, axis=dim, keepdims=int(keepdim)), "int32")

    return compute(operator.lower(), function, t)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMax", t, dim, keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("ArgMin", t, dim, keepdim)


def lamb_square(t: Tensor) -> Tensor:
    """The sum of all squares, as float32."""

    def function(x: Native) -> Native:
        return onnx("ReduceSumSquare", ops.cast(x, "float32"), keepdims=0)

    return compute("lamb_square", function, t)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return compute("cumsum", lambda x: onnx("CumSum", x, x.graph.constant(dim, "int64")), t)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Values and their int32 indices. They are always sorted."""

    def function(x: Native) -> list[Native]:
        order = ops.top_indices(x, int(k), axis, largest=bool(largest))
        return [ops.take_along_axis(x, order, axis, checked=False), ops.cast(order, "int32")]

    values, indices = compute_all("topk", function, t)
    return values, indices


def histogram(t: Tensor, levels: Sequence[float], absolute_of_input: bool) -> Tensor:
    """Counts, as uint32, for one more bin than `levels`. A bin includes its lower level."""
    bounds = [float(level) for level in levels]
    if bounds != sorted(bounds):
        raise ValueError(f"the levels {bounds} must ascend")

    def function(x: Native) -> Native:
        flat, graph = ops.reshape(abs(x) if absolute_of_input else x, [x.size]), x.graph
        edges = graph.constant(bounds, x.dtype if x.dtype.kind == "f" else "float64")
        bins = graphcore("Bucketize", flat, edges, right=1)
        counts, one = graph.zeros("uint32", [len(bounds) + 1]), graph.constant(1, "uint32")
        return ops.put(counts, bins, one, reduction="add", checked=False)

    return compute("histogram", function, t)

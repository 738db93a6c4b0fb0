"""Connectionist temporal classification."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from benday import ops
from benday.errors import InputError
from benday.ir.dimensions import Dim, Shape, example, guard
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64, Array, DType, is_float
from benday.ops.elementwise import to_compute_type
from benday.training.arguments import whole
from benday.training.graphs import row_mask
from benday.training.losses.comparisons import Comparison, Given, sizes_of
from benday.training.losses.logits import before_softmax

NEVER = -1e30
"""The logarithm of probability 0. Minus infinity would make the gradients NaN."""


@dataclass(frozen=True)
class CTC(Comparison):
    """As `torch.nn.functional.ctc_loss`, for logits and a padded row of labels for each example."""

    input_lengths: str | None = None
    """The name of each example's number of frames. By default all frames count."""
    target_lengths: str | None = None
    """The name of its number of labels. By default they end at a blank or a negative number."""
    _: KW_ONLY
    blank: int = 0
    zero_infinity: bool = False
    """Whether an example with too few frames for its labels has no loss. Else it is an error."""
    batch_first: bool | None = None
    """[batch, time, classes], or [time, batch, classes]. By default the sizes tell."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(x, str | None) for x in (self.input_lengths, self.target_lengths)):
            raise InputError(
                "CTC takes the names of the lengths, which are then fed with each batch",
                hint='for example input_lengths="frames"',
            )
        vars(self).update(blank=whole("blank", self.blank, 0))

    @property
    def _targets(self) -> list[str]:
        return [x for x in (self.target, self.input_lengths, self.target_lengths) if x is not None]

    @property
    def _has_labels(self) -> bool:
        return True

    def _target_type(self, name: str, prediction: Tensor) -> tuple[DType, Shape]:
        raise InputError(f"the shape of {name!r} is not known", hint="give its sizes in `shapes`")

    def _count(self, target: Array) -> float:
        return len(target) if target.ndim else 1

    def _for_probabilities(self, prediction: Tensor) -> tuple[Comparison, Tensor] | None:
        logits = before_softmax(prediction, prediction.rank - 1)
        return None if logits is None else (self, logits)

    def _build(self, prediction: Tensor, given: Given) -> Tensor:
        targets, counted = given.targets, given.counted
        labels = targets[self.target]
        logs = ops.log_softmax(to_compute_type(self._by_time(prediction, labels)), -1)
        time, rows, classes = logs.shape
        if not guard(classes, ">", self.blank):
            raise InputError(
                f"blank is {self.blank}, but {self.prediction!r} has {example(classes)} classes"
            )
        labels, lengths = self._labels(targets, classes)
        frames = ops.broadcast(ops.dimensions(logs.graph, time), (rows, 1))
        if self.input_lengths is not None:
            frames = self._lengths(targets, self.input_lengths, rows, time, "frames")
        terms = -log_likelihood(logs, labels, frames, lengths, self.blank)[0]
        impossible, mask = terms > -NEVER / 2, row_mask(counted, terms)
        if not self.zero_infinity:
            message = (
                f"a row of {self.target!r} has more labels than its frames can spell, with a blank "
                "between equal ones; leave such rows out, or give CTC zero_infinity=True"
            )
            refused = impossible if mask is None else impossible & mask
            terms = ops.require(terms, ~refused, message)
        terms = ops.where(impossible, 0, terms)
        if self.reduction == "mean":
            terms = terms / ops.cast(ops.maximum(lengths, 1), terms.dtype)
        return self._of_rows(terms, counted)

    def _by_time(self, prediction: Tensor, labels: Tensor) -> Tensor:
        """As [time, batch, classes]."""
        shapes = (
            f"{self.prediction!r} has the shape {sizes_of(prediction.shape)}, and "
            f"{self.target!r} {sizes_of(labels.shape)}"
        )
        allowed = (0, 1) if self.batch_first is None else (0 if self.batch_first else 1,)
        axes = [
            axis
            for axis in (allowed if (prediction.rank, labels.rank) == (3, 2) else ())
            if example(prediction.shape[axis]) == example(labels.shape[0])
        ]
        if not axes:
            raise InputError(
                f"{shapes}, which do not fit",
                hint="CTC takes logits of [batch, time, classes] or [time, batch, classes], and "
                "labels of [batch, length], padded with -100",
            )
        if len(axes) > 1 and example(labels.shape[0]) > 1:
            raise InputError(
                f"{shapes}, so either of the first two axes could be the batch's",
                hint="give CTC batch_first=True or batch_first=False",
            )
        guard(prediction.shape[axes[0]], "==", labels.shape[0])
        return ops.move_axis(prediction, axes[0], 1)

    def _labels(self, targets: Mapping[str, Tensor], classes: Dim) -> tuple[Tensor, Tensor]:
        """The labels, padded with blanks, and a column of their numbers."""
        labels = _integers(targets, self.target)
        rows, most = labels.shape
        is_label = (labels >= 0) & ~ops.equal(labels, self.blank)
        if self.target_lengths is None:
            lengths = ops.reduce_sum(ops.cast(is_label, INT64), 1, keepdims=True)
        else:
            lengths = self._lengths(targets, self.target_lengths, rows, most, "labels")
        inside = ops.iota(labels.graph, most) < lengths
        message = (
            f"{self.target!r} has a label that is no class of {self.prediction!r}, or is the "
            f"blank, {self.blank}; padding belongs at the end of a row"
        )
        labels = ops.require(labels, ~inside | is_label & (labels < classes), message)
        return ops.where(inside & is_label & (labels < classes), labels, self.blank), lengths

    def _lengths(
        self, targets: Mapping[str, Tensor], name: str, rows: Dim, most: Dim, of: str
    ) -> Tensor:
        lengths = _integers(targets, name)
        if not guard(lengths.size, "==", rows):
            raise InputError(
                f"{name!r} has the shape {sizes_of(lengths.shape)}",
                hint=f"give a length for each of the {example(rows)} rows",
            )
        lengths = ops.reshape(lengths, (rows, 1))
        message = f"{name!r} has a length that is negative, or more than the number of {of}"
        return ops.require(lengths, (lengths >= 0) & (lengths <= most), message)


def _integers(targets: Mapping[str, Tensor], name: str) -> Tensor:
    if is_float(targets[name].dtype):
        raise InputError(f"{name!r} must be integers, not {targets[name].dtype.name}")
    return ops.cast(targets[name], INT64)


def log_likelihood(
    logs: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """The forward algorithm, over the states blank, first label, blank, second label and so on.

    `logs` is [time, rows, classes], `labels` is padded with blanks, and `frames` and `lengths` are
    columns. The results are a column for the rows, and each state's value after its last frame.
    """
    main, (time, rows, _) = logs.graph, logs.shape
    count = 2 * labels.shape[1] + 1
    position = ops.iota(main, count)
    spread = ops.take(ops.pad(labels, [0, 0], [0, 1], blank), position >> 1, 1, checked=False)
    states = ops.where(ops.equal(position & 1, 1), spread, blank)
    # A path may skip the blank between two labels that differ.
    may_skip = ~ops.equal(states, _moved(states, 2, blank))
    chosen = ops.take_along_axis(logs, ops.broadcast(states, (time, rows, count)), 2, checked=False)
    emitted = ops.maximum(chosen, NEVER)

    with main.ir.create_graph("ctc") as body:
        trip, going = body.input(None, INT64, ()), body.input(None, BOOL, ())
        before = body.input(None, logs.dtype, (rows, count))
        skipping = ops.where(may_skip, _moved(before, 2, NEVER), NEVER)
        arriving = _log_sum([before, _moved(before, 1, NEVER), skipping])
        after = arriving + ops.take(emitted, trip, checked=False)
        body.outputs = [going, ops.where(trip < frames, after, before)]
    # Before the first frame, every path stands at the first blank.
    first = ops.where(ops.equal(position, 0), main.constant(0, logs.dtype), NEVER)
    (last,) = ops.loop(body, [ops.broadcast(first, (rows, count))], time)
    ends = (last, _moved(last, 1, NEVER))
    return _log_sum([ops.take_along_axis(x, lengths * 2, 1) for x in ends]), last


def _moved(x: Tensor, by: int, filler: float) -> Tensor:
    """Each row, moved to the right."""
    return ops.narrow(ops.pad(x, [0, by], [0, 0], filler), 1, 0, x.shape[1])


def _log_sum(logs: Sequence[Tensor]) -> Tensor:
    peak = logs[0]
    for each in logs[1:]:
        peak = ops.maximum(peak, each)
    peak = ops.stop_gradient(peak)
    shares = [ops.exp(each - peak) for each in logs]
    return peak + ops.log(sum(shares[1:], shares[0]))

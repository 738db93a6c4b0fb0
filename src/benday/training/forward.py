"""The forward pass of a training graph: the model's tensors, and the loss that is made of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from benday import ops
from benday.errors import InputError
from benday.ir.dimensions import Dim, example
from benday.ir.editing import redirect
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import INT64, Array, is_float
from benday.ops.views import STOP_GRADIENT
from benday.runtime.feeds import require_fed
from benday.runtime.ports import Port
from benday.training import graphs
from benday.training.losses import Comparison, CrossEntropy
from benday.training.losses.comparisons import Given
from benday.training.losses.function import Loss, NotLowered, Tensors
from benday.training.sources import Source
from benday.training.weights import ties

AnyLoss: TypeAlias = Comparison | Loss | str


def added_inputs(loss: AnyLoss, source: Source) -> list[Port]:
    """The targets that the model does not have."""
    if isinstance(loss, str):
        return []
    if isinstance(loss, Loss):
        ports = loss._ports
    else:
        ports = [Port(name, INT64 if loss._has_labels else None, None) for name in loss._targets]
    return [port for port in ports if port.name not in source.names]


class Lowered(NamedTuple):
    main: Graph
    tensors: dict[str, Tensor]
    """By name: all of the model's that the graph holds."""
    sources: dict[str, Tensor]
    """The inputs and variables as they are before any gradient is stopped."""


@dataclass
class Forward:
    """`how` holds the settings of the `Importer`."""

    source: Source
    values: Mapping[str, Array]
    variables: set[str] = field(default_factory=set)
    tied: Mapping[str, ties.Tie] = field(default_factory=dict)
    stopped: Sequence[str] = ()
    how: Mapping[str, Any] = field(default_factory=dict)

    def lower(self, names: Sequence[str]) -> Lowered:
        source, values = self.source, self.values
        require_fed(source.inputs_for(names), values)
        # As results they get tensors of their own, where an Identity would share its operand's.
        stopped = [x for x in self.stopped if set(source.inputs_for([x])) <= values.keys()]
        results = list(dict.fromkeys([*names, *stopped]))
        main = source.lower(results, values, self.variables, **self.how).main
        sources = {**main.variables, **{tensor.name: tensor for tensor in main.inputs}}
        tensors = {x: each for x, each in main.names.items() if each.role != "input"}
        tensors |= sources | dict(zip(results, main.outputs, strict=True))
        ties.apply(main, self.tied)
        detached = _detach(main, [tensors[name] for name in stopped])
        return Lowered(main, {x: detached.get(each, each) for x, each in tensors.items()}, sources)

    def with_loss(
        self, loss: AnyLoss, names: Sequence[str], wrt: Sequence[str], scores: bool
    ) -> tuple[Lowered, list[Tensor]]:
        """The loss and, with `scores`, the number of right labels.

        `names` has what the loss reads, and `wrt` those of them whose gradients will be taken.
        """
        if isinstance(loss, Loss):
            lowered, _, terms = self.traced(loss, list(names))
        else:
            lowered = self.lower(names)
        main, rows = lowered.main, self.values.get(graphs.COUNTED)
        counted = None if rows is None else main.input(graphs.COUNTED, rows.dtype, rows.shape)
        with main.ir.origin("loss"):
            if isinstance(loss, Loss):
                return lowered, [graphs.total(terms, counted)]
            if isinstance(loss, str):
                return lowered, [graphs.total(lowered.tensors[loss], counted)]
            loss, prediction, targets = self._compared(loss, lowered)
            given = Given(targets, counted, [lowered.tensors[name] for name in wrt])
            results = [loss._build(prediction, given)]
            if scores:
                assert isinstance(loss, CrossEntropy)
                results.append(loss._right(prediction, given))
            return lowered, results

    def traced(self, loss: Loss, names: list[str]) -> tuple[Lowered, Tensors, Tensor]:
        """The function's argument and result. Each tensor that `names` has to gain is a new try."""
        while True:
            lowered = self.lower(names)
            main, ports = lowered.main, added_inputs(loss, self.source)
            targets = {port.name: self._declared(main, port) for port in ports}
            tensors = Tensors(main, self.source.names | targets, lowered.tensors | targets)
            try:
                with main.ir.origin("loss"):
                    return lowered, tensors, loss._build(tensors)
            except NotLowered as missing:
                names.append(missing.name)

    def _compared(
        self, loss: Comparison, lowered: Lowered
    ) -> tuple[Comparison, Tensor, dict[str, Tensor]]:
        tensors, prediction = lowered.tensors, lowered.tensors[loss.prediction]
        if not is_float(prediction.dtype):
            raise InputError(f"the prediction {prediction.describe()} is no float tensor")
        targets = {
            name: ops.stop_gradient(tensors.get(name) or self._target(loss, name, prediction))
            for name in dict.fromkeys(loss._targets)
        }
        unquantized = self.source.unquantized(loss.prediction)
        adapted = loss._for_probabilities(tensors[unquantized] if unquantized else prediction)
        return (*(adapted or (loss, prediction)), targets)

    def _target(self, loss: Comparison, name: str, prediction: Tensor) -> Tensor:
        main = prediction.graph
        if name not in self.values:
            return main.input(name, *loss._target_type(name, prediction))
        value = self.values[name]
        return self._declared(main, Port(name, value.dtype, (None,) * value.ndim))

    def _declared(self, main: Graph, port: Port) -> Tensor:
        """A new input. A size that has the name and the value of one of the model's is that one."""
        assert port.shape is not None
        symbols, fed = main.ir.symbols, self.values.get(port.name)
        shape: list[Dim] = []
        for axis, size in enumerate(port.shape):
            known = [x.dim for x in symbols.symbols if x.name == size]
            if isinstance(size, int):
                shape.append(size)
            elif known and (fed is None or example(known[0]) == fed.shape[axis]):
                shape.append(known[0])
            elif fed is not None:
                shape.append(symbols.new(size or f"{port.name}[{axis}]", fed.shape[axis]))
            else:
                raise InputError(
                    f"the shape of the target {port.name!r}, {list(port.shape)}, is not fixed",
                    hint="give its sizes in `shapes`",
                )
        return main.input(port.name, port.dtype, shape)


def _detach(main: Graph, tensors: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Let the readers of these tensors read copies, through which no gradient flows."""
    detached = {x: Tensor(main, x.type) for x in tensors if x.role != "constant"}
    if not detached:
        return detached
    redirect(main.ops, detached)
    stops = {x: Op(STOP_GRADIENT, [x], [copy], {}) for x, copy in detached.items()}
    ordered = [stop for x, stop in stops.items() if x.producer is None]
    for op in main.ops:
        ordered += [op, *(stops[x] for x in op.outputs if x in stops)]
    main.ops = ordered
    for tensor, copy in detached.items():
        copy.dims = tensor.dims
    return detached

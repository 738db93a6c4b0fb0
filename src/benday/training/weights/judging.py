"""The one place that decides whether a constant of an ONNX model is a weight.

The evidence counts in this order: whether a gradient reaches the constant, the exporter's
metadata, what the operators say of their inputs, and last its name, values and surroundings.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from benday.errors import UnsupportedError
from benday.ir.types import Array, is_float
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.importer.resolver import Resolver
from benday.training.weights import contents, operands, origins, provenance, ties
from benday.training.weights.dataflow import Dataflow, Use
from benday.training.weights.roles import Roles
from benday.training.weights.usage import (
    LITERAL,
    ONLY_TARGET,
    SCALAR,
    STOPPED,
    UNUSED,
    Verdict,
    WeightUsage,
)


def usage_in_model(
    operators: Resolver,
    held: Mapping[str, Any],
    predictions: Sequence[str],
    targets: Sequence[str],
    stopped: Collection[str],
    live: bool,
) -> WeightUsage:
    """`held` has the main graph's constants. With `live`, running statistics are written."""
    flow = Dataflow(operators, [*predictions, *targets])
    ends = {name: STOPPED.format(name) if name in stopped else None for name in predictions}
    judge = _Judge(operators, held, flow, dict.fromkeys(targets, ONLY_TARGET) | ends, stopped)
    usage = WeightUsage({name: judge.verdict(name) for name in held})
    usage.ties = judge.ties(usage.select(None))
    usage.origins = {name: origins.of(name, flow, judge.provenance) for name in judge.types}
    usage.lost_parameters = judge.provenance.lost_parameters(held)
    for node in flow.nodes:
        if node.kind == ("", "BatchNormalization"):
            usage.normalizes_batches = True
            if live:
                usage.statistics += _statistics(node, flow, usage)
    return usage


def _statistics(node: ModelNode, flow: Dataflow, usage: WeightUsage) -> list[str]:
    # Those that the graph computes from the batch need no keeping.
    stored = [name for name in node.inputs[3:] if name not in flow.varying]
    if (mode := node.attributes.get("training_mode")) and mode.i:
        stored = [name for name in stored if name in usage.verdicts]
    for name in stored:
        own = name in usage.verdicts and not usage.verdicts[name].has_gradient
        if not own or flow.callers[node] or name in usage.statistics or stored.count(name) > 1:
            raise UnsupportedError(
                f"{node.describe()} cannot keep live statistics: {name.split(chr(0))[0]!r} is no "
                "constant that it alone uses, in the main graph",
                hint='export the model without functions or merging equal weights, or use "frozen"',
            )
    return stored


class _Judge:
    """Gives each constant of one model its verdict, with the reason."""

    def __init__(
        self,
        operators: Resolver,
        held: Mapping[str, Any],
        flow: Dataflow,
        ends: Mapping[str, str | None],
        stopped: Collection[str],
    ) -> None:
        def obstacle(use: Use) -> str | None:
            name = use.node.inputs[use.position]
            return STOPPED.format(name) if name in stopped else operands.why_no_gradient(*use)

        self.model, self.held, self.flow = operators.model, held, flow
        self.roles, self.provenance = Roles(flow), provenance.Provenance(self.model.proto)
        self.no_gradient = flow.obstacles(ends, obstacle)
        self.setting = flow.obstacles(
            ends, lambda use: self.roles.why_setting(use) or obstacle(use)
        )
        self.types = {
            name: self.model.stored(held[name])[0] for name in held if name in self.setting
        }
        self.floats = [name for name, type in self.types.items() if is_float(type.dtype)]

    def verdict(self, name: str) -> Verdict:
        if name not in self.types:
            return Verdict(UNUSED, False)
        labels, dtype = self._labels(name), self.types[name].dtype
        if not is_float(dtype):
            return Verdict(f"it holds {dtype.name}, not floats", False, labels)
        if reason := self.no_gradient[name]:
            return Verdict(reason, False, labels)
        return Verdict(self._why_not(name), True, labels, self._table_axis(name))

    def ties(self, weights: Sequence[str]) -> dict[str, ties.Tie]:
        tables = [x for x in weights if any(map(self.roles.is_table, self._uses(x)))]
        sizes = {math.prod(self.types[name].shape) for name in tables}
        alike = [x for x in weights if math.prod(self.types[x].shape) in sizes]
        matrices = [x for x in alike if any(map(self.roles.is_matrix, self._uses(x)))]
        # A copy that the loss does not read, as beside a new head, must still follow its table.
        others = {x: self.model.stored(self.held[x])[0] for x in self.held if x not in self.types}
        matrices += [x for x, type in others.items() if math.prod(type.shape) in sizes]
        found = ties.find(tables, matrices, self._value) if matrices else {}
        return {name: tie for name, tie in found.items() if not self._are_apart(name, tie.table)}

    def _table_axis(self, name: str) -> int | None:
        def axis_of(use: Use) -> int | None:
            axis, rank = use.node.attributes.get("axis"), len(self.types[name].shape)
            looks_up = (use.node.operator, use.position) == ("Gather", 0) and rank
            return (axis.i % rank if axis else 0) if looks_up else None

        views = {use.node.operator for use in self.flow.uses_of_views(name) if use.is_view}
        axes = set(map(axis_of, self._uses(name)))
        return axes.pop() if views <= {"Identity", "Cast"} and len(axes) == 1 else None

    def _are_apart(self, first: str, second: str) -> bool:
        """Whether the exporter says that they come from different parameters."""
        own, other = (set(self.provenance.parameters(name)) for name in (first, second))
        return bool(own and other) and own.isdisjoint(other)

    def _why_not(self, name: str) -> str | None:
        if self.provenance.parameters(name):
            only_shaped = self._has_only_a_parameters_shape(name)
            return "the exporter took only its shape from a parameter" if only_shaped else None
        if reason := self.provenance.denial(name) or self.setting[name]:
            return reason
        if self._is_literal(name):
            return LITERAL
        if provenance.is_named_as_statistic(name):
            return "it is a running statistic"
        value, uses, roles = self._value(name), self._uses(name), self.roles
        reason = roles.why_mask(value, uses) or self._why_offset(name, value, uses)
        if reason or (value.shape and provenance.is_named_as_parameter(name)):
            return reason
        if not value.shape and not self.provenance.is_state(name):
            return SCALAR
        reasons = [self._why_not_for(name, value, use) for use in uses]
        if reasons and all(reasons):
            return reasons[0]
        return roles.why_made_by_formula(name, value, uses)

    def _why_offset(self, name: str, value: Array, uses: list[Use]) -> str | None:
        """A linear layer's own bias has one axis, and is added inside that layer's module."""
        is_row = value.ndim == 2 and len(value) == 1 and name.rpartition(".")[2] != "bias"
        if is_row and len(uses) == 1:
            product, modules = self.roles.last_product_under(uses[0]), self.provenance.modules
            if product and len(modules(product)) > len(modules(uses[0].node)):
                return "it offsets the result of the last layer, and is not that layer's bias"
        return None

    def _why_not_for(self, name: str, value: Array, use: Use) -> str | None:
        roles = self.roles
        if reason := roles.why_setting(use) or roles.why_preprocessing(name, value, use):
            return reason
        if roles.is_padded_scalar(name, value, use):
            return SCALAR
        # tf2onnx merges equal constants, so a fresh bias may bear this name too.
        if provenance.is_named_as_zeros(name) and not provenance.applies_a_keras_weight(use.node):
            return LITERAL
        # A module's state is seldom a filler or a plain number, except for what hides a score.
        if self.provenance.is_state(name) and (value.size > 1 or use.node.operator != "Where"):
            return None
        return roles.why_filler(value, use) or (roles.why_number(use) if value.size == 1 else None)

    def _is_literal(self, name: str) -> bool:
        uses, graph = self._uses(name), self.flow.graph
        if provenance.is_literal(name):
            # Tracing a frozen module, or a plain function, writes the weights as literals.
            return self._has_state or not self.provenance.from_pytorch
        if uses and self.provenance.accounts_for(self._main_node(use) for use in uses):
            return contents.is_uniform(self._value(name))
        if name in graph.initializers or provenance.is_named_as_parameter(name):
            return False
        if self.provenance.from_pytorch and self._has_state and not self._keeps_weights_in_nodes:
            return True
        if any(map(self.roles.in_layer, uses)):
            return False
        if self._value(name).size == 1 and self._matrices:
            return True
        return self._has_state and not self._keeps_weights_in_nodes

    @functools.cached_property
    def _has_state(self) -> bool:
        initializers = self.flow.graph.initializers
        return any(x in initializers and not provenance.is_literal(x) for x in self.floats)

    @functools.cached_property
    def _matrices(self) -> list[str]:
        return [x for x in self.floats if any(map(self.roles.is_matrix, self._uses(x)))]

    @functools.cached_property
    def _keeps_weights_in_nodes(self) -> bool:
        """Whether most of the layers' matrices are Constant nodes, which are then no literals."""
        initializers = self.flow.graph.initializers
        in_nodes = [
            x for x in self._matrices if x not in initializers and not provenance.is_literal(x)
        ]
        return 2 * len(in_nodes) >= max(1, len(self._matrices))

    def _has_only_a_parameters_shape(self, name: str) -> bool:
        """As in `zeros_like(weight)`: it has one value, though the parameter has many."""
        parameters = self.provenance.parameters(name)
        if name in parameters or name.removesuffix("_bias") in parameters:
            return False
        value = self._value(name)
        return value.size > 1 and contents.is_uniform(value) and self._varied >= set(parameters)

    @functools.cached_property
    def _varied(self) -> set[str]:
        """The parameters that are known to hold several values."""
        sources = {name: self.provenance.parameters(name) for name in self.floats}
        alone = {name: found[0] for name, found in sources.items() if len(found) == 1}
        return {x for name, x in alone.items() if not contents.is_uniform(self._value(name))}

    def _value(self, name: str) -> Array:
        return self.model.stored(self.held[name])[1].read()

    def _uses(self, name: str) -> list[Use]:
        """Those that compute with it, and through which a gradient comes."""
        return [
            use
            for use in self.flow.uses_of_views(name)
            if not use.is_view and not operands.why_no_gradient(*use)
            if any(self.no_gradient.get(x, "") is None for x in use.node.outputs)
        ]

    def _main_node(self, use: Use) -> ModelNode:
        return (*self.flow.callers[use.node], use.node)[0]

    def _labels(self, name: str) -> tuple[str, ...]:
        labels = self.provenance.parameters(name)
        is_nameless = not labels and not provenance.is_named_as_parameter(name)
        for use in self.flow.uses_of_views(name):
            if operands.why_no_gradient(*use):
                continue
            modules = self.provenance.modules(self._main_node(use))
            labels += [node.name for node in (*self.flow.callers[use.node], use.node)]
            # With the dot, "block.*" matches what the block itself reads.
            labels += [*modules, *(f"{module}." for module in modules[-1:])]
            if is_nameless and (role := self.roles.in_layer(use)):
                labels += [
                    f"{module}.{role}" for module in modules[-1:] or self._module_by_bias(use)
                ]
            # Where equal parameters were merged, an Identity bears the name of each.
            if use.node.operator == "Identity" and not self.flow.callers[use.node]:
                labels += filter(provenance.is_named_as_parameter, use.node.outputs)
        return tuple(dict.fromkeys(labels))

    def _module_by_bias(self, use: Use) -> list[str]:
        """Old exporters name neither a transposed matrix nor its node, but do name its bias."""
        later = [x for name in use.node.outputs for x in self.flow.uses.get(name, ())]
        added = [x.other for x in later if x.node.operator == "Add" and self.roles.is_matrix(use)]
        return [name.removesuffix(".bias") for name in added if name.endswith(".bias")]

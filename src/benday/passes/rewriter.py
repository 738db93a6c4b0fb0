"""Applying the rewrites: rounds over a graph, in order, until one changes nothing.

An op is visited after its operands have their final form for this round. What a rewrite makes is
visited next, so rewrites build on each other without recursion.

During a round the length of a tensor's `uses` is exact, with one entry for each time that the graph
returns it. The entries are only a hint: removing a particular one would make the round quadratic.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from benday.ir import tracing
from benday.ir.editing import prune, replace_results
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.primitive import PRIMITIVES, Kind, Primitive
from benday.ops import folding
from benday.ops.control import LOOP
from benday.ops.views import IDENTITY
from benday.options import Options
from benday.passes import bodies
from benday.passes.rewrites.table import COMMON_SUBEXPRESSIONS, GRAPH_RULES, RULES, Rewrite
from benday.passes.sensitivity import Sensitivity

_MOST_SWEEPS = 8
_MOST_REWRITES_PER_OP = 100
"""Far more than any graph needs. It keeps rewrites that undo each other from causing a hang."""
_RETURN = Op(IDENTITY, [], [], {})


class Rewriter:
    """What the rounds over all graphs of one `Ir` share."""

    def __init__(self, options: Options) -> None:
        self.rules: dict[Primitive, list[Rewrite]] = {
            primitive: [
                rewrite
                for rewrite in RULES
                if primitive in rewrite.subjects or primitive.kind in rewrite.subjects
                if options._allows(rewrite.name)
            ]
            for primitive in PRIMITIVES.values()
        }
        self.graph_rules = [rule for name, rule in GRAPH_RULES if options._allows(name)]
        self.merges = options._allows(COMMON_SUBEXPRESSIONS)
        self.settled: set[Op] = set()
        """Control ops whose graphs need no further round."""
        self.heirs: dict[Op, Op] = {}
        """For an op that is gone, the op that now does its work."""
        self.sensitivity = Sensitivity()

    def settle(self, graph: Graph) -> None:
        prune(graph)
        with graph:
            self._sweep(graph)
            for rule in self.graph_rules:
                with tracing.rewriting(rule.__name__, graph):
                    changed = rule(graph, self.sensitivity)
                if changed:
                    prune(graph)
                    self._sweep(graph)

    def _sweep(self, graph: Graph) -> None:
        for _ in range(_MOST_SWEEPS):
            if graph is graph.ir.main:
                self.sensitivity.analyze(graph)
            changed = _Round(self, graph).run()
            prune(graph)
            if not changed:
                break

    def pass_on_nodes(self) -> None:
        """Add to each op the nodes of those that merged into it."""
        inherited: dict[Op, list[Op]] = {}
        for gone in reversed(self.heirs):
            heir = self.heirs[gone]
            heir = self.heirs[gone] = self.heirs.get(heir, heir)
            inherited.setdefault(heir, []).append(gone)
        for heir, ops in inherited.items():
            nodes = (node for op in (heir, *reversed(ops)) for node in op.nodes)
            heir.nodes = tuple(dict.fromkeys(nodes))


class _Round:
    """One visit to each op of a graph: fold it, merge it with an equal one, or rewrite it."""

    def __init__(self, rewriter: Rewriter, graph: Graph) -> None:
        self.rewriter, self.graph = rewriter, graph
        self.pending = graph.ops[::-1]
        self.replaced: dict[Tensor, Tensor] = {}
        self.dead: set[Op] = set()
        self.computed: dict[Hashable, Op] = {}
        self.constants: dict[Hashable, Tensor] = {}
        self.outputs = set(graph.outputs)
        self.changed = False
        self.allowance = _MOST_REWRITES_PER_OP * len(self.pending)

    def run(self) -> bool:
        graph, kept = self.graph, []
        for tensor in graph.outputs_and_updates:
            tensor.uses.append(_RETURN)
        graph.ops = []
        with graph.ir.origin():
            while self.pending:
                op = self.pending.pop()
                if op not in self.dead and self._visit(op):
                    kept.append(op)
        graph.ops = kept
        if self.replaced:
            replace_results(graph, self._now)
        return self.changed

    def _now(self, tensor: Tensor) -> Tensor:
        while tensor in self.replaced:
            tensor = self.replaced[tensor]
        return tensor

    def _operand(self, tensor: Tensor) -> Tensor:
        tensor = self._now(tensor)
        if tensor.role != "constant" or tensor.data is None:
            return tensor
        twin = self.constants.setdefault((tensor.data.key, tensor.dtype, tensor.shape), tensor)
        if twin is not tensor:
            self._redirect(tensor, twin)
            if trace := self.graph.ir.trace:
                trace.derived(twin, [tensor])
        return twin

    def _visit(self, op: Op) -> bool:
        """Whether the op stays."""
        graph = self.graph
        op.inputs = [self._operand(tensor) for tensor in op.inputs]
        graph.ir.set_origin(op.nodes)
        if op.kind is Kind.CONTROL:
            return self._visit_control(op)
        if op.result.dims is None and len(op.outputs) == 1:
            known = folding.fold(graph, op.primitive, op.inputs, op.attributes, op.result.type)
            if known is not None:
                return self._replace(op, [known], tracing.FOLDING)
        if self.rewriter.merges:
            attributes = [repr(v) if type(v) is float else v for v in op.attributes.values()]
            key = (op.primitive, *op.inputs, *op.attributes, *attributes)
            twin = self.computed.get(key)
            if twin is not None and twin not in self.dead:
                return self._replace(op, twin.outputs, COMMON_SUBEXPRESSIONS)
            self.computed[key] = op
        spared = op.primitive is IDENTITY and op.result in self.outputs
        return spared or self._try_rules(op)

    def _visit_control(self, op: Op) -> bool:
        # A graph that is inlined need not be copied or swept first.
        if op.primitive is not LOOP and not self._try_rules(op):
            return False
        operands = op.inputs
        bodies.adopt(op)
        narrowed = bodies.drop_unused_results(op) | bodies.move_known_operands(op)
        if narrowed or op not in self.rewriter.settled:
            self.rewriter.sensitivity.add([op])
            for body, _ in op.calls:
                self.rewriter.settle(body)
            bodies.drop_unused_inputs(op)
            self.rewriter.settled.add(op)
            self.changed = True
        for tensor in op.inputs:
            tensor.uses.append(op)
        self._release(operands)
        return op.primitive is not LOOP or self._try_rules(op)

    def _try_rules(self, op: Op) -> bool:
        rewriter = self.rewriter
        for rule, _, changes_rounding in rewriter.rules[op.primitive] if self.allowance > 0 else ():
            if changes_rounding and not rewriter.sensitivity.allows_rounding(op):
                continue
            made = rule(op)
            if made is not None:
                inlined = len(self.graph.ops) if op.kind is Kind.CONTROL else 0
                self.allowance += _MOST_REWRITES_PER_OP * inlined - 1
                results = [made] if isinstance(made, Tensor) else made
                return self._replace(op, results, rule.__name__)
            assert not self.graph.ops, f"{rule.__name__} made ops but no replacement"
        return True

    def _replace(self, op: Op, results: Sequence[Tensor], cause: str) -> bool:
        made, self.graph.ops = self.graph.ops, []
        for old, new in zip(op.outputs, results, strict=True):
            assert old.dtype == new.dtype and old.rank == new.rank, f"{op} became {new}"
            self._redirect(old, self._now(new))
        self.dead.add(op)
        gone = [op, *self._release(op.inputs)]
        for each in reversed(made):
            if each not in self.dead and not any(tensor.uses for tensor in each.outputs):
                self.dead.add(each)
                self._release(each.inputs)
        if trace := self.graph.ir.trace:
            trace.replaced(cause, gone, made, results)
        heir = results[0].producer
        if heir is not None and heir not in self.dead and op.kind is not Kind.CONTROL:
            self.rewriter.heirs.update(dict.fromkeys(gone if made else [op], heir))
        self.rewriter.sensitivity.add(made)
        self.pending += reversed(made)
        self.changed = True
        return False

    def _redirect(self, old: Tensor, new: Tensor) -> None:
        self.replaced[old] = new
        new.uses += old.uses
        self.rewriter.sensitivity.inherit(old, new)
        if new.name.startswith("%") and new.role != "input" and not old.name.startswith("%"):
            new.name = old.name

    def _release(self, operands: Iterable[Tensor]) -> list[Op]:
        """Take one use from each tensor. The result lists the ops that this leaves unused."""
        gone, pending = [], list(operands)
        while pending:
            tensor = self._now(pending.pop())
            tensor.uses.pop()
            op = tensor.producer
            if tensor.uses or op is None or any(result.uses for result in op.outputs):
                continue
            self.dead.add(op)
            gone.append(op)
            pending += op.inputs
        return gone

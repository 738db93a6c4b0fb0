"""The first stage: a private, smaller copy of the user's `Ir`, which later stages may change.

In the copy each control op has graphs of its own, nothing is captured, every op is needed and
every dimension is canonical. The rewrites themselves are in `benday.passes.rewrites`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benday.errors import ModelError, UnsupportedError
from benday.ir.dimensions import canonical, map_dimensions
from benday.ir.editing import prune
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import INT64
from benday.options import Options
from benday.passes.copying import copy_inputs, copy_names, copy_ops
from benday.passes.rewriter import Rewriter
from benday.passes.widen import has_small_floats, widen

DEEPEST_NESTING = 100
MOST_REPEATED_OPS = 1_000_000
"""How many ops may be added by giving each call a copy of its graph."""


def simplify(
    source: Ir, options: Options, outputs: Sequence[Tensor] | None = None, fed: Sequence[str] = ()
) -> Ir:
    """An `Ir` that computes `outputs`, by default the main graph's, and the variables' updates.

    The names in `fed` become its last inputs, int64 scalars, in place of any such variables.
    """
    wanted = source.main.outputs if outputs is None else [each._current() for each in outputs]
    for tensor in wanted:
        if tensor.graph is not source.main:
            raise ModelError(f"{tensor.describe()} is not a tensor of the main graph")
    _check_nesting(source.main)
    ir = Ir(source.symbols)
    # In the copy, every tensor holds numbers of its own type.
    ir.folding, ir.wide, ir.continued = True, False, source.continued
    ir.frugal = source.frugal
    equalities = len(ir.symbols.replacements)
    _copy_main(source.main, ir.main, wanted, fed)
    if source.wide and has_small_floats(source):
        widen(ir.main)
    rewriter = Rewriter(options)
    rewriter.settle(ir.main)
    _drop_idle_variables(ir.main)
    ir.graphs = {graph.name: graph for graph in ir.graph_schedule()}
    rewriter.pass_on_nodes()
    for graph in ir.graphs.values():
        alive = _tensors(graph)
        graph.names = {name: each for name, each in graph.names.items() if each in alive}
        # Folding a comparison of dimensions may have guarded a new equality.
        if len(ir.symbols.replacements) != equalities:
            _make_canonical(graph)
    _name_weights(source.main, ir.main)
    return ir


def _check_nesting(main: Graph) -> None:
    """Count what copying would make, without making it."""
    sizes: dict[Graph, int] = {}
    depths: dict[Graph, int] = {}

    def measure(graph: Graph, level: int) -> None:
        if level + depths.get(graph, 0) > DEEPEST_NESTING:
            raise UnsupportedError(
                f"graph {graph.name!r} is part of calls that nest more than {DEEPEST_NESTING} deep",
                hint="inline some of the functions or subgraphs",
            )
        if graph not in sizes:
            callees = [callee for op in graph.ops for callee, _ in op.calls]
            for callee in callees:
                measure(callee, level + 1)
            sizes[graph] = len(graph.ops) + sum(sizes[callee] for callee in callees)
            depths[graph] = max((1 + depths[callee] for callee in callees), default=0)

    measure(main, 0)
    if sizes[main] - sum(len(graph.ops) for graph in sizes) > MOST_REPEATED_OPS:
        raise UnsupportedError(
            f"repeated calls expand this model to {sizes[main]:,} ops; they may add at most "
            f"{MOST_REPEATED_OPS:,}",
            hint="call the graph from a Loop in place of repeating the call",
        )


def _copy_main(source: Graph, main: Graph, wanted: Sequence[Tensor], fed: Sequence[str]) -> None:
    copies = copy_inputs(source, main)
    for old, new in copies.items():
        new.dims = None if old.dims is None else _canonical_elements(old.dims)
    inputs = {name: main.input(name, INT64, ()) for name in fed}
    for name, variable in source.variables.items():
        assert variable.data is not None
        copies[variable] = (
            inputs[name] if name in fed else main.stored(variable.type, variable.data, name)
        )
    updates = {name: value._current() for name, value in source.updates.items() if name not in fed}
    results = copy_ops(source, main, copies, [*wanted, *updates.values()])
    main.outputs = results[: len(wanted)]
    main.updates = dict(zip(updates, results[len(wanted) :], strict=True))
    main.volatile = set(source.volatile)
    copy_names(source, main, copies)


def _drop_idle_variables(main: Graph) -> None:
    main.updates = {
        name: value for name, value in main.updates.items() if value is not main.updated(name)
    }
    prune(main)
    returned = set(main.outputs_and_updates)
    main.variables = {
        name: variable
        for name, variable in main.variables.items()
        if variable.uses or variable in returned or name in main.updates
    }


def _name_weights(source: Graph, main: Graph) -> None:
    """`Program.layout` also describes a weight that was folded, or that moved into a body."""
    for name, weight in source.names.items():
        if weight.role == "constant" and weight.data is not None and name not in main:
            main.stored(weight.type, weight.data).named(name)


def _tensors(graph: Graph) -> set[Tensor]:
    tensors = {*graph.inputs, *graph.variables.values(), *graph.outputs_and_updates}
    for op in graph.ops:
        tensors.update(op.inputs, op.outputs)
    return tensors


def _canonical_elements(dims: np.ndarray) -> np.ndarray:
    return np.array([canonical(dim) for dim in dims.flat], dtype=object).reshape(dims.shape)


def _make_canonical(graph: Graph) -> None:
    for op in graph.ops:
        op.attributes = map_dimensions(op.attributes, canonical)
    for tensor in _tensors(graph):
        tensor.shape = tuple(map(canonical, tensor.shape))
        if tensor.dims is not None:
            tensor.dims = _canonical_elements(tensor.dims)

"""Calls, loops and branches."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from popart import popart_exception
from popxl import dtypes
from popxl.context import gcg
from popxl.graph import Graph
from popxl.site_info import CallSiteInfo, ConditionalSiteInfo
from popxl.sites import Call, Conditional, Repeat
from popxl.tensor import Tensor, as_tensor, constant

Named: TypeAlias = Mapping[Tensor, Any] | None


def _flattened(inputs: Iterable[Any]) -> Iterator[Any]:
    for each in inputs:
        yield from _flattened(each) if isinstance(each, list | tuple) else [each]


def _passed(t: Tensor, value: Any) -> Tensor:
    try:
        given = value if isinstance(value, Tensor) else constant(value, t.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{value!r:.80} cannot be the value of {t}: {error}") from None
    if not t.spec._fits(gcg()._own(given, f"the value of {t}")):
        raise popart_exception(f"{given} does not have the shape and type of the input {t}")
    return given


def _check_callees(*graphs: Graph) -> None:
    for graph in graphs:
        if not isinstance(graph, Graph):
            raise TypeError(f"{graph!r:.80} is no graph; make one with ir.create_graph")
        if graph.ir is not gcg().ir:
            raise ValueError(f"graph {graph.name!r} belongs to another Ir")


def _bind(graph: Graph, inputs: Iterable[Any], named: Named, check: bool) -> dict[Tensor, Tensor]:
    listed, known = list(_flattened(inputs)), set(graph._inputs)
    if len(listed) > len(known):
        raise ValueError(f"graph {graph.name!r} has {len(known)} inputs, but got {len(listed)}")
    given = dict(zip(graph._inputs, listed))
    for t, value in (named or {}).items():
        if t not in known:
            raise ValueError(f"{t} is no input of graph {graph.name!r}")
        if t in given:
            raise ValueError(f"{t} is given both by position and in the dict")
        given[t] = value
    if check and (missing := [t for t in graph._inputs if t not in given]):
        raise ValueError(f"the call of graph {graph.name!r} gives no value for {missing}")
    return {t: _passed(t, given[t]) for t in graph._inputs if t in given}


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Named = None, check_inputs: bool = True
) -> CallSiteInfo:
    _check_callees(graph)
    site = Call(graph, _bind(graph, inputs, inputs_dict, check_inputs))
    site.finish()
    return CallSiteInfo(site)


def call(graph: Graph, *inputs: Any, inputs_dict: Named = None) -> tuple[Tensor, ...]:
    """Inputs are copied, except that the last value of a `by_ref` one is written back."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Named = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    if operator.index(repeat_count) < 0:
        raise ValueError(f"a graph cannot be repeated {repeat_count} times")
    _check_callees(graph)
    if len(graph._results) > len(graph._inputs):
        raise ValueError(f"graph {graph.name!r} has more outputs than inputs for them to feed")
    site = Repeat(graph, int(repeat_count), _bind(graph, inputs, inputs_dict, check_inputs))
    site.finish()
    return CallSiteInfo(site)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Named = None
) -> tuple[Tensor, ...]:
    """Output k feeds input k of the next trip. The other inputs are copied once."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def conditional_with_info(
    cond: Tensor | bool,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Named = None,
    else_inputs_dict: Named = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    branches = then_branch, else_branch
    _check_callees(*branches)
    if any(graph._by_ref for graph in branches):
        raise NotImplementedError("a branch cannot take an input by reference; return the value")
    firsts, seconds = then_branch._outputs, else_branch._outputs
    if [t.spec for t in firsts] != [t.spec for t in seconds]:
        firsts, seconds = then_branch._results, else_branch._results
    if len(firsts) != len(seconds):
        raise ValueError(f"{then_branch!r} and {else_branch!r} must have equally many outputs")
    sides = zip(branches, (then_inputs, else_inputs), (then_inputs_dict, else_inputs_dict))
    bindings = [
        _bind(graph, [inputs] if isinstance(inputs, Tensor) else inputs or (), named, check_inputs)
        for graph, inputs, named in sides
    ]
    site = Conditional(as_tensor(cond, dtypes.bool), branches, bindings)
    if site.inputs[0].nelms != 1:
        raise popart_exception(f"the condition {cond} must have one element")
    pairs = list(zip(firsts, seconds))
    for first, second in pairs:
        if not first.spec._fits(second):
            raise popart_exception(f"the branches' outputs {first} and {second} must be alike")
    for pair in pairs:
        site.add_result(pair)
    site.finish()
    return ConditionalSiteInfo(site)


def conditional(
    cond: Tensor | bool,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Named = None,
    else_inputs_dict: Named = None,
) -> tuple[Tensor, ...]:
    """Each replica runs one of the graphs, which have their own inputs."""
    return conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    ).outputs

"""Where constants come from, and which of them an exporter has split or merged."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from benday.ir.types import Array
from benday.training.weights import contents, ties
from benday.training.weights.dataflow import BORDER, Dataflow
from benday.training.weights.provenance import Provenance, is_named_as_parameter
from benday.training.weights.usage import Origin, WeightUsage

_LISTED = 6
_FOLDED_FILTER = re.compile(r"onnx::Conv_\d+")


def of(name: str, flow: Dataflow, provenance: Provenance) -> Origin:
    uses = flow.uses_of_views(name)
    readers = [x.node for x in uses if not x.is_view and x.node.operator != BORDER]
    nodes = dict.fromkeys(node.name or node.operator for node in readers)
    modules = dict.fromkeys(x for node in readers for x in provenance.modules(node)[-1:])
    if provenance.from_pytorch:
        # TorchScript's exporter numbers the later calls of one module.
        again = [
            x for x in modules if (call := re.fullmatch(r"(.*)_\d+", x)) and call[1] in modules
        ]
        modules = {x: None for x in modules if x not in again}
    # Where it has merged equal parameters, an Identity bears the name of each but the first.
    copies = [x.node for x in uses if x.node.operator == "Identity" and not flow.callers[x.node]]
    aliases = [x for node in copies for x in node.outputs if is_named_as_parameter(x)]
    parameters = provenance.parameters(name) or ([name, *aliases] if aliases else [])
    return Origin(tuple(nodes), tuple(modules), tuple(parameters))


def notes(usage: WeightUsage, weights: Sequence[str], value: Callable[[str], Array]) -> list[str]:
    """A sentence for each way in which these weights differ from the source model's parameters."""
    origins = {name: usage.origins.get(name, Origin()) for name in weights}
    apart = {name: origin for name, origin in origins.items() if name not in usage.ties}
    found = [
        f"Split: {name!r} is a copy of {tie.table!r}. The two train as one."
        for name, tie in usage.ties.items()
    ]
    found += [*_split(apart, value), *_merged(origins, value)]
    if folded := [name for name in weights if _FOLDED_FILTER.fullmatch(name)]:
        found.append(
            f"Merged: the exporter computed {_listed(folded)}, as it does to fold a batch "
            "normalization into a convolution."
        )
    if usage.lost_parameters:
        found.append(
            f"Merged: the file has no constant of its own for {_listed(usage.lost_parameters)}. "
            "Exporters merge tied and equal parameters, fold normalizations, and drop zero biases."
        )
    return found


def _split(origins: Mapping[str, Origin], value: Callable[[str], Array]) -> Iterator[str]:
    parts: dict[str, list[str]] = {}
    for name, origin in origins.items():
        for parameter in origin.parameters:
            parts.setdefault(parameter, []).append(name)
    for parameter, names in parts.items():
        if len(names) > 1:
            yield f"Split: {_listed(names)} come from the parameter {parameter!r}, and train apart."
    for names in _equal([name for name, origin in origins.items() if not origin.parameters], value):
        yield (
            f"Split: {_listed(names)} hold the same numbers, so they may have been one parameter. "
            "They train apart."
        )


def _equal(names: Sequence[str], value: Callable[[str], Array]) -> list[list[str]]:
    """Groups with the same bits, transposed or not. Equal fillings, such as zeros, are no sign."""
    alike: dict[object, list[list[str]]] = {}
    for name in names:
        array = value(name)
        if contents.is_uniform(array):
            continue
        total = array.view(f"u{array.itemsize}").sum(dtype=np.uint64)
        groups = alike.setdefault((array.dtype, array.size, int(total)), [])
        for group in groups:
            first = np.atleast_2d(value(group[0]))
            if any(ties.same_bits(np.atleast_2d(array), x) for x in (first, first.T)):
                group.append(name)
                break
        else:
            groups.append([name])
    return [group for groups in alike.values() for group in groups if len(group) > 1]


def _merged(origins: Mapping[str, Origin], value: Callable[[str], Array]) -> Iterator[str]:
    for name, (nodes, modules, parameters) in origins.items():
        if len(modules) > 1:
            yield (
                f"Merged: {name!r} is one weight for the modules {_listed(modules)}. The source "
                "model either shared it, or had parameters that were equal."
            )
        elif len(parameters) > 1:
            yield f"Merged: {name!r} is one weight for the parameters {_listed(parameters)}."
        elif not modules and len(nodes) > 1 and contents.is_uniform(value(name)):
            yield (
                f"Merged: {name!r} holds one value for the nodes {_listed(nodes)}, which may have "
                "had fresh parameters of their own."
            )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    return ", ".join(map(repr, names[:_LISTED])) + more

"""Comparing two runs of a model, and tracing a wrong output back to where it starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import benday
from benday.tools.feeds import Array
from benday.tools.terminal import shape_text

SEED = 0
"""For both sessions, so that their random operators draw alike."""

_PLAIN = benday.Options(inplace=False, zero_copy=False, fuse=False, rewrites=[])
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_INT8_ACCURACY = ("accuracy_level", 4)
"""Lets a product round its activations to eight bits, which the plain program does not do."""
_INT8_ERROR = 0.03
"""Of a product's norm: several times what that rounding costs."""


@dataclass(frozen=True)
class Finding:
    tensor: str
    node: str | None
    operator: str | None
    problem: str
    reaches_output: bool = True
    from_rounding: bool = False

    @property
    def is_fault(self) -> bool:
        return self.reaches_output and not self.from_rounding

    def __str__(self) -> str:
        maker = f" from node {self.node!r}" if self.node else ""
        operator = f" ({self.operator})" if self.operator else ""
        harm = "" if self.reaches_output else ", but the outputs are finite"
        if self.from_rounding:
            harm = ". Its rounding to integers explains that, and hides any later difference"
        return f"tensor {self.tensor!r}{maker}{operator} {self.problem}{harm}"


def differs(actual: Any, expected: Any) -> str | None:
    """How two results differ by more than a change in the order of sums explains, if they do."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return "in its keys"
        return differs(*(np.array([x[key] for key in expected]) for x in (actual, expected)))
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        if type(actual) is not type(expected) or len(actual or ()) != len(expected or ()):
            return "in its number of tensors"
        return next(filter(None, map(differs, actual or (), expected or ())), None)
    if actual.shape != expected.shape:
        return f"in shape: {shape_text(actual.shape)} against {shape_text(expected.shape)}"
    if "float" in actual.dtype.name:
        tolerance = 1e-3 if actual.dtype.itemsize >= 4 else 2e-2
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        # The error of a sum goes with the size of its terms, for which the neighbours stand in.
        scale = np.abs(expected[np.isfinite(expected)])
        slack = tolerance * max(scale.mean() if scale.size else 0, 1e-3)
        wrong = ~np.isclose(actual, expected, tolerance, slack, equal_nan=True)
    else:
        wrong = actual != expected
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    form = "" if actual.dtype.kind in "OU" else ".7g"
    return (
        f"in {wrong.sum()} of {wrong.size} elements, first at {shape_text(at)}: "
        f"{actual[at]:{form}} against {expected[at]:{form}}"
    )


def _within_rounding(node: Any, actual: Any, expected: Any) -> bool:
    """Whether the node rounds to integers, and its two results are no further apart than that."""
    quantizes = node.op_type in _QUANTIZERS
    if not quantizes and _INT8_ACCURACY not in ((each.name, each.i) for each in node.attribute):
        return False
    if actual.shape != expected.shape:
        return False
    wide = expected.astype(np.float64)
    error = abs(actual.astype(np.float64) - wide)
    if quantizes:
        return "int" in actual.dtype.name and bool(error.max() <= 1)
    return bool(np.linalg.norm(error) <= _INT8_ERROR * np.linalg.norm(wide))


def _count(test: Callable[[Array], Array], value: Any) -> int:
    arrays = value if isinstance(value, list) else [] if value is None else [value]
    arrays = [np.array(list(x.values())) if isinstance(x, dict) else x for x in arrays]
    return sum(int(test(x).sum()) for x in arrays if "float" in x.dtype.name)


def read_graph(model: Path) -> Any:
    """The main graph of a file that a session has read, without its external data."""
    import onnx

    with model.open("rb") as file:
        # A session takes a file that starts like a binary model for one, whatever its name.
        format = "protobuf" if file.read(1) == b"\x08" else None
    return onnx.load(model, format, load_external_data=False).graph


class _Ancestry:
    """The tensors of the main graph that its outputs depend on."""

    def __init__(self, model: Path) -> None:
        graph = read_graph(model)
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self.reads: dict[str, list[str]] = {}
        pending = [output.name for output in graph.output]
        for name in pending:
            if name not in self.reads:
                self.reads[name] = _reads(self.producers[name]) if name in self.producers else []
                pending += self.reads[name]
        outer = [each.name for each in (*graph.input, *graph.initializer)]
        listed = dict.fromkeys([*outer, *self.producers, *pending[: len(graph.output)]])
        self.names = [name for name in listed if name in self.reads]
        """In the file's order."""

    def origin(self, name: str, problems: Mapping[str, str], worse: Mapping[str, int]) -> str:
        """Follow operands with problems, the `worse` ones first, to a tensor that has none such."""
        order = {each: position for position, each in enumerate(problems)}
        seen = {name}
        while causes := [x for x in self.reads[name] if x in problems and x not in seen]:
            name = min(causes, key=lambda each: (not worse.get(each), order[each]))
            seen.add(name)
        return name

    def finding(self, name: str, problem: str, reaches_output: bool = True) -> Finding:
        node = self.producers.get(name)
        return Finding(name, node and node.name, node and node.op_type, problem, reaches_output)


def _reads(node: Any) -> list[str]:
    """Its operands, and the names that its bodies use, among which are the ones they capture."""
    nodes, names = [node], []
    for each in nodes:
        names += each.input
        for body in (attribute.g for attribute in each.attribute if attribute.HasField("g")):
            nodes += body.node
            names += [output.name for output in body.output]
    return names


def compare_with_plain(model: Path, session: Any, feeds: Mapping[str, Array]) -> list[Finding]:
    """Where values first stop being finite, and where `session` first leaves the plain program."""
    ancestry = _Ancestry(model)
    plain = benday.InferenceSession(model, threads=session.threads, options=_PLAIN, seed=SEED)
    outputs = dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds)))
    expected = dict(zip(ancestry.names, plain.run(ancestry.names, feeds)))
    findings = []

    nans = {name: _count(np.isnan, value) for name, value in expected.items()}
    infinite = {
        name: f"is not finite: {nans[name]} NaN and {infinities} infinite values"
        for name, value in expected.items()
        if (infinities := _count(np.isinf, value)) or nans[name]
    }
    if infinite:
        # An attention mask is infinite on purpose, so a NaN is the better trail.
        start = next(name for name in (*outputs, *infinite) if name in infinite)
        name = ancestry.origin(start, infinite, nans)
        findings.append(ancestry.finding(name, infinite[name], start in outputs))

    def differences(values: Mapping[str, Any]) -> dict[str, str]:
        found = {name: differs(value, expected[name]) for name, value in values.items()}
        return {name: f"differs from the plain one {how}" for name, how in found.items() if how}

    if wrong := differences(outputs):
        # Fetching a tensor stores it, which may undo the fusion at fault: then the output stands.
        inside = dict(zip(ancestry.names, session.run(ancestry.names, feeds)))
        problems = differences(inside) | wrong
        name = ancestry.origin(next(iter(wrong)), problems, {})
        node, actual = ancestry.producers.get(name), (outputs if name in wrong else inside)[name]
        rounds = node is not None and _within_rounding(node, actual, expected[name])
        findings.append(replace(ancestry.finding(name, problems[name]), from_rounding=rounds))
    return findings

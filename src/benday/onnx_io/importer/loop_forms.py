"""What a Loop does with its carried values, as far as its nodes alone show it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benday.onnx_io.file.structure import ModelGraph, ModelNode


def _made_by(graph: ModelGraph, name: str, operator: str, inputs: int) -> ModelNode | None:
    node = graph.producer(graph.original(name), operator)
    return node if node and len(node.inputs) == inputs else None


def _reads(graph: ModelGraph, names: Sequence[str]) -> set[str]:
    """These tensors, and all that they depend on."""
    return {*names, *(name for node in graph.needed(names) for name in node.reads)}


def _carried(loop: ModelNode) -> list[tuple[str, str]]:
    """The body's name for each carried value, before a trip and after it."""
    body = loop.bodies.get("body") if loop.kind == ("", "Loop") else None
    count = len(loop.inputs) - 2
    if body is None or len(body.inputs) < count + 2 or len(body.outputs) <= count:
        return []
    return list(zip(body.inputs[2 : count + 2], body.outputs[1:]))


def unchanged(loop: ModelNode) -> list[int]:
    """The carried values that each trip hands on as they are, as TensorFlow's weights."""
    pairs = enumerate(_carried(loop))
    return [n for n, (before, after) in pairs if loop.bodies["body"].original(after) == before]


def appended(loop: ModelNode) -> dict[int, str]:
    """The carried lists that the body only appends to, each with the element that a trip adds."""
    found = {}
    for position, (before, after) in enumerate(_carried(loop)):
        body = loop.bodies["body"]
        if (append := body.producer(body.original(after), "SequenceInsert")) is None:
            continue
        sequence, element, at = (*append.inputs, "", "", "")[:3]
        rest = [element, *body.outputs[: 1 + position], *body.outputs[2 + position :]]
        if (
            element
            and not at
            and body.original(sequence) == before
            and before not in _reads(body, rest)
        ):
            found[position] = element
    return found


class FilterForm(NamedTuple):
    """The names in a Loop that does this, with `position` and `chosen` as its carried values.

    position, chosen = start, nothing
    while position < end:
        if keep(read[position]):
            chosen = Concat(chosen, added)
        position = following
    """

    start: str
    end: str
    nothing: str
    read: str
    position: str
    following: str
    choice: ModelNode
    added: str
    needed: list[str]
    """What the branch takes from the body to compute `added`."""
    outer: set[str]
    """What `keep`, `following` and `added` read from outside. Of the body's inputs they read only
    `position`."""
    counts_first: bool
    """Whether `position` is the first of the carried values."""


def filter_form(loop: ModelNode, graph: ModelGraph) -> FilterForm | None:
    """`graph` is the one that holds the Loop."""
    pairs = _carried(loop)
    if len(pairs) != 2 or len(loop.outputs) > 2 or loop.inputs[0]:
        return None
    body = loop.bodies["body"]
    entry = _made_by(graph, loop.inputs[1], "Less", 2)
    test = _made_by(body, body.outputs[0], "Less", 2)
    if not entry or not test or entry.inputs[0] not in loop.inputs[2:]:
        return None
    start, end = entry.inputs
    counter = loop.inputs[2:].index(start)
    (position, following), (chosen, longer) = pairs[counter], pairs[1 - counter]
    counts = body.original(test.inputs[0]) == body.original(following)
    if not counts or test.inputs[1] != end or end not in body.free:
        return None
    choice = _made_by(body, longer, "If", 1)
    if choice is None or choice.bodies.keys() != {"then_branch", "else_branch"}:
        return None
    adding, leaving = choice.bodies["then_branch"], choice.bodies["else_branch"]
    if any(len(x.outputs) != 1 or chosen not in x.free for x in (adding, leaving)):
        return None
    join = _made_by(adding, adding.outputs[0], "Concat", 2)
    if not join or join.inputs[0] != chosen or leaving.original(leaving.outputs[0]) != chosen:
        return None
    reads = [
        node.inputs[0]
        for node in body.needed(choice.inputs)
        if node.kind == ("", "Gather") and node.inputs[1:] == (position,)
    ]
    if not reads or reads[0] not in body.free:
        return None
    needed = _reads(adding, join.inputs[1:]).intersection(adding.free)
    read = _reads(body, [*choice.inputs, following, *needed])
    if read.intersection(body.inputs) != {position}:
        return None
    return FilterForm(
        start,
        end,
        loop.inputs[3 - counter],
        reads[0],
        position,
        following,
        choice,
        join.inputs[1],
        sorted(needed),
        read.intersection(body.free),
        counter == 0,
    )

"""What a program may ask about a call site."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from popxl.sites import Conditional, Site
from popxl.tensor import Tensor

if TYPE_CHECKING:
    from popxl.graph import Graph


def _within(index: int, count: int, what: str, first: int = 0) -> int:
    if not first <= index < count:
        raise IndexError(f"{index} is not the index of {what}, from {first} and below {count}")
    return index


class CallSiteInfo:
    """It follows the site, to which `autodiff` may add outputs later."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._readers: dict[Tensor, list[Tensor]] = {}
        for binding in site.bindings:
            for t, parent in binding.items():
                self._readers.setdefault(parent, []).append(t)

    @property
    def called_graph(self) -> Any:
        return self._site.callees[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._site.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._site.outputs)

    def parent_input(self, idx: int) -> Tensor:
        return self._site.inputs[_within(idx, len(self._site.inputs), "an input")]

    def parent_output(self, idx: int) -> Tensor:
        return self._site.outputs[self.parent_to_graph_output_index(idx)]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        for callee, binding in zip(self._site.callees, self._site.bindings):
            if graph_tensor in binding:
                return binding[graph_tensor]
            at = callee._output_positions.get(graph_tensor)
            if at is not None and at < len(self._site.outputs):
                return self._site.outputs[at]
        raise ValueError(f"{graph_tensor} is no input or output of the graph that is called here")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        if parent_tensor not in self._readers:
            raise ValueError(f"{parent_tensor} is not passed to the graph that is called here")
        return self._readers[parent_tensor][0]

    def graph_to_parent_input_index(self, idx: int) -> int:
        return _within(idx, len(self._site.inputs), "an input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        return _within(idx, len(self._site.inputs), "an input")

    def graph_to_parent_output_index(self, idx: int) -> int:
        return _within(idx, len(self._site.outputs), "an output")

    def parent_to_graph_output_index(self, idx: int) -> int:
        return _within(idx, len(self._site.outputs), "an output")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Make that input `by_ref` at this site alone."""
        self.parent_to_graph(parent_tensor)
        self._site.by_ref.update(self._readers[parent_tensor])


class ConditionalSiteInfo(CallSiteInfo):
    """The caller's inputs are the condition, the first branch's, and the second's."""

    _site: Conditional

    @property
    def called_graph(self) -> tuple[Graph, ...]:
        return tuple(self._site.callees)

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        _within(idx, len(self._site.inputs), "a branch's input", first=1)
        return idx <= len(self._site.bindings[0])

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        first, second = map(len, self._site.bindings)
        start, count = (1, first) if then_branch else (1 + first, second)
        return start + _within(idx, count, "the branch's input")

    def parent_to_graph_input_index(self, idx: int) -> int:
        before = 0 if self.is_parent_index_in_then_branch(idx) else len(self._site.bindings[0])
        return idx - 1 - before

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return super().graph_to_parent_output_index(idx)

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        return super().parent_to_graph_output_index(idx)

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        raise NotImplementedError("a branch cannot take an input by reference; return the value")

"""Making a graph from a Python function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from popxl.tensor import Tensor, TensorSpec, graph_input, graph_output

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir


class Module:
    """A function with attributes, in which `build` keeps the inputs that it adds."""

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define build")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, list | tuple | dict):
        for each in argument.values() if isinstance(argument, dict) else argument:
            yield from _leaves(each)
    else:
        yield argument


def _with_inputs(argument: Any, name: str, by_ref: bool) -> Any:
    """The argument, with a new input in the place of each tensor."""
    if isinstance(argument, Tensor | TensorSpec):
        return graph_input(argument.shape, argument.dtype, name, by_ref, argument.meta_shape)
    kinds = {isinstance(leaf, Tensor | TensorSpec) for leaf in _leaves(argument)}
    if len(kinds) > 1:
        raise TypeError(f"the argument {name!r} mixes tensors with other values; pass them apart")
    if True not in kinds:
        return argument
    if isinstance(argument, dict):
        return {key: _with_inputs(each, str(key), by_ref) for key, each in argument.items()}
    items = [_with_inputs(each, f"{name}_{at}", by_ref) for at, each in enumerate(argument)]
    return getattr(argument, "_make", type(argument))(items)


def trace(
    ir: Ir, fn: Callable[..., Any] | Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Graph:
    function = fn.build if isinstance(fn, Module) else fn
    name, signature = getattr(fn, "__name__", type(fn).__name__), inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(f"the arguments do not fit {name}{signature}: {error}") from None
    bound.apply_defaults()
    with ir.create_empty_graph(name) as graph:
        for parameter, argument in bound.arguments.items():
            # As text, since an annotation may be a string that names local types.
            by_ref = "TensorByRef" in str(signature.parameters[parameter].annotation)
            bound.arguments[parameter] = _with_inputs(argument, parameter, by_ref)
        results = function(*bound.args, **bound.kwargs)
        several = isinstance(results, Iterable) and not isinstance(results, Tensor)
        for result in list(results) if several else [] if results is None else [results]:
            if not isinstance(result, Tensor):
                raise ValueError(f"{name} must return only Tensors, not {result!r:.80}")
            graph_output(result)
    return graph

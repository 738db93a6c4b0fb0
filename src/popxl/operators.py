"""The methods and Python operators of a tensor that make ops."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from popxl.tensor import Tensor


def _method(name: str, module: str = "popxl.ops") -> Callable[..., Tensor]:
    def method(*args: Any, **kwargs: Any) -> Tensor:
        # The ops import `Tensor`, so they are found only when they are needed.
        result: Tensor = getattr(importlib.import_module(module), name)(*args, **kwargs)
        return result

    return method


def _both_ways(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    method = _method(name)
    return method, lambda self, other: method(other, self)


class Operators:
    __array_ufunc__ = None
    """An array on the left then defers to the reflected operator."""

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __mod__, __rmod__ = _both_ways("fmod")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("logical_and")
    __or__, __ror__ = _both_ways("logical_or")
    __iadd__ = _method("add_")
    __neg__, __invert__ = _method("negate"), _method("logical_not")
    __getitem__ = _method("indexed", "popxl.ops.indexing")

    transpose, transpose_ = _method("transpose"), _method("transpose_")
    reshape, reshape_ = _method("reshape"), _method("reshape_")
    flatten, flatten_ = _method("flatten"), _method("flatten_")
    detach, detach_ = _method("detach"), _method("detach_")
    T, T_ = property(transpose), property(transpose_)
    diag = _method("diagonal", "popxl.ops.shapes")
    copy_to_ipu = _method("ipu_copy")

    def _no_elements(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{self} has elements only while a session runs; index it, or store it")

    __iter__ = __contains__ = __array__ = _no_elements

    def __bool__(self) -> bool:
        return True

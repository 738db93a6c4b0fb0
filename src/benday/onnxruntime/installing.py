"""Answering `import onnxruntime` with this package."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import Distribution, DistributionFinder

_NAME = "onnxruntime"
_NATIVE = f"{_NAME}.capi.onnxruntime_pybind11_state"
_REPLACED = (
    _NAME,
    f"{_NAME}.capi",
    f"{_NAME}.capi._pybind_state",
    f"{_NAME}.capi.onnxruntime_inference_collection",
    _NATIVE,
)
_FOR_CHILDREN = os.path.join(os.path.dirname(__file__), "children")


class _Finder:
    """Finds the real package's other parts, or if it is absent, stands in for its metadata."""

    def __init__(self) -> None:
        others = [folder for folder in sys.path if folder != _FOR_CHILDREN]
        real = PathFinder.find_spec(_NAME, others)
        # A folder of that name with no __init__.py is somebody's data.
        self.folders = list(real.submodule_search_locations or ()) if real and real.origin else []
        self.native = sys.modules.get(_NATIVE)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if parent not in _REPLACED:
            return None
        inner = parent.split(".")[1:]
        return PathFinder.find_spec(name, [os.path.join(x, *inner) for x in self.folders])

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        """Libraries ask `importlib.metadata` for the version, and take a miss for absence."""
        if not self.folders and (getattr(context, "name", None) or _NAME).lower() == _NAME:
            from benday.onnxruntime.distribution import StandIn

            yield StandIn()


def _finder() -> _Finder | None:
    return next((each for each in sys.meta_path if isinstance(each, _Finder)), None)


def install() -> None:
    """From here on, `import onnxruntime` gives this package, in spawned children too."""
    if _finder() is not None:
        return
    finder = _Finder()
    if finder.native is not None:
        warnings.warn(
            "ONNX Runtime is already imported, and the modules that imported it go on using it; "
            "call install() before importing them",
            RuntimeWarning,
            stacklevel=2,
        )
    ours = {name: importlib.import_module(f"benday.{name}") for name in _REPLACED}
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    sys.modules.update(ours)
    sys.meta_path.insert(0, finder)
    # A spawned child gets its parent's path, but none of its modules. Scripts rely on entry 0.
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(1, _FOR_CHILDREN)


def real_part(package: str, name: str) -> ModuleType:
    """The `__getattr__` of one of our packages, for `from onnxruntime import quantization`."""
    finder, part = _finder(), f"{package.removeprefix('benday.')}.{name}"
    if finder is None or name.startswith("__") or finder.find_spec(part) is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(part)


def real_native(name: str) -> Any:
    """Something of the real package's extension module, which is loaded for it."""
    finder = _finder()
    spec = None if finder is None else finder.find_spec(_NATIVE)
    if finder is None or spec is None or spec.loader is None:
        raise AttributeError(f"{name} needs install(), and ONNX Runtime itself to be installed")
    if finder.native is None:
        # Loading an extension can enter it in `sys.modules`, where ours must stay.
        ours = sys.modules[_NATIVE]
        del sys.modules[_NATIVE]
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        finally:
            sys.modules[_NATIVE] = ours
        finder.native = module
    return getattr(finder.native, name)

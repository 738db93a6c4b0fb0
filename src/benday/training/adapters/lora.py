"""`LoRA`, and a model with its adapters as ordinary weights."""

from __future__ import annotations

import difflib
import itertools
import math
import numbers
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benday.errors import InputError
from benday.ir.types import FLOAT64, Array
from benday.onnx_io.file import protos
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.structure import read_node
from benday.training.adapters.nodes import Adapter, Names, attach
from benday.training.adapters.products import Product, products_of, reader_counts
from benday.training.arguments import whole
from benday.training.sources import OnnxSource, Source
from benday.training.weights.provenance import Provenance
from benday.training.weights.usage import matches

_ENDINGS = Adapter(".lora_A", ".lora_B")
_QUANTIZED = re.compile(r"_((DQ_)?Q\d+|Bnb4|quantized)$")


@dataclass(frozen=True, init=False)
class LoRA:
    """Adds `alpha / rank * x A B` to each matching product with a constant matrix.

    The patterns are those of `trainable`: over the names of matrices, nodes and modules.
    """

    patterns: tuple[str, ...]
    rank: int
    alpha: float

    def __init__(self, patterns: Iterable[str] | str, rank: int = 8, alpha: float = 16) -> None:
        is_list = isinstance(patterns, Iterable) and not isinstance(patterns, str)
        listed = tuple(patterns) if is_list else (patterns,)
        if not listed or not all(isinstance(pattern, str) for pattern in listed):
            raise InputError(
                f"the patterns of LoRA cannot be {patterns!r}", 'give some such as ["*attn*proj*"]'
            )
        if not (isinstance(alpha, numbers.Real | float) and 0 < float(alpha) < math.inf):
            raise InputError(f"alpha cannot be {alpha!r}", "give a positive number, such as 16")
        vars(self).update(patterns=listed, rank=whole("rank", rank, 1), alpha=float(alpha))


def adapted(source: Source, lora: LoRA, seed: int) -> OnnxSource:
    if not isinstance(lora, LoRA):
        raise InputError(f"adapters cannot be {lora!r}", 'give benday.LoRA(["*attn*proj*"])')
    if not isinstance(source, OnnxSource):
        raise InputError("adapters need an ONNX model", "in a benday.Ir, write their two products")
    return _AdaptedSource(source, lora, seed)


class _AdaptedSource(OnnxSource):
    """Products that share a matrix share its adapter, as the branches of a merged decoder must."""

    def __init__(self, base: OnnxSource, lora: LoRA, seed: int) -> None:
        self._base, self._scale = base.model, lora.alpha / lora.rank
        proto = self._base_proto()
        products, provenance, names = (
            products_of(proto.graph),
            Provenance(proto),
            Names(proto.graph),
        )
        self._adapters: dict[tuple[str, bool], Adapter] = {}
        """By the constant, and whether it is read transposed."""
        values: dict[str, Array] = {}
        for product in _matching(products, provenance, lora.patterns):
            if _key(product) not in self._adapters:
                stem = _module_of(product, provenance)
                adapter = Adapter(*(names.new(stem, ending) for ending in _ENDINGS))
                self._adapters[_key(product)] = adapter
                values |= _first_values(product, adapter, lora.rank, seed)
        attach(proto, self._paired(products), values, self._scale)
        snapshot = self._base.snapshot.with_skeleton(proto.SerializeToString())
        super().__init__(snapshot, base.lowerings, cached=base.identity is not None)
        self.adapter_names = tuple(values)

    def _base_proto(self) -> protos.ModelProto:
        proto: protos.ModelProto = protos.ModelProto.FromString(self._base.snapshot.skeleton)
        return proto

    def _paired(self, products: Sequence[Product]) -> list[tuple[Product, Adapter]]:
        return [(x, self._adapters[_key(x)]) for x in products if _key(x) in self._adapters]

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Array]) -> None:
        """Adapters are merged into float matrices that nothing else reads. Others stay apart."""
        proto = self._base_proto()
        paired, readers = self._paired(products_of(proto.graph)), reader_counts(proto.graph)
        own = {x: value for x, value in weights.items() if x not in self.adapter_names}
        apart: dict[str, Array] = {}

        def current(name: str) -> Array:
            return weights[name] if name in weights else self.stored(name)[1].read()

        for adapter in self._adapters.values():
            products = [product for product, its in paired if its == adapter]
            matrix, factor = products[0].matrix, products[0].factor
            down, up = current(adapter.down), current(adapter.up).astype(FLOAT64) * self._scale
            alone = readers[matrix.constant] == len(products) and matrix.constant in self._held
            if alone and factor and all(_can_merge(x) and x.factor == factor for x in products):
                old, change = current(matrix.constant), down.astype(FLOAT64) @ (up / factor)
                new = old.astype(FLOAT64) + (change.T if matrix.transposed else change)
                own[matrix.constant] = new.astype(old.dtype)
            else:
                apart |= {adapter.down: down, adapter.up: up.astype(down.dtype)}
        attach(proto, [(x, adapter) for x, adapter in paired if adapter.down in apart], apart)
        model = Model(self._base.snapshot.with_skeleton(proto.SerializeToString()))
        self._write(model, path, own)


def _key(product: Product) -> tuple[str, bool]:
    return product.matrix.constant, product.matrix.transposed


def _can_merge(product: Product) -> bool:
    return not (product.matrix.quantized or product.matrix.shared)


def _parameters(product: Product, provenance: Provenance) -> list[str]:
    """A quantizer renames a matrix, but leaves the exporter's note on the old name."""
    constant = product.matrix.constant
    return provenance.parameters(constant) or provenance.parameters(_QUANTIZED.sub("", constant))


def _modules(product: Product, provenance: Provenance) -> list[str]:
    """The innermost is last. A quantizer's nodes have no metadata."""
    around = provenance.modules(read_node(product.node, {}, {}))
    parameters = [] if around else _parameters(product, provenance)
    parts = parameters[0].split(".")[:-1] if parameters else []
    return around or list(itertools.accumulate(parts, "{}.{}".format))


def _module_of(product: Product, provenance: Provenance) -> str:
    modules = _modules(product, provenance)
    named = re.fullmatch(r"(.+?)(\.MatMul)?\.weight(_\w+)?", product.matrix.constant)
    return named[1] if named else modules[-1] if modules else product.matrix.constant


def _labels(product: Product, provenance: Provenance) -> list[str]:
    constant, module = product.matrix.constant, _module_of(product, provenance)
    return [
        *(module, f"{module}.weight", constant, product.node.name),
        *_parameters(product, provenance),
        *_modules(product, provenance),
    ]


def _matching(
    products: Sequence[Product], provenance: Provenance, patterns: Sequence[str]
) -> list[Product]:
    # A file that was saved with adapters gets none on those.
    labelled = [
        (x, _labels(x, provenance)) for x in products if not x.matrix.constant.endswith(_ENDINGS)
    ]
    for pattern in patterns:
        if not any(matches(pattern, labels) for _, labels in labelled):
            near = difflib.get_close_matches(pattern, {x[0] for _, x in labelled}, 3, 0)
            raise InputError(
                f"the pattern {pattern!r} of LoRA matches no product with a constant matrix",
                hint=f"a pattern must match a whole name; the nearest are {near}"
                if near
                else "the model has no MatMul or Gemm of floats by such a matrix; use trainable",
            )
    return [x for x, labels in labelled if any(matches(pattern, labels) for pattern in patterns)]


def _first_values(product: Product, adapter: Adapter, rank: int, seed: int) -> dict[str, Array]:
    """A is drawn as PyTorch draws a linear layer. B is 0, so that the model starts as it was."""
    matrix = product.matrix
    if rank > max(matrix.depth, matrix.columns):
        raise InputError(
            f"a rank of {rank} is more than both sizes of {matrix.constant!r}, "
            f"{matrix.depth} and {matrix.columns}",
            hint="lower the rank, or train that matrix itself",
        )
    random = np.random.default_rng([seed % 2**64, zlib.crc32(adapter.down.encode())])
    down = random.uniform(-1, 1, (matrix.depth, rank)) / math.sqrt(matrix.depth or 1)
    up = np.zeros((rank, matrix.columns))
    return {adapter.down: down.astype(matrix.dtype), adapter.up: up.astype(matrix.dtype)}

"""The two kinds of model that can be trained, behind one interface."""

from __future__ import annotations

import abc
import functools
import json
import os
import pickle
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benday import files
from benday.caching.entries import Entry
from benday.errors import InputError, ShapeError
from benday.ir.constants import Constant, digest
from benday.ir.dimensions import Dim, Symbol, example, guard, map_dimensions, substitute
from benday.ir.editing import Copier
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.types import Array, TensorType
from benday.onnx_io.file import constants, tensors
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.snapshot import Snapshot
from benday.onnx_io.importer.control import CONTROL
from benday.onnx_io.importer.importer import Importer
from benday.onnx_io.importer.loading import lower_model
from benday.onnx_io.importer.resolver import Custom, Resolver
from benday.ops.views import IDENTITY
from benday.passes.blocked_attention import block_attention
from benday.runtime.feeds import Interface, Port
from benday.training import companions
from benday.training.checksums import checksum
from benday.training.weights import first_release
from benday.training.weights.judging import usage_in_model
from benday.training.weights.usage import WeightUsage
from benday.training.weights.variables import usage_in_ir

StoredTensor: TypeAlias = tuple[TensorType, Constant]


class _Source(abc.ABC):
    adapter_names: tuple[str, ...] = ()
    """The weights that LoRA has added to the given model."""

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}
        self.identity: str | None = None
        """What stands for the model in the disk cache, if that may hold its programs."""

    @abc.abstractmethod
    def stored(self, name: str) -> StoredTensor: ...

    def require_harmless(self, path: Path) -> None:
        """Refuse to write anything but a model over the files that this one came from."""
        files.require_writable(path)

    def checksum(self, name: str) -> int:
        if name not in self._checksums:
            self._checksums[name] = checksum(self.stored(name)[1].read())
        return self._checksums[name]


class OnnxSource(_Source):
    """An ONNX model, lowered anew for each kind of call, with its weights as variables."""

    def __init__(self, model: Any, lowerings: Custom | None, cached: bool = False) -> None:
        super().__init__()
        # Nothing identifies the code of a user's own lowerings.
        cached = cached and not lowerings
        snapshot = model if isinstance(model, Snapshot) else Snapshot(model, cached=cached)
        self.model, self.lowerings = Model(snapshot), lowerings
        self.identity = snapshot.identity if cached and snapshot.from_file else None
        graph = self.model.graph
        self.interface = Interface.of_model(self.model)
        self._companions = companions.of_decoder(snapshot.path, self.interface)
        self.names = dict.fromkeys([*graph.outputs, *graph.inputs, *graph.initializers])
        self.names.update(dict.fromkeys(graph.producers))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"}

    @functools.cached_property
    def _held(self) -> dict[str, Any]:
        return constants.held_in(self.model.proto.graph)

    def stored(self, name: str) -> StoredTensor:
        return self.model.stored(self._held[name])

    def stored_names(self) -> Collection[str]:
        return self._held.keys()

    def usage(
        self,
        predictions: Sequence[str],
        live: bool,
        targets: Sequence[str] = (),
        stopped: Sequence[str] = (),
    ) -> WeightUsage:
        """Gradients flow back from `predictions`, but not through the `stopped` tensors."""
        key = [*predictions], [*targets], [*stopped], live
        entry = self.identity and Entry("programs", "usage", self.identity, *key)
        if entry and (contents := entry.read()):
            known: WeightUsage = pickle.loads(contents)
            return known
        operators = Resolver(self.model, self.lowerings)
        operators.check(self.model.graph.needed([*predictions, *targets]))
        usage = usage_in_model(operators, self._held, predictions, targets, stopped, live)
        if entry:
            entry.write(pickle.dumps(usage))
        return usage

    def on_the_way(self, names: Sequence[str], results: Sequence[str]) -> dict[str, str]:
        """Those that `results` depend on. A mere second name of such a tensor stands for it."""
        graph, found = self.model.graph, {}
        read = {*results, *(x for node in graph.needed(results) for x in node.reads)}
        for name in names:
            same = name
            while same not in read and (node := graph.producers.get(same)):
                if node.operator != "Identity" or not node.inputs:
                    break
                same = node.inputs[0]
            if same in read:
                found[name] = same
        return found

    def unquantized(self, name: str) -> str | None:
        """The tensor of which this one is the quantized and dequantized form."""
        for operator in ("DequantizeLinear", "QuantizeLinear"):
            node = self.model.graph.producers.get(name)
            if node is None or node.operator != operator:
                return None
            name = node.inputs[0]
        return name

    def trained_by_first_release(
        self, results: Sequence[str], patterns: Sequence[str] | None
    ) -> list[str]:
        return first_release.trained(self.model, results, patterns)

    def inputs_for(self, results: Sequence[str]) -> list[str]:
        read = {*results, *(x for node in self.model.graph.needed(results) for x in node.reads)}
        return [port.name for port in self.interface.inputs if port.name in read]

    def structure(self) -> str:
        nodes = [node.SerializeToString() for node in self.model.proto.graph.node]
        return digest(nodes, self.model.proto.opset_import, self.model.proto.functions)

    def wiring(self) -> str | None:
        """A checksum of the nodes, which saving leaves as it is and no release changes."""
        nodes = [[x.op_type, [*x.input], [*x.output]] for x in self.model.proto.graph.node]
        return f"{zlib.crc32(json.dumps(nodes).encode()):08x}"

    def lower(
        self, results: Sequence[str], values: Mapping[str, Array], variables: set[str], **how: Any
    ) -> Ir:
        """`values` are the feeds and measured sizes. `how` holds the settings of the `Importer`."""
        examples = {name: values[name] for name in self.interface.ports if name in values}
        # Inputs that the results do not need may be absent, and may have no declared shape.
        absent = {port.name: () for port in self.interface.inputs if port.name not in examples}
        # The session decides on dropout. But a BatchNormalization in training mode uses the
        # batch's statistics in the saved file, and so it must here.
        how = {"dropout": False, **how, "live_statistics": how.get("live_statistics") or None}
        importer = Importer(Resolver(self.model, self.lowerings), CONTROL, **how)
        importer.ir.recomputes_scores = True
        ir = lower_model(importer, absent, results, examples, variables, measured=values)
        block_attention(ir)
        ir.main.inputs = [tensor for tensor in ir.main.inputs if tensor.name not in absent]
        return ir

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Array]) -> None:
        self._write(self.model, path, weights)

    def _write(
        self, model: Model, given: str | os.PathLike[str], weights: Mapping[str, Array]
    ) -> None:
        from benday.onnx_io.file import writer

        path = files.as_path(given)
        if os.fsdecode(given).endswith(os.sep) or (self.adapter_names and not path.suffix):
            raise InputError(
                f"cannot write {os.fsdecode(given)!r}: it names a folder",
                hint=f"name the model's file, such as {str(path / 'model.onnx')!r}",
            )
        if self._companions or self.adapter_names:
            files.make_folder(path.parent)
        writer.save(model, path, weights)
        companions.copy_beside(self._companions, path)

    def require_harmless(self, path: Path) -> None:
        from benday.onnx_io.file import writer

        writer.require_harmless(self.model, path)

    def with_weights(self, weights: Mapping[str, Array]) -> Any:
        from benday.onnx_io.file import writer

        proto = self.model.to_proto()
        for name, tensor in constants.writable(proto.graph, set(weights)).items():
            tensors.fill(tensor, writer.raw_data(weights[name]))
        return proto


class IrSource(_Source):
    """The variables are the weights. Those that the graph writes itself count as statistics."""

    def __init__(self, ir: Ir) -> None:
        super().__init__()
        self.ir = ir
        ports = (map(Port.of_tensor, each) for each in (ir.main.inputs, ir.main.outputs))
        self.interface = Interface(*ports)
        self.names = dict.fromkeys([*(x.name for x in ir.main.outputs), *ir.main.names])

    def __reduce__(self) -> tuple[Any, ...]:
        from benday.runtime.pickling import PickledIr

        return IrSource, (PickledIr(self.ir),)

    def stored(self, name: str) -> StoredTensor:
        variable = self.ir.main.variables[name]
        assert variable.data is not None
        return variable.type, variable.data

    def stored_names(self) -> Collection[str]:
        return self.ir.main.variables.keys()

    def usage(
        self,
        predictions: Sequence[str],
        live: bool,
        targets: Sequence[str] = (),
        stopped: Sequence[str] = (),
    ) -> WeightUsage:
        named = self._named()
        groups = ([named[name] for name in each] for each in (predictions, targets, stopped))
        return usage_in_ir(self.ir, *groups)

    def on_the_way(self, names: Sequence[str], results: Sequence[str]) -> dict[str, str]:
        named = self._named()
        ends = [named[name] for name in results]
        read = {*ends, *(x for op in self.ir.main.needed_ops(ends) for x in op.inputs)}
        found = {}
        for name in names:
            same = named[name]
            while same not in read and (op := same.produced_by(IDENTITY)):
                same = op.inputs[0]
            if same in read:
                found[name] = next((x for x in named if named[x] is same), name)
        return found

    def unquantized(self, name: str) -> str | None:
        return None

    def trained_by_first_release(
        self, results: Sequence[str], patterns: Sequence[str] | None
    ) -> list[str]:
        ends = [self._named()[name] for name in results]
        return usage_in_ir(self.ir, ends, []).select(patterns)

    def inputs_for(self, results: Sequence[str]) -> list[str]:
        return [port.name for port in self.interface.inputs]

    def structure(self) -> str:
        return digest([[op.type for op in graph.ops] for graph in self.ir.graph_schedule()])

    def wiring(self) -> str | None:
        """The ops that a function makes may change with a release."""
        return None

    def _named(self) -> dict[str, Tensor]:
        main = self.ir.main
        return {**{x.name: x for x in main.outputs}, **{name: main[name] for name in main.names}}

    def lower(
        self, results: Sequence[str], examples: Mapping[str, Array], variables: set[str], **_: Any
    ) -> Ir:
        """A copy, whose symbols have the sizes of `examples` as theirs."""
        source, ir, named = self.ir.main, Ir(), self._named()
        ir.wide = self.ir.wide
        sizes: dict[Symbol, Dim] = {}
        pairs = [pair for x in source.inputs for pair in zip(x.shape, examples[x.name].shape)]
        for symbol in self.ir.symbols.symbols:
            size = next((size for dim, size in pairs if dim == symbol.dim), symbol.example)
            sizes[symbol] = ir.symbols.new(symbol.name, size)
        resized = functools.partial(substitute, value_of=sizes.__getitem__)
        fits = all(guard(resized(x.expression), x.relation, 0) for x in self.ir.symbols.guards)
        if not fits or any(example(resized(dim)) != size for dim, size in pairs):
            declared = ", ".join(tensor.describe() for tensor in source.inputs)
            raise ShapeError(f"the graph was built for {declared}", "equal names mean equal sizes")
        copy = _Resizer(ir.main, resized)
        copy.copy_graph(source)
        for tensor in (*source.inputs, *source.variables.values()):
            copy(tensor).name = tensor.name
        ir.main.variables = {name: copy(x) for name, x in source.variables.items()}
        ir.main.updates = {name: copy(x._current()) for name, x in source.updates.items()}
        ir.main.names = {name: copy(tensor) for name, tensor in named.items()}
        ir.main.names.update({x.name: x for x in (*ir.main.inputs, *ir.main.variables.values())})
        ir.main.outputs = [copy(named[name]) for name in results]
        return ir

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Array]) -> None:
        raise InputError(
            "a benday.Ir cannot be saved as ONNX", hint="use weights() or save_checkpoint"
        )


class _Resizer(Copier):
    """Copies a graph, and those that it calls, into an `Ir` with other symbols."""

    def __init__(self, graph: Graph, resized: Callable[[Dim], Dim]) -> None:
        super().__init__(graph, {})
        self._resized = resized
        self._graphs: dict[Graph, Graph] = {}

    def copy_graph(self, source: Graph) -> None:
        main = self.graph
        for old in reversed(source.ir.graph_schedule()):
            new = main if old is source else main.ir.create_graph(old.name)
            self.graph = self._graphs[old] = new
            new.inputs, outputs = list(map(self, old.inputs)), old.outputs
            self.copy_ops(old.ops)
            new.outputs = map(self, outputs)

    def type_for(self, tensor: Tensor) -> TensorType:
        return TensorType(tensor.dtype, tuple(map(self._resized, tensor.shape)))

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        copy = super().copy_tensor(tensor)
        if tensor.dims is not None:
            dims = [self._resized(dim) for dim in tensor.dims.flat]
            copy.dims = np.array(dims, dtype=object).reshape(tensor.dims.shape)
        return copy

    def attributes_for(self, op: Op) -> dict[str, Any]:
        attributes: dict[str, Any] = map_dimensions(op.attributes, self._resized)
        if op.calls:
            attributes["graphs"] = tuple(self._graphs[callee] for callee, _ in op.calls)
        return attributes

"""An ONNX model as a `Source`."""

from __future__ import annotations

import functools
import json
import os
import pickle
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benday import files
from benday.caching.entries import Entry
from benday.errors import InputError
from benday.ir import tracing
from benday.ir.constants import digest
from benday.ir.graph import Ir
from benday.ir.types import Array
from benday.onnx_io.file import constants, tensors
from benday.onnx_io.file.model import Model
from benday.onnx_io.file.snapshot import Snapshot
from benday.onnx_io.importer.control import CONTROL
from benday.onnx_io.importer.importer import Importer
from benday.onnx_io.importer.loading import lower_model
from benday.onnx_io.importer.resolver import Custom, Resolver
from benday.passes.blocked_attention import block_attention
from benday.runtime.feeds import Interface
from benday.training.sources import companions
from benday.training.sources.source import Source, StoredTensor
from benday.training.weights import first_release
from benday.training.weights.judging import usage_in_model
from benday.training.weights.usage import WeightUsage

if TYPE_CHECKING:
    from benday.inference import InferenceSession


class OnnxSource(Source):
    """An ONNX model, lowered anew for each kind of call, with its weights as variables."""

    def __init__(self, model: Any, lowerings: Custom | None, cached: bool = False) -> None:
        # Nothing identifies the code of a user's own lowerings.
        cached = cached and not lowerings
        snapshot = model if isinstance(model, Snapshot) else Snapshot(model, cached=cached)
        self.model, self.lowerings = Model(snapshot), lowerings
        graph = self.model.graph
        names = [*graph.outputs, *graph.inputs, *graph.initializers, *graph.producers]
        super().__init__(Interface.of_model(self.model), names)
        self.identity = snapshot.identity if cached and snapshot.from_file else None
        self._companions = companions.of_decoder(snapshot.path, self.interface)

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
        graph, read, found = self.model.graph, self._read_for(results), {}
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
        read = self._read_for(results)
        return [port.name for port in self.interface.inputs if port.name in read]

    def _read_for(self, results: Sequence[str]) -> set[str]:
        return {*results, *(x for node in self.model.graph.needed(results) for x in node.reads)}

    def structure(self) -> str:
        nodes = [node.SerializeToString() for node in self.model.proto.graph.node]
        return digest(nodes, self.model.proto.opset_import, self.model.proto.functions)

    def wiring(self) -> str | None:
        nodes = [[x.op_type, [*x.input], [*x.output]] for x in self.model.proto.graph.node]
        return f"{zlib.crc32(json.dumps(nodes).encode()):08x}"

    def lower(
        self, results: Sequence[str], values: Mapping[str, Array], variables: set[str], **how: Any
    ) -> Ir:
        examples = {name: values[name] for name in self.interface.ports if name in values}
        # Inputs that the results do not need may be absent, and may have no declared shape.
        absent = {port.name: () for port in self.interface.inputs if port.name not in examples}
        # The session decides on dropout. But a BatchNormalization in training mode uses the
        # batch's statistics in the saved file, and so it must here.
        how = {"dropout": False, **how, "live_statistics": how.get("live_statistics") or None}
        importer = Importer(Resolver(self.model, self.lowerings), CONTROL, **how)
        importer.ir.recomputes_scores = True
        ir = lower_model(importer, absent, results, examples, variables, measured=values)
        with tracing.rewriting("block_attention", ir.main):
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

    def opened(
        self, session: Callable[..., InferenceSession], weights: Mapping[str, Array]
    ) -> InferenceSession:
        return session(self.with_weights(weights), lowerings=self.lowerings)

    def with_weights(self, weights: Mapping[str, Array]) -> Any:
        from benday.onnx_io.file import writer

        proto = self.model.to_proto()
        for name, tensor in constants.writable(proto.graph, set(weights)).items():
            tensors.fill(tensor, writer.raw_data(weights[name]))
        return proto

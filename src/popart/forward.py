"""A session's model as the `Ir` of its forward pass, with the local replicas side by side."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper

import benday
from benday import Tensor
from popart import ids, models, training
from popart.dataflow import DataFlow, Factors
from popart.dialect import BROADCAST, Translation
from popart.errors import popart_exception
from popart.inner_anchors import InnerAnchors
from popart.lowerings import LOWERINGS
from popart.lowerings.collectives import across
from popart.models import is_graphcore
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.program import SEED
from popart.replication import replicas_for, replicate
from popart.stepio import Stream
from popart.tensors import InputShapeInfo, is_float, numpy_type
from popart.variables import Layout, settings_in


class Forward:
    """Changes `model`. With an `optimizer`, it keeps all that the gradients of `loss` need."""

    def __init__(
        self,
        model: onnx.ModelProto,
        dataFlow: DataFlow,
        shapes: InputShapeInfo,
        patterns: Patterns,
        options: SessionOptions,
        loss: str = "",
        optimizer: Optimizer | None = None,
    ) -> None:
        self.model, self.dataFlow, self.patterns, self.options = model, dataFlow, patterns, options
        self.loss, self.optimizer, self._trains = loss, optimizer, optimizer is not None
        graph, replicas = model.graph, replicas_for(options)
        self.factors = Factors(
            dataFlow.batchesPerStep(), options.getAccumulationFactor(), len(replicas.local)
        )
        self.saved = _take_saved_state(graph)
        _check_ids(graph)
        notes = {entry.key: entry.value for entry in model.metadata_props}
        self._weights = weights = {tensor.name: tensor for tensor in graph.initializer}
        self.layout = Layout(replicas, settings_in(notes, weights) if replicas.count > 1 else {})
        models.replace(graph.input, [each for each in graph.input if each.name not in weights])
        inputs = [_typed(each, shapes) for each in graph.input]
        self._shared = [name for name in inputs if BROADCAST + name in notes]
        self.feeds = {x: [x] if x in self._shared else self.layout.copies(x) for x in inputs}
        self.inner = InnerAnchors(graph, dataFlow.anchors())
        self._translate()
        self._choose_tensors()
        self.initializers = {name: self._as_stream(x) for name, x in weights.items()}
        self._replicate()
        self.ir = self._load()

    def tensors(self, name: str) -> list[Tensor]:
        """Each local replica's tensor with that id."""
        return [self.ir.main[copy] for copy in self.layout.copies(name)]

    def _translate(self) -> None:
        self.translation = Translation(
            self.model,
            [*self._weights, *self.inner.slots.values()],
            training=self._trains,
            strided_groups=self.options.groupNormStridedChannelGrouping,
        )
        if strays := self.translation.writes.strays:
            raise popart_exception(f"CopyVarUpdate writes to {strays}, which are no initializers")
        self.last = self.translation.writes.last
        """By slot, the id of its final value."""
        self.writes = {name: value for name, value in self.last.items() if name in self._weights}

    def _choose_tensors(self) -> None:
        """Find the ids whose values or gradients are needed, and keep those from vanishing."""
        graph, anchors = self.model.graph, self.dataFlow.anchors()
        known = {*self.feeds, *self._weights, *(x for node in graph.node for x in node.output)}
        if self._trains and self.loss not in known - {""}:
            raise popart_exception(f"the loss {self.loss!r} is not a tensor of the model")
        differentiable = training.leading_to(graph, self.loss) if self._trains else set()
        sources = [x.removeprefix(ids.GRADIENT) for x in anchors if x.startswith(ids.GRADIENT)]
        sources = [self.inner.offsets.get(name, name) for name in sources]
        tracked = training.tracked_by(self.options.automaticLossScalingSettings, graph)
        if unknown := [name for name in tracked if name not in known]:
            raise popart_exception(f"toTrackTensors names {unknown}, which the model lacks")
        self.sources = [name for name in sources if name in differentiable]
        """The tensors whose gradients are anchored."""
        self.tracked = [name for name in tracked if name in differentiable]
        """Those whose gradients the loss scale follows."""
        self.translation.keep_from_folding(self.sources)
        if self.patterns.SoftMaxGradDirect and self._trains:
            self.translation.fuse_softmax_gradients({*self.sources, *self.tracked})
        self._changing = self._changing_weights()
        self.trainable = [x for x in self._changing if x in differentiable and x not in self.writes]
        self.shown = {name: name for name in anchors if name in known}
        """By anchor, the id of its value."""
        self.shown |= {name: self.last[slot] for name, slot in self.inner.slots.items()}
        self.printed = [node.output[0] for node in graph.node if is_graphcore(node, "PrintTensor")]

    def _changing_weights(self) -> Collection[str]:
        """Those that are variables even if no node writes to them."""
        if not self._trains:
            return () if self.options.constantWeights else self._weights
        read = {name for node in self.model.graph.node for name in models.reads(node)}
        floats = []
        for name, weight in self._weights.items():
            if is_float(dtype := helper.tensor_dtype_to_np_dtype(weight.data_type)):
                floats.append(name)
            elif name in read:
                raise popart_exception(
                    f"initializer {name!r} is {dtype}, and in training every initializer is a "
                    "variable, which must be a float; make it with aiOnnx.constant, or use "
                    "GraphTransformer's convertAllFixedPointInitializersToConstants"
                )
        return floats

    def _as_stream(self, weight: onnx.TensorProto) -> Stream:
        dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
        transfers = self.factors.micro_batches * self.factors.replicas
        return Stream(weight.name, dtype, self.layout.shape_on_replica(weight), transfers)

    def _replicate(self) -> None:
        layout = self.layout
        private = [*self.writes, *layout.settings]
        clips = self.optimizer and self.optimizer._clipping
        if clips and not layout.settings.keys().isdisjoint(self.trainable):
            # Each replica clips by the norm of its own weights' gradients.
            private += self.trainable
        several = layout.replicas.count > 1
        own = {name: layout.on_replicas(self._weights[name]) for name in private if several}
        replicate(self.model.graph, layout.replicas, self._shared, own, self.translation.opset)
        self.stored = {
            name: layout.copies(name) if name in private else [name]
            for name in (*self.writes, *self._changing)
        }
        """By weight, the variables of the `Ir`: one for each local replica, or one for all."""

    def _load(self) -> benday.Ir:
        wanted = [*self.shown.values(), *self.sources, *self.tracked, *self.printed]
        wanted += [*self.last.values(), *self.trainable, *([self.loss] if self._trains else [])]
        outputs = (copy for name in dict.fromkeys(wanted) for copy in self.layout.copies(name))
        model = self.translation.finish(outputs)
        variables = [copy for copies in self.stored.values() for copy in copies]

        def load(noting: bool) -> benday.Ir:
            return benday.load(
                model,
                lowerings=LOWERINGS | across(self.layout.replicas) | self.inner.lowerings(noting),
                variables=variables,
                dropout=self._trains,
                random_key=_seed,
                wide=False,
            )

        if self.inner.slots:
            load(noting=True)
        return load(noting=False)


def _seed(main: benday.Graph) -> Tensor:
    return main.variable(SEED, np.int64(0))


def _take_saved_state(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    inputs = {each.name for each in graph.input}
    state = [x for x in graph.initializer if x.name.startswith(ids.STATE) and x.name not in inputs]
    saved = {tensor.name: tensor for tensor in state}
    if saved:
        models.replace(graph.initializer, [x for x in graph.initializer if x.name not in saved])
    return saved


def _check_ids(graph: onnx.GraphProto) -> None:
    made = (name for node in models.all_nodes(graph) for name in node.output)
    for name in (*(each.name for each in graph.input), *made):
        if "___" in name and (found := [prefix for prefix in ids.RESERVED if prefix in name]):
            raise popart_exception(f"the id {name!r} contains the reserved prefix {found[0]!r}")


def _typed(value: onnx.ValueInfoProto, shapes: InputShapeInfo) -> str:
    """Give an input its static shape, and return its id."""
    if shapes.has(value.name):
        info = shapes.get(value.name)
        code = helper.np_dtype_to_tensor_dtype(numpy_type(info.dataType()))
        value.type.CopyFrom(helper.make_tensor_type_proto(code, info.shape()))
    type = value.type.tensor_type
    static = all(each.HasField("dim_value") and each.dim_value >= 0 for each in type.shape.dim)
    if not (type.elem_type and type.HasField("shape") and static):
        raise popart_exception(
            f"input {value.name!r} has no static shape; give it one with InputShapeInfo().add"
        )
    return str(value.name)

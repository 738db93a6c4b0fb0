"""A session's model as one `benday.Ir`, which runs one micro-batch on every replica."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import benday
from benday import Tensor, ops
from benday.training.parallel.replicas import Replicas
from popart import ids, integers, models, training
from popart.annotations import EXCLUDED_PATTERNS, INPLACE_PRIORITIES
from popart.dataflow import DataFlow, Factors
from popart.dialect import BROADCAST, Translation
from popart.effects import NOT_ABORTED
from popart.enums import AnchorReturnTypeId
from popart.errors import popart_exception
from popart.inner_anchors import InnerAnchors
from popart.log import log
from popart.lowerings import LOWERINGS
from popart.lowerings.collectives import across
from popart.lowerings.table import sizes
from popart.models import is_graphcore
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.replication import replicas_for, replicate
from popart.settings import VariableSettings
from popart.stepio import Stream, Streams
from popart.tensors import Array, InputShapeInfo, is_float, numpy_type
from popart.updates import Trained, Updates
from popart.variables import Variable, settings_in

SEED = ids.HIDDEN + "seed"

_SEED_STEP = 0x2545F4914F6CDD1D
"""Odd and large, so that the draws of nearby seeds are not each other's a few runs later."""


class Program:
    """An `Ir` as it stands: each output is an anchor, and each variable a weight."""

    _spread: Mapping[str, VariableSettings] = {}
    """The weights that have settings of their own, if there are several replicas."""

    def __init__(
        self, ir: benday.Ir, dataFlow: DataFlow, factors: Factors, replicas: Replicas
    ) -> None:
        self.ir, self.dataFlow, self.factors, self.replicas = ir, dataFlow, factors, replicas
        self.name = "maingraph"
        self.options = benday.Options()
        self.feeds = {tensor.name: [tensor.name] for tensor in ir.main.inputs}
        """By id, the inputs of the `Ir`: one for each replica, or one for all."""
        self.fetches = {tensor.name: [index] for index, tensor in enumerate(ir.main.outputs)}
        """By anchor, each replica's position among the outputs."""
        self.variables = {name: Variable([name], replicas) for name in ir.main.variables}
        self.initializers: dict[str, Stream] = {}
        """What each would be if it were streamed."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        self.described: dict[str, tuple[str, dict[str, Any]]] = {}
        self.recomputed: set[str] = set()
        self.seeded = False
        """Whether anything draws from the variable `SEED`."""

    def tensor(self, name: str) -> Tensor:
        """The tensor with that id, on the first replica."""
        for candidate in (name, self._copies(name)[0]):
            if candidate in self.ir.main:
                return self.ir.main[candidate]
        raise popart_exception(f"the session has no tensor {name!r}")

    def constant(self, weight: onnx.TensorProto) -> Array:
        """The host's copy of an initializer that is no variable."""
        return self._variable(weight.name, []).restored(numpy_helper.to_array(weight))

    def _variable(self, weight: str, copies: Sequence[str]) -> Variable:
        """The weight, or some of its optimiser's state."""
        return Variable(copies, self.replicas, self._spread.get(weight, VariableSettings()))

    def _copies(self, name: str) -> list[str]:
        """They bear the replicas' global numbers, by which random operators tell them apart."""
        return [ids.of_replica(name, each, self.replicas.count) for each in self.replicas.local]

    def streams(self) -> Streams:
        inputs = self._input_streams()
        unused = self.feeds.keys() - inputs.keys()
        return Streams(inputs, self._anchor_streams(), unused, self.initializers)

    def _input_streams(self) -> dict[str, Stream]:
        """The inputs that something reads."""
        main = self.ir.main
        live = _needed(main, main.updates.values())
        read = {tensor.name for tensor in main.inputs if tensor in live}
        return {
            name: self._stream(name, main[copies[0]], self.factors.micro_batches * len(copies))
            for name, copies in self.feeds.items()
            if not read.isdisjoint(copies)
        }

    def _anchor_streams(self) -> dict[str, Stream]:
        factors, outputs = self.factors, self.ir.main.outputs
        return {
            name: self._stream(
                name,
                outputs[positions[0]],
                factors.micro_batches // factors.period(self.dataFlow.art(name)) * len(positions),
            )
            for name, positions in self.fetches.items()
        }

    def _stream(self, name: str, tensor: Tensor, transfers: int) -> Stream:
        return Stream(name, tensor.dtype, tuple(sizes(tensor)), transfers)


class ModelProgram(Program):
    """Changes `model`. With an `optimizer` it trains on `loss`."""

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
        self._graph = graph = model.graph
        self.replicas = replicas = replicas_for(options)
        trains, anchors = optimizer is not None, dataFlow.anchors()
        saved = _take_saved_state(graph)
        _check_ids(graph)
        notes = {entry.key: entry.value for entry in model.metadata_props}
        weights = {tensor.name: tensor for tensor in graph.initializer}
        self._spread = settings_in(notes, weights) if replicas.count > 1 else {}
        models.replace(graph.input, [each for each in graph.input if each.name not in weights])
        inputs = [_typed(each, shapes) for each in graph.input]
        self._inner = inner = InnerAnchors(graph, anchors)
        slots, strided = [*weights, *inner.slots.values()], options.groupNormStridedChannelGrouping
        translation = Translation(model, slots, training=trains, strided_groups=strided)
        if strays := translation.writes.strays:
            raise popart_exception(f"CopyVarUpdate writes to {strays}, which are no initializers")
        last = translation.writes.last
        writes = {name: value for name, value in last.items() if name in weights}

        known = {*inputs, *weights, *(name for node in graph.node for name in node.output)}
        if trains and loss not in known - {""}:
            raise popart_exception(f"the loss {loss!r} is not a tensor of the model")
        differentiable = training.leading_to(graph, loss) if trains else set()
        sources = [x.removeprefix(ids.GRADIENT) for x in anchors if x.startswith(ids.GRADIENT)]
        sources = [inner.offsets.get(name, name) for name in sources]
        tracked = training.tracked_by(options.automaticLossScalingSettings, graph)
        if unknown := [name for name in tracked if name not in known]:
            raise popart_exception(f"toTrackTensors names {unknown}, which the model lacks")
        sources, tracked = ([x for x in each if x in differentiable] for each in (sources, tracked))
        translation.keep_from_folding(sources)
        if patterns.SoftMaxGradDirect and trains:
            translation.fuse_softmax_gradients({*sources, *tracked})
        floats = self._float_weights(weights, trains)
        variables = [*writes, *(floats if trains else () if options.constantWeights else weights)]
        trainable = [x for x in floats if x in differentiable and x not in writes]
        shown = {x: x for x in anchors if x in known} | {x: last[y] for x, y in inner.slots.items()}
        printed = [node.output[0] for node in graph.node if is_graphcore(node, "PrintTensor")]
        wanted = [*shown.values(), *sources, *tracked, *printed, *last.values(), *trainable]

        private = [*writes, *self._spread]
        if optimizer and optimizer._clipping and not self._spread.keys().isdisjoint(trainable):
            # Each replica clips by the norm of its own weights' gradients.
            private += trainable
        shared = [name for name in inputs if BROADCAST + name in notes]
        factors = Factors(
            dataFlow.batchesPerStep(), options.getAccumulationFactor(), len(replicas.local)
        )
        initializers = {name: self._as_stream(x, factors) for name, x in weights.items()}
        own = {name: self._on_replicas(weights[name]) for name in private if replicas.count > 1}
        replicate(graph, replicas, shared, own, translation.opset)
        stored = {name: self._copies(name) if name in private else [name] for name in variables}
        outputs = (
            x for name in dict.fromkeys(wanted + [loss] * trains) for x in self._copies(name)
        )
        ir = self._load(translation.finish(outputs), stored.values(), trains)
        super().__init__(ir, dataFlow, factors, replicas)
        self.name = self.name if graph.name.startswith("BuilderGraph_") else graph.name or self.name
        self.described, self.initializers = translation.described, initializers
        self.variables = {name: self._variable(name, copies) for name, copies in stored.items()}
        self.feeds = {name: [name] if name in shared else self._copies(name) for name in inputs}
        self.options = self._compiler_options(model, patterns, options)

        main = ir.main
        self._values = {name: self._tensors(source) for name, source in shown.items()}
        self._held = {name: [main[copy] for copy in copies] for name, copies in stored.items()}
        self._during = {
            variable: value
            for name, source in writes.items()
            for variable, value in zip(self._held[name], self._tensors(source))
        }
        self._after = dict(self._during)
        effects = [tensor for name in printed for tensor in self._tensors(name)]
        if NOT_ABORTED in last:
            # Other processes wait in this exchange, so an Abort keeps them from updating too.
            effects += replicas.all_reduce(self._tensors(last[NOT_ABORTED]), "and")
        if optimizer is not None:
            self.recomputed = training.recomputed_nodes(
                graph, self.described, options.autoRecomputation
            )
            updates = Updates(ir, optimizer, options, factors, saved, main[SEED], replicas)
            self._train(updates, loss, trainable, sources, tracked)
        self._finish(effects)

    def _load(
        self, model: onnx.ModelProto, variables: Iterable[Sequence[str]], trains: bool
    ) -> benday.Ir:
        names = [copy for copies in variables for copy in copies]

        def load(noting: bool) -> benday.Ir:
            lowerings = LOWERINGS | across(self.replicas) | self._inner.lowerings(noting)
            return benday.load(
                model,
                None,
                lowerings,
                variables=names,
                dropout=trains,
                random_key=_seed,
                wide=False,
            )

        if self._inner.slots:
            load(noting=True)
        return load(noting=False)

    def _as_stream(self, weight: onnx.TensorProto, factors: Factors) -> Stream:
        settings = self._spread.get(weight.name, VariableSettings())
        shape = settings.shapeOnReplica(weight.dims, self.replicas.count, weight.name)
        dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
        return Stream(weight.name, dtype, tuple(shape), factors.micro_batches * factors.replicas)

    def _on_replicas(self, weight: onnx.TensorProto) -> list[onnx.TensorProto]:
        variable = self._variable(weight.name, self._copies(weight.name))
        values = variable.on_replicas(self.constant(weight))
        return [numpy_helper.from_array(np.asarray(value)) for value in values.values()]

    def _tensors(self, name: str) -> list[Tensor]:
        return [self.ir.main[copy] for copy in self._copies(name)]

    def _float_weights(self, weights: dict[str, onnx.TensorProto], trains: bool) -> list[str]:
        dtypes = {name: helper.tensor_dtype_to_np_dtype(x.data_type) for name, x in weights.items()}
        read = {name for node in self._graph.node for name in models.reads(node)} if trains else ()
        for name, dtype in dtypes.items():
            if name in read and not is_float(dtype):
                raise popart_exception(
                    f"initializer {name!r} is {dtype}, and in training every initializer is a "
                    "variable, which must be a float; make it with aiOnnx.constant, or use "
                    "GraphTransformer's convertAllFixedPointInitializersToConstants"
                )
        return [name for name, dtype in dtypes.items() if is_float(dtype)]

    def _compiler_options(
        self, model: onnx.ModelProto, patterns: Patterns, options: SessionOptions
    ) -> benday.Options:
        def refuses(notes: dict[str, Any]) -> bool:
            excluded = b"InPlace" in notes.get(EXCLUDED_PATTERNS, ())
            return excluded or max(notes.get(INPLACE_PRIORITIES, ()), default=1) <= 0

        # The option speaks of the model's own subgraphs, not of the one that holds the update.
        has_bodies = bool(model.functions) or any(map(models.bodies, self._graph.node))
        return benday.Options(
            inplace=patterns.InPlace,
            zero_copy=options.aliasZeroCopy or not has_bodies,
            rewrites=patterns._rewrites(),
            poison=options.opxAliasChecking or options.opxModifyChecking,
            out_of_place=[name for name, (_, notes) in self.described.items() if refuses(notes)],
        )

    def _train(
        self,
        updates: Updates,
        loss: str,
        trainable: Sequence[str],
        sources: Sequence[str],
        tracked: Sequence[str],
    ) -> None:
        losses = self._tensors(loss)
        shadows = integers.shadows(losses) if losses[0].dtype.kind in "iu" else {}
        if losses[0].size != 1 or not (shadows or is_float(losses[0].dtype)):
            raise popart_exception(
                f"the loss {losses[0].describe()} must be one number; reduce it with identityloss"
            )
        losses = [shadows.get(each, each) for each in losses]
        reached = benday.autodiff.has_gradient(losses, [self._held[name][0] for name in trainable])
        trained = [name for name, has_gradient in zip(trainable, reached) if has_gradient]
        halves = [x for x in tracked if self.tensor(x).dtype == np.float16]
        halves = [x for x in halves if self.tensor(x).role != "constant"]
        if tracked and not halves:
            log.warning("no tracked gradient is float16, so the loss scale stays as it is")
        tensors = {name: self._tensors(name) for name in (*trained, *sources, *halves)}
        flat = [tensor for each in tensors.values() for tensor in each]
        found = training.gradients_of(losses, updates.loss_scale, flat, self.recomputed, shadows)
        gradients = {name: [found[tensor] for tensor in each] for name, each in tensors.items()}
        for name, each in gradients.items():
            self._values[ids.GRADIENT + name] = each
            for gradient, copy in zip(each, self._copies(ids.GRADIENT + name)):
                gradient.named(copy)
        for name, offset in self._inner.offsets.items():
            if offset in gradients:
                self._values[ids.GRADIENT + name] = gradients[offset]
        groups = {name: x.groups(self.replicas.count) for name, x in self._spread.items()}
        weights = {x: Trained(self._held[x], gradients[x], groups.get(x)) for x in trained}
        self._after |= updates.build(weights, [gradients[name] for name in halves])
        for name, scalar in updates.scalars([self._held[name][0] for name in trained]).items():
            self._values[name] = [scalar] * len(losses)
        self._during |= updates.accumulated if self.factors.accumulation > 1 else self._after
        self._held |= updates.state
        for name, each in updates.state.items():
            weight = name.partition("___")[2]
            self.variables[name] = self._variable(weight, [variable.name for variable in each])
        self.settings = updates.settings
        for name in trained:
            self._values[ids.UPDATED + name] = self._for_each(
                [self._after[x] for x in self._held[name]]
            )

    def _for_each(self, values: list[Tensor]) -> list[Tensor]:
        """For each local replica, its own value or the one that all share."""
        return values * (self.factors.replicas // len(values))

    def _finish(self, effects: list[Tensor]) -> None:
        """Choose the outputs, and only then write to the variables, which changes their tensors."""
        main, outputs = self.ir.main, list[Tensor]()
        self.fetches = {}
        for name in self.dataFlow.anchors():
            if name in self._held:
                final = self.dataFlow.art(name).id() is AnchorReturnTypeId.Final
                moment = self._after if final else self._during
                values = [ops.identity(moment.get(each, each)) for each in self._held[name]]
                self._values[name] = self._for_each(values)
            if name not in self._values:
                raise popart_exception(
                    f"anchor {name!r} is not a tensor of the session; a gradient exists only in "
                    "training, and only for a tensor that leads to the loss"
                )
            self.fetches[name] = list(range(len(outputs), len(outputs) + self.factors.replicas))
            outputs += self._values[name]
        main.outputs = outputs + effects
        self.seeded = main[SEED] in _needed(main, self._after.values())
        if self.seeded:
            self._after[main[SEED]] = main[SEED] + _SEED_STEP
        for variable, value in self._after.items():
            ops.assign(variable, value)


def _needed(main: benday.Graph, stored: Iterable[Tensor]) -> set[Tensor]:
    """What the outputs, and the values that variables take, are computed from."""
    wanted = {*main.outputs, *stored}
    return wanted.union(*(op.inputs for op in main.needed_ops(wanted)))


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

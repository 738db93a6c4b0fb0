"""A session's model as one `benday.Ir`, which runs one micro-batch on every replica."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

import benday
from benday import Tensor, ops
from benday.training.parallel.replicas import Replicas
from popart import ids, models, training
from popart.annotations import EXCLUDED_PATTERNS, INPLACE_PRIORITIES
from popart.dataflow import DataFlow, Factors
from popart.dialect import BROADCAST, GROUPED, Translation, is_graphcore
from popart.enums import AnchorReturnTypeId, CommGroupType, VariableRetrievalMode
from popart.errors import popart_exception
from popart.log import log
from popart.lowerings import LOWERINGS
from popart.lowerings.collectives import across
from popart.lowerings.table import sizes
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.settings import CommGroup
from popart.stepio import Stream
from popart.tensors import InputShapeInfo, is_float, numpy_type
from popart.updates import Trained, Updates

SEED = ids.HIDDEN + "seed"

_SEED_STEP = 0x2545F4914F6CDD1D
"""Odd and large, so that the draws of nearby seeds are not each other's a few runs later."""


class Program:
    """An `Ir` as it stands: each output is an anchor, and each variable a weight."""

    def __init__(self, ir: benday.Ir, dataFlow: DataFlow, factors: Factors) -> None:
        self.ir, self.dataFlow, self.factors = ir, dataFlow, factors
        self.name = "maingraph"
        self.options = benday.Options()
        self.feeds = {tensor.name: [tensor.name] for tensor in ir.main.inputs}
        """By id, the inputs of the `Ir`: one for each replica, or one for all."""
        self.fetches = {tensor.name: [index] for index, tensor in enumerate(ir.main.outputs)}
        """By anchor, each replica's position among the outputs."""
        self.variables = {name: [name] for name in ir.main.variables}
        self.initializers: dict[str, Stream] = {}
        """What each would be if it were streamed."""
        self.settings: dict[str, tuple[str | None, str]] = {}
        self.described: dict[str, tuple[str, dict[str, Any]]] = {}
        self.recomputed: set[str] = set()
        self.seeded = False
        """Whether anything draws from the variable `SEED`."""

    def tensor(self, name: str) -> Tensor:
        """The tensor with that id, on the first replica."""
        for candidate in (name, ids.of_replica(name, 0, self.factors.replicas)):
            if candidate in self.ir.main:
                return self.ir.main[candidate]
        raise popart_exception(f"the session has no tensor {name!r}")

    def input_streams(self) -> dict[str, Stream]:
        """The inputs that something reads."""
        main = self.ir.main
        live = _needed(main, main.updates.values())
        read = {tensor.name for tensor in main.inputs if tensor in live}
        return {
            name: self._stream(name, main[copies[0]], self.factors.micro_batches * len(copies))
            for name, copies in self.feeds.items()
            if not read.isdisjoint(copies)
        }

    def anchor_streams(self) -> dict[str, Stream]:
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
        self._replicas = options.getGlobalReplicationFactor()
        trains, anchors = optimizer is not None, dataFlow.anchors()
        saved = _take_saved_state(graph)
        _check_ids(graph)
        notes = {entry.key: entry.value for entry in model.metadata_props}
        _check_variable_settings(notes, self._replicas)
        weights = {tensor.name: tensor for tensor in graph.initializer}
        models.replace(graph.input, [each for each in graph.input if each.name not in weights])
        inputs = [_typed(each, shapes) for each in graph.input]
        translation = Translation(model, strided_groups=options.groupNormStridedChannelGrouping)
        translation.check_bodies(self._replicas, trains)

        known = {*inputs, *weights, *(name for node in graph.node for name in node.output)}
        if trains and loss not in known - {""}:
            raise popart_exception(f"the loss {loss!r} is not a tensor of the model")
        differentiable = training.leading_to(graph, loss) if trains else set()
        sources = [x.removeprefix(ids.GRADIENT) for x in anchors if x.startswith(ids.GRADIENT)]
        tracked = training.tracked_by(options.automaticLossScalingSettings, graph)
        if unknown := [name for name in tracked if name not in known]:
            raise popart_exception(f"toTrackTensors names {unknown}, which the model lacks")
        sources, tracked = ([x for x in each if x in differentiable] for each in (sources, tracked))
        translation.keep_from_folding(sources)
        if patterns.SoftMaxGradDirect and trains:
            translation.fuse_softmax_gradients({*sources, *tracked})
        if refused := [name for name in _copied_to(graph) if name not in weights]:
            raise popart_exception(f"CopyVarUpdate writes to {refused}, which are no initializers")
        writes = translation.chain_writes(weights, trains)
        effects = [x.output[0] for x in graph.node if is_graphcore(x, "Abort", "PrintTensor")]
        floats = self._float_weights(weights, trains)
        variables = [*writes, *(floats if trains else () if options.constantWeights else weights)]
        variables = list(dict.fromkeys(variables))
        trainable = [x for x in floats if x in differentiable and x not in writes]
        wanted = [x for x in anchors if x in known]
        wanted += [*sources, *tracked, *effects, *writes.values(), *trainable, *[loss] * trains]

        shared = [name for name in inputs if BROADCAST + name in notes]
        translation.replicate(self._replicas, shared, writes)
        stored = {x: self._copies(x) if x in writes else [x] for x in variables}
        replicas = Replicas(self._replicas)
        ir = benday.load(
            translation.finish(x for name in dict.fromkeys(wanted) for x in self._copies(name)),
            lowerings=LOWERINGS | across(replicas),
            variables=[copy for copies in stored.values() for copy in copies],
            dropout=trains,
            random_key=_seed,
            wide=False,
        )
        factors = Factors(
            dataFlow.batchesPerStep(), options.getAccumulationFactor(), self._replicas
        )
        super().__init__(ir, dataFlow, factors)
        self.name = self.name if graph.name.startswith("BuilderGraph_") else graph.name or self.name
        self.described, self.variables = translation.described, stored
        self.feeds = {name: [name] if name in shared else self._copies(name) for name in inputs}
        self.options = self._compiler_options(model, patterns, options)
        transfers = factors.micro_batches * self._replicas
        self.initializers = {
            name: Stream(name, helper.tensor_dtype_to_np_dtype(x.data_type), (*x.dims,), transfers)
            for name, x in weights.items()
        }

        main = ir.main
        self._values = {name: self._tensors(name) for name in anchors if name in known}
        self._held = {name: [main[copy] for copy in copies] for name, copies in stored.items()}
        self._during = {
            variable: value
            for name, source in writes.items()
            for variable, value in zip(self._held[name], self._tensors(source))
        }
        self._after = dict(self._during)
        if optimizer is not None:
            self.recomputed = training.recomputed_nodes(
                graph, self.described, options.autoRecomputation
            )
            updates = Updates(ir, optimizer, options, factors, saved, main[SEED], replicas)
            self._train(updates, loss, trainable, sources, tracked)
        self._finish([tensor for name in effects for tensor in self._tensors(name)])

    def _copies(self, name: str) -> list[str]:
        return [ids.of_replica(name, replica, self._replicas) for replica in range(self._replicas)]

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
        if losses[0].size != 1 or not is_float(losses[0].dtype):
            raise popart_exception(
                f"the loss {losses[0].describe()} must be one float; reduce it with identityloss"
            )
        reached = benday.autodiff.has_gradient(losses, [self._held[name][0] for name in trainable])
        trained = [name for name, has_gradient in zip(trainable, reached) if has_gradient]
        halves = [x for x in tracked if self.tensor(x).dtype == np.float16]
        halves = [x for x in halves if self.tensor(x).role != "constant"]
        if tracked and not halves:
            log.warning("no tracked gradient is float16, so the loss scale stays as it is")
        tensors = {name: self._tensors(name) for name in (*trained, *sources, *halves)}
        flat = [tensor for each in tensors.values() for tensor in each]
        found = training.gradients_of(losses, updates.loss_scale, flat, self.recomputed)
        gradients = {name: [found[tensor] for tensor in each] for name, each in tensors.items()}
        for name, each in gradients.items():
            self._values[ids.GRADIENT + name] = each
            for gradient, copy in zip(each, self._copies(ids.GRADIENT + name)):
                gradient.named(copy)
        weights = {name: Trained(self._held[name], gradients[name]) for name in trained}
        self._after |= updates.build(weights, [gradients[name] for name in halves])
        for name, scalar in updates.scalars([self._held[name][0] for name in trained]).items():
            self._values[name] = [scalar] * len(losses)
        self._during |= updates.accumulated if self.factors.accumulation > 1 else self._after
        self._held |= updates.state
        self.variables |= {name: [x.name for x in each] for name, each in updates.state.items()}
        self.settings = updates.settings
        for name in trained:
            self._values[ids.UPDATED + name] = [self._after[self._held[name][0]]] * self._replicas

    def _finish(self, effects: list[Tensor]) -> None:
        """Choose the outputs, and only then write to the variables, which changes their tensors."""
        main, outputs = self.ir.main, list[Tensor]()
        self.fetches = {}
        for name in self.dataFlow.anchors():
            if name in self._held:
                final = self.dataFlow.art(name).id() is AnchorReturnTypeId.Final
                moment = self._after if final else self._during
                values = [ops.identity(moment.get(each, each)) for each in self._held[name]]
                self._values[name] = values * (self._replicas // len(values))
            if name not in self._values:
                raise popart_exception(
                    f"anchor {name!r} is not a tensor of the session; a gradient exists only in "
                    "training, and only for a tensor that leads to the loss"
                )
            self.fetches[name] = list(range(len(outputs), len(outputs) + self._replicas))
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


def _copied_to(graph: onnx.GraphProto) -> list[str]:
    return [node.input[0] for node in graph.node if is_graphcore(node, "CopyVarUpdate")]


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


def _check_variable_settings(notes: dict[str, str], replicas: int) -> None:
    for key, text in notes.items():
        if key.startswith(GROUPED) and replicas > 1:
            kind, size, retrieval = json.loads(text)
            groups = CommGroup(CommGroupType(kind), size)._groups(replicas)
            if len(groups) > 1 or retrieval == VariableRetrievalMode.AllReplicas:
                raise popart_exception(
                    f"the VariableSettings of {key.removeprefix(GROUPED)!r} give replicas values "
                    "of their own, which is not supported"
                )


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

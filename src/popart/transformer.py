"""Changing the element types and the initializers of a whole model."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from popart import models
from popart.errors import popart_exception
from popart.external import ExternalData
from popart.models import is_graphcore
from popart.tensors import data_type, encode, is_float


class GraphTransformer:
    def __init__(self, modelProtoOrFilename: Any) -> None:
        self._model = models.read_model(modelProtoOrFilename)
        self._external = ExternalData()

    def getModelProto(self) -> bytes:
        model = copy.deepcopy(self._model)
        self._external.refer(model)
        return bytes(model.SerializeToString())

    def saveInitializersExternally(self, ids: Iterable[str], filename: Any) -> None:
        self._external.move(self._model.graph, ids, filename)

    def removeUnusedInputs(self) -> None:
        """An initializer that is such an input goes with it."""
        graph = self._model.graph
        used = {name for node in graph.node for name in models.reads(node)}
        unused = {x.name for x in graph.input} - used - {x.name for x in graph.output}
        for field in (graph.input, graph.initializer):
            models.replace(field, [each for each in field if each.name not in unused])

    def prepareNodesForTraining(self) -> None:
        graph = self._model.graph
        taken = {name for each in models.graphs(graph) for name in models.defined(each)}
        for node in models.all_nodes(graph):
            if node.op_type == "BatchNormalization" and not any(node.output[1:]):
                names = (f"{node.output[0]}/{number}" for number in itertools.count(1))
                node.output[1:] = itertools.islice((x for x in names if x not in taken), 4)
                taken.update(node.output)

    def convertFloatsToHalfs(self) -> None:
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertUINT8ToINT32(self) -> None:
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """A value that does not fit is an error, unless `clip` allows the nearest that does."""
        self._require_inside(TensorProto.INT64)
        limits = np.iinfo(np.int32)
        for tensor in models.stored_tensors(self._model.graph):
            if tensor.data_type == TensorProto.INT64:
                value = numpy_helper.to_array(tensor)
                clipped = np.clip(value, limits.min, limits.max)
                if not clip and (clipped != value).any():
                    raise popart_exception(
                        f"tensor {tensor.name!r} has values beyond INT32; pass clip=True"
                    )
                tensor.CopyFrom(encode(clipped, tensor.name))
        self._convert(TensorProto.INT64, TensorProto.INT32)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        graph, names = self._model.graph, set(ids)
        chosen = [tensor for tensor in graph.initializer if tensor.name in names]
        if unknown := names - {tensor.name for tensor in chosen}:
            raise popart_exception(f"{sorted(unknown)} are no initializers of the model")
        constants = [helper.make_node("Constant", [], [x.name], value=x) for x in chosen]
        models.replace(graph.node, [*constants, *graph.node])
        for field in (graph.initializer, graph.input):
            models.replace(field, [each for each in field if each.name not in names])

    def convertAllFixedPointInitializersToConstants(self) -> None:
        self.convertInitializersToConstants(
            tensor.name
            for tensor in self._model.graph.initializer
            if not is_float(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        )

    def _require_inside(self, type: int) -> None:
        changed = [x.name for x in self._model.graph.initializer if x.data_type == type]
        self._external.require_inside(changed, "convert them before they are saved there")

    def _convert(self, old: int, new: int) -> None:
        source, target = map(helper.tensor_dtype_to_np_dtype, (old, new))
        self._require_inside(old)
        for tensor in models.stored_tensors(self._model.graph):
            if tensor.data_type == old:
                tensor.CopyFrom(encode(numpy_helper.to_array(tensor).astype(target), tensor.name))
        for graph in models.graphs(self._model.graph):
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == old:
                    value.type.tensor_type.elem_type = new
        for node in models.all_nodes(self._model.graph):
            is_standard, is_init = node.domain in ("", "ai.onnx"), is_graphcore(node, "Init")
            for attribute in node.attribute:
                if is_standard and attribute.name in ("to", "dtype") and attribute.i == old:
                    attribute.i = new
                elif is_init and attribute.name == "data_type" and attribute.i == data_type(source):
                    attribute.i = data_type(target)

"""Building ONNX models node by node, and extending existing ones."""

from __future__ import annotations

import copy
import difflib
import itertools
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benday.errors import InputError, ModelError, ShapeError
from benday.ir.types import DType, as_dtype, is_whole
from benday.onnx_io.builder import editing, fixed_inputs, heads, reading, shapes, signatures
from benday.onnx_io.builder.batching import opening
from benday.onnx_io.builder.opsets import conversion
from benday.onnx_io.file.structure import domain_of, opsets_of, unused_name

_DEFAULT_OPSET = 21


class Builder:
    """Adds to an ONNX model, which starts empty or as a copy of `model`. Tensors are names."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | onnx.ModelProto | None = None,
        *,
        opset: int | None = None,
    ) -> None:
        self._model = (
            onnx.ModelProto(producer_name="benday") if model is None else reading.read(model)
        )
        self._root, self._graph = self, self._model.graph
        self._graph.name = self._graph.name or "main"
        self._types: ChainMap[str, onnx.TypeProto] = ChainMap()
        self._values: ChainMap[str, onnx.TensorProto] = ChainMap()
        self._taken: set[str] = set()
        self._node_names: set[str] = set()
        self._serials = itertools.count(len(self._graph.node))
        newest = onnx.defs.onnx_opset_version()
        if opset is not None and not (is_whole(opset) and 1 <= opset <= newest):
            raise ModelError(f"there is no opset {opset!r}", hint=f"use 1 to {newest}")
        if self.opset is None:
            self._model.opset_import.add(domain="", version=opset or _DEFAULT_OPSET)
        elif opset is not None and opset != self.opset:
            conversion.convert(self._model, opset)
        needed = helper.find_min_ir_version_for(self._model.opset_import, ignore_unknown=True)
        self._model.ir_version = max(self._model.ir_version or needed, reading.OLDEST_IR_VERSION)
        self._adopt()

    def _adopt(self) -> None:
        """Learn the types of everything that the main graph already holds."""
        graph = self._graph
        self._types.clear()
        self._values.clear()
        self._taken.update(editing.names_defined(graph))
        self._node_names.update(node.name for node in graph.node)
        self._types.update({name: onnx.TypeProto() for node in graph.node for name in node.output})
        self._types.pop("", None)
        for tensor in graph.initializer:
            self._remember(tensor.name, tensor)
        for node in graph.node:
            self._remember_constant(node)
        self._types.update({info.name: info.type for info in graph.input})
        stated = itertools.chain(graph.value_info, graph.output)
        self._types.update({info.name: info.type for info in stated if info.name in self._types})
        # Operators read a sparse initializer as a dense tensor, whatever the file declares.
        for sparse in graph.sparse_initializer:
            type = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
            self._types[sparse.values.name] = type
        self._infer_together()

    def _infer_together(self) -> None:
        """A shape that several nodes compute shows only when they are inferred in one go."""
        nodes = [x for x in self._graph.node if x.op_type != "Constant" or not self._known(x)]
        for name, type in self._infer(nodes, strict=False).items():
            if name in self and shapes.knowledge(type) > shapes.knowledge(self._types[name]):
                self._types[name] = type

    @property
    def opset(self) -> int | None:
        """The version of the standard operators."""
        return self._version("")

    @property
    def graph(self) -> onnx.GraphProto:
        """The graph under construction itself, for what no method covers."""
        return self._graph

    @property
    def model(self) -> onnx.ModelProto:
        """A copy of the model as it stands."""
        self._require_root("pass it as an attribute, such as body= or then_branch=")
        if any(shapes.knowledge(output.type) < 3 for output in self._graph.output):
            self._infer_together()
        model = copy.deepcopy(self._model)
        for output in model.graph.output:
            output.type.CopyFrom(self._types.get(output.name, output.type))
        return model

    @property
    def op(self) -> Opset:
        """Every operator of the model's opset, as a function of tensor names."""
        return Opset(self)

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def shape(self, name: str) -> tuple[int | str | None, ...] | None:
        """Sizes, names of sizes and None for unknown ones; or None if the rank is unknown."""
        type = self._type(name).tensor_type
        if not type.HasField("shape"):
            return None
        # Unlike `declared_shape`, this shows a negative size, which only a wrong node can give.
        return tuple(
            each.dim_value if each.HasField("dim_value") else each.dim_param or None
            for each in type.shape.dim
        )

    def dtype(self, name: str) -> DType | None:
        code = self._type(name).tensor_type.elem_type
        return helper.tensor_dtype_to_np_dtype(code) if code else None

    def input(self, name: str, dtype: Any, shape: Iterable[int | str | None] | None) -> str:
        """Add an input. A string or None in `shape` is a size that may change between runs."""
        type = signatures.tensor_type(dtype, shape)
        self._claim(name, hides=True)
        self._graph.input.add(name=name, type=type)
        self._types[name] = type
        return name

    def weight(self, name: str, value: Any) -> str:
        """Add an initializer, a copy of an array or an `onnx.TensorProto`, to the main graph."""
        if isinstance(value, onnx.TensorProto):
            tensor = copy.deepcopy(value)
        else:
            array = np.asarray(value)
            tensor = numpy_helper.from_array(array.astype(as_dtype(array.dtype), copy=False))
        self._claim(name)
        tensor.name = name
        self._root._graph.initializer.append(tensor)
        self._root._remember(name, tensor)
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Add a Constant node, which is never trained."""
        array = np.asarray(value, None if dtype is None else signatures.numpy_type(dtype))
        return self.node("Constant", [], attributes={"value": array})[0]

    def declare(self, name: str, dtype: Any, shape: Iterable[int | str | None] | None) -> None:
        """State the type of a tensor, such as the result of an operator that has no schema."""
        self._type(name)
        self._types[name] = signatures.tensor_type(dtype, shape)
        self._graph.value_info.add(name=name, type=self._types[name])

    def output(self, tensor: str, name: str | None = None) -> str:
        """Make `tensor` the next output, under `name` if one is given."""
        self._type(tensor)
        # ONNX lets no body return a tensor of the graph around it directly.
        if name not in (None, tensor) or tensor not in self._types.maps[0]:
            (tensor,) = self.node(
                "Identity", [tensor], 1 if name in (None, tensor) else [str(name)]
            )
        self._graph.output.add(name=tensor, type=self._types[tensor])
        return tensor

    def remove_output(self, name: str) -> None:
        """Stop returning a tensor. It stays in the graph."""
        names = [output.name for output in self._graph.output]
        if name not in names:
            raise ModelError(f"{name!r} is no output", hint=f"the outputs are {names}")
        del self._graph.output[names.index(name)]

    def keep(self, outputs: str | Iterable[str]) -> None:
        """Make these tensors the outputs, and drop all that they do not need, inputs too."""
        self._require_root()
        names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs or ()))
        if not names:
            raise ModelError("a model needs an output", hint="name at least one tensor")
        self._infer_together()
        graph, stated = self._graph, {info.name: info for info in self._graph.output}
        kept = [
            stated.get(name) or helper.make_value_info(name, self._type(name)) for name in names
        ]
        editing.replace(graph.output, kept)
        editing.prune(self._model, names)
        needed = editing.needed(self._model, names)
        editing.retain(graph.input, lambda info: info.name in needed)
        editing.retain(graph.value_info, lambda info: info.name in needed)
        self._adopt()

    def fix_input(self, name: str, value: Any) -> None:
        """Turn an input into a constant, which is never trained."""
        self._require_root()
        fixed_inputs.fix(self._model, name, value)
        self._adopt()

    def open_batch(self, axes: Mapping[str, int | None] | None = None) -> None:
        """Make a model that was exported for one batch size take any.

        `axes` gives an input's batch axis where that is not the first, or None if it has none.
        """
        self._require_root()
        if not isinstance(axes, Mapping | None):
            raise InputError(
                f"axes cannot be {axes!r:.60}",
                hint='the model will take any batch size: give nothing, or a dict such as {"x": 1}',
            )
        opening.open_batch(self._model, self._types, axes or {})
        self._adopt()

    def replace_head(self, classes: int) -> str:
        """Replace the last product by a fresh one, without a closing Softmax; give the logits."""
        self._require_root()
        if not is_whole(classes) or classes < 1:
            raise ModelError(f"{classes!r} is no number of classes", hint="give a positive int")
        logits = heads.replace_head(self._model, self._types, int(classes))
        self._adopt()
        return logits

    def subgraph(self, name: str) -> Builder:
        """Start a body for If, Loop or Scan. It may read the tensors of the graphs around it."""
        child = copy.copy(self)
        child._graph = onnx.GraphProto(name=name)
        child._types, child._values = self._types.new_child(), self._values.new_child()
        return child

    def use_domain(self, domain: str, version: int) -> None:
        """Import a set of operators, or change its version."""
        for entry in self._model.opset_import:
            if domain_of(entry.domain) == domain_of(domain):
                entry.version = version
                return
        self._model.opset_import.add(domain=domain, version=version)

    def node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: int | Sequence[str] = 1,
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        name: str | None = None,
        check: bool = True,
    ) -> tuple[str, ...]:
        """Add a node of any domain, with "" for an input that is left out; give its outputs.

        With `check` off, a node that does not fit its schema is added all the same.
        """
        name = self._fresh(op_type) if name is None else name
        if isinstance(outputs, int):
            stem = name if name and name not in self._node_names else self._fresh(op_type)
            outputs = [unused_name(f"{stem}_output_{n}", self._taken) for n in range(outputs)]
        if self._version(domain) is None:
            self.use_domain(domain, 1)
        node = onnx.NodeProto(op_type=op_type, input=inputs, output=outputs, domain=domain or None)
        node.name = name
        try:
            for tensor in filter(None, inputs):
                self._type(tensor)
            named = [tensor for tensor in outputs if tensor]
            for index, tensor in enumerate(named):
                self._check_free(tensor, named.index(tensor) != index)
            schema = signatures.find(op_type, self._version(domain) or 1, domain)
            for key, value in (attributes or {}).items():
                given = value.graph if isinstance(value, Builder) else value
                node.attribute.append(signatures.attribute(schema, key, given))
            if check and schema is not None:
                signatures.check(schema, node)
            typed = all(self._types[tensor].WhichOneof("value") for tensor in inputs if tensor)
            found = self._infer([node], strict=check and typed and schema is not None)
        except ModelError as error:
            given = ", ".join(self._describe(tensor) for tensor in inputs if tensor in self)
            what = f"cannot add {op_type}({given}): {error.message}"
            raise (ShapeError if isinstance(error, ShapeError) else ModelError)(
                what, error.hint
            ) from None
        self._graph.node.append(node)
        self._node_names.add(name)
        self._taken.update(named)
        self._types.update({tensor: found.get(tensor, onnx.TypeProto()) for tensor in named})
        self._remember_constant(node)
        return tuple(outputs)

    def _require_root(self, hint: str = "call this on the builder of the main graph") -> None:
        if self is not self._root:
            raise ModelError(f"subgraph {self._graph.name!r} is no model", hint)

    def _version(self, domain: str) -> int | None:
        return opsets_of(self._model.opset_import).get(domain_of(domain))

    def _infer(self, nodes: Sequence[onnx.NodeProto], strict: bool) -> dict[str, onnx.TypeProto]:
        return shapes.infer(nodes, self._model, self._types, self._values, strict=strict)

    def _known(self, node: onnx.NodeProto) -> bool:
        return all(self._types[name].WhichOneof("value") for name in node.output if name)

    def _remember(self, name: str, tensor: onnx.TensorProto) -> None:
        self._types[name] = shapes.type_of(tensor)
        if shapes.is_small(tensor):
            self._values[name] = tensor

    def _remember_constant(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Constant" and len(node.output) == 1:
            for attribute in node.attribute:
                if attribute.name == "value":
                    self._remember(node.output[0], attribute.t)

    def _type(self, name: str) -> onnx.TypeProto:
        if not isinstance(name, str):
            raise ModelError(f"a tensor is given by its name, not as a {type(name).__name__}")
        if name not in self._types:
            close = difflib.get_close_matches(name, list(self._types))
            raise ModelError(
                f"graph {self._graph.name!r} has no tensor named {name!r}",
                hint=f"did you mean {close[0]!r}?" if close else None,
            )
        return self._types[name]

    def _describe(self, name: str) -> str:
        dtype, shape = self.dtype(name), self.shape(name)
        return f"{name!r} {dtype or ''}{'' if shape is None else list(shape)}".strip()

    def _check_free(self, name: str, taken: bool = False, hides: bool = False) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"{name!r} is no name for a tensor")
        if taken or name in (self._types.maps[0] if hides else self._types):
            raise ModelError(f"a tensor is already named {name!r}", hint="choose another name")

    def _claim(self, name: str, hides: bool = False) -> None:
        self._check_free(name, hides=hides)
        if hides and name in self._values:
            # The outer tensor's value must not pass for this one's.
            self._values = ChainMap({k: v for k, v in self._values.items() if k != name})
        self._taken.add(name)

    def _fresh(self, op_type: str) -> str:
        names = (f"{op_type}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self._node_names)


class Opset:
    """`builder.op`. Inputs are positional and attributes are keywords.

    An input may also go by its keyword in the schema, be None if it is left out, or be a number or
    an array, which becomes a constant. `outputs=` gives the outputs' number or names and `name=`
    the node's. The result is one name, or a tuple where there are, or could as well be, several.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __dir__(self) -> list[str]:
        return signatures.names(self._builder.opset or _DEFAULT_OPSET)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        builder = self._builder
        schema = signatures.require(op_type, builder.opset or _DEFAULT_OPSET)

        def add(
            *inputs: Any,
            outputs: int | str | Sequence[str] | None = None,
            name: str | None = None,
            **keywords: Any,
        ) -> Any:
            operands, given = signatures.bind(schema, inputs, keywords)
            attributes = {
                key: value.graph if isinstance(value, Builder) else value
                for key, value in given.items()
            }
            dtypes = [builder.dtype(x) if isinstance(x, str) and x else None for x in operands]
            arrays = signatures.constants(schema, operands, dtypes)
            names = [
                builder.constant(arrays[index]) if index in arrays else operand or ""
                for index, operand in enumerate(operands)
            ]
            if outputs is None:
                sizes = builder.shape(names[1]) if op_type == "Split" and names[1:] else None
                outputs = signatures.output_count(schema, attributes, sizes)
            wanted = [outputs] if isinstance(outputs, str) else outputs
            made = builder.node(op_type, names, wanted, attributes, name=name)
            return made if len(made) != 1 or signatures.is_variadic(schema.outputs) else made[0]

        add.__name__, add.__doc__ = op_type, schema.doc
        return add

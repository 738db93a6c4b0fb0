"""What a constant is for, to judge by the nodes around it."""

from __future__ import annotations

import functools

from benday.ir.types import Array
from benday.onnx_io.file.structure import ModelNode
from benday.onnx_io.file.tensors import declared_shape
from benday.training.weights import contents, operands
from benday.training.weights.dataflow import BORDER, Dataflow, Use
from benday.training.weights.operands import ARITHMETIC, BIASES, FIRST_STATES, GAINS, MATRICES
from benday.training.weights.provenance import (
    applies_a_keras_weight,
    is_folded_by_tf2onnx,
    is_named_as_preprocessing,
)

_MOST_CHANNELS = 4
"""Of an image."""
_KEEP_SCORES = {*ARITHMETIC, "Tanh", "Where"}
_KEEP_DATA = {"Concat", "Gather", "Pad", "Resize"}
_KEEP_ANGLES = {*ARITHMETIC, "Concat", "Einsum", "MatMul"}
_SCATTERS = {"Scatter", "ScatterElements", "ScatterND", "TensorScatter"}


class Roles:
    """Tells settings, masks and statistics from weights by how a node uses them."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow

    def why_setting(self, use: Use) -> str | None:
        """Only constants are settings: the weights behind a computed grid or bound are trained."""
        node, flow = use.node, self.flow
        if node.inputs[use.position] in flow.varying:
            return None
        if node.operator == "Mul" and self._is_dequantizing_factor(use.other):
            return operands.SCALE.format(node.describe())
        return operands.why_setting(*use)

    def _is_dequantizing_factor(self, name: str) -> bool:
        """Dynamic quantization multiplies the two scales, then the integer product by them."""
        source = self.flow.source(name)
        return source in ("ConvInteger", "DynamicQuantizeLinear", "MatMulInteger")

    def is_matrix(self, use: Use) -> bool:
        """Whether it is what a layer multiplies by."""
        return use.position in MATRICES.get(use.node.operator, ())

    def is_table(self, use: Use) -> bool:
        """Whether a layer looks rows up in it."""
        return (use.node.operator, use.position) == ("Gather", 0) and use.other in self.flow.varying

    def in_layer(self, use: Use) -> str | None:
        """ "weight" or "bias", if that is what a layer takes here."""
        operator = use.node.operator
        if self.is_matrix(use) or self.is_table(use) or GAINS.get(operator) == use.position:
            return "weight"
        follows_product = operator == "Add" and self.flow.source(use.other) in MATRICES
        return "bias" if follows_product or BIASES.get(operator) == use.position else None

    def why_made_by_formula(self, name: str, value: Array, uses: list[Use]) -> str | None:
        if name not in self._beside_waves and all(name in angles for angles in self._angles):
            if contents.is_falling(value):
                return "it holds the frequencies of sines and cosines"
            if contents.has_even_steps(value):
                return "it holds the angles of sines and cosines, for each position"
        if not any(map(self.is_matrix, uses)) and contents.is_sinusoidal(value):
            return "it is a table of sines or cosines"
        return None

    def why_mask(self, value: Array, uses: list[Use]) -> str | None:
        looked_up = any(self.in_layer(use) == "weight" for use in uses)
        return "it is a mask" if not looked_up and contents.is_mask(value) else None

    def why_preprocessing(self, name: str, value: Array, use: Use) -> str | None:
        operator = use.node.operator
        if operator not in ARITHMETIC or use.other not in self._data:
            return None
        if applies_a_keras_weight(use.node):
            return None
        by_channel, of_image = contents.long_axes(value) <= 1, use.other in self._images
        if operator in ("Div", "Sub"):
            prepares = by_channel or of_image
        else:
            # A gain or a bias on a row of features is more likely a weight.
            centred = operator == "Mul" and self.flow.source(use.other) == "Sub"
            prepares = by_channel and (centred or (of_image and value.size <= _MOST_CHANNELS))
        before_layers = not self._before_products.isdisjoint(use.node.outputs)
        if before_layers and (prepares or is_named_as_preprocessing(name)):
            return f"{use.node.describe()} normalizes an input with it"
        return None

    def why_filler(self, value: Array, use: Use) -> str | None:
        """Why it only stands where there is no data yet."""
        node, position = use
        if position in FIRST_STATES.get(node.operator, ()):
            return f"it is the first state of {node.describe()}"
        if node.operator == "InstanceNormalization" and self._is_group_normalization(node, value):
            return f"the gain and bias of a group normalization come after {node.describe()}"
        is_base = node.operator in _SCATTERS and position == 0
        if (is_base or node.operator == BORDER) and not value.any():
            return f"it is the zeros that node {node.name!r} starts from"
        return None

    def _is_group_normalization(self, node: ModelNode, value: Array) -> bool:
        """Exporters spell it as a Reshape, an InstanceNormalization and a Reshape back."""
        uses = self.flow.uses_of_views(node.outputs[0])
        gains = [x.other for x in uses if x.node.operator == "Mul"]
        is_reshaped = any(use.node.operator == "Reshape" for use in uses)
        has_gain = any(name not in self.flow.varying for name in gains)
        return is_reshaped and has_gain and contents.is_uniform(value)

    def last_product_under(self, use: Use) -> ModelNode | None:
        """The matrix product to which it is added, if no other follows."""
        product = self.flow.producers.get(self.flow.viewed(use.other))
        is_last = use.node.operator == "Add" and self._before_products.isdisjoint(use.node.outputs)
        return product if is_last and product and product.operator in ("Gemm", "MatMul") else None

    def is_padded_scalar(self, name: str, value: Array, use: Use) -> bool:
        """To move a Transpose past a sum, tf2onnx gives a scalar term all the image's axes."""
        is_padded = value.size == 1 and value.ndim >= 3 and is_folded_by_tf2onnx(name)
        is_term = use.node.operator in ("Add", "Sub")
        return is_padded and is_term and not applies_a_keras_weight(use.node)

    def why_number(self, use: Use) -> str | None:
        """Why a tensor of one element is a number in a formula."""
        node = use.node
        if node.operator in ("Div", "Mul") and not self._scores.isdisjoint(node.outputs):
            return f"it is the scale of a softmax's scores, in {node.describe()}"
        readers = {x.node.operator for y in node.outputs for x in self.flow.uses.get(y, ())}
        is_epsilon = node.operator == "Add" and readers & {"Log", "Reciprocal", "Sqrt"}
        if (is_epsilon and not self.in_layer(use)) or node.operator in ("Max", "Min", "Where"):
            return f"it is a bound, an epsilon or a filler of {node.describe()}"
        if (node.operator, use.position) == ("Pow", 1):
            return f"it is the exponent of {node.describe()}"
        return None

    def _operands_of(self, *operators: str) -> list[str]:
        return [x for node in self.flow.nodes if node.operator in operators for x in node.inputs]

    @functools.cached_property
    def _scores(self) -> set[str]:
        """What a softmax reads, back to the queries and keys."""

        def keeps(use: Use) -> bool:
            return use.is_view or use.node.operator in _KEEP_SCORES

        scores = self.flow.before(self._operands_of("Softmax"), keeps)
        factors = [
            name
            for node in self.flow.nodes
            if node.operator in MATRICES and not scores.isdisjoint(node.outputs)
            if self.flow.varying.issuperset(node.inputs)
            for name in node.inputs
        ]
        return scores | self.flow.before(factors, lambda use: use.is_view)

    @functools.cached_property
    def _before_products(self) -> set[str]:
        return self.flow.before(self._operands_of(*MATRICES), lambda use: True)

    @functools.cached_property
    def _data(self) -> set[str]:
        """The inputs, as long as they are only moved, scaled and shifted."""
        return self.flow.after(self.flow.inputs, self._keeps_data)

    @functools.cached_property
    def _images(self) -> set[str]:
        declared = self.flow.graph.declared
        shapes = {x: declared_shape(declared[x].tensor_type) or () for x in self.flow.inputs}
        return self.flow.after([x for x in shapes if len(shapes[x]) >= 4], self._keeps_data)

    def _keeps_data(self, use: Use) -> bool:
        if use.node.operator in ARITHMETIC:
            return use.other not in self.flow.varying
        return use.is_view or (use.node.operator in _KEEP_DATA and use.position == 0)

    @functools.cached_property
    def _angles(self) -> list[set[str]]:
        """What goes into a cosine, and what goes into a sine."""

        def keeps(use: Use) -> bool:
            return use.is_view or use.node.operator in _KEEP_ANGLES

        return [self.flow.before(self._operands_of(wave), keeps) for wave in ("Cos", "Sin")]

    @functools.cached_property
    def _beside_waves(self) -> set[str]:
        """The tensors that affect the results in some way besides a sine or a cosine."""

        def passes(use: Use) -> bool:
            return use.node.operator not in ("Cos", "Sin") and not operands.why_no_gradient(*use)

        return self.flow.before(self.flow.results, passes)

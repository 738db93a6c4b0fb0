"""Models of one node, with seeded inputs whose named sizes can change from run to run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import benday


@dataclass
class Fed:
    """An input. Sizes are numbers or letters, and `draw(random, shape)` makes its value."""

    shape: tuple
    draw: Callable = lambda random, shape: random.normal(size=shape)
    dtype: str | None = None


def between(low, high, *shape):
    return Fed(shape, lambda random, shape: random.uniform(low, high, shape))


def whole(low, high, *shape, dtype="int64"):
    return Fed(shape, lambda random, shape: random.integers(low, high, shape), dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


@dataclass
class Case:
    """An input is a `Fed`, a tuple (the shape of a normal one), a constant array, or None."""

    operator: str
    opset: int
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1

    def __str__(self):
        settings = (f"{name}={value}".replace(" ", "") for name, value in self.attributes.items())
        return "-".join([self.operator, str(self.opset), *settings])[:100]

    @property
    def fed(self):
        given = {f"x{n}": Fed(x) if isinstance(x, tuple) else x for n, x in enumerate(self.inputs)}
        return {name: x for name, x in given.items() if isinstance(x, Fed)}

    def model(self, real="float32"):
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.inputs)]
        outputs = [f"y{n}" for n in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.operator, names, outputs, "the_node", **self.attributes)],
            "one_node",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype or real)), x.shape
                )
                for name, x in self.fed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [
                numpy_helper.from_array(x.astype(real) if x.dtype == np.float32 else x, name)
                for name, x in zip(names, self.inputs)
                if isinstance(x, np.ndarray)
            ],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, sizes, real="float32"):
        random = np.random.default_rng(0)
        return {
            name: np.asarray(
                x.draw(random, [sizes.get(n, n) for n in x.shape]), dtype=x.dtype or real
            )
            for name, x in self.fed.items()
        }


def poisoned_session(model):
    return benday.InferenceSession(model, threads=1, options=benday.Options(poison=True))


def peer_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_node(operator, opset, *arrays, outputs=1, constant=(), **attributes):
    """The node's results. The inputs at the positions in `constant` are initializers."""
    inputs = [
        x if x is None or n in constant else Fed(x.shape, lambda *_, x=x: x, x.dtype)
        for n, x in enumerate(arrays)
    ]
    case = Case(operator, opset, inputs, attributes, outputs)
    results = poisoned_session(case.model()).run(None, case.feeds({}))
    return results[0] if outputs == 1 else results

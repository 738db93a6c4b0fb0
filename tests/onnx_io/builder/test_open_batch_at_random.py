"""Whatever a graph does with its batch axis, `open_batch` keeps the rows apart or refuses."""

import contextlib
import math

import numpy as np
import pytest
from onnx import helper

import benday
from opened_batches import assert_rows_stay_apart, opened
from operator_cases import CASES


class RandomGraph:
    """Operators on any axis, with many sizes that equal the batch's."""

    def __init__(self, seed, size):
        self.random = random = np.random.default_rng(seed)
        self.builder = benday.Builder(opset=int(random.choice([11, 13, 18, 21])))
        self.op, self.size = self.builder.op, size
        self.shape = [size, *(self.pick(1, 2, 3, 4) for _ in range(self.pick(1, 2, 3)))]
        self.tensors = [self.builder.input("x", "float32", self.shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_add_")]
        for _ in range(self.pick(2, 4, 6)):
            x = self.tensors[-1]
            shape = list(self.builder.shape(x))
            axis = int(random.integers(len(shape))) if shape else 0
            step = self.pick(*steps, self._add_reshape) if shape else self._add_reshape
            result = step(x, shape, axis)
            if result and None not in (self.builder.shape(result) or ()):
                self.tensors += [result] * (self.builder.shape(result) is not None)
        self.builder.keep(self.op.Tanh(self.tensors[-1]))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def weight(self, shape):
        """Along some axes it is the same everywhere, as a folded Expand is."""
        values = self.random.normal(size=[self.pick(1, size) for size in shape])
        return np.broadcast_to(values, shape).astype(np.float32)

    def _add_reshape(self, x, shape, axis):
        sizes, rest = [], math.prod(shape)
        for _ in range(self.pick(0, 1, 2, 3)):
            sizes.append(self.pick(*(n for n in range(1, rest + 1) if rest % n == 0)))
            rest //= sizes[-1]
        sizes.append(rest)
        stated = [
            0 if shape[i : i + 1] == [n] and self.pick(0, 1) else n for i, n in enumerate(sizes)
        ]
        if self.pick(0, 1):
            stated[self.random.integers(len(stated))] = -1
        return self.op.Reshape(x, stated)

    def _add_flatten(self, x, shape, axis):
        return self.op.Flatten(x, axis=axis + self.pick(0, 1, -len(shape)))

    def _add_transpose(self, x, shape, axis):
        return self.op.Transpose(x, perm=self.random.permutation(len(shape)))

    def _add_squeeze(self, x, shape, axis):
        return self.op.Squeeze(x, axes=[axis] if shape[axis] == 1 else None)

    def _add_unsqueeze(self, x, shape, axis):
        return self.op.Unsqueeze(x, axes=[self.pick(axis, -1 - axis)])

    def _add_softmax(self, x, shape, axis):
        return self.op.Softmax(x, axis=self.pick(axis, -1))

    def _add_running_total(self, x, shape, axis):
        return self.op.CumSum(x, np.array(axis))

    def _add_reduction(self, x, shape, axis):
        return self.op.ReduceSum(
            x, axes=[axis - self.pick(0, len(shape))], keepdims=self.pick(0, 1)
        )

    def _add_constant(self, x, shape, axis):
        sizes = [self.pick(1, n) if n > 1 else self.pick(1, 1, 2) for n in shape[axis:]]
        return self.op.Add(x, self.weight([1] * self.pick(0, 0, 1) + sizes))

    def _add_earlier(self, x, shape, axis):
        other = self.pick(*self.tensors)
        with contextlib.suppress(ValueError):
            np.broadcast_shapes(shape, self.builder.shape(other))
            return self.op.Mul(x, self.op.Cos(other))
        if math.prod(shape) == math.prod(self.builder.shape(other)):
            return self.op.Mul(x, self.op.Reshape(other, shape))

    def _add_product(self, x, shape, axis):
        if len(shape) > 1 and self.pick(0, 1):
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            return self.op.MatMul(x, self.op.Transpose(x, perm=order))
        if len(shape) == 2 and self.pick(0, 1):
            return self.op.Gemm(x, self.weight([shape[1], 2]), self.weight([shape[0], 2]))
        if self.pick(0, 1):
            return self.op.MatMul(self.weight([2, shape[-2:][0]]), x)
        return self.op.MatMul(x, self.weight([shape[-1], *self.pick([], [2])]))

    def _add_concat(self, x, shape, axis):
        token = self.weight([1 if i == axis else n for i, n in enumerate(shape)])
        return self.op.Concat(self.pick(token, self.op.Sin(x)), x, axis=axis)

    def _add_slice(self, x, shape, axis):
        start = int(self.random.integers(shape[axis]))
        end = self.pick(start + 1, min(start + self.size, shape[axis]), 2**62)
        if self.pick(0, 0, 1):
            return self.op.Slice(x, [-1], [-(2**62)], [axis], [-1])
        return self.op.Slice(x, [start - self.pick(0, shape[axis])], [end], [axis])

    def _add_split(self, x, shape, axis):
        if shape[axis] > 1:
            first = int(self.random.integers(1, shape[axis]))
            return self.pick(*self.op.Split(x, split=[first, shape[axis] - first], axis=axis))

    def _add_gather(self, x, shape, axis):
        indices = self.random.integers(-shape[axis], shape[axis], self.pick([], [2], [1, 2]))
        return self.op.Gather(x, self.pick(np.asarray(indices), np.arange(shape[axis])), axis=axis)

    def _add_lookup(self, x, shape, axis):
        """`x[arange(n), argmax]`, or a write to those places."""
        if len(shape) == 2:
            places = self.op.Concat(np.arange(shape[0])[:, None], self.op.ArgMax(x, axis=1), axis=1)
            if self.pick(0, 1):
                return self.op.GatherND(x, places)
            return self.op.ScatterND(
                self.pick(x, self.weight(shape)), places, self.weight(shape[:1])
            )

    def _add_tile(self, x, shape, axis):
        return self.op.Tile(x, [1 + (i == axis) for i in range(len(shape))])

    def _add_expand(self, x, shape, axis):
        sizes = [self.pick(1, n) if n > 1 else self.pick(1, 2) for n in shape[axis:]]
        return self.op.Expand(x, [2] * (axis == 0 and self.pick(0, 1)) + sizes)

    def _add_pad(self, x, shape, axis):
        return self.op.Pad(x, [int(i == axis) for i in range(2 * len(shape))])

    def _add_sizes(self, x, shape, axis):
        ones = self.op.ConstantOfShape(self.op.Shape(x), value=np.ones(1, np.float32))
        size = self.op.Cast(self.op.Gather(self.op.Shape(x), np.array(axis)), to="float32")
        return self.op.Mul(self.op.Add(x, ones), size)


def is_opened(seed):
    graph = RandomGraph(seed, size=(1, 1, 2)[seed % 3])
    fixed = graph.builder.model
    try:
        model = opened(fixed)
    except benday.UnsupportedError as error:
        assert "node '" in str(error), seed
        return False
    batches = [{"x": graph.random.standard_normal(graph.shape, np.float32)} for _ in range(3)]
    try:
        assert_rows_stay_apart(fixed, model, batches, tolerance=1e-4)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {helper.printable_graph(fixed.graph)}") from error
    return True


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.whole) for n in range(300, 6000, 300))]
)
def test_a_random_graph_is_opened_rightly_or_refused(first):
    assert 100 < sum(map(is_opened, range(first, first + 300))) < 280


@pytest.mark.parametrize("size", [1, 2])
def test_each_operator_is_opened_rightly_or_refused(size):
    sizes, count = {"N": size, "H": 6, "W": 7, "D": 5}, 0
    for case in CASES:
        if not any("N" in fed.shape for fed in case.fed.values()):
            continue
        fixed, axes = case.model(), {}
        for info, (name, fed) in zip(fixed.graph.input, case.fed.items()):
            axes[name] = fed.shape.index("N") if "N" in fed.shape else None
            for dim, label in zip(info.type.tensor_type.shape.dim, fed.shape):
                dim.dim_value = sizes.get(label, label)
        try:
            model = opened(fixed, axes)
        except benday.UnsupportedError as error:
            assert "'the_node'" in str(error), case
            continue
        random = np.random.default_rng(0)
        batches = [case.feeds(sizes)]
        batches += [{name: random.permuted(x) if x.ndim else x for name, x in batches[0].items()}]
        try:
            assert_rows_stay_apart(fixed, model, batches)
        except Exception as error:
            raise AssertionError(str(case)) from error
        count += 1
    assert count > 80

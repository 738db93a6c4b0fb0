"""Kernels are cached by name, so equal names must mean equal code."""

import numpy as np
import pytest
from llvmlite import ir as llvm

import benday
from benday.compiler import prepare
from benday.cpu import jit
from benday.cpu.kernels import generate
from benday.memory.plan import Launch
from kernel_cases import CASES, Draft
from sampling import sampled


class Variant(Draft):
    """The same graph for each `way`, but for its names, values, and where operands are kept."""

    def __init__(self, way, symbolic):
        super().__init__(0, symbolic, empty=False)
        self.way, self.values = way, np.random.default_rng(way)

    def size(self, low=1, high=70):
        value = self.number(low, high)
        return self.ir.symbols.new(f"n{self.way}", value) if self.symbolic else value

    def array(self, *arguments, **limits):
        sizes, self.random = self.random, self.values
        array = super().array(*arguments, **limits)
        self.random = sizes
        return array

    def input(self, *shape, dtype="float32", **limits):
        if self.way == 0 or not all(isinstance(extent, int) for extent in shape):
            return super().input(*shape, dtype=dtype, **limits)
        name = f"v{len(self.ir.main.variables)}"
        self.ir.main.volatile.add(name)
        return self.ir.main.variable(name, self.array(shape, dtype, **limits))


def product_with_a_whole_operand(d):
    return [d.input(40, 30) @ d.input(30, 50) + d.input(40, 50)]


def routines(case, way, symbolic):
    draft, target = Variant(way, symbolic), jit.host_target()
    draft.ir.main.outputs = case(draft)
    plan = prepare(draft.ir, benday.Options(), target)
    for step in plan.steps:
        if isinstance(step, Launch):
            routine, module = generate(step.group, target).routine, llvm.Module()
            routine.emit(module, target)
            yield routine.name, str(module)


@pytest.mark.parametrize("symbolic", sampled([False, True], 2, 1), ids=["fixed", "open"])
def test_equal_names_mean_equal_code(symbolic):
    bodies, repeated = {}, set()
    # A host kernel's name holds an address, which is free for another once its graph is gone.
    cases = [case for name, case in CASES.items() if name != "numpy_operators"]
    for case in [product_with_a_whole_operand, *cases]:
        for way in range(2):
            for name, body in routines(case, way, symbolic):
                repeated |= {name} & bodies.keys()
                assert bodies.setdefault(name, body) == body, f"{name} in {case.__name__}"
    assert len(repeated) > 50

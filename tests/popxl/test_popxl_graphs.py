"""Types, tensors, graphs and contexts."""

import logging
import subprocess
import sys
from typing import List  # noqa: UP035  Programs spell it so.

import numpy as np
import pytest
from popxl_runs import evaluate

import popart
import popxl
from popxl import dtypes, ops, random_seed
from popxl.errors import UndefinedValue
from popxl.tensor import Constant, Tensor, TensorByRef, Variable, graph_input

SPEC = popxl.TensorSpec((2,), popxl.float32)


def test_importing_needs_no_pytorch():
    code = (
        "import sys, popxl; from popxl.remote_buffer import RemoteBuffer;"
        "from popxl.transforms.autodiff import GradGraphInfo, ExpectedConnectionType;"
        "from popxl.streams import HostToDeviceStream; from popxl.replica_grouping import *;"
        "popxl.ops.collectives, popxl.ops.var_updates, popxl.fp8_utils;"
        "print(callable(popxl.remote_buffer), callable(popxl.transforms.autodiff),"
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True True False\n"


def test_types():
    names = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    for name in names + [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]:
        dtype, kind = getattr(popxl, name), np.dtype(name).kind
        assert (dtype.name, dtype.as_numpy()) == (name, np.dtype(name).type)
        facts = dtype.is_int, dtype.is_floating_point, dtype.is_complex, dtype.is_signed
        assert facts == (kind in "iu", kind == "f", kind == "c", kind in "ifc")
        for spelling in (name, np.dtype(name), np.dtype(name).type, np.zeros(1, name), dtype):
            assert popxl.dtype.as_dtype(spelling) is dtype
    assert (popxl.half, popxl.float, popxl.double) == (popxl.float16, popxl.float32, popxl.float64)
    assert [popxl.dtype.as_dtype(x).name for x in (bool, float, int)] == [
        "bool",
        "float32",
        "int64",
    ]
    assert popxl.dtype.as_dtype(dtypes.np_dtype_float8_152) is popxl.float8_152
    for wrong in (None, "real", str, 3, np.array(["a"])):
        with pytest.raises(ValueError, match="no element type"):
            popxl.dtype.as_dtype(wrong)


def test_host_data_is_narrowed_unless_a_type_is_given(ir):
    for wide, narrow in popxl.utils.downcast_np_dtypes.items():
        assert popxl.variable(np.zeros(1, wide)).dtype.as_numpy() == narrow
        assert popxl.constant(np.zeros(1, wide), downcast=False).dtype.as_numpy() == wide
    assert popxl.constant([[1], [2]], popxl.double).spec == popxl.TensorSpec((2, 1), popxl.double)


def test_members_of_tensors(ir):
    t = popxl.variable(np.zeros((2, 3, 4), np.float16))
    assert (t.shape, t.rank, t.nelms, len(t), t.strides()) == ((2, 3, 4), 3, 24, 2, (24, 8, 2))
    assert t.ir is ir and t.meta_shape == () and t.spec["dtype"] is popxl.float16
    assert t == t and t != t + 0 and len({t, t, t + 0}) == 2
    with popxl.ipu(2), popxl.io_tiles():
        placed = t + 1
    with popxl.transforms.merge_exchange(), popxl.transforms.io_tile_exchange(False):
        assert (t + 1).tile_set == "io"
    assert (placed.ipu, placed.tile_set, (-t).ipu, (-t).tile_set) == (2, "io", 0, "compute")
    assert placed.copy_to_ipu(3).ipu == 3
    for member in ("ipu", "tile_set"):
        with pytest.raises(UndefinedValue):
            getattr(t, member)


def test_names(ir):
    first, second = popxl.variable(0), popxl.constant(0)
    assert first.id == first.name == "t" != second.name and second.name.startswith("t")
    with popxl.name_scope("a"), popxl.name_scope("b"):
        assert popxl.variable(0, name="w").id == "a/b/w"
        graph = ir.create_graph(lambda x: None, first)
    assert graph.inputs[0].name == "x" and graph.inputs[0].id == f"{graph.id}/x"
    assert ir.create_empty_graph("g").name == "g" != ir.create_empty_graph("g").name
    assert ir.id != popxl.Ir().id


def test_members_of_graphs(ir):
    main, v, c = ir.main_graph, popxl.variable(1), popxl.constant(2)
    graph = ir.create_graph(lambda x: x + 1, v)
    (y,) = ops.call(graph, c)
    assert (main.variables, main.constants, main.tensors) == ((v,), (c,), (v, c, y))
    assert isinstance(v, Variable) and isinstance(c, Constant) and type(y) is Tensor
    assert main.called_graphs == (graph,) and graph.main_graph is main and graph.ir is ir
    assert graph.inputs_by_name == {"x": graph.inputs[0]} and main.get_tensor(y.id) is y
    assert v in main and v.id in main and v not in graph
    with graph:
        assert (popxl.gcg(), popxl.gmg(), popxl.gir()) == (graph, main, ir)
        assert (popxl.get_current_graph(), popxl.get_main_graph()) == (graph, main)
        with pytest.raises(ValueError, match="pass it as an input"):
            graph.inputs[0] + v
        with pytest.raises(ValueError, match="a variable cannot"):
            popxl.variable(1)
    with pytest.raises(RuntimeError, match="another Ir"), popxl.Ir().main_graph:
        pass
    with pytest.raises(TypeError), popxl.in_sequence(None):
        pass


@pytest.mark.parametrize("function", [popxl.gcg, popxl.gmg, popxl.gir, popxl.get_ir])
def test_outside_any_graph(function):
    with pytest.raises(RuntimeError, match="no current graph"):
        function()


def test_hooks(ir):
    seen, t = [], popxl.variable(1.0)
    handle = ir.main_graph.register_op_created_hook(seen.append)
    ir.create_graph(ops.relu, t)
    y = ops.gelu(t + 1)
    ir.main_graph.remove_op_created_hook(handle)
    ops.relu(y)
    assert [op.type for op in seen] == ["add", "gelu"] and seen[1].outputs == [y]


def test_the_backdoor(ir, caplog):
    options = ir._pb_ir.getSessionOptions()
    assert isinstance(options, popart.SessionOptions) and options.enableInplaceAmbiguityChecking
    options.replicatedGraphCount = 4
    assert ir.replication_factor == ir.instance_replication_factor == 4
    ops.relu(popxl.variable(1.0, name="w"))
    with caplog.at_level(logging.INFO, "popart.ir"):
        ir._pb_ir.logIr()
    assert "relu(w)" in caplog.text


def test_arguments_become_inputs_in_the_order_of_the_signature():
    class Layer(popxl.Module):
        def build(self, a, count, pair, *rest, last, **named):
            self.w = graph_input(**a.spec, name="w")
            assert count == [3] and isinstance(pair, tuple)
            popxl.graph_output(named["extra"])
            return (t for t in (a, self.w))

    layer = Layer()
    graph = popxl.Ir().create_graph(layer, SPEC, [3], (SPEC, SPEC), SPEC, extra=SPEC, last=SPEC)
    assert [*graph.inputs_by_name] == ["a", "pair_0", "pair_1", "rest_0", "last", "extra", "w"]
    assert graph.outputs == (graph.inputs[5], graph.inputs[0], layer.w)
    with graph:
        assert len([*layer(layer.w, [3], (), last=0, extra=layer.w)]) == 2


@pytest.mark.parametrize(
    ("kind", "function", "arguments"),
    [
        (TypeError, lambda xs: None, [[SPEC, 1]]),
        (TypeError, lambda *xs: None, [1, SPEC]),
        (ValueError, lambda x, y: None, [SPEC]),
        (ValueError, lambda x: 1, [SPEC]),
        (ValueError, lambda x: (x, None), [SPEC]),
    ],
)
def test_functions_that_make_no_graph(kind, function, arguments):
    with pytest.raises(kind):
        popxl.Ir().create_graph(function, *arguments)


def test_annotations_pass_by_reference():
    def bump(a: TensorByRef, bs: List[TensorByRef], c: "popxl.TensorByRef", d: Tensor):  # noqa: UP006
        for t in (a, *bs, c, d, graph_input((), popxl.int32, by_ref=True)):
            t += 1

    def function(a, b, c, d, e):
        ops.call(popxl.gir().create_graph(bump, a, [b], c, d), a, [b], c, d, e)
        return a, b, c, d, e

    assert evaluate(function, *np.zeros(5, np.int32)) == [1, 1, 1, 0, 1]


def test_seeds():
    seeds = popxl.create_seeds(5, batches_per_step=3, replicas=4)
    assert (seeds.shape, seeds.dtype, len(np.unique(seeds))) == ((3, 4, 2), np.uint32, 24)
    assert (popxl.create_seeds(5, 0, 3, 1, 4) == seeds).all()
    assert len({tuple(popxl.create_seeds(*each)) for each in [(5, 0), (5, 1), (6, 0)]}) == 3
    assert random_seed.uint64_to_two_uint32(2**32 + 7) == (1, 7)
    assert random_seed.two_uint32_to_uint64(*np.uint32([2**32 - 1] * 2)) == random_seed.MAX_UINT64
    for number in (-1, 2**64):
        with pytest.raises(ValueError, match="is not from 0"):
            random_seed.uint64_to_two_uint32(number)

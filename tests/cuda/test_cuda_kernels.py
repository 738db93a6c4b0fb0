"""Every primitive's kernel against its NumPy meaning, and the ways in which work is cut up."""

import itertools
import re

import numpy as np
import pytest

import benday
from benday import ops
from benday.compiler import prepare
from benday.cuda.codegen import indices
from benday.cuda.kernels import generate, sorting
from benday.ir.primitive import PRIMITIVES, Kind
from benday.memory.plan import Launch
from benday.ops import trees
from benday.ops.apply import apply
from benday.ops.indexing import FIRST_EQUAL
from benday.ops.sliding import OVERLAP_ADD, WINDOWS
from benday.runtime.compile import compile_program
from benday.runtime.session_memory import SessionMemory
from forests import FEATURES, LEAVES, edge_values, random_forest
from gpus import DEVICE, TARGETS, compiled, sources_of
from kernel_cases import CASES, Draft, assert_meaning, drafted
from reference import interpret
from sampling import sampled

POISON = benday.Options(poison=True)
SLOW = {
    "products",
    "deep_convolutions",
    "winograd_convolutions",
    "byte_products",
    "byte_convolutions",
    "small_weights",
    "attention_and_its_gradient",
}
NAMES = [pytest.param(name, marks=[pytest.mark.whole] * (name in SLOW)) for name in CASES]
WITHOUT_PRODUCTS = [
    name
    for name in CASES
    if not any(
        op.kind is Kind.PRODUCT or "Attention" in op.type for op in drafted(name, 1).ir.main.ops
    )
]
RANDOM = np.random.default_rng(0)


def check(draft, options=POISON):
    program = compile_program(draft.ir, options, SessionMemory(1, DEVICE))
    assert_meaning(draft, program)
    return program


def launches_for(ir, target):
    groups = [x.group for x in prepare(ir, benday.Options(), target).steps if isinstance(x, Launch)]
    kernels = [generate(group, target) for group in groups if group.ops[0].primitive.name != "Host"]
    return [launch for kernel in kernels for launch in kernel.launches]


def session_of(function, **inputs):
    ir = benday.Ir()
    ir.main.outputs = function(*(ir.main.input(name, *each) for name, each in inputs.items()))
    return benday.InferenceSession(ir, options=POISON, device=DEVICE), ir


@pytest.mark.parametrize("name", NAMES)
def test_kernels_match_their_meaning(name):
    check(drafted(name, 4))
    check(drafted(name, 5, symbolic=True))
    check(drafted(name, 6, empty=True))


@pytest.mark.parametrize("name", sampled(WITHOUT_PRODUCTS, every=3))
def test_kernels_match_with_storage_of_their_own(name):
    check(drafted(name, 0), benday.Options(poison=True, inplace=False, rewrites=[]))


@pytest.mark.parametrize("name", sampled(WITHOUT_PRODUCTS, every=3, start=1))
def test_kernels_match_with_indices_of_64_bits(name, monkeypatch):
    monkeypatch.setattr(indices, "LARGEST_NARROW", 0)
    program = check(drafted(name, 7, symbolic=True))
    assert all(source.types.count("i32") == 1 for source in sources_of(program))


@pytest.mark.parametrize("name", sampled(WITHOUT_PRODUCTS, every=13, start=9))
def test_kernels_compile(name):
    for target, symbolic in zip(TARGETS, (False, True), strict=True):
        sources = {x.source for x in launches_for(drafted(name, 1, symbolic=symbolic).ir, target)}
        for cubin in compiled(list(sources), target):
            assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", cubin.ptx)


def test_the_cases_reach_every_primitive():
    irs = [drafted(name, 1, symbolic=True).ir for name in CASES]
    reached = {op.primitive.name for ir in irs for op in ir.main.ops}
    # Only a back end's stages make these, from the others.
    homes = ("benday.ops.prepared", "benday.ops.winograd", "benday.cuda", "benday.cpu")
    made = {name for name, x in PRIMITIVES.items() if x.type_rule.__module__.startswith(homes)}
    made |= {"Copy", "Narrow", "PackedInt8MatMul", "PackedInt8Conv"}
    assert reached | made == {name for name, x in PRIMITIVES.items() if x.kind is not Kind.CONTROL}


def test_only_a_huge_tensor_gets_indices_of_64_bits():
    def sources(rows):
        draft = Draft(0, True, False)
        x = draft.ir.main.input("x", "float32", [draft.ir.symbols.new("n", rows), 4096])
        places = ops.cast(ops.reduce_sum(x, 1), "int64")
        draft.ir.main.outputs = [
            ops.softmax(x),
            ops.put(x, places, x, reduction="add"),
            ops.cumsum(x),
        ]
        return [
            launch.source for launch in launches_for(draft.ir, TARGETS[1])
        ], draft.ir.symbols.guards

    small, guards = sources(1000)
    assert guards
    assert not any("i64" in source.types for source in small if source.name.startswith("rows"))
    huge, _ = sources(2**20)
    assert all("tl.cast(tl.program_id(0), tl.int64)" in source.text for source in huge)
    assert compiled(huge, TARGETS[1])


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 40_000), 1), ((3000, 5), 0), ((3, 5, 7000), (0, 2))]
)
@pytest.mark.parametrize("is_open", [False, True])
def test_blocks_share_a_few_long_rows(shape, axis, is_open):
    axes = np.atleast_1d(axis).tolist()

    def function(x):
        normalized, mean, _ = ops.standardize(x, axes, 1e-5)
        return [
            normalized,
            mean,
            ops.softmax(x, axes[-1]),
            ops.reduce_max(x > 3, axes),
            ops.reduce_sum(x),
        ]

    declared = ["n" if is_open and n == axes[-1] else extent for n, extent in enumerate(shape)]
    session, ir = session_of(function, x=("float32", declared))
    for length in [shape[axes[-1]], 3][: 1 + is_open]:
        x = np.take(RANDOM.normal(1, 1, shape).astype("f"), range(length), axes[-1])
        for found, expected in zip(
            session.run(None, {"x": x}), interpret(ir, {"x": x}), strict=True
        ):
            np.testing.assert_allclose(found, expected, 1e-5, 1e-6)
    assert session.compilations == 1
    assert len(sources_of(session.program)) > len(session.program.kernels)


def test_a_row_of_open_length_is_read_once_if_it_is_short():
    session, _ = session_of(lambda x: [ops.softmax(x)], x=("float32", ["rows", "n"]))
    for length in (2, 256, 257, 700):
        x = RANDOM.standard_normal((9, length), np.float32)
        weights = np.exp(x - x.max(1, keepdims=True))
        expected = weights / weights.sum(1, keepdims=True)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, 1e-5)
    (source,) = sources_of(session.program)
    assert source.text.split("else:")[0].count("tl.load") == 1


def test_the_error_of_a_sum_does_not_grow_with_its_length():
    session, _ = session_of(lambda x: [ops.reduce_sum(x, 1)], x=("float32", ["rows", "n"]))
    x = np.full((2, 150_000), 0.1, np.float32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x.sum(1, np.float64), 2e-7)


@pytest.mark.parametrize("length", ["n", 75])
def test_sorts_that_merge_several_times(length, monkeypatch):
    monkeypatch.setattr(sorting, "_FIRST_RUN", 4)
    monkeypatch.setattr(sorting, "_RUNS_MERGED", 4)

    def function(x, table):
        tops = [ops.top_indices(x, count) for count in (1, 6, x.shape[1])]
        sums = ops.scatter(table, x * x, [x], [0, None], reduction="add")
        return [*tops, sums, apply(FIRST_EQUAL, ops.reshape(x, [-1]))]

    session, ir = session_of(function, x=("int64", [2, length]), table=("int64", [2, 9]))
    for n in (75, 17) if length == "n" else (75,):
        feeds = {"x": RANDOM.integers(-9, 9, (2, n)), "table": np.ones((2, 9), np.int64)}
        for found, expected in zip(session.run(None, feeds), interpret(ir, feeds), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_scan_carries_its_total_from_piece_to_piece():
    session, _ = session_of(lambda x: [ops.cumsum(x, 0), ops.cumsum(x, 1)], x=("int32", ["m", "n"]))
    for shape in (3, 2500), (150, 3):
        x = RANDOM.integers(-9, 9, shape, np.int32)
        for axis, found in enumerate(session.run(None, {"x": x})):
            np.testing.assert_array_equal(found, x.cumsum(axis))


@pytest.mark.parametrize("width", [1, 40])
def test_many_updates_meet_at_one_place(width):
    def function(table, places, updates):
        return [ops.put(table, places, updates, reduction=how) for how in ("add", "none")]

    rows = {
        "table": ("int32", [3, width]),
        "places": ("int64", [100]),
        "updates": ("int32", [100, width]),
    }
    session, ir = session_of(function, **rows)
    feeds = {name: RANDOM.integers(0, 99, shape, dtype) for name, (dtype, shape) in rows.items()}
    feeds["places"] = (feeds["places"] > 85) * 2
    for found, expected in zip(session.run(None, feeds), interpret(ir, feeds), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("index", [5, -6, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("count", [1, 70])
def test_a_wrong_index_is_reported_and_touches_nothing(index, count):
    for function in ops.take, lambda x, places: ops.put(x, places, x.graph.zeros(x.dtype, ())):
        session, _ = session_of(
            lambda *given, f=function: [f(*given)], x=("float32", [5, 3]), places=("int64", [count])
        )
        feeds = {"x": np.ones((5, 3), "f"), "places": np.int64([*[1] * (count - 1), index])}
        with pytest.raises(
            benday.InputError, match=rf"index {index} is out of the range \[-5, 4\]"
        ):
            session.run(None, feeds)


def test_integer_division_fails_the_run_and_does_not_trap():
    session, _ = session_of(lambda x, y: [x / y, x % y], x=("int32", [3]), y=("int32", [3]))
    x = np.int32([-(2**31), 7, -7])
    found = session.run(None, {"x": x, "y": np.int32([-1, -2, 2])})
    assert [each.tolist() for each in found] == [[-(2**31), -3, -3], [0, -1, 1]]
    with pytest.raises(benday.InputError, match="division by zero"):
        session.run(None, {"x": x, "y": np.int32([1, 0, 1])})


@pytest.mark.parametrize(
    ("dtype", "aggregate", "targets", "per_leaf"),
    [("float32", "Add", 1, 1), ("float64", "Min", 5, 1), ("float32", "Max", 37, 2)],
)
def test_forests(dtype, aggregate, targets, per_leaf):
    *forest, members = random_forest(RANDOM, dtype, 37, targets, per_leaf)
    given = {"leaves": LEAVES, "targets": targets, "aggregate": aggregate, "members": members}
    session, ir = session_of(
        lambda x: [trees.tree_scores(x, *forest, **given)], x=(dtype, ["n", FEATURES])
    )
    feeds = {"x": RANDOM.choice(edge_values(dtype), (11, FEATURES))}
    np.testing.assert_allclose(session.run(None, feeds)[0], interpret(ir, feeds)[0], 1e-5, 1e-5)


@pytest.mark.parametrize(
    "function",
    [ops.relu, ops.softmax, lambda x: ops.transpose(x) * 2, lambda x: ops.reduce_sum(x, 0)],
)
def test_large_tensors_fill_the_gpu_and_move_16_bytes_at_once(function):
    ir, target = benday.Ir(), TARGETS[1]
    ir.main.outputs = [function(ir.main.input("x", "float32", [4096, 768]))]
    first, *_ = launches_for(ir, target)
    assert first.blocks >= target.multiprocessors
    (cubin,) = compiled([first.source], target)
    assert set(re.findall(r"ld\.global\S*", cubin.ptx)) == {"ld.global.v4.b32"}
    assert cubin.spills == 0


def test_every_warp_has_read_before_any_overwrites():
    """Triton reads `x` by eights, as suits the halves, and writes `grid` over it by fours."""
    ir, target = benday.Ir(), TARGETS[1]
    x, down, across = (ir.main.input(None, "float32", s) for s in ([4096, 64], [4096, 1], [64]))
    x, grid = ops.cumsum(x, 1), down + across
    y = x * grid
    ir.main.outputs = [grid, ops.cast(y - ops.reduce_sum(y, 1, keepdims=True), "float16")]
    plan = prepare(ir, benday.Options(), target)
    scan, rows = (step.group for step in plan.steps)
    assert plan.buffers[scan.results[0]] is plan.buffers[rows.results[0]]
    (cubin,) = compiled([launch.source for launch in generate(rows, target).launches], target)
    order = re.findall(r"(ld|st)\.global|bar\.sync", cubin.ptx)
    assert [name or "barrier" for name, _ in itertools.groupby(order)] == ["ld", "barrier", "st"]


def test_the_source_holds_nothing_of_the_model():
    def function(secret_name):
        return [ops.require(secret_name * 0.7312, secret_name > 0, "secret message")]

    session, _ = session_of(function, secret_name=("float32", [3]))
    session.run(None, {"secret_name": np.ones(3, "f")})
    (source,) = sources_of(session.program)
    assert not re.search("secret|731", source.text.replace(source.name, ""))


def test_a_pooling_gradient_stays_in_the_order_of_its_convolution():
    ir = benday.Ir()
    x, filters = (ir.main.input(None, "float32", s) for s in ([2, 16, 9, 9], [16, 16, 3, 3]))
    steps = {"sizes": (3, 3), "strides": (2, 2), "dilations": (1, 1)}
    pooled = ops.window_maximum(apply(WINDOWS, ops.conv(x, filters), **steps), 2)
    ir.main.outputs = benday.grad(ops.reduce_sum(ops.sin(pooled)), [filters])
    plan = prepare(ir, benday.Options(), TARGETS[1])
    (op,) = (op for op in plan.ir.main.ops if op.primitive is OVERLAP_ADD)
    assert [x.strided.strides[1] for x in (op.inputs[0], op.result)] == [1, 1]

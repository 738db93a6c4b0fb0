"""Compiled programs: binding, variables and weights, failures, poison and inspection."""

import _thread
import dataclasses
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import benday
from benday import ops
from benday.cpu import jit, kernels
from benday.machine import machine_memory
from benday.memory import arena, placement
from benday.runtime import program as program_module
from benday.runtime.compile import compile_program
from benday.runtime.session_memory import SessionMemory

PLAIN = benday.Options(cache=False)
POISONED = benday.Options(cache=False, poison=True, fuse=False)
WEIGHT = np.arange(48 * 40, dtype=np.float32).reshape(48, 40) % 7


def run(program, *arrays):
    return program.run(program.bind(arrays), arrays)


def product_of(weight_in, rows="n"):
    ir = benday.Ir()
    ir.main.outputs = [ops.matmul(ir.main.input("x", "float32", [rows, 48]), weight_in(ir.main))]
    return ir


def diamond():
    """Two intermediate tensors that are live together."""
    ir = benday.Ir()
    x = ir.main.input("x", "float32", ["n", 16])
    ir.main.outputs = [((x + 1).named("left") * (x - 2).named("right")).named("y")]
    return ir


def test_one_program_serves_sizes_that_agree_and_no_others():
    ir = benday.Ir()
    a, b = (ir.main.input(name, "float32", [f"{name} rows", 3]) for name in "ab")
    ir.main.outputs = [a + b]
    program = compile_program(ir, PLAIN, SessionMemory())
    for rows in (1, 5, 300):
        x = np.ones((rows, 3), np.float32)
        np.testing.assert_array_equal(run(program, x, x)[0], 2 * x)
    assert program.bind((x, x[1:])) is None
    assert program.bind((x[:, :2], x[:, :2])) is None


def test_the_values_of_an_input_can_be_sizes():
    ir = benday.Ir()
    count, size = ir.main.input("count", "int64", ()), ir.symbols.new("count", 4)
    count.dims = np.array(size, object)
    ir.main.outputs = [ops.iota(ir.main, 2 * size)]
    program = compile_program(ir, PLAIN, SessionMemory())
    for value in (4, 9, 4):
        assert run(program, np.array(value))[0].tolist() == list(range(2 * value))
    assert program.bind((np.array(-1),)) is None


def test_a_dimension_that_no_input_gives_is_refused():
    ir = benday.Ir()
    ir.main.outputs = [ir.main.zeros("float32", ["mystery"])]
    with pytest.raises(benday.ModelError, match="mystery"):
        compile_program(ir, PLAIN, SessionMemory())


def test_programs_share_a_packed_weight_until_the_last_one_goes():
    ir, store = product_of(lambda main: main.constant(WEIGHT)), SessionMemory()
    programs = [compile_program(ir, PLAIN, store) for _ in range(2)]
    (weight,) = store.weights.values()
    assert all(program._weights == [weight] for program in programs)
    assert weight.block.address % 64 == 0
    del weight, programs
    assert not store.weights


def test_the_code_cache_keeps_no_graph_alive():
    ir = product_of(lambda main: main.constant(WEIGHT), rows=11)
    prepared = weakref.ref(compile_program(ir, PLAIN, SessionMemory()).ir)
    del ir
    gc.collect()
    assert prepared() is None


def test_a_packed_variable_follows_writes_by_hand_and_by_other_programs():
    doubling, store = benday.Ir(), SessionMemory()
    variable = doubling.main.variable("w", WEIGHT)
    ops.assign(variable, variable * 2)
    reader = compile_program(product_of(lambda main: main.variable("w", WEIGHT)), PLAIN, store)
    writer = compile_program(doubling, PLAIN, store)
    x = np.eye(48, dtype=np.float32)
    np.testing.assert_array_equal(run(reader, x)[0], WEIGHT)
    run(writer)
    np.testing.assert_array_equal(run(reader, x)[0], 2 * WEIGHT)
    store.write({"w": -WEIGHT})
    np.testing.assert_array_equal(run(reader, x)[0], -WEIGHT)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(store)).read("w"), -WEIGHT)


def test_a_write_that_does_not_fit_changes_no_variable():
    ir, store = benday.Ir(), SessionMemory()
    for name in "ab":
        ir.main.variable(name, np.zeros(2, np.float32))
    store.declare(ir)
    ones = np.ones(2, np.float32)
    for wrong in ({"b": ones[:1]}, {"b": ones.astype(np.float64)}, {"c": ones}):
        with pytest.raises(benday.InputError, match=f"'{next(iter(wrong))}'"):
            store.write({"a": ones, **wrong})
    assert store.read("a").tolist() == [0, 0]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_bad_index_is_named_and_changes_no_variable(threads):
    ir, store = benday.Ir(), SessionMemory(threads)
    runs = ir.main.variable("runs", np.int64(0))
    ops.assign(runs, runs + 1)
    with ir.origin("lookup"):
        rows = ops.take(ir.main.constant(WEIGHT), ir.main.input("i", "int64", ["n"]))
    ir.main.outputs = [rows]
    program, indices = compile_program(ir, PLAIN, store), np.arange(5000) % 48
    wrong = np.where(np.arange(5000) == 4321, 48, indices)
    with pytest.raises(benday.InputError, match=r"'lookup': index 48 .* \[-48, 47\]"):
        run(program, wrong)
    np.testing.assert_array_equal(run(program, indices)[0], WEIGHT[indices])
    assert store.read("runs") == 1


def test_ctrl_c_stops_an_endless_loop_and_changes_no_variable():
    ir, store = benday.Ir(), SessionMemory()
    body = ir.create_graph("body")
    body.input("trip", "int64", ())
    body.outputs = [body.input("going", "bool", ()), body.input("total", "int64", ()) + 1]
    total = ir.main.variable("total", np.int64(0))
    ops.assign(total, ops.loop(body, [total], trips=ir.main.input("trips", "int64", ()))[0])
    program = compile_program(ir, PLAIN, store)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        run(program, np.array(2**62))
    run(program, np.array(10_000_000))
    assert store.read("total") == 10_000_000


@pytest.mark.parametrize("side", [int(machine_memory() ** 0.5), 2**31 - 2])
def test_what_the_machine_cannot_hold_is_refused(side):
    ir = benday.Ir()
    ir.main.outputs = [
        ir.main.input("a", "float32", ["n", 1]) * ir.main.input("b", "float32", ["m"])
    ]
    program = compile_program(ir, PLAIN, SessionMemory())
    with pytest.raises(benday.InputError, match="MiB"):
        program.bind((np.broadcast_to(0, (side, 1)), np.broadcast_to(0, side)))


def test_a_planted_overlap_is_caught_by_the_checker_and_by_poison(monkeypatch):
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    (result,) = run(compile_program(diamond(), POISONED, SessionMemory()), x)
    np.testing.assert_array_equal(result, (x + 1) * (x - 2))

    monkeypatch.setattr(arena, "stack", lambda _, sizes: [(n, ()) for n in range(len(sizes))])
    ir, apart = diamond(), dataclasses.replace(POISONED, inplace=False)
    with pytest.raises(AssertionError, match="overlap"):
        compile_program(ir, apart, SessionMemory())

    for module in (placement, program_module):
        monkeypatch.setattr(module, "check_placement", lambda *_: None)
    ir = benday.Ir()
    given = ir.main.input("x", "float32", [2, 16])
    ir.main.outputs = [ops.reduce_sum(given, 0) * (given - 2)]
    with pytest.raises(AssertionError, match="guard zone"):
        run(compile_program(ir, apart, SessionMemory()), x)


@pytest.mark.parametrize("launch", [0, -1], ids=["arena", "output"])
def test_poison_catches_a_kernel_that_writes_past_its_result(monkeypatch, launch):
    generate, ir = kernels.generate, diamond()

    def astray(group, target):
        kernel = generate(group, target)
        if group.results[0].name != ["left", "y"][launch]:
            return kernel
        *operands, (root, offset) = kernel.pointers
        return dataclasses.replace(kernel, pointers=[*operands, (root, offset + 4)])

    monkeypatch.setattr(kernels, "generate", astray)
    program = compile_program(ir, dataclasses.replace(POISONED, inplace=False), SessionMemory())
    with pytest.raises(AssertionError, match="guard zone"):
        run(program, np.ones((2, 16), np.float32))


def test_memory_and_buffers_describe_the_shapes_bound_last():
    program = compile_program(
        diamond(), benday.Options(inplace=False, cache=False), SessionMemory()
    )
    for rows in (3, 100):
        program.bind((np.broadcast_to(0, (rows, 16)),))
        assert program.memory.arena_bytes == program.memory.lower_bound_bytes == 2 * rows * 64
        assert sorted((each.offset, each.size) for each in program.buffers) == [
            (0, rows * 64),
            (rows * 64, rows * 64),
        ]
    assert {each.tensors[0] for each in program.buffers} == {("left", "owner"), ("right", "owner")}
    assert [each.last for each in program.buffers] == [2, 2]


def test_a_profile_counts_trips_and_changes_no_variable():
    ir, store = benday.Ir(), SessionMemory()
    body = ir.create_graph("body")
    body.input("trip", "int64", ())
    going, state = body.input("going", "bool", ()), body.input("state", "float32", (4, 40))
    with ir.origin("dense"):
        body.outputs = [going, ops.tanh(ops.matmul(state, body.constant(WEIGHT[:40])))]
    start = ir.main.variable("start", np.ones((4, 40), np.float32))
    ops.assign(start, -ops.loop(body, [start], trips=7)[0])
    timings = compile_program(ir, PLAIN, store).profile({})
    (product,) = (timing for timing in timings if timing.flops)
    assert (product.launches, product.flops) == (7, 7 * 2 * 4 * 40 * 40)
    assert product.kernel.nodes == ("dense",)
    assert product.seconds > 0
    assert "GFLOP/s" in str(product)
    assert (store.read("start") == 1).all()


def undefined_symbols(image):
    """The names in an ELF object's symbol table that it does not define."""
    header = np.frombuffer(image, "<u2", 32)
    sections = np.frombuffer(image, "<u4", 16 * header[30], header[20:24].view("<u8")[0])
    sections = sections.reshape(-1, 16)
    (table,) = sections[sections[:, 1] == 2]
    symbols = np.frombuffer(image, "<u4,<u2,<u2,<u8,<u8", table[8] // 24, table[6])
    names = image[sections[table[10], 6] :]
    return {names[start:].split(b"\0")[0].decode() for start, _, at, *_ in symbols[1:] if not at}


@pytest.mark.skipif("linux" not in jit.host_target().triple, reason="reads ELF")
def test_code_calls_only_the_listed_c_functions():
    ir = benday.Ir()
    x = ir.main.input("x", "float64", ["n", 48])
    small = [ops.cast(ops.cos(x), name) for name in ("float16", "bfloat16", "float8_e5m2", "int8")]
    ir.main.outputs = [*small, ops.matmul(small[1], ops.transpose(small[1])), ops.pow(x, x)]
    executable = compile_program(ir, PLAIN, SessionMemory())._executable
    objects = executable.code.objects | executable.code.driver
    called = set().union(*map(undefined_symbols, objects.values())) - objects.keys()
    assert "sched_yield" in called
    assert called <= set(jit.C_FUNCTIONS)

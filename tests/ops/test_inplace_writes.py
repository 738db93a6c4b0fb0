"""What `inplace=True` means while a graph is built. Random programs cover the combinations."""

import numpy as np
import pytest

import benday
from benday import ops
from reference import interpret


@pytest.fixture
def x():
    return benday.Ir().main.variable("x", np.arange(1, 5, dtype=np.float32))


def values(*tensors):
    return [array.tolist() for array in interpret(tensors[0].graph.ir, outputs=tensors)]


def test_an_alias_sees_a_write_and_a_copy_does_not(x):
    alias, copy, early = ops.reshape(x, (2, 2), inplace=True), ops.reshape(x, (2, 2)), -x
    ops.scale(
        ops.slice(ops.transpose(alias, inplace=True), [1], [2], inplace=True), 10, inplace=True
    )
    assert values(x, alias, copy, early) == [
        [1, 20, 3, 40],
        [[1, 20], [3, 40]],
        [[1, 2], [3, 4]],
        [-1, -2, -3, -4],
    ]


def test_an_op_reads_its_operands_before_it_writes(x):
    tail, head = (ops.slice(x, [start], [start + 3], inplace=True) for start in (1, 0))
    ops.add(tail, head, inplace=True)
    assert values(x) == [[1, 3, 5, 7]]


def test_a_write_through_a_concatenation_reaches_each_piece(x):
    other = x * 10
    halves = [ops.slice(x, [2], [4], inplace=True), other, ops.slice(x, [0], [1], inplace=True)]
    ops.assign(ops.concat(halves, inplace=True), x.graph.constant(np.arange(7), "float32"))
    assert values(x, other) == [[6, 2, 0, 1], [2, 3, 4, 5]]


def test_a_write_lasts_only_in_a_variable_of_the_main_graph(x):
    ir = x.graph.ir
    body = ir.create_graph("body")
    body.outputs = [ops.neg(body.input("y", "float32", [4]), inplace=True)]
    ir.main.outputs = [*ops.call(body, x), x]
    ops.scale(x, 2, inplace=True)
    held = {}
    results = [[array[0] for array in interpret(ir, {}, held)] for _ in range(2)]
    assert results == [[-1, 2], [-2, 4]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x: ops.neg(ops.concat([x, x], inplace=True), inplace=True), "one element"),
        (lambda x: ops.neg(ops.broadcast(x, (2, 4), inplace=True), inplace=True), "one element"),
        (lambda x: ops.add(x, ops.reshape(x, (4, 1)), inplace=True), "type and shape"),
        (lambda x: ops.less(x, 2, inplace=True), "type and shape"),
        (lambda x: ops.add(1, x, inplace=True), "must be a tensor"),
        (
            lambda x: ops.add(x, x.graph.ir.create_graph("f").constant(1, x.dtype), inplace=True),
            "captures",
        ),
    ],
)
def test_a_refused_write_changes_nothing(x, write, message):
    with pytest.raises(benday.ModelError, match=message):
        write(x)
    assert values(x) == [[1, 2, 3, 4]]
    assert not x.graph.updates


def test_thousands_of_writes_and_aliases_need_no_recursion(x):
    alias = x
    for _ in range(1500):
        alias = ops.identity(alias, inplace=True)
    for _ in range(1500):
        x = ops.add(x, 1, inplace=True)
    assert values(alias) == [[1501, 1502, 1503, 1504]]


def test_a_variable_copies_a_broadcast_once_and_writes_each_element():
    ir, row = benday.Ir(), np.float32([1, 2, 3])
    table = ir.main.variable("table", np.broadcast_to(row, (2, 3)))
    ir.main.variable("other", 0)
    row[:] = 0
    assert table.data.read().strides == (0, 4)
    ops.add(ops.slice(table, [1], [2], inplace=True), 10, inplace=True)
    session = benday.InferenceSession(ir)
    session.run(None, {})
    found = session.variables(["table"])
    assert {name: x.tolist() for name, x in found.items()} == {"table": [[1, 2, 3], [11, 12, 13]]}
    for names in ("table", ["absent"]):
        with pytest.raises(benday.InputError):
            session.variables(names)

"""The records of backward graphs, and the helper that wires a gradient op from them."""

import numpy as np
import pytest

import benday
from benday import ops
from benday.autodiff import (
    BwdGraphInfo,
    CalledGraphGradOpHelper,
    ExpectedConnection,
    GradInOutMapper,
)
from every_option import EVERY_OPTION, option_id


class Caller:
    """No op of Benday's: it only lists its graphs and maps their positions to its own."""

    def __init__(self):
        self.ir = benday.Ir()
        self.called_graphs = [self.ir.create_graph(name) for name in "AB"]
        for graph in self.called_graphs:
            inputs = [graph.input(f"in{index}", "float32", [2]) for index in range(4)]
            inner = (inputs[0] * inputs[1]).named("inner")
            graph.outputs = [(inner + inputs[2]).named("out0"), (inner * inputs[3]).named("out1")]
            self.ir.create_graph(f"{graph.name} backward")

    def input_index(self, position, index):
        return index + 1

    def output_index(self, position, index):
        return index + 2


def grad_index(index):
    return index + 4


def record(graph, inputs=(), outputs=()):
    inputs, outputs = ([ExpectedConnection(*x.split()) for x in xs] for xs in (inputs, outputs))
    return BwdGraphInfo(f"{graph} backward", inputs, outputs)


def helper_with(inputs=(), outputs=(), caller=None):
    helper = CalledGraphGradOpHelper(caller or Caller())
    helper.set_bwd_graph_infos({"B": record("B"), "A": record("A", inputs, outputs)})
    return helper


QUESTIONS = ["bwd_graph", "bwd_graph_info", "grad_input_info", "grad_output_to_forward_input"]


def test_records_compare_by_value():
    one = record("A", ["in0 Fwd"], ["in1 FwdGrad"])
    assert one == record("A", ["in0 Fwd"], ["in1 FwdGrad"])
    assert one != record("B", ["in0 Fwd"], ["in1 FwdGrad"])
    assert one != record("A", ["in0 FwdGrad"], ["in1 FwdGrad"])
    assert one != record("A", ["in0 Fwd"], ["in2 FwdGrad"])


def test_each_position_has_its_graph_and_its_record():
    caller = Caller()
    helper = helper_with(["in0 Fwd"], caller=caller)
    assert helper.bwd_graph(0) is caller.ir.graphs["A backward"]
    assert helper.bwd_graph(1) is caller.ir.graphs["B backward"]
    assert helper.bwd_graph_info(0) == record("A", ["in0 Fwd"])
    assert helper.bwd_graph_info(1) == record("B")


def test_the_sources_of_the_gradient_ops_inputs():
    helper = helper_with(["in3 Fwd", "out0 Fwd", "in2 Fwd", "out1 FwdGrad", "in0 Fwd"])
    assert helper.grad_input_info(0, grad_index) == [
        GradInOutMapper(4, 4, "In"),
        GradInOutMapper(5, 2, "Out"),
        GradInOutMapper(6, 3, "In"),
        GradInOutMapper(7, 3, "GradOut"),
        GradInOutMapper(8, 1, "In"),
    ]


def test_the_meaning_of_the_gradient_ops_outputs():
    helper = helper_with(outputs=["in2 FwdGrad", "in0 FwdGrad", "in1 FwdGrad"])
    assert helper.grad_output_to_forward_input(0, grad_index) == {4: 3, 5: 1, 6: 2}


@pytest.mark.parametrize("question", QUESTIONS)
def test_questions_need_records_and_a_position_that_exists(question):
    with pytest.raises(benday.Error, match="no backward graph"):
        getattr(CalledGraphGradOpHelper(Caller()), question)(0)
    for position in (2, 17, -1):
        with pytest.raises(benday.Error, match=f"none at position {position}"):
            getattr(helper_with(), question)(position)


@pytest.mark.parametrize("name", ["inner", "unknown"])
@pytest.mark.parametrize("question", QUESTIONS[2:])
def test_a_record_may_name_only_inputs_and_outputs(question, name):
    with pytest.raises(benday.Error, match=f"'{name}', which is neither an input nor an output"):
        getattr(helper_with([f"{name} Fwd"], [f"{name} FwdGrad"]), question)(0)


def test_the_gradient_of_an_input_cannot_be_expected():
    with pytest.raises(benday.Error, match="gradient of its input 'in1'"):
        helper_with(["in1 FwdGrad"]).grad_input_info(0)


def test_a_tensor_that_is_both_maps_as_an_output():
    caller = Caller()
    body = caller.called_graphs[0]
    body.outputs = [*body.outputs, body["in1"]]
    mappers = helper_with(["in1 Fwd", "in1 FwdGrad"], caller=caller).grad_input_info(0, grad_index)
    assert mappers == [GradInOutMapper(4, 4, "Out"), GradInOutMapper(5, 4, "GradOut")]


def graph_of(ir, name, function, leading=()):
    graph = ir.create_graph(name)
    firsts = [graph.input(f"first{n}", dtype, ()) for n, dtype in enumerate(leading)]
    graph.outputs = [*firsts[1:], function(graph.input("x", "float32", [2]))]
    return graph


def through_all_three():
    """y = x² by a Call, then y² or -y by an If, then doubled three times by a Loop."""
    ir = benday.Ir()
    x, choice = ir.main.input("x", "float32", [2]), ir.main.input("choice", "bool", ())
    (y,) = ops.call(graph_of(ir, "square", lambda x: x * x), x)
    branches = graph_of(ir, "then", lambda x: x * x), graph_of(ir, "else", lambda x: -x)
    (y,) = ops.cond(choice, *branches, y)
    (y,) = ops.loop(graph_of(ir, "double", lambda x: x + x, ["int64", "bool"]), [y], trips=3)
    ir.main.outputs = [benday.grad(y, x)]
    return ir


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_gradients_of_call_if_and_loop(options):
    session = benday.InferenceSession(through_all_three(), options=options)
    x = np.float32([1, -2])
    for choice, expected in [(True, 32 * x**3), (False, -16 * x)]:
        np.testing.assert_array_equal(session.run(None, {"x": x, "choice": choice})[0], expected)


@pytest.mark.parametrize("question", QUESTIONS[2:])
def test_call_if_and_loop_all_use_the_helper(question, monkeypatch):
    asked, answer = set(), getattr(CalledGraphGradOpHelper, question)

    def spy(helper, *arguments):
        asked.add(helper.op.op.type)
        return answer(helper, *arguments)

    monkeypatch.setattr(CalledGraphGradOpHelper, question, spy)
    through_all_three()
    assert asked == {"Call", "If", "Loop"}

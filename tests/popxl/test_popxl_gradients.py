"""`autodiff`, against finite differences and gradients worked out by hand."""

import functools

import numpy as np
import pytest
from popxl_runs import assert_close, evaluate, floats, gradients_of, graph_of

import popxl
from popart import popart_exception
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, autodiff

X, W, SEED = floats(2, 3), floats(3, 3), floats(2, 3, seed=1)


def layer(x, w):
    return ops.tanh(x @ w) * x


def nested(x, w):
    inner = graph_of(layer, x, w)
    return ops.call(inner, ops.call(inner, x, w)[0], ops.detach(w) * 0 + w)[0]


def branching(x, w, chosen):
    first, second = graph_of(layer, x, w), graph_of(lambda a: ops.sin(a * a), x)
    return ops.conditional(popxl.constant(chosen) | ops.isnan(x[0, 0]), first, second, [x, w], [x])


FUNCTIONS = {
    "nested": nested,
    "then": functools.partial(branching, chosen=True),
    "else": functools.partial(branching, chosen=False),
    "repeat": lambda x, w: ops.repeat(graph_of(layer, x, w), 3, x, w),
    "views": lambda x, w: ops.concat_([x.T_, w[:, ::-1]], 1).reshape_((5, 3))[1:5:2] ** 2,
    "loss": lambda x, w: ops.nll_loss(ops.softmax(x @ w, 1), popxl.constant([2, 0])) * x,
    "norm": lambda x, w: ops.gelu(ops.layer_norm(x, w[0], w[1])),
    "pieces": lambda x, w: ops.split(w, [1, 2])[1] * ops.topk(x, 1, 1, True, True)[0],
    "gather": lambda x, w: ops.gather(w, popxl.constant([2, 7]), zero_OOR=True) / ops.exp(x),
    "dropout": lambda x, w: ops.dropout(x @ w, popxl.constant([1, 2], popxl.uint32), 0.5),
}
SAMPLED = ("nested", "else", "repeat", "views", "loss")


@pytest.mark.parametrize(
    "name", [x if x in SAMPLED else pytest.param(x, marks=pytest.mark.whole) for x in FUNCTIONS]
)
def test_against_finite_differences(name):
    arrays = [
        x.astype(np.float64) for x in (X, W, SEED, floats(2, 3, seed=2), floats(3, 3, seed=2))
    ]

    def function(x, w, seed, dx, dw):
        graph = graph_of(FUNCTIONS[name], x, w)
        ends = [ops.call(graph, x + dx * step, w + dw * step)[0] for step in (1e-6, -1e-6)]
        return *gradients_of(FUNCTIONS[name])(x, w, seed, count=2), ends[0] - ends[1]

    gx, gw, change = evaluate(function, *arrays)
    slope = (change * SEED).sum() / 2e-6
    assert abs(slope) > 1e-3
    assert (gx * arrays[3]).sum() + (gw * arrays[4]).sum() == pytest.approx(slope, 1e-6)


def test_only_needed_tensors_are_passed_on():
    def function(x, w, seed):
        graph = graph_of(lambda a, b: ops.sin(a @ b) + ops.exp(ops.detach(a * a)) * 2, x, w)
        (a, b), site = graph.inputs, ops.call_with_info(graph, x, w)
        assert popxl.transforms.decompose_sum(graph) is graph
        info = autodiff(graph, grads_required=[b])
        y, product = graph.outputs
        assert len(site.outputs) == 2 and info.forward_graph is graph
        assert info.inputs[0] is y and set(info.inputs[1:]) == {a, product} and info.outputs == (b,)
        kinds = [each.connection_type for each in (*info.expected_outputs, *info.expected_inputs)]
        assert kinds == [ExpectedConnectionType.FwdGrad] * 2 + [ExpectedConnectionType.Fwd] * 2
        back = ops.call_with_info(info.graph, seed, inputs_dict=info.inputs_dict(site))
        assert info.fwd_graph_ins_to_grad_parent_outs(back) == {b: back.outputs[0]}
        with pytest.raises(ValueError, match="needs a call of"):
            info.inputs_dict(back)
        return info.fwd_parent_ins_to_grad_parent_outs(site, back)[w]

    assert_close(evaluate(function, X, W, SEED), X.T @ (np.cos(X @ W) * SEED))


@pytest.mark.parametrize("op", [ops.exp, ops.relu, functools.partial(ops.softmax, axis=1)])
def test_a_gradient_that_needs_only_the_result_adds_no_output(ir, op):
    graph = graph_of(lambda x: op(x * 2), popxl.constant(X))
    assert autodiff(graph).inputs == graph.outputs * 2 and len(graph.outputs) == 1


def test_integers_have_gradients_and_indices_have_zeros():
    backward = gradients_of(lambda a, b, i, unused: ops.gather(a * b, i))
    arrays = np.int32([[2, 3], [5, 7], [1, 1], [9, 9], [10, 100]])
    found = evaluate(functools.partial(backward, count=4), *arrays)
    assert [x.tolist() for x in found] == [[0, 770], [0, 330], [0, 0], [0, 0]]
    assert found[0].dtype == np.int32


def test_called_graphs_may_bring_their_own_gradients():
    def function(x, seed):
        inner = graph_of(ops.sin, x)
        first, second = (graph_of(lambda t: ops.call(inner, t * t), x) for _ in range(2))
        infos = autodiff(first, return_all_grad_graphs=True)
        assert set(infos) == {first, inner}
        with infos[inner].graph as graph, popxl.in_sequence():
            ops.add_(graph.outputs[0], 1)
        info = autodiff(second, called_graphs_grad_info={inner: infos[inner]})
        assert info.graph.called_graphs == (infos[inner].graph,)
        return ops.call(
            info.graph, seed, inputs_dict=info.inputs_dict(ops.call_with_info(second, x))
        )

    assert_close(evaluate(function, X, SEED), [(np.cos(X * X) * SEED + 1) * 2 * X])


def test_a_gradient_graph_has_a_gradient():
    def slope(x):
        return gradients_of(lambda t: ops.sin(t) * t)(x, popxl.constant(np.ones_like(X)), count=1)

    (found,) = evaluate(functools.partial(gradients_of(slope), count=1), X, SEED)
    assert_close(found, (2 * np.cos(X) - X * np.sin(X)) * SEED)


def test_gradients_are_printed(capfd):
    backward = gradients_of(lambda t: ops.print_tensor(t, "t", False, True) * 3)
    evaluate(lambda x: [backward(x, x, count=1), x][1], np.float32([2]))
    assert capfd.readouterr().err == "t_gradient: [6.]\n"


def test_writes_have_no_gradient(ir):
    t = popxl.constant(X)
    inner = graph_of(lambda x: ops.relu_(x * 2), t)
    for graph in (inner, graph_of(lambda x: ops.call(inner, x), t)):
        with pytest.raises(popart_exception, match="writes in place"):
            autodiff(graph)
    with pytest.raises(ValueError, match="must be in graph"):
        autodiff(graph_of(ops.relu, t), grads_required=[t])


def test_gradients_may_be_provided_for_some_outputs():
    def function(x, seed):
        graph = graph_of(lambda t: (t * 2, t * 3, ops.init(**t.spec, init_type="undef")), x)
        info = autodiff(graph, grads_provided=graph.outputs[1:])
        assert info.expected_inputs[0] == ExpectedConnection(
            connection_type=ExpectedConnectionType.FwdGrad, fwd_tensor=graph.outputs[1]
        )
        return ops.call(info.graph, seed, x)[0]

    assert_close(evaluate(function, X, SEED), 3 * SEED)


def test_the_outputs_that_it_appends_change_no_loop_or_branch():
    def program(x, y, condition):
        wavy, plain = graph_of(lambda a, b: ops.sin(a * b), x, y), graph_of(ops.negate, x)
        autodiff(wavy)
        assert len(wavy.outputs) == 2
        return [*ops.repeat(wavy, 2, x, y), *ops.conditional(condition, wavy, plain, [x, y], [x])]

    once = np.sin(X * SEED)
    assert_close(evaluate(program, X, SEED, True), [np.sin(once * SEED), once])


def test_a_tensor_that_is_passed_twice_gets_both_gradients():
    def program(x, seed):
        graph = graph_of(lambda a, b: a * b * b, x, x)
        info, site = autodiff(graph), ops.call_with_info(graph, x, x)
        back = ops.call_with_info(info.graph, seed, inputs_dict=info.inputs_dict(site))
        return info.fwd_parent_ins_to_grad_parent_outs(fwd_call_info=site, grad_call_info=back)[x]

    assert_close(evaluate(program, X, SEED), 3 * X * X * SEED)


def test_a_call_that_leads_to_no_gradient_is_forgotten(ir):
    x, w = popxl.constant(X), popxl.constant(W)
    inner = graph_of(layer, x, w)
    graph = graph_of(lambda a, b: a + ops.call(inner, ops.detach(a), ops.detach(b))[0], x, w)
    assert graph.called_graphs == (inner,) and autodiff(graph).graph.called_graphs == ()

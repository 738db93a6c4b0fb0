"""Direct view chains, in one graph and inside a called one."""

import numpy as np
import pytest

import benday
from benday import ops
from every_option import EVERY_OPTION, option_id


def two_paths():
    builder = benday.Builder(opset=9)
    op, x = builder.op, builder.input("x", "float32", [2, 5, 3, 4])
    shape = builder.constant([10, 12], "int64")
    builder.output(op.Identity(op.Transpose(op.Reshape(op.Identity(x), shape))), "t0")
    builder.output(op.Transpose(op.Identity(op.Reshape(op.Sqrt(x), shape))), "t1")
    return builder.model


def called_views():
    ir = benday.Ir()
    body = ir.create_graph("body")
    x = body.input("x", "float32", (2, 4))
    row = ops.reshape(ops.transpose(x), (1, 8))
    ops.reshape(x, (8,))
    body.outputs = [ops.identity(ops.transpose(row)), ops.cos(ops.transpose(row))]
    ir.main.outputs = ops.call(body, ir.main.input("x", "float32", (2, 4)))
    return ir


def types(chain):
    return [op.type for op in chain]


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_values(options):
    x = np.arange(120, dtype=np.float32).reshape(2, 5, 3, 4)
    fed = x.copy()
    t0, t1 = benday.InferenceSession(two_paths(), options=options).run(None, {"x": fed})
    np.testing.assert_array_equal(t0, x.reshape(10, 12).T)
    np.testing.assert_array_equal(t1, np.sqrt(t0))
    np.testing.assert_array_equal(fed, x)

    x = x[0, :2, 0]
    column, cosine = benday.InferenceSession(called_views(), options=options).run(None, {"x": x})
    np.testing.assert_array_equal(column, x.T.reshape(8, 1))
    np.testing.assert_allclose(cosine, np.cos(column), atol=1e-6)


def trainer(options):
    """Minimizes 0.1 x the mean of |t0 + t1|, though there is no weight."""
    builder = benday.Builder(two_paths())
    op = builder.op
    builder.output(op.Mul(op.ReduceMean(op.Abs(op.Add("t0", "t1")), keepdims=0), 0.1), "loss")
    return benday.TrainingSession(builder.model, "loss", benday.SGD(0.01), options=options)


@pytest.mark.parametrize("options", EVERY_OPTION, ids=option_id)
def test_values_in_training(options):
    x = np.arange(120, dtype=np.float32).reshape(2, 5, 3, 4)
    fed = x.copy()
    t0, t1, loss = trainer(options).step({"x": fed}, ["t0", "t1", "loss"])
    np.testing.assert_array_equal(t0, x.reshape(10, 12).T)
    np.testing.assert_array_equal(t1, np.sqrt(t0))
    np.testing.assert_allclose(loss, 0.1 * np.mean(x + np.sqrt(x)), 1e-6)
    np.testing.assert_array_equal(fed, x)


@pytest.mark.parametrize("training", [False, True])
def test_chains_in_one_graph(training):
    options = benday.Options(rewrites=["remove_identity"])
    session = (
        trainer(options) if training else benday.InferenceSession(two_paths(), options=options)
    )
    main = session.compile({}, ["t0", "t1"]).ir.main
    chain = main.direct_view_chain(main["x"], main["t0"])
    assert types(chain) == ["ReshapeInplace", "TransposeInplace", "IdentityInplace"]
    assert main.direct_view_chain(main["x"], main["t1"]) is None
    assert [op.type for op in main.ops if "Sqrt" in op.type] == ["Sqrt"]


def test_chains_inside_a_called_graph():
    ir = benday.InferenceSession(called_views(), options=benday.Options(rewrites=[])).compile({}).ir
    main, body = ir.graph_schedule()
    assert [main.direct_view_chain(main["x"], output) for output in main.outputs] == [None, None]
    assert types(body.direct_view_chain(body["x"], body.outputs[0])) == [
        "TransposeInplace",
        "ReshapeInplace",
        "TransposeInplace",
        "IdentityInplace",
    ]
    assert body.direct_view_chain(body["x"], body.outputs[1]) is None
    with pytest.raises(benday.Error, match="not a tensor of this graph"):
        body.direct_view_chain(main["x"], body.outputs[0])

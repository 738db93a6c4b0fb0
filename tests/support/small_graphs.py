"""Called graphs and loops from functions."""

from benday import ops


def graph(name, like, function):
    """A graph with inputs like those tensors, and the outputs that `function` gives for them."""
    with like[0].graph.ir.create_graph(name) as body:
        body.outputs = function(*(body.input(None, x.dtype, x.shape) for x in like))
    return body


def repeat(function, carried, trips=None, **more):
    """`function(trip, going, *carried)` gives (going, *carried, *stacked)."""
    constant = carried[0].graph.constant
    body = graph("body", [constant(0, "int64"), constant(True), *carried], function)
    return ops.loop(body, carried, trips, **more)

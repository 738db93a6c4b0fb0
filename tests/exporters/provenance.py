"""Which constants of a file come from the source model's parameters, found without Benday."""

import numpy as np
import onnx
from onnx import numpy_helper


def constants(path):
    """The values of a file's initializers and Constant nodes, by name."""
    graph = onnx.load(path).graph
    found = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            found[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
    return found


def table_copies(path):
    """The names of the constants that are transposes of an embedding table."""
    stored, nodes = constants(path), onnx.load(path).graph.node
    tables = [stored[x.input[0]] for x in nodes if x.op_type == "Gather" and x.input[0] in stored]
    return {
        name
        for name, value in stored.items()
        if any(value is not table and np.array_equal(value, table.T) for table in tables)
    }


def derived(export):
    """The constants that change with the parameters: their values in the file and in its twin.

    A transposed copy of a table is left out, since it is the same weight.
    """
    first, second = constants(export.path()), constants(export.path(twin=True))
    assert first.keys() == second.keys()
    copies = table_copies(export.path())
    return {
        name: (value, second[name])
        for name, value in first.items()
        if value.tobytes() != second[name].tobytes() and name not in copies
    }

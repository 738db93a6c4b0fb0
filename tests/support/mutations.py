"""Valid models with feeds, and seeded ways of damaging them."""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper, parser

import operator_cases
import specialist_cases

WHOLE = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, -7, 33, 1000, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
WHOLE += [-(2**63)]
REAL = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, -1e30, np.nan, np.inf, -np.inf]
WORDS = [b"", b"\xff\xfe", b"SAME_UPPER", b"VALID", b"linear", b"reflect", b"add", b"none", b"ij,j"]
TYPES = ["float32", "float64", "float16", "int64", "int32", "int8", "uint8", "uint64", "bool"]

GRAPHS = [
    """g (float[N, 3] x, int64 n) => (float[3] y, float[?, 3] z) <float[3] start = {1, 2, 3}> {
        y, z = Loop <body = b (int64 i, bool go, float[3] h) => (bool on, float[3] o, float[3] s) {
            on = Identity(go)  row = Gather <axis = 0> (x, i)  o = Add(h, row)  s = Tanh(o)
        }> (n, "", start)
    }""",
    """g (float[N, 3] x, bool c) => (float[?, ?] y) <int64[2] shape = {3, -1}> {
        y = If <
            then_branch = t () => (float[?, ?] a) { a = Reshape(x, shape) },
            else_branch = e () => (float[?, ?] b) { b = Transpose <perm = [1, 0]> (x) }> (c)
    }""",
    """g (float[N, 3] x) => (float[3] y, float[3, N] z) <float[3] start = {1, 2, 3}> {
        y, z = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[3] h, float[3] r) => (float[3] o, float[3] s) {
                o = Mul(h, r)  s = Neg(o)
            }> (start, x)
    }""",
    """g (float[N, 3] x, int64 n) => (float[?, ?] y, float[?, ?] z) {
        parts = SplitToSequence <axis = 1> (x)  more = SequenceInsert(parts, x, n)
        y = ConcatFromSequence <axis = 1> (more)  z = SequenceAt(more, n)
    }""",
    """g (float[N, 3] x, int64 n) => (float[?] y, int64[?] z)
        <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}> {
        found = NonZero(x)  places = Transpose(found)  y = GatherND(x, places)
        sizes = Shape(x)  rows = Gather(sizes, zero)  end = Add(rows, n)  z = Range(zero, end, one)
    }""",
    """g (float[N, 3] x) => (float[N, 3] y) {
        t = local.Leaky <slope = 0.5> (x)  y = local.Leaky(t)
    }
    <domain: "local", opset_import: ["" : 18]>
    Leaky <slope: float = 0.1> (a) => (b) {
        c = LeakyRelu <alpha: float = @slope> (a)  b = Add(a, c)
    }""",
    """g (float[N, 3] x, int64 n) => (float[?, ?] y)
        <float[3, 2] w = {1, 2, 3, 4, 5, 6}, int64[4] pads = {1, 0, 2, 1}, int64[1] a = {1},
         int64[1] b = {4}, int64[2] repeats = {2, 1}> {
        p = MatMul(x, w)  q = Pad(p, pads)  r = Slice(q, a, b)  s = Softmax <axis = 0> (r)
        t = Tile(s, repeats)  u = Gather <axis = 1> (t, n)  v = Unsqueeze(u, a)  y = Sub(t, v)
    }""",
]


def valid_models():
    """Functions that each make a model and its feeds."""

    def parsed(text):
        model = parser.parse_model('<ir_version: 10, opset_import: ["": 18, "local": 1]>' + text)
        given = {"x": np.arange(12, dtype="float32").reshape(4, 3), "n": np.array(2), "c": True}
        return model, {each.name: np.array(given[each.name]) for each in model.graph.input}

    sizes = {"N": 2, "H": 7, "W": 9}
    cases = operator_cases.CASES + specialist_cases.CASES
    makers = [lambda case=case: (case.model(), case.feeds(sizes)) for case in cases]
    return makers + [lambda text=text: parsed(text) for text in GRAPHS] * 8


def standard_models():
    """The same from the ONNX standard's cases, which take seconds to load."""
    from node_cases import feeds_of, node_cases

    def made(case):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        return model, feeds_of(case, case.data_sets[0][0])

    return [
        lambda c=case: made(c) for case in node_cases().values() if len(case.model.graph.node) < 9
    ]


def mutated(chance, model, feeds):
    """The damaged model's bytes. Its feeds are changed in place."""
    for _ in range(chance.choice([1, 1, 2, 3])):
        graphs = [model.graph]
        for graph in graphs:
            graphs += [
                each.g for node in graph.node for each in node.attribute if each.HasField("g")
            ]
        (mutation,) = chance.choices(list(MUTATIONS), MUTATIONS.values())
        if (graph := chance.choice(graphs)).node:
            mutation(chance, model, graph, feeds)
    data = bytearray(model.SerializeToString())
    for _ in range(chance.randint(1, 3) if chance.random() < 0.06 else 0):
        data[chance.randrange(min(len(data), 400))] = chance.randrange(256)
    return bytes(data)


def _changed_list(chance, values, pool):
    values, roll = list(values), chance.random()
    if not values or roll < 0.15:
        return [*values, chance.choice(pool)]
    position = chance.randrange(len(values))
    values[position : position + 1] = [] if roll < 0.3 else [chance.choice(pool)]
    return values


def _changed_array(chance, array):
    roll = chance.random()
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        if roll < 0.12:
            return array.astype(chance.choice(TYPES))
        if roll < 0.5 or not array.size:
            return np.resize(array, _changed_list(chance, array.shape, [0, 1, 1, 2, 3, 5]))
        array = array.copy()
        value = chance.choice(REAL if array.dtype.kind == "f" else WHOLE)
        array.flat[chance.randrange(array.size)] = np.array(value).astype(array.dtype)
        return array


def _attribute(chance, model, graph, feeds):
    node = chance.choice(graph.node)
    if not node.attribute or chance.random() < 0.3:
        known = onnx.defs.has(node.op_type) and onnx.defs.get_schema(node.op_type).attributes
        name = chance.choice(sorted(known or ["axis"]))
        node.attribute.add(name=name, type=int(known[name].type) if known else AttributeProto.INT)
        attribute = node.attribute[-1]
    else:
        attribute = chance.choice(node.attribute)
    if chance.random() < 0.08:
        attribute.type = chance.randrange(12)
    elif chance.random() < 0.08:
        node.attribute.remove(attribute)
    elif attribute.type == AttributeProto.INT:
        attribute.i = chance.choice(WHOLE)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = chance.choice(REAL)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = chance.choice([*WORDS, attribute.s[1:], attribute.s[:-1]])
    elif attribute.type == AttributeProto.TENSOR:
        _damage_tensor(chance, attribute.t)
    else:
        for field, pool in (("ints", WHOLE), ("floats", REAL), ("strings", WORDS)):
            if attribute.type == getattr(AttributeProto, field.upper()):
                getattr(attribute, field)[:] = _changed_list(
                    chance, getattr(attribute, field), pool
                )


def _damage_tensor(chance, tensor):
    roll = chance.random()
    if roll < 0.4:
        tensor.dims[:] = _changed_list(chance, tensor.dims, WHOLE)
    elif roll < 0.7:
        tensor.data_type = chance.randrange(30)
    elif roll < 0.9:
        tensor.raw_data = tensor.raw_data[: len(tensor.raw_data) // 2]
    else:
        tensor.data_location = TensorProto.EXTERNAL
    tensor.doc_string = "damaged"


def _initializer(chance, model, graph, feeds):
    whole = [tensor for tensor in graph.initializer if tensor.doc_string != "damaged"]
    if not whole:
        _feed(chance, model, graph, feeds)
    elif chance.random() < 0.2:
        _damage_tensor(chance, chance.choice(whole))
    else:
        tensor = chance.choice(whole)
        array = _changed_array(chance, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _feed(chance, model, graph, feeds):
    """Change an input and what is declared of it, and perhaps make it an initializer."""
    plain = [x for x in model.graph.input if isinstance(feeds.get(x.name), np.ndarray)]
    if plain:
        declared = chance.choice(plain)
        array = feeds[declared.name] = _changed_array(chance, feeds[declared.name])
        tensor = numpy_helper.from_array(array, declared.name)
        if chance.random() < 0.3:
            model.graph.initializer.append(tensor)
            model.graph.input.remove(declared)
            del feeds[tensor.name]
        elif chance.random() < 0.9:
            shape = array.shape if chance.random() < 0.5 else [None] * array.ndim
            declared.CopyFrom(helper.make_tensor_value_info(tensor.name, tensor.data_type, shape))


def _declaration(chance, model, graph, feeds):
    declared = chance.choice([*graph.input, *graph.output, onnx.ValueInfoProto()]).type.tensor_type
    if chance.random() < 0.3:
        declared.elem_type = chance.randrange(30)
    elif declared.shape.dim and chance.random() < 0.7:
        chance.choice(declared.shape.dim).dim_value = chance.choice(WHOLE)
    else:
        declared.ClearField("shape")


def _wiring(chance, model, graph, feeds):
    node = chance.choice(graph.node)
    names = ["", "nowhere", *(name for each in graph.node for name in (*each.input, *each.output))]
    ends = chance.choice([node.input, node.input, node.output])
    ends[:] = _changed_list(chance, ends, names)
    if graph is not model.graph and chance.random() < 0.3:
        del chance.choice([graph.input, graph.output])[-1:]


def _operator(chance, model, graph, feeds):
    if chance.random() < 0.5:
        chance.choice(model.opset_import).version = chance.randint(0, 27)
    else:
        known = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
        chance.choice(graph.node).op_type = chance.choice(known)


MUTATIONS = {_attribute: 6, _initializer: 4, _feed: 5, _declaration: 1, _wiring: 2, _operator: 2}

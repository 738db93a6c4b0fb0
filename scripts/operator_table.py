"""Writes the tables of docs/operators.md.

Run it as `PYTHONPATH=tests/support python scripts/operator_table.py`.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import benday
import benday.onnx_io.lowerings
from against_runtime import one_node
from benday.ir.types import is_float
from benday.onnx_io.importer import by_positions
from benday.onnx_io.importer.registry import HOST_OPS, LOWERINGS, ML, PROBED, TEXT_OPS
from differences import project
from node_cases import feeds_of, node_cases
from operator_cases import CASES
from reference import interpret

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- Written by scripts/operator_table.py from here on. -->\n"
OLDEST_OPSET = 6
CONTROL_FLOW = {
    **dict.fromkeys(("If", "Loop", "Scan"), "native or host"),
    "SequenceMap": "host",
}

# No node case takes a float tensor through these operators alone and gives one back.
CHAIN = """
<ir_version: 10, opset_import: ["": 18]>
chain (float[2, 3] x, bool c, int64 trips) => (float[] y) {
    zero = Constant <value = int64 {0}> ()
    a = If (c) <then_branch = t () => (float[] p) { p = Sin(x) },
                else_branch = e () => (float[] q) { q = Cos(x) }>
    b = Loop (trips, c, a) <body = l (int64 i, bool go, float[] v) => (bool on, float[] w) {
        on = Identity(go)
        w = Sin(v)
    }>
    rows = SplitToSequence(b)
    row = SequenceAt(rows, zero)
    one = SequenceConstruct(x)
    two = SequenceInsert(one, row)
    last = SequenceErase(two, zero)
    y = ConcatFromSequence <axis = 0> (last)
}
"""
# Codes carry a gradient only from the float tensor that they were made of.
QUANTIZED = """
<ir_version: 10, opset_import: ["": 18]>
chain (float[1, 1, 2, 2] x) => (float[] y) {{
    q, step, zero = DynamicQuantizeLinear(x)
    wide = Constant <value = float {{50}}> ()
    codes = {}({})
    y = Cast <to = 1> (codes)
}}
"""
OPERANDS_OF_CODES = {
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), "q, q"),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), "q, step, zero, q, step, zero, wide, zero"),
}
# No node case has these. Each has its number of outputs and its attributes.
CLASSICAL = {
    "FeatureVectorizer": (1, {"inputdimensions": [2]}),
    "Imputer": (1, {"imputed_value_floats": [1.0]}),
    "LinearClassifier": (2, {"coefficients": [1.0, 2.0], "classlabels_ints": [0, 1]}),
    "LinearRegressor": (1, {"coefficients": [1.0, 2.0]}),
    "Normalizer": (1, {}),
    "SVMClassifier": (2, {"coefficients": [1.0] * 4, "rho": [0.0], "classlabels_ints": [0, 1]}),
    "SVMRegressor": (1, {"coefficients": [1.0, 2.0], "rho": [0.0]}),
    "Scaler": (1, {"offset": [1.0], "scale": [2.0]}),
}


def examples():
    """For each operator, models whose result comes through it, with their feeds."""
    found = defaultdict(list)
    for case in CASES:
        found["", case.operator].append((case.model(), case.feeds({"N": 2, "H": 6, "W": 7})))
    for case in node_cases().values():
        node, *others = case.model.graph.node
        if not others:
            found[node.domain, node.op_type].append(
                (case.model, feeds_of(case, case.data_sets[0][0]))
            )
    chain = onnx.parser.parse_model(CHAIN)
    feeds = {"x": np.ones((2, 3), np.float32), "c": np.array(True), "trips": np.array(2)}
    for node in chain.graph.node[1:]:
        found["", node.op_type].append((chain, feeds))
    feeds = {"x": np.arange(4, dtype=np.float32).reshape(1, 1, 2, 2)}
    for operator, operands in OPERANDS_OF_CODES.items():
        chain = onnx.parser.parse_model(QUANTIZED.format(operator, operands))
        for name in (operator, "DynamicQuantizeLinear"):
            found["", name].append((chain, feeds))
    for operator, (outputs, attributes) in CLASSICAL.items():
        x = np.linspace(0.1, 0.9, 4, dtype=np.float32).reshape(2, 2)
        found[ML, operator].append(one_node(operator, x, outputs=outputs, domain=ML, **attributes))
    return found


def has_gradient(model, feeds):
    """Whether some input gets a gradient that is not zero, while the others are constants."""
    if not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return False
    for name in (name for name, value in feeds.items() if is_float(value.dtype)):
        held = onnx.ModelProto.FromString(model.SerializeToString())
        held.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in feeds.items())
        try:
            ir = benday.load(held, examples={name: feeds[name]})
            loss = project(
                [y for y in ir.main.outputs if is_float(y.dtype)], np.random.default_rng(0)
            )
            (gradient,) = interpret(ir, feeds, outputs=benday.grad(loss, [ir.main[name]]))
        except benday.Error:
            continue
        if np.nan_to_num(gradient.astype(np.float64)).any():
            return True
    return False


def has_gradient_with_a_probe(model, feeds):
    """Only a session runs probes. The gradient is the first output's, for the first input."""
    x, y = model.graph.input[0].name, model.graph.output[0].name
    try:
        return benday.TrainingSession(model, y).gradients(feeds, [x])[x].any()
    except benday.Error:
        return False


def how_it_runs(kind, schema):
    if kind[1] in CONTROL_FLOW:
        return CONTROL_FLOW[kind[1]]
    if kind == (ML, "ZipMap"):
        return "host"
    if kind[0] == ML and kind in LOWERINGS and kind in TEXT_OPS:
        return "native or host"
    if kind in LOWERINGS:
        return "native or host" if kind in HOST_OPS and kind[1] != "Identity" else "native"
    if kind in HOST_OPS or kind in TEXT_OPS:
        return "host"
    return "function body" if schema.has_function or schema.has_context_dependent_function else None


def tables():
    history, samples = defaultdict(list), examples()
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        history[schema.domain, schema.name].append(schema)
    rows, refused = [], []
    for kind, schemas in sorted(history.items()):
        domain = kind[0]
        name, how = ".".join(filter(None, kind)), how_it_runs(kind, schemas[-1])
        if how is None:
            refused.append(name)
            continue
        versions = [schema.since_version for schema in schemas]
        oldest = max([n for n in versions if n <= OLDEST_OPSET and not domain], default=0)
        listed = ", ".join(str(n) for n in versions if n >= oldest)
        measure = has_gradient_with_a_probe if kind in PROBED else has_gradient
        flows = any(measure(*sample) for sample in samples[kind])
        rows.append(f"| {name} | {listed} | {how} | {'yes' if flows else 'no'} |")
    others = defaultdict(list)
    on_text = [kind for kind in TEXT_OPS if kind[0] != by_positions.DOMAIN]
    for kind in sorted({*LOWERINGS, *HOST_OPS, *on_text} - history.keys()):
        others[kind[0] or "ai.onnx", how_it_runs(kind, None)].append(kind[1])
    refusals = ["\n## Refused operators\n", ", ".join(refused) + "."] if refused else []
    return "\n".join(
        [
            "\n## Standard operators\n",
            "| Operator | Versions | Runs as | Gradient |",
            "|---|---|---|---|",
            *rows,
            "\n## Operators that ONNX Runtime adds\n",
            "| Domain | Runs as | Operators |",
            "|---|---|---|",
            *(f"| {' | '.join(group)} | {', '.join(names)} |" for group, names in others.items()),
            *refusals,
            "",
        ]
    )


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page())

"""`benday check`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.tools import terminal
from benday.tools.comparing import SEED, Finding, compare_with_plain, read_graph
from benday.tools.feeds import Array, describe, make_feeds
from benday.tools.host_work import HostWork, host_work
from benday.tools.parameters import Device, Inputs, Json, ModelPath, Shapes, Threads


@dataclasses.dataclass
class _Verdict:
    inputs: list[Any]
    outputs: list[Any]
    unsupported: list[dict[str, str]] = dataclasses.field(default_factory=list)
    tried_with: str | None = None
    not_tried: str | None = None
    """Why the model was not compiled, though all its operators are supported."""
    trainable: bool | None = None
    why_untrainable: str | None = None
    has_weights: bool | None = None
    findings: list[Finding] | None = None
    on_host: list[HostWork] | None = None
    """For a GPU: what it leaves to the CPU."""

    @property
    def ok(self) -> bool:
        return not self.unsupported and not any(x.is_fault for x in self.findings or ())


def check(
    model: ModelPath,
    run: Annotated[
        bool, typer.Option("--run", help="Compare the optimized program with the plain one.")
    ] = False,
    shapes: Shapes = None,
    inputs: Inputs = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """List a model's inputs and outputs, and all that keeps it from running or training."""
    with terminal.working("Checking"):
        verdict = _judge(model, run, shapes, inputs, threads, device)
    if as_json:
        terminal.print_json({"ok": verdict.ok, **dataclasses.asdict(verdict)})
    else:
        _print(verdict)
    raise typer.Exit(0 if verdict.ok else 1)


def _judge(
    model: Path, run: bool, shapes: Shapes, inputs: Inputs, threads: int | None, device: str
) -> _Verdict:
    try:
        session = benday.InferenceSession(model, threads=threads, device=device, seed=SEED)
    except benday.UnsupportedError as error:
        if not error.nodes:
            raise
        unsupported = [dict(zip(("node", "operator", "reason"), each)) for each in error.nodes]
        return _Verdict(*_declared(model), unsupported)

    verdict = _Verdict(session.get_inputs(), session.get_outputs())
    try:
        feeds = make_feeds(verdict.inputs, inputs, shapes)
        if run:
            verdict.findings = compare_with_plain(model, session, feeds)
        else:
            session.compile({name: array.shape for name, array in feeds.items()})
        if device != "cpu":
            verdict.on_host = host_work(model, feeds, threads)
    except benday.InputError as error:
        # Guessed inputs that do not suit a model say nothing against it.
        if run or shapes or inputs or not verdict.inputs:
            raise
        verdict.not_tried = error.message
        return verdict
    verdict.tried_with = describe(feeds)
    verdict.why_untrainable = _gradient_problem(model, feeds)
    verdict.trainable = verdict.why_untrainable is None
    verdict.has_weights = _has_weights(model, verdict.outputs) if verdict.trainable else None
    return verdict


@dataclasses.dataclass
class _Value:
    name: str
    shape: list[int | str | None]
    type: str


def _declared(model: Path) -> tuple[list[_Value], list[_Value]]:
    """The inputs and outputs of a model that no session opens."""
    import onnx

    def read(value: onnx.ValueInfoProto) -> _Value:
        tensor = value.type.tensor_type
        shape = [
            axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None
            for axis in tensor.shape.dim
        ]
        kind = (value.type.WhichOneof("value") or "undefined").removesuffix("_type")
        element = f"({elements.get(tensor.elem_type)})" if tensor.elem_type else ""
        return _Value(value.name, shape, kind + element)

    elements = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    graph = read_graph(model)
    weights = {weight.name for weight in graph.initializer}
    return [read(x) for x in graph.input if x.name not in weights], [*map(read, graph.output)]


def _gradient_problem(model: Path, feeds: Mapping[str, Array]) -> str | None:
    """What keeps the outputs from being differentiated by the weights and the inputs."""

    def floats(tensors: Any) -> list[benday.Tensor]:
        return [tensor for tensor in tensors if "float" in tensor.dtype.name]

    try:
        main = benday.load(model, training=True, examples=feeds).main
        sums = [benday.ops.reduce_sum(benday.ops.cast(x, "float32")) for x in floats(main.outputs)]
        if not sums:
            return "no output is a float tensor"
        weights = [weight for weight in floats(main.variables.values()) if weight.rank]
        benday.grad(sum(sums[1:], sums[0]), [*weights, *floats(main.inputs)])
    except benday.Error as error:
        return error.message
    return None


def _has_weights(model: Path, outputs: list[Any]) -> bool:
    floats = [x.name for x in outputs if "float" in x.type or "double" in x.type]
    return any(benday.TrainingSession(model, name).weights() for name in floats)


def _print(verdict: _Verdict) -> None:
    for title, values in [("Inputs", verdict.inputs), ("Outputs", verdict.outputs)]:
        terminal.say(title)
        terminal.print_table((x.name, x.type, terminal.shape_text(x.shape)) for x in values)
    if verdict.unsupported:
        terminal.say("Unsupported nodes")
        terminal.print_table(list(each.values()) for each in verdict.unsupported)
        return
    terminal.say("All operators are supported")
    if verdict.not_tried:
        terminal.say(f"Not compiled, for lack of a --shape or --input: {verdict.not_tried}")
        return
    terminal.say(f"Compiles for {verdict.tried_with}")
    if verdict.on_host:
        terminal.say("On the host")
        terminal.print_table((x.name, x.operator, x.reason) for x in verdict.on_host)
    elif verdict.on_host is not None:
        terminal.say("Nothing runs on the host")
    if verdict.trainable:
        terminal.say(
            "Has all gradients" + ("" if verdict.has_weights else ", but no weight to train")
        )
    else:
        terminal.say(f"Cannot train: {verdict.why_untrainable}")
    for finding in verdict.findings or ():
        terminal.say(f"{'Problem' if finding.is_fault else 'Note'}: {finding}")
    compared = verdict.findings is not None and not any(x.from_rounding for x in verdict.findings)
    if compared and verdict.ok:
        terminal.say("The optimized program agrees with the plain one")

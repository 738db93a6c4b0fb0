"""The options of `benday report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.destinations import check_destination
from benday.files import replaced
from benday.tools import optimizing, terminal
from benday.tools.data.tasks import LOSSES
from benday.tools.models import CONFIGURATIONS, Model, model_file
from benday.tools.optimizing import OptimizerName, given
from benday.tools.parameters import Inputs, Json, Shapes, Threads, input_paths
from benday.tools.report import subjects
from benday.tools.report.facts import facts_of
from benday.tools.report.rendering import render
from benday.tools.train import BatchNorm, Precision

_USUAL_CONTEXT = 128


def _training(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="A training step", **settings)


def report(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.", show_default=False),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")
    ] = Path("report.html"),
    shapes: Shapes = None,
    inputs: Inputs = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help=f"A language model's token after N others. For a folder: {_USUAL_CONTEXT}.",
        ),
    ] = None,
    loss: Annotated[
        str | None, _training(f"{', '.join(LOSSES)}, or the name of a tensor.", metavar="NAME")
    ] = None,
    prediction: Annotated[
        str | None, _training("Default: logits, or the only output.", metavar="TENSOR")
    ] = None,
    optimizer: Annotated[
        OptimizerName | None,
        _training(
            f"{', '.join(OptimizerName)}. Default: adamw.", case_sensitive=False, metavar="NAME"
        ),
    ] = None,
    momentum: Annotated[float | None, _training("For sgd and rmsprop.")] = None,
    trainable: Annotated[
        list[str] | None, _training("Train only these. May be repeated.", metavar="GLOB")
    ] = None,
    frozen: Annotated[
        list[str] | None, _training("Do not train these. May be repeated.", metavar="GLOB")
    ] = None,
    lora: Annotated[
        list[str] | None,
        _training("Train adapters on these products. May be repeated.", metavar="GLOB"),
    ] = None,
    lora_rank: Annotated[int | None, _training("Default: 8.", min=1, metavar="N")] = None,
    clip_norm: Annotated[float | None, _training("The largest gradient norm.")] = None,
    batch_norm: Annotated[
        BatchNorm | None, _training("Whether statistics follow the batches. Default: frozen.")
    ] = None,
    memory_limit: Annotated[
        int | None, _training("Recompute to fit the arena in this.", min=1, metavar="MiB")
    ] = None,
    precision: Annotated[
        Precision, typer.Option(help="What products may round their operands to.")
    ] = Precision.float32,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Write a web page on where a model's time and memory go, and what became of its nodes."""
    file = model_file(model)
    check_destination(output, *input_paths(inputs), model=file)
    settings = given(
        trainable=trainable or None,
        frozen=frozen or None,
        adapters=optimizing.adapters(lora or None, lora_rank, None, {}),
        clip_norm=clip_norm,
        batch_norm=batch_norm and batch_norm.value,
        memory_limit=memory_limit and memory_limit << 20,
    )
    numbers = given(momentum=momentum)
    trains = bool(settings or numbers or loss or prediction or optimizer)
    if context and (trains or shapes or inputs):
        raise benday.InputError(
            "--context asks for a generated token, which has no loss and makes its own inputs",
            hint="leave out --context, or else --shape, --input and the options for training",
        )
    how = {"threads": threads, "options": benday.Options(precision=precision.value)}
    with terminal.working("Compiling"):
        if trains:
            rule = optimizing.optimizer_class(optimizer, {}, numbers)(**numbers)
            start = Model(file, prediction)
            subject = subjects.step(start, loss, inputs, shapes, optimizer=rule, **settings, **how)
        elif context or (not (shapes or inputs) and _generates(model, file)):
            subject = subjects.token(model, context or _USUAL_CONTEXT, **how)
        else:
            subject = subjects.run(file, inputs, shapes, **how)
    facts = {"model": model.resolve().name if model.is_dir() else model.name, **facts_of(subject)}
    with replaced(output) as page:
        page.write(render(facts).encode())
    if as_json:
        terminal.print_json({"file": str(output), **facts})
    else:
        terminal.say(f"Saved {output}")


def _generates(folder: Path, file: Path) -> bool:
    if not any((folder / name).exists() for name in CONFIGURATIONS):
        return False
    model = Model(file, None)
    return model.predicts_tokens and any(name.startswith("present") for name in model.outputs)

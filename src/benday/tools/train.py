"""`benday train`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.destinations import check_destination
from benday.files import sibling
from benday.tools import terminal
from benday.tools.checkpointing import Checkpoints, protect_unfinished
from benday.tools.feeds import Array, read_arrays, with_small_types
from benday.tools.job import join_job
from benday.tools.parameters import Json, ModelPath, Threads

_LOSSES = {
    "cross-entropy": "CrossEntropy",
    "binary-cross-entropy": "BinaryCrossEntropy",
    "mse": "MeanSquaredError",
    "l1": "L1",
}

OptimizerName = enum.StrEnum(
    "OptimizerName", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Lamb"]
)


class BatchNorm(enum.StrEnum):
    FROZEN = "frozen"
    LIVE = "live"


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def train(
    model: ModelPath,
    data: Annotated[
        Path, _option("Task", "A row for each example, by input name.", metavar="DATA.npz")
    ],
    loss: Annotated[
        str, _option("Task", f"{', '.join(_LOSSES)}, or the name of a tensor.", metavar="NAME")
    ],
    output: Annotated[
        Path, _option("Task", "The trained model.", "--output", "-o", metavar="TUNED.onnx")
    ],
    prediction: Annotated[
        str | None, _option("Task", "Default: the only output.", metavar="TENSOR")
    ] = None,
    target: Annotated[
        str | None, _option("Task", "Default: the only array that is no input.", metavar="ARRAY")
    ] = None,
    validation: Annotated[
        str | None, _option("Task", "A .npz file, or the share to hold out.", metavar="FILE|0.1")
    ] = None,
    trainable: Annotated[
        list[str] | None, _option("Task", "Train only these. May be repeated.", metavar="GLOB")
    ] = None,
    epochs: Annotated[
        int | None, _option("Steps", "Passes over the data. Default: 1.", min=1, metavar="N")
    ] = None,
    batch_size: Annotated[
        int | None, _option("Steps", "Default: the model's own, or 32.", min=1, metavar="N")
    ] = None,
    optimizer: Annotated[
        OptimizerName | None,
        _option(
            "Steps",
            f"{', '.join(OptimizerName)}. Default: adamw.",
            case_sensitive=False,
            metavar="NAME",
        ),
    ] = None,
    lr: Annotated[float | None, _option("Steps", "The learning rate.")] = None,
    weight_decay: Annotated[float | None, _option("Steps", "The optimizer's.")] = None,
    momentum: Annotated[float | None, _option("Steps", "For sgd and rmsprop.")] = None,
    accumulate: Annotated[
        int | None, _option("Steps", "Steps for each update.", min=1, metavar="N")
    ] = None,
    clip_norm: Annotated[float | None, _option("Steps", "The largest gradient norm.")] = None,
    batch_norm: Annotated[
        BatchNorm | None,
        _option("Steps", "Whether statistics follow the batches. Default: frozen."),
    ] = None,
    memory_limit: Annotated[
        int | None, _option("Steps", "Recompute to fit the arena in this.", min=1, metavar="MiB")
    ] = None,
    seed: Annotated[
        int | None, _option("Steps", "For the split, shuffling and dropout.", min=0, metavar="N")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        _option("Checkpoints", "Default: TUNED.checkpoint.safetensors.", metavar="FILE"),
    ] = None,
    checkpoint_every: Annotated[
        float, _option("Checkpoints", "Time between two.", min=0, metavar="SECONDS")
    ] = 60,
    resume: Annotated[
        bool,
        _option("Checkpoints", "Go on with its run, whose options are the defaults.", "--resume"),
    ] = False,
    start_from: Annotated[
        Path | None,
        _option("Checkpoints", "Start a new run from this one's state.", metavar="FILE"),
    ] = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train a model on arrays from a NumPy file, and save it as ONNX."""
    world = join_job()
    leads = world is None or world.rank == 0
    checkpoint = checkpoint or sibling(output.parent / output.stem, ".checkpoint.safetensors")
    origin, share = checkpoint if resume else start_from, _share(validation)
    facts: dict[str, Any] = {}
    if leads:
        tables = [data, Path(validation)] if validation and share is None else [data]
        check_destination(
            output, *tables, *filter(None, [start_from]), model=model, saves_model=True
        )
        check_destination(checkpoint, output, *tables, model=model)
        if origin:
            facts = benday.checkpoint_facts(origin)
        if not (origin and checkpoint.exists() and checkpoint.samefile(origin)):
            protect_unfinished(checkpoint)
    facts = facts if world is None else world.bcast(facts)
    numbers = _given(lr=lr, weight_decay=weight_decay, momentum=momentum)
    settings = _given(accumulate=accumulate, clip_norm=clip_norm, seed=seed)

    with terminal.working("Loading"):
        interface = benday.InferenceSession(model, threads=1)
        inputs, outputs = interface.get_inputs(), interface.get_outputs()
        fed = {each.name for each in (*inputs, *interface.get_overridable_initializers())}
        del interface
        examples = _read_table(data, inputs, {*fed, target} if target else None)
        held_out = (
            _read_table(Path(validation), inputs, {*fed, *examples})
            if validation and share is None
            else share
        )
        session = benday.TrainingSession(
            model,
            loss=_loss(
                loss,
                [prediction] if prediction else [each.name for each in outputs],
                [target] if target else [name for name in examples if name not in fed],
            ),
            optimizer=_optimizer(optimizer, facts.get("optimizer"), numbers),
            trainable=trainable or facts.get("trainable"),
            batch_norm=batch_norm.value if batch_norm else facts.get("batch_norm", "frozen"),
            memory_limit=memory_limit and memory_limit << 20,
            replicas=world,
            threads=threads,
            **settings,
        )
        if origin:
            session.load_checkpoint(origin, **numbers, **settings)

    with Checkpoints(session, checkpoint, checkpoint_every, world, resume) as checkpoints:
        history = session.fit(
            examples,
            epochs=epochs,
            batch_size=batch_size,
            validation=held_out,
            resume=resume,
            on_step=checkpoints.after_step,
            progress=not as_json,
        )
        if not history:
            _require_unchanged(numbers | settings, facts)
        try:
            session.save(output)
        finally:
            # It says whether the model has been saved, and keeps the work if that has failed.
            session.save_checkpoint(checkpoint)

    if leads and as_json:
        files = {"file": str(output), "checkpoint": str(checkpoint)}
        terminal.print_json({**files, "steps": session.steps, "history": history})
    elif leads:
        # The work is done, whether or not anyone reads of it.
        with contextlib.suppress(benday.Error):
            terminal.say(f"Saved {output} after {session.steps} steps")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _require_unchanged(given: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    recorded = {**facts, **facts["settings"], "seed": given.get("seed")}
    for name, value in given.items():
        if recorded.get(name, value) != value:
            raise benday.InputError(
                f"the run has no step left, so {name} = {value} would change nothing",
                hint="raise --epochs",
            )


def _read_table(path: Path, inputs: list[Any], only: Collection[str] | None) -> dict[str, Array]:
    arrays = read_arrays(path, only)
    if not isinstance(arrays, dict):
        raise benday.InputError(
            f"{str(path)!r} holds one array without a name",
            hint="save the inputs and the target by name, as in numpy.savez(FILE, x=x, labels=y)",
        )
    return with_small_types(arrays, inputs)


def _share(validation: str | None) -> float | None:
    try:
        return float(validation or "")
    except ValueError:
        return None


def _loss(name: str, predictions: list[str], targets: list[str]) -> Any:
    def plain(spelling: str) -> str:
        return spelling.lower().replace("-", "").replace("_", "")

    spellings = {plain(each): kind for short, kind in _LOSSES.items() for each in (short, kind)}
    if plain(name) not in spellings:
        if targets:
            raise benday.InputError(
                f"the data's {targets} are no inputs, so {name!r} cannot be a loss in the model",
                hint=f"to compare with a target, use one of {', '.join(_LOSSES)}",
            )
        return name
    for role, names in [("prediction", predictions), ("target", targets)]:
        if len(names) != 1:
            raise benday.InputError(
                f"the loss needs one {role}, but the candidates are {names}",
                hint=f"name it with --{role}" if names else "add an array of targets to the data",
            )
    return getattr(benday, spellings[plain(name)])(*predictions, *targets)


def _optimizer(
    choice: OptimizerName | None, recorded: str | None, given: Mapping[str, float]
) -> Any:
    choice = choice or OptimizerName.__members__.get(recorded or "", OptimizerName.AdamW)
    kind = getattr(benday, choice.name)
    for name in given.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise benday.InputError(f"{choice.name} has no {name}", hint="choose another --optimizer")
    return kind(**given)

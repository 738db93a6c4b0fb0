"""`benday train`."""

from __future__ import annotations

import contextlib
import csv
import enum
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.tools import optimizing, terminal
from benday.tools.checkpointing import Checkpoints, protect_unfinished
from benday.tools.data.reading import Decimal, Reading
from benday.tools.data.tasks import LOSSES, Task, read_task
from benday.tools.editing import edit
from benday.tools.job import join_job
from benday.tools.models import CLASSES, Model, model_file
from benday.tools.optimizing import Facts, Length, OptimizerName, Rate, ScheduleName, given
from benday.tools.outputs import Outputs
from benday.tools.parameters import Device, Json, Threads
from benday.tools.plot.picture import Picture

_USUAL_BATCH = 32

BatchNorm = enum.StrEnum("BatchNorm", ["frozen", "live"])
Precision = enum.StrEnum("Precision", ["float32", "tf32", "bfloat16"])
AccumulateBy = enum.StrEnum("AccumulateBy", ["batches", "targets"])


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def train(
    model: Annotated[
        Path,
        typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.", show_default=False),
    ],
    data: Annotated[
        Path,
        _option("Task", "CSV, Parquet, JSON lines, .npz, or images by class.", metavar="PATH"),
    ],
    output: Annotated[
        Path, _option("Task", "The trained model.", "--output", "-o", metavar="TUNED.onnx")
    ],
    loss: Annotated[
        str | None,
        _option("Task", f"{', '.join(LOSSES)}, or the name of a tensor.", metavar="NAME"),
    ] = None,
    prediction: Annotated[
        str | None, _option("Task", "Default: logits, or the only output.", metavar="TENSOR")
    ] = None,
    target: Annotated[
        list[str] | None,
        _option("Task", "The column or array to predict. May be repeated.", metavar="NAME"),
    ] = None,
    validation: Annotated[
        str | None, _option("Task", "More data, or the share to hold out.", metavar="PATH|0.1")
    ] = None,
    dry_run: Annotated[
        bool, _option("Task", "Read the data and list the weights; train nothing.", "--dry-run")
    ] = False,
    text: Annotated[
        list[str] | None, _option("Data", "The text's column; twice for a pair.", metavar="COLUMN")
    ] = None,
    features: Annotated[
        list[str] | None,
        _option("Data", "Columns of numbers. Default: all but the target.", metavar="A,B,..."),
    ] = None,
    classes: Annotated[
        list[str] | None, _option("Data", "In the order of the outputs.", metavar="A,B,...")
    ] = None,
    encoding: Annotated[str, _option("Data", "That of a text file.", metavar="NAME")] = "utf-8",
    decimal: Annotated[
        Decimal | None, _option("Data", "The decimal mark, where 1,500 leaves doubt.")
    ] = None,
    skip_incomplete: Annotated[
        bool, _option("Data", "Leave out rows that lack a value.", "--skip-incomplete")
    ] = False,
    tokenizer: Annotated[
        Path | None, _option("Data", "Default: tokenizer.json beside the model.", metavar="PATH")
    ] = None,
    max_length: Annotated[
        int | None, _option("Data", "Cut texts to so many tokens.", min=1, metavar="N")
    ] = None,
    image_size: Annotated[
        str | None, _option("Data", "Default: the model's own.", metavar="HEIGHTxWIDTH")
    ] = None,
    mean: Annotated[
        str | None, _option("Data", "Subtracted from pixels of 0 to 1.", metavar="R,G,B")
    ] = None,
    std: Annotated[
        str | None, _option("Data", "What they are then divided by.", metavar="R,G,B")
    ] = None,
    new_head: Annotated[
        bool, _option("Weights", "A fresh last layer, for the data's classes.", "--new-head")
    ] = False,
    open_batch: Annotated[
        bool, _option("Weights", "Make a file for one batch size take any.", "--open-batch")
    ] = False,
    trainable: Annotated[
        list[str] | None, _option("Weights", "Train only these. May be repeated.", metavar="GLOB")
    ] = None,
    frozen: Annotated[
        list[str] | None, _option("Weights", "Do not train these. May be repeated.", metavar="GLOB")
    ] = None,
    lora: Annotated[
        list[str] | None,
        _option("Weights", "Train adapters on these products. May be repeated.", metavar="GLOB"),
    ] = None,
    lora_rank: Annotated[int | None, _option("Weights", "Default: 8.", min=1, metavar="N")] = None,
    lora_alpha: Annotated[float | None, _option("Weights", "Default: 16.")] = None,
    epochs: Annotated[
        int | None, _option("Steps", "Passes over the data. Default: 1.", min=1, metavar="N")
    ] = None,
    patience: Annotated[
        int | None,
        _option("Steps", "Stop after so many epochs that are not the best.", min=1, metavar="N"),
    ] = None,
    batch_size: Annotated[
        int | None,
        _option("Steps", "Default: the model's own, or 32; 8 for chats.", min=1, metavar="N"),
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
    lr: Annotated[float | None, _option("Steps", "The learning rate, or its peak.")] = None,
    schedule: Annotated[
        ScheduleName | None,
        _option("Steps", f"{', '.join(ScheduleName)}.", case_sensitive=False, metavar="NAME"),
    ] = None,
    warmup: Annotated[
        float | None,
        _option("Steps", "Updates until the peak, or their share.", min=0, metavar="N|0.1"),
    ] = None,
    weight_decay: Annotated[float | None, _option("Steps", "The optimizer's.")] = None,
    momentum: Annotated[float | None, _option("Steps", "For sgd and rmsprop.")] = None,
    group: Annotated[
        list[str] | None,
        _option("Steps", "As in '*bias:weight_decay=0'. May be repeated.", metavar="GLOB:A=1,B=2"),
    ] = None,
    accumulate: Annotated[
        int | None, _option("Steps", "Steps for each update.", min=1, metavar="N")
    ] = None,
    accumulate_by: Annotated[
        AccumulateBy | None, _option("Steps", "What weighs alike in an update. Default: batches.")
    ] = None,
    clip_norm: Annotated[float | None, _option("Steps", "The largest gradient norm.")] = None,
    batch_norm: Annotated[
        BatchNorm | None,
        _option("Steps", "Whether statistics follow the batches. Default: frozen."),
    ] = None,
    precision: Annotated[
        Precision, _option("Steps", "What products may round their operands to.")
    ] = Precision.float32,
    memory_limit: Annotated[
        int | None, _option("Steps", "Recompute to fit the arena in this.", min=1, metavar="MiB")
    ] = None,
    shard_optimizer: Annotated[
        bool,
        _option(
            "Steps",
            "Under mpiexec, give each rank a share of the optimizer's state.",
            "--shard-optimizer",
        ),
    ] = False,
    seed: Annotated[
        int | None, _option("Steps", "For the split, shuffling and dropout.", min=0, metavar="N")
    ] = None,
    metric: Annotated[
        list[str] | None,
        _option("Records", "For the validation, such as f1. May be repeated.", metavar="NAME"),
    ] = None,
    log: Annotated[
        Path | None, _option("Records", "The losses and rates.", metavar="FILE.csv")
    ] = None,
    plot: Annotated[
        Path | None,
        _option("Records", "Draw the loss, rate and metrics: .png, .svg or .pdf.", metavar="FILE"),
    ] = None,
    checkpoint: Annotated[
        Path | None, _option("Records", "Default: TUNED.checkpoint.safetensors.", metavar="FILE")
    ] = None,
    checkpoint_every: Annotated[
        float, _option("Records", "Time between two checkpoints.", min=0, metavar="SECONDS")
    ] = 60,
    resume: Annotated[
        bool, _option("Records", "Go on with the checkpoint's run.", "--resume")
    ] = False,
    start_from: Annotated[
        Path | None, _option("Records", "Start a new run from this checkpoint.", metavar="FILE")
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Train a model on a table, chats, images or arrays, and save it as ONNX."""
    world = join_job()
    leads, ranks = (True, 1) if world is None else (world.rank == 0, world.size)
    file = model_file(model)
    outputs = Outputs.named(model, file, output, checkpoint, log, plot)
    title = output.name or outputs.model.name
    output, checkpoint = outputs.model, outputs.checkpoint
    origin, share = checkpoint if resume else start_from, _share(validation)
    paths = [data, Path(validation)] if validation and share is None else [data]
    facts: dict[str, Any] = {}
    if leads:
        outputs.check(file, paths, tokenizer, start_from)
        if origin:
            facts = benday.checkpoint_facts(origin)
        if not (dry_run or (origin and checkpoint.exists() and checkpoint.samefile(origin))):
            protect_unfinished(checkpoint)
    facts = facts if world is None else world.bcast(facts)
    run = facts.get("run") or {} if resume else {}

    numbers = given(
        weight_decay=weight_decay, momentum=momentum, groups=optimizing.read_groups(group)
    )
    settings = given(
        accumulate=accumulate,
        accumulate_by=accumulate_by and accumulate_by.value,
        clip_norm=clip_norm,
        seed=seed,
    )
    kind = optimizing.optimizer_class(optimizer, facts, numbers)
    rate = Rate(lr, schedule, warmup).completed(facts, resume)
    adapters = optimizing.adapters(lora or None, lora_rank, lora_alpha, facts)
    reading = Reading(
        target or (),
        text or (),
        _names(features),
        _names(classes),
        encoding,
        decimal,
        skip_incomplete,
        tokenizer,
        max_length,
        image_size,
        mean,
        std,
    )

    with terminal.working("Loading"):
        start = Model(file, prediction)
        task = read_task(paths, loss, start, new_head, reading)
        edited = edit(
            start,
            open_batch,
            task.head_width() if new_head else None,
            task.is_per_row,
            task.metadata,
            reading.notes,
        )
        fixed = None if open_batch or not start.fixed_rows else start.fixed_rows * ranks
        batch_size = _batch_size(batch_size, fixed, task, run)
        held = share if validation else run.get("settings", {}).get("validation")
        length = Length(
            epochs or run.get("epochs") or 1,
            _batches(task.rows, held, batch_size),
            accumulate or facts.get("accumulate", 1),
        )
        patterns = trainable or facts.get("trainable")
        # Adam's usual rate is right for adapters and for a head, and wrecks what lies below them.
        is_whole = not (patterns or adapters) and kind in (benday.Adam, benday.AdamW)
        usual = task.rate if task.rate and is_whole else kind().lr
        rates = {"lr": rate.over(length, usual if rate.lr is None else rate.lr, facts, resume)}
        if edited.new_weights and (patterns or adapters):
            patterns = list(dict.fromkeys([*(patterns or ()), *edited.new_weights]))
        statistics: Any = batch_norm.value if batch_norm else facts.get("batch_norm", "frozen")
        session = benday.TrainingSession(
            edited.model,
            loss=task.loss_on(edited.predictions),
            optimizer=kind(**rates, **numbers),
            trainable=patterns,
            frozen=frozen or facts.get("frozen_patterns"),
            adapters=adapters,
            batch_norm=statistics,
            memory_limit=memory_limit and memory_limit << 20,
            replicas=world,
            shard_optimizer=shard_optimizer,
            threads=threads,
            device=device,
            options=benday.Options(precision=precision.value),
            **settings,
        )
        del edited
        if origin:
            session.load_checkpoint(origin, **rates, **numbers, **settings)

    names = given(classes=task.metadata.get(CLASSES))
    if leads:
        _tell(task, reading.notes)
    if dry_run:
        if leads:
            _show_weights(session, {"rows": task.rows, **names}, as_json)
        return
    if leads:
        outputs.prepare(resume)

    checkpoints = Checkpoints(session, checkpoint, checkpoint_every, world, resume)
    picture = None
    if plot and outputs.log:
        picture = Picture(plot, outputs.log, title, session, run, length, leads)

    def after_step() -> None:
        checkpoints.after_step()
        if picture:
            picture.after_step()

    with picture.drawn_at_end() if picture else contextlib.nullcontext(), checkpoints:
        history = session.fit(
            task.datasets[0],
            epochs=epochs,
            batch_size=batch_size,
            validation=task.datasets[1] if task.datasets[1:] else share,
            pad=task.pad,
            metrics=metric or None,
            patience=patience,
            log=outputs.log,
            resume=resume,
            on_step=after_step,
            progress=not as_json,
        )
        if not history:
            optimizing.require_unchanged(given(lr=lr) | numbers | settings, facts)
        try:
            session.save(output)
        finally:
            # It says whether the model has been saved, and keeps the work if that has failed.
            session.save_checkpoint(checkpoint)

    if leads and as_json:
        files = given(file=str(output), checkpoint=str(checkpoint), plot=plot and str(plot))
        terminal.print_json({**files, "steps": session.steps, **names, "history": history})
    elif leads:
        # The work is done, whether or not anyone reads of it.
        with contextlib.suppress(benday.Error):
            terminal.say(f"Saved {output} after {session.steps} steps")


def _share(validation: str | None) -> float | None:
    """A folder of images may be named by a number, such as a year."""
    try:
        return None if not validation or Path(validation).is_dir() else float(validation)
    except ValueError:
        return None


def _names(options: Sequence[str] | None) -> list[str]:
    """A name with a comma goes in double quotes, as in a CSV file."""
    rows = csv.reader(
        (line for each in options or () for line in each.splitlines()), skipinitialspace=True
    )
    names = [name.strip() for row in rows for name in row if name.strip()]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise benday.InputError(f"{repeated[0]!r} is listed twice", "list each name once")
    return names


def _batch_size(asked: int | None, fixed: int | None, task: Task, run: Facts) -> int:
    if asked and fixed and min(asked, task.rows) > fixed:
        raise benday.InputError(
            f"the model was exported for batches of {fixed}, and cannot take {asked} rows",
            hint="add --open-batch; or leave --batch-size out, and use --accumulate",
        )
    recorded = run.get("settings", {}).get("batch_size")
    return asked or recorded or fixed or task.batch_size or _USUAL_BATCH


def _batches(rows: int, held_out: float | None, batch_size: int) -> int:
    """In an epoch. `fit` refuses a share that leaves no row."""
    kept = rows - round(held_out * rows) if held_out and 0 < held_out < 1 else rows
    return max(math.ceil(kept / batch_size), 1)


def _tell(task: Task, notes: Sequence[str]) -> None:
    for note in dict.fromkeys(notes):
        terminal.complain(f"note: {terminal.printable(note)}")
    if task.description:
        terminal.complain(f"Read {terminal.printable(task.description)}")


def _show_weights(session: Any, figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        shapes = {name: weight.shape for name, weight in session.weights().items()}
        terminal.print_json({**figures, "trainable": shapes})
    else:
        for line in str(session.summary()).split("\n"):
            terminal.say(line)

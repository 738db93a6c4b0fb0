"""`benday train`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import typer

import benday
from benday.tools import terminal
from benday.tools.feeds import Array, read_arrays, with_small_types
from benday.tools.parameters import Json, Model, Threads, check_destination

_LOSSES = {
    "cross-entropy": "CrossEntropy",
    "binary-cross-entropy": "BinaryCrossEntropy",
    "mse": "MeanSquaredError",
    "l1": "L1",
}
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
"""MPI's launchers set one of these."""

Optimizer = enum.StrEnum("Optimizer", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Lamb"])


class BatchNorm(enum.StrEnum):
    FROZEN = "frozen"
    LIVE = "live"


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def train(
    context: typer.Context,
    model: Model,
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
    epochs: Annotated[int, _option("Steps", "Passes over the data.", min=1, metavar="N")] = 1,
    batch_size: Annotated[
        int | None, _option("Steps", "Default: the model's own, or 32.", min=1, metavar="N")
    ] = None,
    optimizer: Annotated[
        Optimizer,
        _option("Steps", f"{', '.join(Optimizer)}.", case_sensitive=False, metavar="NAME"),
    ] = Optimizer.AdamW,
    lr: Annotated[float | None, _option("Steps", "The learning rate.")] = None,
    weight_decay: Annotated[float | None, _option("Steps", "The optimizer's.")] = None,
    momentum: Annotated[float | None, _option("Steps", "For sgd and rmsprop.")] = None,
    accumulate: Annotated[int, _option("Steps", "Steps for each update.", min=1, metavar="N")] = 1,
    clip_norm: Annotated[float | None, _option("Steps", "The largest gradient norm.")] = None,
    batch_norm: Annotated[
        BatchNorm, _option("Steps", "Whether statistics follow the batches.")
    ] = BatchNorm.FROZEN,
    memory_limit: Annotated[
        int | None, _option("Steps", "Recompute to fit the arena in this.", min=1, metavar="MiB")
    ] = None,
    seed: Annotated[int, _option("Steps", "For shuffling and dropout.", min=0, metavar="N")] = 0,
    checkpoint: Annotated[
        Path | None,
        _option("Checkpoints", "Default: TUNED.checkpoint.safetensors.", metavar="FILE"),
    ] = None,
    checkpoint_every: Annotated[
        float, _option("Checkpoints", "Time between two.", min=0, metavar="SECONDS")
    ] = 60,
    resume: Annotated[bool, _option("Checkpoints", "Go on from it.", "--resume")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train a model on arrays from a NumPy file, and save it as ONNX."""
    world = context.with_resource(_world())
    leads = world is None or world.rank == 0
    checkpoint = checkpoint or output.parent / f"{output.stem}.checkpoint.safetensors"
    if leads:
        tables = [data, Path(validation)] if validation else [data]
        check_destination(output, *tables)
        check_destination(checkpoint, model, output, *tables)
        if not resume:
            _protect_unfinished(checkpoint, output)

    with terminal.working("Loading"):
        interface = benday.InferenceSession(model, threads=1)
        inputs, outputs = interface.get_inputs(), interface.get_outputs()
        fed = {each.name for each in (*inputs, *interface.get_overridable_initializers())}
        del interface
        examples, held_out = _split(_read_table(data, inputs), validation, inputs, seed)
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        session = benday.TrainingSession(
            model,
            loss=_loss(
                loss,
                [prediction] if prediction else [each.name for each in outputs],
                [target] if target else [name for name in examples if name not in fed],
            ),
            optimizer=_optimizer(optimizer, settings),
            trainable=trainable or None,
            batch_norm=batch_norm.value,
            accumulate=accumulate,
            clip_norm=clip_norm,
            seed=seed,
            memory_limit=memory_limit and memory_limit << 20,
            replicas=world,
            threads=threads,
        )
        if resume:
            session.load_checkpoint(checkpoint)

    with _Checkpoints(session, checkpoint, checkpoint_every, world) as checkpoints:
        history = session.fit(
            examples,
            epochs=epochs,
            batch_size=batch_size,
            validation=held_out,
            resume=resume,
            on_step=checkpoints.after_step,
            progress=not as_json,
        )
        session.save_checkpoint(checkpoint)
        session.save(output)

    if leads and as_json:
        files = {"file": str(output), "checkpoint": str(checkpoint)}
        terminal.print_json({**files, "steps": session.steps, "history": history})
    elif leads:
        terminal.say(f"Saved {output} after {session.steps} steps")


@contextlib.contextmanager
def _world() -> Iterator[Any]:
    """The communicator of all ranks, or None outside an MPI job."""
    if not any(name in os.environ for name in _RANK_VARIABLES):
        yield None
        return
    try:
        from mpi4py import MPI, run
    except (ImportError, RuntimeError) as error:
        raise benday.UnsupportedError(
            f"this is a rank of an MPI job, which needs mpi4py: {error}",
            hint="install Benday with its `mpi` extra",
        ) from error
    try:
        yield MPI.COMM_WORLD
    except (benday.Error, KeyboardInterrupt):
        # A rank that failed alone would wait at its exit for others that are waiting for it.
        run.set_abort_status(1)
        raise


def _protect_unfinished(checkpoint: Path, output: Path) -> None:
    """A finished run writes its model after its last checkpoint."""
    if checkpoint.exists() and (
        not output.exists() or output.stat().st_mtime_ns < checkpoint.stat().st_mtime_ns
    ):
        raise benday.InputError(
            f"{str(checkpoint)!r} holds a run that has not finished, and would be overwritten",
            hint="add --resume to go on with it, or delete it to start again",
        )


def _read_table(path: Path, inputs: list[Any]) -> dict[str, Array]:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        raise benday.InputError(
            f"{str(path)!r} holds one array without a name",
            hint="save the inputs and the target by name, as in numpy.savez(FILE, x=x, labels=y)",
        )
    return with_small_types(arrays, inputs)


def _split(
    table: dict[str, Array], validation: str | None, inputs: list[Any], seed: int
) -> tuple[dict[str, Array], dict[str, Array] | None]:
    if validation is None:
        return table, None
    try:
        share = float(validation)
    except ValueError:
        return table, _read_table(Path(validation), inputs)
    lengths = {name: len(array) for name, array in table.items() if array.ndim}
    if len(set(lengths.values())) != 1:
        raise benday.InputError(f"the arrays must have one length, but have {lengths}")
    rows = max(lengths.values())
    if not (0 < share < 1 and 0 < round(share * rows) < rows):
        raise benday.InputError(
            f"cannot hold out {validation} of {rows} examples", hint="give a share such as 0.1"
        )
    held_out, kept = np.split(np.random.default_rng(seed).permutation(rows), [round(share * rows)])
    first, second = (
        {name: array[part] if array.ndim else array for name, array in table.items()}
        for part in (kept, held_out)
    )
    return first, second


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


def _optimizer(choice: Optimizer, settings: Mapping[str, float | None]) -> Any:
    kind = getattr(benday, choice.name)
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() - {field.name for field in dataclasses.fields(kind)}:
        raise benday.InputError(f"{choice.name} has no {name}", hint="choose another --optimizer")
    return kind(**given)


class _Checkpoints:
    """Saves one now and then, and when a signal asks to stop. A second signal stops at once."""

    def __init__(self, session: Any, path: Path, interval: float, world: Any) -> None:
        self._session, self._path, self._interval, self._world = session, path, interval, world
        self._due, self._signal = time.monotonic() + interval, 0

    def __enter__(self) -> Self:
        self._handlers = {
            number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self._signal = number
        self.__exit__()

    def after_step(self) -> None:
        wishes = [(self._signal, time.monotonic() >= self._due)]
        # Saving is collective, so the ranks must decide as one.
        stop, due = max(wishes if self._world is None else self._world.allgather(wishes[0]))
        if stop or due:
            self._session.save_checkpoint(self._path)
            self._due = time.monotonic() + self._interval
        if stop:
            if self._world is None or self._world.rank == 0:
                terminal.complain(
                    f"Stopped after step {self._session.steps} and saved {self._path}\n"
                    "hint: run the same command with --resume to go on"
                )
            raise typer.Exit(128 + stop)

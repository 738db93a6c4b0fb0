"""What a report can be about: a run, a training step or a generated token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import benday
from benday.tools.data.targets import CROSS_ENTROPY
from benday.tools.data.tasks import LOSSES, Task, loss_class
from benday.tools.feeds import Array, describe, make_feeds
from benday.tools.models import Model

Options = Sequence[str] | None

_TOKENS, _MASK = "input_ids", "attention_mask"


class Subject(NamedTuple):
    """It has been compiled, and has run once."""

    kind: str
    description: str
    threads: int
    once: Callable[[], object]
    profile: Callable[[], benday.Profile]


def run(file: Path, inputs: Options, shapes: Options, **settings: Any) -> Subject:
    session = benday.InferenceSession(file, **settings)
    feeds = make_feeds(session.get_inputs(), inputs, shapes)
    session.run(None, feeds)
    once = functools.partial(session.run, None, feeds)
    return Subject("run", describe(feeds), session.threads, once, lambda: session.profile(feeds))


def token(location: Path, context: int, **settings: Any) -> Subject:
    generator, prompt = benday.TextGenerator(location, **settings), [1] * context
    tokens = generator.tokens(prompt, None, stop_tokens=())
    # The first comes from the prompt's last run, and the second from the first run on one token.
    next(tokens)

    def once() -> None:
        if next(tokens, None) is None:
            raise benday.InputError(
                f"after {context} tokens, the model's context has no room for those to be timed",
                hint="give a --context that is smaller by 7",
            )

    once()
    description = f"after a context of {context} token{'s' * (context > 1)}"
    return Subject("token", description, generator.threads, once, lambda: generator.profile(prompt))


def step(
    model: Model, loss: str | None, inputs: Options, shapes: Options, **settings: Any
) -> Subject:
    if loss is None and not model.predicts_tokens:
        raise benday.InputError(
            "a training step needs a loss", f"give --loss {', '.join(LOSSES)}, or a tensor"
        )
    kind = loss_class(loss) if loss else CROSS_ENTROPY
    is_language = model.predicts_tokens and kind == CROSS_ENTROPY
    target = "targets" if "labels" in model.outputs else "labels"
    task = Task([], 0, kind, target if kind in LOSSES.values() else None, shift=int(is_language))
    compared = task.loss_on(model.predictions)
    session = benday.TrainingSession(model.path, compared, **settings)
    feeds = _model_feeds(model, inputs, shapes)
    if task.target is not None and target not in feeds:
        (predicted,) = session.run(model.predictions, feeds)
        labels = np.zeros(predicted.shape[:-1], np.int64)
        feeds[target] = labels if kind == CROSS_ENTROPY else np.zeros_like(predicted)
    session.step(feeds)
    description = f"{describe(feeds)}; loss: {kind}; {type(session.optimizer).__name__}"
    if adapters := settings.get("adapters"):
        description += f"; LoRA of rank {adapters.rank}"
    once = functools.partial(session.step, feeds)
    return Subject("step", description, session.threads, once, lambda: session.profile(feeds))


def _model_feeds(model: Model, inputs: Options, shapes: Options) -> dict[str, Array]:
    """The session fills in a decoder's positions and its empty past."""
    ports = list(model.inputs.values())
    if not any(name.startswith("past") for name in model.inputs) or _TOKENS not in model.inputs:
        return make_feeds(ports, inputs, shapes)
    feeds = make_feeds([model.inputs[_TOKENS]], inputs, shapes)
    if _MASK in model.inputs:
        feeds.setdefault(_MASK, np.ones_like(feeds[_TOKENS]))
    return feeds

"""What a report can be about: a run, a training step or a generated token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import benday
from benday.tools.data.targets import CROSS_ENTROPY
from benday.tools.data.tasks import LOSSES, Task, loss_class
from benday.tools.feeds import MASK, TOKENS, Array, describe, make_feeds, read_feeds
from benday.tools.models import Model

Options = Sequence[str] | None

TIMED_RUNS = 5
_TOKENS_GENERATED = 2 + TIMED_RUNS


class Subject(NamedTuple):
    """It has been compiled, and has run once."""

    kind: str
    description: str
    threads: int
    once: Callable[[], object]
    profile: Callable[[], benday.Profile]


def run(file: Path, inputs: Options, shapes: Options, **settings: Any) -> Subject:
    session = benday.InferenceSession(file, **settings)
    ports = session.get_inputs()
    feeds = make_feeds(ports, inputs, shapes)
    try:
        session.run(None, feeds)
    except benday.InputError as error:
        if not (made_up := feeds.keys() - read_feeds(ports, inputs).keys()):
            raise
        guesses = _described({name: x for name, x in feeds.items() if name in made_up})
        hint = f"these inputs were made up, so give --shape or --input for them: {guesses}"
        raise benday.InputError(error.message, hint) from error
    once = functools.partial(session.run, None, feeds)
    return Subject("run", _described(feeds), session.threads, once, lambda: session.profile(feeds))


def _described(feeds: Mapping[str, Array]) -> str:
    """A decoder has two tensors of its past for each layer, and the first speaks for all."""
    pasts = [name for name in feeds if name.startswith("past")]
    alike = {name for name in pasts[1:] if feeds[name].shape == feeds[pasts[0]].shape}
    text = describe({name: x for name, x in feeds.items() if name not in alike})
    return f"{text}, and {len(alike)} more like {pasts[0]}" if alike else text


def token(location: Path, context: int, **settings: Any) -> Subject:
    if context > (most := benday.TextFolder(location).context - _TOKENS_GENERATED):
        raise benday.InputError(
            f"after {context} tokens, the model's context has no room for those to be timed",
            hint=f"give a --context of at most {most}",
        )
    generator, prompt = benday.TextGenerator(location, **settings), [1] * context
    tokens = generator.tokens(prompt, None, stop_tokens=())
    # The first comes from the prompt's last run, and the second from the first run on one token.
    once = functools.partial(next, tokens)
    once()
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
    if not any(name.startswith("past") for name in model.inputs) or TOKENS not in model.inputs:
        return make_feeds(ports, inputs, shapes)
    feeds = make_feeds([model.inputs[TOKENS]], inputs, shapes)
    if MASK in model.inputs:
        feeds.setdefault(MASK, np.ones_like(feeds[TOKENS]))
    return feeds

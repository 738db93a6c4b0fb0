"""A module's outputs and weights, from its arguments."""

from __future__ import annotations

from collections.abc import Iterable

from benday.torch.passes import Trained
from benday.training.arguments import one_of, strings
from benday.training.reads import require_known, stopped_tensors
from benday.training.sources import OnnxSource
from benday.training.weights.usage import as_patterns


def choose(
    source: OnnxSource,
    outputs: Iterable[str] | None,
    trainable: Iterable[str] | None,
    frozen: Iterable[str] | None,
    stop_gradient: Iterable[str] | None,
    dropout: bool,
    batch_norm: str,
) -> Trained:
    live = one_of("batch_norm", batch_norm, ["frozen", "live"]) == "live"
    names = tuple(strings("outputs", outputs) or (x.name for x in source.interface.outputs))
    require_known(names, source)
    stopped = stopped_tensors(stop_gradient, names, source)
    usage, patterns = source.usage(names, live, stopped=stopped), as_patterns(trainable)
    chosen, ties = usage.trained(source.adapter_names, patterns, strings("frozen", frozen))
    weights, statistics = source.types(chosen), source.types(usage.statistics)
    return Trained(source, names, weights, statistics, ties, stopped, bool(dropout))

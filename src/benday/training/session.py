"""`TrainingSession`."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from benday.errors import InputError, UnsupportedError
from benday.inference import InferenceSession
from benday.ir.graph import Ir
from benday.ir.types import Array, compute_dtype
from benday.options import Options
from benday.runtime.profiles import Profile
from benday.runtime.program import Program
from benday.runtime.session import Session, either_spelling
from benday.training import feeding, state
from benday.training.arguments import one_of, rereadable, signed_seed, strings, whole
from benday.training.batches import Batch, Feeds
from benday.training.checksums import checksum
from benday.training.feeding import Prepared
from benday.training.fitting.methods import Fitting
from benday.training.forward import AnyLoss
from benday.training.losses import Comparison, Loss
from benday.training.optimizers import Optimizer
from benday.training.parallel.collectives import Collectives, SingleProcess
from benday.training.parallel.distributed import DataParallel
from benday.training.parallel.mpi import Mpi
from benday.training.parallel.shares import Shares
from benday.training.programs import Programs
from benday.training.reads import reads_of, require_known, stopped_tensors
from benday.training.resuming import SETTINGS
from benday.training.saving import Saving
from benday.training.sources import IrSource, OnnxSource, Source
from benday.training.step_builder import Request, StepBuilder, Task
from benday.training.stepping import nth
from benday.training.summary import summary
from benday.training.weights.usage import as_patterns

if TYPE_CHECKING:
    from benday.training.adapters import LoRA

_NO_BATCH_NORM = (
    'batch_norm="live" has no effect: the loss depends on no BatchNormalization node. Exporters '
    "fold these into convolutions; to keep them, export from PyTorch with optimize=False, or with "
    "dynamo=False and do_constant_folding=False"
)


class TrainingSession(Saving, Fitting):
    """Trains a model as native code: one program holds the forward pass, gradients and update.

    `model` is a path, serialized bytes, an `onnx.ModelProto` or a `benday.Ir`, and is never
    modified. `loss` is a loss object or the name of a tensor, which is summed. `trainable` and
    `frozen` hold glob patterns over the names of weights and of the nodes and modules that read
    them. With `adapters`, only those and what `trainable` names are trained. No gradient flows
    through the tensors in `stop_gradient`. `accumulate` steps make one update, from their mean
    gradient over "batches" or "targets". `memory_limit` bounds the arena, in bytes. `replicas` is
    an mpi4py communicator, over whose ranks the gradients are averaged. With `shard_optimizer`,
    each of those keeps and updates only its share of the optimizer's state.
    """

    def __init__(
        self,
        model: Any,
        loss: AnyLoss,
        optimizer: Optimizer | None = None,
        *,
        trainable: Iterable[str] | None = None,
        frozen: Iterable[str] | None = None,
        adapters: LoRA | None = None,
        stop_gradient: Iterable[str] | None = None,
        dropout: bool = True,
        batch_norm: Literal["frozen", "live"] = "frozen",
        accumulate: int = 1,
        accumulate_by: Literal["batches", "targets"] = "batches",
        clip_norm: float | None = None,
        loss_scale: float | Literal["dynamic"] | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        memory_limit: int | None = None,
        replicas: Any = None,
        shard_optimizer: bool = False,
        threads: int | None = None,
        options: Options | None = None,
        lowerings: Mapping[Any, Callable[..., Any]] | None = None,
        device: str = "cpu",
    ) -> None:
        given = {
            "accumulate": accumulate,
            "accumulate_by": accumulate_by,
            "clip_norm": clip_norm,
            "loss_scale": loss_scale,
            "stochastic_rounding": stochastic_rounding,
        }

        def set_up(processes: Collectives) -> None:
            Session.__init__(self, threads, options, device)
            _check_kinds(loss, optimizer)
            settings = {name: check(given[name]) for name, check in SETTINGS.items()}
            live = one_of("batch_norm", batch_norm, ["frozen", "live"]) == "live"
            limit = None if memory_limit is None else whole("memory_limit", memory_limit, 0)
            source = _source(model, lowerings, self.options.cache, adapters, signed_seed(seed))
            reads = reads_of(loss, source)
            stopped = stopped_tensors(stop_gradient, reads.names, source)
            is_sharded = shard_optimizer and optimizer and processes.size > 1
            builder = StepBuilder(
                source=source,
                loss=loss,
                reads=reads,
                optimizer=optimizer,
                usage=source.usage(reads.predictions, live, reads.targets, stopped),
                patterns=as_patterns(trainable),
                frozen_patterns=strings("frozen", frozen),
                adapters=adapters,
                stopped=stopped,
                dropout=dropout,
                live_statistics=live,
                rank=processes.rank,
                shares=Shares(processes) if is_sharded else None,
                **settings,
            )
            builder.groups()
            self._programs = Programs(builder, self._program_cache, limit)
            changing = {name: source.stored(name) for name in builder.changing}
            state.declare_model(self._program_cache.memory, changing, signed_seed(seed))
            self._seed_graph()

        self._parallel = None
        if replicas is None:
            set_up(SingleProcess())
        else:
            self._join(Mpi(replicas), set_up, share_cpus=threads is None)
        if batch_norm == "live" and not self._builder.usage.normalizes_batches:
            warnings.warn(_NO_BATCH_NORM, UserWarning, stacklevel=2)
        self._slots, self._declared_for = {}, None
        self._declare_slots()
        self._interface = feeding.interface_of(self._builder)
        self._evaluations = 0
        self._run = self._saved_at = None

    def _join(
        self, replicas: Collectives, set_up: Callable[[Collectives], None], share_cpus: bool
    ) -> None:
        def describe() -> dict[str, Any]:
            set_up(replicas)
            builder, source = self._builder, self._builder.source
            frozen = set(source.stored_names()) - {*builder.changing, *builder.ties}
            return {
                "adapters": repr(builder.adapters),
                "the model's nodes": source.structure(),
                **{f"trainable {name!r}": str(type) for name, type in builder.weights.items()},
                **{f"the checksum of frozen {x!r}": source.checksum(x) for x in sorted(frozen)},
                **builder.description(),
                **self._settings(),
                **{name: getattr(builder, name) for name in SETTINGS},
                "shard_optimizer": builder.shares is not None,
                "live batch_norm": builder.live_statistics,
                "seed": self._count(state.SEED),
            }

        replicas.require_equal(replicas.together("the start of a session", describe))
        if share_cpus:
            self._program_cache.memory.threads = max(1, self.threads // replicas.sharers)
        self._parallel = DataParallel(replicas, self._programs)

    @overload
    def step(self, feeds: Feeds, outputs: None = None) -> float: ...
    @overload
    def step(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]: ...
    def step(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> float | list[Array]:
        """Train on one batch. The result is the loss before the update, or the named tensors.

        "loss" names the loss, unless the model has a tensor of that name.
        """
        (loss, *fetched), _ = self._step(Batch(feeds), rereadable(outputs), by_rows=False)
        return float(loss) if outputs is None else fetched

    def gradients(self, feeds: Feeds, wrt: Sequence[str] | None = None) -> dict[str, Array]:
        """The gradients that `step` would find, for the trainable weights or the named tensors."""
        found: dict[str, Array] = {}
        wrt = rereadable(wrt)

        def compute() -> Prepared:
            names = tuple(self._builder.weights) if wrt is None else self._fetched(wrt)
            require_known(() if wrt is None else wrt, self._builder.source)
            values, weight = self._prepare(Batch(feeds), by_rows=False)
            assert values is not None
            for scale in self._scales():
                results = self._programs.call(Request(Task.GRADIENTS, names), values | scale).run()
                if not scale or all(np.isfinite(result).all() for result in results):
                    break
            found.update(zip(names, results, strict=True))
            return values, weight

        if self._parallel is None:
            compute()
            return found
        _, share, _ = self._parallel.shares("gradients", compute, {"wrt": wrt and list(wrt)})
        for name in found:
            if name in self._builder.source.stored_names():
                term = np.array(found[name].astype(compute_dtype(found[name].dtype)) * share)
                self._parallel.replicas.all_reduce([term])
                found[name] = term.astype(found[name].dtype, copy=False)
        return found

    def run(
        self,
        names: Sequence[str] | None = None,
        feeds: Feeds | None = None,
        *,
        output_names: Sequence[str] | None = None,
        input_feed: Feeds | None = None,
    ) -> list[Any]:
        """Evaluate with the current weights, without dropout and with the stored statistics."""
        source = self._builder.source
        names, feeds = either_spelling(names, feeds, output_names, input_feed)
        fetched = self._fetched(names := rereadable(names))
        if names is not None and any(map(self._is_loss, names)):
            values = self._checked(feeds, complete=True)
            return self._in_order(names, self._run_next(Request(Task.EVALUATE, fetched), values))
        names = fetched or tuple(x.name for x in source.interface.outputs)
        if isinstance(feeds, Mapping):
            targets = feeding.targets(self._builder)
            feeds = {name: value for name, value in feeds.items() if name not in targets}
        values = self._checked(feeds)
        try:
            return self._run_next(Request(Task.RUN, names), values)
        except UnsupportedError:
            if not isinstance(source, OnnxSource):
                raise
        return self._run_in_segments(names, values)

    def _run_next(self, request: Request, values: dict[str, Array]) -> list[Array]:
        """Each evaluation has random numbers of its own."""
        self._evaluations += 1
        return self._programs.call(request, values | nth(self._evaluations)).run()

    def _run_in_segments(self, names: Sequence[str], values: dict[str, Array]) -> list[Any]:
        """What follows the loss's tensors may depend on data, which no one program can run."""
        with self._program_cache.lock:
            weights = self._current({})
            key = [checksum(value) for value in weights.values()]
            held: dict[str, Any] = self._program_cache.keep("segments", dict)
            if held.get("key") != key:
                seed = hash((self._count(state.SEED), self._evaluations)) % 2**63
                held.update(key=key, session=self._inference(weights, seed))
            results: list[Any] = held["session"].run(names, values)
            return results

    def snapshot(self) -> InferenceSession:
        """An `InferenceSession` on a copy of the present weights, which no later step changes.

        Any thread may call this, also while another one trains.
        """
        with self._program_cache.lock:
            weights, seed = self._current({}), self._count(state.SEED) % 2**63
        return self._inference(weights, seed)

    def _inference(self, weights: Mapping[str, Array], seed: int) -> InferenceSession:
        session = functools.partial(
            InferenceSession,
            threads=self.threads,
            options=self.options,
            seed=seed,
            device=self.device,
        )
        return self._builder.source.opened(session, weights)

    def summary(self) -> str:
        """A table of the weights: their modules, their shapes, and whether they are trained.

        Notes below it point out what the exporter has split or merged.
        """
        return summary(self._builder)

    def compile(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Program:
        """The `Program` of a step (without an optimizer: of `gradients`), without running it."""
        values = feeding.stand_ins(self._builder, shapes or {})
        if self.optimizer is None:
            request = Request(Task.GRADIENTS, tuple(self._builder.weights))
            return self._programs.for_shapes(request, values)
        with self._program_cache.lock:
            request = self._request(self._fetched(outputs), last=True)
            return self._programs.for_shapes(request, values | self._numbers_for_step())

    def profile(self, feeds: Feeds, runs: int = 5) -> Profile:
        """The time of each kernel of a step that updates. Nothing changes."""
        with self._program_cache.lock:
            request = self._request((), last=True)
            values = self._checked(feeds, complete=True) | self._numbers_for_step()
            call = self._programs.call(request, values)
            return call.call.time_kernels(runs)

    def __getstate__(self) -> dict[str, Any]:
        if self._parallel is not None:
            raise InputError("a session with replicas cannot be pickled", "use save_checkpoint")
        return vars(self)


def _source(model: Any, lowerings: Any, cached: bool, lora: LoRA | None, seed: int) -> Source:
    source = IrSource(model) if isinstance(model, Ir) else OnnxSource(model, lowerings, cached)
    if lora is None:
        return source
    from benday.training.adapters import adapted

    return adapted(source, lora, seed)


def _check_kinds(loss: Any, optimizer: Any) -> None:
    if not isinstance(loss, Comparison | Loss | str):
        usual = 'give a tensor\'s name, or a loss such as benday.CrossEntropy("logits", "labels")'
        hint = "give benday.Loss(function)" if inspect.isfunction(loss) else usual
        raise InputError(f"loss cannot be {loss!r}", hint)
    if not isinstance(optimizer, Optimizer | None):
        raise InputError(f"optimizer cannot be {optimizer!r}", "give one such as benday.AdamW()")

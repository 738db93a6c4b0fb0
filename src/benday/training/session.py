"""`TrainingSession`."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from benday.errors import InputError, UnsupportedError
from benday.inference import InferenceSession, _names
from benday.ir.graph import Ir
from benday.ir.types import FLOAT64, INT64, Array, compute_dtype
from benday.options import Options
from benday.runtime.feeds import Interface, Port, suggestion
from benday.runtime.inspection import Timing
from benday.runtime.program import Program
from benday.runtime.session import Session, either_spelling
from benday.training import feeding, graphs, resuming, state
from benday.training.arguments import whole
from benday.training.batches import Batch, Feeds
from benday.training.checksums import checksum
from benday.training.feeding import Prepared, classifies
from benday.training.fitting import Fitting
from benday.training.losses import CrossEntropy, Loss
from benday.training.optimizers import Optimizer
from benday.training.parallel.distributed import DataParallel
from benday.training.parallel.replicas import Replicas
from benday.training.programs import Programs
from benday.training.runs import RunRecord
from benday.training.sources import IrSource, OnnxSource
from benday.training.step_builder import Request, StepBuilder, Task, loss_reads
from benday.training.weights.usage import as_patterns

_NO_BATCH_NORM = (
    'batch_norm="live" has no effect: the loss depends on no BatchNormalization node. Exporters '
    "fold these into convolutions; to keep them, export from PyTorch with optimize=False, or with "
    "dynamo=False and do_constant_folding=False"
)
_PENDING_ON_RANKS = (
    "the saved model lacks the last {} step(s), whose gradients are pending on several ranks; "
    "save after a step that updates, or after fit"
)


class TrainingSession(Session, Fitting):
    """Trains a model as native code: one program holds the forward pass, gradients and update.

    `model` is a path, serialized bytes, an `onnx.ModelProto` or a `benday.Ir`, and is never
    modified. `loss` is a loss object or the name of a tensor, which is summed. `trainable` holds
    glob patterns over the names of weights and of the nodes and modules that read them.
    `accumulate` steps make one update, from their mean gradient. `memory_limit` bounds the arena,
    in bytes. `replicas` is an mpi4py communicator, over whose ranks the gradients are averaged.
    """

    def __init__(
        self,
        model: Any,
        loss: Loss | str,
        optimizer: Optimizer | None = None,
        *,
        trainable: Iterable[str] | None = None,
        dropout: bool = True,
        batch_norm: Literal["frozen", "live"] = "frozen",
        accumulate: int = 1,
        clip_norm: float | None = None,
        seed: int = 0,
        memory_limit: int | None = None,
        replicas: Any = None,
        threads: int | None = None,
        options: Options | None = None,
        lowerings: Mapping[Any, Callable[..., Any]] | None = None,
        device: str = "cpu",
    ) -> None:
        def set_up(rank: int) -> None:
            Session.__init__(self, threads, options, device)
            _check_settings(loss, optimizer, batch_norm)
            steps, norm = whole("accumulate", accumulate, 1), _norm(clip_norm)
            limit = None if memory_limit is None else whole("memory_limit", memory_limit, 0)
            cached = self.options.cache
            source = (
                IrSource(model) if isinstance(model, Ir) else OnnxSource(model, lowerings, cached)
            )
            self._require_known(loss_reads(loss, source), source)
            live, patterns = batch_norm == "live", as_patterns(trainable)
            usage = source.usage(loss_reads(loss, source), live)
            builder = StepBuilder(
                source, loss, optimizer, usage, patterns, dropout, live, steps, norm, rank
            )
            self._programs = Programs(builder, self._program_cache, limit)
            changing = {name: source.stored(name) for name in builder.changing}
            state.declare_model(self._program_cache.memory, changing, _seed(seed))
            self._seed_graph()

        self._parallel: DataParallel | None = None
        if replicas is None:
            set_up(0)
        else:
            self._join(Replicas(replicas), set_up, share_cpus=threads is None)
        if batch_norm == "live" and not self._builder.usage.normalizes_batches:
            warnings.warn(_NO_BATCH_NORM, UserWarning, stacklevel=2)
        self._declared: dict[str, float] = {}
        """The optimizer's slots that the session's memory has, with their first values."""
        self._declare_slots(anew=True)
        self._interface = feeding.interface_of(self._builder)
        self._evaluations = 0
        self._run: RunRecord | None = None
        self._saved_at: int | None = None
        """The step after which the model was last saved."""

    def _join(self, replicas: Replicas, set_up: Callable[[int], None], share_cpus: bool) -> None:
        def describe() -> dict[str, Any]:
            set_up(replicas.rank)
            builder, source = self._builder, self._builder.source
            frozen = set(source.stored_names()) - {*builder.changing, *builder.ties}
            return {
                "the model's nodes": source.structure(),
                **{f"trainable {name!r}": str(type) for name, type in builder.weights.items()},
                **{f"the checksum of frozen {x!r}": source.checksum(x) for x in sorted(frozen)},
                "loss": repr(builder.loss),
                "optimizer": repr(builder.optimizer),
                "dropout": builder.dropout,
                "live batch_norm": builder.live_statistics,
                "accumulate": builder.accumulate,
                "clip_norm": builder.clip_norm,
                "seed": self._count(state.SEED),
            }

        replicas.require_equal(replicas.together("the start of a session", describe))
        if share_cpus:
            self._program_cache.memory.threads = max(1, self.threads // replicas.sharers)
        self._parallel = DataParallel(replicas, self._programs)

    @property
    def optimizer(self) -> Optimizer | None:
        """Its settings, such as `lr`, may be changed between steps."""
        return self._builder.optimizer

    @property
    def steps(self) -> int:
        """How many steps have succeeded, those before a loaded checkpoint included."""
        return self._count(state.STEPS)

    @overload
    def step(self, feeds: Feeds, outputs: None = None) -> float: ...
    @overload
    def step(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]: ...
    def step(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> float | list[Array]:
        """Train on one batch. The result is the loss before the update, or the named tensors."""
        (loss, *fetched), _ = self._step(Batch(feeds), outputs, by_rows=False)
        return float(loss) if outputs is None else fetched

    def gradients(self, feeds: Feeds, wrt: Sequence[str] | None = None) -> dict[str, Array]:
        """The gradients that `step` would find, for the trainable weights or the named tensors."""
        found: dict[str, Array] = {}

        def compute() -> Prepared:
            names = tuple(self._builder.weights) if wrt is None else self._fetched(wrt)
            values, weight = self._prepare(Batch(feeds), by_rows=False)
            assert values is not None
            results = self._programs.call(Request(Task.GRADIENTS, names), values).run()
            found.update(zip(names, results, strict=True))
            return values, weight

        if self._parallel is None:
            compute()
            return found
        _, share, _ = self._parallel.shares("gradients", compute, {"wrt": wrt and list(wrt)})
        for name in found:
            if name in self._builder.source.stored_names():
                term = np.array(found[name].astype(compute_dtype(found[name].dtype)) * share)
                self._parallel.replicas.add_up([term])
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
        source, target = self._builder.source, self._builder.new_input
        names, feeds = either_spelling(names, feeds, output_names, input_feed)
        names = self._fetched(names) or tuple(x.name for x in source.interface.outputs)
        if isinstance(feeds, Mapping) and target in feeds:
            feeds = {name: value for name, value in feeds.items() if name != target}
        values = self._checked(feeds)
        self._evaluations += 1
        try:
            numbered = values | _nth(self._evaluations)
            return self._programs.call(Request(Task.RUN, names), numbered).run()
        except UnsupportedError:
            if not isinstance(source, OnnxSource):
                raise
        # What follows the loss's tensors may depend on data, which only segments can run.
        with self._program_cache.lock:
            weights = self._current({})
            key = [checksum(value) for value in weights.values()]
            held: dict[str, Any] = self._program_cache.keep("segments", dict)
            if held.get("key") != key:
                settings = {"threads": self.threads, "options": self.options}
                settings["seed"] = hash((self._count(state.SEED), self._evaluations)) % 2**63
                model = source.with_weights(weights)
                session = InferenceSession(model, lowerings=source.lowerings, **settings)  # type: ignore[arg-type]
                held.update(key=key, session=session)
            results: list[Any] = held["session"].run(names, values)
            return results

    def compile(
        self,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Program:
        """The `Program` of a step (without an optimizer: of `gradients`), without running it."""
        shapes, target = dict(shapes or {}), self._builder.new_input
        values = self._builder.source.interface.stand_ins(
            {name: shape for name, shape in shapes.items() if name != target}
        )
        if target in shapes:
            port = Port(target, INT64 if classifies(self._builder) else np.dtype(np.float32), None)
            values |= Interface([port], []).stand_ins({target: shapes[target]})
        if self.optimizer is None:
            request = Request(Task.GRADIENTS, tuple(self._builder.weights))
            return self._programs.for_shapes(request, values)
        with self._program_cache.lock:
            request = self._request(self._fetched(outputs), last=True)
            return self._programs.for_shapes(request, values | self._numbers(1))

    def profile(self, feeds: Feeds, runs: int = 5) -> list[Timing]:
        """The time of each kernel of a step that updates. Nothing changes."""
        with self._program_cache.lock:
            request = self._request((), last=True)
            values = self._checked(feeds, complete=True) | self._numbers(1)
            call = self._programs.call(request, values)
            return call.call.time_kernels(runs)

    def weights(self) -> dict[str, Array]:
        """Copies of the trainable weights, in the file's names, shapes and types."""
        with self._program_cache.lock:
            return {name: self._program_cache.memory.read(name) for name in self._builder.weights}

    def set_weights(self, values: Mapping[str, Any]) -> None:
        """Replace some trainable weights: all of these, or none if any value does not fit."""
        weights, new = self._builder.weights, {}

        def convert() -> dict[str, Any]:
            for name, value in values.items():
                if name not in weights:
                    tie = self._builder.ties.get(name)
                    hint = f"it follows {tie.table!r}" if tie else suggestion(name, list(weights))
                    raise InputError(f"there is no trainable weight named {name!r}", hint)
                shape = tuple(state.sizes(weights[name]))
                new[name] = Port(name, weights[name].dtype, shape).converted(value)
            return {"the weights that are set": sorted(new)}

        with self._program_cache.lock:
            if self._parallel is None:
                convert()
            else:
                replicas = self._parallel.replicas
                replicas.require_equal(replicas.together("set_weights", convert))
                new = {name: np.array(new[name]) for name in sorted(new)}
                replicas.broadcast(new.values())
            masters = {
                state.slot(state.MASTER, name): self._master_for(name, value)
                for name, value in new.items()
                if self.optimizer and compute_dtype(value.dtype) != value.dtype
            }
            self._program_cache.memory.write(new | masters)
            self._saved_at = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the given model with all that has been trained. With replicas, rank 0 does.

        If gradients are pending, the file has their update. The session goes on accumulating.
        """
        if self._builder.rank:
            return
        with self._program_cache.lock:
            steps, pending, updated = self.steps, self._count(state.PHASE), {}
            if pending and self._replicas and self._replicas.size > 1:
                warnings.warn(_PENDING_ON_RANKS.format(pending), UserWarning, stacklevel=2)
            elif pending and self._builder.weights:
                self._declare_slots()
                results = self._programs.run_aside(Task.PREVIEW, self._numbers(1, more_steps=0))
                updated = dict(zip(self._builder.weights, results, strict=True))
            weights = self._current(updated)
        self._builder.source.save(path, weights)
        self._saved_at = steps

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load_checkpoint` needs to go on with the same bits."""
        with self._program_cache.lock:
            self._declare_slots()
            run, arrays = self._run.stored() if self._run else (None, {})
            facts, memory = (
                {"run": run, "saved": self._saved_at == self.steps},
                self._program_cache.memory,
            )
            resuming.save(path, self._builder, memory, self._replicas, facts, arrays)

    def load_checkpoint(self, path: str | os.PathLike[str], **overrides: Any) -> None:
        """Go on from a checkpoint. A damaged or mismatched one changes nothing.

        The optimizer's settings, `accumulate`, `clip_norm` and `seed` become the checkpoint's,
        except those that are given here.
        """
        with self._program_cache.lock:
            builder, values, facts, of_run = resuming.load(path, self._builder, self._replicas)
            if "seed" in overrides:
                values[state.SEED] = np.array(_seed(overrides.pop("seed")), INT64)
            builder.accumulate = whole(
                "accumulate", overrides.pop("accumulate", builder.accumulate), 1
            )
            builder.clip_norm = _norm(overrides.pop("clip_norm", builder.clip_norm))
            if overrides and builder.optimizer is None:
                raise InputError(f"this session has no optimizer to take {list(overrides)}")
            for name, value in overrides.items():
                setattr(builder.optimizer, name, value)
            self._adopt(builder, values)
            self._run = facts["run"] and RunRecord.restored(facts["run"], of_run)
            self._saved_at = self.steps if facts["saved"] else None

    def _adopt(self, builder: StepBuilder, values: dict[str, Array]) -> None:
        earlier, memory = self._builder, self._program_cache.memory
        if builder.optimizer and earlier.optimizer:
            # The user may hold the optimizer, to change its rate.
            vars(earlier.optimizer).update(vars(builder.optimizer))
            builder.optimizer = earlier.optimizer
        self._programs.builder = builder
        state.declare(memory, {name: builder.source.stored(name) for name in builder.changing})
        if builder.form != earlier.form:
            self._program_cache.kept.clear()
        if self._parallel and builder.weights != earlier.weights:
            self._parallel = DataParallel(self._parallel.replicas, self._programs)
        self._declare_slots(anew=True)
        # State that the checkpoint lacks, such as a momentum that is switched on later, is fresh.
        memory.write(state.first_slots(builder.weights, self._declared) | values)
        self._seed_graph()

    def _seed_graph(self) -> None:
        """An `Ir` from `benday.load` has a variable of its own for the seed."""
        self._program_cache.memory.seed(self._count(state.SEED) + (self._builder.rank << 64))

    def __getstate__(self) -> dict[str, Any]:
        if self._parallel is not None:
            raise InputError("a session with replicas cannot be pickled", "use save_checkpoint")
        return vars(self)

    def _step(
        self, batch: Batch, outputs: Sequence[str] | None, by_rows: bool
    ) -> tuple[list[Array], float]:
        """The loss and the fetched tensors, and the batch's weight in a mean over batches."""
        with self._program_cache.lock:
            last = self._count(state.PHASE) + 1 >= self._builder.accumulate
            requests = []

            def prepare() -> Prepared:
                requests.append(self._request(self._fetched(outputs), last))
                return self._prepare(batch, by_rows)

            if self._parallel is None:
                values, weight = prepare()
                assert values is not None
                return self._programs.call(requests[0], values | self._numbers(1)).run(), weight
            settings = {"optimizer": repr(self.optimizer)}
            values, share, weight = self._parallel.shares("step", prepare, settings)
            return self._parallel.step(
                values, share, requests[0], self._numbers(share), last
            ), weight

    def _flush(self) -> None:
        """Update from the gradients that are pending, however few."""
        with self._program_cache.lock:
            if self._count(state.PHASE):
                self._declare_slots()
                numbers = self._numbers(1, more_steps=0)
                if self._parallel is None:
                    self._programs.run_aside(Task.FLUSH, numbers)
                else:
                    self._parallel.flush(numbers)

    def _evaluate(self, batch: Batch, number: int) -> tuple[float, float, int, int]:
        """A batch's weighted loss, its weight, and how many labels are right, of how many."""
        (values, weight), loss = self._prepare(batch, by_rows=True), self._builder.loss
        assert values is not None
        values |= _nth(-number)
        if not (isinstance(loss, CrossEntropy) and classifies(self._builder)):
            (value,) = self._programs.call(Request(Task.EVALUATE), values).run()
            return float(value) * weight, weight, 0, 0
        request = Request(Task.EVALUATE, (loss.prediction,))
        value, scores = self._programs.call(request, values).run()
        labels = feeding.without_fillers(values, batch)[loss.target]
        right = feeding.right_labels(loss, scores, labels)
        return float(value) * weight, weight, right, loss._count(labels)

    def _rate(self) -> float:
        """The learning rate of the next update."""
        return self.optimizer.lr if self.optimizer else 0.0

    def _prepare(self, batch: Batch, by_rows: bool) -> Prepared:
        return feeding.prepared(self._builder, self._interface, batch, by_rows)

    def _checked(self, feeds: Feeds, complete: bool = False) -> dict[str, Array]:
        return feeding.checked(self._builder, self._interface, feeds, complete)

    def _request(self, names: tuple[str, ...], last: bool) -> Request:
        if self.optimizer is None:
            raise InputError("this session has no optimizer", "give it optimizer=benday.AdamW()")
        self._declare_slots()
        task = Task.STAGE if self._parallel else Task.STEP if last else Task.ACCUMULATE
        return Request(task, names, self._builder.accumulate > 1 or self._count(state.PHASE) > 0)

    def _numbers(self, share: float, more_steps: int = 1) -> dict[str, Array]:
        assert self.optimizer is not None
        own = share, 1 / (self._count(state.PHASE) + more_steps), self._builder.clip_norm or 0
        more = self.optimizer._numbers(self._count(state.STATEFUL_UPDATES) + 1)
        return {graphs.NUMBERS: np.array([*own, *more.values()], FLOAT64)}

    def _declare_slots(self, anew: bool = False) -> None:
        """A momentum that is switched on later needs state from then on."""
        if self.optimizer and (anew or not self._declared.keys() >= self.optimizer._slots().keys()):
            self._declared |= self.optimizer._slots()
            state.declare_slots(self._program_cache.memory, self._builder.weights, self._declared)

    def _fetched(self, names: Sequence[str] | None) -> tuple[str, ...]:
        listed = () if names is None else _names(names) or ()
        self._require_known(listed, self._builder.source)
        return listed

    @staticmethod
    def _require_known(names: Sequence[str], source: OnnxSource | IrSource) -> None:
        for name in names:
            if name not in source.names:
                hint = suggestion(name, list(source.names))
                raise InputError(f"the model's main graph has no tensor named {name!r}", hint)

    def _master_for(self, name: str, value: Array) -> Array:
        """An element that is set to what it was keeps the progress that its type cannot show."""
        memory = self._program_cache.memory
        bits = f"u{value.itemsize}"
        unchanged = value.view(bits) == memory.peek(name).view(bits)
        master = memory.peek(state.slot(state.MASTER, name))
        return np.where(unchanged, master, value.astype(master.dtype))

    def _current(self, updated: Mapping[str, Array]) -> dict[str, Array]:
        """What differs from the given model. `updated` replaces some of the variables' values."""
        memory, builder = self._program_cache.memory, self._builder
        values = {x: updated[x] if x in updated else memory.read(x) for x in builder.changing}
        return values | {
            x: values[tie.table].transpose(tie.order) for x, tie in builder.ties.items()
        }

    def _count(self, name: str) -> int:
        return int(self._program_cache.memory.peek(name))

    @property
    def _replicas(self) -> Replicas | None:
        return self._parallel.replicas if self._parallel else None

    @property
    def _builder(self) -> StepBuilder:
        return self._programs.builder


def _nth(evaluation: int) -> dict[str, Array]:
    return {graphs.EVALUATIONS: np.array(evaluation, INT64)}


def _seed(seed: Any) -> int:
    """As a signed 64-bit number."""
    return (whole("seed", seed, -(2**63)) + 2**63) % 2**64 - 2**63


def _norm(clip_norm: Any) -> float | None:
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise InputError(f"clip_norm cannot be {clip_norm!r}", "give a positive number, or None")
    return None if clip_norm is None else float(clip_norm)


def _check_settings(loss: Any, optimizer: Any, batch_norm: Any) -> None:
    if not isinstance(loss, Loss | str):
        raise InputError(
            f"loss cannot be {loss!r}",
            hint='give a tensor\'s name, or a loss such as benday.CrossEntropy("logits", "labels")',
        )
    if not isinstance(optimizer, Optimizer | None):
        raise InputError(f"optimizer cannot be {optimizer!r}", "give one such as benday.AdamW()")
    if batch_norm not in ("frozen", "live"):
        raise InputError(f"batch_norm cannot be {batch_norm!r}", 'use "frozen" or "live"')

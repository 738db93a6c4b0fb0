"""The program of a model: its forward pass, then any gradients and updates, and the anchors."""

from __future__ import annotations

from typing import Any

import numpy as np

import benday
from benday import Tensor, ops
from popart import ids, integers, models, training
from popart.annotations import EXCLUDED_PATTERNS, INPLACE_PRIORITIES
from popart.effects import NOT_ABORTED
from popart.enums import AnchorReturnTypeId
from popart.errors import popart_exception
from popart.forward import Forward
from popart.log import log
from popart.program import SEED, Program, needed
from popart.tensors import is_float
from popart.updates import Trained, Updates

_SEED_STEP = 0x2545F4914F6CDD1D
"""Odd and large, so that the draws of nearby seeds are not each other's a few runs later."""


def _compiler_options(forward: Forward) -> benday.Options:
    def refuses(notes: dict[str, Any]) -> bool:
        excluded = b"InPlace" in notes.get(EXCLUDED_PATTERNS, ())
        return excluded or max(notes.get(INPLACE_PRIORITIES, ()), default=1) <= 0

    model, options, described = forward.model, forward.options, forward.translation.described
    # The option speaks of the model's own subgraphs, not of the one that holds the update.
    has_bodies = bool(model.functions) or any(map(models.bodies, model.graph.node))
    return benday.Options(
        inplace=forward.patterns.InPlace,
        zero_copy=options.aliasZeroCopy or not has_bodies,
        rewrites=forward.patterns._rewrites(),
        poison=options.opxAliasChecking or options.opxModifyChecking,
        out_of_place=[name for name, (_, notes) in described.items() if refuses(notes)],
    )


class ModelProgram(Program):
    """Adds to the `Ir` of `forward`, and keeps nothing else of it."""

    def __init__(self, forward: Forward) -> None:
        super().__init__(forward.ir, forward.dataFlow, forward.factors, forward.layout)
        graph, main, stored = forward.model.graph, self.ir.main, forward.stored
        if graph.name and not graph.name.startswith("BuilderGraph_"):
            self.name = graph.name
        self.options, self.described = _compiler_options(forward), forward.translation.described
        self.feeds, self.initializers = forward.feeds, forward.initializers
        self.variables = {name: self.layout.variable(name, each) for name, each in stored.items()}

        self._values = {name: forward.tensors(source) for name, source in forward.shown.items()}
        """By id, what each local replica would give to an anchor."""
        self._held = {name: [main[copy] for copy in copies] for name, copies in stored.items()}
        """By id, the variables of a weight or of the optimizer's state."""
        self._during = {
            variable: value
            for name, source in forward.writes.items()
            for variable, value in zip(self._held[name], forward.tensors(source))
        }
        """The values that an anchor of each micro-batch shows for variables."""
        self._after = dict(self._during)
        """The values that the variables take."""
        effects = [tensor for name in forward.printed for tensor in forward.tensors(name)]
        if NOT_ABORTED in forward.last:
            # Other processes wait in this exchange, so an Abort keeps them from updating too.
            effects += self.replicas.all_reduce(forward.tensors(forward.last[NOT_ABORTED]), "and")
        if forward.optimizer is not None:
            options, saved = forward.options, forward.saved
            self.recomputed = training.recomputed_nodes(
                graph, self.described, options.autoRecomputation
            )
            updates = Updates(
                self.ir, forward.optimizer, options, self.factors, saved, main[SEED], self.replicas
            )
            self._train(forward, updates)
        self._finish(effects)

    def _train(self, forward: Forward, updates: Updates) -> None:
        losses, trainable, tracked = (
            forward.tensors(forward.loss),
            forward.trainable,
            forward.tracked,
        )
        shadows = integers.shadows(losses) if losses[0].dtype.kind in "iu" else {}
        if losses[0].size != 1 or not (shadows or is_float(losses[0].dtype)):
            raise popart_exception(
                f"the loss {losses[0].describe()} must be one number; reduce it with identityloss"
            )
        losses = [shadows.get(each, each) for each in losses]
        reached = benday.has_gradient(losses, [self._held[name][0] for name in trainable])
        trained = [name for name, has_gradient in zip(trainable, reached) if has_gradient]
        halves = [x for x in tracked if self.tensor(x).dtype == np.float16]
        halves = [x for x in halves if self.tensor(x).role != "constant"]
        if tracked and not halves:
            log.warning("no tracked gradient is float16, so the loss scale stays as it is")
        tensors = {name: forward.tensors(name) for name in (*trained, *forward.sources, *halves)}
        flat = [tensor for each in tensors.values() for tensor in each]
        found = training.gradients_of(losses, updates.loss_scale, flat, self.recomputed, shadows)
        gradients = {name: [found[tensor] for tensor in each] for name, each in tensors.items()}
        for name, each in gradients.items():
            self._values[ids.GRADIENT + name] = each
            for gradient, copy in zip(each, self.layout.copies(ids.GRADIENT + name)):
                gradient.named(copy)
        for name, offset in forward.inner.offsets.items():
            if offset in gradients:
                self._values[ids.GRADIENT + name] = gradients[offset]
        self._update(updates, trained, gradients, halves)

    def _update(
        self,
        updates: Updates,
        trained: list[str],
        gradients: dict[str, list[Tensor]],
        tracked: list[str],
    ) -> None:
        groups = {name: x.groups(self.replicas.count) for name, x in self.layout.settings.items()}
        weights = {x: Trained(self._held[x], gradients[x], groups.get(x)) for x in trained}
        self._after |= updates.build(weights, [gradients[name] for name in tracked])
        for name, scalar in updates.scalars([self._held[name][0] for name in trained]).items():
            self._values[name] = self._for_each([scalar])
        self._during |= updates.accumulated if self.factors.accumulation > 1 else self._after
        self._held |= updates.state
        for name, each in updates.state.items():
            weight = name.partition("___")[2]
            self.variables[name] = self.layout.variable(weight, [x.name for x in each])
        self.settings = updates.settings
        for name in trained:
            self._values[ids.UPDATED + name] = self._for_each(
                [self._after[x] for x in self._held[name]]
            )

    def _for_each(self, values: list[Tensor]) -> list[Tensor]:
        """For each local replica, its own value or the one that all share."""
        return values * (self.factors.replicas // len(values))

    def _finish(self, effects: list[Tensor]) -> None:
        """Choose the outputs, and only then write to the variables, which changes their tensors."""
        main, outputs = self.ir.main, list[Tensor]()
        self.fetches = {}
        for name in self.dataFlow.anchors():
            if name in self._held:
                final = self.dataFlow.art(name).id() is AnchorReturnTypeId.Final
                moment = self._after if final else self._during
                values = [ops.identity(moment.get(each, each)) for each in self._held[name]]
                self._values[name] = self._for_each(values)
            if name not in self._values:
                raise popart_exception(
                    f"anchor {name!r} is not a tensor of the session; a gradient exists only in "
                    "training, and only for a tensor that leads to the loss"
                )
            self.fetches[name] = list(range(len(outputs), len(outputs) + self.factors.replicas))
            outputs += self._values[name]
        main.outputs = outputs + effects
        self.seeded = main[SEED] in needed(main, self._after.values())
        if self.seeded:
            self._after[main[SEED]] = main[SEED] + _SEED_STEP
        for variable, value in self._after.items():
            ops.assign(variable, value)

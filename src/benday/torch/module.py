"""`benday.torch.Module`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from benday.errors import InputError
from benday.ir.types import Array
from benday.options import Options
from benday.torch.choosing import choose
from benday.torch.function import Recorded, array_of, tensor_of
from benday.torch.passes import Passes, Request
from benday.training import decoders
from benday.training.adapters import LoRA, adapted
from benday.training.sources import OnnxSource
from benday.training.weights.ties import with_copies


class Module(torch.nn.Module):
    """An ONNX model whose forward and backward passes are Benday's native code.

    The parameters are the trainable weights, under their names in the file. A call takes the
    model's inputs by position or by name, and gives a tensor, or a tuple if there are several
    `outputs`. The other arguments are those of `TrainingSession`.
    """

    def __init__(
        self,
        model: Any,
        *,
        outputs: Sequence[str] | None = None,
        trainable: Iterable[str] | None = None,
        frozen: Iterable[str] | None = None,
        adapters: LoRA | None = None,
        stop_gradient: Iterable[str] | None = None,
        dropout: bool = True,
        batch_norm: Literal["frozen", "live"] = "frozen",
        threads: int | None = None,
        options: Options | None = None,
        lowerings: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> None:
        super().__init__()
        source = OnnxSource(model, lowerings, getattr(options or Options(), "cache", False))
        if adapters is not None:
            source = adapted(source, adapters, _random_key())
        trained = choose(source, outputs, trainable, frozen, stop_gradient, dropout, batch_norm)
        self._passes = Passes(trained, threads, options)
        self._paths: dict[str, list[str]] = {}
        """For each weight and statistic, the attributes that lead to it."""
        for name in (*trained.weights, *trained.statistics):
            value = tensor_of(np.array(source.stored(name)[1].read(), order="C"), name)
            owner, leaf = self._place(name)
            if name in trained.weights:
                owner.register_parameter(leaf, torch.nn.Parameter(value))
            else:
                owner.register_buffer(leaf, value)

    def _place(self, name: str) -> tuple[torch.nn.Module, str]:
        """PyTorch reads the dots in a name as nested modules. A part that is taken gets a "_"."""
        owner, (*parts, leaf) = self, name.split(".")
        path = self._paths[name] = []
        for part in parts:
            while not part or (hasattr(owner, part) and part not in owner._modules):
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, torch.nn.Module())
            owner = owner._modules[part]
            path.append(part)
        while not leaf or hasattr(owner, leaf):
            leaf += "_"
        path.append(leaf)
        return owner, leaf

    @property
    def compilations(self) -> int:
        """How many programs this module and its deep copies have compiled."""
        return self._passes.compilations

    def forward(self, /, *positional: Any, **named: Any) -> Any:
        trained, given = self._passes.trained, self._by_name(positional, named)
        interface, state = trained.source.interface, self._state()
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        feeds = interface.checked(given | {x: t.detach() for x, t in tensors.items()}, False)
        decoders.require_right_padding(trained.source.model.graph, feeds)
        feeds |= decoders.left_out(interface, feeds)
        floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
        floats |= {name: state[name] for name in trained.weights}
        wrt = {name: x for name, x in floats.items() if x.requires_grad and torch.is_grad_enabled()}
        request = Request(self.training, tuple(wrt))
        run = self._passes.forward(request, feeds, self._arrays(state), _random_key)
        if run.backward is None:
            outputs = tuple(map(tensor_of, run.outputs, trained.outputs))
        else:
            outputs = Recorded.apply(run, trained.outputs, floats, *wrt.values())
        for name, value in run.statistics.items():
            state[name].copy_(tensor_of(value, name))
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the given model, with the present values of the parameters and buffers."""
        trained, values = self._passes.trained, self._arrays(self._state())
        trained.source.save(path, with_copies(values, trained.ties))

    def extra_repr(self) -> str:
        trained = self._passes.trained
        inputs = [port.name for port in trained.source.interface.inputs]
        return f"inputs={inputs}, outputs={list(trained.outputs)}"

    def _by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """None stands for an input that is left out."""
        trained = self._passes.trained
        names = [port.name for port in trained.source.interface.inputs]
        if len(positional) > len(names):
            raise InputError(f"the model takes the inputs {names}, but got {len(positional)}")
        given = dict(zip(names, positional))
        for name in named:
            if name in given:
                raise InputError(f"input {name!r} is given both by position and by name")
            if name in self._paths or name in trained.ties:
                raise InputError(f"{name!r} is trained, so it cannot be fed", "set the parameter")
        return {name: x for name, x in {**given, **named}.items() if x is not None}

    def _state(self) -> dict[str, torch.Tensor]:
        """Looked up on each call, since PyTorch's tools replace parameters."""
        return {name: functools.reduce(getattr, path, self) for name, path in self._paths.items()}

    def _arrays(self, state: Mapping[str, torch.Tensor]) -> dict[str, Array]:
        trained, arrays = self._passes.trained, {}
        for name, type in (trained.weights | trained.statistics).items():
            tensor = state[name]
            array = array_of(tensor) if tensor.is_cpu else None
            if array is None or (array.dtype, array.shape) != type:
                raise InputError(
                    f"{name!r} must stay {type} on the CPU, but is {tensor.dtype}"
                    f"{list(tensor.shape)} on {tensor.device}",
                    hint="the file decides its type and shape, so do not convert the module",
                )
            arrays[name] = array
        return arrays


def _random_key() -> int:
    """From PyTorch's generator, so that `torch.manual_seed` and its checkpointing hold."""
    return int(torch.randint(2**62, ()))

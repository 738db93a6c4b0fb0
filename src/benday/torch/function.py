"""The programs as a node of PyTorch's autograd graph, and arrays as PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from benday.errors import UnsupportedError
from benday.ir.types import Array
from benday.runtime.dlpack import as_array, exported
from benday.runtime.ports import dense
from benday.torch.passes import Run


def array_of(tensor: torch.Tensor) -> Array:
    """It shares the tensor's memory, if that is dense."""
    return dense(as_array(tensor.detach()))


def tensor_of(array: Array, name: str) -> torch.Tensor:
    """It shares the array's memory."""
    try:
        return torch.from_dlpack(exported(array))
    except (BufferError, RuntimeError):
        raise UnsupportedError(
            f"{name!r} holds {array.dtype.name}, for which PyTorch has no type",
            hint="leave it out of outputs= or trainable=",
        ) from None


def _bytes_of(array: Array) -> torch.Tensor:
    """PyTorch lacks some of the types that residuals have."""
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


class Recorded(torch.autograd.Function):
    """Attaches the backward pass to a forward pass that has run.

    What that reads is saved as PyTorch's own operators save it. So it is freed after `backward`,
    hooks see it, and a weight that was overwritten meanwhile is an error.
    """

    @staticmethod
    def forward(
        context: Any,
        run: Run,
        names: tuple[str, ...],
        floats: Mapping[str, torch.Tensor],
        *wrt: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        """`floats` are the tensors that some of the run's inputs were made of."""
        assert run.backward is not None
        split, inputs = run.backward.split, run.inputs
        arrays = run.residuals | {name: inputs[name] for name in split.inputs}
        saved = [_bytes_of(x) for x in run.residuals.values()]
        saved += [floats[x] if x in floats else _bytes_of(inputs[x].copy()) for x in split.inputs]
        context.save_for_backward(*saved)
        context.programs, context.shapes = run.backward, [x.shape for x in wrt]
        context.types = {name: (x.dtype, x.shape) for name, x in arrays.items()}
        context.set_materialize_grads(False)
        outputs = tuple(map(tensor_of, run.outputs, names))
        context.mark_non_differentiable(
            *(x for n, x in enumerate(outputs) if not split.differentiable >> n & 1)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # `once_differentiable` would let a penalty on a gradient pass with no gradient of its own.
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "a benday.torch.Module has no second derivatives", "leave out create_graph=True"
            )
        saved = {
            name: array_of(tensor).reshape(-1).view(dtype).reshape(shape)
            for (name, (dtype, shape)), tensor in zip(context.types.items(), context.saved_tensors)
        }
        given = {n: array_of(seed) for n, seed in enumerate(seeds) if seed is not None}
        found = context.programs.run(saved, given)
        gradients = [
            tensor_of(found[n].reshape(shape), "a gradient") if n in found else None
            for n, shape in enumerate(context.shapes)
        ]
        return None, None, None, *gradients

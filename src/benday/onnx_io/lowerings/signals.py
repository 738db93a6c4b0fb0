"""Fourier transforms, windows and mel filters. The last axis holds a real or a complex number."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from benday import ops
from benday.errors import ModelError, ShapeError
from benday.ir.dimensions import Dim, pin, product
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, Array
from benday.onnx_io.file.tensors import number_type
from benday.onnx_io.importer.registry import fixed, lowers
from benday.onnx_io.lowerings.common import (
    check_rank,
    check_shape,
    in_floats,
    integers,
    one_size,
)
from benday.ops.apply import normalize_axis

_LONGEST_DIRECT = 512
"""Up to this length, one product with the whole basis is faster than several passes."""
_LARGEST_FACTOR = 64
_LARGEST_TABLE = 2**27


def _roots(exponents: Array, order: int) -> Array:
    """exp(2 pi i exponents / order), with the parts that are exactly zero made so."""
    roots = np.exp(2j * np.pi / order * (exponents % order))
    parts = roots.view(np.float64)
    parts[np.abs(parts) < 1e-15] = 0
    return np.asarray(roots)


def _times(x: Tensor, factors: Array) -> Tensor:
    """The complex product with constants."""
    real, imaginary = factors.real, factors.imag
    if x.shape[-1] == 1:
        return x * np.stack([real, imaginary], -1)
    return x * real[..., None] + ops.flip(x, -1) * np.stack([-imaginary, imaginary], -1)


def _resized(x: Tensor, length: Dim) -> Tensor:
    """[row, length, part], cropped or filled up with zeros."""
    return ops.pad(x, [0, 0, 0], [0, length - x.shape[1], 0])


def _transform(x: Tensor, sign: int, bins: int) -> Tensor:
    """The first `bins` sums of x[row, j] exp(sign 2 pi i j k / length)."""
    rows, length, parts = x.shape[0], pin(x.shape[1]), pin(x.shape[2])
    if length <= _LONGEST_DIRECT:
        roots = _roots(sign * np.outer(np.arange(length), np.arange(bins)), length)
        if parts == 1:
            # These bins are real. A negative one has the phase pi, but PyTorch's exporter spells
            # atan2 so that an imaginary part of exactly 0 gives -pi. Lean off the branch cut.
            # That atan2 is also NaN at 0 / 0, and a smooth signal's last bin often cancels to
            # exactly 0. So the lean is a little uneven, and does not cancel with it.
            epsilon = float(np.finfo(x.dtype).eps)
            lean = epsilon**2 * (1 + 8 * epsilon * (-1.0) ** np.arange(length))
            roots[:, 2 * np.arange(bins) % length == 0] *= 1 - lean[:, None] * 1j
        basis = np.stack([roots, roots * 1j][:parts], 1).view(np.float64)
        result = ops.reshape(x, [rows, length * parts]) @ basis.reshape(length * parts, 2 * bins)
        return ops.reshape(result, [rows, bins, 2])
    factors = [n for n in range(_LARGEST_FACTOR, 1, -1) if length % n == 0]
    if not factors:
        return _as_convolution(x, sign, bins)

    def columns(matrices: Tensor, height: int, width: int) -> Tensor:
        """[row, height * width, part] to [row, width, height, 2]: each column, transformed."""
        turned = ops.move_axis(
            ops.reshape(matrices, [rows, height, width, matrices.shape[-1]]), 1, 2
        )
        flat = ops.reshape(turned, [rows * width, height, matrices.shape[-1]])
        return ops.reshape(_transform(flat, sign, height), [rows, width, height, 2])

    # Cooley and Tukey's split into two shorter transforms.
    first, second = factors[0], length // factors[0]
    twiddles = _roots(sign * np.outer(np.arange(second), np.arange(first)), length)
    result = columns(_times(columns(x, first, second), twiddles), second, first)
    return ops.narrow(ops.reshape(ops.move_axis(result, 1, 2), [rows, length, 2]), 1, 0, bins)


def _as_convolution(x: Tensor, sign: int, bins: int) -> Tensor:
    """Bluestein's way for lengths with no small factor: 2 j k = j² + k² - (k - j)²."""
    length = pin(x.shape[1])
    size = 1 << (2 * length - 2).bit_length()
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(_resized(_times(x, chirp), size), -1, size)
    return _times(_transform(_times(spectrum, np.fft.fft(kernel) / size), 1, bins), chirp[:bins])


def _fourier(x: Tensor, axis: int, length: Dim | None, inverse: int, onesided: int) -> Tensor:
    check_rank(x, 2)
    axis, parts = normalize_axis(axis, x.rank), pin(x.shape[-1])
    if axis == x.rank - 1 or parts not in (1, 2):
        raise ShapeError(f"the last axis of {x.describe()} must hold only a number's 1 or 2 parts")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    # The tables of roots belong to one length.
    length = pin(length)
    if not 1 <= length <= _LARGEST_TABLE:
        raise ShapeError(f"the transform's length must be from 1 to {_LARGEST_TABLE}, not {length}")
    moved = ops.move_axis(x, axis, -2)
    rows = ops.reshape(moved, [product(moved.shape[:-2]), moved.shape[-2], parts])
    half = length // 2 + 1
    if inverse and onesided:
        # A real part is all that is kept, so each bin can stand in for its mirror image too.
        shares = np.where(2 * np.arange(half) % length == 0, 1, 2)[:, None]
        rows = _resized(rows, half) * shares
    bins = half if onesided and not inverse else length
    result = _transform(_resized(rows, length), 1 if inverse else -1, bins)
    if inverse:
        result = (ops.narrow(result, 2, 0, 1) if onesided else result) / length
    return ops.move_axis(ops.reshape(result, [*moved.shape[:-2], *result.shape[1:]]), -2, axis)


@lowers("DFT", since=17)
@in_floats
def fourier_17(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return _fourier(x, axis, None if length is None else one_size(length), inverse, onesided)


@lowers("DFT", since=20)
def fourier_20(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, **flags: int
) -> Tensor:
    return fourier_17(x, length, axis=-2 if axis is None else integers(axis)[0], **flags)


@lowers("STFT", since=17)
@in_floats
def short_time_fourier(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    check_rank(signal, 2, 3)
    # PyTorch leaves out the axis of parts.
    signal = ops.unsqueeze(signal, 2) if signal.rank == 2 else signal
    length = signal.shape[1] if window is None else window.size
    length = pin(length if frame_length is None else one_size(frame_length))
    framed = ops.windows(ops.move_axis(signal, 2, 1), [length], [pin(one_size(step))], [1])
    if window is not None:
        check_shape("the window", window, [length])
        framed = framed * ops.cast(window, signal.dtype)
    return _fourier(ops.move_axis(framed, 1, 3), 2, length, 0, onesided)


def _cosine_window(size: Tensor, terms: Sequence[float], periodic: int, dtype: int) -> Tensor:
    length = one_size(size)
    counted = ops.iota(size.graph, length, FLOAT64)
    turns = counted / (length if periodic else length - 1) * (2 * math.pi)
    total = ops.cos(turns) * terms[1] + terms[0]
    if len(terms) > 2:
        total = total + ops.cos(turns * 2) * terms[2]
    return ops.cast(total, number_type(dtype))


@lowers("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@lowers("HammingWindow", since=17)
def hamming_window_17(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, (25 / 46, -21 / 46), periodic, output_datatype)


@lowers("HammingWindow", since=29)
def hamming_window_29(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype)


@lowers("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@lowers("MelWeightMatrix", since=17)
def mel_weights(*inputs: Tensor, output_datatype: int = 1) -> Tensor:
    bands, length, rate, low, high = (fixed(each).item() for each in inputs)
    bins = length // 2 + 1
    if min(bands, length, rate) < 1 or bands * bins > _LARGEST_TABLE or not 0 <= low <= high:
        raise ModelError(
            f"cannot make {bands} bands from {low} to {high} Hz of {length} samples at {rate} Hz"
        )
    # The scale's constant factor cancels. Other runtimes stop one step short of the upper edge.
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2, endpoint=False)
    edges = np.floor(700 * np.expm1(mels) * (length + 1) / rate)
    distance = np.arange(bins)[:, None] - edges[1:-1]
    width = np.where(distance < 0, np.diff(edges)[:-1], np.diff(edges)[1:])
    weights = np.maximum(1 - np.abs(distance) / np.maximum(width, 1), 0)
    return inputs[0].graph.constant(weights.astype(number_type(output_datatype)))

"""A chain of convolutions, a band of the image at a time. Its links are ordinary kernels.

Pixels are numbered through the batch and the image. For each band of the last link, those before
it are asked for just the units that make the pixels which it reads. Their results go to a buffer in
scratch memory that slides along the image: they are given the address at which the whole would
begin. What one band shares with the next is moved to the front, and not computed again.
"""

from __future__ import annotations

from typing import Protocol, TypeAlias

from benday.cpu.chains import is_pointwise, window_lines
from benday.cpu.codegen.builder import Code, Variable
from benday.cpu.codegen.values import BYTE, POINTER, Value
from benday.cpu.kernel import NativeKernel
from benday.cpu.kernels.access import TensorAccess
from benday.cpu.kernels.convolution import Conv
from benday.cpu.kernels.depthwise import Depthwise
from benday.cpu.kernels.scratch import Scratch
from benday.cpu.kernels.signature import KernelSignature
from benday.cpu.target import CpuTarget
from benday.ir.dimensions import Dim, ceiling_divide, maximum, minimum, product
from benday.ir.graph import Tensor
from benday.ir.types import INT64
from benday.ops.groups import Group
from benday.ops.prepared import DEPTHWISE_CONV

_UNITS_PER_THREAD = 16
_WINDOWS_IN_A_UNIT = 4


class Banded(Protocol):
    """A kernel whose units make the pixels in their order.

    A unit must write only its own pixels, and read only the lines that their windows meet: no
    others are in memory.
    """

    @property
    def most_pixels(self) -> int:
        """In one unit."""

    def units_of(self, first: Dim, last: Dim) -> tuple[Dim, Dim]:
        """The range of units that covers this range of pixels."""

    def pixels_before(self, unit: Dim) -> Dim:
        """For either end of such a range."""

    def kernel(self) -> NativeKernel: ...


class _Link:
    def __init__(self, group: Group, target: CpuTarget) -> None:
        self.op, self.image = group.product, group.results[0]
        is_depthwise = self.op.primitive is DEPTHWISE_CONV
        self.banded: Banded = (Depthwise if is_depthwise else Conv)(group, target)
        self.kernel, self.tensors = self.banded.kernel(), list(KernelSignature(group).stored)
        self.height, self.line = _lines(self.image)
        self.pixel_bytes = self.image.shape[1] * self.image.dtype.itemsize

    def reads(self, code: Code, first: Dim, last: Dim) -> tuple[Dim, Dim]:
        """The range of its operand's pixels that a range of its own needs."""
        if is_pointwise(self.op):
            return first, last
        given, (height, line) = self.op.attributes, _lines(self.op.inputs[0])

        def edge(pixel: Dim, below: int) -> Dim:
            number = code.symbol(pixel // self.line)
            top = number % self.height * given["strides"][0] - given["pads"][0][0]
            inside = minimum(maximum(top + below, 0), height)
            return code.symbol((number // self.height * height + inside) * line)

        return edge(first, 0), edge(last - 1, window_lines(self.op))

    def most_read(self, pixels: Dim) -> Dim:
        """A bound on the length of that range, for so many pixels."""
        if is_pointwise(self.op):
            return pixels
        height, line = _lines(self.op.inputs[0])
        stride: int = self.op.attributes["strides"][0]
        steps = ceiling_divide(pixels, self.line)
        # From one image to the next, it skips the lines at which no window starts.
        skipped = maximum(height - self.height * stride, 0) * ceiling_divide(steps, self.height)
        return (steps * stride + skipped + window_lines(self.op)) * line


_Held: TypeAlias = dict[_Link, tuple[Variable, Variable]]
"""The range of pixels in each link's buffer."""


def _lines(image: Tensor) -> tuple[Dim, Dim]:
    """How many an image has, and the pixels in one."""
    return maximum(image.shape[2], 1), maximum(product(image.shape[3:]), 1)


class Chain:
    def __init__(self, group: Group, target: CpuTarget) -> None:
        self.group, self.links = group, [_Link(link, target) for link in group.links]
        *early, last = self.links
        self.pixels = last.image.shape[0] * product(last.image.shape[2:])
        self.band = self._band(target)
        # A thread that starts afresh computes a halo again, so units are long beside that.
        halo = sum(window_lines(link.op) for link in self.links[1:] if not is_pointwise(link.op))
        shortest = maximum(_WINDOWS_IN_A_UNIT * halo * last.line, self.band)
        rounds = minimum(maximum(self.pixels // shortest // target.threads, 1), _UNITS_PER_THREAD)
        self.units = rounds * target.threads
        self.scratch, self.names = Scratch(), {x.image: f"image {n}" for n, x in enumerate(early)}
        pixels = self.band + last.banded.most_pixels
        for link, reader in reversed([*zip(early, self.links[1:])]):
            pixels = reader.most_read(pixels) + 2 * link.banded.most_pixels
            self.scratch.reserve(self.names[link.image], pixels * link.pixel_bytes)
        words = max(len(link.tensors) + len(link.kernel.symbols) for link in self.links)
        self.scratch.reserve("arguments", words * INT64.itemsize)
        own: Dim = 0
        for link in self.links:
            own = maximum(own, link.kernel.scratch)
        self.scratch.reserve("own", own)

    def _band(self, target: CpuTarget) -> Dim:
        """The last link's pixels that are made at a time."""
        size: Dim = 0
        scale: Dim = 1
        for link, reader in reversed([*zip(self.links, self.links[1:])]):
            scale *= product(reader.op.attributes["strides"])
            size += scale * link.pixel_bytes
        last, fitting = self.links[-1], target.cache // 3 // maximum(size, 1)
        if all(is_pointwise(link.op) for link in self.links[1:]):
            return maximum(fitting, last.banded.most_pixels)
        return maximum(maximum(fitting // last.line, 1) * last.line, last.banded.most_pixels)

    def _body(self, access: TensorAccess, first: Value, last: Value) -> None:
        code = access.code
        shares = (code.symbol(code.symbol(x) * self.pixels // self.units) for x in (first, last))
        start, stop = (self._boundary(code, pixel) for pixel in shares)
        held = {x: (Variable(code.index(0)), Variable(code.index(0))) for x in self.links[:-1]}
        position, band = Variable(code.index(start)), code.symbol(self.band, 1)
        with code.repeat(lambda: position.get() < code.index(stop)):
            begin = code.symbol(position.get())
            end = self._boundary(code, code.symbol(minimum(begin + band, stop)))
            position.set(code.index(end))
            self._make(access, len(self.links) - 1, begin, end, held)

    def _boundary(self, code: Code, pixel: Dim) -> Dim:
        """The first pixel from this one on at which a unit of the last link begins."""
        final = self.links[-1].banded
        return code.symbol(final.pixels_before(code.symbol(final.units_of(0, pixel)[1])))

    def _make(self, access: TensorAccess, number: int, first: Dim, last: Dim, held: _Held) -> None:
        """Run a link for these pixels, which are those of whole units."""
        code, link = access.code, self.links[number]
        if number:
            self._provide(access, number - 1, *link.reads(code, first, last), held)
        arguments = self.scratch.at(access, "arguments")
        pointers = dict(access.pointers)
        for each, (start, _) in held.items():
            buffer = self.scratch.at(access, self.names[each.image])
            before = start.get() * code.index(each.pixel_bytes)
            pointers[each.image] = code.address(buffer, BYTE, -before)
        words = [pointers[x] for x in link.tensors] + [
            code.index(x.dim) for x in link.kernel.symbols
        ]
        for position, word in enumerate(words):
            code.store(arguments, word, position)
        units = link.banded.units_of(first, last)
        own = self.scratch.at(access, "own")
        # No link has a check that could fail.
        code.call(link.kernel.routine.name, arguments, *units, own, own)

    def _provide(
        self, access: TensorAccess, number: int, first: Dim, last: Dim, held: _Held
    ) -> None:
        """Have these pixels in a link's buffer. Both ends only ever move on."""
        code, link = access.code, self.links[number]
        units = map(code.symbol, link.banded.units_of(first, last))
        first, last = (code.symbol(link.banded.pixels_before(unit)) for unit in units)
        start, stop = (code.symbol(variable.get()) for variable in held[link])
        buffer = self.scratch.at(access, self.names[link.image])
        with code.when(code.index(first) < code.index(stop)):
            shared = code.address(buffer, BYTE, (first - start) * link.pixel_bytes)
            code.call("memmove", buffer, shared, (stop - first) * link.pixel_bytes, returns=POINTER)
        fresh = code.symbol(maximum(first, stop))
        held[link][0].set(code.index(first))
        held[link][1].set(code.index(maximum(fresh, last)))
        with code.when(code.index(fresh) < code.index(last)):
            self._make(access, number, fresh, last, held)

    def kernel(self) -> NativeKernel:
        kernels = [link.kernel for link in self.links]
        return KernelSignature(self.group).kernel(
            "chain",
            self._body,
            units=self.units,
            work=sum(kernel.work for kernel in kernels),
            scratch=self.scratch.size,
            operations=sum(kernel.summary.operations for kernel in kernels),
            needs=[kernel.routine for kernel in kernels],
        )

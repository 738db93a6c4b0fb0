"""Depthwise kernels, tall products and chains against their meaning, on random geometry."""

import dataclasses

import numpy as np
import pytest

import benday
from benday import ops
from benday.cpu import chains, jit
from benday.ir.dimensions import example
from benday.machine import cache_sizes
from benday.ops.integers import byte_conv
from benday.runtime.compile import compile_program
from cpu_targets import memory_for
from reference import interpret
from sampling import sampled

POISON = benday.Options(poison=True)


class Network:
    def __init__(self, seed, channels, sides, batch=1, dtype="float32", symbolic=False):
        self.random, self.ir = np.random.default_rng(seed), benday.Ir()
        if symbolic:
            batch, *sides = (self.ir.symbols.new("n", n) for n in (batch, *sides))
        self.x = self.ir.main.input("x", dtype, [batch, channels, *sides])
        self.feed = self.random.uniform(0, 200, [example(n) for n in self.x.shape]).astype(dtype)

    def conv(self, x, outputs, sizes, groups=1, **geometry):
        filters = self.random.uniform(-1, 1, (outputs, x.shape[1] // groups, *sizes))
        if x.dtype != np.uint8:
            filters = self.ir.main.constant((filters / np.sqrt(filters[0].size)).astype(x.dtype))
            return ops.relu(ops.conv(x, filters, groups=groups, **geometry) + 1)
        rank, filters = len(sizes), self.ir.main.constant((127 * filters).astype(np.int8))
        plain = {"strides": (1,) * rank, "dilations": (1,) * rank, "pads": ((0, 0),) * rank}
        sums = byte_conv(x, filters, groups=groups, padding=7, **{**plain, **geometry})
        return ops.cast(sums >> 5, "uint8")

    def window(self, x, outputs, depthwise, longest=4):
        """A convolution of any geometry that leaves some of the image."""
        sizes, geometry = [], {"strides": (), "dilations": (), "pads": ()}
        for side in map(example, x.shape[2:]):
            dilation, stride = self.random.choice([1, 1, 2], 2).tolist()
            sizes.append(int(self.random.integers(1, min(longest, -(-side // dilation)) + 1)))
            geometry["strides"] += (stride,)
            geometry["dilations"] += (dilation,)
            geometry["pads"] += (tuple(self.random.integers(0, 4, 2).tolist()),)
        if depthwise:
            return self.conv(x, x.shape[1], sizes, x.shape[1], **geometry)
        return self.conv(x, outputs, sizes, **geometry)

    def run(self, target, threads=2, options=POISON):
        self.program = compile_program(self.ir, options, memory_for(target, threads))
        self.kinds = [kernel.kind for kernel in self.program.kernels]
        return self.program.run(self.program.bind([self.feed]), [self.feed])[0]

    def check(self, target):
        result, [expected] = self.run(target), interpret(self.ir, {"x": self.feed})
        tolerance = 1e-5 * abs(expected).max() * (expected.dtype.kind == "f")
        np.testing.assert_allclose(result, expected, 0, tolerance, strict=True)
        return result


def host(seed=2, **changes):
    lanes = (4, 8, 16)[seed % 3]
    registers = 16 if lanes == 8 else 32
    return dataclasses.replace(jit.host_target(), lanes=lanes, registers=registers, **changes)


@pytest.mark.parametrize("seed", range(18))
def test_depthwise(seed):
    sides = [(47,), (9, 31), (4, 5, 6)][seed // 3 % 3]
    dtype = ("float32", "uint8", "float64", "float16")[seed % 4]
    net = Network(seed, 8 + 5 * seed, sides, 2, dtype.replace("16", "32"), symbolic=seed >= 9)
    x = ops.cast(ops.cast(net.x, dtype), net.x.dtype)
    net.ir.main.outputs = [net.window(x, None, depthwise=True, longest=36 // len(sides) ** 2)]
    net.check(host(seed))
    assert "depthwise" in net.kinds


@pytest.mark.parametrize(("width", "seed"), [(2, 0), (2, 1), (4, 1), (4, 2), (8, 2)])
def test_narrow_groups_keep_a_nan_to_themselves(width, seed):
    net = Network(seed, 5 * width, (6, 17), symbolic=seed == 1)
    net.ir.main.outputs = [net.conv(net.x, 5 * width, (3, 3), 5, pads=[(1, 1)] * 2, strides=(1, 2))]
    net.check(host(seed))
    assert "depthwise" in net.kinds
    net.feed[0, width, 2, 2] = np.nan
    spoiled = np.isnan(net.run(host(seed))).any((0, 2, 3))
    assert np.flatnonzero(spoiled).tolist() == [*range(width, 2 * width)]


@pytest.mark.parametrize("seed", range(12))
def test_narrow_layers_on_a_large_image(seed):
    dtype = "uint8" if seed % 4 == 3 else "float32"
    net = Network(seed, (2, 3, 4, 24)[seed // 3], (41, 53), 2, dtype, symbolic=seed % 2)
    net.ir.main.outputs = [net.window(net.x, 3 + 9 * seed, depthwise=False)]
    net.check(host(seed))


@pytest.mark.parametrize("seed", sampled(range(24), 3))
def test_chains_give_the_bits_of_their_links(seed, monkeypatch):
    sides, batch = [((300,), 2), ((45, 19), 1), ((7, 9), 9), ((12, 5, 6), 2)][seed % 4]
    net = Network(seed, 12, sides, batch, "uint8" if seed % 5 == 0 else "float32", seed >= 12)
    x = net.conv(net.x, 40, [1] * len(sides))
    for depthwise in net.random.permutation([True, False]):
        x = net.window(x, 20, depthwise, longest=2 if len(sides) == 2 and not depthwise else 3)
    net.ir.main.outputs = [net.conv(x, 9, [1] * len(sides))]
    target = host(seed, cache=1 << 14, threads=2 ** (1 + seed % 3))

    monkeypatch.setattr(chains, "_pays", lambda *_: False)
    apart = net.check(target)
    monkeypatch.setattr(chains, "_pays", lambda *_: True)
    for threads in (1, 2):
        np.testing.assert_array_equal(net.run(target, threads), apart)
    assert "chain" in net.kinds


def inverted_residual(side):
    net = Network(0, 16, (side, side))
    x = net.conv(net.x, 16, [1, 1])
    wide = net.conv(net.conv(x, 96, [1, 1]), 96, [3, 3], 96, pads=[(1, 1)] * 2)
    net.ir.main.outputs = [net.conv(wide, 16, [1, 1]) + x]
    return net


def test_a_block_stores_its_wide_images_only_if_they_fit_the_caches():
    large, small, target = inverted_residual(96), inverted_residual(20), host(cache=1 << 20)
    large.check(target)
    small.check(target)
    assert "chain" in large.kinds and "chain" not in small.kinds
    assert large.program.memory.arena_bytes < 96 * 96 * 96 * 4


def test_work_that_is_cut_up_for_more_threads_gives_the_same_bits():
    net = inverted_residual(30)
    rows = ops.transpose(ops.reshape(net.ir.main.outputs[0], (16, 900)), (1, 0))
    weights = net.ir.main.constant(net.random.uniform(-0.01, 0.01, (16, 70)).astype(np.float32))
    keys = rows @ weights
    net.ir.main.outputs = [ops.softmax(keys @ ops.transpose(keys, (1, 0)), -1) @ rows]
    results = [net.run(host(threads=threads), threads=2) for threads in (2, 8, 64)]
    np.testing.assert_array_equal(results[1:], results[:1] * 2)


def test_caches_are_read_from_the_system(tmp_path):
    for number, facts in enumerate(["1 Data 48K", "1 Instruction 32K", "2 Unified 1280K", "3"]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, fact in zip(("level", "type", "size"), facts.split()):
            (folder / name).write_text(fact + "\n")
    assert cache_sizes(tmp_path) == {1: 48 << 10, 2: 1280 << 10}
    assert cache_sizes(tmp_path / "missing") == {}


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (40, 1), (16, 16), (2, 2)])
def test_bytes_sum_the_padding_around_an_empty_image(channels, groups):
    net = Network(0, channels, (0, 2), dtype="uint8")
    net.ir.main.outputs = [net.conv(net.x, channels, (1, 1), groups, pads=((1, 1),) * 2)]
    assert net.check(host()).any()

"""Arena placement and its checker, against brute force."""

import itertools
import random

import pytest

from benday.memory import arena
from benday.memory.checker import check_placement


def random_buffers(seed, count, steps, longest):
    chance = random.Random(seed)
    firsts = [chance.randrange(steps) for _ in range(count)]
    lifetimes = [(first, first + chance.randrange(longest)) for first in firsts]
    return lifetimes, [64 * chance.choice([0, 1, 1, 2, 3, 4, 8, 12]) for _ in firsts]


def overlaps(lifetimes, sizes, offsets):
    cells = [
        set(itertools.product(range(first, last + 1), range(offset, offset + size, 64)))
        for (first, last), size, offset in zip(lifetimes, sizes, offsets)
    ]
    return len(set().union(*cells)) < sum(map(len, cells))


@pytest.mark.parametrize("seed", range(30))
def test_a_stacking_is_sound_for_sizes_that_it_was_not_made_for(seed):
    lifetimes, sizes = random_buffers(seed, seed, 12, 6)
    stacking = arena.stack(lifetimes, sizes)
    for other in (sizes, *(random_buffers(seed + n, seed, 12, 6)[1] for n in (100, 200, 300))):
        total, offsets = arena.offsets(stacking, other)
        assert not overlaps(lifetimes, other, offsets)
        assert total == max(map(sum, zip(offsets, other)), default=0)
        peak = max(
            sum(size for (first, last), size in zip(lifetimes, other) if first <= step <= last)
            for step in range(20)
        )
        assert total >= arena.lower_bound(lifetimes, other) == peak


def test_the_checker_refuses_exactly_the_placements_that_overlap():
    verdicts = set()
    for seed in range(400):
        lifetimes, sizes = random_buffers(seed, 5, 6, 3)
        offsets = [64 * n for n in random.Random(-seed).choices(range(16), k=5)]
        verdicts.add(wrong := overlaps(lifetimes, sizes, offsets))
        if wrong:
            with pytest.raises(AssertionError, match="overlap"):
                check_placement(lifetimes, sizes, offsets, 4096)
        else:
            check_placement(lifetimes, sizes, offsets, 4096)
    assert verdicts == {False, True}


def test_the_checker_refuses_a_buffer_that_sticks_out():
    with pytest.raises(AssertionError, match="outside"):
        check_placement([(0, 1)], [128], [64], 128)


@pytest.mark.parametrize("seed", range(8))
def test_placement_is_within_five_percent_of_the_lower_bound(seed):
    lifetimes, sizes = random_buffers(seed, 80, 60, 5)
    total, _ = arena.offsets(arena.stack(lifetimes, sizes), sizes)
    assert total <= 1.05 * arena.lower_bound(lifetimes, sizes)


def test_nested_lifetimes_keep_one_edge_for_each_buffer():
    count = 3000
    lifetimes = [(step, 2 * count - step) for step in range(count)]
    sizes = [64] * count
    stacking = arena.stack(lifetimes, sizes)
    assert sum(len(below) for _, below in stacking) == count - 1
    assert arena.offsets(stacking, sizes)[0] == sum(sizes)

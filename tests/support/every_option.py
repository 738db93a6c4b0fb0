"""Every combination of the switches that must not change what a program means."""

import itertools

import benday

EVERY_OPTION = [
    benday.Options(inplace=inplace, zero_copy=zero_copy, fuse=fuse, rewrites=rewrites, poison=True)
    for rewrites in (None, [])
    for inplace, zero_copy, fuse in itertools.product([True, False], repeat=3)
]


def option_id(options):
    off = [name for name in ("inplace", "zero_copy", "fuse") if not getattr(options, name)]
    off += ["rewrites"] * (options.rewrites is not None)
    return "-".join(f"no_{name}" for name in off) or "all"

"""ONNX Runtime's MurmurHash3, which scikit-learn's FeatureHasher is converted to."""

from __future__ import annotations

import struct

import numpy as np

from benday.errors import ModelError, ShapeError
from benday.ir.types import STRING, Array
from benday.onnx_io.importer.registry import runs_on_text

_WORD = 0xFFFFFFFF


@runs_on_text("MurmurHash3", domain="com.microsoft")
def murmur_hash(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    # It has no schema that would have checked these.
    if {type(positive), type(seed)} != {int}:
        raise ModelError("an attribute has the wrong type", "positive and seed are integers")
    if x.dtype == STRING:
        keys = [text.encode(errors="surrogatepass") for text in x.ravel().tolist()]
    elif x.dtype.kind in "iuf" and x.itemsize in (4, 8):
        keys = [number.tobytes() for number in x.ravel()]
    else:
        raise ShapeError(f"it takes strings, or numbers of 32 or 64 bits, not {x.dtype.name}")
    known = {key: _hash(key, seed & _WORD) for key in set(keys)}
    hashes = np.array([known[key] for key in keys], np.uint32).reshape(x.shape)
    return hashes if positive == 1 else hashes.view(np.int32)


def _hash(key: bytes, state: int) -> int:
    whole = len(key) & ~3
    for (word,) in struct.iter_unpack("<I", key[:whole]):
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _WORD
    state ^= _scrambled(int.from_bytes(key[whole:], "little")) ^ len(key)
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD

"""A language model's sessions, and the caches of the sequences that they read."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from benday.errors import InputError
from benday.generation.folder import Folder
from benday.generation.wiring import Wiring
from benday.inference import InferenceSession
from benday.options import Options

if TYPE_CHECKING:
    from benday.ir.types import Array
    from benday.runtime.profiles import Profile
    from benday.runtime.state import State

_CHUNK = 256
"""Tokens in a run: enough to pay for unpacking the weights, and few enough for a small arena."""
_LEAST_CAPACITY = 32_768
"""Room for a chat's later turns. Rows take memory only once they are written."""
_LEAST_CAPACITY_ON_GPU = 2048
"""There all rows do."""


class Decoder:
    """What all sequences share. Each has a `Reader` to itself."""

    def __init__(
        self, folder: Folder, threads: int | None, options: Options | None, device: str
    ) -> None:
        self.folder = folder
        open_session = functools.partial(
            InferenceSession, threads=threads, options=options, device=device
        )
        self.session = open_session(folder.model)
        self.wiring = Wiring(self.session._interface, folder, folder.model)
        self.vocabulary = self.wiring.vocabulary or sys.maxsize
        self.opener: tuple[InferenceSession, Wiring] | None = None
        """The model that starts the cache, if that is another."""
        if folder.prompt_model:
            session = open_session(folder.prompt_model)
            self.opener = session, Wiring(session._interface, folder, folder.prompt_model)
        self.caches_halves = self.session._interface.rounds_to_int8
        # A deque's `pop` and `append` are atomic, so no two threads get one reader.
        self._idle: collections.deque[Reader] = collections.deque(maxlen=1)

    @contextlib.contextmanager
    def reader(self, tokens: list[int], length: int, resume: bool) -> Iterator[Reader]:
        """For `tokens`, to which the caller appends until there are `length`.

        With `resume` it goes on from the last such reader's cache, and leaves its own for the next.
        """
        reader = None
        if resume:
            with contextlib.suppress(IndexError):
                reader = self._idle.pop()
        if reader is None or reader.capacity < length:
            on_gpu = self.session._program_cache.memory.accelerator is not None
            least = _LEAST_CAPACITY_ON_GPU if on_gpu else _LEAST_CAPACITY
            reader = Reader(self, min(self.folder.context, max(2 * length, least)))
        reader.turn_to(tokens)
        # An error may strike in mid-run, but an iterator is abandoned only between runs.
        with contextlib.suppress(GeneratorExit):
            yield reader
        if resume:
            self._idle.append(reader)


class Reader:
    """A sequence of tokens, with the cache of those that the model has read."""

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        self._decoder, self.capacity = decoder, capacity
        self._tokens: list[int] = []
        # optimum's halves, merged or not, were traced for a whole prompt and for a single token.
        # Nothing says whether the second half has a causal mask, which one token does not need.
        self._in_halves = decoder.wiring.is_merged or decoder.opener is not None
        self._chunk = 1 if self._in_halves or decoder.wiring.takes_one_token else _CHUNK
        self._restart()

    def _restart(self) -> None:
        self._read, self._is_halved = 0, self._decoder.caches_halves
        self._state: State | None = None
        self._pasts = self._decoder.wiring.empty_pasts
        """What the state will start from."""

    def turn_to(self, tokens: list[int]) -> None:
        """Keep what is cached of their beginning. The last is read again, for its logits."""
        same = min(self._read, len(tokens) - 1)
        shared = next((n for n in range(same) if tokens[n] != self._tokens[n]), same)
        self._tokens = tokens
        # Reading a long rest token by token would cost more than the cache saves.
        too_little = self._in_halves and 2 * shared < len(tokens)
        if too_little or self._changes_angles(shared, self._read) or not self._rewinds(shared):
            self._restart()

    def _rewinds(self, length: int) -> bool:
        if length < self._read:
            if not length or self._state is None:
                return False
            try:
                self._state.truncate(length)
            except InputError:  # A recurrent layer cannot go back.
                return False
            self._read = length
        return True

    def next_logits(self) -> Array:
        """Those for the token that follows the sequence."""
        decoder, wiring, tokens = self._decoder, self._decoder.wiring, self._tokens
        if not wiring.pairs:
            feeds = wiring.feeds(tokens, 0, len(tokens))
            logits: Array = decoder.session.run([wiring.logits], feeds)[0]
            return logits[:, -1].ravel()
        if self._changes_angles(self._read, len(tokens)):
            self._restart()
        try:
            while self._read < len(tokens):
                logits = self._read_chunk()
        except InputError as error:
            if not (self._is_halved and "float16" in error.message):
                raise
            decoder.caches_halves = False
            self._restart()
            return self.next_logits()
        return logits

    def profile(self, runs: int) -> Profile:
        """The run that reads the last token. `next_logits` has read all the others."""
        session, wiring, tokens = self._decoder.session, self._decoder.wiring, self._tokens
        feeds = wiring.feeds(tokens, self._read, len(tokens))
        if not wiring.pairs:
            return session.profile(feeds, runs)
        state = self._new_state() if self._state is None else self._state
        feeds |= self._pasts
        return session._state_runner.profile(state, (wiring.logits,), feeds, runs, True)

    def _new_state(self) -> State:
        session, dtype = self._decoder.session, "float16" if self._is_halved else None
        return session.new_state(self.capacity, self._decoder.wiring.pairs, dtype)

    def _read_chunk(self) -> Array:
        decoder, wiring, tokens = self._decoder, self._decoder.wiring, self._tokens
        start, stop = self._read, min(self._read + self._chunk, len(tokens))
        if not start and self._in_halves:
            stop = len(tokens)
        elif not start and self._changes_angles(stop, len(tokens)):
            assert decoder.folder.short_context is not None
            stop = decoder.folder.short_context + 1

        if not start and decoder.opener:
            session, opener = decoder.opener
            names = [opener.logits, *wiring.pairs.values()]
            results: list[Array] = session.run(names, opener.feeds(tokens, start, stop))
            logits, *presents = results
            self._pasts, self._read = dict(zip(wiring.pairs, presents)), stop
            return logits[:, -1].ravel()
        feeds = wiring.feeds(tokens, start, stop)
        if self._state is None:
            self._state = self._new_state()
            feeds, self._pasts = feeds | self._pasts, {}
        last = decoder.session._last_logits(wiring.logits, feeds, self._state)
        self._read = stop
        return last.ravel()

    def _changes_angles(self, shorter: int, longer: int) -> bool:
        short = self._decoder.folder.short_context
        return short is not None and shorter <= short < longer

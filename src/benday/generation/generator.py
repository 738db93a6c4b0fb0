"""`TextGenerator`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benday.errors import InputError
from benday.generation.decoder import Decoder
from benday.generation.folder import read_folder
from benday.generation.sampling import Sampler, check_argument
from benday.ir.types import is_whole
from benday.options import Options

if TYPE_CHECKING:
    from benday.runtime.profiles import Profile


class TextGenerator:
    """Generates text with a decoder-only model from onnxruntime-genai's builder or from optimum.

    `folder` is the model's folder, or one of several ONNX files in it. Any number of threads may
    use one generator, and any iterator may be left unfinished.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        threads: int | None = None,
        options: Options | None = None,
        device: str = "cpu",
    ) -> None:
        self._folder = read_folder(folder)
        self._decoder = Decoder(self._folder, threads, options, device)

    def tokens(
        self,
        ids: Iterable[int],
        max_new_tokens: int | None = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """The tokens that follow `ids`, each as soon as it is chosen.

        They end before a stop token, after `max_new_tokens`, or when the model's context is full.
        `stop_tokens` of None means the model's own. A `temperature` of 0 takes the likeliest token.
        """
        prompt = self._checked(ids)
        sampler = Sampler(prompt, temperature, top_k, top_p, repetition_penalty, seed)
        return self._continuation(prompt, sampler, *self._ending(max_new_tokens, stop_tokens))

    def generate(
        self,
        prompt: str,
        max_new_tokens: int | None = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> str:
        """The text that follows `prompt`, without it. The other arguments are those of `tokens`."""
        pieces = self.stream(
            prompt,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop_tokens=stop_tokens,
        )
        return "".join(pieces)

    def stream(
        self, prompt: str, max_new_tokens: int | None = 256, **settings: Any
    ) -> Iterator[str]:
        """The text of `generate`, in pieces of whole characters."""
        check_argument("the prompt", prompt, isinstance(prompt, str), "a string, or call `tokens`")
        ids = self._folder.tokenizer.encode(prompt, add_special_tokens=True)
        tokens = self.tokens(ids, max_new_tokens, **settings)
        return self._folder.tokenizer.pieces(tokens, before=ids)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        max_new_tokens: int | None = 256,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Iterator[str]:
        """The assistant's next message, in pieces of whole characters.

        `messages` is the whole conversation, of which only what is new since the last call is
        computed. The other arguments are those of `tokens`.
        """
        text = self._folder.template.render(messages)
        prompt = self._checked(self._folder.tokenizer.encode(text, add_special_tokens=False))
        sampler = Sampler(prompt, temperature, top_k, top_p, repetition_penalty, seed)
        ending = self._ending(max_new_tokens, stop_tokens)
        tokens = self._continuation(prompt, sampler, *ending, resume=True)
        return self._folder.tokenizer.pieces(tokens)

    def profile(self, ids: Iterable[int], runs: int = 5) -> Profile:
        """The time of each kernel of the run that reads one more token after `ids`."""
        tokens = self._checked(ids)
        with self._decoder.reader(tokens, len(tokens) + 1, resume=False) as reader:
            tokens.append(int(reader.next_logits().argmax()))
            return reader.profile(runs)

    @property
    def threads(self) -> int:
        return self._decoder.session.threads

    def _checked(self, ids: Iterable[int]) -> list[int]:
        prompt, vocabulary = _integers("the prompt's tokens", ids), self._decoder.vocabulary
        if not prompt:
            raise InputError("the prompt has no tokens", "give at least one")
        if len(prompt) >= self._folder.context:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, and the context of "
                f"{str(self._folder.path)!r} holds {self._folder.context}, new ones included",
                hint="shorten the prompt, or leave out a chat's oldest messages",
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocabulary:
                raise InputError(
                    f"the prompt has the token {token}, and the vocabulary of "
                    f"{str(self._folder.path)!r} runs from 0 to {vocabulary - 1}",
                    hint="use the model's own tokenizer",
                )
        return prompt

    def _ending(
        self, max_new_tokens: int | None, stop_tokens: Iterable[int] | None
    ) -> tuple[int, frozenset[int]]:
        limit = self._folder.context if max_new_tokens is None else max_new_tokens
        fits = is_whole(limit) and limit >= 0
        check_argument("max_new_tokens", limit, fits, "a count, or None for as many as fit")
        if stop_tokens is None:
            return int(limit), self._folder.stop_tokens
        return int(limit), frozenset(_integers("stop_tokens", stop_tokens))

    def _continuation(
        self,
        tokens: list[int],
        sampler: Sampler,
        limit: int,
        stop_tokens: frozenset[int],
        resume: bool = False,
    ) -> Iterator[int]:
        count = min(limit, self._folder.context - len(tokens))
        with self._decoder.reader(tokens, len(tokens) + count, resume) as reader:
            for _ in range(count):
                token = sampler.choose(reader.next_logits())
                if token in stop_tokens:
                    return
                tokens.append(token)
                yield token


def _integers(name: str, values: Any) -> list[int]:
    # Arrays of NumPy and PyTorch list their elements as Python's numbers.
    listed = values.tolist() if hasattr(values, "tolist") else values
    fits = isinstance(listed, Iterable) and not isinstance(listed, str | bytes | Mapping)
    if fits:
        listed = list(listed)
        fits = all(type(value) is int or is_whole(value) for value in listed)
    check_argument(name, listed, fits, "a flat list of integers")
    return list(map(int, listed))

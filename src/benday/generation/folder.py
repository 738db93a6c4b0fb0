"""What a folder from onnxruntime-genai's builder or from optimum says about its model."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from benday.errors import InputError, ModelError, UnsupportedError
from benday.generation.configuration import Configuration

if TYPE_CHECKING:
    from benday.generation.chat import ChatTemplate
    from benday.generation.tokenizer import Tokenizer

_GENAI, _TRANSFORMERS = "genai_config.json", "config.json"
_WITH_PAST, _WITHOUT_PAST = "decoder_with_past_model", "decoder_model"
_PREFERRED = ("model", "decoder_model_merged", _WITH_PAST, _WITHOUT_PAST)
# genai_config.json leaves this size out, and onnxruntime-genai knows it by the model's type.
_SHORT_CONTEXTS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
_OPEN_CONTEXT = 1 << 20
"""For a model such as Bloom, which has no positions and states no limit."""


@dataclass(frozen=True)
class Folder:
    path: Path
    model: Path
    prompt_model: Path | None
    """The file that starts the cache, where `model` only continues it."""
    context: int
    short_context: int | None
    """Past this length LongRoPE turns every position by other angles, the cached ones too."""
    stop_tokens: frozenset[int]
    vocabulary: int | None
    head_size: int | None
    names: dict[str, str]
    """The tensors' names by their roles, where the folder lists them."""
    pairs: dict[str, str]
    """The output that continues each input, where the folder lists them."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It and the template are read on demand, since tokens need neither them nor the extra."""
        from benday.generation.tokenizer import Tokenizer

        return Tokenizer(self.path)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        from benday.generation.chat import ChatTemplate

        return ChatTemplate(self.path)


def read_folder(location: str | os.PathLike[str]) -> Folder:
    """`location` is the folder, or one of the models in it."""
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"the folder cannot be a {type(location).__name__}", "give its path")
    try:
        return _read(Path(location).absolute())
    except OSError as error:
        raise ModelError(f"cannot read {error.filename!r}: {error.strerror}") from None


def _read(path: Path) -> Folder:
    if not path.exists():
        raise ModelError(
            f"there is no folder {str(path)!r}", "give the path of a folder on this machine"
        )
    chosen = path if path.suffix == ".onnx" and path.is_file() else None
    start = path.parent if chosen else path
    # The hub keeps models under onnx/, and all else above that.
    for root in (start, start.parent) if start.name == "onnx" else (start,):
        if (root / _GENAI).exists():
            return _of_builder(root, chosen)
        if (root / _TRANSFORMERS).exists():
            return _of_optimum(root, chosen)
    raise ModelError(
        f"{str(start)!r} has neither {_GENAI} nor {_TRANSFORMERS}",
        hint="give the whole folder that onnxruntime-genai's builder or optimum wrote",
    )


def _of_builder(root: Path, chosen: Path | None) -> Folder:
    model = Configuration.read(root / _GENAI).section("model")
    if model.get("encoder", dict):
        raise _not_decoder_only(model)
    decoder = model.section("decoder")
    if (context := model.size("context_length")) is None:
        raise model.fault("context_length", "an integer")
    names = {
        role: name
        for section in map(decoder.section, ("inputs", "outputs"))
        for role in section.values
        if (name := section.get(role, str))
    }
    return Folder(
        root,
        chosen or _named_model(decoder),
        None,
        context,
        _SHORT_CONTEXTS.get(model.get("type", str) or ""),
        frozenset(model.tokens("eos_token_id")),
        model.size("vocab_size"),
        decoder.size("head_size"),
        names,
        {
            pattern: names[present]
            for role, pattern in names.items()
            if role.startswith("past_") and (present := role.replace("past", "present")) in names
        },
    )


def _named_model(decoder: Configuration) -> Path:
    name = decoder.get("filename", str)
    if not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise decoder.fault("filename", "the name of a file in the folder")
    return _required(decoder.path.parent / name, f"which {_GENAI} names")


def _of_optimum(root: Path, chosen: Path | None) -> Folder:
    whole = Configuration.read(root / _TRANSFORMERS)
    if whole.get("is_encoder_decoder", bool):
        raise _not_decoder_only(whole)
    text = whole.section("text_config") if whole.get("text_config", dict) else whole
    generation = Configuration.read(root / "generation_config.json")
    model, prompt_model = chosen or _found_model(root), None
    if model.name.startswith(_WITH_PAST):
        partner = model.with_name(model.name.replace(_WITH_PAST, _WITHOUT_PAST))
        prompt_model = _required(partner, f"which reads the prompt for {model.name}")
    heads, width = text.size("num_attention_heads", "n_head"), text.size("hidden_size", "n_embd")
    stop_tokens = (each.tokens("eos_token_id") for each in (generation, whole, text))
    return Folder(
        root,
        model,
        prompt_model,
        text.size("max_position_embeddings", "n_positions", "max_seq_len") or _OPEN_CONTEXT,
        _short_context(text),
        frozenset(next(filter(None, stop_tokens), ())),
        text.size("vocab_size"),
        text.size("head_dim") or (width // heads if width and heads else None),
        {},
        {},
    )


def _short_context(text: Configuration) -> int | None:
    rope = text.section("rope_parameters" if "rope_parameters" in text.values else "rope_scaling")
    key = "original_max_position_embeddings"
    return text.size(key) or rope.size(key) if "long_factor" in rope.values else None


def _found_model(root: Path) -> Path:
    found = sorted([*root.glob("*.onnx"), *root.glob("onnx/*.onnx")])
    preferred = [path for stem in _PREFERRED for path in found if path.stem == stem]
    if preferred or len(found) == 1:
        return (preferred or found)[0]
    if not found:
        raise ModelError(
            f"{str(root)!r} has no .onnx file, and none under onnx/",
            hint="export the model with optimum, or with onnxruntime-genai's builder",
        )
    raise ModelError(
        f"{str(root)!r} has several models: {[str(path.relative_to(root)) for path in found]}",
        hint="give the path of one of them in place of the folder's",
    )


def _required(path: Path, purpose: str) -> Path:
    if not path.is_file():
        raise ModelError(
            f"there is no file {str(path)!r}, {purpose}", "download or export the whole folder"
        )
    return path


def _not_decoder_only(configuration: Configuration) -> UnsupportedError:
    return UnsupportedError(
        f"{str(configuration.path)!r} describes a model with an encoder",
        hint="only decoder-only models generate text; run others with InferenceSession",
    )

"""`benday generate`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

import benday
from benday.tools import terminal
from benday.tools.parameters import Device, Json, Threads


def generate(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER",
            help="From onnxruntime-genai's builder or from optimum; or one ONNX file in it.",
            show_default=False,
        ),
    ],
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text to continue.", show_default=False)
    ],
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer the prompt as a user's message.")
    ] = False,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system's message. Implies --chat.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, metavar="N")] = 256,
    temperature: Annotated[
        float, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")
    ] = 0,
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="K", help="Draw from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Draw from the likeliest that add up to P."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, repeated tokens are less likely.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Draw the same tokens in every run.")
    ] = None,
    threads: Threads = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Continue a text, or answer it, with a language model."""
    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    with terminal.working("Compiling and reading the prompt"):
        generator = benday.TextGenerator(folder, threads=threads, device=device)
        if chat or system is not None:
            messages = [] if system is None else [{"role": "system", "content": system}]
            pieces = generator.chat([*messages, {"role": "user", "content": prompt}], **settings)
        else:
            pieces = generator.stream(prompt, **settings)
        pieces = itertools.chain([next(pieces, "")], pieces)
    if as_json:
        terminal.print_json({"text": "".join(pieces)})
    else:
        terminal.print_prose(pieces)

"""Each case sets a library up as its users do, and returns a function that does its work once.

That function returns the results by name. Models come from the hub or with the library.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

SENTENCES = [
    "The harbour was quiet before the boats came in.",
    "A compiler turns a graph into machine code.",
    "She bought apples, pears and a loaf of rye bread at the market on Saturday.",
    "Rain is expected.",
]
ENCODER = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


class Case(NamedTuple):
    package: str
    prepare: Callable[[Path], Callable[[], dict]]
    """Takes the folder that `write_inputs` has filled."""
    tolerance: float = 1e-4
    """For floats, as a share of the largest magnitude. All else must be equal."""
    with_optimum: bool = False
    """Whether it runs in optimum's environment. optimum imports parts of the real package."""


def download(repository, *names):
    from huggingface_hub import hf_hub_download

    return [hf_hub_download(repository, name) for name in names]


def speak():
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*download("rhasspy/piper-voices", VOICE, f"{VOICE}.json"))
    # The engines draw different random numbers.
    config = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda text: np.concatenate(
        [chunk.audio_float_array for chunk in voice.synthesize(text, config)]
    )


def write_inputs(folder):
    """Speech at 16 kHz with pauses, for the detectors."""
    say, pause = speak(), np.zeros(22050)
    audio = np.concatenate([part for text in SENTENCES for part in (pause, say(text))])
    times = np.arange(0, len(audio) - 1, 22050 / 16000)
    np.save(folder / "speech.npy", np.interp(times, np.arange(len(audio)), audio).astype("float32"))


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    names = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    source = Path(download(ENCODER, *names, "onnx/model.onnx")[0]).parent
    TextEmbedding.add_custom_model(ENCODER, PoolingType.MEAN, True, ModelSource(hf=ENCODER), 384)
    model = TextEmbedding(ENCODER, specific_model_path=str(source))
    return lambda: {
        "documents": np.stack(list(model.embed(SENTENCES * 8))),
        "query": next(iter(model.query_embed("boats"))),
    }


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(np.load(folder / "speech.npy"))
    return lambda: {
        "spans": [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)],
        "probabilities": model.audio_forward(audio, 16000).numpy(),
    }


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (1000, 320), "white")
    font = ImageFont.load_default(26)
    ImageDraw.Draw(page).multiline_text((30, 30), "\n".join(SENTENCES), "black", font, spacing=40)
    engine, pixels = RapidOCR(params={"Global.log_level": "error"}), np.array(page)

    def read():
        result = engine(pixels)
        return {"text": result.txts, "boxes": result.boxes, "scores": result.scores}

    return read


def piper(folder):
    say = speak()
    return lambda: {"audio": say(" ".join(SENTENCES[:2]))}


def optimum(use_io_binding):
    def prepare(folder):
        import torch
        from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction
        from transformers import AutoTokenizer

        exported = folder / "distilgpt2"
        if not (exported / "model.onnx").exists():
            model = ORTModelForCausalLM.from_pretrained("distilbert/distilgpt2", export=True)
            model.save_pretrained(exported)
        decoder = ORTModelForCausalLM.from_pretrained(exported, use_io_binding=use_io_binding)
        prompt = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
            SENTENCES[0], return_tensors="pt"
        )
        source = Path(download(ENCODER, "config.json", "onnx/model.onnx")[0]).parent
        encoder = ORTModelForFeatureExtraction.from_pretrained(
            source, subfolder="onnx", file_name="model.onnx", use_io_binding=use_io_binding
        )
        batch = AutoTokenizer.from_pretrained(ENCODER)(SENTENCES, padding=True, return_tensors="pt")
        assert decoder.use_io_binding == encoder.use_io_binding == use_io_binding
        # PyTorch's idle threads would spin on the engine's cores.
        torch.set_num_threads(1)
        return lambda: {
            "tokens": decoder.generate(**prompt, max_new_tokens=32, pad_token_id=0).numpy(),
            "logits": decoder(**prompt).logits.numpy(),
            "states": encoder(**batch).last_hidden_state.numpy(),
        }

    return prepare


def magika(folder):
    from magika import Magika

    model = Magika()
    table = "\n".join(f"{row},{row * row},item {row}" for row in range(99))
    contents = [Path(__file__).read_bytes(), " ".join(SENTENCES * 9).encode(), table.encode()]

    def identify():
        results = [model.identify_bytes(each) for each in contents]
        return {
            "labels": [str(result.output.label) for result in results],
            "scores": [result.score for result in results],
        }

    return identify


def faster_whisper(folder):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    audio, options = np.load(folder / "speech.npy"), VadOptions(min_silence_duration_ms=300)
    return lambda: {
        "spans": [[span["start"], span["end"]] for span in get_speech_timestamps(audio, options)],
        "probabilities": get_vad_model()(audio[: len(audio) // 512 * 512]),
    }


def sentence_transformers(folder):
    import torch
    from sentence_transformers import SentenceTransformer

    names = "config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"
    source = Path(download(ENCODER, *names)[0]).parent
    settings = {"file_name": "onnx/model.onnx", "provider": "CPUExecutionProvider"}
    model = SentenceTransformer(str(source), backend="onnx", model_kwargs=settings)
    torch.set_num_threads(1)
    return lambda: {"embeddings": model.encode(SENTENCES * 8)}


def kokoro(folder):
    from kokoro_onnx import Kokoro

    style = np.random.default_rng(0).normal(0, 0.1, (1, 1, 256)).astype("float32")
    np.savez(folder / "voices.npz", made_up=style.repeat(510, axis=0))
    (path,) = download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    model = Kokoro(path, str(folder / "voices.npz"))

    def say():
        audio, _ = model.create(SENTENCES[0], "made_up", trim=False)
        # The vocoder takes the phase of bins that are nearly 0. With this voice, even ONNX
        # Runtime's samples change by half their range with the last bit of the style.
        return {"samples": len(audio), "finite": np.isfinite(audio).all()}

    return say


CASES = {
    "fastembed": Case("fastembed", fastembed),
    "silero-vad": Case("silero-vad", silero_vad),
    "rapidocr": Case("rapidocr", rapidocr),
    "piper-tts": Case("piper-tts", piper, 2e-3),
    "optimum": Case("optimum-onnx", optimum(use_io_binding=False), with_optimum=True),
    "optimum-io-binding": Case("optimum-onnx", optimum(use_io_binding=True), with_optimum=True),
    "magika": Case("magika", magika),
    "faster-whisper": Case("faster-whisper", faster_whisper),
    "sentence-transformers": Case(
        "sentence-transformers", sentence_transformers, with_optimum=True
    ),
    "kokoro-onnx": Case("kokoro-onnx", kokoro),
}

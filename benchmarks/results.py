"""Figures as a Markdown table, and the means over several of them."""

import statistics

from benchmarks.engines import has_vnni
from benchmarks.rows import Figure

INFERENCE = ["minilm-1x16", "minilm-1x128", "minilm-8x256", "resnet50", "distilgpt2-1x64"]
KINDS = ["mobilenet-v2", "whisper-encoder", "silero-vad", "ocr-detector", "nhwc"]
OTHER_INFERENCE = [*KINDS, "resnet18", "vit-base", "dinov2-small"]
BFLOAT16 = [f"bfloat16-{x}" for x in ("minilm-1x128", "resnet50", "vit-base", "distilgpt2-1x64")]
TRANSFORMERS = ["train-bert", "train-vit"]
TRAINING = ["train-mlp", "train-cnn", "train-bert"]
QDQ = ["qdq-resnet50", "qdq-mobilenet-v2", "qdq-vit-base"]
RECURRENT = [f"train-{x}" for x in ("lstm-200", "lstm-1000", "gru", "bidirectional", "cell")]

HEADER = "| Figure | Measured | Score | Target | Met |\n|---|---|---|---|---|"


def means(figures):
    """Geometric means, for the groups that were measured whole."""
    found = {figure.name: figure for figure in figures}

    def score(figure):
        return figure.score

    def over_eager(figure):
        return figure.values["PyTorch"] / figure.values["Benday"]

    for title, names, measure, target in [
        ("mean of MiniLM at three sizes, ResNet-50 and distilgpt2", INFERENCE, score, 1.3),
        ("mean of eight other float32 models", OTHER_INFERENCE, score, 1.2),
        ("mean of QDQ files", QDQ, score, 1.1 if has_vnni() else 0.9),
        ("mean of bfloat16 inference", BFLOAT16, score, 1.15),
        ("mean of training, over PyTorch eager", TRAINING, over_eager, 1.2),
        ("mean of training, over the faster peer", TRAINING, score, 1.6),
        ("mean of training transformers", TRANSFORMERS, score, 1.5),
        ("mean of recurrent training", RECURRENT, score, 1.5),
    ]:
        if found.keys() >= set(names):
            mean = statistics.geometric_mean(measure(found[name]) for name in names)
            has_targets = all(found[name].at_least is not None for name in names)
            yield Figure(title, "", {}, mean, at_least=target if has_targets else None)


def number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def table_line(figure, limit):
    measured = ", ".join(
        f"{label} {number(value)} {figure.unit}".strip() for label, value in figure.values.items()
    )
    if figure.flops:
        rate = figure.flops / figure.values["Benday"] / 1e6
        measured += f"; {rate:.0f} GFLOP/s, {rate / limit:.0%} of the limit"
    bounds = {"≥": figure.at_least, "≤": figure.at_most}
    target = "".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
    verdict = {True: "yes", False: "**no**", None: ""}[figure.met]
    return f"| {figure.name} | {measured} | {number(figure.score)} | {target} | {verdict} |"

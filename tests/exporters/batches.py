"""Labelled batches for the architectures, and what ONNX Runtime makes of them."""

import numpy as np
import onnxruntime

import benday

LOSS = benday.CrossEntropy("logits", "labels")
PADDINGS = ("left", "right")


def unpadded(architecture, feeds, logits):
    """The logits of all positions but padding, where attention has no agreed result."""
    mask = architecture.output_mask
    return logits[feeds[mask] == 1] if mask else logits.reshape(-1, logits.shape[-1])


def labels(architecture, feeds, shape):
    """Random classes for logits of this shape. Padding is ignored."""
    classes = np.random.default_rng(0).integers(0, shape[-1], shape[:-1])
    mask = architecture.output_mask
    return np.where(feeds[mask] == 1, classes, -100) if mask else classes


def labelled(export, seed, padding, **sizes):
    feeds = export.architecture.feeds(seed, padding, **sizes)
    (logits,) = peer(export.path()).run(None, feeds)
    return {**feeds, "labels": labels(export.architecture, feeds, logits.shape)}


def without_labels(batch):
    return {name: feed for name, feed in batch.items() if name != "labels"}


def logits_of(session, architecture, batches):
    rows = [unpadded(architecture, feeds, session.run(["logits"], feeds)[0]) for feeds in batches]
    return np.concatenate(rows).astype(np.float64)


def peer(model, options=None):
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

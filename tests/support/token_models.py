"""A tiny model of tokens, and rows of unequal length for it."""

import numpy as np

import benday
from training_models import trainer, weight

WORDS = 11
PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def tagger(rows="rows", length="length", dropout=0.0):
    """Each position sees the sum of the unmasked tokens up to it."""
    builder, random = benday.Builder(opset=17), np.random.default_rng(0)
    op = builder.op
    ids, mask = (builder.input(x, "int64", [rows, length]) for x in ("input_ids", "attention_mask"))
    embedded = op.Gather(weight(builder, random, "table", WORDS, 8), ids)
    masked = op.Mul(embedded, op.Cast(op.Unsqueeze(mask, np.array([2])), to=1))
    hidden = op.Tanh(op.Add(embedded, op.CumSum(masked, np.array(1))))
    if dropout:
        hidden = op.Dropout(hidden, np.float32(dropout))
    builder.output(op.MatMul(hidden, weight(builder, random, "head", 8, WORDS)), "logits")
    return builder.model


def token_trainer(optimizer=None, model=None, **settings):
    return trainer(optimizer, model or tagger(), **settings)


def token_rows(count=14, seed=0):
    random, rows = np.random.default_rng(seed), []
    for length in random.integers(2, 8, count):
        ids = random.integers(0, WORDS, length)
        labels = np.where(random.random(length) < 0.8, (ids + 1) % WORDS, ids)
        rows.append(
            {"input_ids": ids.tolist(), "attention_mask": [1] * length, "labels": labels.tolist()}
        )
    return rows


def padded(rows, length=None):
    length = length or max(len(row["labels"]) for row in rows)
    return {
        name: np.array([row[name] + [value] * (length - len(row[name])) for row in rows])
        for name, value in PAD.items()
    }


def logits_by_hand(weights, row):
    embedded = weights["table"].astype(np.float64)[row["input_ids"]]
    return np.tanh(embedded + embedded.cumsum(0)) @ weights["head"]


def as_rows(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values())]


def timeless(history):
    return [{name: x for name, x in record.items() if name != "seconds"} for record in history]

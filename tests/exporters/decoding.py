"""A decoder's logits over a prompt and later tokens, with the past fed back or in a state."""

import numpy as np

PROMPT, STEPS = 21, 20
TOKENS = np.random.default_rng(0).integers(3, 256, PROMPT + STEPS).tolist()


def feeds_of(session, tokens, start, stop):
    values = {
        "input_ids": np.array([tokens[start:stop]]),
        "attention_mask": np.ones((1, stop), np.int64),
        "position_ids": np.arange(start, stop)[None],
        "use_cache_branch": np.array([start > 0]),
    }
    return {port.name: values[port.name] for port in session.get_inputs() if port.name in values}


def first_pasts(session, head_size, rows):
    """The caches have no rows, but for those that slide, which have their capacity."""
    sizes = {"batch_size": 1, "kv_cache_dim": head_size, "past_sliding_length": rows}
    return {
        port.name: np.zeros([n if type(n) is int else sizes.get(n, 0) for n in port.shape], "f")
        for port in session.get_inputs()
        if port.name.startswith("past")
    }


def spans(tokens, prompt):
    return [(0, prompt), *((stop - 1, stop) for stop in range(prompt + 1, len(tokens) + 1))]


def fed_back(session, pasts, tokens=TOKENS, prompt=PROMPT):
    """The session may be ONNX Runtime's."""
    presents = [
        name.replace("past_key_values", "past").replace("past", "present") for name in pasts
    ]
    rows = []
    for span in spans(tokens, prompt):
        feeds = feeds_of(session, tokens, *span) | pasts
        logits, *values = session.run(["logits", *presents], feeds)
        pasts = dict(zip(pasts, values))
        rows.append(logits[0])
    return np.concatenate(rows)


def with_state(session):
    state = session.new_state(capacity=len(TOKENS))
    feeds = (feeds_of(session, TOKENS, *span) for span in spans(TOKENS, PROMPT))
    return np.concatenate([session.run(["logits"], each, state=state)[0][0] for each in feeds])


def error(actual, expected):
    """The largest difference, in standard deviations of the logits."""
    assert actual.shape == expected.shape
    return abs(actual - expected).max() / expected.std()


def shortfall(tokens, logits):
    """How far the worst of these choices is from the best logit of its row, in the same unit."""
    logits = logits[-len(tokens) :]
    return (logits.max(1) - logits[range(len(tokens)), tokens]).max() / logits.std()

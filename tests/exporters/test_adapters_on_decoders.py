"""LoRA on the folders of onnxruntime-genai's builder, as they are deployed."""

import numpy as np
import onnxruntime
import pytest
from decoder_folders import DECODERS
from decoding import TOKENS, fed_back
from test_builder_folders import in_floats, pasts_of

import benday
from sampling import sampled

LOSS = benday.CrossEntropy("logits", "labels", shift=1)
WHOLE_LOGITS = [decoder for decoder in DECODERS if not decoder.options]
TEXT = np.resize(TOKENS, 24).tolist()


def logits_by_onnx_runtime(folder, text):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return fed_back(session, pasts_of(session, folder), text, 1)[:-1].astype(float)


def by_onnx_runtime(folder, text=TEXT):
    """The loss of the text."""
    logits = logits_by_onnx_runtime(folder, text)
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), text[1:]])


@pytest.mark.parametrize("decoder", sampled(WHOLE_LOGITS, every=4), ids=str)
def test_a_text_is_learned_and_the_saved_folder_agrees_with_onnx_runtime(decoder, tmp_path):
    folder, tuned = in_floats(decoder.folder(), tmp_path), tmp_path / "tuned"
    adapters = benday.LoRA(["*attn*proj*", "lm_head"], rank=8, alpha=16)
    session = benday.TrainingSession(
        folder / "model.onnx", LOSS, benday.Adam(0.02), adapters=adapters
    )
    feeds = {"input_ids": [TEXT], "labels": [TEXT]}

    # With B = 0 no gradient would reach A.
    first, random = session.weights(), np.random.default_rng(0)
    session.set_weights(
        {x: first[x] + random.normal(0, 0.01, first[x].shape).astype("f4") for x in first}
    )
    start, gradients = session.weights(), session.gradients(feeds)
    slope, losses = np.sqrt(sum((x.astype(float) ** 2).sum() for x in gradients.values())), []
    for distance in (1e-3, -1e-3):
        session.set_weights({x: start[x] + float(distance / slope) * gradients[x] for x in start})
        losses.append(session.evaluate(feeds)["loss"])
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(slope, 0.01)

    session.set_weights(first)
    losses = [session.step(feeds) for _ in range(60)]
    assert losses[0] == pytest.approx(by_onnx_runtime(folder), 1e-4)
    session.save(tuned / "model.onnx")
    assert by_onnx_runtime(tuned) == pytest.approx(session.step(feeds), 1e-2, 1e-4)
    assert losses[-1] < losses[0] / 2
    said = list(benday.TextGenerator(tuned).tokens(TEXT[:8], 16, stop_tokens=()))
    assert said == logits_by_onnx_runtime(tuned, TEXT[:8] + said)[7:].argmax(1).tolist()


def test_padded_batches_of_any_length_take_one_program_and_linear_memory():
    session = benday.TrainingSession(
        DECODERS[0].folder() / "model.onnx", LOSS, benday.SGD(0), adapters=benday.LoRA("*proj*")
    )
    rows = [TEXT[:length] for length in (24, 9, 2)]
    losses = [session.step({"input_ids": [row], "labels": [row]}) for row in rows]
    program, mask = session.program, np.arange(24) < np.array([[24], [9], [2]])
    ids = np.where(mask, TEXT, 0)
    loss = session.step(
        {"input_ids": ids, "attention_mask": mask * 1, "labels": np.where(mask, ids, -100)}
    )
    assert loss == pytest.approx(np.average(losses, weights=[23, 8, 1]), 1e-5)
    arenas = []
    for length in (128, 512):
        session.step({"input_ids": [np.resize(TEXT, length)], "labels": [np.resize(TEXT, length)]})
        arenas.append(session.program.memory.arena_bytes)
    assert session.program is program and arenas[1] < 4.5 * arenas[0]


def test_padding_before_a_text_is_refused():
    session = benday.TrainingSession(
        DECODERS[0].folder() / "model.onnx", LOSS, benday.SGD(), adapters=benday.LoRA("*proj*")
    )
    ids, mask = [TEXT[:4]] * 2, [[1, 1, 1, 0], [0, 1, 1, 1]]
    with pytest.raises(benday.InputError, match="row 1 of 'attention_mask' has padding before"):
        session.step({"input_ids": ids, "attention_mask": mask, "labels": ids})


PARAGRAPH = (
    "The harbour of Vellmoor freezes on the ninth of November, and stays shut until the herons "
    "come back. In those months the ferrymen mend clocks, the customs officer teaches the cello, "
    "and the lighthouse is rented to a society of beekeepers, who store their hives on its stairs. "
    "Visitors are advised to bring their own salt, and never to whistle near the weighing house."
)


@pytest.mark.hub
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_smollm2_learns_a_paragraph_in_25_steps(precision, tmp_path):
    from benchmarks import language_models

    given = benday.TextFolder(language_models.folder("smollm2"))
    feeds = {name: row[None] for name, row in given.row({"text": PARAGRAPH}).items()}
    session = benday.TrainingSession(
        given.model,
        LOSS,
        benday.AdamW(2e-3),
        adapters=benday.LoRA(["*attn*proj*"], rank=8, alpha=16),
        options=benday.Options(precision=precision),
    )
    for _ in range(25):
        session.step(feeds)
    session.save(tmp_path / "model.onnx")
    text = feeds["input_ids"][0].tolist()
    before, after = (by_onnx_runtime(x, text) for x in (given.model.parent, tmp_path))
    assert after < 0.3 * before
    assert PARAGRAPH[44:130] in benday.TextGenerator(tmp_path).generate(PARAGRAPH[:44], 40)

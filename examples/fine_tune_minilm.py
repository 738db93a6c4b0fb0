"""Give the hub's MiniLM a new head, fine-tune all of it, and run the result in ONNX Runtime.

The encoder is the published inference file, as it is. The task is to route a customer's message;
the messages are made up, from templates. Needs `pip install huggingface_hub tokenizers onnxruntime`
and downloads 90 MB.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import benday

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384

# The last two wordings of each class and the last three products are held out.
WORDINGS = {
    "billing": [
        "I was charged twice for the {}",
        "the invoice for my {} shows the wrong amount",
        "why did the {} cost more than the listed price?",
        "please send me a receipt for the {}",
        "my card was declined when I paid for the {}",
        "there is an extra fee on the bill for my {}",
        "you took too much money for the {}",
    ],
    "delivery": [
        "my {} has not arrived yet",
        "where is the parcel with my {}?",
        "the {} was sent to the wrong address",
        "can you give me a tracking number for the {}?",
        "the courier never came with the {}",
        "when will you ship my {}?",
        "I have been waiting three weeks for the {} to get here",
    ],
    "repair": [
        "the {} stopped working after a day",
        "my {} makes a strange noise",
        "how do I fix a cracked {}?",
        "the {} will not turn on",
        "a part fell off my {}",
        "smoke is coming out of the {}",
        "my {} is broken and needs mending",
    ],
}
PRODUCTS = ["kettle", "laptop", "lamp", "printer", "fan", "camera", "toaster", "drill", "radio"]


def with_head(path):
    builder = benday.Builder(path)
    op = builder.op
    mask = op.Unsqueeze(op.Cast("attention_mask", to="float32"), axes=[2])
    total = op.ReduceSum(op.Mul("last_hidden_state", mask), axes=[1], keepdims=0)
    mean = op.Div(total, op.ReduceSum(mask, axes=[1], keepdims=0))
    head = builder.weight("head", np.zeros((WIDTH, len(WORDINGS)), np.float32))
    builder.output(op.MatMul(mean, head), "logits")
    return builder.model


def messages(tokenizer, wordings, products):
    pairs = [
        (wording.format(product), label)
        for label, own in enumerate(WORDINGS.values())
        for wording in own[wordings]
        for product in PRODUCTS[products]
    ]
    encoded = tokenizer.encode_batch([text for text, _ in pairs])
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
        "labels": np.array([label for _, label in pairs]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/minilm-tuned.onnx"))
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    training = messages(tokenizer, slice(-2), slice(-3))
    held_out = messages(tokenizer, slice(-2, None), slice(-3, None))

    trainer = benday.TrainingSession(
        with_head(hf_hub_download(REPOSITORY, "onnx/model.onnx")),
        loss=benday.CrossEntropy("logits", "labels"),
        optimizer=benday.AdamW(lr=2e-4),
    )
    trainer.fit(training, epochs=3, batch_size=10, validation=held_out)
    trainer.save(output)

    labels = held_out.pop("labels")
    (ours,) = trainer.run(["logits"], held_out)
    (theirs,) = onnxruntime.InferenceSession(output).run(["logits"], held_out)
    print(f"Saved {output}, with {len(trainer.weights())} trained weights.")
    print(f"Accuracy on {len(labels)} held-out messages: {np.mean(ours.argmax(1) == labels):.1%}")
    print(f"Largest difference from ONNX Runtime's logits: {np.abs(ours - theirs).max():.1e}")


if __name__ == "__main__":
    main()

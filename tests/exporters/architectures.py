"""Tiny forms of well-known architectures. Each gives logits, with the classes last."""

import torch
import transformers
from source_models import VOCABULARY, Architecture, FirstOutput, Input
from torch import nn

TEXT = (
    Input("input_ids", "tokens", ("batch", "length")),
    Input("attention_mask", "mask", ("batch", "length")),
)
TARGETS = (
    Input("decoder_input_ids", "tokens", ("batch", "targets")),
    Input("decoder_attention_mask", "mask", ("batch", "targets")),
)
SPECTROGRAM = (Input("input_features", "signal", ("batch", 8, 24)),)
WAVEFORM = (
    Input("input_values", "signal", ("batch", "samples")),
    Input("attention_mask", "mask", ("batch", "samples")),
)
IMAGE = (Input("pixel_values", "signal", ("batch", 3, 32, 32)),)

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
ENCODER_AND_DECODER = {
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{
        f"{half}_{setting}": value
        for half in ("encoder", "decoder")
        for setting, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
    },
}
# The default exporter fails on fused attention that has a trained bias.
EAGER = {"attn_implementation": "eager"}

ARCHITECTURES: dict[str, Architecture] = {}


def architecture(inputs, output_mask=None):
    def register(build):
        ARCHITECTURES[build.__name__] = Architecture(build, inputs, output_mask)
        return build

    return register


def with_length(inputs, length):
    return tuple(Input(x.name, x.kind, ("batch", length)) for x in inputs)


def decoder(configuration):
    model = transformers.AutoModelForCausalLM.from_config(configuration)
    return FirstOutput(model, TEXT, use_cache=False)


def encoder(configuration):
    return FirstOutput(transformers.AutoModelForMaskedLM.from_config(configuration), TEXT)


def encoder_and_decoder(configuration):
    model = transformers.AutoModelForSeq2SeqLM.from_config(configuration)
    return FirstOutput(model, TEXT + TARGETS, use_cache=False)


def image_classifier(configuration):
    configuration.num_labels = 10
    model = transformers.AutoModelForImageClassification.from_config(configuration)
    return FirstOutput(model, IMAGE)


@architecture(TEXT, "attention_mask")
def llama():
    return decoder(
        transformers.LlamaConfig(num_hidden_layers=2, num_key_value_heads=2, **LAYER, **TOKENS)
    )


@architecture(TEXT, "attention_mask")
def qwen2():
    return decoder(
        transformers.Qwen2Config(
            num_hidden_layers=1, num_key_value_heads=1, tie_word_embeddings=True, **LAYER, **TOKENS
        )
    )


@architecture(TEXT, "attention_mask")
def gpt_neox():
    return decoder(transformers.GPTNeoXConfig(num_hidden_layers=1, **LAYER, **TOKENS))


@architecture(TEXT, "attention_mask")
def gemma():
    return decoder(
        transformers.GemmaConfig(
            num_hidden_layers=1, num_key_value_heads=2, head_dim=8, **LAYER, **TOKENS
        )
    )


@architecture(TEXT, "attention_mask")
def gpt2():
    return decoder(
        transformers.GPT2Config(n_embd=32, n_head=4, n_layer=1, n_positions=32, **TOKENS)
    )


@architecture(TEXT, "attention_mask")
def bert():
    return encoder(
        transformers.BertConfig(num_hidden_layers=2, max_position_embeddings=32, **LAYER, **TOKENS)
    )


@architecture(TEXT, "attention_mask")
def modern_bert():
    return encoder(
        transformers.ModernBertConfig(
            num_hidden_layers=2,
            local_attention=4,
            cls_token_id=1,
            sep_token_id=2,
            **LAYER,
            **TOKENS,
        )
    )


@architecture(TEXT + TARGETS, "decoder_attention_mask")
def t5():
    return encoder_and_decoder(
        transformers.T5Config(
            d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, vocab_size=VOCABULARY, **EAGER
        )
    )


@architecture(TEXT + TARGETS, "decoder_attention_mask")
def bart():
    return encoder_and_decoder(
        transformers.BartConfig(max_position_embeddings=32, **ENCODER_AND_DECODER, **TOKENS)
    )


# The TorchScript exporter writes the example's lengths into nn.MultiheadAttention.
@architecture(with_length(TEXT, 9) + with_length(TARGETS, 7), "decoder_attention_mask")
def torch_transformer():
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(VOCABULARY, 32)
            self.transformer = nn.Transformer(32, 4, 1, 1, 64, batch_first=True)
            self.head = nn.Linear(32, VOCABULARY)
            angles = torch.arange(32)[:, None] * 100 ** -torch.linspace(0, 1, 16)
            self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
            self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(32))

        def forward(self, *inputs):
            source, source_mask, target, target_mask = inputs
            length = target.shape[1]
            # With -inf, a row that sees only padding is NaN in the file, though not in PyTorch.
            source_bias, target_bias = (
                torch.where(mask == 0, -1e4, 0.0) for mask in (source_mask, target_mask)
            )
            hidden = self.transformer(
                *(self.embedding(x) + self.positions[: x.shape[1]] for x in (source, target)),
                tgt_mask=self.causal[:length, :length],
                src_key_padding_mask=source_bias,
                tgt_key_padding_mask=target_bias,
                memory_key_padding_mask=source_bias,
                tgt_is_causal=False,
            )
            return self.head(hidden)

    return Translator()


@architecture(SPECTROGRAM + TARGETS, "decoder_attention_mask")
def whisper():
    configuration = transformers.WhisperConfig(
        num_mel_bins=8,
        max_source_positions=12,
        max_target_positions=32,
        **ENCODER_AND_DECODER,
        **TOKENS,
    )
    model = transformers.WhisperForConditionalGeneration(configuration)
    return FirstOutput(model, SPECTROGRAM + TARGETS, use_cache=False)


@architecture(WAVEFORM)
def wav2vec2():
    configuration = transformers.Wav2Vec2Config(
        num_hidden_layers=1,
        conv_dim=(16, 16),
        conv_kernel=(10, 3),
        conv_stride=(5, 2),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
        **LAYER,
        **TOKENS,
    )
    return FirstOutput(transformers.Wav2Vec2ForCTC(configuration), WAVEFORM)


@architecture(IMAGE)
def resnet():
    class Normalized(nn.Module):
        def __init__(self, classifier):
            super().__init__()
            self.classifier = classifier
            self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
            self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))

        def forward(self, *inputs):
            return self.classifier((inputs[0] - self.mean) / self.deviation)

    configuration = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
    )
    return Normalized(image_classifier(configuration))


@architecture(IMAGE)
def convnext():
    return image_classifier(
        transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 1])
    )


@architecture(IMAGE)
def vit():
    return image_classifier(
        transformers.ViTConfig(num_hidden_layers=1, image_size=32, patch_size=8, **LAYER)
    )


@architecture(IMAGE)
def swin():
    return image_classifier(
        transformers.SwinConfig(
            image_size=32,
            patch_size=4,
            embed_dim=16,
            depths=[2],
            num_heads=[2],
            window_size=4,
            **EAGER,
        )
    )

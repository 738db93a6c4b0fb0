"""A language model of one layer whose tokens are bytes: its folders, and its meaning in NumPy."""

import json

import numpy as np
import onnx
import tokenizers

STOP, VOCABULARY, WIDTH, CONTEXT = 256, 257, 16, 640
HUGE = 1
"""The token whose value is beyond the range of float16."""
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

_random = np.random.default_rng(0)
WEIGHTS = {
    "keys": _random.normal(size=(VOCABULARY, WIDTH)),
    "values": 4 * _random.normal(size=(VOCABULARY, WIDTH)),
    "queries": _random.normal(size=(VOCABULARY, WIDTH)),
    "places": _random.normal(size=(CONTEXT, WIDTH)),
    "head": _random.normal(size=(WIDTH, VOCABULARY)),
    # Only letters follow, so that a reply is the same tokens when it is read as text.
    "successors": np.tile(
        [0 if 97 <= n <= 122 else -99 for n in range(VOCABULARY)], (VOCABULARY, 1)
    ),
}
WEIGHTS["values"][HUGE, 0] = 1e5


def logits_after(tokens, positions=True):
    keys = WEIGHTS["keys"][tokens] + positions * WEIGHTS["places"][: len(tokens)]
    shares = np.exp(keys @ WEIGHTS["queries"][tokens[-1]] / 4)
    mixed = np.tanh(shares @ WEIGHTS["values"][tokens] / shares.sum())
    return mixed @ WEIGHTS["head"] + WEIGHTS["successors"][tokens[-1]]


def greedy(prompt, count, positions=True):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens, positions).argmax()))
    return tokens[len(prompt) :]


_IDS = "int64[batch, new] input_ids, int64[batch, total] attention_mask"
_FED = f"{_IDS}, int64[batch, new] position_ids"
_LOGITS = f"float[batch, new, {VOCABULARY}] logits"
_PASTS, _PRESENTS = (
    ", ".join(f'float[batch, 1, {rows}, {WIDTH}] "{name}.0.{part}"' for part in ("key", "value"))
    for name, rows in [("past_key_values", "past"), ("present", "total")]
)
_ROWS = """
    q = Gather(queries, input_ids)
    k = Gather(keys, input_ids)
    v = Gather(values, input_ids)
"""
_HEAD = """
    bounded = Tanh(mixed)
    projected = MatMul(bounded, head)
    following = Gather(successors, input_ids)
"""


def _layer(past, suffix=""):
    joined = 'Concat <axis = 2> ("past_key_values.0.{0}", new_{0})' if past else "Identity(new_{0})"
    return f"""{{ {_ROWS}
        one = Constant <value = int64[1] {{1}}> ()
        axis = Constant <value = int64 {{1}}> ()
        place = Gather(places, position_ids)
        placed = Add(k, place)
        new_key = Unsqueeze(placed, one)
        new_value = Unsqueeze(v, one)
        "present.0.key{suffix}" = {joined.format("key")}
        "present.0.value{suffix}" = {joined.format("value")}
        all_keys = Squeeze("present.0.key{suffix}", one)
        all_values = Squeeze("present.0.value{suffix}", one)
        turned = Transpose <perm = [0, 2, 1]> (all_keys)
        scores = MatMul(q, turned)
        four = Constant <value = float {{4}}> ()
        scaled = Div(scores, four)
        counts = CumSum <exclusive = 1> (attention_mask, axis)
        columns = Unsqueeze(counts, one)
        two = Constant <value = int64[1] {{2}}> ()
        rows = Unsqueeze(position_ids, two)
        hidden = Greater(columns, rows)
        lowest = Constant <value = float {{-1e30}}> ()
        masked = Where(hidden, lowest, scaled)
        shares = Softmax(masked)
        mixed = MatMul(shares, all_values)
        {_HEAD}
        logits{suffix} = Add(projected, following)
    }}"""


def _branch(name, past):
    results = f'logits_{name}, "present.0.key_{name}", "present.0.value_{name}"'
    return f"{name}_branch = {name}_graph () => ({results}) {_layer(past, f'_{name}')}"


GRAPHS = {
    "with past": f"g ({_FED}, {_PASTS}) => ({_LOGITS}, {_PRESENTS}) {_layer(True)}",
    "first half": f"g ({_FED}) => ({_LOGITS}, {_PRESENTS}) {_layer(False)}",
    "no past": f"g ({_FED}) => ({_LOGITS}) {_layer(False)}",
    "merged": f"""g ({_FED}, {_PASTS}, bool[1] use_cache_branch) => ({_LOGITS}, {_PRESENTS}) {{
        logits, "present.0.key", "present.0.value" =
            If (use_cache_branch) <{_branch("then", True)}, {_branch("else", False)}>
    }}""",
    # It has no positions. The product of no weight is there to allow a cache in two bytes.
    "builder": f"""g ({_IDS}, {_PASTS}) => ({_LOGITS}, {_PRESENTS}) {{ {_ROWS}
        one = Constant <value = int64[1] {{1}}> ()
        counts = ReduceSum <keepdims = 0> (attention_mask, one)
        last = Sub(counts, one)
        lengths = Cast <to = 6> (last)
        width = Shape <start = 1> (attention_mask)
        total = Cast <to = 6> (width)
        attended, "present.0.key", "present.0.value" =
            com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
            (q, k, v, "past_key_values.0.key", "past_key_values.0.value", lengths, total)
        nothing = com.microsoft.MatMulNBits
            <K = {WIDTH}, N = {WIDTH}, block_size = {WIDTH}, accuracy_level = 4> (q, codes, scales)
        mixed = Add(attended, nothing)
        {_HEAD}
        logits = Add(projected, following)
    }}""",
}
LAYOUTS = {
    "builder": {"decoder.onnx": "builder"},
    "with past": {"model.onnx": "with past"},
    "no past": {"model.onnx": "no past"},
    "merged": {"onnx/decoder_model_merged.onnx": "merged"},
    "halves": {"decoder_model.onnx": "first half", "decoder_with_past_model.onnx": "with past"},
}


def save_graph(path, text, weights=WEIGHTS):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    arrays = {name: value.astype(np.float32) for name, value in weights.items()}
    arrays |= {"codes": np.zeros((WIDTH, 1, WIDTH // 2), np.uint8), "scales": np.zeros(WIDTH, "f")}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in arrays.items() if name in text
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def byte_tokenizer():
    """As SentencePiece's tokenizers fall back to bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.add_special_tokens(["<stop>"])
    return tokenizer


def write_folder(folder, layout="with past", script=()):
    """The model recites a `script` of distinct tokens: it follows any other token by the first."""
    successors = WEIGHTS["successors"].copy()
    if script:
        successors[:, script[0]] = 500
        successors[script[:-1], script[1:]] = 1000
    for name, graph in LAYOUTS[layout].items():
        save_graph(folder / name, GRAPHS[graph], WEIGHTS | {"successors": successors})
    if layout == "builder":
        model = {"context_length": CONTEXT, "eos_token_id": [STOP], "decoder": {"filename": name}}
        (folder / "genai_config.json").write_text(json.dumps({"model": model}, indent=2))
    else:
        config = {"max_position_embeddings": CONTEXT, "eos_token_id": STOP}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<stop>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder

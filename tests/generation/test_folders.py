"""Finding a model in its folder, and what is said when the folder is wrong."""

import json
import shutil

import pytest

import benday
from benday.generation.folder import read_folder
from text_folders import GRAPHS, greedy, save_graph, write_folder


def touch(folder, *names, **config):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("model.onnx", ["onnx/decoder_model_merged.onnx", "a.onnx"]),
        ("onnx/model.onnx", ["onnx/model_q4.onnx", "onnx/decoder_model.onnx"]),
        ("decoder_model_merged.onnx", ["decoder_model.onnx", "decoder_with_past_model.onnx"]),
        ("decoder_with_past_model.onnx", ["decoder_model.onnx"]),
        ("onnx/model_q4.onnx", []),
    ],
)
def test_which_file_is_the_model(tmp_path, chosen, others):
    assert read_folder(touch(tmp_path, chosen, *others)).model == tmp_path / chosen


def test_one_of_several_models_is_chosen_by_its_path(tmp_path):
    touch(tmp_path, "onnx/model_q4.onnx", "onnx/model_int8.onnx", n_positions=77)
    with pytest.raises(benday.ModelError, match=r"several models.*model_int8.*model_q4"):
        read_folder(tmp_path)
    found = read_folder(tmp_path / "onnx/model_q4.onnx")
    assert (found.path, found.model.name, found.context) == (tmp_path, "model_q4.onnx", 77)


def test_the_generation_settings_name_the_stop_tokens(tmp_path):
    touch(tmp_path, "model.onnx", eos_token_id=0, text_config={"max_position_embeddings": 9})
    assert (read_folder(tmp_path).stop_tokens, read_folder(tmp_path).context) == ({0}, 9)
    saved_by_notepad = b'\xef\xbb\xbf{\r\n"eos_token_id": [4, 5]\r\n}'
    (tmp_path / "generation_config.json").write_bytes(saved_by_notepad)
    assert read_folder(tmp_path).stop_tokens == {4, 5}


def test_a_folder_of_links_as_in_the_hub_s_cache(tmp_path):
    blobs, snapshot = write_folder(tmp_path / "blobs"), tmp_path / "snapshot"
    (snapshot / "onnx").mkdir(parents=True)
    for file in blobs.iterdir():
        link = snapshot / ("onnx" if file.suffix == ".onnx" else "") / file.name
        link.symlink_to(file.rename(blobs / f"blob-{file.stem}"))
    assert benday.TextGenerator(snapshot).generate("Hi", 4).encode() == bytes(greedy(b"Hi", 4))


def test_the_builder_s_settings_name_the_tensors(tmp_path):
    renamed = GRAPHS["with past"].replace("input_ids", "ids").replace("logits", "scores_out")
    renamed = renamed.replace("past_key_values.0", "old0").replace("present.0", "new0")
    save_graph(tmp_path / "net.onnx", renamed.replace(", 16]", ", size]"))
    decoder = {
        "filename": "net.onnx",
        "head_size": 16,
        "inputs": {"input_ids": "ids"}
        | {f"past_{x}_names": f"old%d.{x}" for x in ("key", "value")},
        "outputs": {f"present_{x}_names": f"new%d.{x}" for x in ("key", "value")},
    }
    decoder["outputs"]["logits"] = "scores_out"
    config = {"model": {"context_length": 99, "decoder": decoder}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert list(benday.TextGenerator(tmp_path).tokens([8, 9], 5)) == greedy([8, 9], 5)


@pytest.mark.parametrize(
    ("layout", "name", "message"),
    [
        ("builder", "genai_config.json", "neither genai_config.json nor config.json"),
        ("builder", "decoder.onnx", r"no file .*decoder\.onnx', which genai_config.json names"),
        ("with past", "model.onnx", r"no \.onnx file"),
        ("with past", "tokenizer.json", r"no file .*tokenizer\.json"),
        ("with past", "chat_template.jinja", "no chat template"),
        ("halves", "decoder_model.onnx", r"no file .*decoder_model\.onnx"),
    ],
)
def test_a_missing_file_is_named(tmp_path, layout, name, message):
    (write_folder(tmp_path, layout) / name).unlink()
    with pytest.raises(benday.ModelError, match=message):
        benday.TextGenerator(tmp_path).chat([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "config.json' is not JSON"),
        ("config.json", "[]", "must hold a JSON object"),
        ("config.json", b"\xff\xfe{\0}\0", "is not text"),
        ("config.json", '{"n_positions": "512"}', 'n_positions must be an integer, not "512"'),
        ("config.json", '{"n_positions": 0}', "n_positions must be positive"),
        ("config.json", '{"eos_token_id": ["2"]}', "eos_token_id must be"),
        ("config.json", '{"is_encoder_decoder": true}', "with an encoder"),
        ("genai_config.json", "{}", "model.context_length must be"),
        ("genai_config.json", '{"model": {"encoder": {"filename": "a"}}}', "with an encoder"),
        (
            "genai_config.json",
            '{"model": {"context_length": 9, "decoder": {"filename": "../model.onnx"}}}',
            "model.decoder.filename must be the name of a file in the folder",
        ),
        ("chat_template.jinja", "", "no chat template"),
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json' is no tokenizer"),
        ("model.onnx", "version https://git-lfs", "model.onnx"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, name, content, message):
    path = write_folder(tmp_path) / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(benday.Error, match=message):
        benday.TextGenerator(tmp_path).chat([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[1, n, 4] inputs_embeds) => (float[1, n, 4] logits)", "input 'inputs_embeds'"),
        ("(int64[1, n] input_ids) => (float[1, n, 4] hidden)", "no output 'logits'"),
        ("(int64[1, n] input_ids) => (float[1, 2] logits)", r"shape \[1, 2\]"),
    ],
)
def test_a_model_that_is_no_decoder(tmp_path, graph, message):
    source, result = (side.split()[-1].rstrip(")") for side in graph.split("=>"))
    save_graph(touch(tmp_path) / "model.onnx", f"g {graph} {{ {result} = Identity({source}) }}")
    with pytest.raises(benday.Error, match=message):
        benday.TextGenerator(tmp_path)


def test_a_folder_that_is_not_there(tmp_path):
    shutil.rmtree(tmp_path)
    with pytest.raises(benday.ModelError, match="there is no folder"):
        benday.TextGenerator(tmp_path)
    with pytest.raises(benday.InputError, match="cannot be a bytes"):
        benday.TextGenerator(b"a model")

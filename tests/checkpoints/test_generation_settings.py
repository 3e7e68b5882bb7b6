import json

import pytest

from gguf_files import write_gguf
from infer.errors import InferError

CONFIG = {
    "model_type": "gemma3",
    "top_k": 7,
    "top_p": None,
    "text_config": {"hidden_size": 8, "top_k": 9, "top_p": 0.5, "suppress_tokens": [4]},
}


def test_the_models_config_stands_in_for_a_missing_generation_config(opened, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert opened(tmp_path).generation == {"top_k": 7, "top_p": 0.5, "suppress_tokens": [4]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("settings", [{}, {"min_p": 0.25, "presence_penalty": 1.5}])
def test_a_generation_config_has_the_only_word_however_it_was_saved(opened, tmp_path, settings, encoding):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "generation_config.json").write_text(json.dumps(settings, indent=2), encoding, newline="\r\n")
    assert opened(tmp_path).generation == settings


def generation_in(opened, folder, keys):
    write_gguf(folder / "m.gguf", {"general.architecture": "llama", **keys}, [])
    return opened(folder / "m.gguf").generation


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"tokenizer.ggml.suppress_tokens": [3, 5]}, {"suppress_tokens": [3, 5]}),
        ({"general.sampling.temp": 0.0, "general.sampling.top_k": 4}, {"do_sample": False, "top_k": 4}),
        ({"general.sampling.mirostat": 2}, {"mirostat": 2}),
    ],
    ids=str,
)
def test_gguf_keys_take_the_names_of_generation_config(opened, tmp_path, keys, settings):
    assert generation_in(opened, tmp_path, keys) == settings


@pytest.mark.parametrize("key", ["tokenizer.ggml.suppress_tokens", "infer.generation_config"])
@pytest.mark.parametrize("value", ["[]", [0.5], 3], ids=str)
def test_settings_of_the_wrong_type_are_refused(opened, tmp_path, key, value):
    with pytest.raises(InferError, match=key):
        generation_in(opened, tmp_path, {key: value})

"""From safetensors, against the files that llama.cpp's converter made of the same weights."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import tokenizers

import infer
from infer import hookimpl
from infer import layers as nn
from infer.architecture import Architecture
from infer.checkpoints.gguf import GGUFReader, Strings
from infer.config import key
from infer.errors import InferError
from infer.layers.experts import stack_experts
from infer.model.quantize.conversion import as_gguf
from infer.plugins import Plugins
from infer.tracing import trace
from infer_quants import infer_formats
from oracle_cases import MODELS, check_case, description, edited_folder

CASES = [file.parts[-3] for file in sorted(MODELS.glob("*/hf/model.safetensors")) if "bonsai" not in file.parts[-3]]


def opened(path):
    return GGUFReader().read(path, infer_formats())


def plain(value):
    return list(value) if isinstance(value, Strings | np.ndarray) else value


def assert_same_tensors(ours, theirs):
    for name, tensor in ours.tensors.items():
        wanted = theirs.tensors[name].decode()
        assert np.squeeze(wanted).shape == np.squeeze(tensor.decode()).shape, name
        np.testing.assert_allclose(tensor.decode().ravel(), wanted.ravel(), rtol=1e-6, err_msg=name)


def cases(*usual):
    return [case if case in usual else pytest.param(case, marks=pytest.mark.thorough) for case in CASES]


@pytest.mark.parametrize("case", cases(*set(CASES) - {"gemma2-query-scale"}))
def test_the_file_is_the_converters(quantize, out, case):
    assert quantize(MODELS / case / "hf", "BF16").json["files"][0]["path"] == str(out)
    ours, theirs = opened(out), opened(MODELS / case / "model.gguf")
    if case == "gemma4-moe":  # The converter leaves gate and up in one stack. llama.cpp reads either.
        theirs = replace(theirs, tensors=stack_experts(theirs.tensors, count=4, width=64, inner=32))
    if case == "granitemoe":  # The converter states the sizes of Mamba layers that the model does not have.
        theirs = replace(theirs, metadata={key: value for key, value in theirs.metadata.items() if ".ssm." not in key})
    assert_same_tensors(ours, theirs)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, value in theirs.metadata.items():
        is_tokens = name.startswith("tokenizer.") and name.endswith(("tokens", "_id", "template", "merges"))
        if name.startswith(theirs.architecture) or (is_tokens and name in ours.metadata):
            assert plain(ours.metadata[name]) == plain(value), name
            assert ours.number_types.get(name) == theirs.number_types.get(name), name
    if (tower := MODELS / case / "mmproj.gguf").exists():
        ours, theirs = opened(out.with_name("mmproj-m.gguf")), opened(tower)
        # A tower for sound is not written.
        theirs = replace(theirs, tensors={n: t for n, t in theirs.tensors.items() if not n.startswith("mm.a.")})
        assert {name: t.shape for name, t in ours.tensors.items()} == {n: t.shape for n, t in theirs.tensors.items()}
        assert_same_tensors(ours, theirs)
        for name in (name for name in theirs.metadata if name.startswith("clip.") and "audio" not in name):
            assert plain(ours.metadata[name]) == plain(theirs.metadata[name]), name
    if chat := description(case).get("chat"):
        assert infer.load_tokenizer(out).render_chat(chat["messages"]) == chat["text"]


@pytest.mark.parametrize("case", cases("llama", "gemma4-moe", "qwen35-vision", "embeddinggemma"))
def test_the_file_answers_as_transformers_does(quantize, out, case):
    assert quantize(MODELS / case / "hf", "BF16").status == 0
    check_case(case, out, "reference", "exact")


@pytest.mark.parametrize(
    ("case", "keys", "named"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("gemma3", {"query_pre_attn_scalar": 50}, "query_pre_attn_scalar"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("mixtral", {"sliding_window": 12}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4}}, "rope"),
        ("qwen2", {"rope_scaling": {"rope_type": "llama3", "factor": 4.0}}, "rope"),
    ],
)
def test_a_setting_that_gguf_cannot_state_is_refused_by_name(quantize, out, tmp_path, case, keys, named):
    assert quantize(edited_folder(case, tmp_path / "hf", **keys), "Q8_0").ends_in_error(
        1, "as GGUF", named, "--quantize"
    )
    assert not list(out.parent.iterdir())


def test_an_irregular_pattern_of_windows_is_listed(quantize, out, tmp_path):
    slides = [True, False, True, True, False, True, True]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    assert quantize(edited_folder("gemma3", tmp_path / "hf", layer_types=kinds), "F32").status == 0
    assert opened(out).metadata["gemma3.attention.sliding_window_pattern"].tolist() == slides


def test_sampling_defaults_are_kept(quantize, out, tmp_path):
    folder = edited_folder("llama", tmp_path / "hf")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.5, "top_k": 20}))
    assert quantize(folder, "Q8_0").status == 0
    assert opened(out).generation == {"do_sample": True, "temperature": 0.5, "top_k": 20}


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": False},
        {"suppress_tokens": [3, 5]},
        {"begin_suppress_tokens": [7], "bad_words_ids": [[8, 9]], "stop_strings": ["Ω"]},
    ],
    ids=str,
)
def test_other_generation_settings_are_kept_through_two_conversions(quantize, run, out, tmp_path, settings):
    folder = edited_folder("llama", tmp_path / "hf")
    (folder / "generation_config.json").write_text(json.dumps(settings | {"transformers_version": "5.0.0"}))
    assert quantize(folder, "F16").status == 0
    assert run("quantize", out, tmp_path / "again.gguf", "--format", "Q8_0", "--no-kl").status == 0
    assert opened(out).generation == opened(tmp_path / "again.gguf").generation == settings


def test_suppressed_tokens_have_the_key_and_type_that_llama_cpp_reads(quantize, out, tmp_path):
    folder = edited_folder("llama", tmp_path / "hf")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [3, 5]}))
    assert quantize(folder, "F16").status == 0
    field = gguf.GGUFReader(out).fields["tokenizer.ggml.suppress_tokens"]
    assert (field.contents(), field.types[1]) == ([3, 5], gguf.GGUFValueType.INT32)


def edit_tokenizer(folder, change):
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    change(definition)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+"), "pre_tokenizer"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "add_prefix_space"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(quantize, tmp_path, change, named):
    assert quantize(edit_tokenizer(edited_folder("llama", tmp_path / "hf"), change), "Q8_0").ends_in_error(1, named)


def test_an_implied_first_space_is_kept(quantize, out, tmp_path):
    def prepend(tokenizer):
        stages = [{"type": "Prepend", "prepend": "▁"}, tokenizer["normalizer"]]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": stages}

    folder = edit_tokenizer(edited_folder("gemma3", tmp_path / "hf"), prepend)
    assert quantize(folder, "Q8_0").status == 0
    assert opened(out).metadata["tokenizer.ggml.add_space_prefix"] is True
    assert infer.load_tokenizer(out).encode("the end") == infer.load_tokenizer(folder).encode("the end")


def assert_same_tokens(folder, out):
    """As the `tokenizers` library makes them of the original."""
    original, written = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), infer.load_tokenizer(out)
    original = original.compile() if hasattr(original, "compile") else original
    for text in ("the end", " the end", "the <end_of_turn> end<end_of_turn>the"):
        assert written.encode(text) == list(original.encode(text, add_special_tokens=False).ids), text


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_which_texts_get_a_first_space_is_kept(quantize, out, tmp_path, scheme):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    folder = edited_folder("gemma3", tmp_path / "hf")
    edit_tokenizer(folder, lambda tokenizer: tokenizer.update(normalizer=None, pre_tokenizer=metaspace))
    assert quantize(folder, "Q8_0").status == 0
    assert_same_tokens(folder, out)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_how_a_special_token_is_matched_is_kept(quantize, out, tmp_path, flag):
    def set_flag(tokenizer):
        (token,) = (added for added in tokenizer["added_tokens"] if added["content"] == "<end_of_turn>")
        token[flag] = True

    folder = edit_tokenizer(edited_folder("gemma3", tmp_path / "hf"), set_flag)
    assert quantize(folder, "Q8_0").status == 0
    assert_same_tokens(folder, out)


def test_a_model_without_a_tokenizer_is_written_and_not_measured(run, out, tmp_path):
    (edited_folder("llama", tmp_path / "hf") / "tokenizer.json").unlink()
    result = run("quantize", tmp_path / "hf", out, "--format", "Q8_0", "--backend", "reference", "--json")
    assert "kl" not in result.json and "not measured" in result.err
    assert opened(out).metadata["tokenizer.ggml.model"] == "none"


def test_an_end_token_of_the_generation_config_still_ends_a_reply(quantize, out, tmp_path):
    folder = edited_folder("llama", tmp_path / "hf")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [383, 381]}))
    assert quantize(folder, "Q8_0").status == 0
    assert {381, 383} <= infer.load_tokenizer(out).end_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [10, 11, 12]}))
    assert quantize(folder, "Q8_0", "--force").ends_in_error(1, "more end tokens")


class ScaledConfig(nn.DecoderConfig):
    gain: float = key("logits_gain", "logit_scale", default=1.0)
    undeclared: float = 1.0

    @classmethod
    def gather(cls, checkpoint):
        values = super().gather(checkpoint)
        values["rope"]["adjacent"] = checkpoint.convention == "gguf"
        return values


def scaled_forward(w, config, step):
    x = nn.embed(step, w.embed) * config.undeclared
    for layer in w.layers:
        normed = nn.rms_norm(x, layer.attention_norm, config.eps)
        q, k, v = (nn.heads(normed @ weight, config.head_dim) for weight in (layer.q, layer.k, layer.v))
        x += nn.attend(nn.rope(q, config.rope), nn.rope(k, config.rope), v) @ layer.out
        x += nn.gated_mlp(nn.rms_norm(x, layer.mlp_norm, config.eps), layer)
    return nn.conclude(x, w, config) * config.gain


def convert_scaled(folder, tensors=nn.DECODER_TENSORS, **keys):
    class Plugin:
        @hookimpl
        def infer_architectures(self):
            return [
                Architecture("scaled", ("scaled",), ScaledConfig, tensors, scaled_forward, arrange=nn.decoder_tensors)
            ]

    plugins = Plugins({"scaled": Plugin()})
    return as_gguf(plugins, trace(plugins, edited_folder("llama", folder, model_type="scaled", **keys), None))


def test_a_plugins_architecture_converts_by_what_it_declares(tmp_path):
    checkpoint = convert_scaled(tmp_path, logits_gain=0.5).checkpoint
    assert checkpoint.metadata["scaled.logit_scale"] == 0.5
    assert_same_tensors(checkpoint, opened(MODELS / "llama" / "model.gguf"))


def test_what_a_plugin_does_not_declare_is_refused(tmp_path):
    with pytest.raises(InferError, match="its setting undeclared"):
        convert_scaled(tmp_path, undeclared=2.0)
    with pytest.raises(InferError, match="adjacent"):
        convert_scaled(tmp_path, {entry: replace(name, reordering=None) for entry, name in nn.DECODER_TENSORS.items()})
    with pytest.raises(InferError, match=r"several tensors the name blk\.0\.ffn_up"):
        gate = replace(nn.DECODER_TENSORS["gate"], gguf=nn.DECODER_TENSORS["up"].gguf)
        convert_scaled(tmp_path, nn.DECODER_TENSORS | {"gate": gate})

"""What Mistral's and Phi's configs may say beyond their oracle cases, and LongRoPE's two kinds of sequence."""

import json

import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of
from devices import require
from infer.checkpoints.gguf import GGUFReader
from infer.cli import main
from infer.ops import Attend
from oracle_cases import MODELS, assert_close, edited_folder, edited_gguf, expected
from stages import in_stages

ORIGINAL_CONTEXT = 32
PHI = MODELS / "phi3/model.gguf"
IDS = expected("phi3")["input_ids"].tolist()
ROPE = json.loads((MODELS / "phi3/hf/config.json").read_bytes())["rope_parameters"]
GREEDY = {"temperature": 0, "ignore_eos": True}


def exact(source, backend="reference", **settings):
    return infer.load(source, backend, preset="exact", threads=1, **settings)


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral", "max_position_embeddings": 8192}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None, "max_position_embeddings": 8192}, [None, None]),
        ({"model_type": "mistral", "sliding_window": 2048}, [None, None]),
        (
            {"model_type": "mistral", "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
            [None, 9],
        ),
        ({"model_type": "ministral", "sliding_window": 9}, [9, 9]),
        ({"model_type": "llama", "sliding_window": 9}, [None, None]),
    ],
)
@pytest.mark.thorough
def test_the_windows_are_those_that_transformers_takes(tmp_path, keys, windows):
    with exact(edited_folder("llama", tmp_path, **keys)) as model:
        nodes = engine_of(model).program.graph.nodes
        assert [node.op.window for node in nodes if isinstance(node.op, Attend)] == windows


def test_mistrals_own_weights_beside_those_for_transformers_are_passed_over(tmp_path):
    folder = edited_folder("llama", tmp_path, model_type="mistral")
    (folder / "consolidated.safetensors").write_bytes((MODELS / "qwen3/hf/model.safetensors").read_bytes())
    with exact(folder) as model:
        assert_close(model.logits(expected("llama")["input_ids"]), expected("llama")["logits"])


def test_the_name_of_one_of_llama_cpps_chat_formats_is_not_taken_for_the_prompt(tmp_path):
    keys = {"tokenizer.chat_template": "mistral-v7-tekken"}
    tokenizer = infer.load_tokenizer(edited_gguf(MODELS / "ministral3/model.gguf", tmp_path / "named.gguf", keys))
    with pytest.raises(infer.InferError, match=r"no chat template.*--chat-template"):
        tokenizer.render_chat([{"role": "user", "content": "Hello"}])


def test_mistral3_with_another_text_model_is_refused(tmp_path):
    text = json.loads((MODELS / "ministral3/hf/config.json").read_bytes())["text_config"] | {"model_type": "mistral4"}
    with pytest.raises(infer.InferError, match="no installed plugin runs"):
        exact(edited_folder("ministral3", tmp_path, text_config=text))


@pytest.mark.parametrize("home", ["", "microsoft/Phi-3.5-mini-instruct--"], ids=["published", "fine-tuned"])
def test_phis_published_code_is_not_taken_for_another_model(tmp_path, home):
    folder = edited_folder("phi3", tmp_path, auto_map={"AutoModelForCausalLM": f"{home}modeling_phi3.Phi3ForCausalLM"})
    (folder / "modeling_phi3.py").write_text("class Phi3ForCausalLM: ...")
    exact(folder).close()


def test_factors_that_do_not_fit_the_heads_are_refused(tmp_path):
    with pytest.raises(infer.InferError, match="do not each have 6 values"):
        exact(edited_folder("phi3", tmp_path, rope_parameters=ROPE | {"long_factor": [1.0] * 8}))


def test_a_sequence_has_the_short_factors_until_it_is_longer_than_the_original_context(tmp_path):
    """The oracle's prompt is a long one. Here its factors are the short ones, and nonsense is in their place."""
    rope = ROPE | {"short_factor": ROPE["long_factor"], "long_factor": [9.0] * 6}
    wanted = expected("phi3")["logits"][:ORIGINAL_CONTEXT]
    with exact(edited_folder("phi3", tmp_path, rope_parameters=rope)) as model:
        assert_close(model.logits(IDS[:ORIGINAL_CONTEXT]), wanted)
        assert np.abs(model.logits(IDS[: ORIGINAL_CONTEXT + 1])[:-1] - wanted).max() > 1


def test_the_first_chunks_of_a_long_prompt_have_the_long_factors_too():
    wanted = expected("phi3")["logits"]
    with exact(PHI, prefill_chunk=16) as model:
        assert_close(model.logits(IDS), wanted)
        assert_close(model.probe(IDS, "logits")["logits"], wanted)
    with in_stages(2, PHI, "reference", "exact", prefill_chunk=16) as model:
        assert_close(model.logits(IDS), wanted)


@pytest.mark.parametrize(
    ("backend", "speculate"),
    [
        ("reference", "off"),
        ("reference", str(PHI)),
        pytest.param("cpu", "ngram", marks=pytest.mark.thorough),
        pytest.param("opencl", "off", marks=pytest.mark.thorough),
    ],
    ids=["plain", "drafts", "cpu", "several steps at once"],
)
def test_a_reply_that_grows_past_the_original_context_goes_on_as_a_long_prompt_would(backend, speculate):
    tokens = IDS[: ORIGINAL_CONTEXT - 4]
    with exact(PHI) as model:
        for _ in range(8):
            tokens.append(int(model.logits(tokens)[-1].argmax()))
    if backend not in BACKENDS:
        require(backend)
    model = exact(PHI, backend, speculate=speculate)
    with model:
        assert model.generate(tokens[:-8], max_tokens=8, **GREEDY).token_ids == tokens[-8:]


def test_short_and_long_sequences_share_no_cached_prefix(tmp_path):
    with exact(edited_folder("phi3", tmp_path, sliding_window=None)) as model:
        prompts = IDS[:20], IDS, IDS[:40], IDS[:24]
        cached = [model.generate(prompt, max_tokens=1).usage.cached_tokens for prompt in prompts]
    assert cached == [0, 0, 39, 20]


@pytest.mark.parametrize("case", ["ministral3", "phi3"])
@pytest.mark.thorough
def test_a_written_gguf_has_the_keys_and_tensors_of_the_converters(tmp_path, case):
    out = tmp_path / "out.gguf"
    assert main(["quantize", str(MODELS / case / "hf"), str(out), "--format", "BF16", "--no-kl"]) == 0
    ours, theirs = (GGUFReader().describe(file) for file in (out, MODELS / case / "model.gguf"))
    for key, value in theirs.metadata.items():
        if key.startswith((f"{theirs.architecture}.rope.", f"{theirs.architecture}.attention.")):
            assert ours.metadata[key] == pytest.approx(value), key
    with exact(out) as model:
        assert_close(model.logits(expected(case)["input_ids"]), expected(case)["logits"])

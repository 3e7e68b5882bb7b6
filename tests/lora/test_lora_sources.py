"""Where adapters and their bases are found, what is refused, and what the commands make of them."""

import json
import shutil

import numpy as np
import pytest

import infer
from adapters import ADAPTERS, WEIGHTS, assert_as_peft, edited_adapter, write_adapter
from infer.cli import main
from mock_hub import serving
from oracle_cases import MODELS

LLAMA = MODELS / "llama/model.gguf"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
ONES = np.ones(64, np.float32)


def exact(source, **settings):
    return infer.load(source, "reference", preset="exact", **settings)


def refusal(source, **settings):
    with pytest.raises(infer.InferError) as caught:
        exact(source, **settings)
    return str(caught.value)


def test_an_adapter_alone_finds_its_base_from_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with exact(ADAPTERS / "llama") as model:
        assert_as_peft(model, "llama")


@pytest.mark.thorough
def test_an_adapter_on_the_hub_finds_its_base_and_then_needs_no_network(tmp_path, monkeypatch):
    adapter = edited_adapter("llama", tmp_path / "made", base_model_name_or_path="org/base", revision="v1")
    with serving({file.name: file.read_bytes() for file in adapter.iterdir()}, tmp_path, monkeypatch) as hub:
        hub.refs["v1"] = "b" * 40
        hub.history["b" * 40] = {file.name: file.read_bytes() for file in (MODELS / "llama/hf").iterdir()}
        with exact("org/adapter") as model:
            assert_as_peft(model, "llama")
        requests = hub.requests
        exact("org/adapter").close()
        exact(LLAMA, lora="org/adapter").close()
        assert hub.requests == requests


@pytest.mark.thorough
def test_a_gguf_adapter_is_chosen_from_beside_its_model_on_the_hub(tmp_path, monkeypatch):
    files = {"m-F16.gguf": b"?", "m-LoRA-F16.gguf": (ADAPTERS / "llama/adapter.gguf").read_bytes()}
    with serving(files, tmp_path, monkeypatch) as hub, exact(LLAMA, lora="org/repo") as model:
        assert_as_peft(model, "llama")
        assert hub.downloads == ["m-LoRA-F16.gguf"]


@pytest.mark.parametrize(
    ("base", "words"), [(None, "does not say which model"), ("/no/such/base", "is for '/no/such/base', which cannot")]
)
def test_an_adapter_whose_base_is_not_found_says_how_to_name_one(tmp_path, base, words):
    message = refusal(edited_adapter("llama", tmp_path, base_model_name_or_path=base))
    assert words in message and "with -m" in message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"use_dora": True}, "use_dora (DoRA)"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"peft_type": None}, "no peft_type"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [1, 2]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "stacks of experts"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"use_next_year": True}, "use_next_year"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base's weights"),
        ({"r": 5}, "the rank 5"),
        ({"r": 0}, "sets r to 0"),
        ({"lora_alpha": "much"}, "sets lora_alpha to 'much'"),
        ({"alpha_pattern": {"q_(": 1}}, "not a plain regular expression"),
    ],
)
def test_a_config_that_would_be_misread_is_refused_by_name(tmp_path, keys, words):
    assert words in refusal(LLAMA, lora=edited_adapter("llama", tmp_path, **keys))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.lora_magnitude_vector": ONES}, "lora_magnitude_vector, which is no part of plain LoRA"),
        ({f"{Q}.lora_B.bias": ONES}, "lora_B.bias, which is no part of plain LoRA"),
        ({f"{Q}.lora_B.weight": None}, "without its other half"),
        ({f"{Q}.lora_B.weight": np.ones((64, 3), np.float32)}, "do not go together"),
        ({f"{Q}.lora_B.weight": np.ones((64, 4), np.int8)}, "as I8"),
        ({f"{Q}.lora_A.other.weight": np.ones((4, 64), np.float32)}, "several adapters"),
        ({"base_model.model.score.weight": ONES}, "no place for its tensor 'base_model.model.score.weight'"),
        ({"base_model.model.model.norm.weight": ONES[:9]}, "for the shape [9], and the model's is [64]"),
    ],
)
def test_tensors_that_would_be_misread_are_refused_by_name(tmp_path, changes, words):
    def changed(tensors):
        return {name: each for name, each in (tensors | changes).items() if each is not None}

    assert words in refusal(LLAMA, lora=edited_adapter("llama", tmp_path, changed))


@pytest.mark.parametrize(
    ("base", "adapter", "words"),
    [
        ("qwen3/hf", "llama", "does not fit"),
        ("llama/hf", "qwen35", "does not fit"),
        ("qwen3/hf", "llama/adapter.gguf", "for the architecture 'llama', not qwen3"),
        ("llama/hf", "../models/llama/hf", "is not an adapter"),
        ("llama/hf", "../models/llama/model.gguf", "is not an adapter"),
        ("llama/hf", "absent", "no such file or folder"),
        ("../adapters/llama", "llama", "not a whole model"),
    ],
)
def test_a_wrong_base_or_no_adapter_is_refused(base, adapter, words):
    assert words in refusal(MODELS / base, lora=ADAPTERS / adapter)


@pytest.mark.parametrize("base", ["hf", "model.gguf"])
@pytest.mark.parametrize("experts", [1, 8])
def test_an_adapter_for_experts_is_refused(tmp_path, base, experts):
    width = json.loads((MODELS / "qwen3moe/hf/config.json").read_bytes())["moe_intermediate_size"]
    pair = np.ones((2, 64)), np.ones((width, 2))
    adapter = write_adapter(tmp_path, {f"model.layers.0.mlp.experts.{n}.up_proj": pair for n in range(experts)})
    assert "experts" in refusal(MODELS / "qwen3moe" / base, lora=adapter).removeprefix(
        f"cannot apply the adapter {adapter}"
    )


def test_a_pickled_adapter_is_never_loaded(tmp_path):
    (edited_adapter("llama", tmp_path) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    assert "only as a pickle" in refusal(tmp_path)


@pytest.mark.thorough
def test_inspect_shows_the_adapter_and_counts_its_memory(capsys):
    facts = []
    for flags in ([], ["--lora", str(ADAPTERS / "llama")]):
        assert main(["inspect", str(LLAMA), "--backend", "reference", "--json", *flags]) == 0
        facts.append(json.loads(capsys.readouterr().out))
    plain, adapted = facts
    assert "adapter" not in plain and adapted["adapter"]["updated_matrices"] == 2 * 7 + 2
    assert adapted["memory"][0]["total_bytes"] > plain["memory"][0]["total_bytes"]


@pytest.mark.thorough
def test_quantize_does_not_pretend_to_merge(tmp_path, capsys):
    out = str(tmp_path / "out.gguf")
    assert main(["quantize", str(LLAMA), out, "--format", "Q8_0", "--lora", str(ADAPTERS / "llama")]) == 2
    assert main(["quantize", str(ADAPTERS / "llama"), out, "--format", "Q8_0"]) == 1
    errors = capsys.readouterr().err
    assert "adapter is not merged" in errors and "is an adapter" in errors


def test_a_batch_knows_an_adapter_by_its_content(tmp_path):
    from infer.cli.choice import ModelChoice
    from infer.cli.model_files import ModelFiles
    from infer.cli.provenance import Provenance
    from infer.plugins import Plugins

    def made_with(**settings):
        choice = ModelChoice(Plugins(), str(LLAMA), "reference", None, "default", settings)
        return Provenance(ModelFiles.find(choice), {}).made_with

    adapter = edited_adapter("llama", tmp_path / "a")
    first = made_with(lora=adapter)
    assert first == made_with(lora=shutil.copytree(adapter, tmp_path / "moved")) != made_with()
    assert first != made_with(lora=edited_adapter("llama", adapter, lora_alpha=9))


def test_an_adapter_without_a_tokenizer_has_that_of_its_base():
    wanted = infer.load_tokenizer(LLAMA).encode("Hello there")
    assert infer.load_tokenizer(ADAPTERS / "llama").encode("Hello there") == wanted

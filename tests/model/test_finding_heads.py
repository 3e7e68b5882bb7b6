"""When a multi-token head is used, where it is found, and what is said when it cannot be."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import infer
from infer.checkpoints.gguf import GGUFReader
from infer.checkpoints.heads import heads_among
from infer.plugins import Plugins
from infer.tools.quantize.plan import plan_for
from infer_quants import infer_formats
from mock_hub import serving
from oracle_cases import MODELS, edited_gguf
from plain_heads import HEADS

QWEN = MODELS / "qwen35/model.gguf"
GEMMA = MODELS / "gemma4/model.gguf"
ASSISTANT = HEADS / "gemma4/mtp-model.gguf"


def drafts(source, **settings):
    with infer.load(source, "reference", **settings) as model:
        model.generate([1, 2], max_tokens=8, ignore_eos=True)
        return model.load.draft_tokens > 0


def test_a_head_drafts_unless_it_is_turned_off():
    assert drafts(QWEN) and not drafts(QWEN, speculate="off") and not drafts(GEMMA)


def test_a_head_follows_the_settings_that_convert_matrices():
    with infer.load(MODELS / "qwen35/hf", "reference", quantize="Q8_0") as model:
        matrices = model._batcher.speculator.head.program.lowered.matrices
    assert {weight.stored.format.name for weight in matrices} == {"Q8_0"}


def test_a_head_in_a_file_of_its_own_is_found(tmp_path):
    names = GGUFReader().read(QWEN, infer_formats()).tensors
    keys = {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None, "qwen35.attention.recurrent_layers": None}
    bare = edited_gguf(QWEN, tmp_path / "q-Q8_0.gguf", keys, {name: None for name in names if name[:6] == "blk.4."})
    assert not drafts(bare)
    layers = {name: None for name in names if name.startswith("blk.") and name[:6] != "blk.4."}
    head = edited_gguf(QWEN, tmp_path / "mtp-q-BF16.gguf", tensors=layers)
    assert drafts(bare)
    with pytest.raises(infer.InferError, match="is a multi-token head"):
        infer.load(head, "reference")


def test_a_head_on_the_hub_comes_with_its_model_and_is_not_needed_for_it(tmp_path, monkeypatch, caplog):
    files = {
        "g-Q4_0.gguf": GEMMA.read_bytes(),
        **dict.fromkeys(("mtp-g-BF16.gguf", "mtp-g-Q4_0.gguf"), ASSISTANT.read_bytes()),
    }
    with serving(files, tmp_path, monkeypatch) as hub:
        hub.refusals["mtp-g-Q4_0.gguf"] = 403, {}
        assert not drafts("org/g:Q4_0") and "head is not used" in caplog.text
        hub.refusals.clear()
        assert drafts("org/g:Q4_0")
        requests = hub.requests
        assert drafts("org/g:Q4_0", speculate="mtp")
        assert not any("mtp" in path for path in hub.paths[requests:])
    assert hub.downloads == ["g-Q4_0.gguf", "mtp-g-Q4_0.gguf"]


def test_a_file_that_may_be_a_whole_model_is_not_fetched_unasked(tmp_path, monkeypatch):
    with serving(dict.fromkeys(("g-Q4_0.gguf", "g-MTP-Q4_0.gguf"), GEMMA.read_bytes()), tmp_path, monkeypatch) as hub:
        assert not drafts("org/g:Q4_0")
        assert not any("MTP" in path for path in hub.paths)


def test_a_head_that_cannot_be_quantised_leaves_its_model_usable(tmp_path, caplog):
    folder = shutil.copytree(MODELS / "qwen35/hf", tmp_path / "model", copy_function=shutil.copyfile)
    tensors = load_file(folder / "model.safetensors")
    tensors["mtp.fc.weight"] = np.full_like(tensors["mtp.fc.weight"], np.nan)
    save_file(tensors, folder / "model.safetensors")
    assert not drafts(folder, quantize="Q8_0")
    assert "head is not used" in caplog.text


def test_an_assistants_clusters_are_passed_over(tmp_path):
    folder = shutil.copytree(HEADS / "gemma4/hf", tmp_path / "assistant", copy_function=shutil.copyfile)
    clusters = {
        "masked_embedding.token_ordering": np.arange(416),
        "masked_embedding.centroids.weight": np.ones((8, 32), "f4"),
    }
    save_file(load_file(HEADS / "gemma4/hf/model.safetensors") | clusters, folder / "model.safetensors")
    assert drafts(GEMMA, speculate=folder)


def test_an_assistant_is_converted_as_llama_cpp_converts_it(tmp_path):
    (tmp_path / "g").symlink_to(MODELS / "gemma4/hf")
    (tmp_path / "g-assistant").symlink_to(HEADS / "gemma4/hf")
    ours = plan_for(Plugins(), tmp_path / "g", tmp_path / "m.gguf", "BF16").head
    theirs = GGUFReader().read(ASSISTANT, infer_formats())
    assert {tensor.name for tensor in ours.tensors} == theirs.tensors.keys()
    for key in (key for key in theirs.metadata if key.startswith(("gemma4", "general.architecture"))):
        assert np.ravel(ours.metadata[key]).tolist() == pytest.approx(np.ravel(theirs.metadata[key]).tolist()), key


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ("mtp-g-it-BF16 mtp-g-it-Q8_0 mtp-g-it-Q4_0", "mtp-g-it-Q4_0 mtp-g-it-Q8_0 mtp-g-it-BF16"),
        ("g-it-assistant-F16 MTP/g-it-Q8_0-MTP mtp-model", "MTP/g-it-Q8_0-MTP mtp-model g-it-assistant-F16"),
        ("mtp-other-Q4_0 mmproj-g-it-F16 g-it-Q8_0 dflash-g-it-Q4_0", ""),
    ],
)
def test_only_files_that_are_named_as_the_models_head_are_tried(files, found):
    listing = [f"{name}.gguf" for name in ("g-it-Q4_0", *files.split())]
    assert [each.name for each in heads_among(listing, "g-it-Q4_0.gguf")] == found.split()


@pytest.mark.parametrize(("case", "phrase"), [("qwen35moe", "none beside it"), ("qwen3", "can have no multi-token")])
def test_asking_for_a_head_that_is_not_there_is_an_error(case, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        infer.load(MODELS / case / "model.gguf", "reference", speculate="mtp")


def test_a_head_that_does_not_fit_is_a_warning_unless_it_was_asked_for(tmp_path, caplog):
    model = shutil.copy(GEMMA, tmp_path / "model.gguf")
    edited_gguf(ASSISTANT, tmp_path / "mtp-model.gguf", {"gemma4-assistant.embedding_length_out": 96})
    assert not drafts(model)
    assert "made for a hidden state of 96 values" in caplog.text
    with pytest.raises(infer.InferError, match=r"cannot draft for .* 96 values"):
        infer.load(model, "reference", speculate="mtp")


def test_a_damaged_head_leaves_its_model_usable(tmp_path, caplog):
    tensor = GGUFReader().read(QWEN, infer_formats()).tensors["blk.4.nextn.enorm.weight"]
    assert not drafts(edited_gguf(QWEN, tmp_path / "m.gguf", tensors={tensor.name: replace(tensor, shape=(32,))}))
    assert "nextn.enorm" in caplog.text


def test_a_head_takes_no_memory_that_the_model_needs():
    with infer.load(QWEN, "reference", speculate="off", context=256) as model:
        (portion,) = model._engine.portions
    limit = portion.weight_bytes + portion.cache_bytes + portion.scratch_bytes
    tight = {"context": 256, "prefill_chunk": 256, "memory_limit": limit}
    assert not drafts(QWEN, **tight)
    assert drafts(QWEN, **tight | {"memory_limit": 2 * limit})
    with pytest.raises(infer.InferError, match="its draft needs"):
        drafts(QWEN, speculate="mtp", **tight)

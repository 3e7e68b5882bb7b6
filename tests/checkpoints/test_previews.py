"""What a config or a header foretells is refused before any weights are downloaded, and nothing else is."""

import json

import gguf
import numpy as np
import pytest

from infer.errors import InferError
from infer.plugins import Plugins
from infer.tracing import trace
from mock_hub import serving
from oracle_cases import MODELS

PLUGINS = Plugins()
FILES = sorted(MODELS.glob("*/model.gguf"))
FOLDERS = [file.parent for file in sorted(MODELS.glob("*/hf/model.safetensors"))]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving({}, tmp_path, monkeypatch) as server:
        yield server


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def rewritten(folder, case, keys=None, tensors=None, **splitting):
    """The files of a tiny model as the gguf package writes it, with these keys set and these tensors added."""
    reader = gguf.GGUFReader(MODELS / case / "model.gguf")
    keys = {"general.architecture": reader.fields["general.architecture"].contents()} | (keys or {})
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "m.gguf", keys["general.architecture"], **splitting)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in keys:
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name in keys.keys() - {"general.architecture"}:
        writer.add_string(name, keys[name])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, (array, kind) in (tensors or {}).items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return files_of(folder)


@pytest.mark.parametrize("source", FILES + FOLDERS, ids=lambda source: f"{source.parent.name} {source.name}")
def test_a_sound_model_passes_and_is_the_same_as_on_disk(hub, source):
    hub.files = files_of(source) if source.is_dir() else {source.name: source.read_bytes()}
    fetched, local = trace(PLUGINS, "org/repo", None), trace(PLUGINS, source, None)
    assert fetched.config == local.config
    assert fetched.checkpoint.generation == local.checkpoint.generation


@pytest.mark.parametrize(
    ("change", "arch", "cause"),
    [
        ({"model_type": "quokka"}, None, "org/repo has the architecture 'quokka'"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "awq"),
        ({"rope_parameters": None, "rope_scaling": {"rope_type": "longrope"}}, None, "longrope"),
        ({"hidden_act": "relu2"}, None, "relu2"),
        ({}, "llama", "qwen3 model, not llama"),
    ],
)
def test_a_config_is_enough_to_refuse_safetensors(hub, change, arch, cause):
    hub.files = files_of(MODELS / "qwen3" / "hf")
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    for _ in range(2):  # The second time, the config is in the cache.
        with pytest.raises(InferError, match=cause):
            trace(PLUGINS, "org/repo", arch)
    assert sorted(hub.downloads) == ["config.json", "generation_config.json"]


UNREAD_TYPE = {"extra.weight": (np.zeros((1, 40), np.uint8), gguf.GGMLQuantizationType.Q8_1)}
SPARE_TENSOR = {"extra.weight": (np.zeros(4, np.float32), None)}


@pytest.mark.parametrize("heeds_ranges", [True, False])
@pytest.mark.parametrize(
    ("keys", "tensors", "arch", "cause"),
    [
        ({"general.architecture": "quokka"}, {}, None, "org/repo/m-00001-of-.* has the architecture 'quokka'"),
        ({"general.type": "adapter"}, {}, None, "is an adapter"),
        ({"qwen3.rope.scaling.type": "longrope"}, {}, None, "longrope"),
        ({}, UNREAD_TYPE, None, "Q8_1"),
        ({}, SPARE_TENSOR, None, r"extra\.weight"),
        ({}, {}, "llama", "qwen3 model, not llama"),
    ],
)
def test_the_headers_are_enough_to_refuse_gguf(hub, tmp_path, heeds_ranges, keys, tensors, arch, cause):
    hub.files = rewritten(tmp_path / "made", "qwen3", keys, tensors, split_max_tensors=10)
    hub.heeds_ranges = heeds_ranges
    with pytest.raises(InferError, match=cause):
        trace(PLUGINS, "org/repo", arch)
    assert not hub.downloads


def test_a_gated_file_is_explained(hub):
    hub.files = {"m.gguf": b"GGUF"}
    hub.refusals["m.gguf"] = 401, {"X-Error-Code": "GatedRepo"}, b"Access is restricted."
    with pytest.raises(InferError, match=r"m\.gguf of org/repo: .*accept its terms"):
        trace(PLUGINS, "org/repo", None)


def test_a_long_header_is_fetched_and_little_more(hub, tmp_path):
    keys = {"general.architecture": "quokka", "general.description": "x" * 300_000}
    hub.files = rewritten(tmp_path / "made", "qwen3", keys, {"large": (np.zeros(1 << 21, np.float32), None)})
    with pytest.raises(InferError, match="quokka"):
        trace(PLUGINS, "org/repo", None)
    assert 300_000 < hub.ranged_bytes < 6 * 300_000


@pytest.mark.parametrize("heeds_ranges", [True, False])
def test_shards_whose_config_is_partly_in_a_tensor_pass(hub, tmp_path, heeds_ranges):
    hub.files = rewritten(tmp_path / "made", "gemma4", split_max_tensors=40, small_first_shard=True)
    hub.heeds_ranges = heeds_ranges
    assert trace(PLUGINS, "org/repo", None).config == trace(PLUGINS, MODELS / "gemma4" / "model.gguf", None).config
    assert hub.downloads == sorted(hub.files)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"<html>Moved</html>", "web page"), (FILES[0].read_bytes()[:500], "incomplete")]
)
def test_a_published_file_that_is_no_gguf_is_named(hub, data, cause):
    hub.files = {"m.gguf": data}
    with pytest.raises(InferError, match=f"org/repo/m.gguf is .*{cause}"):
        trace(PLUGINS, "org/repo", None)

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
        ({"tokenizer.ggml.pre": "nonesuch"}, {}, None, "nonesuch"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, None, "rwkv"),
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
    ("data", "cause"), [(b"<html>Moved</html>", "not a GGUF"), (FILES[0].read_bytes()[:500], "incomplete")]
)
def test_a_published_file_that_is_no_gguf_is_named(hub, data, cause):
    hub.files = {"m.gguf": data}
    with pytest.raises(InferError, match=f"org/repo/m.gguf is .*{cause}"):
        trace(PLUGINS, "org/repo", None)


@pytest.mark.parametrize("module", ["modeling_qwen3", "own"])
@pytest.mark.parametrize("has_class", [True, False])
def test_remote_code_is_judged_as_on_disk(hub, module, has_class):
    hub.files = files_of(MODELS / "qwen3" / "hf")
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModelForCausalLM": f"{module}.Mine"}}
    hub.files |= {"config.json": json.dumps(config).encode(), f"{module}.py": b"class Mine: ..." if has_class else b"#"}
    if has_class:
        with pytest.raises(InferError, match=r"org/repo.*remote code"):
            trace(PLUGINS, "org/repo", None)
    else:
        trace(PLUGINS, "org/repo", None)
    assert ("model.safetensors" in hub.downloads) != has_class


def with_adapter(hub, folder, files, name):
    """Publishes the files with a LoRA under a name, and writes the same to a folder."""
    table = json.dumps({"q_proj.lora_A.weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    hub.files = files | {name: len(table).to_bytes(8, "little") + table + bytes(4)}
    for file, data in hub.files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(data)
    return folder


@pytest.mark.parametrize("name", ["0000100_adapters.safetensors", "lora.safetensors", "tuned.safetensors"])
def test_an_adapter_beside_safetensors_is_refused_under_any_name(hub, tmp_path, name):
    folder = with_adapter(hub, tmp_path / "made", files_of(MODELS / "qwen3" / "hf"), name)
    for source in (folder, "org/repo"):
        with pytest.raises(InferError, match=rf"has an adapter \({name}"):
            trace(PLUGINS, source, None)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("name", ["adapters/adapters.safetensors", "adapter_model.safetensors"])
def test_an_adapter_in_a_subfolder_or_beside_gguf_is_named(hub, tmp_path, caplog, name):
    files = files_of(MODELS / "qwen3" / "hf") if "/" in name else {"m.gguf": FILES[0].read_bytes()}
    for source in (with_adapter(hub, tmp_path / "made", files, name), "org/repo", "org/repo"):
        caplog.clear()
        trace(PLUGINS, source, None)
        assert f"({name}) is not applied" in caplog.text

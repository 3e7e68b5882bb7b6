import json
import mmap
import struct

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

from infer.errors import InferError

TENSORS = {
    "a": np.arange(6, dtype=np.float32).reshape(2, 3),
    "b": np.arange(5).astype(ml_dtypes.bfloat16),
    "scalar": np.array(2, np.float16),
    "empty": np.zeros((0, 4), np.float16),
}

NO_EXTRAS = {"modules": [], "image_processor": {}}


def assert_holds(checkpoint, tensors):
    assert checkpoint.tensors.keys() == tensors.keys()
    for name, array in tensors.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].decode(), array.astype(np.float32), strict=True)


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path


@pytest.fixture
def sharded(folder):
    for name, array in TENSORS.items():
        save_file({name: array}, folder / f"{name}.safetensors", metadata={"format": "pt"})
    write_index(folder, {name: f"{name}.safetensors" for name in TENSORS})
    return folder


def test_reads_in_place_what_the_safetensors_package_reads(opened, oracle_models):
    folder = oracle_models / "qwen3" / "hf"
    checkpoint = opened(folder)
    assert (checkpoint.convention, checkpoint.architecture) == ("hf", "qwen3")
    assert checkpoint.metadata == json.loads((folder / "config.json").read_text()) | NO_EXTRAS
    assert checkpoint.generation == json.loads((folder / "generation_config.json").read_text())
    assert all(isinstance(tensor.source, mmap.mmap) for tensor in checkpoint.tensors.values())
    assert_holds(checkpoint, load_file(folder / "model.safetensors"))


def test_shards_are_gathered_from_their_folder_or_any_of_them(opened, sharded):
    assert_holds(opened(sharded), TENSORS)
    assert_holds(opened(sharded / "b.safetensors"), TENSORS)


def test_a_file_that_is_not_part_of_the_model_is_not_passed_over(opened, sharded):
    save_file(TENSORS, sharded / "finetuned.safetensors")
    with pytest.raises(InferError, match=r"finetuned\.safetensors is not among the weights"):
        opened(sharded / "finetuned.safetensors")


def test_a_missing_shard_is_named_unless_weights_are_not_wanted(opened, sharded):
    (sharded / "b.safetensors").unlink()
    with pytest.raises(InferError, match=r"b\.safetensors is missing"):
        opened(sharded)
    assert opened(sharded, weights=False).architecture == "llama"


def test_shards_need_their_index(opened, sharded):
    (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(InferError, match="Download the index"):
        opened(sharded)


@pytest.mark.parametrize(
    ("content", "cause"),
    [({"b": TENSORS["b"], "a": TENSORS["a"]}, "'a' is in another shard"), ({}, "lacks tensor 'b'")],
)
def test_shards_must_agree_with_the_index(opened, sharded, content, cause):
    save_file(content, sharded / "b.safetensors")
    with pytest.raises(InferError, match=cause):
        opened(sharded)


@pytest.mark.parametrize("prefix", ["../", "/", "..\\", "C:", "sub/../../", "\0"])
def test_an_index_cannot_point_outside_its_folder(opened, folder, prefix):
    write_index(folder, {"a": f"{prefix}a.safetensors"})
    with pytest.raises(InferError, match="not a safetensors file in its own folder"):
        opened(folder)


@pytest.mark.parametrize("weight_map", [None, ["a"], {"a": 1}])
def test_an_index_needs_a_weight_map(opened, folder, weight_map):
    write_index(folder, weight_map)
    with pytest.raises(InferError, match="no weight_map"):
        opened(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_have_a_bom(opened, folder, encoding):
    (folder / "config.json").write_text('{"model_type": "llama"}', encoding)
    assert opened(folder).architecture == "llama"


@pytest.mark.parametrize(
    ("config", "cause"),
    [("{", "not valid"), ("[" * 10**5, "not valid"), ("[]", "not an object"), ('{"model_type": 1}', "no model_type")],
    ids=["cut", "deep", "list", "untyped"],
)
def test_an_unsound_config_is_refused(opened, folder, config, cause):
    (folder / "config.json").write_text(config)
    with pytest.raises(InferError, match=rf"config\.json .*{cause}"):
        opened(folder)


def test_a_config_is_measured_before_it_is_parsed(opened, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "x": [[]] * 2**17}))
    with pytest.raises(InferError, match="more than 262,144 values"):
        opened(folder)


def test_a_folder_without_weights_has_no_tensors(opened, folder):
    (folder / "training_args.bin").write_bytes(b"PK")
    assert not opened(folder).tensors


def test_pickles_are_refused_when_weights_are_wanted(opened, folder):
    (folder / "pytorch_model.bin").write_bytes(b"PK")
    for source in (folder, folder / "pytorch_model.bin"):
        with pytest.raises(InferError, match=r"only as a pickle \(pytorch_model\.bin\)"):
            opened(source)
    assert not opened(folder, weights=False).tensors


def test_a_tokenizer_needs_no_config(opened, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    assert opened(tmp_path, weights=False).path == tmp_path
    with pytest.raises(InferError, match=r"has no config\.json"):
        opened(tmp_path)


def test_a_file_cut_anywhere_is_incomplete_with_both_sizes(opened, folder):
    whole = save(TENSORS)
    for size in range(1, len(whole)):
        (folder / "model.safetensors").unlink(missing_ok=True)
        (folder / "model.safetensors").write_bytes(whole[:size])
        with pytest.raises(InferError, match=rf"incomplete: it has {size} bytes, and its .* \d+ bytes") as caught:
            opened(folder)
    assert f"its tensors need {len(whole)} bytes" in str(caught.value)


def packed(*entries):
    """Each entry is a name, a dtype, a shape and offsets."""
    fields = ("dtype", "shape", "data_offsets")
    table = ",".join(f'"{name}":{json.dumps(dict(zip(fields, values, strict=False)))}' for name, *values in entries)
    return struct.pack("<Q", len(table) + 2) + f"{{{table}}}".encode() + bytes(64)


FAULTS = [
    ("is empty", b""),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\n"),
    ("header claims", struct.pack("<Q", 2**60)),
    ("JSON is not valid", struct.pack("<Q", 2) + b"{\xff"),
    ("'w' as 'F3'", packed(("w", "F3", [1], [0, 4]))),
    ("lacks a valid", packed(("w", "F32", [1]))),
    ("lacks a valid", packed(("w", "F32", [-1, -1], [0, 4]))),
    ("lacks a valid", packed(("w", "F32", [1.0], [0, 4]))),
    ("lacks a valid", packed(("w", "F32", [1], [-4, 0]))),
    ("lacks a valid", packed(("w", None, [1], [0, 4]))),
    ("impossible shape", packed(("w", "F32", [0, 2**60], [0, 0]))),
    ("impossible offset", packed(("w", "F32", [1], [2**60, 2**60 + 4]))),
    ("has 4 bytes, and .* takes 8", packed(("w", "F32", [2], [0, 4]))),
    ("'a' and 'b' overlap", packed(("a", "F32", [2], [0, 8]), ("b", "F32", [2], [4, 12]))),
    ("60 of its bytes belong to no tensor", packed(("w", "F32", [1], [0, 4]))),
    ("8 of its bytes belong to no tensor", packed(("w", "F32", [14], [8, 64]))),
    ("not a JSON object in UTF-8", struct.pack("<Q", 4) + "{}".encode("utf-16-le")),
    ("not a table of strings", packed(("__metadata__", 1))),
    ("'w' appears twice", packed(("w", "F32", [1], [0, 4]), ("w", "F32", [1], [4, 8]))),
]


@pytest.mark.parametrize(("cause", "data"), FAULTS, ids=[cause for cause, _ in FAULTS])
def test_an_unsound_file_is_refused_with_its_cause(opened, folder, cause, data):
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(InferError, match=rf"model\.safetensors .*{cause}"):
        opened(folder)

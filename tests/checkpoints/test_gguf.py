"""Sound files come from the `gguf` package. Unsound ones are packed by hand, from the specification."""

import struct

import gguf
import numpy as np
import pytest

from gguf_files import write_gguf
from infer.checkpoints.gguf import Strings
from infer.checkpoints.gguf_header import read_header
from infer.errors import InferError

TENSORS = {
    "token_embd.weight": np.arange(15, dtype=np.float32).reshape(3, 5),
    "output_norm.weight": np.arange(7, dtype=np.float16),
    "output.weight": -np.arange(15, dtype=np.float32).reshape(3, 5),
}


def write(path, tensors=TENSORS, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds_the_tensors(checkpoint):
    assert checkpoint.tensors.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].decode(), array.astype(np.float32), strict=True)


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, layout, *values):
    return text(name) + struct.pack(f"<{layout}", *values)


def entry(name, dimensions, ggml_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, ggml_id, offset)


def packed(*keys, entries=(), version=3):
    keys = (key(b"general.architecture", "I", 8) + text(b"llama"), *keys)
    return b"".join((b"GGUF", struct.pack("<IQQ", version, len(entries), len(keys)), *keys, *entries, bytes(1024)))


@pytest.mark.parametrize("case", ["llama", "llama-kquants", "gemma3"])
def test_reads_what_the_gguf_package_reads(opened, oracle_models, case):
    path = oracle_models / case / "model.gguf"
    ours, theirs = opened(path), gguf.GGUFReader(path)
    plain = {
        name: list(value) if isinstance(value, Strings | np.ndarray) else value for name, value in ours.metadata.items()
    }
    assert plain == {name: field.contents() for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert (ours.convention, ours.architecture) == ("gguf", theirs.fields["general.architecture"].contents())
    assert [(t.name, t.shape, t.format.name, t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type.name, t.data.tobytes()) for t in theirs.tensors
    ]


def test_a_vocabulary_opens_without_tensors(opened, tmp_path):
    path = write(tmp_path / "vocab.gguf", {}, lambda writer: writer.add_token_list(["a", "", "é", b"\xff!"]))
    checkpoint = opened(path)
    tokens = checkpoint.metadata["tokenizer.ggml.tokens"]
    assert not checkpoint.tensors
    assert tokens.raw == text(b"a") + text(b"") + text(b"\xc3\xa9") + text(b"\xff!")
    assert (len(tokens), tokens[2], tokens[:2], tokens[-1]) == (4, "é", ["a", ""], "\ufffd!")


@pytest.mark.parametrize("odd", ["", "\0", "a\0b", "\1" + "\0" * 7 + "a", "x" * 256, "x" * 257, "x" * 70_000], ids=len)
@pytest.mark.parametrize("every", [3, 700, 19_999])
def test_a_long_array_of_text_may_have_any_items(tmp_path, odd, every):
    items = [odd if n % every == 0 and n < 40 * every else f"token {n}" for n in range(20_000)]
    array = key(b"tokens", "IIQ", 9, 8, len(items)) + b"".join(text(item.encode()) for item in items)
    (tmp_path / "a.gguf").write_bytes(packed(array, key(b"after", "II", 4, 7)))
    metadata = read_header(tmp_path / "a.gguf").metadata
    assert list(metadata["tokens"]) == items
    assert metadata["after"] == 7


def test_arrays_may_be_nested_and_are_written_back(opened, tmp_path):
    path = write(tmp_path / "model.gguf", prepare=lambda writer: writer.add_array("k", [[1, 2], ["a"]]))
    numbers, words = opened(path).metadata["k"]
    assert (numbers.tolist(), list(words)) == ([1, 2], ["a"])
    write_gguf(tmp_path / "copy.gguf", opened(path).metadata, opened(path).tensors.values())
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_the_alignment_may_be_any_multiple_of_8(opened, tmp_path):
    header = packed(key(b"general.alignment", "II", 4, 24), entries=[entry(b"w", [2], offset=24)])[:-1024]
    (tmp_path / "model.gguf").write_bytes(header + bytes(-len(header) % 24 + 24) + struct.pack("<2f", 3, 4))
    assert opened(tmp_path / "model.gguf").tensors["w"].decode().tolist() == [3, 4]


def test_a_name_from_the_file_cannot_lengthen_or_break_the_message(opened, tmp_path):
    name = b"a\n" * 30_000
    (tmp_path / "bad.gguf").write_bytes(packed(entries=[entry(name, [1] * 5)]))
    with pytest.raises(InferError, match=r"^.{,700} has 5 dimensions"):
        opened(tmp_path / "bad.gguf")


def test_version_2_opens(opened, tmp_path):
    (tmp_path / "old.gguf").write_bytes(packed(entries=[entry(b"w", [4, 2])], version=2))
    assert opened(tmp_path / "old.gguf").tensors["w"].shape == (2, 4)


def test_sampling_defaults_take_the_names_of_generation_config(opened, tmp_path):
    def prepare(writer):
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(20)
        writer.add_sampling_top_p(0.75)
        writer.add_sampling_min_p(0.125)
        writer.add_sampling_penalty_repeat(1.25)

    expected = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
    assert opened(write(tmp_path / "model.gguf", prepare=prepare)).generation == expected | {"do_sample": True}


@pytest.mark.parametrize("alignment", [16, 32, 64])
def test_data_starts_at_the_declared_alignment(opened, tmp_path, alignment):
    for length in range(1, 66):

        def prepare(writer, name="x" * length):
            writer.add_custom_alignment(alignment)
            writer.add_name(name)

        assert_holds_the_tensors(opened(write(tmp_path / f"{length}.gguf", prepare=prepare)))


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "tiny.gguf", split_max_tensors=1)
    return [tmp_path / f"tiny-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_any_shard_or_their_folder_opens_the_whole_model(opened, shards):
    for source in (*shards, shards[0].parent):
        checkpoint = opened(source)
        assert (checkpoint.path, checkpoint.architecture) == (shards[0], "llama")
        assert_holds_the_tensors(checkpoint)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_shard_is_named(opened, shards, lost):
    shards[lost].unlink()
    with pytest.raises(InferError, match=f"{shards[lost].name} is missing"):
        opened(shards[1])


def test_a_renamed_shard_is_not_taken_for_the_whole_model(opened, shards):
    with pytest.raises(InferError, match=r"shard 1 of 3.*-00001-of-00003\.gguf"):
        opened(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_shard_in_the_place_of_another_is_refused(opened, shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(InferError, match="not shard 3 of 3"):
        opened(shards[0])


def test_metadata_opens_whatever_the_state_of_the_weights(opened, shards):
    shards[2].unlink()
    assert opened(shards[0], weights=False).architecture == "llama"


def test_a_file_cut_anywhere_is_incomplete_with_both_sizes(opened, tmp_path):
    path = write(tmp_path / "whole.gguf", prepare=lambda writer: writer.add_token_list(["one", "two", "three"]))
    last = gguf.GGUFReader(path).tensors[-1]
    end, whole = last.data_offset + last.n_bytes, path.read_bytes()
    for size in range(1, end):
        (cut := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(InferError, match=rf"incomplete: it has {size} bytes, and its .* \d+ bytes") as caught:
            opened(cut)
    assert f"its tensors need {end} bytes" in str(caught.value)


def test_sizes_that_round_alike_are_given_exactly(opened, tmp_path):
    whole = write(tmp_path / "whole.gguf", {"w": np.zeros(4096, np.float32)}).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:-1])
    with pytest.raises(InferError, match=f"has {len(whole) - 1:,} bytes, and its tensors need {len(whole):,} bytes"):
        opened(tmp_path / "cut.gguf")


FAULTS = {
    "is empty": b"",
    "starts with b'<!DO'": b"<!DOCTYPE html><html></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "not a GGUF file": b"PK\x03\x04" + bytes(64),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1,": packed(version=1),
    "version 4,": packed(version=4),
    "no general.architecture": b"GGUF" + struct.pack("<IQQ", 3, 0, 0),
    "tensors, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "keys, and the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63),
    "bytes in a name": packed(struct.pack("<Q", 2**62)),
    "'k' claims 1,152.* items": packed(key(b"k", "IIQ", 9, 8, 2**60)),
    "1,152.* bytes in 'k'": packed(key(b"k", "IQ", 8, 2**60)),
    "'k' claims 4,194,304 items": packed(key(b"j", "IIQB", 9, 0, 1, 0), key(b"k", "IIQ", 9, 6, 2**22)),
    "header claims 18,446": packed(key(b"k", "IIQQ", 9, 8, 2, 2**64 - 1)),
    "unknown value type 13": packed(key(b"k", "I", 13)),
    "unknown value type 14": packed(key(b"k", "IIQ", 9, 14, 1)),
    "nests arrays past the limit": packed(key(b"k", "I" + "IQ" * 10, 9, *[9, 1] * 10)),
    "neither 0 nor 1": packed(key(b"k", "IB", 7, 2)),
    "alignment is 4,": packed(key(b"general.alignment", "II", 4, 4)),
    "key 'k' appears twice": packed(key(b"k", "II", 4, 1), key(b"k", "II", 4, 1)),
    "alignment is 0": packed(key(b"general.alignment", "II", 4, 0)),
    "alignment is 32.0": packed(key(b"general.alignment", "If", 6, 32)),
    "split.count is -1": packed(key(b"split.count", "Ii", 5, -1)),
    "5 dimensions": packed(entries=[entry(b"w", [1] * 5)]),
    "impossible shape": packed(entries=[entry(b"w", [2**40, 2**40, 0])]),
    "impossible offset": packed(entries=[entry(b"w", [8], offset=2**63)]),
    "off the alignment": packed(entries=[entry(b"w", [8], offset=4)]),
    "'a' and 'b' overlap": packed(entries=[entry(b"a", [16]), entry(b"b", [8], offset=32)]),
    "tensor 'w' appears twice": packed(entries=[entry(b"w", [8]), entry(b"w", [8], offset=32)]),
    "rows of 48, which Q8_0 blocks of 32": packed(entries=[entry(b"w", [48, 2], ggml_id=8)]),
    "'w' in Q8_1": packed(entries=[entry(b"w", [32], ggml_id=gguf.GGMLQuantizationType.Q8_1)]),
    "ggml type 999": packed(entries=[entry(b"w", [8], ggml_id=999)]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_unsound_file_is_refused_with_its_cause(opened, tmp_path, cause):
    (tmp_path / "bad.gguf").write_bytes(FAULTS[cause])
    with pytest.raises(InferError, match=rf"bad\.gguf .*{cause}"):
        opened(tmp_path / "bad.gguf")

"""Whatever is wrong with a model's files, the command says so once and fails."""

import dataclasses
import struct
import zlib

import numpy as np
import pytest

from infer.checkpoints.gguf import GGUFReader
from infer_cpu import compiler
from infer_quants import infer_formats
from oracle_cases import MODELS, edited_folder, edited_gguf


@pytest.fixture
def ask_of(run):
    return lambda model, *more: run("-m", model, "--backend", "reference", "--max-tokens", "1", "Hi", *more)


def with_last_block_spoiled(file, name):
    tensor = GGUFReader().read(file, infer_formats()).tensors[name]
    data = tensor.data[: -tensor.format.nbytes].tobytes() + b"\xff" * tensor.format.nbytes
    return {name: dataclasses.replace(tensor, source=data, offset=0)}


@pytest.mark.parametrize(
    ("case", "name"), [("llama-kquants", "token_embd.weight"), ("qwen3moe", "blk.1.ffn_up_exps.weight")]
)
def test_a_nan_is_found_even_where_no_token_meets_it(ask_of, tmp_path, case, name):
    file = MODELS / case / "model.gguf"
    bad = edited_gguf(file, tmp_path / "bad.gguf", tensors=with_last_block_spoiled(file, name))
    assert ask_of(bad).failed(1, "bad.gguf is damaged", name, "NaN")


def test_a_nan_in_a_vision_tower_is_found(ask_of, tmp_path):
    file = MODELS / "qwen3vl/mmproj.gguf"
    bad = edited_gguf(file, tmp_path / "bad.gguf", tensors=with_last_block_spoiled(file, "mm.0.weight"))
    result = ask_of(file.with_name("model.gguf"), "--mmproj", bad, "--image", file.with_name("image.png"))
    assert result.failed(1, "bad.gguf is damaged", "mm.0.weight", "NaN")


@pytest.mark.parametrize(
    ("case", "key", "value", "cause"),
    [
        ("llama", "llama.block_count", 2**24, "block_count to 16777216, but the limit is 4,096"),
        ("llama", "llama.attention.head_count", np.ones(2**18 + 1, np.int8), "the limit is 262,144"),
        ("llama", "llama.context_length", (np.ones(2), np.ones(2)), "context_length"),
        ("llama", "tokenizer.ggml.token_type", np.full(384, -1), "token_type has the impossible value -1"),
        ("llama", "tokenizer.ggml.tokens", 7, "tokens has the wrong type: it is not a list of"),
        ("gemma3", "gemma3.attention.sliding_window_pattern", ["a"], "is not a list of booleans"),
    ],
)
def test_a_bad_key_is_named(ask_of, tmp_path, case, key, value, cause):
    assert ask_of(edited_gguf(MODELS / case / "model.gguf", tmp_path / "bad.gguf", {key: value})).failed(1, cause)


def test_tokens_that_would_take_too_long_to_merge_are_refused(ask_of, tmp_path):
    file, key = MODELS / "gemma3/model.gguf", "tokenizer.ggml.tokens"
    tokens = list(GGUFReader().describe(file).metadata[key])
    tokens[tokens.index("▁the")] = "er" * 10**5
    assert ask_of(edited_gguf(file, tmp_path / "bad.gguf", {key: tokens})).failed(1, "200,000 characters")


DOUBLING = {"type": "Replace", "pattern": {"String": "i"}, "content": "ii"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"eos_token_id": "2"}}, "eos_token_id to '2', which is not an integer"),
        ({"generation_config": {"vocab_size": 2**40}}, "1,099,511,627,776 tokens, and the limit"),
        ({"tokenizer_config": {"bos_token": "\ud800"}}, "not Unicode"),
        ({"tokenizer": {"model": None}}, "a key 'model' is missing"),
        ({"tokenizer": {"added_tokens": [{"id": 2**31, "content": "x"}]}}, "token id 2147483648"),
        ({"tokenizer": {"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 40}}}, "far longer"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": 3}}}, "are not a list"),
        ({"tokenizer": {"pre_tokenizer": {"type": "ByteLevel", "use_regex": "no"}}}, "use_regex to 'no'"),
        ({"tokenizer_config": {"added_tokens_decoder": {"384": {"content": "Hi"}}}}, "gives the token id 384"),
    ],
)
def test_a_bad_tokenizer_is_the_fault_of_the_files(ask_of, edited, changes, cause):
    assert ask_of(edited(**changes)).failed(1, cause)


@pytest.mark.parametrize("template", ["{% if %}", "{{ 'a' * 10**10 }}", "{{ cycler.__init__.__globals__ }}"])
def test_a_bad_template_leaves_raw_completion(ask_of, edited, template):
    folder = edited(tokenizer_config={"chat_template": template})
    assert ask_of(folder).failed(1, "chat template", "--raw")
    assert ask_of(folder, "--raw", "--json").json["usage"]["completion_tokens"] == 1


def test_code_that_comes_with_a_model_is_not_run(ask_of, tmp_path):
    folder = edited_folder("llama", tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert ask_of(folder).status == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.thorough
def test_no_text_of_a_file_reaches_a_kernel_or_a_path(run, tmp_path, monkeypatch):
    word, sources, build = "stowaway", [], compiler.subprocess.run

    def watched(command, **options):
        sources.extend([repr(command), *(file.read_text() for file in tmp_path.glob("cache/**/*.c"))])
        return build(command, **options)

    monkeypatch.setenv("INFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler.subprocess, "run", watched)
    keys = dict.fromkeys(("general.name", "general.basename", f"llama.{word}", f"tokenizer.chat_template.{word}"), word)
    model = edited_gguf(MODELS / "llama/model.gguf", tmp_path / "model.gguf", keys)
    assert run("-m", model, "--backend", "cpu", "--max-tokens", "1", "Hi").status == 0
    assert any("#include" in source for source in sources)
    for text in (*sources, *map(str, tmp_path.rglob("*"))):
        assert word not in text and "attn_q" not in text


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIB4x", width, height, 8)) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not in a known format"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (png_header(8, 8)[:20], "cannot read"),
        (png_header(8, 8), "truncated"),
        (png_header(20000, 20000), "too many pixels (20,000 × 20,000)"),
        (png_header(1, 10**7), "65,536 a side"),
        (png_header(10**5, 10**5), "too many pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(ask_of, tmp_path, data, cause):
    (tmp_path / "bad.png").write_bytes(data)
    assert ask_of(MODELS / "qwen3vl/model.gguf", "--image", tmp_path / "bad.png").failed(1, "bad.png", cause)

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import infer
from benchmarks import shapes, vocabulary
from benchmarks.mix import format_of
from benchmarks.published import SHAPES
from benchmarks.work import Work

PUBLISHED_PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3.5-0.8b": 752_393_024,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "glm-4.7-flash": 29_943_393_920,
    "granite-4.0-h-tiny": 6_939_037_248,
    "gpt-oss-20b": 20_914_757_184,
    "lfm2-350m": 354_483_968,
    "lfm2-1.2b": 1_170_340_608,
    "bonsai-27b": 26_895_998_464,
    "gemma3-1b": 999_885_952,
    # llama.cpp's counts, less the 256 rotary divisors.
    "gemma4-e4b": 7_463_013_674 - 256,
    "gemma4-26b-a4b": 25_233_142_046 - 256,
    "gemma4-31b": 30_697_345_596 - 256,
    "llama3.2-1b": 1_235_814_400,
    "llama3.1-8b": 8_030_261_248,
    "bonsai-1.7b": 1_720_028_160,
    "bonsai-4b": 4_021_784_576,
    "bonsai-8b": 8_188_548_096,
}


def small(name, **changes):
    return replace(SHAPES[name], layers=2, width=256, heads=4, kv_heads=2, mlp_width=512, vocab=1000, **changes)


def mix_of(name):
    sizes = shapes.tensor_sizes(SHAPES[name])
    matrices = {key: size[-1] for key, size in sizes.items() if len(size) > 1}
    return {key.removesuffix(".weight"): format_of("Q4_K_M", key, size, sizes) for key, size in matrices.items()}


@pytest.mark.parametrize("name", SHAPES)
def test_parameters_are_as_many_as_published(name):
    assert sum(map(math.prod, shapes.tensor_sizes(SHAPES[name]).values())) == PUBLISHED_PARAMETERS[name]


def test_the_mix_is_that_of_llama_quantize():
    mix, layers = mix_of("qwen3-0.6b"), [0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 24, 25, 26, 27]
    finer = {"token_embd", *(f"blk.{layer}.{matrix}" for layer in layers for matrix in ("attn_v", "ffn_down"))}
    assert mix == dict.fromkeys(mix, "Q4_K") | dict.fromkeys(finer, "Q6_K")


def test_a_table_that_is_not_the_head_gets_no_more_bits():
    mix = mix_of("qwen3-8b")
    assert (mix["token_embd"], mix["output"]) == ("Q4_K", "Q6_K")


def test_rows_that_256_does_not_divide_get_blocks_of_32():
    mix = mix_of("gemma3-1b")
    assert [mix[name] for name in ("token_embd", "blk.0.attn_v", "blk.3.attn_v")] == ["Q8_0", "Q8_0", "Q5_0"]
    assert [mix[name] for name in ("blk.0.attn_output", "blk.0.ffn_down")] == ["Q4_K", "Q6_K"]


@pytest.mark.parametrize(
    ("name", "format"), [("qwen3-0.6b", "Q4_K_M"), ("gemma3-1b", "Q8_0"), ("llama3.1-8b", "F16"), ("bonsai-8b", "Q4_0")]
)
def test_a_small_cut_runs(tmp_path, name, format):
    shapes.write_shape(tmp_path / "cut.gguf", small(name), format)
    with infer.load(tmp_path / "cut.gguf", backend="reference") as model:
        ids = model.tokenizer.encode("Any text, même 这个.")
        assert model.tokenizer.decode(ids) == "Any text, même 这个."
        assert 0.5 < np.std(model.logits(ids)) < 2
        assert model.chat([{"role": "user", "content": "Hi"}], max_tokens=2, ignore_eos=True).finish_reason == "length"


def test_every_merge_joins_two_earlier_tokens():
    metadata = vocabulary.byte_level(5000, "qwen2")
    ids = {token: id for id, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    assert len(ids) == 5000
    for left, right in map(str.split, metadata["tokenizer.ggml.merges"]):
        assert max(ids[left], ids[right]) < ids[left + right]


def test_the_command_cuts_layers(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3-8b", small("qwen3-8b"))
    path = tmp_path / "cut.gguf"
    assert CliRunner().invoke(shapes.main, ["Qwen3-8B", str(path), "--format", "q5_k", "--layers", "1"]).exit_code == 0
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    assert [tensor.tensor_type.name for tensor in matrices] == ["Q5_K"] * (7 + 2)


def test_an_unknown_format_is_refused_by_name(tmp_path):
    result = CliRunner().invoke(shapes.main, ["qwen3-0.6b", str(tmp_path / "cut.gguf"), "--format", "Q9"])
    assert result.exit_code == 1
    assert "unknown format 'Q9'" in result.stderr


def test_work_counts_one_table_and_stops_at_the_window(tmp_path):
    shapes.write_shape(tmp_path / "cut.gguf", small("gemma3-1b", tied=False), "F16")
    work = Work.of(tmp_path / "cut.gguf")
    matrices, norms = 256 * (2 * 1024 + 2 * 512 + 3 * 512), 6 * 256
    assert work.multiply_adds == 2 * matrices
    assert work.weight_bytes == 2 * (2 * matrices + 4 * norms) + 2 * 1000 * 256
    assert work.kv_bytes(10) == 10 * 4096
    assert work.kv_bytes(9999) == 512 * 4096

import gguf
import numpy as np
import pytest

from infer.formats import Traits
from infer_quants import infer_formats

FORMATS = {fmt.name: fmt for fmt in infer_formats()}
each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)


def random_blocks(fmt, count=600):
    return np.random.default_rng(0).integers(0, 256, (count, fmt.nbytes), np.uint8)


def assert_same_bits(actual, expected):
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(actual), ~numbers)
    assert np.array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@each_format
def test_sizes_and_ids_are_ggmls(fmt):
    kind = gguf.GGMLQuantizationType[fmt.name]
    assert (fmt.ggml_id, (fmt.weights, fmt.nbytes)) == (kind.value, gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"Q8_K"}))
def test_decodes_bit_for_bit_as_the_gguf_package(name):
    blocks = random_blocks(FORMATS[name])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(-1)
    assert_same_bits(FORMATS[name].decode(blocks), expected)


def test_q8_k_is_a_float_times_signed_bytes():
    blocks = random_blocks(FORMATS["Q8_K"])
    with np.errstate(all="ignore"):
        expected = blocks[:, :4].copy().view(np.float32) * blocks[:, 4:260].view(np.int8)
    assert_same_bits(FORMATS["Q8_K"].decode(blocks), expected.reshape(-1))


@each_format
def test_gives_its_known_answer(fmt):
    weights = fmt.decode(np.frombuffer(fmt.known.block, np.uint8)).astype(float)
    assert weights.sum() == pytest.approx(fmt.known.total, rel=1e-6)
    assert weights @ np.arange(fmt.weights) == pytest.approx(fmt.known.moment, rel=1e-6)


def test_traits_follow_from_the_description():
    assert FORMATS["Q4_1"].traits == Traits(32, 32, 4, 0, None, "f16", "f16", None, None)
    assert FORMATS["Q4_K"].traits == Traits(256, 32, 4, 0, None, "f16", "f16", "u8", "u8")
    assert FORMATS["Q6_K"].traits == Traits(256, 16, 6, 32, None, "f16", None, "i8", None)
    assert FORMATS["Q8_K"].traits == Traits(256, 256, 8, 128, None, "f32", None, None, None)
    assert [FORMATS[name].float_kind for name in ("F32", "F16", "BF16", "Q8_0")] == ["f32", "f16", "bf16", None]

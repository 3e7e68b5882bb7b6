import gguf
import numpy as np
import pytest

from infer.formats import Traits
from infer.packing import packable
from infer_quants import infer_formats

FORMATS = {fmt.name: fmt for fmt in infer_formats()}
each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
BONSAI = {"Q1_0", "Q2_0", "Q2_0_G128", "PQ2_0", "PTQ1_0"}
GGML = set(FORMATS) - BONSAI - {"MXFP4_OLLAMA"}


def random_blocks(fmt, count=2000):
    return np.random.default_rng(0).integers(0, 256, (count, fmt.nbytes), np.uint8)


def assert_same_bits(actual, expected):
    numbers = ~np.isnan(expected)
    assert np.array_equal(np.isnan(actual), ~numbers)
    assert np.array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("name", sorted(GGML))
def test_sizes_and_ids_are_ggmls(name):
    fmt, kind = FORMATS[name], gguf.GGMLQuantizationType[name]
    assert (fmt.ggml_id, (fmt.weights, fmt.nbytes)) == (kind.value, gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("name", sorted(GGML - {"Q8_K"}))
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


@pytest.mark.parametrize(
    ("name", "levels"), [("Q1_0", [-1, 1]), ("Q2_0", [-1, 0, 1, 2]), ("PQ2_0", [-1, 0, 1, 2])], ids=str
)
def test_bonsai_codes_follow_their_scale_lowest_bits_first(name, levels):
    blocks, width = random_blocks(FORMATS[name]), len(levels) // 2
    codes = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(len(blocks), -1, width) @ [1, 2][:width]
    with np.errstate(all="ignore"):
        expected = blocks[:, :2].copy().view(np.float16).astype(np.float32) * np.float32(levels)[codes]
    assert_same_bits(FORMATS[name].decode(blocks), expected.reshape(-1))


@pytest.mark.parametrize("name", ["PTQ1_0", "PQ2_0"])
def test_a_block_of_bonsai_2_has_its_published_weights(name):
    signs = (
        "---++00000+0-+0+-0++--0++0+0-0-0+0--+-+0+0-++-000-0-0+-+-++-0++0"
        "-000-++-0++-+---++-+-0++-0-+-+00-000+-0-+--00-+--0+00+0+-+-++0--"
    )
    weights = FORMATS[name].decode(np.frombuffer(FORMATS[name].known.block, np.uint8))
    assert weights.tolist() == [("-0+".index(sign) - 1) * 0.0112762451171875 for sign in signs]


@pytest.mark.parametrize("name", [*sorted(BONSAI), "TQ1_0", "TQ2_0", "MXFP4"])
def test_gets_the_tuned_kernels(name):
    assert packable(FORMATS[name])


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

import gguf
import ml_dtypes
import numpy as np
import pytest

from infer.formats import CodebookFormat
from infer.model.quantize.encoding import heeds_importance
from random_models import FORMATS

WRITABLE = [name for name, format in FORMATS.items() if format.encodes]
RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_t(8, (64, 256)).astype(np.float32) / 30
GGML_ERRORS = {
    "Q2_K": 0.2843,
    "Q3_K": 0.1579,
    "IQ3_S": 0.1447,
    "IQ3_XXS": 0.189,
    "IQ2_S": 0.2664,
    "IQ2_XS": 0.3116,
    "IQ2_XXS": 0.3598,
}
"""What ggml_quantize_chunk loses of those weights, if all are equally important."""


def encode(name, weights):
    return FORMATS[name].encode(weights.reshape(-1, FORMATS[name].weights))


def round_trip(name, weights):
    return FORMATS[name].decode(encode(name, weights)).reshape(weights.shape)


def error(decoded):
    return np.linalg.norm(decoded - WEIGHTS) / np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_loses_no_more_than_ggmls_own_rounding(name):
    kind = gguf.GGMLQuantizationType[name]
    ours = gguf.dequantize(encode(name, WEIGHTS), kind).reshape(WEIGHTS.shape)
    assert error(ours) <= error(gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind))


@pytest.mark.parametrize(
    ("name", "rival"), [("IQ4_NL", "Q4_0"), ("IQ4_XS", "Q4_0"), ("Q4_K", "Q4_0"), ("Q5_K", "Q5_0"), ("Q6_K", "Q5_1")]
)
def test_beats_ggmls_rounding_to_a_simpler_format(name, rival):
    ours = gguf.dequantize(encode(name, WEIGHTS), gguf.GGMLQuantizationType[name]).reshape(WEIGHTS.shape)
    kind = gguf.GGMLQuantizationType[rival]
    assert error(ours) < error(gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind))


@pytest.mark.parametrize(("name", "dtype"), [("F32", np.float32), ("F16", np.float16), ("BF16", ml_dtypes.bfloat16)])
def test_floats_round_to_nearest_even(name, dtype):
    weights = np.append(WEIGHTS, np.float32([1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8), 1e-40]))
    assert encode(name, weights).tobytes() == weights.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "levels"),
    [("Q1_0", (-1, 1)), ("Q2_0", (-1, 0, 1)), ("Q2_0", (-1, 0, 1, 2)), ("PQ2_0", (-1, 0, 1)), ("Q4_0", range(-8, 8))],
)
def test_weights_that_lie_on_the_levels_come_back_exactly(name, levels):
    blocks = RNG.permuted(np.resize(np.float32(levels), (20, FORMATS[name].weights)), axis=1)
    weights = blocks * RNG.uniform(0.001, 0.1, (20, 1)).astype(np.float16)
    assert np.array_equal(round_trip(name, weights), weights)


def test_one_bit_keeps_the_signs_at_the_mean_size():
    assert round_trip("Q1_0", np.float32([[1, -3] * 64])).tolist() == [[2, -2] * 64]


def test_q8_0_never_uses_minus_128():
    assert encode("Q8_0", WEIGHTS * 1e-4)[:, 2:].view(np.int8).min() == -127


@pytest.mark.parametrize("name", WRITABLE)
@pytest.mark.filterwarnings("error")
def test_flat_blocks_come_back(name):
    weights = np.repeat(np.float32([[0], [0.5], [-0.5], [1e-30]]), 256, axis=1)
    decoded = round_trip(name, weights)
    if isinstance(FORMATS[name], CodebookFormat):  # Few of its entries are flat, so only the means come back.
        np.testing.assert_allclose(decoded.mean(axis=1), weights[:, 0], rtol=0.15, atol=2e-3)
    else:
        np.testing.assert_allclose(decoded, weights, atol=2e-3)


@pytest.mark.parametrize("name", WRITABLE)
def test_a_block_does_not_depend_on_its_neighbours(name):
    blocks = WEIGHTS.reshape(-1, FORMATS[name].weights)[:9]
    assert np.array_equal(encode(name, blocks), np.vstack([encode(name, block) for block in blocks]))


@pytest.mark.parametrize(("name", "ggmls"), GGML_ERRORS.items())
def test_a_narrow_format_loses_less_than_with_ggmls_search(name, ggmls):
    data = FORMATS[name].encode(WEIGHTS, np.ones_like(WEIGHTS))
    assert error(gguf.dequantize(data, gguf.GGMLQuantizationType[name]).reshape(WEIGHTS.shape)) < ggmls


def test_mxfp4_keeps_weights_that_are_in_it_already():
    blocks = RNG.integers(0, 256, (200, 17), np.uint8)
    blocks[:, 0] = RNG.integers(2, 250, 200)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(round_trip("MXFP4", weights), weights)


@pytest.mark.parametrize("name", [name for name in WRITABLE if heeds_importance(FORMATS[name])])
@pytest.mark.filterwarnings("error")
def test_important_weights_lose_less(name):
    format = FORMATS[name]
    blocks = WEIGHTS.reshape(-1, format.weights)
    importance = np.random.default_rng(1).lognormal(0, 2, blocks.shape).astype(np.float32)
    importance[0] = 0
    plain, weighted = (format.decode(format.encode(blocks, each)).reshape(blocks.shape) for each in (None, importance))
    assert np.sum(importance * (weighted - blocks) ** 2) < 0.99 * np.sum(importance * (plain - blocks) ** 2)
    assert np.linalg.norm(weighted[0] - blocks[0]) < 1.3 * np.linalg.norm(plain[0] - blocks[0])

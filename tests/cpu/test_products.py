"""Matrix products and layouts: each format on each instruction set, against float64 arithmetic on decoded weights."""

import numpy as np
import pytest

from infer.checkpoints import StoredTensor
from infer.formats import Block
from infer.ops import Embed, GatedMatMul, MatMul
from infer.ops.elementwise import gelu, silu
from infer.packing import packable
from infer_cpu import device as cpu_device
from tests.cpu.made_up_formats import TILED, UNTILED
from tests.cpu.rig import ALL_FORMATS, as_int8, assert_same_bits, random_matrix

# The made-up formats have these ones' traits, which are all that a tile depends on. Conformance runs them by name.
ALIKE = {"Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "TQ1_0", "TQ2_0"}
TUNED = [name for name, each in ALL_FORMATS.items() if (each.float_kind or packable(each)) and name not in ALIKE]
QUANTISED = [name for name in TUNED if not ALL_FORMATS[name].float_kind]


@pytest.fixture(scope="module", autouse=True)
def compiled_together(bench):
    """Compiling is most of the time here, and one format at a time would leave cores idle."""
    matrices = [random_matrix(ALL_FORMATS[name], 1, widths(ALL_FORMATS[name])[-1]) for name in TUNED]
    plans = [bench.plan(MatMul(), activations(1, 768), *matrices, activations=each) for each in ("int8", "f32")]
    plans += [bench.plan(Embed(matrix.shape[1]), matrix) for matrix in matrices]
    bench.device.prepare([launch for _, plan in plans for launch in plan], [(m, bench.spec(m)) for m in matrices])


def activations(rows, columns):
    return np.random.default_rng(columns).standard_normal((rows, columns), np.float32)


def assert_product(actual, x, matrix):
    """Within float32's rounding of the terms. A format's minimum makes terms as large as its largest weight."""
    x, weights = x.astype(float), matrix.decode().astype(float)
    terms = np.abs(x).sum(axis=1, keepdims=True) * np.abs(weights).max()
    assert (np.abs(actual - x @ weights.T) / terms).max() < 2**-21


def widths(format):
    if format.float_kind:
        return 1, 37, 96, 577
    return sorted({-(-width // format.weights) * format.weights for width in (32, 96, 576)})


@pytest.mark.parametrize("precision", ["int8", "f32"])
@pytest.mark.parametrize("name", TUNED)
def test_products_are_right_and_the_same_for_any_number_of_tokens(bench, name, precision):
    format = ALL_FORMATS[name]
    for columns in widths(format):
        matrices = [random_matrix(format, rows, columns) for rows in (1, 19, 67)]
        x = activations(200 if columns == widths(format)[0] else 17, columns)
        products = bench.run(MatMul(), x, *matrices, activations=precision)
        assert bench.chosen.name == "panels"
        rounded = bench.rounded(x, format) if precision == "int8" and name in QUANTISED else x
        for product, matrix in zip(products, matrices, strict=True):
            assert_product(product, rounded, matrix)
        for count in (1, 2, 3, 4, 5, 6, 7, 8, 17, 48, 49, 97):
            fewer = bench.run(MatMul(), x[-count:], *matrices, activations=precision)
            assert_same_bits(np.hstack(fewer), np.hstack(products)[-count:])


def test_formats_that_fit_no_tile_are_multiplied_in_place_even_beside_one_that_does(bench):
    x, matrices = activations(3, 96), [random_matrix(f, 19, 96) for f in (*UNTILED.values(), TILED["ByteScales"])]
    products = bench.run(MatMul(), x, *matrices, activations="f32")
    assert bench.chosen.name == "panels"
    for product, matrix in zip(products, matrices, strict=True):
        assert_product(product, x, matrix)


@pytest.mark.parametrize("name", TUNED)
def test_repacking_loses_no_bit_of_any_bytes_and_takes_little_more_room(bench, name):
    format = ALL_FORMATS[name]
    rows, columns = 35, widths(format)[-1]
    matrix = StoredTensor(
        name, (rows, columns), format, np.random.default_rng(0).bytes(format.size_of((rows, columns)))
    )
    (held,) = bench.run(Embed(columns), matrix, tokens=range(rows))
    assert_same_bits(held, matrix.decode())
    assert bench.spec(matrix).layout.nbytes(1024, columns) <= 1.2 * format.size_of((1024, columns))


def test_a_matrix_that_is_repacked_in_pieces_is_whole(bench, monkeypatch):
    monkeypatch.setattr(cpu_device, "_PIECE", 1)
    matrix = random_matrix(ALL_FORMATS["Q4_0"], 131, 576)
    assert_same_bits(bench.run(Embed(576), matrix, tokens=range(131))[0], matrix.decode())


def extreme_blocks(format):
    """Two blocks with finite weights: one whose codes are all of the lowest level, and one of the highest."""
    index, levels = np.arange(format.weights, dtype=np.int32), np.array(format.table or range(2**format.bits))
    start = random_matrix(format, 1, format.weights).data
    # A bit of a code depends on one bit of the block, so the flips that bring the codes nearer can be made together.
    flips = np.packbits(np.eye(8 * format.nbytes, dtype=np.uint8), axis=1)
    blocks = []
    for code in (levels.argmin(), levels.argmax()):
        wrong = np.bitwise_count(format.code(Block.of(np.vstack([start, start ^ flips])), index) ^ int(code)).sum(1)
        blocks.append(start ^ np.bitwise_or.reduce(flips[wrong[1:] < wrong[0]]))
        assert (format.code(Block.of(blocks[-1][None]), index) == code).all()
    return np.array(blocks)


@pytest.mark.parametrize("name", QUANTISED)
def test_the_most_extreme_codes_and_activations_overflow_no_sum(bench, name):
    format = ALL_FORMATS[name]
    matrix = StoredTensor(name, (2, 3 * format.weights), format, np.tile(extreme_blocks(format), 3).tobytes())
    pairs = [[1, 1], [-1, -1], [1, -1], [-1, 1], [1, 64 / 63], [-1, -64 / 63]]
    x = np.tile(np.float32(pairs), matrix.shape[1] // 2)
    for rows in (*x[:, None], x[:4], x):
        assert_product(bench.run(MatMul(), rows, matrix)[0], bench.rounded(rows, format), matrix)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(bench, value):
    x, matrix = activations(66, 64), random_matrix(ALL_FORMATS["Q4_0"], 5, 64)
    x[range(64), range(64)] = value
    (product,) = bench.run(MatMul(), x, matrix)
    assert np.isnan(product[:64]).all()
    assert_product(product[64:], as_int8(x[64:]), matrix)


def test_activations_of_any_magnitude_are_quantised(bench):
    x, matrix = activations(4, 64) * np.float32([[1e-25], [1e30], [1e-40], [0]]), random_matrix(TILED["TwoBits"], 5, 64)
    (product,) = bench.run(MatMul(), x, matrix)
    assert_product(product[:2], as_int8(x[:2]), matrix)
    assert np.abs(product[2:]).max() < 1e-37


@pytest.mark.parametrize("activation", [silu, gelu])
def test_a_gated_product_is_right_for_two_formats_and_gates_of_any_size(bench, activation):
    x = activations(98, 96) * np.geomspace(1e-3, 1e15, 98, dtype=np.float32)[:, None]
    matrices = random_matrix(ALL_FORMATS["Q5_0"], 67, 96), random_matrix(ALL_FORMATS["F16"], 67, 96)
    gate, up = (product.astype(float) for product in bench.run(MatMul(), x, *matrices))
    (gated,) = bench.run(GatedMatMul(activation), x, *matrices)
    assert bench.chosen.name == "gated panels"
    assert (np.abs(gated - activation(gate) * up) / np.abs(gate * up)).max() < 2**-21

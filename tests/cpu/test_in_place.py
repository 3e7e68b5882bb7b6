"""Products with matrices that stay as they lie in the file, on each instruction set."""

import numpy as np
import pytest

from infer.checkpoints import StoredTensor
from infer.formats import Format
from infer.lang import lookup, maximum, to_float, where
from infer.ops import GatedMatMul, MatMul
from infer.ops.elementwise import silu
from infer.tensor import InPlace, Matrix
from tests.cpu.rig import ALL_FORMATS, Bench, assert_same_bits, random_matrix


class Awkward(Format):
    """What no real format does: blocks that are no whole chunks, a byte that says which to read, and odd arithmetic."""

    weights, nbytes = 48, 11

    def value(self, block, i):
        byte = block.u8(3 + (block.u8(2) + i) % 8)
        level = where(i % 3 == 0, lookup((-100, 5, -1, 7), byte & 3), maximum(byte // 3, 40) - 60)
        return block.f16(0) * where(byte > 200, lookup((0.5, -1.25), byte & 1), to_float(level))


class Unpacked(Bench):
    def spec(self, source):
        spec = super().spec(source)
        return Matrix(*source.shape, InPlace(source.format)) if isinstance(source, StoredTensor) else spec


def activations(rows, columns):
    return np.random.default_rng(columns).standard_normal((rows, columns), np.float32)


@pytest.mark.parametrize("format", [ALL_FORMATS["IQ2_XXS"], ALL_FORMATS["F16"], Awkward()], ids=str)
def test_every_weight_is_exact_and_a_product_is_the_same_for_any_number_of_tokens(bench, format):
    bench, columns = Unpacked(bench.device), max(2 * format.weights, 192)
    matrix, x = random_matrix(format, 67, columns), activations(103, columns)
    assert np.array_equal(bench.run(MatMul(), np.eye(columns, dtype=np.float32), matrix)[0].T, matrix.decode())
    assert bench.chosen.name == "panels"
    (product,) = bench.run(MatMul(), x, matrix)
    np.testing.assert_allclose(product, x.astype(float) @ matrix.decode().T, atol=1e-5)
    for count in (1, 7):
        assert_same_bits(bench.run(MatMul(), x[-count:], matrix)[0], product[-count:])


def test_a_codebook_shares_a_product_with_a_repacked_matrix(bench):
    x, matrices = activations(7, 256), [random_matrix(ALL_FORMATS[name], 19, 256) for name in ("F16", "IQ2_XXS")]
    gate, up = (x.astype(float) @ matrix.decode().T for matrix in matrices)
    np.testing.assert_allclose(bench.run(MatMul(), x, *matrices), [gate, up], atol=1e-5)
    np.testing.assert_allclose(bench.run(GatedMatMul(silu), x, *matrices)[0], silu(gate) * up, atol=1e-5)
    assert bench.chosen.name == "gated panels"

"""Products with matrices that stay as they lie in the file, on each instruction set."""

import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from infer.checkpoints import StoredTensor
from infer.formats import Block, Format
from infer.lang import lookup, maximum, to_float, where
from infer.ops import Experts, GatedMatMul, MatMul
from infer.ops.elementwise import silu
from infer.packing import packable
from infer.tensor import InPlace, Matrix
from infer_cpu.backend import CpuBackend
from infer_cpu.bit_fields import BitFields
from made_up_codebooks import UNPACKED_CODEBOOKS
from tests.cpu.made_up_formats import TILED, Packed
from tests.cpu.rig import ALL_FORMATS, Bench, Target, assert_same_bits, random_matrix


class Awkward(Format):
    """What no real format does: blocks that are no whole chunks, a byte that says which to read, and odd arithmetic."""

    weights, nbytes = 48, 11

    def value(self, block, i):
        byte = block.u8(3 + (block.u8(2) + i) % 8)
        level = where(i % 3 == 0, lookup((-100, 5, -1, 7), byte & 3), maximum(byte // 3, 40) - 60)
        return block.f16(0) * where(byte > 200, lookup((0.5, -1.25), byte & 1), to_float(level))


class Roundabout(Packed):
    """Its codes are small integers but no bit fields, as a byte says which to read. A block is shorter than a quad."""

    weights, group, bits, zero, head = 32, 16, 2, 1, 1

    def code(self, block, i):
        return block.u8(3 + (block.u8(2) + i // 4) % 8) >> i % 4 * 2 & 3


class Nibbles(Packed):
    """Fields that lie end to end from an odd byte, in a block that is longer than a slice."""

    weights, group, bits, zero, head = 512, 64, 4, 8, 1


ODD = Roundabout(), Nibbles()


class Unpacked(Bench):
    def spec(self, source):
        spec = super().spec(source)
        return Matrix(*source.shape, InPlace(source.format)) if isinstance(source, StoredTensor) else spec


def activations(rows, columns):
    return np.random.default_rng(columns).standard_normal((rows, columns), np.float32)


@pytest.mark.parametrize("format", [UNPACKED_CODEBOOKS[0], ALL_FORMATS["F16"], Awkward()], ids=str)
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
    x = activations(7, 256)
    matrices = [random_matrix(format, 19, 256) for format in (ALL_FORMATS["F16"], UNPACKED_CODEBOOKS[0])]
    gate, up = (x.astype(float) @ matrix.decode().T for matrix in matrices)
    np.testing.assert_allclose(bench.run(MatMul(), x, *matrices), [gate, up], atol=1e-5)
    np.testing.assert_allclose(bench.run(GatedMatMul(silu), x, *matrices)[0], silu(gate) * up, atol=1e-5)
    assert bench.chosen.name == "gated panels"


def before_a_hole(matrix):
    """The same matrix, at an odd address if its size is odd, and ending where a page that cannot be read begins."""
    size = -(-matrix.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    memory[size - matrix.nbytes : size] = matrix.source
    hole = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return replace(matrix, source=memory, offset=size - matrix.nbytes)


def assert_as_if_repacked(bench, format, precision):
    """Over several slices and a part of one, with tiles that are whole and short, on every path for so many tokens."""
    columns = -(-800 // format.weights) * format.weights
    matrices = [random_matrix(format, rows, columns) for rows in (1, 16, 67)]
    in_place, guarded, x = Unpacked(bench.device), list(map(before_a_hole, matrices)), activations(16, columns)
    expected = np.hstack(bench.run(MatMul(), x, *matrices, activations=precision))
    for count in (1, 2, 4, 16):
        products = in_place.run(MatMul(), x[-count:], *guarded, activations=precision)
        assert in_place.chosen.name == "panels"
        assert_same_bits(np.hstack(products), expected[-count:])


@pytest.fixture(scope="module")
def fastest(native_isas):
    with Bench.on(Target(CpuBackend(), native_isas[0]), threads=3) as bench:
        yield bench


@pytest.mark.parametrize("name", ["Q5_0", "F16"])
def test_a_product_has_the_same_bits_as_if_repacked_and_reads_nothing_past_its_matrix(bench, name):
    assert_as_if_repacked(bench, ALL_FORMATS[name], "int8")


@pytest.mark.parametrize("format", [Roundabout(), TILED["ByteScales"]], ids=str)
def test_so_does_one_with_a_format_of_a_third_party(fastest, format):
    assert_as_if_repacked(fastest, format, "int8")


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["int8", "f32"])
@pytest.mark.parametrize("format", [*(f for f in ALL_FORMATS.values() if f.float_kind or packable(f)), *ODD], ids=str)
def test_so_does_one_with_any_format_that_can_be_repacked(bench, format, precision):
    assert_as_if_repacked(bench, format, precision)


def test_experts_have_the_same_bits_as_if_repacked(fastest):
    op, x, stacks = Experts(silu, 3, 0), activations(9, 96), [random_matrix(ALL_FORMATS["Q5_0"], 3 * 96, 96)] * 3
    routing = np.resize(np.float32([[2, 0, 1, 1], [1, 2, 1, 1]]), (9, 4))
    (expected,), in_place = fastest.run(op, x, routing, *stacks), Unpacked(fastest.device)
    for count in (1, 2, 9):
        assert_same_bits(in_place.run(op, x[:count], routing[:count], *map(before_a_hole, stacks))[0], expected[:count])
        assert in_place.chosen.name == "sorted experts"


@pytest.mark.parametrize("format", [*filter(packable, ALL_FORMATS.values()), *ODD], ids=str)
def test_codes_that_are_bit_fields_come_out_four_at_a_time(format):
    fields = BitFields.of(format)
    assert (fields is None) == (format.name in ("PTQ1_0", "TQ1_0", "Roundabout"))
    if fields:
        blocks = np.random.default_rng(1).integers(0, 256, (64, format.nbytes), np.uint8)
        padded = np.pad(blocks, ((0, 0), (4, 4)))
        step = fields.steps(lambda at: padded[:, at + 4 : at + 8].copy().view("<i4").astype(np.int64), 0)
        steps = np.hstack([step(n) for n in range(format.weights // 4)]).astype("<u4")
        assert np.array_equal(steps.view(np.uint8), format.code(Block.of(blocks), np.arange(format.weights)))

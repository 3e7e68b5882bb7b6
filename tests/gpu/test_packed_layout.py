"""Repacking loses nothing, takes little room, and is read with few loads."""

import numpy as np
import pytest

import numpy_kernels
from cuda_sites import FORMATS
from infer.errors import InferError
from infer.gpu.layout import Packed, PackedRows, tuned_layout
from infer.lang import Element, Kernel, Schedule
from infer.lang.ir import Let, walk
from infer.synthetic import random_weights
from infer.tensor import InPlace
from made_up_codebooks import PACKED_CODEBOOKS, UNPACKED_CODEBOOKS
from tests.cpu import made_up_formats

ROWS = 3
CODEBOOKS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
SHIPPED = [format for format in FORMATS.all if not format.float_kind]


def made_up(name, **traits):
    return type(name, (made_up_formats.Packed,), {"weights": 32, "group": 32, **traits})()


class WiderScales(type(FORMATS["Q2_K"])):
    """It inherits a `group_range` that its scales do not keep to."""

    def group_scale(self, block, g):
        return block.u8(g) & 63


MADE_UP = [
    *made_up_formats.TILED.values(),
    *(made_up(f"Zero{zero}Of{bits}", bits=bits, zero=zero) for bits, zero in [(1, 1), (3, 3), (6, 5), (7, 0), (8, 3)]),
    made_up("TwoBitTable", bits=2, table=(-9, -1, 2, 30)),
    made_up("ShiftedTable", bits=3, zero=100, table=(0, 255, 7, 130, 128, 127, 64, 3)),
    made_up("FallingTable", bits=3, table=tuple(range(200, 0, -25))),
    made_up("LongTable", bits=2, table=(4, 0, 2, 6, 8)),
    WiderScales(),
    *PACKED_CODEBOOKS,
]
CASES = [
    pytest.param(format, permutes, id=f"{format.name}{', permutes' * permutes}")
    for format in SHIPPED + MADE_UP
    for permutes in ((False, True) if format.traits.table else (False,))
]


def read_back(layout, data, columns):
    """The matrix as each of the layout's readers gives it, after its repack kernel has run."""
    schedule = Schedule(words_only=True, permutes=layout.permutes)
    chunks = columns // 32
    packed = np.full(layout.nbytes(ROWS, columns) // 4, -1, np.int32)
    buffers = {"sizes": np.int32([ROWS, 0]), "source": np.pad(data, (0, -len(data) % 4)), "target": packed}
    numpy_kernels.run(layout.repack(columns, schedule), ROWS * chunks + 1, buffers)

    def results(count, trace):
        k = Kernel("read", schedule)
        out = k.buffer("out", Element.F32, count, writable=True)
        first = k.group_x * count
        for n, value in enumerate(trace(PackedRows(k, "w", layout, columns), first // columns, first % columns)):
            out[k.group_x, n] = value
        values = np.full(ROWS * columns, np.nan, np.float32)
        numpy_kernels.run(k, len(values) // count, {"w": packed, "out": values})
        return values

    def in_runs(matrix, row, column):
        codes = matrix.codes(row, column // 32, 2)
        for n, own in enumerate([codes[: len(codes) // 2], codes[len(codes) // 2 :]]):
            levels, factors = matrix.levels_and_factors(row, column // 32 + n, own)
            assert all((offset is None) != (layout.coding.for_few_tokens.zero != 0 or has_min) for _, offset in factors)
            for i in range(32):
                scale, offset = factors[i * layout.parts // 32]
                yield scale * (levels[i // 4] << 24 - i % 4 * 8 >> 24) - (0.0 if offset is None else offset)

    has_min = layout.format.traits.block_min is not None
    single = results(1, lambda matrix, row, column: [matrix.weight(row, column)])
    return single, results(32, lambda matrix, row, column: matrix.floats(row, column // 32)), results(64, in_runs)


@pytest.mark.parametrize(("format", "permutes"), CASES)
def test_every_reader_gives_the_weights_of_the_file(format, permutes):
    columns = 768
    data = random_weights(format, (ROWS, columns), 1.0, np.random.default_rng(0))
    expected = format.decode(data)
    single, floats, levels = read_back(tuned_layout(format, permutes=permutes), data, columns)
    assert single.tobytes() == expected.tobytes()
    np.testing.assert_allclose(floats, expected, rtol=0, atol=2e-6)
    np.testing.assert_allclose(levels, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("format", PACKED_CODEBOOKS + UNPACKED_CODEBOOKS, ids=str)
def test_a_codebook_format_decodes_as_its_formula_says(format):
    data = random_weights(format, (40, format.weights), 1.0, np.random.default_rng(0))
    assert np.array_equal(format.decode(data), format.expected(data.reshape(40, -1)).ravel())


@pytest.mark.parametrize("format", UNPACKED_CODEBOOKS, ids=str)
def test_a_codebook_whose_levels_are_not_bytes_stays_in_place(format):
    assert tuned_layout(format) == InPlace(format)


def test_a_codebook_format_with_arithmetic_of_its_own_stays_in_place():
    class Halved(type(FORMATS["IQ2_S"])):
        def value(self, block, i):
            return super().value(block, i) * 0.5

    assert isinstance(tuned_layout(Halved()), InPlace)


def test_a_codebook_format_that_would_grow_stays_in_place():
    class SharedSigns(type(FORMATS["IQ1_S"])):
        codebook = np.abs(FORMATS["IQ1_S"].codebook)
        delta = 0

        def signs(self, block, n):
            return self.delta_sign(block, n) * 255

    assert isinstance(tuned_layout(SharedSigns()), InPlace)


@pytest.mark.parametrize("entries", [[[1, 2, 3]], [[0.5] * 4], [[200] * 8], [1, 2, 3, 4]], ids=str)
def test_a_codebook_of_another_kind_is_refused_by_name(entries):
    class Odd(type(PACKED_CODEBOOKS[0])):
        pass

    Odd.codebook = entries
    with pytest.raises(InferError, match="codebook of the format Odd must be entries of 4 or 8 integers"):
        Odd().decode(np.zeros(Odd.nbytes, np.uint8))


@pytest.mark.parametrize("name", [*CODEBOOKS, "Q2_K", "MXFP4"])
@pytest.mark.parametrize(("columns", "growth"), [(4096, 1.08), (512, 1.15)])
def test_repacking_takes_little_more_room_than_the_file(name, columns, growth):
    layout = tuned_layout(FORMATS[name])
    assert isinstance(layout, Packed)
    assert layout.nbytes(1, columns) <= growth * FORMATS[name].size_of((columns,))


def table_loads(name, permutes):
    """How many loads from anything but the matrix the levels of a chunk take."""
    k = Kernel("read", Schedule(words_only=True, permutes=permutes))
    PackedRows(k, "w", tuned_layout(FORMATS[name], permutes=permutes), 4096).levels(k.group_y, k.group_x)
    return sum(isinstance(each, Let) and bool(each.memory) and each.memory.key != "w" for each in walk(k.body))


@pytest.mark.parametrize("permutes", [False, True])
def test_small_tables_take_no_loads_and_a_codebook_gives_four_levels_or_more_for_each(permutes):
    eights = {"IQ1_S": 4, "IQ1_M": 4} | dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S"], 4 if permutes else 8)
    expected = {"IQ4_XS": 0, "IQ4_NL": 0, "MXFP4": 0, "IQ3_XXS": 8, "IQ3_S": 8} | eights
    assert {name: table_loads(name, permutes) for name in expected} == expected


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0", "Q3_K", "Q6_K", "Q8_K", "TQ1_0", "TQ2_0", "PQ2_0"])
def test_a_centred_format_needs_no_offset(name):
    assert not tuned_layout(FORMATS[name]).has_offset

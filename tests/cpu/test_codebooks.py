"""Products with codebook formats in each of their three layouts: expanded, as indices in tiles, and in place."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.published import SHAPES
from benchmarks.shapes import write_shape
from infer.buffers import OutOfMemory
from infer.checkpoints import StoredTensor
from infer.model.loading import prepared
from infer.ops import Embed, Experts, MatMul
from infer.ops.elementwise import silu
from infer.placement.fitting import ModelFitter
from infer.plugins import Plugins
from infer.settings import Settings
from infer.tensor import InPlace, Matrix
from infer_cpu.backend import CpuBackend
from infer_cpu.codebook_tiles import CodebookTiles
from infer_cpu.layouts import layout_for
from infer_cpu.tiles import CodeTiles
from made_up_codebooks import PACKED_CODEBOOKS, UNPACKED_CODEBOOKS, MadeUp, WithGroups, WithSigns, drawn
from tests.cpu.rig import ALL_FORMATS, Bench, Target, as_int8, assert_same_bits, random_matrix
from tests.cpu.test_later_isas import on_x86_linux, target_for  # noqa: F401

SHIPPED = [ALL_FORMATS[name] for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")]


class EvenlySpaced(MadeUp):
    """Its levels are a power of two apart, so they need no table."""

    codebook = drawn((-3, -1, 1, 3), 300, 8)


class WithSignsAndGroups(WithSigns, WithGroups, MadeUp):
    """It is like IQ2_XS, in short blocks that compile quickly."""

    codebook = drawn((8, 25, 43), 512, 8)
    group = 16
    fraction_bits = 3


class InLayout(Bench):
    def __init__(self, device, layout):
        super().__init__(device)
        self.layout = layout

    def spec(self, source):
        return Matrix(*source.shape, self.layout) if isinstance(source, StoredTensor) else super().spec(source)


def in_each_layout(bench, format, lanes):
    compact = [CodebookTiles(format, lanes)] if CodebookTiles.can_hold(format) else []
    return [InLayout(bench.device, layout) for layout in (*compact, CodeTiles(format, lanes), InPlace(format))]


def activations(rows, columns):
    return np.random.default_rng(columns).standard_normal((rows, columns), np.float32)


def assert_right_and_alike(bench, format, lanes):
    """With tiles that are whole and short, on the path for each number of tokens."""
    matrix = random_matrix(format, 67, 512)
    x = activations(16, 512)
    benches = in_each_layout(bench, format, lanes)
    (product,) = benches[0].run(MatMul(), x, matrix)
    np.testing.assert_allclose(product, as_int8(x) @ matrix.decode().T, atol=1e-5)
    for each in benches:
        for count in (1, 2, 4, 16):
            assert_same_bits(each.run(MatMul(), x[-count:], matrix)[0], product[-count:])
            assert each.chosen.name == "panels"


@pytest.fixture(scope="module")
def fastest(native_isas):
    return Target(CpuBackend(), native_isas[0])


def test_every_layout_gives_the_same_bits_for_any_number_of_tokens(fastest):
    with Bench.on(fastest, threads=3) as bench:
        assert_right_and_alike(bench, WithSignsAndGroups(), fastest.isa.lanes)


@pytest.mark.thorough
@pytest.mark.parametrize("format", [*SHIPPED, *PACKED_CODEBOOKS, EvenlySpaced()], ids=str)
def test_so_it_does_for_any_codebook(fastest, format):
    with Bench.on(fastest, threads=2) as bench:
        assert_right_and_alike(bench, format, fastest.isa.lanes)


@pytest.mark.thorough
@pytest.mark.parametrize("format", [WithSignsAndGroups(), PACKED_CODEBOOKS[3]], ids=str)
def test_so_it_does_on_any_instruction_set(target, bench, format):
    assert_right_and_alike(bench, format, target.isa.lanes)


@pytest.mark.thorough
@pytest.mark.parametrize("format", [ALL_FORMATS["IQ1_M"], ALL_FORMATS["IQ3_S"], PACKED_CODEBOOKS[3]], ids=str)
def test_every_weight_is_exact_with_float_activations(fastest, format):
    matrix = random_matrix(format, 19, 256)
    with Bench.on(fastest, threads=2) as bench:
        for each in in_each_layout(bench, format, fastest.isa.lanes):
            (product,) = each.run(MatMul(), np.eye(256, dtype=np.float32), matrix, activations="f32")
            assert np.array_equal(product.T, matrix.decode())


@pytest.mark.thorough
def test_experts_have_the_same_bits_in_every_layout(fastest):
    format = ALL_FORMATS["IQ2_XS"]
    stacks = [random_matrix(format, 3 * 256, 256)] * 3
    routing = np.resize(np.float32([[2, 0, 1, 1], [1, 2, 1, 1]]), (9, 4))
    with Bench.on(fastest, threads=2) as bench:
        benches = in_each_layout(bench, format, fastest.isa.lanes)
        first, *others = (each.run(Experts(silu, 3, 0), activations(9, 256), routing, *stacks)[0] for each in benches)
    assert np.isfinite(first).all()
    for other in others:
        assert_same_bits(other, first)


def growth(format, **settings):
    return layout_for(format, 8, Settings(**settings)).nbytes(8, 256) / format.size_of((8, 256))


@pytest.mark.parametrize("format", SHIPPED, ids=str)
def test_only_signed_codebooks_expand_and_only_for_few_threads_or_on_request(format):
    assert 1 < growth(format, threads=9) == growth(format, threads=2, expand_codebooks="off") < 1.22
    assert growth(format, threads=8) == growth(format, threads=64, expand_codebooks="on") < 1.65
    assert (growth(format, threads=8) > 1.25) == format.has_signs
    assert growth(format, repack=False, expand_codebooks="on") == 1


@pytest.mark.parametrize("format", UNPACKED_CODEBOOKS, ids=str)
def test_a_codebook_whose_levels_are_not_bytes_stays_in_place(format):
    assert layout_for(format, 8, Settings()) == InPlace(format)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("codebooks") / "model.gguf"
    write_shape(path, replace(SHAPES["qwen3-0.6b"].cut(1), vocab=512), "IQ2_XXS", quick=True)
    return path


def fitted(path, **given):
    plugins = Plugins()
    traced, info, settings = prepared(plugins, path, "cpu", None, "default", {"threads": 2, "context": 16, **given})
    with closing(ModelFitter(plugins, traced, info, settings)) as fitter:
        (part,), fit = fitter.choose()
    return {type(matrix.layout) for matrix in part.matrices.values()}, fit.notes


def test_a_model_that_would_not_fit_if_expanded_keeps_its_indices(small_model):
    """Its 16 million weights take 6.9 MB expanded, and 4.8 MB as indices."""
    assert fitted(small_model) == ({CodeTiles}, [])
    layouts, (note,) = fitted(small_model, memory_limit=6_500_000)
    assert layouts == {CodebookTiles}
    assert "expand_codebooks is off" in note
    with pytest.raises(OutOfMemory):
        fitted(small_model, memory_limit=6_500_000, expand_codebooks="on")


@pytest.mark.thorough
@pytest.mark.parametrize("format", [*SHIPPED, *PACKED_CODEBOOKS], ids=str)
def test_a_table_that_is_also_the_head_gives_its_rows_in_every_layout(fastest, format):
    table = random_matrix(format, 19, 512)
    tokens = list(range(19))
    with Bench.on(fastest, threads=2) as bench:
        for each in in_each_layout(bench, format, fastest.isa.lanes)[:-1]:
            assert np.array_equal(each.run(Embed(512), table, tokens=tokens)[0], table.decode())


@pytest.mark.thorough
@on_x86_linux
def test_sixteen_lanes_and_matrix_instructions_give_the_same_bits_too(target_for):  # noqa: F811
    target = target_for("amx")
    with Bench.on(target, threads=2) as bench:
        assert_right_and_alike(bench, WithSignsAndGroups(), target.isa.lanes)

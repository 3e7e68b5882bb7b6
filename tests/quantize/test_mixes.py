import gguf
import numpy as np
import pytest

import infer
from infer import hookimpl
from infer.formats import FormatMix, MixRule
from infer.model.quantize.recipe import Quantization
from infer.plugins import Plugins
from infer.tools.quantize.plan import Planner
from oracle_cases import MODELS, assert_close
from random_models import Shape, write_model

DEEP = Shape(layers=16, width=256, mlp_width=256, heads=8, kv_heads=2, head_dim=32, vocab=288)
NARROW = Shape(layers=2, width=96, mlp_width=256, heads=6, kv_heads=2, head_dim=16, tied=True)

# What llama-quantize gave DEEP: the bits of each layer's values, attention output and down, and the file type.
THEIRS = {
    "Q2_K": ("4444444444444444", "3333333333333333", "3333333333333333", 10),
    "Q2_K_S": ("4444444444444444", "2222222222222222", "4422222222222222", 21),
    "Q3_K_S": ("3333333333333333", "3333333333333333", "3333333333333333", 11),
    "Q3_K_M": ("5544444444444444", "4444444444444444", "5444444444444444", 12),
    "Q3_K_L": ("5555555555555555", "5555555555555555", "5555555555555555", 13),
    "Q4_K_S": ("5555444444444444", "4444444444444444", "5544444444444444", 14),
    "Q4_K_M": ("6644644644644666", "4444444444444444", "6644644644644666", 15),
    "Q5_K_S": ("5555555555555555", "5555555555555555", "5555555555555555", 16),
    "Q5_K_M": ("6655655655655666", "5555555555555555", "6655655655655666", 17),
    "IQ4_XS": ("5555555555555555", "4444444444444444", "5544444444444444", 30),
}


@pytest.fixture(scope="module")
def deep(plugins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    return Planner(plugins, write_model(folder / "s.gguf", shape=DEEP, formats="F16"), folder / "m.gguf")


def planned(planner, name, **options):
    (file,) = planner.plan(Quantization.named(planner.plugins, name, **options)).shards
    formats = {tensor.name.removesuffix(".weight"): tensor.format.name for tensor in file.tensors}
    return formats, file.metadata["general.file_type"]


@pytest.mark.parametrize("name", THEIRS)
def test_a_mix_gives_each_layer_what_llama_quantize_does(deep, name):
    formats, file_type = planned(deep, name.lower())
    kinds = "attn_v", "attn_output", "ffn_down"
    bits = ["".join(formats[f"blk.{layer}.{kind}"].lstrip("IQ")[0] for layer in range(16)) for kind in kinds]
    assert (*bits, file_type) == THEIRS[name]
    assert formats["output"] == "Q6_K"
    assert formats["token_embd"] == formats["blk.0.ffn_up"] == (name if name == "IQ4_XS" else name[:4])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("IQ2_XXS", ("Q2_K", "IQ2_XXS", "IQ2_XXS", "IQ2_XXS", "Q5_K", 19)),
        ("IQ2_S", ("IQ3_S", "IQ2_XS", "IQ3_S", "IQ2_XS", "Q5_K", 28)),
        ("IQ3_XXS", ("IQ3_S", "IQ2_S", "IQ3_S", "IQ3_XXS", "Q5_K", 23)),
        ("IQ3_XS", ("IQ3_S", "IQ3_XXS", "IQ3_S", "IQ3_XXS", "Q6_K", 22)),
        ("IQ3_M", ("IQ3_S", "IQ3_S", "Q4_K", "IQ3_S", "Q6_K", 27)),
    ],
)
def test_so_does_a_mix_of_codebooks(deep, name, expected):
    formats, file_type = planned(deep, name)
    names = "token_embd", "blk.5.attn_q", "blk.5.attn_output", "blk.5.ffn_up", "output"
    assert (*map(formats.get, names), file_type) == expected


def test_large_variants_keep_the_tables_in_eight_bits_and_pure_has_no_rules(deep):
    medium, _ = planned(deep, "Q4_K_M")
    assert planned(deep, "Q4_K_L") == (medium | {"output": "Q8_0", "token_embd": "Q8_0"}, 15)
    assert set(planned(deep, "Q4_K_M", pure=True)[0].values()) == {"Q4_K", "F32"}


@pytest.mark.parametrize(
    ("name", "query", "value", "down"),
    [("Q4_K_M", "Q5_0", "Q8_0", "Q6_K"), ("Q5_K_S", "Q5_1", "Q5_1", "Q5_K"), ("Q2_K", "IQ4_NL", "IQ4_NL", "Q3_K")],
)
def test_rows_that_are_no_multiple_of_256_fall_back(quantize, out, tmp_path, name, query, value, down):
    source = write_model(tmp_path / "s.gguf", shape=NARROW)
    result = quantize(source, name)
    assert "do not divide the rows of 12 of the 15 matrices" in result.err
    found = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert [found[f"blk.1.{kind}.weight"] for kind in ("attn_q", "attn_v", "ffn_down")] == [query, value, down]
    assert found["token_embd.weight"] == "Q8_0"
    with infer.load(out, "reference", preset="exact") as written:
        expected = written.logits([1, 2, 3])
    with infer.load(source, "reference", preset="exact", quantize=name.lower()) as at_load:
        assert_close(at_load.logits([1, 2, 3]), expected)


def test_only_routed_experts_get_mxfp4(plugins, out):
    formats, file_type = planned(Planner(plugins, MODELS / "qwen35moe" / "hf", out), "mxfp4_moe")
    assert {name for name, format in formats.items() if format == "MXFP4"} == {n for n in formats if "_exps" in n}
    assert (formats["blk.0.ffn_up_shexp"], formats["blk.0.ffn_gate_inp"], file_type) == ("Q8_0", "F32", 38)


class Mixes:
    @hookimpl
    def infer_format_mixes(self):
        last = MixRule("Q8_0", ["gate"], lambda site: site.layer == site.layers - 1)
        return [
            FormatMix("Mine", "Q4_K", [last]),
            FormatMix("Unwritable", "Q2_K", [MixRule("Q8_K", ["up"])]),
            FormatMix("Tiny", "IQ1_S"),
        ]


def test_a_plugin_adds_a_mix(tmp_path, out):
    planner = Planner(Plugins({"mixes": Mixes()}), write_model(tmp_path / "s.gguf", shape=Shape(width=256)), out)
    formats, file_type = planned(planner, "MINE")
    assert [formats[f"blk.{name}"] for name in ("0.ffn_gate", "1.ffn_gate", "1.ffn_down")] == ["Q4_K", "Q8_0", "Q4_0"]
    assert file_type == 14
    with pytest.raises(infer.InferError, match="Q8_K, which has no encode"):
        planned(planner, "Unwritable")
    with pytest.raises(infer.InferError, match="Tiny is made of IQ1_S, which can be read, but has no encode"):
        planned(planner, "tiny")


def test_the_file_decodes_as_the_gguf_package_reads_it(quantize, out, tmp_path):
    source = write_model(tmp_path / "s.gguf", shape=Shape(layers=1, width=256, mlp_width=256))
    assert quantize(source, "Q2_K").status == 0
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(source).tensors}
    for tensor in gguf.GGUFReader(out).tensors:
        original = originals[tensor.name]
        error = gguf.dequantize(tensor.data, tensor.tensor_type) - original
        assert np.linalg.norm(error) < 0.3 * np.linalg.norm(original)

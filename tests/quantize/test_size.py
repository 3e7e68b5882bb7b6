import itertools
import os

import gguf
import numpy as np
import pytest

from infer.tools.quantize.allocation import Option, allocate
from oracle_cases import MODELS
from random_models import FORMATS, float_tensor, write_model

LLAMA = MODELS / "llama" / "model.gguf"
MEASURING = "--backend", "reference", "--tokens", 24, "--json", "--force"


def options_for(size, sensitivity):
    """Each further bit leaves a quarter of the error."""
    return [Option(FORMATS["F32"], size * bits, sensitivity / 4**bits) for bits in range(2, 7)]


@pytest.mark.parametrize("budget", range(8, 26))
def test_the_allocation_is_the_best_of_all_for_matrices_of_one_size(budget):
    options = {name: options_for(1, factor) for name, factor in zip("abcd", (1, 3, 50, 700), strict=True)}
    fitting = [each for each in itertools.product(*options.values()) if sum(o.nbytes for o in each) <= budget]
    best = min(fitting, key=lambda each: sum(option.loss for option in each))
    assert tuple(allocate(options, budget).values()) == best


def test_bytes_that_a_large_matrix_cannot_use_go_to_a_small_one():
    chosen = allocate({"large": options_for(100, 1e6), "small": options_for(10, 1)}, 355)
    assert (chosen["large"].nbytes, chosen["small"].nbytes) == (300, 50)


def test_the_mix_fits_and_beats_the_named_one_of_its_size(run, out, tmp_path):
    """One layer's MLP adds next to nothing, so its matrices should get the fewest bits."""
    name = "blk.0.ffn_down.weight"
    faint = float_tensor(name, np.random.default_rng(0).normal(0, 1e-4, (64, 128)))
    source = write_model(tmp_path / "s.gguf", tensors={name: faint})
    named = run("quantize", source, out, "--format", "Q4_K_M", *MEASURING).json
    size = out.stat().st_size
    found = run("quantize", source, out, "--size", size, *MEASURING).json
    assert size - 1000 < out.stat().st_size <= size
    assert found["format"] == found["candidates"][0]["format"] == "measured"
    assert found["kl"] == pytest.approx(found["candidates"][0]["kl"])
    assert found["kl"] < min(named["kl"], found["candidates"][1]["kl"])
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert found["matrices"].items() <= types.items()
    assert {types[f"blk.0.ffn_{kind}.weight"] for kind in ("gate", "up", "down")} == {"MXFP4"}


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["qwen35moe/hf", "mixtral/model.gguf", "gemma3/hf", "llama-kquants/model.gguf"])
def test_other_models_fit_too_and_it_says_what_it_chose(run, quantize, out, case):
    size = quantize(MODELS / case, "Q4_K_M").json["files"][0]["bytes"]
    flags = "--backend", "reference", "--tokens", 24, "--force"
    result = run("quantize", MODELS / case, out, "--size", size, "--split", size // 2, *flags)
    assert "Chose the mix" in result.out and "attn_v" in result.out
    assert size * 0.95 < sum(file.stat().st_size for file in out.parent.glob("m-*.gguf")) <= size


@pytest.mark.thorough
def test_with_room_to_spare_nothing_is_lost(run, out, tmp_path):
    facts = run("quantize", write_model(tmp_path / "s.gguf", formats="F16"), out, "--size", "1TiB", *MEASURING).json
    assert (set(facts["matrices"].values()), facts["kl"]) == ({"F16"}, 0)
    assert gguf.GGUFReader(out).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_F16


def test_the_least_size_that_the_error_names_is_enough(run, out):
    result = run("quantize", LLAMA, out, "--size", "1KiB", *MEASURING)
    assert result.ends_in_error(2, "does not fit in 1.0 KiB")
    least = int(result.err.partition("at least ")[2].split()[0])
    assert run("quantize", LLAMA, out, "--size", least, "--no-kl", *MEASURING).json["files"][0]["bytes"] <= least


@pytest.mark.parametrize(
    ("source", "flags", "phrase"),
    [
        (LLAMA, (), "either --format"),
        (LLAMA, ("--size", "1MiB", "--format", "Q4_0"), "either --format"),
        (LLAMA, ("--size", "1MiB", "--pure"), "--pure"),
        (LLAMA, ("--size", "large"), "should be a size"),
        (LLAMA, ("--size", "1MiB", "--imatrix", "a", "--imatrix-text", "b"), "either --imatrix"),
        (MODELS / "embeddinggemma" / "hf", ("--size", "1MiB"), "an embedding model"),
    ],
)
def test_wrong_flags_are_refused(run, out, source, flags, phrase):
    assert run("quantize", source, out, "--backend", "reference", *flags).ends_in_error(2, phrase)
    assert not os.listdir(out.parent)

"""The expected importance matrices are llama-imatrix's: `data/README.md` says how they were made."""

import os
import struct
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from encoder_cases import copied
from infer.checkpoints.gguf import GGUFReader
from infer.checkpoints.imatrix import ColumnSums, read_imatrix, write_imatrix
from infer.text import Tokenizer
from infer.tools.quantize import calibration
from oracle_cases import MODELS, edited_gguf
from random_models import FORMATS, Shape, float_tensor, write_model

DATA = Path(__file__).with_name("data")
TEXT = DATA / "text.txt"
LLAMA = MODELS / "llama" / "model.gguf"
MIXTRAL = MODELS / "mixtral" / "model.gguf"


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def weights_in(path):
    return {name: gguf.dequantize(each.data, each.tensor_type) for name, each in tensors_in(path).items()}


@pytest.fixture
def imatrix(run, tmp_path):
    def make(model, *flags):
        path = tmp_path / "imatrix.gguf"
        flags = "--chunk-size", 32, "--chunks", 2, "--preset", "exact", "--backend", "reference", *flags
        result = run("imatrix", "-m", model, TEXT, "-o", path, "--json", *flags)
        assert result.json["chunks"] == 2
        return path

    return make


def assert_matches_llama_cpp(path, case):
    ours = tensors_in(path)
    theirs = {n: t for n, t in tensors_in(DATA / f"{case}.imatrix.gguf").items() if n.endswith((".in_sum2", ".counts"))}
    assert {name for name in ours if not name.startswith("output.")} == set(theirs)
    for name, tensor in theirs.items():
        assert ours[name].data.size == tensor.data.size
        np.testing.assert_allclose(ours[name].data.ravel(), tensor.data.ravel(), rtol=2e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("case", "source"), [("mixtral", "model.gguf"), ("qwen35moe", "hf")])
def test_it_is_that_of_llama_imatrix(imatrix, case, source):
    assert_matches_llama_cpp(imatrix(MODELS / case / source), case)


def test_small_steps_and_split_matrices_change_nothing(imatrix, monkeypatch):
    monkeypatch.setattr(calibration, "_WAITING_BYTES", 5000)
    assert_matches_llama_cpp(
        imatrix(MIXTRAL, "--prefill-chunk", 13, "--limits", "binding=20KiB", "--no-fuse"), "mixtral"
    )


@pytest.mark.thorough
def test_the_cpu_gives_the_same(imatrix):
    assert_matches_llama_cpp(imatrix(MIXTRAL, "--backend", "cpu"), "mixtral")


def test_both_of_llama_cpps_files_say_the_same():
    new, old = (read_imatrix(DATA / f"mixtral.imatrix.{kind}", FORMATS["F32"]) for kind in ("gguf", "dat"))
    assert (old.datasets, old.chunk_count) == (new.datasets, new.chunk_count) == (["text.txt"], 2)
    assert old.entries.keys() == new.entries.keys()
    name = "blk.1.attn_q.weight"
    np.testing.assert_allclose(old.entries[name].means(64), new.entries[name].means(64), rtol=1e-5)


def test_an_expert_that_few_tokens_chose_is_drawn_towards_the_others():
    entry = ColumnSums(np.float32([[992, 3968], [8, 0], [0, 0]]).ravel(), np.float32([992, 8, 0]))
    np.testing.assert_allclose(entry.means(2), [[1, 4], [1, 2], [1, 4]], rtol=0.01)


@pytest.mark.parametrize("kind", ["gguf", "dat"])
def test_the_columns_that_count_lose_less(quantize, out, kind):
    originals = weights_in(MIXTRAL)
    sums = tensors_in(DATA / "mixtral.imatrix.gguf")

    def losses():
        found = {}
        for name, weights in weights_in(out).items():
            if f"{name}.in_sum2" in sums and "gate_inp" not in name:
                importance = sums[f"{name}.in_sum2"].data.reshape(-1, 1, weights.shape[-1])
                found[name] = np.sum(importance * (weights - originals[name]) ** 2)
        return found

    assert quantize(MIXTRAL, "Q4_0").status == 0
    plain = losses()
    assert quantize(MIXTRAL, "Q4_0", "--force", "--imatrix", DATA / f"mixtral.imatrix.{kind}").status == 0
    assert len(plain) == 14
    assert all(loss < plain[name] for name, loss in losses().items())
    fields = gguf.GGUFReader(out).fields
    assert fields["quantize.imatrix.file"].contents() == f"mixtral.imatrix.{kind}"
    assert fields["quantize.imatrix.dataset"].contents() == "text.txt"


@pytest.mark.parametrize("given", [("--imatrix", DATA / "mixtral.imatrix.gguf"), ()], ids=["measured", "estimated"])
def test_experts_in_tensors_of_their_own_get_their_own_importance(quantize, out, tmp_path, given):
    flags = "--force", *given
    assert quantize(MIXTRAL, "Q4_0", *flags).status == 0
    expected = weights_in(out)["blk.0.ffn_down_exps.weight"]
    stack = GGUFReader().read(MIXTRAL, list(FORMATS.values())).tensors["blk.0.ffn_down_exps.weight"]
    singles = {f"blk.0.ffn_down.{n}.weight": each for n, each in enumerate(stack.decode())}
    changes = {stack.name: None} | {name: float_tensor(name, each) for name, each in singles.items()}
    assert quantize(edited_gguf(MIXTRAL, tmp_path / "s.gguf", tensors=changes), "Q4_0", *flags).status == 0
    assert np.array_equal([weights_in(out)[name] for name in singles], expected)


def test_an_entry_for_gate_and_up_together_serves_both(quantize, out, tmp_path):
    apart = read_imatrix(DATA / "mixtral.imatrix.gguf", FORMATS["F32"])
    joined = {
        name.replace("up_exps", "gate_up_exps"): each for name, each in apart.entries.items() if "gate_exps" not in name
    }
    with (tmp_path / "i").open("wb") as file:
        write_imatrix(file, replace(apart, entries=joined), FORMATS["F32"])
    assert quantize(MIXTRAL, "Q4_0", "--imatrix", apart.path).status == 0
    expected = weights_in(out)
    assert quantize(MIXTRAL, "Q4_0", "--force", "--imatrix", tmp_path / "i").status == 0
    assert all(np.array_equal(weights, expected[name]) for name, weights in weights_in(out).items())


def test_a_text_gives_the_file_that_its_importance_matrix_does(run, quantize, out, tmp_path):
    flags = "--backend", "reference", "--preset", "exact", "--context", 64
    assert run("imatrix", "-m", LLAMA, "-f", TEXT, "-o", tmp_path / "i.gguf", *flags).status == 0
    assert quantize(LLAMA, "Q4_0", "--imatrix", tmp_path / "i.gguf").status == 0
    expected = weights_in(out)
    assert quantize(LLAMA, "Q4_0", "--force", "--imatrix-text", TEXT, *flags).status == 0
    assert all(np.array_equal(weights, expected[name]) for name, weights in weights_in(out).items())


def test_another_models_is_refused_and_a_partial_one_is_warned_of(quantize, out, tmp_path):
    theirs = DATA / "mixtral.imatrix.gguf"
    wider = write_model(tmp_path / "s.gguf", shape=Shape(width=96))
    assert quantize(wider, "Q4_0", "--imatrix", theirs).ends_in_error(1, "another model", "blk.0.attn_q.weight")
    assert not os.listdir(out.parent)
    dense = write_model(tmp_path / "s.gguf", shape=Shape(heads=4, head_dim=16))
    assert "no entry for 6 of the 16 matrices" in quantize(dense, "Q4_0", "--imatrix", theirs).err


def dat(*values):
    name = b"blk.0.attn_q.weight"
    return struct.pack(f"<ii{len(name)}sii{len(values)}f", 1, len(name), name, 1, len(values), *values)


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (b"", "not a whole importance matrix"),
        (b"Some text, given with the wrong flag.", "--imatrix-text"),
        (bytes(100), "no entries"),
        (dat(1.0, 2.0)[:-3], "not a whole importance matrix"),
        (dat(1.0, np.nan), "not finite"),
        (dat(1.0, -1.0), "negative"),
        (LLAMA.read_bytes(), "not a whole importance matrix"),
        ((DATA / "mixtral.imatrix.gguf").read_bytes()[:-3000], "incomplete"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_refused(quantize, tmp_path, data, phrase):
    (tmp_path / "i").write_bytes(data)
    assert quantize(LLAMA, "Q4_0", "--imatrix", tmp_path / "i").ends_in_error(1, phrase)


def test_no_input_is_written_over(run, quantize, out, tmp_path):
    (text := tmp_path / "text").write_text("Some words")
    model = edited_gguf(LLAMA, tmp_path / "s.gguf")
    for output in (text, model):
        assert run("imatrix", "-m", model, text, "-o", output, "--backend", "reference").ends_in_error(2, "an input")
    out.write_bytes((DATA / "mixtral.imatrix.gguf").read_bytes())
    assert quantize(MIXTRAL, "Q4_0", "--force", "--imatrix", out).ends_in_error(2, "an input")


@pytest.mark.parametrize(
    ("text", "flags", "phrase"),
    [(" \n", (), "has no text"), ("Some words", ("--chunk-size", 99, "--context", 50), "do not fit")],
)
def test_what_cannot_be_read_is_refused(run, out, tmp_path, text, flags, phrase):
    (tmp_path / "text").write_text(text)
    result = run("imatrix", "-m", LLAMA, tmp_path / "text", "-o", out, "--backend", "reference", *flags)
    assert result.ends_in_error(2, phrase)
    assert not os.listdir(out.parent)


def test_a_vocabulary_that_stands_in_for_tokenizer_json_is_not_written_over(run, tmp_path):
    folder = copied("bert", tmp_path, without=("tokenizer.json",))
    result = run("imatrix", "-m", folder, TEXT, "-o", folder / "vocab.txt", "--backend", "reference")
    assert result.ends_in_error(2, "an input")


def test_of_a_huge_text_only_the_start_is_encoded(run, out, tmp_path, monkeypatch):
    (huge := tmp_path / "huge").write_text(TEXT.read_text("utf-8").strip() + " more" * 400_000, "utf-8")
    lengths = []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a, **keys: lengths.append(len(a[1])) or encode(*a, **keys))
    flags = "--backend", "reference", "--preset", "exact"
    assert run("imatrix", "-m", MIXTRAL, huge, "-o", out, "--chunk-size", 32, "--chunks", 2, *flags, "--json").json
    assert_matches_llama_cpp(out, "mixtral")
    measured = run("quantize", LLAMA, tmp_path / "q.gguf", "--format", "Q8_0", "--file", huge, "--tokens", 20, *flags)
    assert "KL" in measured.out and sum(lengths) < 50_000

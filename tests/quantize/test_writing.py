import os
import signal
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

import infer
from infer import hookimpl
from infer.checkpoints.gguf import GGUFReader
from infer.errors import InferError
from infer.plugins import Plugins
from infer.tools.quantize import writing
from infer.tools.quantize.divergence import sample_text
from infer.tools.quantize.plan import plan_for
from infer_quants.simple import Q4_0
from oracle_cases import MODELS, assert_close, check_case, edited_folder, edited_gguf, expected, log_softmax
from random_models import FORMATS, Shape, float_tensor, write_model

LLAMA = MODELS / "llama" / "model.gguf"


def formats_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def logits_of(source, ids, **settings):
    with infer.load(source, "reference", preset="exact", **settings) as model:
        return model.logits(ids)


@pytest.mark.parametrize(
    ("format", "flags", "tied", "table", "head"),
    [
        ("Q4_0", (), False, "Q4_0", "Q6_K"),
        ("q4_0", (), True, "Q6_K", None),
        ("Q4_0", ("--pure",), True, "Q4_0", None),
        ("Q8_0", (), False, "Q8_0", "Q8_0"),
    ],
)
def test_the_head_gets_more_bits(quantize, out, tmp_path, format, flags, tied, table, head):
    source = write_model(tmp_path / "s.gguf", shape=Shape(layers=1, width=256, tied=tied))
    assert quantize(source, format, *flags).json["format"] == format.upper()
    found = formats_in(out)
    assert (found["token_embd.weight"], found.get("output.weight")) == (table, head)
    assert (found["blk.0.attn_q.weight"], found["blk.0.attn_norm.weight"]) == (format.upper(), "F32")
    assert gguf.GGUFReader(out).fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{format.upper()}"]


@pytest.mark.parametrize("source", ["hf", "model.gguf"])
def test_routers_gates_and_convolutions_stay_in_float32(quantize, out, source):
    assert quantize(MODELS / "qwen35moe" / source, "Q4_0").status == 0
    found = formats_in(out)
    kept = "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta", "ssm_conv1d"
    assert {found[f"blk.0.{name}.weight"] for name in kept} == {"F32"}
    assert found["blk.0.ffn_down_exps.weight"] == found["blk.0.ssm_out.weight"] == "Q4_0"


def test_rows_that_are_not_whole_blocks_get_a_wider_format_and_a_warning(quantize, out, tmp_path):
    result = quantize(write_model(tmp_path / "s.gguf", shape=Shape(layers=1, width=256, mlp_width=40)), "Q4_K")
    assert "2 of the 9 matrices" in result.err
    found = formats_in(out)
    assert [found[f"blk.0.{name}.weight"] for name in ("attn_q", "attn_output", "ffn_down")] == ["Q4_K", "Q4_0", "F16"]


def test_the_keys_of_a_gguf_source_keep_their_types(quantize, out, tmp_path):
    keys = {"a.small": np.int32(5), "a.wide": np.uint64(7), "a.exact": np.float64(0.1), "quantize.imatrix.file": "x"}
    assert quantize(edited_gguf(LLAMA, tmp_path / "s.gguf", keys), "Q8_0").status == 0
    fields = gguf.GGUFReader(out).fields
    found = {name: (field.types[0].name, field.contents()) for name, field in fields.items() if name in keys}
    assert found == {"a.small": ("INT32", 5), "a.wide": ("UINT64", 7), "a.exact": ("FLOAT64", 0.1)}


@pytest.mark.parametrize(
    ("case", "file", "format"),
    [
        ("bonsai2-tied", "model-ptq1_0.gguf", "Q2_0"),
        ("bonsai2-untied", "model.gguf", "F16"),
        ("bonsai-qwen3-ternary", "model-q2_0-legacy.gguf", "Q2_0"),
        ("bonsai-qwen35-ternary", "hf", "Q2_0"),
        ("bonsai-qwen3-q1", "hf", "Q1_0"),
        ("qwen3vl", "model.gguf", "F32"),
    ],
)
def test_a_format_that_holds_the_weights_changes_nothing(quantize, out, case, file, format):
    assert format in quantize(MODELS / case / file, format, "--pure").json["formats"]
    check_case(case, out, "reference", "exact")


def test_experts_in_tensors_of_their_own_and_joined_matrices_stay_so(quantize, out, tmp_path):
    source = MODELS / "mixtral" / "model.gguf"
    old = GGUFReader().read(source, list(FORMATS.values())).tensors
    parts = [f"blk.0.attn_{kind}.weight" for kind in "qkv"]
    new = {"blk.0.attn_qkv.weight": np.vstack([old[name].decode() for name in parts])}
    new |= {f"blk.0.ffn_up.{n}.weight": each for n, each in enumerate(old["blk.0.ffn_up_exps.weight"].decode())}
    changes = dict.fromkeys([*parts, "blk.0.ffn_up_exps.weight"]) | {n: float_tensor(n, new[n]) for n in new}
    edited = edited_gguf(source, tmp_path / "s.gguf", tensors=changes)
    assert quantize(edited, "Q4_0").status == 0
    assert {formats_in(out)[name] for name in new} == {"Q4_0"}
    for logits in (logits_of(out, [1, 2, 3]), logits_of(edited, [1, 2, 3], quantize="Q4_0")):
        assert_close(logits, logits_of(source, [1, 2, 3], quantize="Q4_0"))


def test_a_tower_that_is_not_beside_its_model_can_be_named(quantize, out, tmp_path):
    source, tower = edited_gguf(MODELS / "qwen3vl/model.gguf", tmp_path / "s.gguf"), MODELS / "qwen3vl/mmproj.gguf"
    result = quantize(source, "Q8_0")
    assert len(result.json["files"]) == 1 and "no vision tower is written" in result.err
    copy = quantize(source, "Q8_0", "--force", "--mmproj", tower).json["files"][1]["path"]
    assert formats_in(copy) == formats_in(tower)
    assert quantize(LLAMA, "Q8_0", "--force", "--mmproj", tower).ends_in_error(2, "takes no images")


def test_shards_are_within_their_size_and_make_the_same_model(quantize, out):
    files = quantize(MODELS / "llama" / "hf", "F32", "--split", "120KiB").json["files"]
    names = [f"m-{n:05d}-of-{len(files):05d}.gguf" for n in range(1, len(files) + 1)]
    assert sorted(os.listdir(out.parent)) == [*names, "m.gguf.sha256"]
    assert len(files) > 3 and max(os.path.getsize(file["path"]) for file in files) <= 120 * 1024
    want = expected("llama")
    assert_close(logits_of(files[0]["path"], want["input_ids"].tolist()), want["logits"])

    assert quantize(files[1]["path"], "Q8_0", "--force").status == 0
    assert not [name for name in gguf.GGUFReader(out).fields if name.startswith("split.")]


def test_the_reported_cost_is_that_of_the_two_models(run, out, tmp_path):
    (text := tmp_path / "text").write_text(sample_text()[:200], "utf-8")
    flags = "--format", "Q4_0", "--backend", "reference", "--file", text, "--tokens", 30
    facts = run("quantize", LLAMA, out, *flags, "--json").json
    ids = infer.load_tokenizer(LLAMA).encode(sample_text()[:200], add_special_tokens=True)[:31]
    p, q = (log_softmax(logits_of(source, ids[:-1])) for source in (LLAMA, out))
    assert facts["tokens"] == 30
    assert facts["kl"] == pytest.approx(np.mean(np.sum(np.exp(p) * (p - q), axis=1)))
    assert facts["same_top"] == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)))
    assert facts["perplexity"] == pytest.approx(np.exp(-q[np.arange(30), ids[1:]].mean()))
    assert f"mean KL divergence  {facts['kl']:.4g} nats" in run("quantize", LLAMA, out, *flags, "--force").out


def test_an_embedding_model_reports_a_similarity(run, out):
    flags = "--format", "Q8_0", "--backend", "reference", "--tokens", 20, "--json"
    facts = run("quantize", MODELS / "embeddinggemma" / "hf", out, *flags).json
    assert 0.999 < facts["similarity"] < 1 and "kl" not in facts


def test_a_cross_encoder_is_written_without_a_cost(run, out):
    source = MODELS.with_name("encoders") / "bert-reranker" / "hf"
    result = run("quantize", source, out, "--format", "Q4_K_M", "--backend", "reference", "--json")
    assert "kl" not in result.json and "gives only scores" in result.err
    assert formats_in(out)["token_types.weight"] == formats_in(out)["position_embd.weight"] == "F32"


@pytest.mark.parametrize(
    ("flags", "status", "phrase"),
    [
        (("Q4_KM",), 2, "Did you mean 'Q4_K_M'"),
        (("iq1_s",), 2, "IQ1_S can be read, but has no encode"),
        (("Q2_0_G128",), 2, "has no encode"),
        (("Q8_0", "--split", "1KiB"), 2, "at least"),
        (("Q8_0", "--split", "big"), 2, "should be a size"),
        (("Q8_0", "--file", "x"), 2, "--no-kl"),
        (("Q8_0", "--quantize", "Q4_0"), 2, "--format"),
        (("Q8_0", "--kl", "--backend", "cdua"), 2, "unknown backend"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_written(quantize, out, flags, status, phrase):
    assert quantize(LLAMA, *flags).ends_in_error(status, phrase)
    assert not os.listdir(out.parent)


def test_outputs_that_cannot_be(run, out):
    assert run("quantize", LLAMA, out.with_suffix(".bin"), "--format", "Q8_0").ends_in_error(2, "ends in .gguf")
    assert run("quantize", LLAMA, out / "x.gguf", "--format", "Q8_0").ends_in_error(1, "no folder")
    for name in ("m-00001-of-00002.gguf", "mmproj-m.gguf"):
        assert run("quantize", LLAMA, out.with_name(name), "--format", "Q8_0").ends_in_error(2, "plain name")


def test_only_force_replaces_a_file_and_nothing_replaces_the_source(quantize, out, tmp_path):
    out.write_bytes(b"old")
    assert quantize(LLAMA, "Q8_0").ends_in_error(1, "exists", "--force")
    assert out.read_bytes() == b"old"
    assert quantize(LLAMA, "Q8_0", "--force").status == 0
    before = out.read_bytes()
    (link := tmp_path / "link.gguf").symlink_to(out)
    assert quantize(link, "Q4_0", "--force").ends_in_error(2, "is the source")
    assert out.read_bytes() == before


@pytest.mark.parametrize("written", ["m.gguf", "m.gguf.sha256"])
@pytest.mark.parametrize("read", ["model.safetensors", "config.json", "2_Dense/model.safetensors"])
def test_no_file_that_a_folder_links_to_is_replaced(quantize, out, tmp_path, read, written):
    link = edited_folder("embeddinggemma", tmp_path / "hf") / read
    before = link.read_bytes()
    link.symlink_to(link.rename(out.with_name(written)))
    assert quantize(tmp_path / "hf", "Q8_0", "--force").ends_in_error(2, "is the source")
    assert link.read_bytes() == before


def test_an_earlier_output_in_the_sources_folder_is_replaced(run, tmp_path):
    folder = edited_folder("llama", tmp_path)
    for format in ("Q8_0", "Q4_0"):
        assert run("quantize", folder, folder / "m.gguf", "--format", format, "--no-kl", "--force").status == 0
        assert format in formats_in(folder / "m.gguf").values()


@pytest.mark.parametrize("written", ["m.gguf", "m.gguf.sha256"])
def test_the_text_to_measure_on_is_not_replaced(run, out, written):
    (text := out.with_name(written)).write_text("Some words")
    assert run("quantize", LLAMA, out, "--format", "Q8_0", "--file", text, "--force").ends_in_error(2, "an input")
    assert text.read_text() == "Some words"


def test_shards_that_are_joined_under_their_own_name_can_still_be_verified(quantize, run, out):
    shards = [file["path"] for file in quantize(LLAMA, "Q8_0", "--split", "40KiB").json["files"]]
    assert quantize(shards[0], "Q4_0", "--split", "1GiB", "--force").status == 0
    assert run("verify", shards[0]).status == run("verify", out).status == 0


def test_the_sources_tower_is_not_replaced(quantize, out):
    out.write_bytes((MODELS / "qwen3vl" / "mmproj.gguf").read_bytes())
    assert quantize(MODELS / "qwen3vl" / "model.gguf", "Q8_0", "--mmproj", out, "--force").ends_in_error(
        2, "is the source"
    )


def test_an_earlier_output_goes_however_it_was_split(quantize, out):
    out.write_bytes(b"old")
    assert quantize(LLAMA, "Q8_0", "--split", "40KiB").ends_in_error(1, "m.gguf exists")
    (other := out.with_name("m-00001-of-00099.gguf")).write_bytes(b"in no manifest")
    for size in ("40KiB", "1GiB", "40KiB", "100KiB"):
        files = [Path(file["path"]) for file in quantize(LLAMA, "Q8_0", "--split", size, "--force").json["files"]]
        assert set(out.parent.glob("*.gguf")) == {*files, other}
    assert quantize(files[0], "Q8_0", "--force").status == 0
    assert set(out.parent.glob("*.gguf")) == {*files, other, out}


@pytest.mark.parametrize(
    ("name", "value", "format", "phrase"),
    [
        ("blk.1.ffn_up.weight", np.nan, "Q4_0", "NaN"),
        ("blk.1.ffn_up.weight", np.inf, "F32", "infinite"),
        ("blk.1.ffn_norm.weight", np.nan, "Q8_0", "NaN"),
        ("blk.1.ffn_up.weight", 1e5, "F16", "F16 cannot hold"),
        ("blk.1.ffn_up.weight", 1e7, "Q4_0", "Q4_0 cannot hold"),
    ],
)
def test_a_weight_that_cannot_be_written_is_named(quantize, out, tmp_path, name, value, format, phrase):
    values = np.ones((128, 64) if "up" in name else 64)
    values.flat[-1] = value
    source = write_model(tmp_path / "s.gguf", tensors={name: float_tensor(name, values)})
    assert quantize(source, format).ends_in_error(1, name, phrase)
    assert not os.listdir(out.parent)


@pytest.mark.parametrize("number", [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")])
def test_an_interruption_leaves_only_what_was_there(quantize, out, monkeypatch, number):
    out.write_bytes(b"old")
    monkeypatch.setattr(writing, "sha256_of", lambda path: signal.raise_signal(number))
    # A background job starts with SIGINT ignored, and one under nohup with SIGHUP.
    usual = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    try:
        assert quantize(LLAMA, "Q8_0", "--force").status == 128 + number
    finally:
        signal.signal(number, usual)
    assert (os.listdir(out.parent), out.read_bytes()) == (["m.gguf"], b"old")


def test_a_large_tensor_is_never_held_whole(plugins, out, tmp_path, monkeypatch):
    monkeypatch.setattr("infer.checkpoints.gguf_writer._PIECE", 2**16)
    source = write_model(tmp_path / "s.gguf", shape=Shape(layers=1, mlp_width=2**15), formats="Q8_0")
    plan = plan_for(plugins, source, out, "F32")
    tracemalloc.start()
    try:
        writing.write(plugins, plan)
        assert tracemalloc.get_traced_memory()[1] < 2**15 * 64 * 4 / 2
    finally:
        tracemalloc.stop()


class Swapped(Q4_0):
    """Its description is not that of the encode that it inherits."""

    ggml_id = 200

    def code(self, block, i):
        return super().code(block, i ^ 16)


class Mended(Swapped):
    ggml_id = 201

    def encode(self, weights, importance=None):
        rolled = None if importance is None else np.roll(importance, 16, axis=1)
        return super().encode(np.roll(weights, 16, axis=1), rolled)


class Nameless(Mended):
    ggml_id = None


class Formats:
    @hookimpl
    def infer_formats(self):
        return [Swapped(), Mended(), Nameless()]


def test_a_plugins_format_is_written_if_its_encode_is_right(out):
    plugins = Plugins({"formats": Formats()})
    writing.write(plugins, plan_for(plugins, LLAMA, out, "Mended"))
    with infer.model.loading.load_with(plugins, out, "reference", None, "exact", {}) as model:
        assert np.array_equal(model.logits([1, 2, 3]), logits_of(LLAMA, [1, 2, 3], quantize="Q4_0"))
    with pytest.raises(InferError, match="do not decode to the weights"):
        plan_for(plugins, LLAMA, out, "Swapped")
    with pytest.raises(InferError, match="no ggml_id"):
        plan_for(plugins, LLAMA, out, "Nameless")


def test_a_tower_that_is_named_after_the_source_is_copied_for_the_result(quantize, out):
    source = edited_gguf(MODELS / "qwen3vl/model.gguf", out.with_name("big.gguf"))
    edited_gguf(MODELS / "qwen3vl/mmproj.gguf", out.with_name("mmproj-big.gguf"))
    assert quantize(source, "Q8_0").json["files"][1]["path"] == str(out.with_name(f"mmproj-{out.name}"))

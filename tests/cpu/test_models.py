"""Small whole models on each instruction set, against the reference backend."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from infer.engine.engine import BatchEntry
from random_models import Shape, random_ids, write_model
from tests.cpu.rig import ALL_FORMATS, EACH_ISA, assert_same_bits, usually

KINDS = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "token_embd", "output"
MODELS = {
    # Three heads to a KV head, of 48: three, six or twelve vectors.
    "llama": (
        Shape(width=96, mlp_width=160, heads=6, kv_heads=2, head_dim=48, vocab=101),
        "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL SevenBits ShortGroups ByteScales",
    ),
    # A window that is no whole page, and a tied table that is read from its tiles.
    "gemma3": (
        Shape(width=256, mlp_width=64, heads=5, kv_heads=1, head_dim=80, vocab=67, tied=True, window=70),
        "Q2_K Signs Q5_K BF16 Q4_K IQ4_XS TwoBits Q6_K Q6_K",
    ),
    # Nothing is a whole number of vectors, so attention takes the portable kernels.
    "qwen3": (
        Shape(width=37, mlp_width=53, heads=3, kv_heads=3, head_dim=10, vocab=23),
        "F32 F16 BF16 F32 F16 BF16 F32 F16 F32",
    ),
}
IDS = random_ids(200, vocab=23)
# Gemma's many formats are slow to compile, and `test_products.py` has each of them on every set.
USUAL_SETS = {"gemma3": ("avx2",)}
EACH_MODEL = [
    pytest.param(*isa.values, arch, marks=isa.marks)
    for arch in MODELS
    for isa in (usually(*USUAL_SETS[arch]) if arch in USUAL_SETS else EACH_ISA)
]


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    @cache
    def write(arch):
        shape, names = MODELS[arch]
        formats = dict(zip(KINDS, map(ALL_FORMATS.get, names.split()), strict=True))
        return write_model(tmp_path_factory.mktemp(arch) / "model.gguf", arch, shape, formats)

    return write


@pytest.fixture(autouse=True)
def nothing_is_passed_over(caplog):
    """A compiler or a kernel that fails gives way to another, with only a warning."""
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "WARNING"]


def length(target):
    """Emulation is slow, so it only just passes a page and a window."""
    return 75 if target.emulated else len(IDS)


def logits(target, path, ids, preset="default", **settings):
    with target.load(path, preset, **settings) as model:
        return model.logits(ids)


@pytest.mark.parametrize(("target", "arch"), EACH_MODEL, indirect=["target"], scope="session")
def test_logits_match_the_reference(target, model_file, arch):
    """The limits are those of the oracle, or tighter."""
    path, ids = model_file(arch), IDS[: length(target)]
    with target.reference(path) as reference:
        expected = reference.logits(ids)
    assert np.abs(logits(target, path, ids, "exact") - expected).max() < 1e-4
    assert np.sqrt(np.mean((logits(target, path, ids) - expected) ** 2)) < 0.05


@pytest.mark.parametrize("preset", ["default", "exact"])
@pytest.mark.parametrize(("target", "arch"), EACH_MODEL, indirect=["target"], scope="session")
def test_logits_do_not_depend_on_chunks_or_threads(target, model_file, arch, preset):
    path, ids = model_file(arch), IDS[: 13 if target.emulated and preset == "exact" else length(target)]
    expected = logits(target, path, ids, preset, threads=1)
    for chunk, threads in [(1, 2), (7, 3)] if target.emulated else [(1, 2), (2, 1), (3, 7), (97, 2)]:
        assert_same_bits(logits(target, path, ids, preset, prefill_chunk=chunk, threads=threads), expected)


def test_sequences_that_share_a_step_get_the_logits_that_they_get_alone(target, model_file):
    sequences = IDS[:3], IDS[3:72], IDS[72:74], IDS[74:83]
    with target.load(model_file("llama")) as model, ExitStack() as stack:
        engine, expected = model._engine, np.array([model.logits(ids)[-1] for ids in sequences])
        tables = [stack.enter_context(engine.sequence()) for _ in sequences]
        for part in (slice(-1), slice(-1, None)):
            with engine.step(
                [BatchEntry(table, ids[part]) for table, ids in zip(tables, sequences, strict=True)]
            ) as rows:
                together = rows.copy()
    assert_same_bits(together, expected)


@pytest.mark.parametrize("settings", [{"repack": False}, {"fuse": False}], ids=["in place", "unfused"])
def test_logits_match_without_repacking_or_fusing(target, model_file, settings):
    path, ids = model_file("llama"), IDS[:5]
    with target.reference(path) as reference:
        assert np.abs(logits(target, path, ids, "exact", **settings) - reference.logits(ids)).max() < 1e-4

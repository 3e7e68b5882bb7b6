import numpy as np
import pytest

import infer
from infer.checkpoints.gguf import GGUFReader
from infer_bonsai.hadamard import Hadamard
from infer_quants import infer_formats
from oracle_cases import MODELS, assert_close, edited_gguf, expected
from random_models import float_tensor

TIED, UNTIED = MODELS / "bonsai2-tied/model.gguf", MODELS / "bonsai2-untied/model.gguf"
LEGACY = MODELS / "bonsai-qwen3-ternary/model-q2_0-legacy.gguf"
SIGNS = np.array([1, -1, 1, 1, -1, 1, 1, -1], np.float32)


def read(file):
    return GGUFReader().read(file, infer_formats())


def key_of(file, key):
    return list(read(file).metadata[f"prism.hadamard.{key}"])


def test_the_transform_gives_the_worked_examples():
    x, row = np.arange(1, 9, dtype=np.float32)[None], np.array([[1, 0, -1, 1, 0, 1, 1, -1]], np.float32)
    assert Hadamard(4).compute(None, x, SIGNS)[0].tolist() == [[3, 1, -4, 2, 0, 2, 1, -13]]
    assert Hadamard(4, inverse=True).compute(None, row, SIGNS)[0].tolist() == [
        [0.5, 0.5, 0.5, 1.5, -0.5, 0.5, 0.5, 1.5]
    ]
    assert Hadamard(1, heads=(3, 2, 2)).source(np.arange(12)).tolist() == [0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11]


def test_matrices_that_read_one_vector_share_its_transform():
    with infer.load(UNTIED, "reference") as model:
        nodes = model._engine.program.lowered.graph.nodes
    assert sum(isinstance(node.op, Hadamard) for node in nodes) == 2 * 4 + 2


def test_identity_signs_are_all_ones(tmp_path):
    ones = {"prism.hadamard.sign_values": np.ones(len(key_of(TIED, "sign_values")), np.int32)}
    none = {
        "prism.hadamard.sign_mode": "identity",
        "prism.hadamard.sign_values": None,
        "prism.hadamard.sign_widths": None,
    }
    logits = []
    for name, keys in (("ones", ones), ("none", none)):
        with infer.load(edited_gguf(TIED, tmp_path / f"{name}.gguf", keys), "reference") as model:
            logits.append(model.logits([1, 2, 3]))
    assert np.array_equal(*logits)


NAMES = key_of(UNTIED, "weight_names")


@pytest.mark.parametrize(
    ("file", "key", "value", "phrase"),
    [
        (UNTIED, "version", 3, "version"),
        (UNTIED, "version", None, "version is missing"),
        (UNTIED, "version", 2, "tied_output"),
        (TIED, "tied_output", None, "tied_output"),
        (TIED, "inverse_weight_names", None, "tied_output"),
        (UNTIED, "transform", "fourier", "transform"),
        (UNTIED, "axis", "output", "axis"),
        (UNTIED, "sign_mode", "random", "sign_mode"),
        (UNTIED, "novelty", 1, "novelty"),
        (UNTIED, "block_size", 48, "power of two"),
        (UNTIED, "block_size", 256, "does not divide"),
        (UNTIED, "sign_widths", [256, 256, 256], "256 twice"),
        (UNTIED, "sign_widths", [128, 256], "adds up"),
        (UNTIED, "sign_widths", [64, 256, 448], "sign_widths lacks"),
        (UNTIED, "sign_values", [0] * 768, "sign_values"),
        (UNTIED, "weight_names", [*NAMES, "blk.9.attn_q.weight"], "blk.9.attn_q.weight, which is missing"),
        (UNTIED, "weight_names", [*NAMES, NAMES[0]], "twice"),
        (UNTIED, "weight_names", [*NAMES, "output_norm.weight"], "not a matrix"),
        (UNTIED, "inverse_weight_names", ["output.weight"], "inverse_weight_names"),
    ],
)
def test_a_rotation_that_is_not_understood_is_refused_by_its_key(tmp_path, file, key, value, phrase):
    with pytest.raises(infer.InferError, match=rf"its key prism\.hadamard\..*{phrase}"):
        infer.load(edited_gguf(file, tmp_path / "m.gguf", {f"prism.hadamard.{key}": value}), "reference")


def test_a_use_that_would_skip_the_transform_is_refused(tmp_path):
    without_head = {"prism.hadamard.weight_names": [name for name in NAMES if name != "output.weight"]}
    as_input = {
        "prism.hadamard.weight_names": [*NAMES, "token_embd.weight"],
        "prism.hadamard.inverse_weight_names": None,
    }
    for keys, tensors in [(without_head, {"output.weight": None}), (as_input, {})]:
        with pytest.raises(infer.InferError, match=r"token_embd\.weight is stored in another basis"):
            infer.load(edited_gguf(UNTIED, tmp_path / "m.gguf", keys, tensors), "reference")
    head = float_tensor("output.weight", np.zeros(read(TIED).tensors["token_embd.weight"].shape))
    with pytest.raises(infer.InferError, match="tied_output"):
        infer.load(edited_gguf(TIED, tmp_path / "m.gguf", {}, {head.name: head}), "reference")


def test_type_42_is_told_by_sizes_whatever_the_file_type_says(tmp_path):
    want = expected("bonsai-qwen3-ternary")
    for file, name in [(LEGACY, "Q2_0_G128"), (LEGACY.with_name("model.gguf"), "Q2_0")]:
        copy = edited_gguf(file, tmp_path / f"{name}.gguf", {"general.file_type": 129})
        assert read(copy).tensors["token_embd.weight"].format.name == name
        with infer.load(copy, "reference", preset="exact") as model:
            assert_close(model.logits(want["input_ids"]), want["logits"])


def test_a_legacy_file_that_is_cut_short_is_incomplete(tmp_path):
    (tmp_path / "m.gguf").write_bytes(LEGACY.read_bytes()[:-3000])
    with pytest.raises(infer.InferError, match="incomplete"):
        read(tmp_path / "m.gguf")


def test_a_file_with_both_layouts_is_refused(tmp_path):
    other = read(LEGACY.with_name("model.gguf")).tensors["blk.0.attn_q.weight"]
    with pytest.raises(infer.InferError, match="fit neither"):
        read(edited_gguf(LEGACY, tmp_path / "m.gguf", {}, {other.name: other}))

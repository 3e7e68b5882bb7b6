"""MLX's unquantised copies, made here as `sanitize` makes them in mlx-lm 0.32 and mlx-vlm 0.8."""

import re

import numpy as np
import pytest

import infer
from infer.cli import main
from oracle_cases import assert_close, edited_folder, expected, images_of

FOLDED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")
KINDS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def with_mlx_names(tensors):
    def rename(name):
        name = name.replace("model.language_model", "language_model.model").replace("model.visual", "vision_tower")
        return "language_model." + name if name.startswith("lm_head") else name

    return {rename(name): tensor for name, tensor in tensors.items() if "mtp." not in name}


def with_channels_last(tensors):
    is_convolution = re.compile(r"(conv1d|conv\.conv|patch_embed\.proj)\.weight").search
    return {name: np.moveaxis(t, 1, -1).copy() if is_convolution(name) else t for name, t in tensors.items()}


def with_folded_norms(tensors):
    names = tuple(f"{norm}.weight" for norm in FOLDED)
    return {name: t.astype(np.float32) + 1 if name.endswith(names) else t for name, t in tensors.items()}


def with_stacks(tensors, block=".switch_mlp"):
    result, singles = {}, {}
    for name, tensor in tensors.items():
        name = re.sub(r"w[123](?=\.weight)", lambda kind: KINDS[kind[0]], name)
        if single := re.fullmatch(r"(.+)\.experts\.(\d+)\.(.+)", name):
            singles.setdefault(f"{single[1]}{block}.{single[3]}", {})[int(single[2])] = tensor
        elif stack := re.fullmatch(r"(.+)\.experts\.(gate_up|down)_proj", name):
            kinds = stack[2].split("_")
            for kind, part in zip(kinds, np.split(tensor, len(kinds), axis=1), strict=True):
                result[f"{stack[1]}{block}.{kind}_proj.weight"] = part.copy()
        else:
            result[name] = tensor
    return result | {name: np.stack([parts[n] for n in sorted(parts)]) for name, parts in singles.items()}


def qwen35(tensors):
    return with_stacks(with_folded_norms(with_channels_last(with_mlx_names(tensors))))


CONVERSIONS = {
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "qwen35-vision": qwen35,
    "qwen3vl": lambda tensors: with_channels_last(with_mlx_names(tensors)),
    "qwen3next": lambda tensors: with_stacks(with_folded_norms(with_channels_last(tensors))),
    "qwen3moe": with_stacks,
    "mixtral": with_stacks,
    "lfm2": with_channels_last,
    "lfm2moe": lambda tensors: with_stacks(with_channels_last(tensors)),
    "gemma4-moe": lambda tensors: with_stacks(with_mlx_names(tensors), ".experts.switch_glu"),
}


def logits_of(source, case, **settings):
    with infer.load(source, "reference", preset="exact", **settings) as model:
        return model.logits(expected(case)["input_ids"], images_of(case))


@pytest.mark.parametrize("case", CONVERSIONS)
def test_a_copy_gives_the_logits_of_its_original(case, tmp_path):
    assert_close(logits_of(edited_folder(case, tmp_path, tensors=CONVERSIONS[case]), case), expected(case)["logits"])


def test_folded_norms_come_through_both_ways_of_quantising(tmp_path):
    case = "qwen35-vision"
    folder = edited_folder(case, tmp_path / "hf", tensors=qwen35)
    assert main(["quantize", str(folder), str(tmp_path / "m.gguf"), "--format", "F32", "--no-kl"]) == 0
    assert_close(logits_of(tmp_path / "m.gguf", case), expected(case)["logits"])
    assert_close(logits_of(folder, case, quantize="F32"), expected(case)["logits"])


def test_mlx_names_alone_do_not_mean_folded_norms(tmp_path):
    folder = edited_folder("qwen35", tmp_path, tensors=with_mlx_names)
    assert_close(logits_of(folder, "qwen35"), expected("qwen35")["logits"])


def test_turned_convolutions_under_the_original_names_are_refused(tmp_path):
    with pytest.raises(infer.InferError, match="partly in MLX's layout"):
        infer.load(edited_folder("qwen35", tmp_path, tensors=with_channels_last), "reference")


@pytest.mark.parametrize("keys", [["quantization"], ["quantization", "quantization_config"]])
def test_a_quantised_copy_is_refused_as_one(tmp_path, keys):
    def packed(tensors):
        return tensors | {"model.embed_tokens.weight": np.zeros((384, 8), np.uint32)}

    folder = edited_folder("qwen3", tmp_path, tensors=packed, **{key: {"group_size": 64, "bits": 4} for key in keys})
    with pytest.raises(infer.InferError, match="quantised as MLX's 4 bits"):
        infer.load(folder, "reference")

"""Safetensors in FP8, against the weights that `ml_dtypes` decodes from them."""

import ml_dtypes
import numpy as np
import pytest

import infer
from infer.checkpoints.huggingface import HuggingFaceReader
from infer.checkpoints.views import reordered
from infer_quants import infer_formats
from oracle_cases import assert_close, edited_folder, expected

E4M3 = ml_dtypes.float8_e4m3fn


def opened(folder, tensors, block=None):
    config = {"quant_method": "fp8", "weight_block_size": block}
    edited_folder("qwen3", folder, tensors=lambda _: tensors, quantization_config=config)
    return HuggingFaceReader().read(folder, infer_formats()).tensors


def spread(scales, shape, block):
    return np.repeat(np.repeat(scales, block[0], -2), block[1], -1)[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize(
    ("shape", "block", "bits"),
    [((200, 160), [128, 128], 9), ((3, 40, 64), [16, 32], 9), ((50, 72), [32, 32], 32), ((20, 64), [16, 16], 32)],
)
def test_every_code_times_its_blocks_scale_is_read_exactly(tmp_path, shape, block, bits):
    codes = (np.arange(np.prod(shape)) % 257).astype(np.uint8).reshape(shape).view(E4M3)
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    scales = np.random.default_rng(0).random(grid, np.float32)
    (tensor,) = opened(tmp_path, {"w": codes, "w_scale_inv": scales}, block).values()
    wanted = codes.astype(np.float32) * spread(scales, shape, block)
    assert tensor.format.bits_per_weight == bits
    np.testing.assert_array_equal(tensor.decode(), wanted)
    np.testing.assert_array_equal(tensor.rows(1, 3).decode(), wanted[1:3])
    np.testing.assert_array_equal(reordered(tensor, -1, np.arange(shape[-1])[::-1]).decode(), wanted[..., ::-1])


@pytest.mark.parametrize(
    "scales", [np.array(0.3, ml_dtypes.bfloat16), np.float32([[1], [2], [3]])], ids=["one", "rows"]
)
def test_a_scale_may_be_for_a_row_or_for_all(tmp_path, scales):
    codes = np.linspace(-400, 400, 96).reshape(3, 32).astype(E4M3)
    tensors = {"a.weight": codes, "a.weight_scale": scales, "a.activation_scale": scales, "a.input_scale": scales}
    (tensor,) = opened(tmp_path, tensors).values()
    np.testing.assert_array_equal(tensor.decode(), codes.astype(np.float32) * scales.astype(np.float32))


@pytest.mark.parametrize(
    ("scales", "phrase"), [({}, "no w_scale_inv"), ({"w_scale_inv": np.ones((2, 2), np.float32)}, "does not fit w")]
)
def test_missing_or_misshapen_scales_are_refused(tmp_path, scales, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        opened(tmp_path, {"w": np.zeros((64, 64), E4M3), **scales})


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_a_model_gives_the_logits_of_its_decoded_weights(tmp_path, backend):
    block = [48, 32]

    def rewritten(tensors, is_decoded):
        rng = np.random.default_rng(0)
        for name in [name for name in tensors if "_proj" in name]:
            shape = tensors[name].shape
            scales = rng.uniform(0.002, 0.004, -(-np.array(shape) // block)).astype(np.float32)
            codes = (tensors[name].astype(np.float32) / spread(scales, shape, block)).clip(-448, 448).astype(E4M3)
            decoded = codes.astype(np.float32) * spread(scales, shape, block)
            tensors |= {name: decoded} if is_decoded else {name: codes, f"{name}_scale_inv": scales}
        return tensors

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    fp8 = edited_folder(
        "deepseek-v3", tmp_path / "a", tensors=lambda t: rewritten(t, False), quantization_config=config
    )
    plain = edited_folder("deepseek-v3", tmp_path / "b", tensors=lambda t: rewritten(t, True))
    ids = expected("deepseek-v3")["input_ids"]
    with infer.load(fp8, backend, preset="exact") as model, infer.load(plain, "reference", preset="exact") as decoded:
        assert_close(model.logits(ids), decoded.logits(ids))

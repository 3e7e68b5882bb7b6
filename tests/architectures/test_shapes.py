"""Random models of awkward shapes and sizes, against a dense forward in float64."""

import numpy as np
import pytest

import infer
from backends import BACKENDS, logits_in_steps
from oracle_cases import assert_close
from plain_forward import plain_forward
from random_models import Shape, float_tensor, model_tensors, random_ids, write_model

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

SMOLLM2_MIX = {"*": "Q5_0", "attn_v": "Q8_0", "token_embd": "Q8_0", "ffn_down": "Q6_K"}
MODELS = {
    "one KV head": ("llama", Shape(width=50, mlp_width=70, heads=6, kv_heads=1, head_dim=8, vocab=131), "F16"),
    "heads of 24": ("qwen3", Shape(width=33, mlp_width=1, heads=3, kv_heads=3, head_dim=24, tied=True), "F32"),
    "heads of 80": ("gemma3", Shape(layers=3, heads=2, head_dim=80, window=70, vocab=3), "F16"),
    "a window of 1": ("gemma3", Shape(window=1), "F32"),
    "a window of a page": ("gemma3", Shape(window=64), "F32"),
    "no global layer": ("gemma3", Shape(window=8, period=6), "F32"),
    "rows of 32": ("llama", Shape(width=32, mlp_width=256, heads=2), SMOLLM2_MIX),
    "rows of 96": ("qwen3", Shape(width=96, mlp_width=256, heads=6), SMOLLM2_MIX),
    "rows of 576": ("llama", Shape(1, 576, 512, heads=9, kv_heads=3, head_dim=64, tied=True), SMOLLM2_MIX),
}


@pytest.mark.parametrize("preset", ["exact", "default"])
@pytest.mark.parametrize("name", MODELS)
def test_any_shape_matches_the_dense_forward(backend, name, preset, tmp_path):
    arch, shape, formats = MODELS[name]
    ids = random_ids(200, shape.vocab)
    wanted, _ = plain_forward(arch, shape, model_tensors(arch, shape, formats), ids)
    path = write_model(tmp_path / "m.gguf", arch, shape, formats)
    with infer.load(path, backend, preset=preset, prefill_chunk=37) as model:
        assert_close(model.logits(ids), wanted, preset)


@pytest.mark.parametrize("preset", ["exact", "default"])
@pytest.mark.parametrize("format", ["F16", "Q8_0"])
def test_gemma_outgrows_half_precision_unharmed(backend, format, preset, tmp_path):
    shape, ids = Shape(), random_ids(40)
    tensors = model_tensors("gemma3", shape, format)
    # These make the residual large, and also the inputs of the MLP's products.
    for name, tensor in tensors.items():
        if name.endswith(("post_attention_norm.weight", "post_ffw_norm.weight", "ffn_norm.weight")):
            tensors[name] = float_tensor(name, tensor.decode() * 1e5)
    wanted, residual = plain_forward("gemma3", shape, tensors, ids)
    assert np.abs(residual).max() > 1e5
    with infer.load(write_model(tmp_path / "m.gguf", "gemma3", tensors=tensors), backend, preset=preset) as model:
        assert_close(model.logits(ids), wanted, preset)
        assert_close(logits_in_steps(model, ids, first=1), wanted, preset)

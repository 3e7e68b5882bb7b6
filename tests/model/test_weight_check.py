import ml_dtypes
import numpy as np
import pytest

from infer.checkpoints import StoredTensor
from infer.errors import InferError
from infer.model import weight_check as soundness
from infer.plugins import Plugins
from infer.tracing import trace
from infer_quants import infer_formats
from infer_quants.floats import BF16, F16, F32
from oracle_cases import edited_folder


def check(path):
    soundness.check_weights(trace(Plugins(), path, None).graph, path)


def spoiled(name, value):
    def spoil(tensors):
        tensors[name].flat[-1] = value
        return tensors

    return spoil


@pytest.mark.parametrize("format", infer_formats(), ids=repr)
def test_a_block_is_finite_exactly_if_it_decodes_so(format):
    halves = np.random.default_rng(0).choice(np.uint16([0, 0x3C01, 0xBC00, 0x7F80, 0xFF80, 0xFFFF]), 50 * format.nbytes)
    tensor = StoredTensor("w", (100, format.weights), format, halves.tobytes())
    found = [soundness.is_finite(tensor.rows(n, n + 1)) for n in range(100)]
    assert found == np.isfinite(tensor.decode()).all(axis=1).tolist()


@pytest.mark.parametrize(("format", "dtype"), [(F16(), np.float16), (BF16(), ml_dtypes.bfloat16), (F32(), np.float32)])
def test_the_largest_numbers_are_finite(format, dtype):
    most = ml_dtypes.finfo(dtype).max
    tensors = [StoredTensor("w", (1,), format, np.array(x, dtype).tobytes()) for x in (most, -most, np.inf, -np.inf)]
    assert list(map(soundness.is_finite, tensors)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.embed_tokens.weight", np.nan),
        ("model.layers.1.mlp.experts.5.up_proj.weight", -np.inf),
        ("model.layers.0.self_attn.k_norm.weight", np.inf),
    ],
)
def test_one_bad_weight_is_found_and_its_tensor_named(tmp_path, name, value):
    with pytest.raises(InferError, match=f"the tensor {name} has weights that are not finite"):
        check(edited_folder("qwen3moe", tmp_path, tensors=spoiled(name, value)))


def test_a_tensor_that_plays_no_part_may_be_infinite(tmp_path):
    limit = {"model.audio_tower.input_max": np.float32([np.inf])}
    assert check(edited_folder("gemma4", tmp_path, tensors=lambda tensors: tensors | limit)) is None


def test_a_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(soundness, "_WORTH_REMEMBERING", 0)
    check(edited_folder("qwen3", tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(soundness, "is_finite", lambda _: pytest.fail("the weights were read"))
        check(tmp_path)
    with pytest.raises(InferError, match="not finite"):
        check(edited_folder("qwen3", tmp_path, tensors=spoiled("model.embed_tokens.weight", np.nan)))

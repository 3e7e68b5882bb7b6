import numpy as np
import pytest
from safetensors.numpy import load_file

import infer
from devices import usable
from oracle_cases import MODELS, assert_close, expected, images_of, sources

FILES = dict(reversed(sources()))


@pytest.fixture(scope="module")
def hybrid():
    with infer.load(MODELS / "qwen35/hf", "reference", preset="exact", fuse=False, prefill_chunk=7) as model:
        yield model


@pytest.fixture(scope="module")
def ids():
    return expected("qwen35")["input_ids"].tolist()


@pytest.mark.parametrize("case", [case for case in FILES if "hidden" in expected(case) and not images_of(case)])
def test_the_embedding_and_each_layer_s_output_are_those_of_transformers(case):
    want = expected(case)
    with infer.load(MODELS / case / FILES[case], "reference", preset="exact") as model:
        found = model.probe(want["input_ids"].tolist(), tokens=slice(-4, None))
    *states, last = found
    assert states == ["embedding", *(f"layers.{n}.output" for n in range(len(want["hidden"]) - 1))]
    for name, wanted in zip(states, want["hidden"], strict=True):
        assert_close(found[name], wanted)
    if last == "logits":
        assert_close(found[last], want["logits"][-4:])
    else:
        assert_close(found["pooled"][0] / np.linalg.norm(found["pooled"]), want["embedding"])


def test_an_image_s_rows_reach_the_probe():
    want, (image,) = expected("qwen3vl"), images_of("qwen3vl")
    with infer.load(MODELS / "qwen3vl/hf", "reference", preset="exact") as model:
        placeholder = model.tokenizer.encode("<|image_pad|>")[0]
        ids = want["input_ids"].tolist()
        short = [token for before, token in zip([None, *ids], ids, strict=False) if not before == token == placeholder]
        found = model.probe(short, "embedding", images=[image])
    assert_close(found["embedding"][want["input_ids"] == placeholder], want["image_embeddings"])


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_a_probe_sees_the_very_logits_of_an_unwatched_run_and_leaves_no_trace(backend):
    ids = expected("llama")["input_ids"].tolist()
    with usable(backend), infer.load(MODELS / "llama/model.gguf", backend) as model:
        before = model.logits(ids)
        assert np.array_equal(model.probe(ids, "logits")["logits"], before)
        assert np.array_equal(model.logits(ids), before)


def test_the_projections_and_core_of_linear_attention_have_names(hybrid, ids):
    roles = ["attention_norm", "qkv", "z", "a", "b", "convolve", "delta_net"]
    found = hybrid.probe(ids, roles, layers=0)
    assert [name.removeprefix("layers.0.") for name in found] == roles
    weights = load_file(MODELS / "qwen35/hf/model.safetensors")
    for role in ("qkv", "z", "a", "b"):
        (matrix,) = (w for name, w in weights.items() if name.endswith(f"layers.0.linear_attn.in_proj_{role}.weight"))
        assert_close(found[f"layers.0.{role}"], found["layers.0.attention_norm"] @ matrix.astype(np.float32).T)


def test_a_projection_includes_its_bias():
    with infer.load(MODELS / "qwen2/hf", "reference", fuse=False) as model:
        found = model.probe([1, 2], "layers.1.k*")
    bias = load_file(MODELS / "qwen2/hf/model.safetensors")["model.layers.1.self_attn.k_proj.bias"].astype(np.float32)
    assert np.allclose(found["layers.1.k"], found["layers.1.k_unbiased"] + bias, atol=1e-6)


@pytest.mark.parametrize(
    ("selection", "meant"), [(3, [3]), ("0, -1", [0, 9]), ("2-4", [2, 3, 4]), ("8:", [8, 9]), ([9, 1], [1, 9])]
)
def test_tokens_and_dimensions_are_selected(hybrid, ids, selection, meant):
    whole, some = hybrid.probe(ids[:10]), hybrid.probe(ids[:10], layers=-1, tokens=selection, dims="5,1:4:2")
    assert (some.positions, len(some)) == (meant, 3)
    for name, values in some.items():
        assert np.allclose(values, whole[name][meant][:, [5, 1, 3]], atol=1e-5)


def test_it_is_saved_under_the_name_given_with_statistics(hybrid, ids, tmp_path):
    found = hybrid.probe(ids, "embedding", tokens="1,2")
    found.save(tmp_path / "states")
    with np.load(tmp_path / "states") as saved:
        assert (saved["input_ids"].tolist(), saved["positions"].tolist()) == (ids, [1, 2])
        assert np.array_equal(saved["embedding"], found["embedding"])
    odd = infer.Probe([1], [0], {"x": np.array([[3, -4, np.nan, np.inf]], np.float32)})
    assert odd.statistics() == {"x": {"mean": -0.5, "rms": 12.5**0.5, "min": -4, "max": 3, "nan": 1, "inf": 1}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"stages": "delta_nett"}, "Did you mean 'delta_net'"),
        ({"stages": []}, "should be names"),
        ({"layers": 99}, "layers has 99"),
        ({"stages": "attend", "layers": 0}, "none of those stages"),
        ({"tokens": "5:2"}, "selects none"),
        ({"tokens": "::0"}, "should be like"),
        ({"tokens": [True, False]}, "should be like"),
        ({"tokens": 1.5}, "should be like"),
        ({"dims": 10**6}, "dims, for embedding"),
    ],
)
def test_a_wrong_selection_is_explained(hybrid, ids, arguments, words):
    with pytest.raises(infer.InferError, match=words):
        hybrid.probe(ids, **arguments)


def test_a_stage_that_fusion_hides_is_refused_and_not_left_out():
    with infer.load(MODELS / "llama/hf", "reference") as model, pytest.raises(infer.InferError, match="fuse=False"):
        model.probe([1, 2], "gate")


@pytest.mark.parametrize("case", ["llama", "qwen35"])
def test_the_prefix_cache_gives_way_to_a_probe(case):
    with infer.load(MODELS / case / "model.gguf", "reference", limits="binding=32KiB", context=128) as model:
        before = model.probe([3] * 120, "logits")["logits"]
        for token in range(4, 12):
            model.generate([token] * 120, max_tokens=1)
        assert np.array_equal(model.probe([3] * 120, "logits")["logits"], before)

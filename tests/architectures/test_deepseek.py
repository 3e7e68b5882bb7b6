"""The forms in which DeepSeek's and GLM's checkpoints are published, and their cache of latents."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import infer
from backends import logits_in_steps
from infer.checkpoints import StoredTensor
from infer.checkpoints.gguf import GGUFReader
from infer.graph.ir import KvCache, inputs_of
from infer.model.quantize.conversion import as_gguf
from infer.plugins import Plugins
from infer.tracing import trace
from infer_quants import infer_formats
from infer_quants.simple import Q8_0
from oracle_cases import MODELS, assert_close, edited_folder, edited_gguf, expected

V3 = MODELS / "deepseek-v3"


def check(source, case="deepseek-v3"):
    with infer.load(source, "reference", preset="exact") as model:
        assert_close(model.logits(expected(case)["input_ids"]), expected(case)["logits"])


def tensors_of(file):
    return GGUFReader().read(file, infer_formats()).tensors


def test_a_layer_caches_only_the_latent_and_the_rotary_key():
    caches = inputs_of(trace(Plugins(), V3 / "hf", None).graph.nodes, KvCache)
    assert [cache.width for cache in caches] == [32 + 16] * 2


@pytest.mark.parametrize("has_parts_too", [False, True])
def test_an_older_file_has_one_quantised_matrix_for_keys_and_values(tmp_path, has_parts_too):
    tensors = tensors_of(V3 / "model.gguf")
    changes = {}
    for layer in range(2):
        k, v = (tensors[f"blk.{layer}.attn_{part}_b.weight"] for part in "kv")
        joined = np.concatenate([k.decode().transpose(0, 2, 1), v.decode()], axis=1).reshape(-1, 32)
        # The oracle's weights are integers times a power of two, so Q8_0 can hold them exactly.
        step = np.abs(joined[joined != 0]).min()
        blocks = np.zeros(len(joined), [("scale", "<f2"), ("codes", "i1", 32)])
        blocks["scale"] = step
        blocks["codes"] = joined / step
        assert np.array_equal(gguf.dequantize(blocks.view(np.uint8), gguf.GGMLQuantizationType.Q8_0), joined.ravel())
        name = f"blk.{layer}.attn_kv_b.weight"
        changes[name] = StoredTensor(name, joined.shape, Q8_0(), blocks.tobytes())
        for part in (k, v):
            changes[part.name] = replace(part, shape=(4 * part.shape[1], 32)) if has_parts_too else None
    sizes = {"key_length": 48, "value_length": 16, "head_count_kv": 4, "key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{name}": size for name, size in sizes.items()}
    check(edited_gguf(V3 / "model.gguf", tmp_path / "old.gguf", keys, changes))


def test_a_file_of_glms_has_a_draft_layer_and_may_not_name_its_sigmoid(tmp_path):
    file = MODELS / "glm-flash/model.gguf"
    name = "blk.2.nextn.enorm.weight"
    draft = {name: replace(tensors_of(file)["output_norm.weight"], name=name)}
    keys = {"deepseek2.expert_gating_func": None, "deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    check(edited_gguf(file, tmp_path / "glm.gguf", keys, draft), "glm-flash")


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_a_published_folder_has_its_original_code_and_a_draft_layer(tmp_path, model_type):
    def with_draft(tensors):
        return tensors | {"model.layers.2.enorm.weight": tensors["model.norm.weight"].copy()}

    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    keys = {"model_type": model_type, "auto_map": code, "num_nextn_predict_layers": 1}
    folder = edited_folder("deepseek-v3", tmp_path, tensors=with_draft, **keys)
    (folder / "modeling_deepseek.py").write_text("class DeepseekV3ForCausalLM: ...")
    check(folder)


def test_rotary_pairs_may_lie_in_halves_and_are_interleaved_for_gguf(tmp_path):
    def in_halves(tensors):
        order = [*range(32), *range(32, 48, 2), *range(33, 48, 2)]  # Of a query, and of a latent with its key.
        for name in [name for name in tensors if "q_b_proj" in name or "kv_a_proj" in name]:
            matrix = tensors[name]
            tensors[name] = np.ascontiguousarray(matrix.reshape(-1, 48, matrix.shape[1])[:, order]).reshape(
                matrix.shape
            )
        return tensors

    folder = edited_folder("deepseek-v3", tmp_path / "hf", tensors=in_halves, rope_interleave=False)
    check(folder)
    converted = as_gguf(Plugins(), trace(Plugins(), folder, None)).checkpoint.tensors
    for name, tensor in tensors_of(V3 / "model.gguf").items():
        assert np.array_equal(converted[name].decode(), tensor.decode()), name


@pytest.mark.parametrize(
    ("case", "keys", "phrase"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_group": 3}, "3 equal groups"),
        ("deepseek-v3", {"num_experts_per_tok": 5}, "cannot choose 5"),
        ("deepseek-v3", {"qk_nope_head_dim": "wide"}, "qk_nope_head_dim"),
        ("deepseek-v3", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": -1}}, "mscale"),
        ("deepseek-v3", {"auto_map": {"AutoModel": "modeling_own.OwnModel"}}, "remote code"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("glm-flash", {"mlp_layer_types": ["dense"]}, "1 mlp_layer_types"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_understood_is_refused_by_name(tmp_path, case, keys, phrase):
    with pytest.raises(infer.InferError, match=phrase):
        trace(Plugins(), edited_folder(case, tmp_path, **keys), None)


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_a_cache_of_eight_bits_stays_close(backend):
    with infer.load(V3 / "model.gguf", backend, preset="exact", kv_dtype="q8") as model:
        assert_close(model.logits(expected("deepseek-v3")["input_ids"]), expected("deepseek-v3")["logits"], "default")


def test_the_cpu_gives_the_same_bits_however_a_long_prompt_is_cut_and_shared():
    ids = np.random.default_rng(0).integers(0, 384, 1100).tolist()  # More pages than there are splits.
    with infer.load(MODELS / "glm-flash/model.gguf", "cpu", threads=1) as model:
        whole = model.logits(ids)
    with infer.load(MODELS / "glm-flash/model.gguf", "cpu", threads=2) as model:
        assert np.array_equal(logits_in_steps(model, ids, first=61, then=7), whole)
        prompts = [ids[:length] for length in (3, 70, 200)]
        replies = model.generate_batch(prompts, max_tokens=4, temperature=0, ignore_eos=True)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert model.logits(prompt + reply.token_ids)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply.token_ids

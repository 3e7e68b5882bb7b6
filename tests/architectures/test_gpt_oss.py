"""The forms in which gpt-oss is published, each against transformers' logits."""

import re
from dataclasses import replace

import numpy as np
import pytest

import infer
from backends import engine_of
from devices import usable
from gguf_files import write_gguf
from infer.checkpoints import StoredTensor
from infer.checkpoints.gguf import GGUFReader
from infer.graph.ir import Weight, inputs_of
from infer.model.weight_check import check_weights
from infer.ops import Attend, Experts
from infer.plugins import Plugins
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, description, edited_folder, edited_gguf, expected

CASE = "gpt-oss"
FILE = MODELS / CASE / "model.gguf"
FORMATS = Plugins().formats
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def assert_meets_oracle(source):
    want = expected(CASE)
    with infer.load(source, "reference", preset="exact") as model:
        assert model.tokenizer.encode(description(CASE)["prompt"]) == want["input_ids"].tolist()
        assert_close(model.logits(want["input_ids"]), want["logits"])


def test_published_safetensors_give_the_bytes_that_the_converter_writes():
    stacks = {}
    for source in (MODELS / CASE / "hf", FILE):
        nodes = [node for node in trace(Plugins(), source, None).graph.nodes if isinstance(node.op, Experts)]
        stacks[source] = [(each.stored.format.name, each.stored.data.tobytes()) for each in inputs_of(nodes, Weight)]
    assert stacks[MODELS / CASE / "hf"] == stacks[FILE]
    assert {name for name, _ in stacks[FILE]} == {"MXFP4"}


def test_dequantised_experts_lie_transposed(tmp_path):
    def dequantised(tensors):
        for stem in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            codes, scales = tensors.pop(f"{stem}_blocks"), tensors.pop(f"{stem}_scales")
            levels = FP4[np.stack([codes & 15, codes >> 4], axis=-1)].reshape(*scales.shape, 32)
            values = np.ldexp(levels, scales[..., None].astype(int) - 127).reshape(*scales.shape[:2], -1)
            tensors[stem] = values.swapaxes(1, 2).astype("bfloat16", order="C")
        return tensors

    assert_meets_oracle(edited_folder(CASE, tmp_path, drop=["quantization_config"], tensors=dequantised))


def test_a_file_without_the_key_for_it_does_not_truncate_yarn(tmp_path):
    assert_meets_oracle(edited_gguf(FILE, tmp_path / "old.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None}))


def as_ollama_first_wrote_it(tensors):
    """Q, K and V are one matrix. Gate and up alternate, and a byte of MXFP4 has neighbouring weights."""
    for layer in (f"blk.{n}" for n in range(2)):
        for part in ("weight", "bias"):
            q, k, v = (tensors.pop(f"{layer}.attn_{name}.{part}") for name in "qkv")
            shape = q.shape[0] + 2 * k.shape[0], *q.shape[1:]
            data = b"".join(each.data.tobytes() for each in (q, k, v))
            tensors[f"{layer}.attn_qkv.{part}"] = StoredTensor("", shape, q.format, data)
            gate, up = (tensors.pop(f"{layer}.ffn_{name}_exps.{part}") for name in ("gate", "up"))
            count, rows, *columns = gate.shape
            data = np.stack([each.data.reshape(count, rows, -1) for each in (gate, up)], axis=2).tobytes()
            fused = StoredTensor("", (count, 2 * rows, *columns), gate.format, data)
            tensors[f"{layer}.ffn_gate_up_exps.{part}"] = fused
    for name, tensor in tensors.items():
        if tensor.format.name == "MXFP4":
            blocks = tensor.data.reshape(-1, 17)
            codes = np.hstack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4])
            data = np.hstack([blocks[:, :1], codes[:, 0::2] | codes[:, 1::2] << 4]).tobytes()
            tensors[name] = StoredTensor("", tensor.shape, FORMATS["MXFP4_OLLAMA"], data)


@pytest.mark.parametrize("is_first", [True, False])
def test_ollamas_files_load(tmp_path, is_first):
    checkpoint = GGUFReader().read(FILE, FORMATS.all)
    unstated = re.compile(r"rope\.scaling\.(type|yarn)|expert_feed_forward")
    keys = {key.replace("gpt-oss.", "gptoss."): v for key, v in checkpoint.metadata.items() if not unstated.search(key)}
    keys |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    tensors = dict(checkpoint.tensors)
    if is_first:
        as_ollama_first_wrote_it(tensors)
    renames = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "attn_sinks.weight": "attn_sinks"}
    named = (replace(t, name=re.sub("|".join(renames), lambda m: renames[m[0]], name)) for name, t in tensors.items())
    write_gguf(tmp_path / "ollama.gguf", keys, named)
    assert_meets_oracle(tmp_path / "ollama.gguf")


@pytest.mark.thorough
def test_the_tuned_kernels_take_it_and_it_may_be_cut_anywhere():
    want = expected(CASE)
    with infer.load(FILE, "cpu") as whole, infer.load(FILE, "cpu", prefill_chunk=5, limits="binding=12KiB") as cut:
        choices = engine_of(whole).program.lowered.choices.items()
        names = {choice.candidate.name for site, choice in choices if isinstance(site.op, Attend | Experts)}
        assert names == {"flash attention", "sorted experts"}
        assert {node.op.count for node in engine_of(cut).program.lowered.nodes if isinstance(node.op, Experts)} != {4}
        assert np.array_equal(whole.logits(want["input_ids"]), cut.logits(want["input_ids"]))


STEM = "model.layers.1.mlp.experts.down_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{STEM}_scales": None}, f"no {STEM}_scales"),
        ({f"{STEM}_scales": np.zeros((4, 96, 2), np.uint8)}, "not the codes and scales of MXFP4"),
        ({f"{STEM}_scales": np.full((4, 96, 3), 255, np.uint8)}, f"{STEM}_scales has weights that are not finite"),
        ({f"{STEM}_bias": None}, f"lacks the tensor {STEM}_bias"),
        ({STEM: np.zeros((4, 96, 96), np.float32)}, "it has both the tensors"),
        ({"model.layers.0.self_attn.sinks": None}, "lacks the tensor model.layers.0.self_attn.sinks"),
    ],
)
def test_a_missing_or_damaged_part_is_named(tmp_path, change, message):
    def changed(tensors):
        return {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}

    folder = edited_folder(CASE, tmp_path, tensors=changed)
    with pytest.raises(infer.InferError, match=message):
        check_weights(trace(Plugins(), folder, None).graph, folder)


def test_another_quantisation_is_refused_by_name(tmp_path):
    with pytest.raises(infer.InferError, match="quantised as bitsandbytes"):
        infer.load(edited_folder(CASE, tmp_path, quantization_config={"quant_method": "bitsandbytes"}), "reference")


@pytest.mark.thorough
def test_a_cache_of_experts_moves_their_biases_with_them():
    want = expected(CASE)
    with usable("opencl"), infer.load(FILE, "opencl", preset="exact", expert_cache=3) as model:
        assert_close(model.logits(want["input_ids"]), want["logits"])
        assert model.load.expert_misses > 6

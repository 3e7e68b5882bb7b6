from collections import Counter

import pytest

import infer
from backends import engine_of
from infer.compiler.fusion import FUSIONS
from infer.compiler.passes import run_passes
from infer.graph.builder import Step
from infer.graph.ir import Weight
from infer.layers import embed, silu
from infer.ops import Attend, MatMul
from oracle_cases import MODELS
from random_models import Shape, model_tensors, write_model

# Three layers. Each has packed QKV, an output and a down product; then comes the head.
SHARED = {"Embed": 1, "MatMul": 10, "GatedMatMul": 3, "Attend": 3, "AddNorm": 6, "Select": 2}


def nodes_of(path, **settings):
    with infer.load(path, "reference", **settings) as model:
        lowered = engine_of(model).program.lowered
        return [*lowered.body.nodes, *lowered.head.nodes]


@pytest.mark.parametrize(
    ("arch", "rest", "head_norms"),
    [
        ("llama", {"Angles": 1, "RmsNorm": 1}, False),
        ("qwen3", {"Angles": 1, "RmsNorm": 1}, True),
        ("gemma3", {"Angles": 2, "RmsNorm": 1, "Elementwise": 1, "Overlay": 1}, True),
    ],
)
def test_each_architecture_gets_every_fusion(tmp_path, arch, rest, head_norms):
    mix = {"*": "Q4_0", "attn_v": "Q8_0", "ffn_up": "F16"}
    nodes = nodes_of(write_model(tmp_path / "m.gguf", arch, Shape(layers=3), mix))
    assert Counter(type(node.op).__name__ for node in nodes) == SHARED | rest
    packed = [node.inputs.weights for node in nodes if isinstance(node.op, MatMul) and len(node.outputs) > 1]
    assert [[weight.stored.format.name for weight in weights] for weights in packed] == [["Q4_0", "Q4_0", "Q8_0"]] * 3
    assert all((node.op.rotary.eps is not None) == head_norms for node in nodes if isinstance(node.op, Attend))


def test_layers_that_share_keys_and_values_each_prepare_them_inside_attention():
    nodes = nodes_of(MODELS / "gemma4/model.gguf")
    attends = [node for node in nodes if isinstance(node.op, Attend)]
    assert len({node.inputs.k for node in attends}) < len(attends)
    assert all(node.inputs.v_norm for node in attends)
    assert "Rotate" not in {type(node.op).__name__ for node in nodes}


def test_fusion_can_be_turned_off(tmp_path):
    nodes = nodes_of(write_model(tmp_path / "m.gguf"), fuse=False)
    assert all(len(node.outputs) == 1 for node in nodes)
    assert not {"GatedMatMul", "AddNorm"} & {type(node.op).__name__ for node in nodes}


@pytest.mark.parametrize("needed", ["by a node", "afterwards"])
def test_a_value_that_is_needed_elsewhere_is_not_fused_away(needed):
    weights, step = {name: Weight(tensor) for name, tensor in model_tensors("llama").items()}, Step()
    x = embed(step, weights["token_embd.weight"])
    gate = x @ weights["blk.0.ffn_gate.weight"]
    result = silu(gate) * (x @ weights["blk.0.ffn_up.weight"])
    graph = step.graph(result + gate if needed == "by a node" else result)
    kept = [graph.result] if needed == "by a node" else [graph.result, gate.activation]
    nodes = run_passes(FUSIONS, list(graph.nodes), kept, max_bindings=12)
    assert any(gate.activation in node.outputs for node in nodes)

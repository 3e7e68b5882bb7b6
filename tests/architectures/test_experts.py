import numpy as np
import pytest

import infer
from backends import BACKENDS, engine_of
from infer.ops import Experts, Route
from infer.plugins import Plugins
from infer.tracing import trace
from oracle_cases import MODELS, assert_close, edited_folder, expected
from random_models import random_ids

LOGITS = np.array([[2, 1, 0, -1]], np.float32)


def route_of(case, file):
    (op,) = {node.op for node in trace(Plugins(), MODELS / case / file, None).graph.nodes if isinstance(node.op, Route)}
    return op


@pytest.mark.parametrize("file", ["model.gguf", "hf"])
@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_qwen_renormalises_the_chosen_scores(case, file):
    np.testing.assert_allclose(route_of(case, file).compute(None, LOGITS)[0], [[0, 1, 0.7311, 0.2689]], atol=1e-4)


@pytest.mark.parametrize("file", ["model.gguf", "hf"])
def test_the_bias_of_lfm2_chooses_and_does_not_weigh(file):
    (routing,) = route_of("lfm2moe", file).compute(None, LOGITS, np.array([0, 0, 0, 0.5], np.float32))
    np.testing.assert_allclose(routing, [[0, 3, 0.7661, 0.2339]], atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stack_that_is_cut_by_expert_gives_the_same_bits(backend):
    ids, logits, pieces = random_ids(5), [], []
    for limits in ("", "binding=24KiB"):
        with infer.load(MODELS / "lfm2moe/hf", backend, context=64, limits=limits) as model:
            nodes = engine_of(model).program.lowered.graph.nodes
            pieces.append({(node.op.first, node.op.count) for node in nodes if isinstance(node.op, Experts)})
            logits.append(model.logits(ids))
    assert pieces[0] == {(0, 8)} and len(pieces[1]) > 1
    assert np.array_equal(*logits)


def test_a_router_that_is_not_finite_is_an_error_and_not_a_crash(tmp_path):
    def spoil(tensors):
        return tensors | {"model.layers.0.mlp.gate.weight": np.full((8, 64), np.nan, np.float32)}

    model = infer.load(edited_folder("qwen3moe", tmp_path, tensors=spoil), "cpu")
    with model, pytest.raises(infer.InferError, match="not finite"):
        model.generate([1, 2, 3], max_tokens=1)


@pytest.mark.parametrize("values", [None, np.zeros((32, 63), np.float32), np.zeros((32, 64), np.float32)])
def test_one_experts_missing_or_odd_tensor_is_named(tmp_path, values):
    name = "model.layers.1.mlp.experts.5.up_proj.weight"

    def change(tensors):
        return {key: value for key, value in (tensors | {name: values}).items() if value is not None}

    with pytest.raises(infer.InferError, match=name):
        infer.load(edited_folder("qwen3moe", tmp_path, tensors=change), "reference")


def test_stacks_that_stay_in_place_get_the_tuned_kernel():
    with infer.load(MODELS / "qwen3moe/model.gguf", "cpu", preset="exact", repack=False) as model:
        choices = engine_of(model).program.lowered.choices
        assert {c.candidate.name for site, c in choices.items() if isinstance(site.op, Experts)} == {"sorted experts"}
        assert_close(model.logits(expected("qwen3moe")["input_ids"]), expected("qwen3moe")["logits"])

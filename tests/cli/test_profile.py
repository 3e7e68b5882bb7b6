import itertools
import json

import pytest

from devices import usable
from oracle_cases import MODELS


@pytest.mark.parametrize("backend", ["reference", "cpu", "vulkan"])
def test_every_op_is_counted_and_traced(run, gguf, llama, backend, tmp_path):
    config = json.loads((llama / "hf/config.json").read_text())
    with usable(backend):
        flags = "-p", 5, "-r", 1, "--trace", tmp_path / "t.json", "--json"
        facts = run("profile", "-m", gguf, "--backend", backend, *flags).json
    assert facts["ceiling_gb_per_s"] > 0 and (facts["prefill"]["tokens"], facts["decode"]["tokens"]) == (5, 1)
    (down,) = (op for op in facts["decode"]["ops"] if op["stage"] == "down")
    layers, width, inner = (config[key] for key in ("num_hidden_layers", "hidden_size", "intermediate_size"))
    assert (down["formats"], down["launches"]) == ("BF16", layers)
    assert down["bytes"] == layers * (2 * width * inner + 4 * (width + inner))

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    decode = [event for event in events if event["ph"] == "X" and event["tid"] == 2]
    assert sum(event["args"]["launches"] for event in decode) == sum(op["launches"] for op in facts["decode"]["ops"])
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in itertools.pairwise(decode))
    assert "layers.1.down" in {event["name"] for event in decode}


def test_only_the_chosen_experts_count_as_read(run):
    facts = run(
        "profile", "-m", MODELS / "qwen3moe/model.gguf", "--backend", "reference", "-p", 64, "-r", 1, "--json"
    ).json
    config = json.loads((MODELS / "qwen3moe/hf/config.json").read_text())
    (experts,) = (op for op in facts["decode"]["ops"] if op["op"] == "Experts")
    one = 3 * 2 * config["hidden_size"] * config["moe_intermediate_size"]
    assert experts["bytes"] == pytest.approx(experts["launches"] * config["num_experts_per_tok"] * one, rel=0.1)


def test_an_embedding_model_has_only_prefill(run):
    out = run("profile", "-m", MODELS / "embeddinggemma/model.gguf", "--backend", "reference", "-p", 4, "-r", 1).out
    assert "Prefill of 4" in out and "Decode" not in out


def test_the_plan_says_why_a_better_kernel_is_passed_over(run, no_loading):
    flags = "inspect", MODELS / "llama-kquants/model.gguf", "--backend", "vulkan", "--plan", "--json"
    with usable("vulkan"):
        plan = run(*flags, "--hide-features", "int8-dot,subgroups", "--matvec-rows", 16).json
    down = {entry["rows"]: entry for entry in plan if entry["stages"].endswith("down")}
    assert (down[16]["kernel"], down[64]["kernel"]) == ("matvec", "tiled")
    assert "'matvec, int8' needs int8-dot" in down[1]["reason"]
    assert "for other shapes or settings: 'tiled, int8', 'tiled'" in down[1]["reason"]


@pytest.mark.parametrize(
    ("backend", "words"),
    [("reference", "def compute"), ("cpu", "KERNEL(matmul"), ("vulkan", "OpEntryPoint"), ("webgpu", "@compute")],
)
def test_a_kernel_s_source_is_printed(run, gguf, backend, words):
    with usable(backend):
        assert words in run("inspect", gguf, "--backend", backend, "--source", "down").out


def test_an_unknown_stage_is_refused(ask):
    assert ask("inspect", "--source", "dawn").failed(2, "Did you mean 'down'")

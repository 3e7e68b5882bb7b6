import json

import numpy as np
import pytest

import infer
from infer.kernels import Operand, Site
from infer.ops import Route
from infer.tensor import Rows
from oracle_cases import MODELS, edited_folder, expected, images_of

PLANTED = """
from dataclasses import dataclass, replace
from infer.kernels import Candidate, Launch
from infer.ops import GatedMatMul

@dataclass(frozen=True)
class Faulty(GatedMatMul):
    def compute(self, step, *inputs):
        (result,) = super().compute(step, *inputs)
        SEEN.append(step.rows)
        if len(SEEN) % 2 == 0 and step.rows {rows}:  # The second of two layers.
            result[-1] *= float("{factor}")
        return [result]

SEEN = []

@hookimpl
def infer_kernels(device):
    def plan(site):
        return [Launch(replace(site, op=Faulty(site.op.activation)), (*site.inputs, *site.outputs))]
    return [Candidate("planted", GatedMatMul, plan, 5)]
"""


@pytest.mark.parametrize(
    ("factor", "rows", "position", "words"),
    [("1.01", "> 1", 21, "first part ways"), ("nan", "== 1", 22, "first NaN or infinity")],
)
def test_a_planted_fault_is_named_and_nothing_after_it(ask, install, factor, rows, position, words):
    install("planted", PLANTED.format(factor=factor, rows=rows))
    result = ask("diff", "--preset", "exact", "--json")
    report = json.loads(result.out)
    first = report["first"]
    assert (result.status, first["layer"], first["op"], first["kernel"]) == (1, 1, "GatedMatMul", "planted")
    assert first["position"] == position
    assert [gap for gap in report["stages"] if gap["not_finite"] or gap["error"] > 1e-5] == [first]
    assert f"{words} {'is ' * (factor == 'nan')}in layers.1.mul (GatedMatMul" in ask("diff", "--preset", "exact").out


@pytest.mark.parametrize("flags", [("--preset", "exact"), ("--against-preset", "exact")])
def test_sound_runs_agree(run, flags):
    report = run("diff", "-m", MODELS / "qwen35moe/model.gguf", "--backend", "cpu", *flags, "--json").json
    assert report["first"] is None
    assert {"DeltaNet", "Experts", "Attend"} <= {gap["op"] for gap in report["stages"]}
    assert any(gap["error"] for gap in report["stages"])


def test_a_setting_is_on_the_tested_side_alone(ask):
    result = ask("diff", "--kv-dtype", "q4", "--against-preset", "exact", "--tolerance", "0.01", "--json")
    assert json.loads(result.out)["first"]["stage"] == "layers.0.attend"


def test_a_damaged_weight_is_found_against_transformers_states(run, tmp_path):
    def damage(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] = -tensors["model.layers.1.mlp.down_proj.weight"]
        return tensors

    flags = "--backend", "reference", "--preset", "exact", "--against", MODELS / "llama/expected.npz", "--json"
    assert run("diff", "-m", MODELS / "llama/hf", *flags).json["first"] is None
    result = run("diff", "-m", edited_folder("llama", tmp_path, tensors=damage), *flags)
    assert (result.status, json.loads(result.out)["first"]["stage"]) == (1, "layers.1.output")


def test_saved_states_may_be_a_probe_s_or_as_transformers_stacks_them(ask, tmp_path):
    ask("probe", "--ids", "4,5,6", "--stage", "embedding,output,norm", "-o", tmp_path / "a.npz")
    assert len(ask("diff", "--against", tmp_path / "a.npz", "--json").json["stages"]) == 4
    with np.load(tmp_path / "a.npz") as saved:
        states = [saved[name][None] for name in ("embedding", "layers.0.output", "norm")]
    np.savez(tmp_path / "b.npz", input_ids=[[4, 5, 6]], hidden_states=states)
    report = ask("diff", "--against", tmp_path / "b.npz", "--decode", 0, "--json").json
    assert [(gap["stage"], gap["error"]) for gap in report["stages"][-2:]] == [("layers.0.output", 0), ("norm", 0)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input_ids": None}, "needs `input_ids`"),
        ({"logits": np.zeros((2, 3))}, "logits has the shape [2, 3]"),
        ({"hidden": np.zeros((9, 4, 64))}, "for 2 layers"),
        ({"hidden": None, "logits": None}, "no array named for a stage"),
        ({"positions": np.array([3, 2, 1, 0])}, "should rise"),
        ({"logits": np.array([None])}, "not an .npz file of numbers"),
    ],
)
def test_states_that_do_not_fit_are_refused(ask, tmp_path, changes, words):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in (expected("llama") | changes).items() if v is not None})
    assert ask("diff", "--against", tmp_path / "a.npz").failed(1, words)


def test_mistakes(ask, gguf):
    assert ask("diff", "--against", gguf).failed(1, "not an .npz file")
    assert ask("diff", "--against", "vulcan").failed(2, "Did you mean 'vulkan'")
    assert ask("diff", "--against", "a.npz", "some text").failed(2, "its own tokens")


def test_a_row_that_nearly_cancels_is_measured_against_the_usual_row(ask, tmp_path):
    ask("probe", "--ids", "4,5,6", "--stage", "embedding", "-o", tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as saved:
        rows = saved["embedding"]
    np.savez(tmp_path / "b.npz", input_ids=[4, 5, 6], embedding=rows * [[0], [1], [1]])
    lengths = np.linalg.norm(rows, axis=1)
    (gap,) = json.loads(ask("diff", "--against", tmp_path / "b.npz", "--json").out)["stages"]
    assert gap["error"] == pytest.approx(lengths[0] / min(lengths[1:]))


def test_a_router_is_judged_by_its_weights_however_large_its_experts_numbers():
    site = Site(Route(2), (Operand("in0", Rows(128)),), (), 1, infer.Settings())
    right, *others = Route(2).comparable(
        site,
        np.array(
            [[100, 120, 0.6, 0.8], [120, 100, 0.8, 0.6], [100, 120, 0, 0], [101, 120, 0.6, 0.8], [-1, 120, 0.6, 0.8]]
        ),
    )
    assert np.linalg.norm(others - right, axis=1) == pytest.approx([0, 1, 0.6 * 2**0.5, 0.6 * 2**0.5])


def test_both_sides_see_the_same_tokens_whatever_the_preset_says(run, tmp_path):
    (tmp_path / "a.toml").write_text("image_tokens = 4\ncontext = 16\ndevice = 'numpy'")
    flags = "diff", "-m", MODELS / "qwen3vl/model.gguf", "--backend", "reference", "--preset", tmp_path / "a.toml"
    for more in [("--against", "cpu"), ("--against-preset", "exact", "--raw", "a", "--image", *images_of("qwen3vl"))]:
        assert run(*flags, *more, "--json").json["first"] is None


def test_what_is_not_compared_is_not_said_to_agree(ask, tmp_path):
    ask("probe", "--ids", "4", "--stage", "gate", "-o", tmp_path / "a.npz")
    assert ask("diff", "--fuse", "--against", tmp_path / "a.npz").failed(1, "nothing can be compared")
    np.savez(tmp_path / "b.npz", **expected("llama"), **{"layers.1.q_proj": np.zeros(3)})
    assert "Did you mean layers.1.q?" in ask("diff", "--against", tmp_path / "b.npz").err

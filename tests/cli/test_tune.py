"""The clock is a fake, by which a kernel is fast if its name says so."""

from dataclasses import replace

import numpy as np
import pytest

import infer
import infer.compiler.tuning_cache
import infer.tools.tune
from devices import usable
from oracle_cases import MODELS, assert_close, expected

RIVALS = """
from dataclasses import dataclass, replace
from infer.backend import DeviceInfo
from infer.kernels import Candidate, Launch
from infer.ops import GatedMatMul
from infer_reference.backend import DEFINITION, ReferenceBackend

class Card(ReferenceBackend):
    name = "card"
    def devices(self):
        return [DeviceInfo("card", "0", "a card", "emulated")]

@dataclass(frozen=True)
class Scaled(GatedMatMul):
    factor: float = 1
    def compute(self, step, *inputs):
        return [super().compute(step, *inputs)[0] * self.factor]

def kernel(name, factor, **details):
    def plan(site):
        return [Launch(replace(site, op=Scaled(site.op.activation, factor)), (*site.inputs, *site.outputs))]
    return Candidate(name, GatedMatMul, plan, **details)

@hookimpl
def infer_backends():
    return [Card()]

@hookimpl
def infer_kernels(device):
    usual = kernel("usual", 1, rank=9, variants=(kernel("usual, fast", 1, same_bits=True),))
    rival = kernel("fast fast", 1.00001, rank=8, variants=(kernel("fast fast fast", 1.00002),))
    return [DEFINITION, usual, rival, kernel("fast fast fast fast, wrong", 2, rank=7)] * (device.backend == "card")
"""


@pytest.fixture(autouse=True)
def tuning_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(infer.compiler.tuning_cache, "cache_dir", lambda: tmp_path)
    return tmp_path / "tuning"


@pytest.fixture
def clock(monkeypatch):
    def clock(word):
        def time_nodes(engine, *arguments):
            names = {site: choice.candidate.name for site, choice in engine.program.lowered.choices.items()}
            return [replace(t, seconds=0.5 ** names[t.planned.site].count(word)) for t in real(engine, *arguments)]

        monkeypatch.setattr(infer.tools.tune, "time_nodes", time_nodes)

    real = infer.tools.tune.time_nodes
    return clock


@pytest.fixture
def card(run, gguf, install, clock):
    install("rivals", RIVALS)
    clock("fast")
    return lambda *words: run(*words, "-m", gguf, "--backend", "card", "--context", 64, "--activations", "f32")


def gates(command, *flags):
    return {entry["kernel"] for entry in command("inspect", "--plan", "--json", *flags).json if "Gated" in entry["op"]}


def test_the_fastest_sound_kernel_is_kept_until_it_is_forgotten(card):
    result = card("tune", "-r", 1, "--json")
    assert {(row["winner"], row["speedup"]) for row in result.json} == {("fast fast fast", 8)}
    assert "wrong' is wrong" in result.err
    assert (gates(card), gates(card, "--no-tuned")) == ({"fast fast fast"}, {"usual"})
    assert "`infer tune` found it faster than 'usual'" in card("inspect", "--plan").out
    card("tune", "--forget")
    assert gates(card) == {"usual"}


def test_deterministic_takes_only_winners_that_keep_the_bits(card):
    card("tune", "-r", 1)
    assert gates(card, "--preset", "deterministic") == {"usual"}
    card("tune", "-r", 1, "--preset", "deterministic")
    assert gates(card, "--preset", "deterministic") == {"usual, fast"}
    assert gates(card) == {"fast fast fast"}


def test_a_damaged_file_of_winners_is_passed_over_with_a_warning(card, tuning_cache):
    card("tune", "-r", 1)
    next(tuning_cache.iterdir()).write_text("[1")
    result = card("inspect", "--plan")
    assert result.status == 0 and "Run `infer tune` again" in result.err and "found it faster" not in result.out


def test_the_other_order_of_reading_on_the_cpu_gives_the_same_bits(run, clock):
    def decoded():
        with infer.load(file, "cpu", prefill_chunk=1, quantize="Q8_0") as model:
            return model.logits([5, 6, 7]), {c.candidate.name for c in model._engine.program.lowered.choices.values()}

    file = MODELS / "qwen3moe/model.gguf"
    before, _ = decoded()
    clock("stream")
    run("tune", "-m", file, "--backend", "cpu", "--prefill-chunk", 1, "--quantize", "Q8_0", "--depth", 2, "-r", 1)
    after, names = decoded()
    assert {name.split(",")[0] for name in names if "stream" in name} == {"panels", "sorted experts"}
    assert np.array_equal(before, after)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["llama-kquants", "qwen35moe"])
@pytest.mark.parametrize("size", ["64", "256"])
def test_other_workgroups_are_sound_on_a_gpu(run, clock, case, size):
    clock(size)
    with usable("vulkan"):
        result = run("tune", "-m", MODELS / case / "model.gguf", "--backend", "vulkan", "-r", 1, "--json")
        assert "is wrong" not in result.err and any(size in row["winner"] for row in result.json)
        with infer.load(MODELS / case / "model.gguf", "vulkan") as model:
            assert_close(model.logits(expected(case)["input_ids"].tolist()), expected(case)["logits"], "default")
